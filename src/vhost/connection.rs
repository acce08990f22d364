//! The thread that accepts one front end after another and reads its messages.

use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustix::event::{PollFd, PollFlags};
use rustix::net::RecvFlags;
use vhost::vhost_user::{BackendReqHandler, Error};

use super::Backend;
use super::session::{SETTLE, Session};
use crate::sys::event::Event;
use crate::sys::{poll, socket};
use crate::throttled_log::warn_throttled;

const HEADER: usize = 12;
const MAX_BODY: u64 = 4096;
/// For the rest of a message that has begun, or for room for its reply.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// How often the status of broken rings is brought up to date.
const REFRESH: Duration = Duration::from_secs(1);
/// A second front end waits this long, in case the first is just leaving.
const HANDOVER: Duration = Duration::from_secs(2);

pub enum Socket {
    Listening(UnixListener),
    /// Passed in already connected. There is no front end after this one.
    Connected(UnixStream),
}

impl Socket {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        let listening = socket::is_listening(&fd)?;
        rustix::io::ioctl_fionbio(&fd, listening)?;
        Ok(if listening { Self::Listening(fd.into()) } else { Self::Connected(fd.into()) })
    }
}

struct Stop {
    asked: AtomicBool,
    event: Event,
}

/// A disk being served.
pub struct Listening {
    stop: Arc<Stop>,
    thread: JoinHandle<Option<Socket>>,
}

impl Listening {
    pub fn start(backend: &Arc<Backend>, socket: Socket) -> Result<Self> {
        let stop = Arc::new(Stop { asked: false.into(), event: Event::new()? });
        let server = Server { backend: backend.clone(), stop: stop.clone() };
        let thread = crate::sys::spawn("vhost-user", move || server.run(socket))?;
        Ok(Self { stop, thread })
    }

    /// Whether the only front end of a connected socket has left.
    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    /// Finishes the requests in flight and hangs up. Returns the socket, if it listens.
    pub fn stop(self) -> Option<Socket> {
        self.stop.asked.store(true, SeqCst);
        self.stop.event.signal();
        self.thread.join().ok()?
    }
}

struct Server {
    backend: Arc<Backend>,
    stop: Arc<Stop>,
}

impl Server {
    fn stopping(&self) -> bool {
        self.stop.asked.load(SeqCst)
    }

    fn run(&self, socket: Socket) -> Option<Socket> {
        let listener = match socket {
            Socket::Listening(listener) => listener,
            Socket::Connected(stream) => {
                self.serve(&stream, None);
                return None;
            }
        };
        while !self.stopping() {
            match listener.accept() {
                Ok((stream, _)) => self.serve(&stream, Some(&listener)),
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                    let fds = &mut [
                        PollFd::new(&listener, PollFlags::IN),
                        PollFd::new(&self.stop.event, PollFlags::IN),
                    ];
                    poll(fds, None);
                }
                Err(error) => {
                    warn_throttled!("{}: cannot accept a connection: {error}", self.backend.name);
                    std::thread::sleep(SETTLE);
                }
            }
        }
        Some(Socket::Listening(listener))
    }

    fn serve(&self, stream: &UnixStream, listener: Option<&UnixListener>) {
        let (backend, _alone) = (&self.backend, self.backend.occupied.lock());
        let mut served = false;
        let outcome = Session::new(backend, socket::peer_pid(stream)).and_then(|session| {
            let session = Arc::new(Mutex::new(session));
            let outcome = self.converse(stream, listener, &session);
            served = session.lock().unwrap_or_else(PoisonError::into_inner).served();
            outcome
        });
        if let Err(error) = &outcome {
            warn_throttled!("{}: the front end was disconnected: {error:#}", backend.name);
        }
        // Only now, with every request ended, may the front end see the connection close.
        let _ = stream.shutdown(std::net::Shutdown::Both);
        // If we hung up, the guest may be back. Any other finds the disk wiped all the same.
        if served && backend.wipe_on_disconnect && outcome.is_ok() && !self.stopping() {
            match backend.forget_and_wipe() {
                Ok(()) => log::info!("{}: wiped, since its front end has left", backend.name),
                Err(error) => log::error!("{}: cannot wipe: {error:#}", backend.name),
            }
        }
    }

    fn converse(
        &self,
        stream: &UnixStream,
        listener: Option<&UnixListener>,
        session: &Arc<Mutex<Session>>,
    ) -> Result<()> {
        stream.set_read_timeout(Some(MESSAGE_TIMEOUT))?;
        let mut handler = BackendReqHandler::from_stream(stream.try_clone()?, session.clone());
        let (mut last_message, mut knocked) = (Instant::now(), None::<Instant>);
        while !self.stopping() {
            let settled =
                last_message.elapsed() >= SETTLE && rustix::io::ioctl_fionread(stream)? == 0;
            let waiting =
                session.lock().unwrap_or_else(PoisonError::into_inner).reconcile(settled)?;
            let mut fds = vec![
                PollFd::new(stream, PollFlags::IN),
                PollFd::new(&self.stop.event, PollFlags::IN),
            ];
            fds.extend(
                listener
                    .filter(|_| knocked.is_none())
                    .map(|listener| PollFd::new(listener, PollFlags::IN)),
            );
            poll(
                &mut fds,
                Some(if waiting { SETTLE.saturating_sub(last_message.elapsed()) } else { REFRESH }),
            );
            if !fds[0].revents().is_empty() {
                if !self.await_whole_message(stream)? {
                    break;
                }
                match handler.handle_request() {
                    Ok(()) => last_message = Instant::now(),
                    Err(Error::Disconnected | Error::SocketBroken(_)) => break,
                    Err(error) => bail!("{error}"),
                }
            } else if fds.get(2).is_some_and(|it| !it.revents().is_empty()) {
                knocked = Some(Instant::now());
            } else if knocked.take_if(|at| at.elapsed() >= HANDOVER).is_some() {
                let waiting = std::iter::from_fn(|| listener?.accept().ok()).take(64).count();
                warn_throttled!(
                    "{}: it is in use, so {waiting} more front ends were turned away",
                    self.backend.name
                );
            }
        }
        Ok(())
    }

    /// Waits until a message can be read and answered without blocking. False if none will come.
    fn await_whole_message(&self, stream: &UnixStream) -> Result<bool> {
        let began = Instant::now();
        while !self.stopping() {
            let mut fds = [PollFd::new(stream, PollFlags::OUT | PollFlags::RDHUP)];
            poll(&mut fds, Some(Duration::ZERO));
            let (state, mut header) = (fds[0].revents(), [0; HEADER]);
            let peeked =
                rustix::net::recv(stream, &mut header, RecvFlags::PEEK | RecvFlags::DONTWAIT);
            let body =
                u64::from(u32::from_ne_bytes([header[8], header[9], header[10], header[11]]));
            if body > MAX_BODY {
                bail!("it sent a message of {body} bytes");
            }
            let whole = peeked.is_ok_and(|(len, _)| len == HEADER)
                && rustix::io::ioctl_fionread(stream)? >= HEADER as u64 + body;
            if whole && state.contains(PollFlags::OUT) {
                return Ok(true);
            }
            if state.intersects(PollFlags::RDHUP | PollFlags::HUP | PollFlags::ERR) {
                break;
            }
            if began.elapsed() > MESSAGE_TIMEOUT {
                bail!("it sent half a message, or does not read replies");
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(false)
    }
}
