//! The process that the user starts. It keeps a serving process running, and replaces it.

mod binary;
mod restart;

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::process::{Pid, PidfdFlags, Resource, Signal, pidfd_open, pidfd_send_signal};
use serde_json::{Value, json};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::binary::Binary;
use super::control;
use super::link::{CONFIG_KEY, HISTORY_KEY, History, METRICS_KEY, News, Order};
use super::store::Store;
use crate::config::Config;
use crate::sys::packet::Packets;
use crate::sys::{process, spawn};

/// A child that ends sooner than this counts towards a crash loop.
const STABLE: Duration = Duration::from_secs(2);
/// Crashes in a row that are answered at once.
const FREE_CRASHES: u32 = 3;
/// For a child that takes disks over. The first has none, since it may be loading images.
const START_DEADLINE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_secs(5);

enum Event {
    Stop,
    Request(UnixStream, Value),
    /// The binary that a `restart` names has been asked whether it can take over.
    Checked(UnixStream, Result<Binary>),
    News(News),
    Exited(std::io::Result<ExitStatus>),
}

struct Child {
    orders: Packets,
    /// A pidfd, which stays right once the process has been reaped.
    process: Option<OwnedFd>,
    started: Instant,
    ready_at: Option<Instant>,
    last_words: Option<String>,
}

/// A `restart` in progress.
struct Restart {
    client: UnixStream,
    binary: Binary,
    /// The old child has gone, and the current one runs `binary`.
    trying: bool,
}

struct Supervisor<'a> {
    store: Arc<Store>,
    events: Sender<Event>,
    installed: PathBuf,
    /// The binary that last served. Crashes are answered with it, whatever is installed by then.
    binary: Binary,
    child: Option<Child>,
    /// The devices that a new binary is being asked about, while it is.
    checking: Option<Vec<String>>,
    restart: Option<Restart>,
    /// Called once, with the first status.
    announce: Option<&'a dyn Fn(Value)>,
    history: History,
    crashes: u32,
    stopping: bool,
}

/// Runs the daemon until it is told to stop.
pub fn run(
    config: &Config,
    inherited: Vec<(Option<PathBuf>, OwnedFd)>,
    announce: &dyn Fn(Value),
) -> Result<()> {
    let (events, inbox) = channel();
    let (mut signals, stop) =
        (signal_hook::iterator::Signals::new([SIGTERM, SIGINT])?, events.clone());
    // A closed terminal is no reason to destroy a disk, and a full file system is reported.
    process::ignore_signals(&[SIGHUP, libc::SIGXFSZ]);
    spawn("signals", move || signals.forever().try_for_each(|_| stop.send(Event::Stop)).is_ok())?;
    process::raise_limit(Resource::Nofile);
    if config.lock_memory {
        process::lock_memory()?;
    }
    let installed = std::env::current_exe()?;
    let mut supervisor = Supervisor {
        store: Arc::new(Store::new(inherited)),
        events,
        binary: Binary::open(&installed)?,
        installed,
        child: None,
        checking: None,
        restart: None,
        announce: Some(announce),
        history: History::default(),
        crashes: 0,
        stopping: false,
    };
    process::harden()?;
    let outcome = supervisor.open_sockets(config).and_then(|()| supervisor.run(&inbox));
    supervisor.store.clear();
    outcome
}

