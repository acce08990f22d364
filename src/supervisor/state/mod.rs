//! The parent's main loop, and the life of its children.

mod restarting;
mod stopping;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use sd_notify::NotifyState;
use serde_json::Value;

use self::stopping::Stop;
use super::access::Access;
use super::binary::Binary;
use super::child::Child;
use super::commands::{Waiting, refuse};
use super::event::Event;
use super::intake;
use super::restart::{Restart, Step};
use super::settings::{CONTROL_KEY, InForce, Launch};
use super::start::Callbacks;
use super::store::RecordTable;
use crate::api::ErrorCode;
use crate::api::link::{HISTORY_KEY, History, Manner, News, Order, Reason, STOW_KEY, VERSION_KEY};
use crate::sys::activity::Activity;
use crate::sys::{now_ns, spawn};

const BINARY_KEY: &str = "parent/binary";
/// When a child was killed, until the next one serves.
const KILLED_AT_KEY: &str = "parent/child-killed-at";
/// Somebody who kills both processes wants the daemon gone, and does that within this time.
const TOGETHER: Duration = Duration::from_millis(100);
/// A child that ends sooner than this counts towards a crash loop.
const STABLE: Duration = Duration::from_secs(2);
/// Crashes in a row that are answered at once.
const FREE_CRASHES: u32 = 3;
/// For a child that takes disks over. One that may be loading or copying data has none.
const START_DEADLINE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_secs(5);
/// How soon orders that could not be delivered are tried again.
const REDELIVER: Duration = Duration::from_millis(20);
/// The least time between two starts of a standby, should each fail at once.
const STANDBY_EVERY: Duration = Duration::from_millis(200);
const STOPPING: &str = "the daemon is stopping";

/// What is needed only until a child first serves after a start.
pub struct FirstStart {
    announce: fn(Vec<Value>),
    /// The statuses of that child's disks.
    disks: Vec<Value>,
    reads_input: bool,
}

impl FirstStart {
    pub fn new(callbacks: Callbacks, reads_input: bool) -> Self {
        Self { announce: callbacks.announce, disks: Vec::new(), reads_input }
    }
}

/// How the main loop ends.
enum End {
    /// The disks are gone, perhaps with this error.
    Finished(Option<String>),
    /// The disks wait in systemd's descriptor store.
    Detached,
}

pub struct Supervisor {
    store: Arc<RecordTable>,
    events: Sender<Event>,
    intake: Arc<Activity>,
    installed: PathBuf,
    /// The binary that last served. Crashes are answered with it, whatever is installed by then.
    binary: Binary,
    first_start: Option<FirstStart>,
    child: Option<Child>,
    access: Access,
    /// While there is no child: when to start the next.
    next_start: Instant,
    /// When to start a standby, while one is missing.
    next_standby: Option<Instant>,
    waiting: Waiting,
    restart: Option<Restart>,
    history: History,
    /// Children in a row that have ended before they were stable.
    crashes: u32,
    stop: Stop,
    /// The child's word that it has let go of all disks, perhaps with an error.
    finished: Option<Option<String>>,
}

impl Supervisor {
    pub fn new(
        store: &Arc<RecordTable>,
        events: &Sender<Event>,
        launch: &Launch,
        first_start: Option<FirstStart>,
    ) -> Result<Self> {
        let installed = launch.installed.clone();
        if first_start.is_some() {
            let binary =
                Binary::open(&installed).with_context(|| installed.display().to_string())?;
            store.put(BINARY_KEY, (), Some(binary.file.into()))?;
        }
        Ok(Self {
            store: store.clone(),
            events: events.clone(),
            intake: Arc::default(),
            binary: Binary::new(store.descriptor(BINARY_KEY)?.into())?,
            installed,
            stop: Stop::new(store, launch.on_signal, first_start.is_some()),
            first_start,
            child: None,
            access: Access::default(),
            next_start: Instant::now(),
            next_standby: None,
            waiting: Waiting::default(),
            restart: None,
            history: store.get(HISTORY_KEY).unwrap_or_default(),
            crashes: 0,
            finished: None,
        })
    }

    /// Starts a standby where one is of use, in the place of the one behind `earlier`.
    pub fn protect(&mut self, earlier: Option<OwnedFd>) {
        self.next_standby = None;
        // When a container's first process dies, the kernel kills all the others.
        if self.store.is_held_by_systemd() || std::process::id() == 1 {
            return;
        }
        if let Err(error) = self.store.start_standby(earlier, &self.events) {
            log::error!("cannot start the process that stands by for the parent: {error:#}");
            self.next_standby = Some(Instant::now() + TICK);
        }
    }

    pub fn adopt_child(&mut self) -> Result<()> {
        self.child = Child::adopt(&self.store, &self.events)?;
        if let Some(child) = &mut self.child {
            self.access.note_child(child.pid);
            if self.first_start.is_some() {
                // systemd kills all of a service's processes, but a unit can be written not to.
                child.ready_at = None;
                child.kill_if_starting(Duration::ZERO, "the service was killed (SIGKILL)");
            }
        }
        Ok(())
    }

