//! Line ranges and edits of a text.

use std::fmt::Write;

use anyhow::{bail, ensure};

use super::content::TEXT_MAX_BYTES;

const CONTEXT_LINES: usize = 3;
const PLACES_NAMED_MAX: usize = 10;

/// Numbered lines, from `first` to at most `last`. `bytes` begins with that line, at `offset` of its file, and goes
/// past a page if the file does.
pub fn numbered(bytes: &[u8], offset: u64, first: u64, last: u64) -> String {
    let mut page = String::new();
    for (number, line) in (first..=last).zip(bytes.split_inclusive(|&byte| byte == b'\n')) {
        if page.len() + line.len() > TEXT_MAX_BYTES {
            if number > first {
                return format!("{page}[more follows at start_line {number}]");
            }
            return format!("{number}\t{}", super::content::page(line, offset));
        }
        let _ = write!(page, "{number}\t{}", String::from_utf8_lossy(line));
    }
    page
}

pub struct Edit {
    pub text: String,
    /// How many places changed, and how the first looks now.
    pub summary: String,
}

pub fn replace(text: &str, old: &str, new: &str, everywhere: bool) -> anyhow::Result<Edit> {
    ensure!(!old.is_empty(), "old_text is empty; write_file makes a new file");
    // A model writes plain line ends, whatever the file has.
    let has_only_crlf = text.contains("\r\n") && text.matches('\n').count() == text.matches("\r\n").count();
    let [old, new] = [old, new]
        .map(|part| if has_only_crlf { part.replace("\r\n", "\n").replace('\n', "\r\n") } else { part.to_owned() });
    let line_at = |place: usize| text[..place].matches('\n').count() + 1;
    let Some(place) = text.find(&old) else {
        bail!("old_text is not in the file; it must match exactly, white space too")
    };
    if !everywhere && text.rfind(&old) != Some(place) {
        let lines: Vec<_> = text.match_indices(&old).take(PLACES_NAMED_MAX).map(|(place, _)| line_at(place)).collect();
        bail!("old_text is in the file more than once, on the lines {lines:?}; give more of it, or set replace_all");
    }
    let (count, edited) = (text.matches(&old).count(), text.replace(&old, &new));
    let first = line_at(place).saturating_sub(CONTEXT_LINES).max(1);
    let last = line_at(place) + new.matches('\n').count() + CONTEXT_LINES;
    let start: usize = edited.split_inclusive('\n').take(first - 1).map(str::len).sum();
    let shown = numbered(&edited.as_bytes()[start..], start as u64, first as u64, last as u64);
    Ok(Edit { summary: format!("replaced {count} place(s); the file now has:\n{shown}"), text: edited })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_ends_with_a_whole_line_and_says_where_the_next_begins() {
        assert_eq!(numbered(b"a\nb\nc", 0, 7, 8), "7\ta\n8\tb\n");
        let long = "x".repeat(TEXT_MAX_BYTES + 1);
        assert_eq!(numbered(format!("a\n{long}").as_bytes(), 0, 1, 9), "1\ta\n[more follows at start_line 2]");
        assert!(numbered(long.as_bytes(), 2, 2, 9).ends_with("x\n[more follows at offset 32770]"));
    }

    #[test]
    fn an_edit_needs_one_place_and_keeps_line_ends() {
        assert_eq!(replace("a\r\nb\r\n", "a\nb", "c\nd", false).unwrap().text, "c\r\nd\r\n");
        assert_eq!(replace("a a", "a", "b", true).unwrap().text, "b b");
        for (text, old) in [("a\na", "a"), ("aaa", "aa"), ("a", "b"), ("a", "")] {
            assert!(replace(text, old, "x", false).is_err(), "{old:?} in {text:?}");
        }
    }
}
