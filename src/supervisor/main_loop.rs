//! The parent's main loop: it starts serving processes, and carries out restarts and stops.
//!
//! The loop only reacts to events, and never waits for a serving process, a client or the log. An
//! order stays with the parent until a serving process has read it, so none is lost when that
//! process is slow or dies.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use sd_notify::NotifyState;
use serde_json::Value;

use super::binary::{Binary, ExecCause};
use super::holder::Holder;
use super::intake::{Command, CommandPolicy, ParentEvent, answer, watch_commands, watch_signals};
use super::record_table::RecordTable;
use super::restart::{self, Restart, RestartStep, at_step};
use super::serving_process::{PROCESS_FOLDER, ServingProcess};
use super::settings::{Applied, CONTROL_KEY, Launch};
use crate::api::link::{
    ExitReason, HISTORY_KEY, History, Manner, News, Order, STOW_KEY, VERSION_KEY,
};
use crate::api::{self, ErrorCode, Request, Response, Restarted, Stopped};
use crate::sys::socket::Packets;
use crate::sys::sync::Activity;
use crate::sys::{now_ns, spawn};

const BINARY_KEY: &str = "parent/binary";
/// When a serving process was killed. The record stands until the next process serves.
const KILLED_AT_KEY: &str = "parent/child-killed-at";
const STOP_KEY: &str = "parent/stop";

/// Somebody who kills both processes wants the daemon gone, and does that within this time.
const KILLED_TOGETHER: Duration = Duration::from_millis(100);
/// A serving process that ends sooner than this counts towards a crash loop.
const STABLE: Duration = Duration::from_secs(2);
/// After this many crashes in a row, each further start is delayed.
const CRASH_LOOP: u32 = 3;
/// How long a serving process may take to become ready, unless it may be loading or copying data.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a command waits while there is no serving process at all.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);
/// The longest that the loop sleeps.
const TICK: Duration = Duration::from_secs(5);
/// How soon orders that could not be delivered are tried again.
const RETRY: Duration = Duration::from_millis(20);
/// The least time between two starts of a standby, in case each fails at once.
const STANDBY_INTERVAL: Duration = Duration::from_millis(200);
/// In a stop, systemd is asked again and again for this much more time, so that it kills no save.
const MORE_TIME: Duration = Duration::from_secs(60);
const STOPPING: &str = "the daemon is stopping";

/// What the command line does for the parent.
#[derive(Clone, Copy)]
pub struct Callbacks {
    /// Gets each disk's status, once all are served.
    pub announce: fn(Vec<Value>),
    /// Gets the path of the control socket, once that socket answers.
    pub on_control: fn(PathBuf),
}

/// What is needed from a start of the daemon until its disks are first served.
#[derive(Default)]
pub struct FirstStart {
    pub reads_stdin: bool,
    /// The statuses of the disks that have been made.
    pub disks: Vec<Value>,
}

pub struct Supervisor {
    records: Arc<RecordTable>,
    launch: Launch,
    callbacks: Callbacks,
    events: Sender<ParentEvent>,
    inbox: Receiver<ParentEvent>,
    intake: Arc<Activity>,
    command_policy: CommandPolicy,
    /// The commands that no serving process has been given yet, the oldest first.
    waiting: VecDeque<Command>,
    /// The binary that last served. It is run after a crash, whatever is installed by then.
    binary: Binary,
    first_start: Option<FirstStart>,
    process: Option<ServingProcess>,
    /// When to start a serving process, while there is none.
    next_start: Instant,
    /// When to start a standby, while it is missing.
    next_standby: Option<Instant>,
    history: History,
    /// Serving processes in a row that have ended before they were stable.
    crashes: u32,
    restart: Option<Restart>,
    /// Set while the serving process is to stop. It decides which guests still need their disks.
    stop: Option<Manner>,
    /// The clients of `stop --discard`.
    stop_clients: Vec<Arc<UnixStream>>,
    /// When systemd was last asked to extend its timeout. `None` until a stop has begun.
    asked_for_time: Option<Instant>,
    /// The daemon's result, set once the disks are given up. It is returned after the serving
    /// process has exited.
    outcome: Option<Result<()>>,
}

