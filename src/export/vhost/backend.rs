//! A disk's socket, and the thread that serves one front end after another on it: accepting or
//! resuming a connection, and reading its messages until the front end leaves or we do.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

use super::client::Client;
use super::in_flight::{IN_FLIGHT, InFlightRegion};
use super::message::Message;
use super::persist::{IN_MESSAGE, LastProcess, PersistedConnection, Recorder};
use super::session::Session;
use super::vring::Vring;
use crate::disk::{Attachment, Disk};
use crate::records::{RecordStore, Records};
use crate::sys::sync::EventFd;
use crate::sys::{poll, socket, spawn};
use crate::text::throttled_log::warn_throttled;

/// How long the thread waits before it tries something again, or looks whether to stop.
const RETRY: Duration = Duration::from_millis(100);
/// A newcomer is served once its front end has been quiet this long, and so has shown all rings.
const SETTLE: Duration = Duration::from_millis(100);
/// How often a guest whose requests are waiting is judged again. It adds to a migration's pause.
const RECONSIDER: Duration = Duration::from_millis(2);
/// For the rest of a message that has begun, or for room for its reply.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often the status is brought up to date, and blocked workers are freed.
const REFRESH: Duration = Duration::from_secs(1);
/// A second front end waits this long, in case the first is just leaving.
const TURN_AWAY: Duration = Duration::from_secs(2);
/// The longest that one connection's waiting requests hold up the resuming of the next.
const CATCH_UP: Duration = Duration::from_millis(200);

pub enum Socket {
    Listening(UnixListener),
    /// Passed in already connected. There is no front end after this one.
    Connected(UnixStream),
}

impl Socket {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        if !socket::is_listening(&fd)? {
            return Ok(Self::Connected(fd.into()));
        }
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self::Listening(fd.into()))
    }
}

/// Serves a disk over vhost-user.
pub struct Backend {
    endpoint: Arc<Endpoint>,
    running: Mutex<Option<(Arc<Mailbox>, Thread)>>,
    /// The connection that [`Self::pause`] has left open.
    paused: Mutex<Option<Connection>>,
}

/// A thread that is paused returns its connection.
type Thread = JoinHandle<Option<Connection>>;

impl Backend {
    /// Nothing is served until it is started. Connections are persisted in `record_store`.
    pub fn new(
        disk: Arc<Disk>,
        listener: Option<UnixListener>,
        records: &mut Records,
        record_store: RecordStore,
    ) -> Result<Self> {
        let listener = Mutex::new(listener.map(Arc::new));
        let in_flight = Mutex::new(records.take_fd(IN_FLIGHT)?.map(File::from));
        let client = Mutex::default();
        let endpoint = Arc::new(Endpoint { disk, record_store, in_flight, listener, client });
        Ok(Self { endpoint, running: Mutex::default(), paused: Mutex::default() })
    }

    /// Serves `first` or a connection that was paused, and then whoever connects.
    pub fn start(&self, first: Option<UnixStream>) -> Result<()> {
        let endpoint = &self.endpoint;
        let connection = match first {
            Some(stream) => Some(Connection::open(endpoint, stream, endpoint.attach_at_once()?)?),
            None => self.paused.lock().take(),
        };
        self.spawn(connection)
    }

    /// Carries on with the front end of an earlier process, or hangs up if that cannot be done.
    pub fn resume(&self, persisted: PersistedConnection, last: LastProcess) -> Result<()> {
        let Endpoint { disk, record_store, .. } = &*self.endpoint;
        let resumed = Connection::resume(&self.endpoint, persisted.0, last);
        if let Err(error) = &resumed {
            log::warn!("{}: its front end has to reconnect: {error:#}", disk.name());
            PersistedConnection::discard(record_store);
            disk.expect_return();
        }
        self.spawn(resumed.ok())
    }

    fn spawn(&self, first: Option<Connection>) -> Result<()> {
        let mailbox = Arc::new(Mailbox { stop: OnceLock::new(), wake: EventFd::new()? });
        let (endpoint, theirs) = (self.endpoint.clone(), mailbox.clone());
        let thread = spawn("vhost-user", move || run(&endpoint, first, &theirs))?;
        *self.running.lock() = Some((mailbox, thread));
        Ok(())
    }

