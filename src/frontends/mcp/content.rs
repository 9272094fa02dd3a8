//! What a model is shown, in sizes that fit its context.

use std::fmt::Write;

use anyhow::{Context, ensure};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use client::{Outcome, respell};
use protocol::wire::{Artifact, Status};
use rmcp::model::{CallToolResult, ContentBlock};

use super::workplace::OUTPUT;

pub const TEXT_MAX_BYTES: usize = 32 << 10;
/// As base64 this is 5 MB, the most that common models take.
pub const IMAGE_MAX_BYTES: usize = 3_750_000;
/// Common models refuse a whole request for one image with a longer side.
const IMAGE_MAX_PIXELS: usize = 8000;
pub const IMAGES_MAX: usize = 4;
const LISTED_MAX: usize = 200;

pub fn text(text: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text)])
}

/// A failure is a result too, so that the model can read it and try something else.
pub fn answer(outcome: anyhow::Result<CallToolResult>) -> CallToolResult {
    outcome.unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(format!("{error:#}"))]))
}

pub fn is_named_like_an_image(path: &str) -> bool {
    let extension = path.rsplit_once('.').unwrap_or_default().1.to_ascii_lowercase();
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

pub fn add_image(blocks: &mut Vec<ContentBlock>, name: &str, image: anyhow::Result<ContentBlock>) {
    let remark = image.as_ref().err().map(|error| format!(" is not shown: {error:#}"));
    blocks.push(ContentBlock::text(format!("{name}{}", remark.unwrap_or_default())));
    blocks.extend(image.ok());
}

/// `images` counts those that there was no room for too.
pub fn conclude(mut blocks: Vec<ContentBlock>, images: usize, succeeded: bool) -> CallToolResult {
    if images > IMAGES_MAX {
        blocks.push(ContentBlock::text(format!("{} more images; read_file shows a saved one", images - IMAGES_MAX)));
    }
    if succeeded { CallToolResult::success(blocks) } else { CallToolResult::error(blocks) }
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

pub fn output_lines<'a>(files: impl IntoIterator<Item = &'a Artifact>) -> Vec<String> {
    files.into_iter().map(|file| format!("{OUTPUT}/{} ({} bytes)", file.path, file.bytes)).collect()
}

pub fn listing(lines: Vec<String>) -> String {
    let more = lines.len().checked_sub(LISTED_MAX + 1).map(|more| format!("[and {} more]", more + 1));
    lines.into_iter().take(LISTED_MAX).chain(more).collect::<Vec<_>>().join("\n")
}

/// How it ended and why, and then what it wrote.
pub fn report(heading: &str, parts: &[(&str, String)]) -> String {
    let mut text = respell(
        heading,
        &[
            ("timeoutMs was", "the timeout was"),
            ("timeoutMs", "timeout_seconds"),
            ("allowedExecutables", "the operator's --allow"),
            ("under .partial", &format!("under {OUTPUT}/.partial")),
        ],
    );
    for (title, body) in parts.iter().filter(|(_, body)| !body.is_empty()) {
        let _ = write!(text, "\n--- {title}\n{}", body.trim_end_matches('\n'));
    }
    text
}

/// What only a sandbox's end shows, such as its outputs and the hosts that the proxy refused.
pub fn after_close(outcome: &Outcome) -> Option<String> {
    let heading = match outcome.status {
        Status::Ok => outcome.hints.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"),
        _ => format!("the sandbox ended: {outcome}"),
    };
    let text = report(&heading, &[("outputs", listing(output_lines(&outcome.artifacts)))]);
    (!text.is_empty()).then(|| text.trim_start().to_owned())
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
