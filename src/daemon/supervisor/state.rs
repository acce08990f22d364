//! The parent's main loop.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::access::Access;
use super::binary::Binary;
use super::child::Child;
use super::commands::{Waiting, answer, refuse};
use super::event::Event;
use super::restart::{Restart, Step};
use super::store::Store;
use crate::daemon::control::{self, Request};
use crate::daemon::link::{DISKS_PARKED, HISTORY_KEY, History, News, Order};
use crate::sys::spawn;

/// A child that ends sooner than this counts towards a crash loop.
const STABLE: Duration = Duration::from_secs(2);
/// Crashes in a row that are answered at once.
const FREE_CRASHES: u32 = 3;
/// For a child that takes disks over. The first has none, since it may be loading images.
const START_DEADLINE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_secs(5);
/// How soon orders that could not be delivered are tried again.
const REDELIVER: Duration = Duration::from_millis(20);
const STOPPING: &str = "the daemon is stopping";

/// What is needed only until the first child serves.
pub struct FirstStart {
    pub announce: fn(Vec<Value>),
    /// The statuses of the disks that it has made.
    pub disks: Vec<Value>,
    pub reads_input: bool,
}

pub struct Supervisor {
    store: Arc<Store>,
    events: Sender<Event>,
    installed: PathBuf,
    /// The binary that last served. Crashes are answered with it, whatever is installed by then.
    binary: Binary,
    first_start: Option<FirstStart>,
    child: Option<Child>,
    access: Access,
    /// While there is no child: when to start the next.
    next_start: Instant,
    waiting: Waiting,
    restart: Option<Restart>,
    history: History,
    /// Children in a row that have ended before they were stable.
    crashes: u32,
    stopping: bool,
}

impl Supervisor {
    pub fn new(
        store: &Arc<Store>,
        events: &Sender<Event>,
        first: FirstStart,
        has_group: bool,
    ) -> Result<Self> {
        let installed = std::env::current_exe()?;
        Ok(Self {
            store: store.clone(),
            events: events.clone(),
            binary: Binary::open(&installed).with_context(|| installed.display().to_string())?,
            installed,
            first_start: Some(first),
            child: None,
            access: Access::new(has_group),
            next_start: Instant::now(),
            waiting: Waiting::default(),
            restart: None,
            history: History::default(),
            crashes: 0,
            stopping: false,
        })
    }

    pub fn run(&mut self, inbox: &Receiver<Event>) -> Result<()> {
        // The child's word that all disks are wiped, perhaps with an error.
        let mut finished = None;
        loop {
            if self.child.is_none() && Instant::now() >= self.next_start {
                if let Err(error) = self.start_child() {
                    self.child_ended(format!("it cannot be started: {error:#}"), None)?;
                }
                continue;
            }
            let patience = self.do_what_is_due();
            let Ok(event) = inbox.recv_timeout(patience) else { continue };
            match event {
                Event::Stop => self.stop(),
                Event::Request(client, request) => self.request(client, request),
                Event::Checked(binary) => self.checked(binary),
                Event::News(News::Finished(error)) => finished = Some(error),
                Event::News(news) => self.hear(news),
                Event::Exited(status) => {
                    let child = self.child.take().context("an unknown child has ended")?;
                    self.waiting.take_back_from(&child);
                    if let Some(error) = finished {
                        self.refuse_all();
                        return error.map_or(Ok(()), |error| Err(anyhow!(error)));
                    }
                    let how = status.map_or_else(|error| error.to_string(), |it| it.to_string());
                    let why =
                        child.last_words.unwrap_or(format!("the serving process ended ({how})"));
                    self.child_ended(why, child.ready_at)?;
                }
            }
        }
    }

    /// Delivers orders and enforces deadlines. Returns how soon that must be done again.
    fn do_what_is_due(&mut self) -> Duration {
        let Some(child) = &mut self.child else {
            let why = self.history.last_restart.as_deref().unwrap_or_default();
            self.waiting.refuse_overdue(&format!(
                "no serving process is running, and the memory is kept: {why}"
            ));
            self.store.release_departed_guests();
            let until_start = self.next_start.saturating_duration_since(Instant::now());
            return until_start.min(Duration::from_secs(1));
        };
        if self.first_start.is_none() {
            child.kill_if_starting(START_DEADLINE, "the serving process hung while starting");
        }
        if self.stopping {
            child.told_to_stop = child.told_to_stop || child.order(&Order::Shutdown, None).is_ok();
            return if child.told_to_stop { TICK } else { REDELIVER };
        }
        if child.ready_at.is_none() {
            return TICK;
        }
        let mut retiring = false;
        if let Some(Restart { client, step: Step::Retiring { told, .. } }) = &mut self.restart {
            *told = *told || child.order(&Order::Retire, Some(client)).is_ok();
            if !*told {
                return REDELIVER;
            }
            retiring = true;
        }
        self.waiting.deliver(child, retiring);
        if self.waiting.is_empty() { TICK } else { REDELIVER }
    }

