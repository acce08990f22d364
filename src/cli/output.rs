//! Printing results.

use std::io::Write;

use anyhow::Result;

/// Prints to standard output. A reader that has left is no reason to stop a daemon.
pub fn say(text: impl AsRef<str>) {
    let _ = writeln!(std::io::stdout(), "{}", text.as_ref().trim_end());
}

pub fn say_json(value: &impl serde::Serialize) -> Result<()> {
    say(serde_json::to_string_pretty(value)?);
    Ok(())
}
