//! The `top` subcommand.

mod screen;

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ratatui::Frame;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Wrap};

use self::screen::Looks;
use super::args::Daemon;
use super::ask::ask;
use crate::api::Request;
use crate::api::status::Status;

const PERIOD: Duration = Duration::from_secs(1);

pub fn run(daemon: &Daemon) -> Result<()> {
    ensure!(std::io::stdout().is_terminal(), "top needs a terminal: use `status` instead");
    ask::<Status>(daemon, &Request::Status {})?;
    let outcome = watch(daemon, &mut ratatui::try_init()?);
    ratatui::restore();
    outcome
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
        let position = match last_start {
            0 => String::new(),
            _ => format!("   line {} of {}", self.first_line + 1, lines.len()),
        };
        let heading = format!("vhost-user-vram   q quits; arrows, PgUp, PgDn scroll{position}");
        frame.render_widget(Line::from(heading).bold(), title);
        let shown = Paragraph::new(lines[self.first_line..].to_vec()).wrap(Wrap { trim: false });
        frame.render_widget(shown, body);
    }

    /// Going too far is put right by the next `draw`.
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

fn watch(daemon: &Daemon, terminal: &mut ratatui::DefaultTerminal) -> Result<()> {
    let mut looks = Looks::default();
    let mut view = View::default();
    loop {
        let status = ask::<Status>(daemon, &Request::Status {});
        let looked = Instant::now();
        let lines = match status {
            Ok(status) => looks.lines(status, looked),
            Err(error) => vec![Line::from(format!("{error:#}")).red()],
        };
        while looked.elapsed() < PERIOD {
            terminal.draw(|frame| view.draw(frame, &lines))?;
            if !event::poll(PERIOD.saturating_sub(looked.elapsed()))? {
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
        assert!(
            end.contains("<wrapped>") && end.contains("<60>") && end.contains("q quits"),
            "{end}"
        );
        assert_eq!(after(KeyCode::Down), end);
    }
}