    pub fn client(&self) -> Option<Client> {
        self.endpoint.client.lock().clone()
    }

    /// Makes the thread notice at once that the disk has grown, or has another socket.
    pub fn wake(&self) {
        if let Some((mailbox, _)) = &*self.running.lock() {
            mailbox.wake.signal();
        }
    }

    /// Waits for front ends at `socket` from now on. One that is connected stays.
    pub fn listen_at(&self, socket: UnixListener) {
        *self.endpoint.listener.lock() = Some(Arc::new(socket));
        self.wake();
    }

    /// Whether a front end can reach the next process, by connecting or by being connected.
    pub fn outlives_the_process(&self) -> bool {
        self.endpoint.listener.lock().is_some() || self.client().is_some_and(|client| client.kept)
    }

    /// Whether the only front end of a connected socket has left.
    pub fn has_ended(&self) -> bool {
        self.running.lock().as_ref().is_some_and(|(_, thread)| thread.is_finished())
    }

    /// Finishes the requests in flight, closes the connection and accepts no other.
    pub fn hang_up(&self) {
        self.ask_to_stop(Stop::HangUp).map(Thread::join);
        if let Some(connection) = self.paused.lock().take() {
            connection.close();
        }
    }

    /// Finishes the requests in flight, and takes no more until [`Self::start`]. The front end
    /// notices only the delay.
    pub fn pause(&self) {
        if let Some(thread) = self.ask_to_stop(Stop::Pause) {
            *self.paused.lock() = thread.join().ok().flatten();
        }
    }

    /// Finishes the requests in flight, and leaves the connections to the next process.
    pub fn detach_all<'a>(backends: impl Iterator<Item = &'a Self>) {
        let ask = |it: &'a Self| Some((&it.endpoint.disk, it.ask_to_stop(Stop::Detach)?));
        for (disk, thread) in backends.filter_map(ask).collect::<Vec<_>>() {
            // Other disks' guests are waiting by now, and the next process can finish a wipe.
            while !thread.is_finished() && !disk.is_wiping() {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }

    fn ask_to_stop(&self, stop: Stop) -> Option<Thread> {
        let (mailbox, thread) = self.running.lock().take()?;
        let _ = mailbox.stop.set(stop);
        mailbox.wake.signal();
        Some(thread)
    }
}

fn run(endpoint: &Arc<Endpoint>, first: Option<Connection>, mail: &Mailbox) -> Option<Connection> {
    let mut paused = first.and_then(|connection| connection.serve(mail));
    while mail.stop.get().is_none() {
        let listener = endpoint.listener.lock().clone()?;
        poll(&mut [readable(&listener), readable(&mail.wake)], None);
        mail.wake.clear();
        if mail.stop.get().is_some() {
            break;
        }
        match accept(endpoint, &listener) {
            Ok(Some(connection)) => paused = connection.serve(mail),
            Ok(None) => {}
            Err(error) => {
                warn_throttled!("{}: cannot accept a connection: {error:#}", endpoint.disk.name());
                std::thread::sleep(RETRY);
            }
        }
    }
    paused
}

/// A front end stays in the socket's backlog until the disk is free for it, since there it outlives
/// this process too.
fn accept(endpoint: &Arc<Endpoint>, listener: &UnixListener) -> Result<Option<Connection>> {
    let Some(attachment) = Attachment::begin(&endpoint.disk, RETRY) else { return Ok(None) };
    match listener.accept() {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        accepted => Connection::open(endpoint, accepted?.0, attachment).map(Some),
    }
}

/// What a back end shares with its thread and its connections.
struct Endpoint {
    disk: Arc<Disk>,
    record_store: RecordStore,
    /// The in-flight region for front ends that bring none. It is made when the first needs it.
    in_flight: Mutex<Option<File>>,
    /// Can be replaced while the thread polls it. `None` if the socket was passed in connected.
    listener: Mutex<Option<Arc<UnixListener>>>,
    client: Mutex<Option<Client>>,
}

impl Endpoint {
    fn new_session(&self, attachment: Arc<Attachment>, recorder: Recorder) -> Result<Session> {
        let mut session = Session::new(attachment, recorder)?;
        if self.disk.completes_out_of_order() {
            session.in_flight = Some(self.map_in_flight()?);
        }
        Ok(session)
    }

    fn map_in_flight(&self) -> Result<InFlightRegion> {
        let mut file = self.in_flight.lock();
        if let Some(file) = &*file {
            return InFlightRegion::map(file);
        }
        let new = InFlightRegion::new_file()?;
        self.record_store.put(IN_FLIGHT, &(), Some(new.as_fd()))?;
        InFlightRegion::map(file.insert(new))
    }

    /// For a front end that was connected before anything else could use the disk.
    fn attach_at_once(&self) -> Result<Arc<Attachment>> {
        Attachment::begin(&self.disk, Duration::ZERO).context("the disk is in use")
    }
}

/// What becomes of the connection when its thread is told to end.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stop {
    HangUp,
    /// The socket stays open in the parent, for the next process.
    Detach,
    /// The socket stays open in this process, and is served again or closed later.
    Pause,
}

