//! The `top` subcommand: the newest status, with rates and latencies from the ones before it.

use std::collections::{BTreeMap, VecDeque};
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ratatui::Frame;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Wrap};

use super::client::Daemon;
use super::output::{count, duration, size, table};
use super::render;
use crate::api::Request;
use crate::api::status::{DeviceStatus, DiskStatus, IoCounts, Status};
use crate::transfer::Latencies;

const PERIOD: Duration = Duration::from_secs(1);
/// Latencies are those of the requests in this many periods.
const LATENCY_PERIODS: usize = 5;

pub fn run(daemon: &Daemon) -> Result<()> {
    ensure!(std::io::stdout().is_terminal(), "top needs a terminal: use `status` instead");
    daemon.ask::<Status>(&Request::Status {})?;
    let outcome = watch(daemon, &mut ratatui::try_init()?);
    ratatui::restore();
    outcome
}

fn watch(daemon: &Daemon, terminal: &mut ratatui::DefaultTerminal) -> Result<()> {
    let mut history = History::default();
    let mut view = View::default();
    loop {
        let status = daemon.ask(&Request::Status {});
        let polled = Instant::now();
        let lines = match status {
            Ok(status) => history.add(status, polled),
            Err(error) => vec![Line::from(format!("{error:#}")).red()],
        };
        while polled.elapsed() < PERIOD {
            terminal.draw(|frame| view.draw(frame, &lines))?;
            if !event::poll(PERIOD.saturating_sub(polled.elapsed()))? {
                break;
            }
            let Event::Key(key) = event::read()? else { continue };
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                other => view.scroll(other),
            }
        }
    }
}

/// The part of the lines that the terminal shows.
#[derive(Default)]
struct View {
    first_line: usize,
    height: usize,
}

impl View {
    fn draw(&mut self, frame: &mut Frame<'_>, lines: &[Line<'static>]) {
        let [title, body] =
            Layout::vertical([Constraint::Length(1), Constraint::Fill(1)]).areas(frame.area());
        self.height = body.height.into();
        // Scrolling stops once the last line shows. A line that wraps takes several rows, and one
        // more is allowed for the space that is lost by breaking between words.
        let width = usize::from(body.width.max(1));
        let mut rows = 0;
        let fit_at_the_end = lines.iter().rev().take_while(|line| {
            rows += if line.width() <= width { 1 } else { line.width().div_ceil(width) + 1 };
            rows <= self.height
        });
        let last_start = lines.len().saturating_sub(fit_at_the_end.count().max(1));
        self.first_line = self.first_line.min(last_start);
        let mut heading = String::from("vhost-user-vram   q quits; arrows, PgUp, PgDn scroll");
        if last_start > 0 {
            heading += &format!("   line {} of {}", self.first_line + 1, lines.len());
        }
        frame.render_widget(Line::from(heading).bold(), title);
        let shown = Paragraph::new(lines[self.first_line..].to_vec()).wrap(Wrap { trim: false });
        frame.render_widget(shown, body);
    }

    /// The next `draw` clamps a position that is past the end.
    fn scroll(&mut self, key: KeyCode) {
        self.first_line = match key {
            KeyCode::Up => self.first_line.saturating_sub(1),
            KeyCode::Down => self.first_line.saturating_add(1),
            KeyCode::PageUp => self.first_line.saturating_sub(self.height),
            KeyCode::PageDown => self.first_line.saturating_add(self.height),
            KeyCode::Home => 0,
            KeyCode::End => usize::MAX,
            _ => self.first_line,
        };
    }
}

/// The last few statuses of one serving process, oldest first.
#[derive(Default)]
struct History(VecDeque<(Status, Instant)>);

impl History {
    /// Returns the lines that show `status`.
    fn add(&mut self, status: Status, now: Instant) -> Vec<Line<'static>> {
        // A new serving process counts from zero.
        self.0.retain(|(earlier, _)| earlier.pid == status.pid);
        let mut lines = device_lines(&status.devices);
        let remarks = status.cards.iter().flat_map(render::card_remarks);
        lines.extend(remarks.map(|remark| Line::from(remark).yellow()));
        for disk in &status.disks {
            lines.extend(disk_lines(disk).into_iter().chain(self.queue_lines(disk, now)));
        }
        if self.0.len() == LATENCY_PERIODS {
            self.0.pop_front();
        }
        self.0.push_back((status, now));
        lines
    }

    fn queue_lines(&self, disk: &DiskStatus, now: Instant) -> Vec<Line<'static>> {
        let mut earlier = self.0.iter().filter_map(|(status, when)| {
            Some((status.disks.iter().find(|other| other.name == disk.name)?, *when))
        });
        let (oldest, _) = earlier.clone().next().unwrap_or((disk, now));
        let (previous, then) = earlier.next_back().unwrap_or((disk, now));
        let seconds = (now - then).as_secs_f64().max(1e-3);
        let row = |name: String, old: &IoCounts, new: &IoCounts, [p50, p99]: [String; 2]| {
            let [reads, read, writes, written] = rates(old, new, seconds);
            [name, reads, read, writes, written, new.errors.to_string(), p50, p99]
        };
        let latencies = latencies_between(&oldest.latency_buckets, &disk.latency_buckets);
        let mut rows = vec![row("all".into(), &previous.io, &disk.io, latencies)];
        // With one queue, its row would only repeat the sum.
        for queue in disk.queues.iter().filter(|_| disk.queues.len() > 1) {
            let old = previous.queues.iter().find(|other| other.index == queue.index);
            let old = old.map(|old| old.io.clone()).unwrap_or_default();
            rows.push(row(queue.index.to_string(), &old, &queue.io, Default::default()));
        }
        table_lines(table("QUEUE|READS/S|READ/S|WRITES/S|WRITTEN/S|ERRORS|P50|P99", rows))
    }
}