    /// Whether the child was killed together with the last parent, just before or after it.
    pub fn were_both_killed(&self) -> bool {
        let killed_at = self.store.get::<u64>(KILLED_AT_KEY);
        killed_at.is_some_and(|at| Duration::from_nanos(now_ns() - at) < TOGETHER)
            || self.child.as_ref().is_some_and(|child| child.is_killed_within(TOGETHER))
    }

    /// Runs the daemon until it is told to stop.
    pub fn run(mut self, inbox: &Receiver<Event>, callbacks: Callbacks) -> Result<()> {
        let settings = InForce::of(&self.store);
        self.access.set_has_group(settings.has_control_group);
        intake::hear_signals(&self.intake, &self.events)?;
        if let Some(path) = settings.control {
            intake::hear_commands(self.store.descriptor(CONTROL_KEY)?, &self.intake, &self.events)?;
            (callbacks.on_control)(path);
        }
        let end = loop {
            if let Some(end) = self.step(inbox) {
                break end;
            }
        };
        self.waiting.refuse_all(STOPPING);
        self.fail_restart(ErrorCode::Unavailable.error(STOPPING));
        let End::Finished(error) = end else { return Ok(()) };
        self.store.clear();
        self.stop.answer_clients();
        error.map_or(Ok(()), |error| Err(anyhow!(error)))
    }

    fn step(&mut self, inbox: &Receiver<Event>) -> Option<End> {
        if self.child.is_none() && self.is_detaching() {
            return Some(End::Detached);
        }
        if self.child.is_none() && Instant::now() >= self.next_start {
            let error = self.start_child().err()?;
            return self.child_ended(format!("it cannot be started: {error:#}"), None);
        }
        // Whatever the intake has passed on by now is in the inbox.
        let is_intake_idle = self.intake.is_closed() && self.intake.count() == 0;
        let patience = self.do_what_is_due();
        let Ok(event) = inbox.recv_timeout(if is_intake_idle { Duration::ZERO } else { patience })
        else {
            if is_intake_idle {
                self.upgrade_parent();
            }
            return None;
        };
        match event {
            Event::Signal { is_host_shutting_down } => self.hear_signal(is_host_shutting_down),
            Event::Request(client, request) => self.request(client, request),
            Event::Checked(binary) => self.checked(binary),
            Event::News(news, _heard) => self.hear(news),
            Event::Exited(status) => return self.child_exited(status),
            Event::StandbyEnded(pid) if self.store.standby() == Some(pid) => {
                log::warn!(
                    "the process that stands by for the parent has ended, so another is started"
                );
                self.next_standby = Some(Instant::now() + STANDBY_EVERY);
            }
            Event::StandbyEnded(_) => {}
        }
        None
    }

    /// Delivers orders and enforces deadlines. Returns how soon that must be done again.
    fn do_what_is_due(&mut self) -> Duration {
        if self.next_standby.is_some_and(|at| Instant::now() >= at) && self.finished.is_none() {
            self.protect(None);
        }
        self.stop.ask_systemd_for_time();
        let patience = self.look_after_child();
        let is_busy = self.next_standby.is_some() || self.intake.is_closed();
        if is_busy { patience.min(REDELIVER) } else { patience }
    }

    fn look_after_child(&mut self) -> Duration {
        let Some(child) = &mut self.child else {
            let why = self.history.last_restart.as_deref().unwrap_or_default();
            self.waiting.refuse_overdue(&format!(
                "no serving process is running, and the memory is kept: {why}"
            ));
            self.store.release_departed_guests();
            let until_start = self.next_start.saturating_duration_since(Instant::now());
            return until_start.min(Duration::from_secs(1));
        };
        let may_be_loading = self.first_start.is_some() || self.store.has(STOW_KEY);
        if !may_be_loading {
            child.kill_if_starting(START_DEADLINE, "the serving process hung while starting");
        }
        if let Some(manner) = self.stop.manner() {
            child.told_to_stop =
                child.told_to_stop || child.order(&Order::Stop(manner), None).is_ok();
            return if child.told_to_stop { TICK } else { REDELIVER };
        }
        if child.ready_at.is_none() {
            return TICK;
        }
        let mut retiring = false;
        if let Some(Restart { client, step: Step::Retiring { told, .. }, .. }) = &mut self.restart {
            *told = *told || child.order(&Order::Retire, Some(client)).is_ok();
            if !*told {
                return REDELIVER;
            }
            retiring = true;
        }
        self.waiting.deliver(child, retiring);
        if self.waiting.is_empty() { TICK } else { REDELIVER }
    }

    fn start_child(&mut self) -> Result<()> {
        self.store.put(HISTORY_KEY, &self.history, None)?;
        let binary = match &self.restart {
            Some(Restart { step: Step::Trying(candidate), .. }) => candidate,
            _ => &self.binary,
        };
        let reads_input = self.first_start.as_ref().is_some_and(|first| first.reads_input);
        let input = if reads_input { Stdio::inherit() } else { Stdio::null() };
        let child = Child::start(binary, input, &self.store, &self.events)?;
        self.access.note_child(child.pid);
        self.child = Some(child);
        Ok(())
    }