struct Mailbox {
    stop: OnceLock<Stop>,
    /// Wakes the thread, which then checks whether to stop and what else has changed.
    wake: EventFd,
}

fn readable(fd: &impl AsFd) -> PollFd<'_> {
    PollFd::new(fd, PollFlags::IN)
}

struct Connection {
    stream: UnixStream,
    session: Session,
    endpoint: Arc<Endpoint>,
    last_message: Instant,
    /// Since when part of a message has been waiting.
    partial_since: Option<Instant>,
    /// Since when another front end has been waiting.
    backlog_since: Option<Instant>,
}

impl Connection {
    fn new(endpoint: &Arc<Endpoint>, stream: UnixStream, session: Session) -> Self {
        *endpoint.client.lock() = Some(session.client());
        let (endpoint, last_message) = (endpoint.clone(), Instant::now());
        Self { stream, session, endpoint, last_message, partial_since: None, backlog_since: None }
    }

    /// For a front end from which nothing has been read.
    fn open(at: &Arc<Endpoint>, stream: UnixStream, attachment: Arc<Attachment>) -> Result<Self> {
        let session = at.new_session(attachment, Recorder::new(&at.record_store, &stream));
        let session = session.inspect_err(|_| PersistedConnection::discard(&at.record_store))?;
        Ok(Self::new(at, stream, session))
    }

    /// Waits a moment for the queues to finish their pending requests. So if the connection's state
    /// or one of its requests crashes the process, that is normally before the next connection is
    /// resumed, which is then not blamed too.
    fn resume(at: &Arc<Endpoint>, mut records: Records, last: LastProcess) -> Result<Self> {
        let (mut recorder, stream) = Recorder::resume(&at.record_store, &mut records)?;
        // All that is left to do for a front end that has gone is to notice that.
        let is_connected = !socket::has_hung_up(&stream);
        if is_connected {
            recorder.begin_resuming(&mut records, last)?;
        }
        let attachment = at.attach_at_once()?;
        if crate::sys::test_switch::on(&format!("crash-resuming-{}", at.disk.name())) {
            std::process::abort();
        }
        let mut session = at.new_session(attachment, recorder)?;
        session.restore_state(&mut records)?;
        if is_connected {
            session.restore_vrings(&mut records)?;
            if records.0.contains_key(IN_MESSAGE) {
                // The guest will reconnect, and may be rewound or migrated before it does.
                session.note_stop()?;
                bail!("the last process ended inside a message");
            }
        }
        // The last process may have ended between the removal of a region and its return.
        session.await_region();
        session.judge(false)?;
        session.start_workers(true)?;
        at.disk.replays.wait_for(CATCH_UP);
        session.note_if_resumed();
        Ok(Self::new(at, stream, session))
    }