    fn stop(&mut self) {
        if !self.stopping {
            self.stopping = true;
            self.crashes = 0;
            self.next_start = Instant::now();
            self.waiting.refuse_all(STOPPING);
            let _ =
                spawn("notify", || sd_notify::notify(false, &[sd_notify::NotifyState::Stopping]));
        } else if let Some(child) = &mut self.child {
            child.kill_if_starting(Duration::ZERO, "stopped while starting");
        }
    }

    fn refuse_all(&mut self) {
        self.waiting.refuse_all(STOPPING);
        self.fail_restart(anyhow!(STOPPING));
    }

    fn start_child(&mut self) -> Result<()> {
        self.store.put(HISTORY_KEY, serde_json::to_value(&self.history)?, None);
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

    /// Decides when to start the next child. An error says that there will be none.
    fn child_ended(&mut self, why: String, ready_at: Option<Instant>) -> Result<()> {
        if self.first_start.is_some() {
            bail!(why);
        }
        self.history.restarts += 1;
        self.history.last_restart = Some(why.clone());
        self.next_start = Instant::now();
        match self.restart.take() {
            Some(Restart { client, step: Step::Retiring { binary, .. } }) => {
                self.restart = Some(Restart { client, step: Step::Trying(binary) });
                return Ok(());
            }
            Some(Restart { client, step: Step::Trying(_) }) => {
                let error =
                    anyhow!("the new binary did not start, so the old one serves again: {why}");
                refuse(&client, error);
            }
            checking_or_none => self.restart = checking_or_none,
        }
        if why == DISKS_PARKED {
            log::info!("{why}; starting a new serving process");
            return Ok(());
        }
        let stable = ready_at.is_some_and(|at| at.elapsed() > STABLE);
        self.crashes = if stable { 1 } else { self.crashes + 1 };
        if self.crashes <= FREE_CRASHES {
            log::warn!("{why}; starting a new serving process on the same memory");
            return Ok(());
        }
        if self.stopping {
            bail!("{why}; the disks' memory is freed without being saved or wiped");
        }
        // One that got as far as serving is worth trying again soon.
        let longest = Duration::from_millis(if ready_at.is_some() { 400 } else { 10_000 });
        let delay = Duration::from_millis(50 << (self.crashes - FREE_CRASHES).min(10)).min(longest);
        log::error!(
            "{why}; that is {} in a row. The memory is kept, and the next try is in {delay:?}",
            self.crashes
        );
        self.next_start += delay;
        Ok(())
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
                child.ready_at = Some(Instant::now());
                self.child_is_ready(about);
            }
            News::Leaving(why) => child.last_words = Some(why),
            News::Staying(why) => {
                if let Some(Restart { step: Step::Retiring { .. }, .. }) = self.restart {
                    self.fail_restart(anyhow!(why));
                }
            }
            News::NotStopped => {
                child.told_to_stop = false;
                self.stopping = false;
            }
            News::Finished(_) => {}
        }
    }

    fn child_is_ready(&mut self, about: Value) {
        match self.restart.take() {
            Some(Restart { client, step: Step::Trying(binary) }) => {
                self.binary = binary;
                answer(&client, Ok(about));
            }
            other => self.restart = other,
        }
        if let Some(FirstStart { announce, disks, .. }) = self.first_start.take() {
            // Standard output may be a pipe that nobody reads.
            let _ = spawn("announce", move || {
                let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
                announce(disks);
            });
        }
    }

    fn request(&mut self, client: UnixStream, request: Value) {
        if let Err(error) = self.access.check(&client, &request) {
            refuse(&client, error);
        } else if self.stopping {
            refuse(&client, anyhow!(STOPPING));
        } else if request["command"] == "restart" {
            match self.check_binary(&client, request) {
                Ok(step) => self.restart = Some(Restart { client, step }),
                Err(error) => refuse(&client, error),
            }
        } else {
            self.waiting.push(client, request);
        }
    }

    fn check_binary(&self, client: &UnixStream, request: Value) -> Result<Step> {
        let Request::Restart { binary, attached } = control::parse(request)? else {
            bail!("not a restart")
        };
        ensure!(self.first_start.is_none(), "the daemon is still starting");
        ensure!(self.restart.is_none(), "a restart is in progress");
        let sender = attached.then(|| client.try_clone()).transpose()?;
        Step::check(binary.unwrap_or(self.installed.clone()), sender, &self.store, &self.events)
    }

    fn checked(&mut self, binary: Result<Binary>) {
        let Some(restart) = &mut self.restart else { return };
        let next = binary.and_then(|binary| {
            ensure!(!self.stopping, STOPPING);
            restart.step.after_check(binary, &self.store, self.child.is_some())
        });
        match next {
            Ok(step) => {
                restart.step = step;
                // A new binary is the cure for a crash loop, and need not wait for its next round.
                self.next_start = Instant::now();
            }
            Err(error) => self.fail_restart(error),
        }
    }

    fn fail_restart(&mut self, error: anyhow::Error) {
        if let Some(restart) = self.restart.take() {
            refuse(&restart.client, error);
        }
    }
}
