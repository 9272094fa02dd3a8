//! What a model is shown, in sizes that fit its context.

use std::fmt::Write;

use anyhow::{Context, ensure};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use client::{Outcome, respell};
use protocol::wire::{ArtifactPath, OVERFLOW_FOLDER};
use rmcp::model::ContentBlock;

pub const TEXT_MAX_BYTES: usize = 32 << 10;
/// As base64 this is 5 MB, the most that common models take.
pub const IMAGE_MAX_BYTES: usize = 3_750_000;
/// Common models refuse a whole request for one image with a longer side.
const IMAGE_MAX_PIXELS: usize = 8000;
pub const IMAGES_MAX: usize = 4;
const LISTED_MAX: usize = 200;

pub fn is_named_like_an_image(path: &ArtifactPath) -> bool {
    let extension = path.as_str().rsplit_once('.').unwrap_or_default().1.to_ascii_lowercase();
    ["png", "jpg", "jpeg", "gif", "webp"].contains(&extension.as_str())
}

/// By its first bytes: the name is the program's choice.
pub fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

/// Only its header is read: a program's file is never decoded outside the sandbox.
pub fn image(bytes: &[u8]) -> anyhow::Result<ContentBlock> {
    let kind = image_type(bytes).context("it is no PNG, JPEG, GIF or WebP")?;
    ensure!(bytes.len() <= IMAGE_MAX_BYTES, "it is over {IMAGE_MAX_BYTES} bytes; scale it down");
    if let Ok(imagesize::ImageSize { width, height }) = imagesize::blob_size(bytes) {
        let fits = width.max(height) <= IMAGE_MAX_PIXELS;
        ensure!(fits, "it has {width} x {height} pixels; scale it down to at most {IMAGE_MAX_PIXELS} a side");
    }
    Ok(ContentBlock::image(BASE64.encode(bytes), kind))
}

/// One page of a file. `bytes` begins at `offset`, and goes past the page if the file does.
pub fn page(bytes: &[u8], offset: u64) -> String {
    let mut shown = &bytes[..bytes.len().min(TEXT_MAX_BYTES)];
    if shown.contains(&0) {
        return "This file is not text. Inspect it with run_code.".to_owned();
    }
    // A character is not cut in two.
    while shown.len() > TEXT_MAX_BYTES - 3 && bytes.get(shown.len()).is_some_and(|next| next & 0xc0 == 0x80) {
        shown = &shown[..shown.len() - 1];
    }
    let next =
        (shown.len() < bytes.len()).then(|| format!("\n[more follows at offset {}]", offset + shown.len() as u64));
    String::from_utf8_lossy(shown).into_owned() + &next.unwrap_or_default()
}

pub fn listing(files: &[(&ArtifactPath, u64)], prefix: &str) -> String {
    let line = |(path, bytes): &(&ArtifactPath, u64)| format!("{prefix}{path} ({bytes} bytes)");
    let more = files.len().checked_sub(LISTED_MAX + 1).map(|more| format!("[and {} more]", more + 1));
    files.iter().take(LISTED_MAX).map(line).chain(more).collect::<Vec<_>>().join("\n")
}

/// How it ended and why, and then what it wrote.
pub fn report(outcome: &Outcome, [stdout, stderr]: [String; 2], outputs_prefix: &str) -> String {
    let steps = outcome.payload.as_ref().and_then(|payload| payload.get("steps"));
    let mut steps = steps.map(ToString::to_string).unwrap_or_default();
    if steps.len() > TEXT_MAX_BYTES {
        steps.replace_range(steps.floor_char_boundary(TEXT_MAX_BYTES).., " [cut; read a part of the page by selector]");
    }
    let outputs = outcome.artifacts.iter().filter(|file| !file.path.is_within(OVERFLOW_FOLDER));
    let outputs: Vec<_> = outputs.map(|file| (&file.path, file.bytes)).collect();
    let sections =
        [("stdout", stdout), ("stderr", stderr), ("steps", steps), ("outputs", listing(&outputs, outputs_prefix))];
    let mut text = respell(
        &outcome.to_string(),
        &[
            ("timeoutMs was", "the timeout was"),
            ("timeoutMs", "timeout_seconds"),
            ("allowedExecutables", "the operator's --allow"),
            ("under .partial", &format!("under {outputs_prefix}.partial")),
        ],
    );
    for (title, body) in sections.iter().filter(|(_, body)| !body.is_empty()) {
        let _ = write!(text, "\n--- {title}\n{}", body.trim_end_matches('\n'));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_ends_between_characters_and_says_where_the_next_begins() {
        let text = "€".repeat(TEXT_MAX_BYTES);
        let first = page(text.as_bytes(), 10);
        assert!(first.ends_with("€\n[more follows at offset 32776]") && !first.contains('\u{fffd}'));
        assert_eq!(page(b"short", 0), "short");
        assert!(page(b"\x7fELF\0", 0).contains("not text"));
    }

    #[test]
    fn an_image_is_shown_up_to_8000_pixels_a_side() {
        let png = |width: u32, height: u32| {
            image(&[b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR".as_slice(), &width.to_be_bytes(), &height.to_be_bytes()].concat())
        };
        assert!(png(8000, 8000).is_ok());
        assert!(png(1, 8001).unwrap_err().to_string().contains("1 x 8001 pixels"));
        assert!(png(8001, 1).is_err());
    }
}
