//! One front end's connection: reading its messages until it leaves or we do.

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::event::{PollFd, PollFlags};

use super::client::ClientReport;
use super::kept::{Recorder, Resumed};
use super::listener::Listener;
use super::session::Session;
use super::stop::{Parting, Stop};
use super::wire;
use crate::disk::{Attachment, Process};
use crate::records::RecordStore;
use crate::sys::{poll, socket};
use crate::text::throttled_log::warn_throttled;

/// A newcomer is served once its front end has been quiet this long, and so has shown all rings.
const SETTLE: Duration = Duration::from_millis(100);
/// How often a guest whose requests are waiting is judged again. It adds to a migration's pause.
const RECONSIDER: Duration = Duration::from_millis(2);
/// For the rest of a message that has begun, or for room for its reply.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often the status is brought up to date, and blocked threads are freed.
const REFRESH: Duration = Duration::from_secs(1);
/// A second front end waits this long, in case the first is just leaving.
const TURN_AWAY: Duration = Duration::from_secs(2);
/// The longest that one connection's waiting requests hold up the resuming of the next.
const CATCH_UP: Duration = Duration::from_millis(200);

enum Ending {
    /// The front end has hung up.
    Left,
    Stopped(Parting),
}

pub struct Connection {
    stream: UnixStream,
    session: Session,
    report: ClientReport,
    last_message: Instant,
    /// Since when part of a message has been waiting.
    incomplete_since: Option<Instant>,
    /// Since when another front end has been waiting.
    knocked: Option<Instant>,
}

impl Connection {
    pub fn new(
        stream: UnixStream,
        attachment: Arc<Attachment>,
        record_store: &RecordStore,
        report: &ClientReport,
    ) -> Result<Self> {
        let process = Process::with_id(socket::peer_pid(&stream));
        let recorder = Recorder::new(record_store, &stream, process);
        Ok(Self::of(stream, Session::new(attachment, process, recorder)?, report))
    }

    /// It waits a moment for the queues to finish what was pending. So if the connection's state or
    /// one of its requests crashes the process, that is normally before the next connection is
    /// resumed, which is then not blamed too.
    pub fn resume(
        kept: Resumed,
        attachment: Arc<Attachment>,
        report: &ClientReport,
    ) -> Result<Self> {
        let stream = kept.stream.try_clone()?;
        if crate::sys::test_switch::on(&format!("crash-resuming-{}", attachment.disk.name())) {
            std::process::abort();
        }
        let mut session = Session::resume(attachment, kept)?;
        session.attachment.disk.replays.wait_for(CATCH_UP);
        session.note_if_resumed();
        Ok(Self::of(stream, session, report))
    }

    fn of(stream: UnixStream, session: Session, report: &ClientReport) -> Self {
        *report.lock() = Some(session.client());
        Self {
            stream,
            session,
            report: report.clone(),
            last_message: Instant::now(),
            incomplete_since: None,
            knocked: None,
        }
    }

    /// Serves the front end to the end. Others that knock at `listener` meanwhile are turned away.
    /// Returns the connection if it was only paused.
    pub fn serve(mut self, stop: &Stop, listener: &Listener) -> Option<Self> {
        let ending = self.converse(stop, listener);
        self.session.stop_all();
        self.session.note_if_resumed();
        let who = self.session.client().who();
        let is_handed_over = matches!(ending, Ok(Ending::Stopped(Parting::Reservation)));
        if is_handed_over && self.session.recorder.is_kept() {
            return None;
        }
        if socket::has_hung_up(&self.stream) {
            // A front end that has died in the middle of a migration has saved no guest.
            self.session.logging.is_on = false;
        }
        if let Err(error) = self.session.note_stop() {
            let name = self.session.attachment.disk.name();
            warn_throttled!("{name}: cannot record where {who} has stopped: {error:#}");
        }
        match ending {
            Ok(Ending::Stopped(Parting::Pause)) => {
                self.session.recorder.state(self.session.record());
                return Some(self);
            }
            Ok(Ending::Stopped(_)) => {}
            Err(error) if !socket::has_hung_up(&self.stream) => {
                // The guest may be back, so its data stays. Any other finds it wiped all the same.
                let name = self.session.attachment.disk.name();
                warn_throttled!("{name}: {who} was disconnected: {error:#}");
                self.session.attachment.disk.expect_return();
            }
            Ok(Ending::Left) | Err(_) => {
                // The connection stays on record until this is done, so a kill cannot skip it.
                if self.session.judgement.has_joined {
                    self.session.attachment.disk.log_visit(format_args!("{who} has left"));
                    self.session.attachment.leave();
                }
            }
        }
        self.close();
        None
    }

