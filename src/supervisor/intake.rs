//! The intake: the threads that bring signals and commands to the main loop, and the rules for who
//! may send which command.
//!
//! A thread counts as running in an [`Activity`] from when it takes something in until it has
//! passed that on. Before an `exec` the parent closes the activity, so whatever comes later waits
//! in the kernel for the next parent.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::event::PollFlags;
use serde_json::Value;

use super::binary::Binary;
use crate::api::link::News;
use crate::api::{self, ErrorCode, OtherUsers, Response, is_owner};
use crate::sys::signals::EndRequests;
use crate::sys::sync::{Activity, Running};
use crate::sys::systemd::Manager;
use crate::sys::{is_ready, process, socket, spawn};

/// How soon a thread tries again while the intake is closed, or the process is out of descriptors.
const RETRY: Duration = Duration::from_millis(20);
/// How many serving processes that have ended are still recognised as the sender of a command.
const FORMER_PROCESSES: usize = 256;
/// What the control group may do. A command that only a newer release knows is not among them.
const GROUP_COMMANDS: [&str; 4] = ["status", "list", "park", "unpark"];
/// The fields that the group may send. Above all, it may not name a destination.
const GROUP_FIELDS: [&str; 4] = ["command", "disk", "hold", "while-client-lives"];

/// What the parent's other threads tell its main loop.
pub enum ParentEvent {
    /// A signal has asked the daemon to end.
    Signal { is_host_shutting_down: bool },
    /// A client has sent its whole request.
    Command(Command),
    /// The binary that a `restart` names has been asked whether it can take over.
    Checked(Result<Binary>),
    /// The serving process gets its answer only when the sender is dropped. So if this parent dies
    /// before acting on the news, the serving process repeats it to the next parent.
    News(News, Sender<()>),
    /// There is no status for a serving process that an earlier parent has started.
    Exited(Option<ExitStatus>),
    /// The standby with this process id has ended.
    StandbyExited(u32),
}

/// A request from the control socket. It stays JSON, since a newer serving process may know more
/// commands than its parent.
#[derive(Clone)]
pub struct Command {
    pub client: Arc<UnixStream>,
    pub request: Value,
    pub arrived: Instant,
}

impl Command {
    pub fn new(client: UnixStream, request: Value) -> Self {
        Self { client: Arc::new(client), request, arrived: Instant::now() }
    }

    pub fn is_one_of(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.request["command"] == *name)
    }
}

/// Answers a client, or hangs up if it has no room for the answer.
pub fn answer(client: &UnixStream, outcome: Result<Response>) {
    // Only a client that has left progress unread can be short of room.
    let _ = client.set_write_timeout(Some(Duration::from_millis(10)));
    api::finish(client, outcome);
}

/// Starts a thread that calls `take` whenever `source` is readable and the intake is open.
fn watch<T: AsFd + Send + 'static>(
    name: &str,
    source: T,
    intake: Arc<Activity>,
    take: impl Fn(&T, Running) -> Result<()> + Send + 'static,
) -> Result<()> {
    spawn(name, move || {
        loop {
            is_ready(&source, PollFlags::IN, None);
            if intake.begin().is_none_or(|running| take(&source, running).is_err()) {
                std::thread::sleep(RETRY);
            }
        }
    })?;
    Ok(())
}

pub fn watch_signals(intake: Arc<Activity>, events: Sender<ParentEvent>) -> Result<()> {
    watch("signals", EndRequests::new()?, intake, move |signals, _running| {
        if signals.take() {
            let is_host_shutting_down = Manager::System.is_shutting_down();
            let _ = events.send(ParentEvent::Signal { is_host_shutting_down });
        }
        Ok(())
    })
}

pub fn watch_commands(
    socket: OwnedFd,
    intake: Arc<Activity>,
    events: Sender<ParentEvent>,
) -> Result<()> {
    let (listener, others) = (UnixListener::from(socket), OtherUsers::default());
    listener.set_nonblocking(true)?;
    watch("control", listener, intake, move |listener, running| {
        let (client, _) = listener.accept()?;
        let admitted = match others.admit(&client) {
            Ok(admitted) => admitted,
            Err(error) => {
                api::finish(&client, Err(error));
                return Ok(());
            }
        };
        let events = events.clone();
        spawn("control", move || {
            match api::read_request(&client) {
                Ok(request) => {
                    drop(events.send(ParentEvent::Command(Command::new(client, request))))
                }
                Err(error) => api::finish(&client, Err(error)),
            }
            drop((admitted, running));
        })?;
        Ok(())
    })
}

/// Who may send which command.
#[derive(Default)]
pub struct CommandPolicy {
    /// The socket is open to a group. Without a group, whoever can open it may do anything.
    pub has_group: bool,
    /// The ids of the serving processes, the newest first.
    serving_pids: VecDeque<u32>,
}

impl CommandPolicy {
    pub fn add_serving_process(&mut self, pid: u32) {
        self.serving_pids.truncate(FORMER_PROCESSES);
        self.serving_pids.push_front(pid);
    }

    pub fn check(&self, command: &Command) -> Result<()> {
        // A serving process that could name a file to save to, or a binary to restart with, could
        // leave its confinement. A living process with a former id merely reuses that number.
        let pid = socket::peer_pid(&command.client);
        if self.serving_pids.front() == Some(&pid)
            || (self.serving_pids.contains(&pid) && !process::exists(pid))
        {
            log::error!("the serving process has sent a command to its parent, which is refused");
            bail!(ErrorCode::NotAllowed.error("the serving process may not send commands"));
        }
        let mut fields = command.request.as_object().into_iter().flatten();
        let is_for_the_group = command.is_one_of(&GROUP_COMMANDS)
            && fields.all(|(name, _)| GROUP_FIELDS.contains(&name.as_str()));
        ensure!(
            !self.has_group || is_owner(&command.client) || is_for_the_group,
            ErrorCode::NotAllowed.error(
                "the control group may only look, and park and unpark without --to: use sudo"
            )
        );
        Ok(())
    }
}