    /// Serves the front end to the end. Returns the connection if it was only paused.
    fn serve(mut self, mailbox: &Mailbox) -> Option<Self> {
        let ending = self.handle_messages(mailbox);
        let session = &mut self.session;
        session.stop_all();
        session.note_if_resumed();
        let (disk, who) = (&self.endpoint.disk, session.client().who());
        log::debug!("{}: stopped serving {who}: {ending:?}", disk.name());
        if matches!(ending, Ok(Some(Stop::Detach))) && session.recorder.is_persisted() {
            return None;
        }
        if socket::has_hung_up(&self.stream) {
            // A front end that has died in the middle of a migration has saved no guest.
            session.state.is_logging = false;
        }
        if let Err(error) = session.note_stop() {
            warn_throttled!("{}: cannot record where {who} has stopped: {error:#}", disk.name());
        }
        match ending {
            Ok(Some(Stop::Pause)) => {
                session.persist_state();
                return Some(self);
            }
            Ok(Some(Stop::HangUp | Stop::Detach)) => {}
            Err(error) if !socket::has_hung_up(&self.stream) => {
                // The guest may be back, so its data stays. For another guest it is still wiped.
                warn_throttled!("{}: {who} was disconnected: {error:#}", disk.name());
                disk.expect_return();
            }
            // The connection stays on record until this is done, so a kill cannot skip it.
            Ok(None) | Err(_) if session.state.has_joined => {
                disk.log_visit(format_args!("{who} has left"));
                session.attachment.leave();
            }
            Ok(None) | Err(_) => {}
        }
        self.close();
        None
    }

    /// No worker may be running.
    fn close(mut self) {
        // In this order, or the next process could take our hang-up for the front end's.
        self.session.recorder.forget();
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
    }

    /// Returns `None` if the front end has hung up.
    fn handle_messages(&mut self, mailbox: &Mailbox) -> Result<Option<Stop>> {
        let mut unblocked = Instant::now();
        loop {
            let stop = mailbox.stop.get().copied();
            if stop.is_some() || socket::has_hung_up(&self.stream) {
                return Ok(stop);
            }
            let has_input = rustix::io::ioctl_fionread(&self.stream)? > 0;
            self.session.judge(!has_input && self.last_message.elapsed() >= SETTLE)?;
            self.session.start_workers(false)?;
            self.session.note_if_resumed();
            *self.endpoint.client.lock() = Some(self.session.client());
            if unblocked.elapsed() >= REFRESH {
                // A move may be waiting for a worker that the front end has blocked.
                self.session.vrings.iter().for_each(Vring::unblock);
                unblocked = Instant::now();
            }
            if has_input { self.take_message()? } else { self.wait(&mailbox.wake)? }
        }
    }

    /// Handles the next message, or waits a moment if only part of it has come.
    fn take_message(&mut self) -> Result<()> {
        if !Message::is_ready(&self.stream)? {
            let waited = self.partial_since.get_or_insert_with(Instant::now).elapsed();
            ensure!(waited < MESSAGE_TIMEOUT, "it sent half a message, or does not read replies");
            std::thread::sleep(Duration::from_millis(1));
            return Ok(());
        }
        self.partial_since = None;
        self.session.recorder.put(IN_MESSAGE, &(), None);
        self.session.handle(Message::receive(&self.stream)?, &self.stream)?;
        self.session.persist_state();
        self.session.recorder.delete(IN_MESSAGE);
        self.last_message = Instant::now();
        Ok(())
    }

    /// Sleeps until something happens or is due, and turns other front ends away.
    fn wait(&mut self, wake: &EventFd) -> Result<()> {
        let listener = self.endpoint.listener.lock().clone();
        let mut fds = vec![readable(&self.stream), readable(wake)];
        fds.extend(listener.iter().filter(|_| self.backlog_since.is_none()).map(readable));
        poll(&mut fds, Some(if self.session.waiting.is_some() { RECONSIDER } else { REFRESH }));
        let is_ready = |index: usize| fds.get(index).is_some_and(|fd| !fd.revents().is_empty());
        if is_ready(1) {
            wake.clear();
        }
        if is_ready(0) {
            // Out-of-band data is readable without being input, and would keep this thread awake.
            let has_input = rustix::io::ioctl_fionread(&self.stream)? > 0;
            ensure!(has_input || socket::has_hung_up(&self.stream), "it sent something unreadable");
        } else if is_ready(2) {
            self.backlog_since = Some(Instant::now());
        } else if self.backlog_since.take_if(|since| since.elapsed() >= TURN_AWAY).is_some() {
            let count = std::iter::from_fn(|| listener.as_ref()?.accept().ok()).take(64).count();
            let name = self.session.name();
            warn_throttled!("{name}: it is in use, so {count} more front ends were turned away");
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        *self.endpoint.client.lock() = None;
    }
}
