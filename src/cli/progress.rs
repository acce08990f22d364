//! How far a move or a save has come, on standard error: a bar on a terminal, else a line a tenth.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use crate::text::size::Size;

const BAR_WIDTH: u64 = 20;

pub struct Progress {
    on_terminal: bool,
    /// When the first report came, and how much was done by then.
    first: Option<(Instant, u64)>,
    tenth_shown: Option<u64>,
}

impl Progress {
    pub fn new() -> Self {
        Self { on_terminal: std::io::stderr().is_terminal(), first: None, tenth_shown: None }
    }

    /// Whether the daemon has reported any progress.
    pub fn has_begun(&self) -> bool {
        self.first.is_some()
    }

    pub fn show(&mut self, done: u64, total: u64) {
        if total == 0 {
            return;
        }
        // After a kill the request is sent again, and counts from zero.
        self.first.take_if(|(_, done_then)| *done_then > done);
        let (began, done_then) = *self.first.get_or_insert((Instant::now(), done));
        let text = describe(done, total, done - done_then, began.elapsed());
        let tenth = Some(done * 10 / total);
        if self.on_terminal {
            let filled = "#".repeat((done.min(total) * BAR_WIDTH / total) as usize);
            let _ = write!(std::io::stderr(), "\r\x1b[K[{filled:.<0$}] {text}", BAR_WIDTH as usize);
        } else if tenth != self.tenth_shown {
            let _ = writeln!(std::io::stderr(), "{text}");
        }
        self.tenth_shown = tenth;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.on_terminal && self.tenth_shown.is_some() {
            let _ = writeln!(std::io::stderr());
        }
    }
}

/// `recent` bytes have taken `time`.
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