    fn child_exited(&mut self, status: Option<ExitStatus>) -> Option<End> {
        let child = self.child.take()?;
        let is_killed = status.and_then(|status| status.signal()) == Some(libc::SIGKILL);
        if is_killed && child.last_words.is_none() {
            let _ = self.store.put(KILLED_AT_KEY, now_ns(), None);
        }
        Child::forget(&self.store);
        self.waiting.take_back_from(&child);
        if let Some(error) = self.finished.take() {
            return Some(End::Finished(error));
        }
        let how = status.map(|status| format!(" ({status})")).unwrap_or_default();
        let why = child.last_words.unwrap_or(format!("the serving process ended{how}"));
        self.child_ended(why, child.ready_at)
    }

    /// Decides when to start the next child, unless there will be none.
    fn child_ended(&mut self, why: String, ready_at: Option<Instant>) -> Option<End> {
        if !self.store.has(VERSION_KEY) {
            return Some(End::Finished(Some(why)));
        }
        self.history.restarts += 1;
        self.history.last_restart = Some(why.clone());
        let _ = self.store.put(HISTORY_KEY, &self.history, None);
        self.next_start = Instant::now();
        if self.carry_restart_past(&why) || self.is_detaching() {
            return None;
        }
        if self.history.last_reason() == Some(Reason::Requested) {
            log::info!("{why}; starting a new serving process");
            return None;
        }
        let stable = ready_at.is_some_and(|at| at.elapsed() > STABLE);
        self.crashes = if stable { 1 } else { self.crashes + 1 };
        if self.crashes <= FREE_CRASHES {
            log::warn!("{why}; starting a new serving process on the same memory");
            return None;
        }
        if self.ends_in_a_crash_loop() {
            let error = format!("{why}; the disks' memory is freed without being saved or wiped");
            return Some(End::Finished(Some(error)));
        }
        // The cure for a crash loop is a command, which may have to come from the same script.
        self.announce_start(false);
        // One that got as far as serving is worth trying again soon.
        let longest = Duration::from_millis(if ready_at.is_some() { 400 } else { 10_000 });
        let delay = Duration::from_millis(50 << (self.crashes - FREE_CRASHES).min(10)).min(longest);
        log::error!(
            "{why}; that is {} in a row. The memory is kept, and the next try is in {delay:?}",
            self.crashes
        );
        self.next_start += delay;
        None
    }

    fn hear(&mut self, news: News) {
        let Some(child) = &mut self.child else { return };
        match news {
            News::Introducing(disk) => {
                if let Some(first) = &mut self.first_start {
                    first.disks.push(disk);
                }
            }
            News::Ready(about) => {
                // The binary goes on record first. A parent that adopts a ready process lets it
                // convert the records, which the old binary may then be unable to read.
                if let Some(Restart { step: Step::Trying(binary), .. }) = &self.restart
                    && let Ok(file) = binary.file.try_clone()
                {
                    let _ = self.store.put(BINARY_KEY, (), Some(file.into()));
                }
                child.ready_at = Some(Instant::now());
                let _ = child.record(&self.store);
                self.store.delete(KILLED_AT_KEY);
                self.restart_has_a_child(about);
                self.announce_start(true);
            }
            News::Leaving(why) => {
                child.last_words = Some(why);
                let _ = child.record(&self.store);
            }
            News::Staying(why) => {
                if let Some(Restart { step: Step::Retiring { .. }, .. }) = self.restart {
                    self.fail_restart(anyhow!(why));
                }
            }
            News::NotStopped => {
                child.told_to_stop = false;
                self.stop.put_off(&self.store);
            }
            News::Finished(error) => {
                self.store.abandon_backup();
                self.finished = Some(error);
            }
        }
    }

    /// Tells systemd that the start is over, and if a child `is_serving`, the user too.
    fn announce_start(&mut self, is_serving: bool) {
        let Some(FirstStart { announce, disks, .. }) = self.first_start.take() else { return };
        // Standard output may be a pipe that nobody reads.
        let _ = spawn("announce", move || {
            let _ = sd_notify::notify(false, &[NotifyState::Ready]);
            if is_serving {
                announce(disks);
            }
        });
    }

    fn request(&mut self, client: UnixStream, request: Value) {
        if let Err(error) = self.access.check(&client, &request) {
            return refuse(&client, error);
        }
        let Some(client) = self.hear_if_about_stopping(client, &request) else { return };
        // A daemon that waits for its guests will take the command in a moment.
        if self.stop.manner().is_some_and(|manner| manner != Manner::Wait) {
            refuse(&client, ErrorCode::Unavailable.error(STOPPING));
        } else if request["command"] == "restart" {
            self.begin_restart(client, request);
        } else {
            self.waiting.push(client, request);
        }
    }
}
