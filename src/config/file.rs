//! TOML files: the daemon's config, and any other settings that are written like it.

use std::io::Read;

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;

use crate::text::quote::{abridged, is_invisible};
use crate::text::size::{MIB, Size};

/// A parser's message may quote any amount of the file.
const LONGEST_MESSAGE: usize = 800;
/// Enough for thousands of disks. Parsing can take 80 times a file's size in memory, and for
/// `reload` it is the serving process that parses.
const LARGEST_FILE: Size = Size(MIB);
const LONGEST_LINE: usize = 100;

/// The text is UTF-8, or what its byte-order mark says. An error names the line and the cause.
pub fn read_toml<T: DeserializeOwned>(file: impl Read) -> Result<T> {
    let mut bytes = Vec::new();
    file.take(LARGEST_FILE.0 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= LARGEST_FILE.0,
        "it is larger than {LARGEST_FILE}, the limit for a file of settings: is it the right file?"
    );
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        let line = 1 + text.lines().take_while(|line| !line.contains('\u{fffd}')).count();
        bail!("line {line} is not {}: save the file as UTF-8", encoding.name());
    }
    parse(&text)
}

/// The cause of a mistake in a line, where the parser's own words would not help.
fn plain_cause(line: &str, at_error: &str) -> Option<String> {
    if line.contains('\0') {
        return Some("it is binary, or UTF-16 with no byte-order mark: save it as UTF-8".into());
    }
    let without_comment = line.split('#').next().unwrap_or_default();
    let words: String = without_comment.split_whitespace().collect();
    if words == "[disk]" || words.starts_with("[disk.") {
        return Some("each disk starts with [[disk]], in double brackets".into());
    }
    // Inside quotes these are only text, so the search starts where the parser gave up.
    let unquoted = at_error.split(['"', '\'', '#', '\n']).next().unwrap_or_default();
    unquoted.chars().find_map(|c| match c {
        '\t' | '\r' => None,
        '\u{a0}' | '\u{202f}' => Some("it has a no-break space: type a plain one there".into()),
        '\u{2018}'..='\u{201e}' => {
            Some(format!("it has the curly quote {c}: type a plain \" there"))
        }
        '\u{2010}'..='\u{2015}' => Some(format!("it has the dash {c}: type a plain - there")),
        _ if is_invisible(c) => {
            Some(format!("it has the invisible character U+{:04X}: delete it", c as u32))
        }
        _ => None,
    })
}

