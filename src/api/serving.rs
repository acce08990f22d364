//! The daemon's side of a control connection.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use serde_json::Value;

use super::errors::ErrorCode;
use super::replies::{self, Response, send};
use crate::mirror::Stage;
use crate::sys::activity::{Activity, Running};
use crate::sys::{packet, poll, socket};
use crate::text::size::Size;

type Reply = replies::Reply<Response>;

const MAX_REQUEST: u64 = 64 << 10;
const MOST_FROM_OTHERS: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(5);
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

/// Asks the client for the file that it has opened, which this process may be unable to.
///
/// It does not come with the request, since a parent of format 1 would drop it on the way.
pub fn fetch_file(client: &UnixStream) -> Result<File> {
    send(client, &Reply::SendFile {})?;
    Ok(packet::receive_descriptor(client).context("the attached file did not come")?.into())
}

/// Sends the last line to a client.
pub fn finish(client: &UnixStream, outcome: Result<Response>) {
    let reply = match outcome {
        Ok(result) => Reply::Ok(result),
        Err(error) => Reply::Error((&error).into()),
    };
    let _ = send(client, &reply);
    let _ = client.shutdown(std::net::Shutdown::Both);
}

/// Reports to a client without ever waiting for it. The report is false once it has hung up.
pub fn progress_to(client: &UnixStream) -> impl Fn(u64, u64) -> bool + Sync {
    let last: Mutex<Option<Instant>> = Mutex::new(None);
    move |done, total| {
        let mut last = last.lock();
        let state = state_of(client);
        let due = done == total || last.is_none_or(|last| last.elapsed() >= PROGRESS_EVERY);
        if due && state == PollFlags::OUT {
            *last = Some(Instant::now());
            let _ = send(client, &Reply::Progress { done, total });
        }
        !state.contains(PollFlags::HUP)
    }
}

/// Never waits. False if the client has no room for it now.
pub fn tell_stage(client: &UnixStream, stage: Stage) -> bool {
    state_of(client) == PollFlags::OUT && send(client, &Reply::Stage(stage)).is_ok()
}

pub fn has_hung_up(client: &UnixStream) -> bool {
    state_of(client).contains(PollFlags::HUP)
}

/// `OUT` alone means that a line can be sent without waiting.
fn state_of(client: &UnixStream) -> PollFlags {
    let mut fds = [PollFd::new(client, PollFlags::OUT)];
    poll(&mut fds, Some(Duration::ZERO));
    fds[0].revents()
}

pub fn read_request(client: &UnixStream) -> Result<Value> {
    read_json_line(client).map_err(|error| ErrorCode::BadRequest.error(format!("{error:#}")))
}

fn read_json_line(client: &UnixStream) -> Result<Value> {
    client.set_read_timeout(Some(TIMEOUT))?;
    client.set_write_timeout(Some(TIMEOUT))?;
    let began = Instant::now();
    let mut line = Vec::new();
    for byte in BufReader::new(client.take(MAX_REQUEST)).bytes() {
        ensure!(began.elapsed() < TIMEOUT, "no whole line came");
        match byte.context("no line came")? {
            b'\n' => break,
            byte => line.push(byte),
        }
    }
    ensure!(
        (line.len() as u64) < MAX_REQUEST,
        "the request is too long: the limit is {} for its line",
        Size(MAX_REQUEST)
    );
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
    /// The result is to be kept for as long as the client has a thread.
    pub fn admit(&self, client: &UnixStream) -> Result<Option<Running>> {
        if is_owner(client) {
            return Ok(None);
        }
        ensure!(
            self.0.count() < MOST_FROM_OTHERS,
            ErrorCode::Unavailable.error("too many commands are running: try again")
        );
        Ok(self.0.begin())
    }
}