impl Supervisor {
    /// Starts a standby, in the place of `earlier_standby`, and adopts the serving process that an
    /// earlier parent has left. There is no `first_start` after an `exec`.
    pub fn new(
        records: &Arc<RecordTable>,
        launch: &Launch,
        callbacks: Callbacks,
        first_start: Option<FirstStart>,
        earlier_standby: Option<Packets>,
    ) -> Result<Self> {
        launch.persist(records)?;
        if first_start.is_some() {
            let path = &launch.installed;
            let binary = Binary::open(path).with_context(|| path.display().to_string())?;
            persist_binary(&binary, records)?;
            records.delete(STOP_KEY);
        }
        let (events, inbox) = channel();
        let mut this = Self {
            records: records.clone(),
            launch: launch.clone(),
            callbacks,
            events,
            inbox,
            intake: Arc::default(),
            command_policy: CommandPolicy::default(),
            waiting: VecDeque::new(),
            binary: Binary::new(records.descriptor(BINARY_KEY)?.into())?,
            first_start,
            process: None,
            next_start: Instant::now(),
            next_standby: None,
            history: records.get(HISTORY_KEY).unwrap_or_default(),
            crashes: 0,
            restart: None,
            stop: records.get(STOP_KEY),
            stop_clients: Vec::new(),
            asked_for_time: None,
            outcome: None,
        };
        this.start_standby(earlier_standby);
        this.process = ServingProcess::adopt(records, &this.events)?;
        if let Some(process) = &mut this.process {
            log::debug!("serving process {} is adopted", process.record.pid);
            this.command_policy.add_serving_process(process.record.pid);
            if this.first_start.is_some() {
                // systemd kills all of a service's processes, but a unit can be written not to.
                process.record.is_ready = false;
                process.kill_if_starting("the service was killed (SIGKILL)");
            }
        }
        Ok(this)
    }

    /// Whether the serving process was killed with the last parent, just before or after it.
    pub fn were_both_killed(&self) -> bool {
        let killed_at = self.records.get::<u64>(KILLED_AT_KEY);
        killed_at.is_some_and(|at| Duration::from_nanos(now_ns() - at) < KILLED_TOGETHER)
            || self.process.as_ref().is_some_and(|it| it.is_killed_within(KILLED_TOGETHER))
    }

    /// Runs the daemon until it is told to stop.
    pub fn run(mut self) -> Result<()> {
        let settings = Applied::from_records(&self.records);
        self.command_policy.has_group = settings.has_control_group;
        watch_signals(self.intake.clone(), self.events.clone())?;
        if let Some(path) = settings.control {
            let socket = self.records.descriptor(CONTROL_KEY)?;
            watch_commands(socket, self.intake.clone(), self.events.clone())?;
            (self.callbacks.on_control)(path);
        }
        loop {
            match self.process {
                None if self.outcome.is_some() || self.stop == Some(Manner::Detach) => break,
                None if Instant::now() >= self.next_start => {
                    if let Err(error) = self.start_process() {
                        self.plan_next_process(
                            ExitReason::Failed,
                            format!("it cannot be started: {error:#}"),
                            None,
                        );
                    }
                }
                _ => self.handle_next_event(),
            }
        }
        self.refuse_waiting(Duration::ZERO, STOPPING);
        self.fail_restart(ErrorCode::Unavailable.error(STOPPING));
        // With no outcome, the disks wait in systemd's descriptor store.
        let Some(outcome) = self.outcome else { return Ok(()) };
        self.records.clear();
        for client in &self.stop_clients {
            answer(client, Ok(Response::Stopped(Stopped { pid: std::process::id() })));
        }
        outcome
    }