/// Whether `line`, at which `text` has failed, sets a key that would be right outside any table.
fn is_misplaced<T: DeserializeOwned>(text: &str, line: &str) -> bool {
    let sets_a_key = !line.trim_start().starts_with('[');
    sets_a_key && toml::from_str::<T>(line).is_ok() && text.parse::<toml::Table>().is_ok()
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let message = abridged(error.message(), LONGEST_MESSAGE);
        let Some((before, rest)) = error.span().and_then(|span| text.split_at_checked(span.start))
        else {
            return anyhow!(message);
        };
        let number = before.split('\n').count();
        let line = text.lines().nth(number - 1).unwrap_or_default();
        let cause = if is_misplaced::<T>(text, line) {
            "this key belongs at the top of the file, before [defaults] and [[disk]]".into()
        } else {
            plain_cause(line, rest).unwrap_or(message)
        };
        let line = abridged(line.trim_matches([' ', '\t']), LONGEST_LINE);
        anyhow!("line {number} (`{line}`): {cause}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::text::size::GIB;

    fn complaint(text: &str) -> String {
        parse::<Config>(text).unwrap_err().to_string()
    }

    #[test]
    fn a_file_from_windows_reads_the_same() {
        let text =
            "\u{feff}[[disk]]\r\nsize = '1.5 GB'\r\ndevice = 'cuda:0=1G'\r\nblock-size = 4096\r\n";
        let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            let disk = &read_toml::<Config>(bytes).unwrap().disk[0];
            assert_eq!((disk.size(), disk.block_size()), (Some(Size(GIB * 3 / 2)), 4096));
            assert_eq!(disk.device, ["cuda:0=1G".parse().unwrap()]);
            assert_eq!((disk.num_queues, disk.pin_limit), (64, Size(8 * GIB)));
        }
    }

    #[test]
    fn another_encoding_is_named_as_the_cause() {
        let complaint = |bytes: &[u8]| read_toml::<Config>(bytes).unwrap_err().to_string();
        assert!(complaint(b"[[disk]]\n# \xe9t\xe9\n").starts_with("line 2 is not UTF-8"));
        for text in ["[[disk]]\n", "# Disks\n", "control = 'a'\n"] {
            let unmarked: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            assert!(complaint(&unmarked).contains("UTF-16"), "{}", complaint(&unmarked));
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, start) in [
            ("[[disk]]\n\nszie = '1G'", "line 3 (`szie = '1G'`): unknown field `szie`"),
            ("[[disk]]\nsize = '1Q'", "line 2 (`size = '1Q'`): '1Q' is not a size"),
            ("[[disk]]\nsize = 4G", "line 2"),
            ("control = 'a'\ncontrol = 'b'", "line 2 (`control = 'b'`): duplicate key"),
        ] {
            assert!(complaint(text).starts_with(start), "{text:?}: {}", complaint(text));
        }
    }

    #[test]
    fn numbers_and_switches_may_be_in_quotes() {
        let text =
            "[[disk]]\nmax-iops = '200000'\nnum-queues = ' 4'\nthin = 'True'\nsize = '1\u{a0}G'";
        let disk = &parse::<Config>(text).unwrap().disk[0];
        assert_eq!((disk.max_iops, disk.num_queues, disk.thin), (200_000, 4, true));
        assert_eq!(disk.size(), Some(Size(GIB)));
    }

    #[test]
    fn a_common_slip_gets_its_cause_in_plain_words() {
        for (text, cause) in [
            ("[[disk]]\ndevice = ['ram', 'gpu']", "'gpu' is not a device"),
            ("[[disk]]\ncontrol-group = 'kvm'", "belongs at the top"),
            ("[disk]\nsize = '1G'", "[[disk]], in double brackets"),
            ("[disk.swap]\nsize = '1G'", "[[disk]], in double brackets"),
            ("[[disk]]\nsize\u{a0}= '1G'", "no-break space"),
            ("[[disk]]\nsize =\u{a0}'1G'", "no-break space"),
            ("[[disk]]\n\u{a0}\u{a0}size = '1G'", "no-break space"),
            ("[[disk]]\nsize = '1G'\u{a0}# large", "no-break space"),
            ("[[disk]]\nsize = \u{201c}1G\u{201d}", "curly quote"),
            ("[[disk]]\nmax\u{2011}iops = 5", "type a plain -"),
            ("[[disk]]\nthin = true\u{200b}", "U+200B"),
            ("[[disk]]\nmax-iops = 'many'", "'many' is not a whole number"),
            ("[[disk]]\nmax-iops = -1", "'-1' is not a whole number"),
            ("[[disk]]\nthin = 'yes'", "'yes' is not true or false"),
        ] {
            assert!(complaint(text).contains(cause), "{text:?}: {}", complaint(text));
        }
    }

    #[test]
    fn a_huge_line_or_an_escape_is_never_printed_as_it_is() {
        let huge = "x".repeat(1 << 19);
        for line in [
            huge.clone(),
            format!("{huge} = 1"),
            format!("size = '{huge}'"),
            format!("device = '{huge}'"),
            format!("engine = '{huge}'"),
            r#"device = "\u001b[2J\n""#.into(),
            "\x1b[2J".into(),
        ] {
            let complaint = complaint(&format!("[[disk]]\n{line}"));
            assert!(complaint.len() < 1000 && !complaint.contains(char::is_control), "{complaint}");
        }
    }
}
