//! A disk's socket, and the thread that serves one front end after another on it.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

use super::client::Client;
use super::connection::{Connection, Endpoint, Mailbox, Stop};
use super::persist::{LastProcess, PersistedConnection, Recorder};
use super::session::Session;
use crate::disk::{Attachment, Disk};
use crate::records::RecordStore;
use crate::sys::event::Event;
use crate::sys::{poll, socket, spawn};
use crate::text::throttled_log::warn_throttled;

/// How long the thread waits before it tries something again, or looks whether to stop.
const RETRY: Duration = Duration::from_millis(100);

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

/// It returns its connection if it is paused.
type Thread = JoinHandle<Option<Connection>>;

impl Backend {
    /// Nothing is served until it is started. Connections are persisted in `record_store`.
    pub fn new(disk: Arc<Disk>, listener: Option<UnixListener>, record_store: RecordStore) -> Self {
        let listener = Mutex::new(listener.map(Arc::new));
        let endpoint =
            Arc::new(Endpoint { disk, record_store, listener, client: Mutex::default() });
        Self { endpoint, running: Mutex::default(), paused: Mutex::default() }
    }

    /// Serves `first` or a connection that was paused, and then whoever connects.
    pub fn start(&self, first: Option<UnixStream>) -> Result<()> {
        let connection = match first {
            Some(stream) => Some(connect(&self.endpoint, stream, self.endpoint.attach_at_once()?)?),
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
        let mailbox = Arc::new(Mailbox { stop: OnceLock::new(), wake: Event::new()? });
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

    pub fn announce_size(&self) {
        self.wake()
    } // SHIM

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

fn connect(
    endpoint: &Arc<Endpoint>,
    stream: UnixStream,
    to: Arc<Attachment>,
) -> Result<Connection> {
    let session = Session::new(to, Recorder::new(&endpoint.record_store, &stream))
        .inspect_err(|_| PersistedConnection::discard(&endpoint.record_store))?;
    Ok(Connection::new(endpoint, stream, session))
}

fn run(endpoint: &Arc<Endpoint>, first: Option<Connection>, mail: &Mailbox) -> Option<Connection> {
    let mut paused = first.and_then(|connection| connection.serve(mail));
    while mail.stop.get().is_none() {
        let listener = endpoint.listener.lock().clone()?;
        let mut fds =
            [PollFd::new(&listener, PollFlags::IN), PollFd::new(&mail.wake, PollFlags::IN)];
        poll(&mut fds, None);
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
        accepted => connect(endpoint, accepted?.0, attachment).map(Some),
    }
}
