//! The log on standard error, filtered by `RUST_LOG`. Nothing waits for a reader that has stopped.
//!
//! A thread does the writing. Whoever logs waits for it only while standard error has room, so a
//! line is normally out before the next thing happens, and an exit loses none.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

use env_filter::Filter;
use log::{Level, LevelFilter};
use rustix::event::PollFlags;

use crate::text::quote::abridged;

/// In characters. A line this long can only be quoting its input.
const LONGEST_LINE: usize = 2000;
/// Lines that may wait for the reader. More are dropped, and counted.
const BACKLOG: usize = 256;
/// For a file that claims to have room and still blocks, as one on a dead file server does.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// A line, and a channel that is closed once it has been written.
type Entry = (String, SyncSender<()>);

/// The channel to the writing thread. `None` if the thread could not be started.
static WRITER: OnceLock<Option<SyncSender<Entry>>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);
/// A thread has given up waiting for the write that is in progress, so no other waits for it.
static STUCK: AtomicBool = AtomicBool::new(false);

struct Logger(Filter);

pub fn install() {
    let filter = filter(&std::env::var("RUST_LOG").unwrap_or_default());
    log::set_max_level(filter.filter());
    let _ = log::set_boxed_logger(Box::new(Logger(filter)));
}

/// This crate logs at `info`, unless `directives` has a level for it or for all crates. So a
/// `RUST_LOG` that is meant for another program does not hide our errors.
fn filter(directives: &str) -> Filter {
    let mut builder = env_filter::Builder::new();
    if !directives.split([',', '/']).any(|it| it.trim().parse::<LevelFilter>().is_ok()) {
        builder.filter_module("vhost_user_vram", LevelFilter::Info);
    }
    if let Err(error) = builder.try_parse(directives) {
        write_if_room(&format!("warning: RUST_LOG is ignored: {error}\n"));
        return filter("");
    }
    builder.build()
}

fn write(line: &str) {
    let _ = std::io::stderr().write_all(line.as_bytes());
}

fn has_room() -> bool {
    crate::sys::is_ready(std::io::stderr(), PollFlags::OUT, Some(Duration::ZERO))
}

fn write_if_room(line: &str) {
    if has_room() {
        write(line);
    }
}

fn start_writer() -> Option<SyncSender<Entry>> {
    let (sender, entries) = sync_channel::<Entry>(BACKLOG);
    let work = move || {
        // A signal goes to any thread that has not blocked it.
        crate::sys::signals::block();
        for (line, _written) in entries {
            write(&line);
            STUCK.store(false, Relaxed);
            if let lost @ 1.. = DROPPED.swap(0, Relaxed) {
                write(&format!("warning: {lost} lines were dropped, since the log was not read\n"));
            }
        }
    };
    crate::sys::spawn("log", work).ok().map(|_| sender)
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        self.0.enabled(metadata)
    }

    fn log(&self, record: &log::Record<'_>) {
        if !self.0.matches(record) {
            return;
        }
        let text = abridged(record.args().to_string().trim_end(), LONGEST_LINE);
        let line = match record.level() {
            Level::Error => format!("error: {text}\n"),
            Level::Warn => format!("warning: {text}\n"),
            Level::Info => format!("{text}\n"),
            Level::Debug | Level::Trace => format!("debug: {}: {text}\n", record.target()),
        };
        // A process must have only one thread while it confines itself or takes its inheritance.
        // So a debug line on the main thread never starts the writer.
        let may_start = record.level() <= Level::Info || thread::current().name() != Some("main");
        let writer = if may_start { Some(WRITER.get_or_init(start_writer)) } else { WRITER.get() };
        let Some(Some(writer)) = writer else { return write_if_room(&line) };
        let (done, written) = sync_channel(0);
        if writer.try_send((line, done)).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        } else if has_room()
            && !STUCK.load(Relaxed)
            && written.recv_timeout(WRITE_TIMEOUT) == Err(RecvTimeoutError::Timeout)
        {
            STUCK.store(true, Relaxed);
        }
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_log_sets_levels_and_one_for_another_program_hides_nothing() {
        for (directives, target, level, is_shown) in [
            ("", "vhost_user_vram::cli", Level::Info, true),
            ("", "vhost_user_vram::cli", Level::Debug, false),
            ("", "zbus", Level::Error, false),
            ("debug", "vhost_user_vram::cli", Level::Debug, true),
            ("vhost_user_vram=warn", "vhost_user_vram::cli", Level::Info, false),
            ("other=debug", "vhost_user_vram::cli", Level::Info, true),
        ] {
            let line = log::Metadata::builder().target(target).level(level).build();
            assert_eq!(filter(directives).enabled(&line), is_shown, "{directives:?} {line:?}");
        }
    }
}
