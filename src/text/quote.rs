//! Putting what someone typed into a message, so that it can neither flood nor drive a terminal.

use std::path::Path;

/// Enough for any path that a person would type.
const LONGEST_PATH: usize = 240;
const LONGEST_TEXT: usize = 80;

/// Whether a character would act on a terminal, or hide there.
pub fn is_invisible(c: char) -> bool {
    let has_no_width = matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{feff}');
    let turns_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{2069}');
    has_no_width || turns_text || c.is_control() || (c.is_whitespace() && c != ' ')
}

fn escaped(text: impl Iterator<Item = char>) -> String {
    text.map(|c| if is_invisible(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// `text` with invisible characters escaped, and its middle left out if it has more than `longest`.
pub fn abridged(text: &str, longest: usize) -> String {
    let len = text.chars().count();
    if len <= longest {
        return escaped(text.chars());
    }
    let start = escaped(text.chars().take(longest / 2));
    let end = escaped(text.chars().skip(len - longest / 2));
    format!("{start}...{end}")
}

/// A short text such as a name or a setting, in quotes.
pub fn quoted(text: &str) -> String {
    format!("'{}'", abridged(text, LONGEST_TEXT))
}

/// A path, in place of [`Path::display`].
pub fn shown(path: &Path) -> String {
    abridged(&path.to_string_lossy(), LONGEST_PATH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_act_on_a_terminal_is_escaped_and_the_rest_is_not() {
        assert_eq!(quoted("a\nb\x1b[2J\u{202e}\u{a0}"), r"'a\nb\u{1b}[2J\u{202e}\u{a0}'");
        assert_eq!(shown(Path::new("/tmp/été 1/it's")), "/tmp/été 1/it's");
    }

    #[test]
    fn a_long_text_keeps_its_two_ends() {
        assert_eq!(abridged(&format!("é{}ü", "x".repeat(5_000_000)), 6), "éxx...xxü");
    }
}