impl Supervisor<'_> {
    fn open_sockets(&self, config: &Config) -> Result<()> {
        self.store.put(CONFIG_KEY, serde_json::to_value(config)?, None);
        if let Some(address) = &config.metrics {
            let listener = std::net::TcpListener::bind(address);
            let listener = listener.with_context(|| {
                format!("cannot serve metrics at '{address}' (write it like 127.0.0.1:9477)")
            })?;
            self.store.put(METRICS_KEY, Value::Null, Some(listener.into()));
        }
        if let Some(path) = &config.control {
            let (listener, events) =
                (self.store.listen("control".into(), Some(path), None)?, self.events.clone());
            control::accept(listener.into(), move |client, request| {
                drop(events.send(Event::Request(client, request)))
            })?;
        }
        Ok(())
    }

    fn run(&mut self, inbox: &Receiver<Event>) -> Result<()> {
        let (mut next_start, mut finished) = (Instant::now(), None);
        loop {
            if self.child.is_none() && Instant::now() >= next_start {
                if let Err(error) = self.start_child() {
                    next_start = Instant::now()
                        + self.child_ended(format!("it cannot be started: {error:#}"), None)?;
                }
                continue;
            }
            let wait = if self.child.is_some() {
                TICK
            } else {
                next_start.saturating_duration_since(Instant::now())
            };
            if self.announce.is_none() {
                self.kill_if_starting(START_DEADLINE, "the serving process hung while starting");
            }
            let Ok(event) = inbox.recv_timeout(wait) else { continue };
            match event {
                Event::Stop if !self.stopping => {
                    (self.stopping, self.crashes, next_start) = (true, 0, Instant::now());
                    let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Stopping]);
                    let _ = self.order(&Order::Shutdown, None);
                }
                Event::Stop => self.kill_if_starting(Duration::ZERO, "stopped while starting"),
                Event::Request(client, request) => self.request(client, request),
                Event::Checked(client, binary) => {
                    if let Err(error) = self.begin_restart(&client, binary) {
                        control::finish(&client, Err(error));
                    }
                }
                Event::News(News::Finished(error)) => finished = Some(error),
                Event::News(news) => self.hear(news),
                Event::Exited(status) => {
                    if let Some(error) = finished {
                        return error.map_or(Ok(()), |error| Err(anyhow!(error)));
                    }
                    let child = self.child.take().context("an unknown child has ended")?;
                    let how =
                        status.map_or_else(|error| error.to_string(), |status| status.to_string());
                    let why =
                        child.last_words.unwrap_or(format!("the serving process ended ({how})"));
                    next_start = Instant::now() + self.child_ended(why, child.ready_at)?;
                }
            }
        }
    }

    fn kill_if_starting(&mut self, longer_than: Duration, why: &str) {
        let starting =
            |it: &&mut Child| it.ready_at.is_none() && it.started.elapsed() >= longer_than;
        if let Some(child) = self.child.as_mut().filter(starting) {
            child.last_words = Some(why.into());
            let _ = child.process.as_ref().map(|process| pidfd_send_signal(process, Signal::KILL));
        }
    }

    fn start_child(&mut self) -> Result<()> {
        self.store.put(HISTORY_KEY, serde_json::to_value(&self.history)?, None);
        let candidate = self.restart.as_ref().filter(|restart| restart.trying);
        let binary = candidate.map_or(&self.binary, |restart| &restart.binary);
        let (store, events, (hand_over, started)) =
            (self.store.clone(), self.events.clone(), channel());
        // The thread comes first, so that no child is ever left without one.
        spawn("store", move || {
            let Ok((mut process, calls)): Result<(std::process::Child, Packets), _> =
                started.recv()
            else {
                return;
            };
            store.serve(&calls, |news| drop(events.send(Event::News(news))));
            // Only once it is reaped are its copies over, and may another take its place.
            let _ = events.send(Event::Exited(process.wait()));
        })?;
        let (process, calls, orders) = binary.start()?;
        let pidfd = pidfd_open(Pid::from_child(&process), PidfdFlags::empty()).ok();
        let _ = hand_over.send((process, calls));
        self.child = Some(Child {
            orders,
            process: pidfd,
            started: Instant::now(),
            ready_at: None,
            last_words: None,
        });
        if self.stopping {
            let _ = self.order(&Order::Shutdown, None);
        }
        Ok(())
    }

    /// Decides how long to wait before the next child, or that there will be none.
    fn child_ended(&mut self, why: String, ready_at: Option<Instant>) -> Result<Duration> {
        if self.announce.is_some() {
            bail!(why);
        }
        self.history =
            History { restarts: self.history.restarts + 1, last_restart: Some(why.clone()) };
        if let Some(restart) = self.restart.as_mut().filter(|restart| !restart.trying) {
            restart.trying = true;
            return Ok(Duration::ZERO);
        }
        if let Some(Restart { client, .. }) = self.restart.take() {
            control::finish(
                &client,
                Err(anyhow!("the new binary did not start, so the old one serves again: {why}")),
            );
        }
        let stable = ready_at.is_some_and(|at| at.elapsed() > STABLE);
        self.crashes = if stable { 1 } else { self.crashes + 1 };
        if self.crashes <= FREE_CRASHES {
            log::warn!("{why}; starting a new serving process on the same memory");
            return Ok(Duration::ZERO);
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
        Ok(delay)
    }

    fn hear(&mut self, news: News) {
        let Some(child) = &mut self.child else { return };
        match news {
            News::Ready(status) => {
                child.ready_at = Some(Instant::now());
                if let Some(restart) = self.restart.take_if(|restart| restart.trying) {
                    self.binary = restart.binary;
                    control::finish(
                        &restart.client,
                        Ok(json!({ "version": status["version"], "pid": status["pid"] })),
                    );
                }
                if let Some(announce) = self.announce.take() {
                    announce(status);
                    let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
                }
            }
            News::Leaving(why) => child.last_words = Some(why),
            News::Staying(why) => {
                if let Some(restart) = self.restart.take() {
                    control::finish(&restart.client, Err(anyhow!(why)));
                }
            }
            News::Finished(_) => {}
        }
    }

    fn order(&self, order: &Order, client: Option<&UnixStream>) -> Result<()> {
        let why = self.history.last_restart.as_deref().unwrap_or_default();
        let child = self.child.as_ref().with_context(|| {
            format!("no serving process is running, and the memory is kept: {why}")
        })?;
        child
            .orders
            .send(order, client.map(AsFd::as_fd))
            .context("the serving process takes no commands now")
    }

    fn request(&mut self, client: UnixStream, request: Value) {
        let outcome = if self.stopping {
            Err(anyhow!("the daemon is stopping"))
        } else if request["command"] == "restart" {
            self.check_binary(&client, request)
        } else {
            self.order(&Order::Command(request), Some(&client))
        };
        if let Err(error) = outcome {
            control::finish(&client, Err(error));
        }
    }
}
