//! A control connection: first the client's side, then the daemon's.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::messages::{ErrorCode, Failure, Reply, Request, Response};
use crate::mirror::Stage;
use crate::sys::sync::{Activity, Running};
use crate::sys::{poll, socket};
use crate::text::quote::shown;
use crate::text::size::Size;

/// How often a request that may be repeated is sent, if serving processes die before they answer.
const TRIES: usize = 10;
const CHECK_CANCEL_EVERY: Duration = Duration::from_millis(100);
const MAX_REQUEST: Size = Size(64 << 10);
const MOST_FROM_OTHERS: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(5);
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

fn send(mut stream: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Waits for `wanted` on the stream, and returns the events that it has.
fn events(stream: &UnixStream, wanted: PollFlags, timeout: Duration) -> PollFlags {
    let mut fds = [PollFd::new(stream, wanted)];
    poll(&mut fds, Some(timeout));
    fds[0].revents()
}

/// Sends a request and returns its result.
pub fn call<T: DeserializeOwned>(path: &Path, request: &Request) -> Result<T> {
    Call { path, request, files: &[], is_cancelled: &|| false }.make(|_, _| ())
}

/// What a daemon says before its answer.
pub enum InterimReply {
    Progress { done: u64, total: u64 },
    Stage(Stage),
}

pub struct Call<'a> {
    pub path: &'a Path,
    pub request: &'a Request,
    /// The attached files, in the order in which the daemon asks for them.
    pub files: &'a [BorrowedFd<'a>],
    /// Once this returns true, the connection is closed, which cancels a move or a save.
    pub is_cancelled: &'a dyn Fn() -> bool,
}

impl Call<'_> {
    pub fn make<T: DeserializeOwned>(&self, mut progress: impl FnMut(u64, u64)) -> Result<T> {
        let tries = if self.request.may_repeat() { TRIES } else { 1 };
        let mut on_interim = |interim| {
            if let InterimReply::Progress { done, total } = interim {
                progress(done, total);
            }
        };
        for _ in 0..tries {
            if let Some(result) = self.try_once(&mut on_interim)? {
                return Ok(result);
            }
        }
        bail!(
            "no answer came from {}: it is no control socket, or the serving process ended. Try again",
            shown(self.path)
        )
    }

    /// `None` if the connection was closed before the answer.
    pub fn try_once<T: DeserializeOwned>(
        &self,
        on_interim: &mut impl FnMut(InterimReply),
    ) -> Result<Option<T>> {
        let stream = UnixStream::connect(self.path).with_context(|| {
            format!("cannot reach the daemon's control socket at {}", shown(self.path))
        })?;
        send(&stream, &self.request.to_json()?)?;
        let mut reader = BufReader::new(&stream);
        let mut files = self.files.iter();
        loop {
            ensure!(!(self.is_cancelled)(), "cancelled");
            let is_idle = || events(&stream, PollFlags::IN, CHECK_CANCEL_EVERY).is_empty();
            if reader.buffer().is_empty() && is_idle() {
                continue;
            }
            let mut line = String::new();
            if reader.read_line(&mut line).is_err() || !line.ends_with('\n') {
                return Ok(None);
            }
            match serde_json::from_str(&line).context("the reply is not understood")? {
                Reply::Progress { done, total } => {
                    on_interim(InterimReply::Progress { done, total })
                }
                Reply::Stage(stage) => on_interim(InterimReply::Stage(stage)),
                Reply::SendFile {} => {
                    let file =
                        *files.next().context("the daemon asks for a file, and there is none")?;
                    // An earlier try may have read from it. A pipe cannot be wound back.
                    let _ = rustix::fs::seek(file, rustix::fs::SeekFrom::Start(0));
                    // If the serving process has just died, the next read says so.
                    let _ = socket::send_descriptor(&stream, file);
                }
                Reply::Ok(result) => return Ok(Some(serde_json::from_value(result)?)),
                Reply::Error(failure) => bail!(failure),
            }
        }
    }
}

/// Asks the client for the file that it has opened, which this process may be unable to.
///
/// The file does not come with the request, since a parent of version 0.1 would drop it on the way.
pub fn fetch_file(client: &UnixStream) -> Result<File> {
    send(client, &Reply::<()>::SendFile {})?;
    Ok(socket::receive_descriptor(client).context("the attached file did not come")?.into())
}

/// Sends the last line to a client.
pub fn finish(client: &UnixStream, outcome: Result<Response>) {
    let reply = outcome.map(Reply::Ok).unwrap_or_else(|error| {
        log::debug!("a request has failed: {error:#}");
        Reply::Error(Failure { error: format!("{error:#}"), code: Some(ErrorCode::of(&error)) })
    });
    let _ = send(client, &reply);
    let _ = client.shutdown(std::net::Shutdown::Both);
}

/// Returns a function that reports progress without blocking, and is false once the client is gone.
pub fn progress_to(client: &UnixStream) -> impl Fn(u64, u64) -> bool + Sync {
    let last: Mutex<Option<Instant>> = Mutex::new(None);
    move |done, total| {
        let mut last = last.lock();
        let due = done == total || last.is_none_or(|last| last.elapsed() >= PROGRESS_EVERY);
        if due && try_send(client, &Reply::Progress { done, total }) {
            *last = Some(Instant::now());
        }
        !is_gone(client)
    }
}

/// Never waits. False if the client has no room for the line.
pub fn tell_stage(client: &UnixStream, stage: Stage) -> bool {
    try_send(client, &Reply::Stage(stage))
}

fn try_send(client: &UnixStream, reply: &Reply<()>) -> bool {
    events(client, PollFlags::OUT, Duration::ZERO) == PollFlags::OUT && send(client, reply).is_ok()
}

/// A client that has closed only its writing half is not gone, since it still reads the answer.
pub fn is_gone(client: &UnixStream) -> bool {
    events(client, PollFlags::OUT, Duration::ZERO).contains(PollFlags::HUP)
}

pub fn read_request(client: &UnixStream) -> Result<Value> {
    read_json_line(client).map_err(|error| ErrorCode::BadRequest.error(error))
}

fn read_json_line(client: &UnixStream) -> Result<Value> {
    client.set_read_timeout(Some(TIMEOUT))?;
    client.set_write_timeout(Some(TIMEOUT))?;
    let began = Instant::now();
    let mut line = Vec::new();
    for byte in BufReader::new(client.take(MAX_REQUEST.0)).bytes() {
        ensure!(began.elapsed() < TIMEOUT, "no whole line came");
        match byte.context("no line came")? {
            b'\n' => break,
            byte => line.push(byte),
        }
    }
    let fits = Size(line.len() as u64) < MAX_REQUEST;
    ensure!(fits, "the request is too long: the limit is {MAX_REQUEST} for its line");
    serde_json::from_slice(&line).context("the request is not one line of JSON")
}

/// Whether a client is the daemon's own user, or root.
pub fn is_owner(client: &UnixStream) -> bool {
    let user = socket::peer_uid(client);
    user == 0 || user == rustix::process::geteuid().as_raw()
}

/// Bounds the threads that other users' requests can take, so that they cannot starve the guests.
#[derive(Default)]
pub struct OtherUsers(Arc<Activity>);

impl OtherUsers {
    /// Keep the result for as long as the client has a thread.
    pub fn admit(&self, client: &UnixStream) -> Result<Option<Running>> {
        if is_owner(client) {
            return Ok(None);
        }
        if self.0.count() >= MOST_FROM_OTHERS {
            return Err(ErrorCode::Unavailable.error("too many commands are running: try again"));
        }
        Ok(self.0.begin())
    }
}