fn table_lines(table: String) -> Vec<Line<'static>> {
    let mut lines = table.lines().map(|text| Line::from(text.to_owned()));
    lines.next().map(Line::reversed).into_iter().chain(lines).collect()
}

fn device_lines(devices: &[DeviceStatus]) -> Vec<Line<'static>> {
    let row = |it: &DeviceStatus| {
        let used = it.free_bytes.map(|free| it.total_bytes.saturating_sub(free));
        let [used, free] = [used, it.free_bytes].map(|bytes| bytes.map_or("unknown".into(), size));
        [it.device.to_string(), size(it.used_bytes), used, free, size(it.total_bytes)]
    };
    let mut lines = table_lines(table("DEVICE|DISKS|USED|FREE|TOTAL", devices.iter().map(row)));
    lines.extend(devices.iter().filter_map(render::failure).map(|it| Line::from(it).red()));
    lines
}

fn disk_lines(disk: &DiskStatus) -> Vec<Line<'static>> {
    let title = format!("{}: {}, client: {}", disk.name, size(disk.size), render::client(disk));
    let mut lines = vec![Line::default(), Line::from(title).bold()];
    if render::is_parked(disk) {
        let names = disk.life.holds.join(", ");
        let by = if names.is_empty() { names } else { format!(", held by {names}") };
        lines.push(Line::from(format!("{} PARKED{by}", size(disk.life.parked_bytes))).yellow());
    }
    lines.extend(disk.compression.as_ref().map(render::compression).map(Line::from));
    lines.extend(disk.cache.as_ref().map(|it| Line::from(format!("Cache: {}", render::cache(it)))));
    for part in &disk.homes {
        let line = Line::from(render::placement(part));
        lines.push(if part.lost_bytes > 0 { line.red() } else { line });
    }
    lines
}

/// Reads and writes a second, in requests and in bytes, between two counts.
fn rates(old: &IoCounts, new: &IoCounts, seconds: f64) -> [String; 4] {
    let rate = |of: fn(&IoCounts) -> u64| of(new).saturating_sub(of(old)) as f64 / seconds;
    let (read, written) = (rate(|io| io.read_bytes) as u64, rate(|io| io.written_bytes) as u64);
    [count(rate(|io| io.reads)), size(read), count(rate(|io| io.writes)), size(written)]
}

/// The median and the 99th percentile of the requests that `new` has and `old` lacks.
fn latencies_between(old: &[(u64, u64)], new: &[(u64, u64)]) -> [String; 2] {
    let old: BTreeMap<_, _> = old.iter().copied().collect();
    let old_count = |limit| old.get(&limit).copied().unwrap_or(0);
    let added = new.iter().map(|&(limit, count)| (limit, count.saturating_sub(old_count(limit))));
    let recent = Latencies::from_buckets(added);
    [0.5, 0.99].map(|fraction| duration(recent.percentile(fraction)))
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    #[test]
    fn every_line_can_be_scrolled_to_on_a_small_terminal() {
        let mut lines: Vec<_> = (1..=60).map(|number| Line::from(format!("<{number}>"))).collect();
        lines[58] = Line::from(format!("{} <wrapped>", "word ".repeat(30)));
        let mut terminal = Terminal::new(TestBackend::new(80, 24)).unwrap();
        let mut view = View::default();
        let mut after = |key| {
            view.scroll(key);
            terminal.draw(|frame| view.draw(frame, &lines)).unwrap();
            terminal.backend().to_string()
        };
        let top = after(KeyCode::Up);
        assert!(top.contains("<1>") && top.contains("<23>") && !top.contains("<24>"), "{top}");
        assert!(after(KeyCode::PageDown).contains("line 24 of 60"));
        let end = after(KeyCode::End);
        assert!(["<wrapped>", "<60>", "q quits"].iter().all(|text| end.contains(text)), "{end}");
        assert_eq!(after(KeyCode::Down), end);
    }

    #[test]
    fn rates_come_from_two_counts_and_are_never_negative() {
        let io = |reads| IoCounts { reads, read_bytes: reads * 4096, ..IoCounts::default() };
        assert_eq!(rates(&io(500), &io(2548), 2.0)[..2], ["1024", "4 MiB"]);
        assert_eq!(rates(&io(2548), &io(7), 1.0)[..2], ["0", "0 B"]);
    }

    #[test]
    fn latencies_leave_the_old_requests_out() {
        let (fast, slow) = (8192, 8 << 20);
        let old = [(fast, 1_000_000)];
        let new = [(fast, 1_000_000), (slow, 3)];
        assert_eq!(latencies_between(&old, &new), [slow, slow].map(duration));
        assert_eq!(latencies_between(&[], &new), [fast, fast].map(duration));
        assert_eq!(latencies_between(&new, &new), ["-", "-"]);
    }
}
