//! A disk's socket, and the thread that serves one front end after another on it.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

use super::client::{Client, ClientReport};
use super::connection::Connection;
use super::kept::{LastProcess, PersistedConnection};
use super::listener::Listener;
use super::stop::{Parting, Stop};
use crate::disk::{Attachment, Disk};
use crate::records::RecordStore;
use crate::sys::{poll, socket};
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
        if socket::is_listening(&fd)? {
            rustix::io::ioctl_fionbio(&fd, true)?;
            Ok(Self::Listening(fd.into()))
        } else {
            Ok(Self::Connected(fd.into()))
        }
    }
}

/// What the back end shares with its thread.
struct Door {
    disk: Arc<Disk>,
    listener: Listener,
    record_store: RecordStore,
    client: ClientReport,
}

/// Serves a disk over vhost-user.
pub struct Backend {
    door: Arc<Door>,
    running: Mutex<Option<(Arc<Stop>, Thread)>>,
    /// The connection that [`Self::pause`] has left open.
    paused: Mutex<Option<Connection>>,
}

/// It returns its connection if it is paused.
type Thread = JoinHandle<Option<Connection>>;

impl Backend {
    /// Nothing is served until it is started. Connections are kept in `record_store`.
    pub fn new(disk: Arc<Disk>, listener: Option<UnixListener>, record_store: RecordStore) -> Self {
        let listener = Listener::new(listener);
        let door = Door { disk, listener, record_store, client: ClientReport::default() };
        Self { door: Arc::new(door), running: Mutex::default(), paused: Mutex::default() }
    }

    /// Serves `first` or a connection that was paused, and then whoever connects.
    pub fn start(&self, first: Option<UnixStream>) -> Result<()> {
        let connection = match first {
            Some(stream) => Some(self.door.connect(stream, self.door.first_attachment()?)?),
            None => self.paused.lock().take(),
        };
        self.spawn(connection)
    }

    /// Carries on with the front end of an earlier process, or hangs up on it if that cannot be
    /// done.
    pub fn resume(&self, kept: PersistedConnection, last: LastProcess) -> Result<()> {
        let door = &self.door;
        let resumed = kept
            .read(&door.record_store, last)
            .and_then(|kept| Connection::resume(kept, door.first_attachment()?, &door.client));
        if let Err(error) = &resumed {
            log::warn!("{}: its front end has to reconnect: {error:#}", door.disk.name());
            PersistedConnection::discard(&door.record_store);
            door.disk.expect_return();
        }
        self.spawn(resumed.ok())
    }

    fn spawn(&self, first: Option<Connection>) -> Result<()> {
        let stop = Arc::new(Stop::new()?);
        let (door, their_stop) = (self.door.clone(), stop.clone());
        let thread = crate::sys::spawn("vhost-user", move || door.run(first, &their_stop))?;
        *self.running.lock() = Some((stop, thread));
        Ok(())
    }

    pub fn client(&self) -> Option<Client> {
        self.door.client.lock().clone()
    }

    /// Tells the front end at once that the disk has grown.
    pub fn announce_size(&self) {
        self.wake();
    }

    /// Waits for front ends at `socket` from now on. One that is connected stays.
    pub fn listen_at(&self, socket: UnixListener) {
        self.door.listener.replace(socket);
        self.wake();
    }

    fn wake(&self) {
        if let Some((stop, _)) = &*self.running.lock() {
            stop.event.signal();
        }
    }

    /// Whether a front end can reach the next process, by connecting or by being connected.
    pub fn outlives_the_process(&self) -> bool {
        self.door.listener.get().is_some() || self.client().is_some_and(|client| client.kept)
    }

    /// Whether the only front end of a connected socket has left.
    pub fn has_ended(&self) -> bool {
        self.running.lock().as_ref().is_some_and(|(_, thread)| thread.is_finished())
    }

    /// Finishes the requests in flight, closes the connection and accepts no other.
    pub fn hang_up(&self) {
        if let Some(thread) = self.ask_to_stop(Parting::HangUp) {
            let _ = thread.join();
        }
        if let Some(connection) = self.paused.lock().take() {
            connection.close();
        }
    }

    /// Finishes the requests in flight, and takes no more until [`Self::start`]. The front end
    /// notices only the delay.
    pub fn pause(&self) {
        if let Some(thread) = self.ask_to_stop(Parting::Pause) {
            *self.paused.lock() = thread.join().ok().flatten();
        }
    }

    /// Finishes the requests in flight, and leaves the connections to the next process.
    pub fn detach_all<'a>(backends: impl Iterator<Item = &'a Self>) {
        let stopping: Vec<_> = backends
            .filter_map(|backend| {
                Some((&backend.door.disk, backend.ask_to_stop(Parting::Reservation)?))
            })
            .collect();
        for (disk, thread) in stopping {
            // Other disks' guests are waiting by now, and the next process can finish a wipe.
            while !thread.is_finished() && !disk.is_wiping() {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }

    fn ask_to_stop(&self, parting: Parting) -> Option<Thread> {
        let (stop, thread) = self.running.lock().take()?;
        stop.ask(parting);
        Some(thread)
    }
}

impl Door {
    /// For a front end that is there before anything else can have the disk.
    fn first_attachment(&self) -> Result<Arc<Attachment>> {
        Attachment::begin(&self.disk, Duration::ZERO).context("the disk is in use")
    }

    fn connect(&self, stream: UnixStream, attachment: Arc<Attachment>) -> Result<Connection> {
        Connection::new(stream, attachment, &self.record_store, &self.client)
            .inspect_err(|_| PersistedConnection::discard(&self.record_store))
    }

    fn run(&self, first: Option<Connection>, stop: &Stop) -> Option<Connection> {
        let mut paused = first.and_then(|connection| connection.serve(stop, &self.listener));
        while stop.asked().is_none() {
            let listener = self.listener.get()?;
            match self.accept(&listener, stop) {
                Ok(Some(connection)) => paused = connection.serve(stop, &self.listener),
                Ok(None) => {}
                Err(error) => {
                    warn_throttled!("{}: cannot accept a connection: {error:#}", self.disk.name());
                    std::thread::sleep(RETRY);
                }
            }
        }
        paused
    }

    /// Waits for a front end. It stays in the socket's backlog until the disk is free for it, since
    /// there it outlives this process too.
    fn accept(&self, listener: &UnixListener, stop: &Stop) -> Result<Option<Connection>> {
        let mut fds =
            [PollFd::new(listener, PollFlags::IN), PollFd::new(&stop.event, PollFlags::IN)];
        poll(&mut fds, None);
        stop.event.clear();
        if stop.asked().is_some() {
            return Ok(None);
        }
        let Some(attachment) = Attachment::begin(&self.disk, RETRY) else { return Ok(None) };
        match listener.accept() {
            Ok((stream, _)) => self.connect(stream, attachment).map(Some),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}
