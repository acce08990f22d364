//! The `top` subcommand.

use std::collections::HashMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Paragraph;

use super::args::Daemon;
use super::ask::ask;
use super::render;
use crate::daemon::control::Request;
use crate::daemon::status::{Io, Status};
use crate::size::Size;

const PERIOD: Duration = Duration::from_secs(1);
const HEAD: [&str; 8] =
    ["QUEUE", "READS/S", "READ/S", "WRITES/S", "WRITTEN/S", "ERRORS", "P50", "P99"];

/// The counts at the last look, by disk and queue.
#[derive(Default)]
struct Previous(HashMap<(String, String), (Io, Instant)>);

impl Previous {
    fn row(&mut self, disk: &str, queue: String, io: &Io, now: Instant) -> [String; 8] {
        let (old, then) = self
            .0
            .insert((disk.into(), queue.clone()), (io.clone(), now))
            .unwrap_or((io.clone(), now));
        let rate = |count: fn(&Io) -> u64| {
            count(io).saturating_sub(count(&old)) as f64 / (now - then).as_secs_f64().max(1e-3)
        };
        let bytes = |count| Size(rate(count) as u64).to_string();
        let (reads, writes) =
            (render::count(rate(|it| it.reads)), render::count(rate(|it| it.writes)));
        let [p50, p99, _] = io.latency.all().map(render::duration);
        [
            queue,
            reads,
            bytes(|it| it.read_bytes),
            writes,
            bytes(|it| it.written_bytes),
            io.errors.to_string(),
            p50,
            p99,
        ]
    }

    fn lines(&mut self, status: &Status, now: Instant) -> Vec<Line<'static>> {
        let mut lines = Vec::new();
        for disk in &status.disks {
            let (size, pinned, client) =
                (Size(disk.size), Size(disk.pinned_bytes), render::client(disk));
            lines.push(
                Line::from(format!("{}: {size}, {pinned} pinned, client: {client}", disk.name))
                    .bold(),
            );
            for home in &disk.homes {
                let line = Line::from(format!("{}: {}", render::home(home), home.engine));
                lines.push(if home.lost_bytes > 0 { line.red() } else { line });
            }
            let queues = disk.queues.iter().map(|queue| (queue.index.to_string(), &queue.io));
            let rows = [("all".into(), &disk.io)].into_iter().chain(queues);
            let table =
                render::table(HEAD, rows.map(|(queue, io)| self.row(&disk.name, queue, io, now)));
            for (index, text) in table.lines().chain([""]).enumerate() {
                let line = Line::from(text.to_owned());
                lines.push(if index == 0 { line.reversed() } else { line });
            }
        }
        lines
    }
}

pub fn run(daemon: &Daemon) -> Result<()> {
    ensure!(std::io::stdout().is_terminal(), "top needs a terminal: use `status` instead");
    ask::<Status>(daemon, &Request::Status {})?;
    let outcome = watch(daemon, &mut ratatui::try_init()?);
    ratatui::restore();
    outcome
}

fn watch(daemon: &Daemon, terminal: &mut ratatui::DefaultTerminal) -> Result<()> {
    let (mut previous, mut scroll) = (Previous::default(), 0u16);
    loop {
        let (status, looked) = (ask::<Status>(daemon, &Request::Status {}), Instant::now());
        let title =
            "vhost-user-vram   q quits, arrows scroll; latencies are since the process started";
        let mut lines = vec![Line::from(title), Line::default()];
        match status {
            Ok(status) => lines.extend(previous.lines(&status, looked)),
            Err(error) => lines.push(Line::from(format!("{error:#}")).red()),
        }
        while looked.elapsed() < PERIOD {
            terminal.draw(|frame| {
                frame.render_widget(Paragraph::new(lines.clone()).scroll((scroll, 0)), frame.area())
            })?;
            if !event::poll(PERIOD.saturating_sub(looked.elapsed()))? {
                break;
            }
            let Event::Key(key) = event::read()? else { continue };
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Up => scroll = scroll.saturating_sub(1),
                KeyCode::Down => scroll = (scroll + 1).min(lines.len() as u16 - 1),
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_come_from_two_looks_and_survive_a_restart() {
        let (mut previous, start) = (Previous::default(), Instant::now());
        let mut look = |reads, seconds| {
            let io = Io { reads, read_bytes: reads * 4096, ..Io::default() };
            previous.row("disk", "0".into(), &io, start + Duration::from_secs(seconds))[1..3]
                .join(" ")
        };
        assert_eq!([look(500, 0), look(2548, 2), look(7, 3)], ["0 0 B", "1024 4 MiB", "0 0 B"]);
    }
}
