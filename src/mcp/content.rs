//! What a model is shown, in sizes that fit its context.

use std::borrow::Cow;
use std::fmt::Write;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use rmcp::model::ContentBlock;

use crate::client::Outcome;
use crate::wire::Artifact;

pub const TEXT_MAX_BYTES: usize = 32 << 10;
/// As base64 this is 5 MB, the most that common models take.
pub const IMAGE_MAX_BYTES: usize = 3_750_000;
pub const IMAGES_MAX: usize = 4;
const LISTED_MAX: usize = 200;

pub fn is_named_like_an_image(file: &Artifact) -> bool {
    let extension = file.path.as_str().rsplit_once('.').unwrap_or_default().1.to_ascii_lowercase();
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

pub fn image(bytes: &[u8]) -> Option<ContentBlock> {
    image_type(bytes).map(|kind| ContentBlock::image(BASE64.encode(bytes), kind))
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

pub fn listing(files: &[Artifact], prefix: &str) -> String {
    let line = |file: &Artifact| format!("{prefix}{} ({} bytes)", file.path, file.bytes);
    let more = files.len().checked_sub(LISTED_MAX + 1).map(|more| format!("[and {} more]", more + 1));
    files.iter().take(LISTED_MAX).map(line).chain(more).collect::<Vec<_>>().join("\n")
}

/// Output that was cut keeps its start and its end, which must not read as one text.
fn with_gap(outcome: &Outcome, stream: &str, bytes: Option<Cow<'_, [u8]>>) -> String {
    let bytes = bytes.unwrap_or_default();
    let cut = outcome.extensions.get("cutAt").and_then(|cuts| cuts[stream].as_u64());
    match cut.and_then(|cut| bytes.split_at_checked(cut as usize)) {
        Some((start, end)) => [start, end].map(String::from_utf8_lossy).join("\n[… cut …]\n"),
        None => String::from_utf8_lossy(&bytes).into_owned(),
    }
}

/// How it ended and why, and then what it wrote.
pub fn report(outcome: &Outcome, outputs_prefix: &str) -> String {
    let steps = outcome.payload.as_ref().and_then(|payload| payload.get("steps"));
    let mut steps = steps.map(ToString::to_string).unwrap_or_default();
    if steps.len() > TEXT_MAX_BYTES {
        steps.replace_range(steps.floor_char_boundary(TEXT_MAX_BYTES).., " [cut; read a part of the page by selector]");
    }
    let sections = [
        ("stdout", with_gap(outcome, "stdout", outcome.stdout_data())),
        ("stderr", with_gap(outcome, "stderr", outcome.stderr_data())),
        ("steps", steps),
        ("outputs", listing(&outcome.artifacts, outputs_prefix)),
    ];
    let mut text = outcome.to_string().replace("timeoutMs", "timeout_seconds");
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
}
