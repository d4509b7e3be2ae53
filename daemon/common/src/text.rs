//! Escapes users' text for a terminal, and formats counts.

use std::borrow::Cow;

/// The frame that names the holder of Python's GIL begins with this.
pub const GIL_HOLDER: &str = "[held by ";
/// The name of the frame that stands where a stack may lack a caller, and of that frame's module.
pub const BY_FRAME_POINTERS: &str = "[by frame pointers]";

/// Writes as escapes the characters that would move the cursor, break the line or reorder it.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_active) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match is_active(character) {
            true => safe.extend(character.escape_default()),
            false => safe.push(character),
        }
    }
    Cow::Owned(safe)
}

/// Does the same for JSON text, or a part of it, whose writer escapes only the ASCII controls. The
/// result still decodes to the same strings.
pub fn printable_json(json: &str) -> Cow<'_, str> {
    let is_left = |character| character >= '\x7f' && is_active(character);
    if !json.contains(is_left) {
        return Cow::Borrowed(json);
    }
    let escape = |character| match is_left(character) {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.to_string(),
    };
    Cow::Owned(json.chars().map(escape).collect())
}

fn is_active(character: char) -> bool {
    let separates_or_reorders = matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    character.is_control() || separates_or_reorders
}

/// Formats a count with its noun, in the singular or the plural.
pub fn counted(count: u64, noun: &str) -> String {
    match count {
        1 => format!("1 {noun}"),
        _ if noun.ends_with("ch") || noun.ends_with("sh") => format!("{count} {noun}es"),
        _ => format!("{count} {noun}s"),
    }
}

#[cfg(test)]
mod tests {
    use super::printable;

    #[test]
    fn escapes_only_what_a_terminal_would_act_on() {
        assert_eq!(
            printable("größe<T> \"名前\" a\\b"),
            "größe<T> \"名前\" a\\b"
        );
        assert_eq!(
            printable("é\x1b[2J\r\n\u{9b}\u{202e}"),
            r"é\u{1b}[2J\r\n\u{9b}\u{202e}"
        );
    }
}