    fn handle_next_event(&mut self) {
        // Once the intake is idle, all that it has taken in is in the inbox.
        let is_intake_idle = self.intake.is_closed() && self.intake.count() == 0;
        let timeout = self.do_what_is_due();
        match self.inbox.recv_timeout(if is_intake_idle { Duration::ZERO } else { timeout }) {
            Ok(ParentEvent::Signal { is_host_shutting_down }) => {
                self.on_signal(is_host_shutting_down)
            }
            Ok(ParentEvent::Command(command)) => {
                self.on_command(&command).unwrap_or_else(|it| answer(&command.client, Err(it)));
            }
            Ok(ParentEvent::Checked(binary)) => self.on_checked(binary),
            Ok(ParentEvent::News(news, _handled)) => self.on_news(news),
            Ok(ParentEvent::Exited(status)) => self.on_exit(status),
            Ok(ParentEvent::StandbyExited(pid)) => self.on_standby_exit(pid),
            Err(_) if is_intake_idle => self.upgrade_parent(),
            Err(_) => {}
        }
    }

    /// Delivers orders and enforces timeouts. Returns how soon that must be done again.
    fn do_what_is_due(&mut self) -> Duration {
        if self.next_standby.is_some_and(|at| Instant::now() >= at) && self.outcome.is_none() {
            self.start_standby(None);
        }
        if self.asked_for_time.is_some_and(|at| at.elapsed() >= TICK) {
            self.asked_for_time = Some(Instant::now());
            notify_systemd(NotifyState::ExtendTimeoutUsec(MORE_TIME.as_micros() as u32));
        }
        let must_poll = self.next_standby.is_some() || self.intake.is_closed();
        let longest = if must_poll { RETRY } else { TICK };
        let Some(process) = &mut self.process else {
            let why = self.history.last_restart.as_deref().unwrap_or_default();
            let why = format!("no serving process is running, and the memory is kept: {why}");
            self.refuse_waiting(COMMAND_TIMEOUT, &why);
            self.records.release_departed_guests();
            let until_start = self.next_start.saturating_duration_since(Instant::now());
            return until_start.min(Duration::from_secs(1)).min(longest);
        };
        let may_be_loading = self.first_start.is_some() || self.records.has(STOW_KEY);
        if !may_be_loading && process.since.elapsed() >= START_TIMEOUT {
            process.kill_if_starting("the serving process hung while starting");
        }
        if let Some(manner) = self.stop {
            process.has_stop_order =
                process.has_stop_order || process.order(&Order::Stop(manner), None).is_ok();
            return if process.has_stop_order { longest } else { RETRY };
        }
        if !process.record.is_ready {
            return longest;
        }
        if let Some(restart) = at_step(&mut self.restart, RestartStep::Asking) {
            if process.order(&Order::Detach, Some(&restart.client)).is_err() {
                return RETRY;
            }
            restart.step = RestartStep::AwaitingExit;
        }
        let is_leaving = at_step(&mut self.restart, RestartStep::AwaitingExit).is_some();
        process.deliver(&mut self.waiting, is_leaving);
        if self.waiting.is_empty() { longest } else { RETRY }
    }

    fn start_standby(&mut self, earlier: Option<Packets>) {
        self.next_standby = None;
        let mut backup = self.records.lock();
        // When a container's first process dies, the kernel kills all the others.
        if matches!(backup.holder, Holder::Systemd) || std::process::id() == 1 {
            return;
        }
        if let Err(error) = backup.start_standby(earlier, self.events.clone()) {
            log::error!("cannot start the process that stands by for the parent: {error:#}");
            self.next_standby = Some(Instant::now() + TICK);
        }
    }

    fn on_standby_exit(&mut self, pid: u32) {
        if self.records.lock().holder.standby_pid() != Some(pid) {
            return;
        }
        log::warn!("the process that stands by for the parent has ended, so another is started");
        self.next_standby = Some(Instant::now() + STANDBY_INTERVAL);
    }

    fn start_process(&mut self) -> Result<()> {
        self.records.put(HISTORY_KEY, &self.history, None)?;
        let binary =
            at_step(&mut self.restart, RestartStep::Trying).map_or(&self.binary, |it| &it.binary);
        let reads_stdin = self.first_start.as_ref().is_some_and(|first| first.reads_stdin);
        let stdin = if reads_stdin { Stdio::inherit() } else { Stdio::null() };
        let process = ServingProcess::start(binary, stdin, &self.records, &self.events)?;
        log::debug!("serving process {} has started", process.record.pid);
        self.command_policy.add_serving_process(process.record.pid);
        self.process = Some(process);
        Ok(())
    }

