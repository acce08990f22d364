//! The control protocol: one line of JSON in; lines of progress and then one result out.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::DiskConfig;
use crate::device::Spec;
use crate::size::Size;
use crate::sys::{poll, spawn};

const MAX_REQUEST: u64 = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);
/// How often a request that only looks is sent, if serving processes die before they answer.
const TRIES: usize = 3;
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

/// Where `disk` is left out, it means the only disk or, for moves, all.
#[derive(Serialize, Deserialize)]
#[serde(
    tag = "command",
    rename_all = "kebab-case",
    rename_all_fields = "kebab-case",
    deny_unknown_fields
)]
pub enum Request {
    Status {},
    List {},
    Add {
        disk: Box<DiskConfig>,
        /// The program that will look after the disk.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        owner: Option<String>,
    },
    Remove {
        disk: String,
        #[serde(default)]
        force: bool,
        /// Remove the disk only if it was added with this owner. Otherwise do nothing.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        owner: Option<String>,
    },
    Move {
        disk: Option<String>,
        from: Spec,
        to: Spec,
    },
    Park {
        disk: Option<String>,
    },
    Unpark {
        disk: Option<String>,
    },
    Save {
        disk: Option<String>,
        file: PathBuf,
    },
    Wipe {
        disk: Option<String>,
    },
    Limit {
        disk: Option<String>,
        max_iops: Option<u64>,
        max_bandwidth: Option<Size>,
    },
    Restart {
        binary: Option<PathBuf>,
    },
}

impl Request {
    /// Whether it changes nothing, so that it may run at any time, and more than once.
    pub fn only_looks(&self) -> bool {
        matches!(self, Self::Status {} | Self::List {})
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Reply {
    Progress { done: u64, total: u64 },
    Ok(Value),
    Error(String),
}

/// The result of `move`, `park` and `unpark`.
#[derive(Serialize, Deserialize)]
pub struct Moved {
    pub bytes: u64,
    pub seconds: f64,
    /// The GPUs that the daemon no longer has open.
    pub released: Vec<Spec>,
}

pub fn parse(request: Value) -> Result<Request> {
    serde_json::from_value(request).context("the request is not understood")
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

/// Sends the last line to a client.
pub fn finish(client: &UnixStream, outcome: Result<Value>) {
    let reply = match outcome {
        Ok(result) => Reply::Ok(result),
        Err(error) => Reply::Error(format!("{error:#}")),
    };
    let _ = send(client, &reply);
    let _ = client.shutdown(std::net::Shutdown::Both);
}

/// Reports to a client without ever waiting for it. The report is false once it has hung up.
pub fn progress_to(client: &UnixStream) -> impl Fn(u64, u64) -> bool + Sync {
    let last: Mutex<Option<Instant>> = Mutex::new(None);
    move |done, total| {
        let mut last = last.lock();
        let mut fds = [PollFd::new(client, PollFlags::OUT)];
        poll(&mut fds, Some(Duration::ZERO));
        let due = done == total || last.is_none_or(|last| last.elapsed() >= PROGRESS_EVERY);
        if due && fds[0].revents() == PollFlags::OUT {
            *last = Some(Instant::now());
            let _ = send(client, &Reply::Progress { done, total });
        }
        !fds[0].revents().contains(PollFlags::HUP)
    }
}

fn read_request(client: &UnixStream) -> Result<Value> {
    client.set_read_timeout(Some(TIMEOUT))?;
    client.set_write_timeout(Some(TIMEOUT))?;
    let mut line = String::new();
    BufReader::new(client.take(MAX_REQUEST)).read_line(&mut line).context("no line came")?;
    serde_json::from_str(&line).context("the request is not one line of JSON")
}

/// Accepts clients on a new thread, and passes each on with its request.
pub fn accept(
    listener: UnixListener,
    pass_on: impl Fn(UnixStream, Value) + Clone + Send + 'static,
) -> Result<()> {
    listener.set_nonblocking(false)?;
    spawn("control", move || {
        for client in listener.incoming() {
            let pass_on = pass_on.clone();
            let read = move |client: UnixStream| match read_request(&client) {
                Ok(request) => pass_on(client, request),
                Err(error) => finish(&client, Err(error)),
            };
            if client.and_then(|client| spawn("control", move || read(client))).is_err() {
                std::thread::sleep(PROGRESS_EVERY);
            }
        }
    })?;
    Ok(())
}

/// The client's side: sends a request and returns its result.
pub fn call(path: &Path, request: &Request, mut progress: impl FnMut(u64, u64)) -> Result<Value> {
    for _ in 0..if request.only_looks() { TRIES } else { 1 } {
        let stream = UnixStream::connect(path).with_context(|| {
            format!("cannot reach the daemon's control socket at {}", path.display())
        })?;
        send(&stream, request)?;
        for line in BufReader::new(&stream).lines().map_while(Result::ok) {
            match serde_json::from_str(&line).context("the reply is not understood")? {
                Reply::Progress { done, total } => progress(done, total),
                Reply::Ok(result) => return Ok(result),
                Reply::Error(message) => bail!(message),
            }
        }
    }
    Err(anyhow!(
        "no answer came from {}: it is no control socket, or the serving process ended. Try again",
        path.display()
    ))
}
