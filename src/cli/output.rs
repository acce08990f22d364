//! Printing: results, tables, figures and progress.

use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::text::size::Size;

/// Prints to standard output. A reader that has left is no reason to panic, or to stop a daemon.
pub fn say(text: impl AsRef<str>) {
    let _ = writeln!(std::io::stdout(), "{}", text.as_ref().trim_end());
}

/// Prints to standard error, whatever the log's level.
pub fn remark(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Aligns `rows` under `head`, which is the columns' titles with `|` between them.
pub fn table<const N: usize>(head: &str, rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut titles = head.split('|');
    let head = std::array::from_fn(|_| titles.next().unwrap_or_default().into());
    let rows: Vec<_> = [head].into_iter().chain(rows).collect();
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells: String = (0..N).map(|at| format!("{:1$}  ", row[at], widths[at])).collect();
        cells.trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Whether a shell takes `word` as it is.
pub fn is_plain(word: &str) -> bool {
    !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./,=:@+%".contains(c))
}

/// Quotes `word` only if it must be, since a shell keeps the quotes in the result of `$(...)`.
/// `shlex` alone would quote each `=` and `,`.
pub fn for_shell(word: &str) -> anyhow::Result<String> {
    Ok(if is_plain(word) { word.into() } else { shlex::try_quote(word)?.into() })
}

pub fn size(bytes: u64) -> String {
    Size(bytes).to_string()
}

pub fn count(number: f64) -> String {
    match number {
        1e6.. => format!("{:.2}M", number / 1e6),
        1e4.. => format!("{:.0}k", number / 1e3),
        _ => format!("{number:.0}"),
    }
}

pub fn duration(ns: u64) -> String {
    match ns {
        0 => "-".into(),
        1..1_000_000 => format!("{:.1} µs", ns as f64 / 1e3),
        _ => format!("{:.1} ms", ns as f64 / 1e6),
    }
}

/// Shows on standard error how far a copy has come: as a bar, or without a terminal as a line for
/// each tenth.
#[derive(Default)]
pub struct ProgressMeter {
    bar: Option<ProgressBar>,
    /// When the first report came, and how much was done by then.
    first: Option<(Instant, u64)>,
}

impl ProgressMeter {
    /// Whether the daemon has reported any progress.
    pub fn has_begun(&self) -> bool {
        self.first.is_some()
    }

    pub fn show(&mut self, done: u64, total: u64) {
        if total == 0 {
            return;
        }
        let last_tenth = self.bar.as_ref().map(|bar| bar.position() * 10 / total);
        // After a kill the request is sent again, and counts from zero.
        self.first.take_if(|(_, done_then)| *done_then > done);
        let (began, done_then) = *self.first.get_or_insert((Instant::now(), done));
        let text = describe(done, total, done - done_then, began.elapsed());
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("[{bar:20}] {msg}").expect("it is valid");
            let bar = ProgressBar::new(total).with_style(style.progress_chars("#."));
            bar.with_finish(ProgressFinish::Abandon)
        });
        if bar.is_hidden() && last_tenth != Some(done * 10 / total) {
            remark(&text);
        }
        bar.set_length(total);
        bar.set_position(done);
        bar.set_message(text);
    }
}

/// The last `recent` bytes have taken `time`.
fn describe(done: u64, total: u64, recent: u64, time: Duration) -> String {
    let mut text = format!("{:3}%  {} of {}", done * 100 / total, Size(done), Size(total));
    if recent > 0 && done < total {
        let rate = recent as f64 / time.as_secs_f64();
        let left = ((total - done) as f64 / rate).ceil() as u64;
        text += &format!(", {}/s, {}:{:02} left", Size(rate as u64), left / 60, left % 60);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::size::GIB;

    #[test]
    fn the_rate_and_the_time_left_come_from_what_was_seen_to_move() {
        assert_eq!(describe(GIB, 8 * GIB, 0, Duration::ZERO), " 12%  1 GiB of 8 GiB");
        assert_eq!(
            describe(2 * GIB, 8 * GIB, GIB, Duration::from_secs(16)),
            " 25%  2 GiB of 8 GiB, 64 MiB/s, 1:36 left"
        );
    }
}