    fn on_news(&mut self, news: News) {
        let Some(process) = &mut self.process else { return };
        match news {
            News::Introducing(disk) => {
                if let Some(first) = &mut self.first_start {
                    first.disks.push(disk);
                }
            }
            News::Ready(about) => {
                // The binary goes on record first. A parent that adopts a ready process lets it
                // convert the records, which the old binary may then be unable to read.
                if let Some(restart) = at_step(&mut self.restart, RestartStep::Trying) {
                    self.binary = restart.binary.clone();
                    let _ = persist_binary(&self.binary, &self.records);
                }
                process.record.is_ready = true;
                process.since = Instant::now();
                process.persist(&self.records);
                self.records.delete(KILLED_AT_KEY);
                self.continue_restart(about);
                self.announce_start(true);
            }
            News::Leaving(why) => {
                process.record.exit_reason = Some(why);
                process.persist(&self.records);
            }
            News::Staying(why) => {
                if at_step(&mut self.restart, RestartStep::AwaitingExit).is_some() {
                    self.fail_restart(anyhow!(why));
                }
            }
            News::NotStopped => {
                process.has_stop_order = false;
                self.put_off_stop();
            }
            News::Finished(error) => {
                self.records.lock().abandon();
                self.outcome = Some(error.map_or(Ok(()), |error| Err(anyhow!(error))));
            }
        }
    }

    /// Tells systemd that the start is over, and the user too if a process `is_serving`.
    fn announce_start(&mut self, is_serving: bool) {
        let Some(FirstStart { disks, .. }) = self.first_start.take() else { return };
        let announce = self.callbacks.announce;
        // Standard output may be a pipe that nobody reads.
        let _ = spawn("announce", move || {
            let _ = sd_notify::notify(false, &[NotifyState::Ready]);
            if is_serving {
                announce(disks);
            }
        });
    }

    fn on_exit(&mut self, status: Option<ExitStatus>) {
        let Some(process) = self.process.take() else { return };
        let is_killed = status.and_then(|status| status.signal()) == Some(libc::SIGKILL);
        let reason = ExitReason::of(process.record.exit_reason.as_deref(), is_killed);
        if reason == ExitReason::Killed {
            let _ = self.records.put(KILLED_AT_KEY, now_ns(), None);
        }
        self.records.delete(PROCESS_FOLDER);
        self.waiting = process.unread_commands().chain(self.waiting.drain(..)).collect();
        let how = status.map(|status| format!(" ({status})")).unwrap_or_default();
        let why = process.record.exit_reason.unwrap_or(format!("the serving process ended{how}"));
        if self.outcome.is_none() {
            let served_for = process.record.is_ready.then(|| process.since.elapsed());
            self.plan_next_process(reason, why, served_for);
        }
    }

