//! File names are bytes, and paths in the protocol are text. A byte that cannot stand in one is U+10FE00 plus its value.

const ESCAPE_BASE: u32 = 0x10_fe00;

/// The byte that a character stands for. No escape gives NUL, a dot or a slash.
fn escaped_byte(character: char) -> Option<u8> {
    let byte = u8::try_from(u32::from(character).checked_sub(ESCAPE_BASE)?).ok()?;
    (byte != 0 && (byte.is_ascii_control() || !byte.is_ascii())).then_some(byte)
}

/// A name, a path or a symlink's target as text. Control characters and what is not UTF-8 are escaped.
pub fn escape_name(bytes: &[u8]) -> String {
    let escapes = |bytes: &[u8]| -> String {
        bytes.iter().filter_map(|byte| char::from_u32(ESCAPE_BASE + u32::from(*byte))).collect()
    };
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if character.is_control() || escaped_byte(character).is_some() {
                text += &escapes(character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(character);
            }
        }
        text += &escapes(chunk.invalid());
    }
    text
}

/// The bytes that [`escape_name`] was given.
pub fn unescape_name(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match escaped_byte(character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::ArtifactPath;

    #[test]
    fn any_name_becomes_a_path_and_comes_back() {
        let long = [0xe9; 255];
        for name in [b"caf\xe9".as_slice(), b"two\nlines", "é\u{85}\u{10fee9}".as_bytes(), &long] {
            let path: ArtifactPath = escape_name(name).parse().unwrap();
            assert_eq!(unescape_name(path.as_str()), name);
        }
        assert_eq!(escape_name(b"caf\xe9/\xc3\xa9"), "caf\u{10fee9}/é");
    }

    #[test]
    fn no_escape_stands_for_a_byte_that_shapes_a_path() {
        let forged = "\u{10fe00}\u{10fe2e}\u{10fe2f}";
        assert_eq!(unescape_name(forged), forged.as_bytes());
    }
}
