//! The log on standard error. Nothing waits for a reader that has stopped reading.
//!
//! A thread does the writing. Whoever logs waits for it only while standard error has room, so a
//! line is normally out before the next thing happens, and an exit loses none.

use std::io::Write;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{RecvTimeoutError, SyncSender, sync_channel};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use crate::text::quote::abridged;

/// In characters. A line this long can only be quoting its input.
const LONGEST_LINE: usize = 2000;
/// Lines that may wait for the reader. More are dropped, and counted.
const BACKLOG: usize = 256;
/// For a file that claims to have room and still blocks, as one on a dead file server does.
const PATIENCE: Duration = Duration::from_secs(2);

/// A line, and a channel that is closed once it has been written.
type Entry = (String, SyncSender<()>);

static DROPPED: AtomicU64 = AtomicU64::new(0);
/// Someone has given up waiting for the write that is in progress.
static STUCK: AtomicBool = AtomicBool::new(false);

struct Logger;

pub fn install() {
    let _ = log::set_logger(&Logger);
    log::set_max_level(log::LevelFilter::Info);
}

fn write(line: &str) {
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// `None` if no thread could be started.
fn writer() -> Option<&'static SyncSender<Entry>> {
    static WRITER: OnceLock<Option<SyncSender<Entry>>> = OnceLock::new();
    let start = || {
        let (sender, entries) = sync_channel::<Entry>(BACKLOG);
        let work = move || {
            // A signal goes to any thread that has not blocked it.
            crate::sys::signals::block();
            for (line, _written) in entries {
                write(&line);
                STUCK.store(false, Relaxed);
                let dropped = DROPPED.swap(0, Relaxed);
                if dropped > 0 {
                    write(&format!(
                        "warning: {dropped} lines were dropped, since the log was not read\n"
                    ));
                }
            }
        };
        crate::sys::spawn("log", work).ok().map(|_| sender)
    };
    WRITER.get_or_init(start).as_ref()
}

fn has_room() -> bool {
    let stderr = std::io::stderr();
    let mut fds = [PollFd::new(&stderr, PollFlags::OUT)];
    crate::sys::poll(&mut fds, Some(Duration::ZERO));
    !fds[0].revents().is_empty()
}

fn emit(line: String) {
    let Some(writer) = writer() else {
        if has_room() {
            write(&line);
        }
        return;
    };
    let (done, written) = sync_channel(0);
    if writer.try_send((line, done)).is_err() {
        DROPPED.fetch_add(1, Relaxed);
    } else if has_room()
        && !STUCK.load(Relaxed)
        && written.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout)
    {
        STUCK.store(true, Relaxed);
    }
}

impl log::Log for Logger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        metadata.target().starts_with("vhost_user_vram")
    }

    fn log(&self, record: &log::Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let level = match record.level() {
            log::Level::Error => "error: ",
            log::Level::Warn => "warning: ",
            _ => "",
        };
        emit(format!("{level}{}\n", abridged(record.args().to_string().trim_end(), LONGEST_LINE)));
    }

    fn flush(&self) {}
}