    /// Decides when the next serving process starts, or that the daemon ends. `served_for` is
    /// `None` if the last process never became ready.
    fn plan_next_process(&mut self, reason: ExitReason, why: String, served_for: Option<Duration>) {
        if !self.records.has(VERSION_KEY) {
            self.outcome = Some(Err(anyhow!(why)));
            return;
        }
        self.history.restarts += 1;
        self.history.last_restart = Some(why.clone());
        self.history.last_reason = Some(reason);
        let _ = self.records.put(HISTORY_KEY, &self.history, None);
        self.next_start = Instant::now();
        match &mut self.restart {
            Some(Restart {
                step: step @ (RestartStep::Asking | RestartStep::AwaitingExit),
                ..
            }) => {
                *step = RestartStep::Trying;
                return;
            }
            Some(Restart { step: RestartStep::Trying, old_config, .. }) => {
                let what = match old_config {
                    None => "the new binary did not start, so the old one serves again",
                    Some(_) => "the new settings did not work, so the old ones stay",
                };
                self.fail_restart(anyhow!("{what}: {why}"));
            }
            _ => {}
        }
        if self.stop == Some(Manner::Detach) {
            return;
        }
        if reason == ExitReason::Requested {
            return log::info!("{why}; starting a new serving process");
        }
        self.crashes = if served_for > Some(STABLE) { 1 } else { self.crashes + 1 };
        let crashes = self.crashes;
        if crashes <= CRASH_LOOP {
            return log::warn!("{why}; starting a new serving process on the same memory");
        }
        if let Some(manner) = self.stop {
            // With no serving process to ask, any connected front end counts as needing its disk.
            if manner == Manner::Discard || !self.records.release_departed_guests() {
                let loss = "the disks' memory is freed without being saved or wiped";
                self.outcome = Some(Err(anyhow!("{why}; {loss}")));
                return;
            }
            log::error!(
                "the daemon does not stop, since a guest is connected: `stop --discard` forces it"
            );
            self.put_off_stop();
        }
        // End the start, since the script that waits for it may have to send the command that
        // cures the crash loop.
        self.announce_start(false);
        // A process that got as far as serving is worth trying again soon.
        let longest = Duration::from_millis(if served_for.is_some() { 400 } else { 10_000 });
        let delay = Duration::from_millis(50 << (crashes - CRASH_LOOP).min(10)).min(longest);
        let plan = format!("The memory is kept, and the next try is in {delay:?}");
        log::error!("{why}; that is {crashes} in a row. {plan}");
        self.next_start += delay;
    }

    /// The parent itself carries out the commands that must work with no serving process.
    fn on_command(&mut self, command: &Command) -> Result<()> {
        self.command_policy.check(command)?;
        let is_for_parent = command.is_one_of(&["expect-stop", "stop", "restart"]);
        match is_for_parent.then(|| api::parse(command.request.clone())) {
            Some(Ok(Request::ExpectStop { manner })) => {
                self.launch.on_signal = manner;
                answer(&command.client, Ok(Response::Done {}));
            }
            Some(Ok(Request::Stop { discard: true, if_unused: false })) => {
                self.stop_clients.push(command.client.clone());
                self.begin_stop(Manner::Discard);
            }
            // A daemon that only waits for its guests will take the command in a moment.
            _ if self.stop.is_some_and(|manner| manner != Manner::Wait) => {
                return Err(ErrorCode::Unavailable.error(STOPPING));
            }
            Some(Ok(Request::Restart { binary, attached })) => {
                self.begin_restart(command, binary, attached)?;
            }
            Some(Err(error)) if command.is_one_of(&["restart"]) => return Err(error),
            _ => self.waiting.push_back(command.clone()),
        }
        Ok(())
    }

    /// Refuses the commands that have waited for at least `age`.
    fn refuse_waiting(&mut self, age: Duration, why: &str) {
        while let Some(command) = self.waiting.pop_front_if(|it| it.arrived.elapsed() >= age) {
            answer(&command.client, Err(ErrorCode::Unavailable.error(why)));
        }
    }

    fn on_signal(&mut self, is_host_shutting_down: bool) {
        if self.stop.is_none() {
            let usual = self.launch.on_signal;
            self.begin_stop(if is_host_shutting_down { Manner::Discard } else { usual });
        } else if let Some(process) = &mut self.process {
            process.kill_if_starting("stopped while starting");
        }
    }

    fn begin_stop(&mut self, mut manner: Manner) {
        if manner == Manner::Detach && !self.records.lock().is_all_in_systemd() {
            manner = Manner::Stow;
        }
        log::debug!("the daemon is to stop: {manner:?}");
        let _ = self.records.put(STOP_KEY, manner, None);
        self.stop = Some(manner);
        self.asked_for_time.get_or_insert_with(Instant::now);
        self.crashes = 0;
        self.next_start = Instant::now();
        if let Some(process) = &mut self.process {
            process.has_stop_order = false;
        }
        if manner != Manner::Wait {
            self.refuse_waiting(Duration::ZERO, STOPPING);
            notify_systemd(NotifyState::Stopping);
        }
    }