    /// No queue may be running.
    pub fn close(mut self) {
        // In this order, or the next process could take our hang-up for the front end's.
        self.session.recorder.forget();
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
    }

    fn converse(&mut self, stop: &Stop, listener: &Listener) -> Result<Ending> {
        let mut unblocked = Instant::now();
        loop {
            if let Some(parting) = stop.asked() {
                return Ok(Ending::Stopped(parting));
            }
            if socket::has_hung_up(&self.stream) {
                return Ok(Ending::Left);
            }
            let has_input = rustix::io::ioctl_fionread(&self.stream)? > 0;
            let settled = !has_input && self.last_message.elapsed() >= SETTLE;
            self.session.reconcile(settled)?;
            self.session.note_if_resumed();
            *self.report.lock() = Some(self.session.client());
            if unblocked.elapsed() >= REFRESH {
                self.session.unblock();
                unblocked = Instant::now();
            }
            if has_input {
                self.take_message()?;
            } else {
                let timeout = if self.session.held.is_some() { RECONSIDER } else { REFRESH };
                self.wait(stop, listener.get().as_deref(), timeout)?;
            }
        }
    }

    /// Handles the next message, or waits a moment if only part of it has come.
    fn take_message(&mut self) -> Result<()> {
        if !wire::has_message(&self.stream)? {
            let waited = self.incomplete_since.get_or_insert_with(Instant::now).elapsed();
            ensure!(waited < MESSAGE_TIMEOUT, "it sent half a message, or does not read replies");
            std::thread::sleep(Duration::from_millis(1));
            return Ok(());
        }
        self.incomplete_since = None;
        self.session.recorder.begin_message();
        let frame = wire::receive(&self.stream)?;
        let code = frame.code;
        let handled = self.session.handle(frame);
        if let Some(reply) = handled.reply {
            wire::reply(&self.stream, code, &reply)?;
        }
        handled.outcome?;
        self.session.recorder.end_message(self.session.record());
        self.last_message = Instant::now();
        Ok(())
    }

    /// Sleeps until something happens, or something is due.
    fn wait(
        &mut self,
        stop: &Stop,
        listener: Option<&UnixListener>,
        timeout: Duration,
    ) -> Result<()> {
        let mut fds =
            vec![PollFd::new(&self.stream, PollFlags::IN), PollFd::new(&stop.event, PollFlags::IN)];
        if let (Some(listener), None) = (listener, self.knocked) {
            fds.push(PollFd::new(listener, PollFlags::IN));
        }
        poll(&mut fds, Some(timeout));
        if !fds[1].revents().is_empty() {
            stop.event.clear();
        }
        if !fds[0].revents().is_empty() {
            // Out-of-band data is readable without being input, and would keep this thread awake.
            let has_input = rustix::io::ioctl_fionread(&self.stream)? > 0;
            ensure!(has_input || socket::has_hung_up(&self.stream), "it sent something unreadable");
            return Ok(());
        }
        if fds.get(2).is_some_and(|fd| !fd.revents().is_empty()) {
            self.knocked = Some(Instant::now());
        }
        if self.knocked.take_if(|at| at.elapsed() >= TURN_AWAY).is_some() {
            let waiting = std::iter::from_fn(|| listener?.accept().ok()).take(64).count();
            let name = self.session.attachment.disk.name();
            warn_throttled!("{name}: it is in use, so {waiting} more front ends were turned away");
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        *self.report.lock() = None;
    }
}