    /// The daemon serves on, unless `stop --discard` has come meanwhile.
    fn put_off_stop(&mut self) {
        if self.stop_clients.is_empty() {
            self.stop = None;
            self.records.delete(STOP_KEY);
        }
    }

    /// Checks the binary at `path`, or the file that the client has `attached`. The check runs on a
    /// thread, so that the loop can still answer a crash.
    fn begin_restart(&mut self, by: &Command, path: Option<PathBuf>, attached: bool) -> Result<()> {
        ensure!(self.first_start.is_none(), "the daemon is still starting");
        ensure!(self.restart.is_none(), "a restart is in progress");
        let path = path.unwrap_or(self.launch.installed.clone());
        let sender = attached.then(|| by.client.clone());
        let (records, events) = (self.records.clone(), self.events.clone());
        let check = move || restart::check(&path, sender.as_deref(), &records);
        spawn("check", move || drop(events.send(ParentEvent::Checked(check()))))?;
        let (client, binary, step) =
            (by.client.clone(), self.binary.clone(), RestartStep::Checking);
        let reply = Restarted::default();
        self.restart = Some(Restart { client, step, binary, reply, old_config: None });
        Ok(())
    }

    fn on_checked(&mut self, binary: Result<Binary>) {
        let Some(restart) = &mut self.restart else { return };
        match binary {
            Err(error) => self.fail_restart(error),
            Ok(_) if self.stop.is_some() => self.fail_restart(anyhow!(STOPPING)),
            Ok(binary) => {
                restart.binary = binary;
                restart.step =
                    if self.process.is_some() { RestartStep::Asking } else { RestartStep::Trying };
                // A new binary is the cure for a crash loop, and need not wait out the delay.
                self.next_start = Instant::now();
            }
        }
    }

    /// A new serving process is ready. `about` has its version and its process id.
    fn continue_restart(&mut self, about: Restarted) {
        let Some(restart) = at_step(&mut self.restart, RestartStep::Trying) else { return };
        (restart.reply.version, restart.reply.pid) = (about.version, about.pid);
        if restart.binary.can_be_parent && restart.old_config.is_none() {
            restart.step = RestartStep::Upgrading;
            self.intake.close();
        } else if let Some(Restart { client, reply, .. }) = self.restart.take() {
            answer(&client, Ok(Response::Restarted(reply)));
        }
    }

    /// Runs the new binary in this process. Call it only when the intake is idle.
    fn upgrade_parent(&mut self) {
        if self.stop.is_some() || self.outcome.is_some() {
            return self.fail_restart(anyhow!(STOPPING));
        }
        let is_serving = self.process.as_ref().is_some_and(|process| process.record.is_ready);
        if !is_serving && self.crashes > CRASH_LOOP {
            return self.fail_restart(anyhow!("the new serving process keeps crashing"));
        }
        // The next parent would kill a process that is starting, and lose the waiting commands.
        if !is_serving || !self.waiting.is_empty() {
            return std::thread::sleep(RETRY / 10);
        }
        let Some(restart) = at_step(&mut self.restart, RestartStep::Upgrading) else { return };
        let Err(error) = restart.exec_parent(&self.records);
        self.fail_restart(error.context("the new binary serves, but cannot replace the parent"));
    }

    /// Carries on with the `restart` that has made this process the parent, if there is one.
    pub fn finish_restart(&mut self, cause: ExecCause) {
        self.restart = Restart::resume(cause, &self.launch, &self.binary, &self.records);
    }

    fn fail_restart(&mut self, error: Error) {
        if let Some(restart) = self.restart.take() {
            self.intake.reopen();
            restart.fail(error, &self.records);
        }
    }
}

fn persist_binary(binary: &Binary, records: &RecordTable) -> Result<()> {
    records.put(BINARY_KEY, (), Some(binary.file.try_clone()?.into()))
}

/// On a thread, since systemd's socket may be full.
fn notify_systemd(state: NotifyState<'static>) {
    let _ = spawn("notify", move || sd_notify::notify(false, &[state]));
}
