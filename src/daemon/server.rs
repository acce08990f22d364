//! The serving process: confines itself, takes the disks over, and obeys its parent.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::{Mutex, RwLock};

use super::faults::Faults;
use super::link::{self, History, News, Order, Parent};
use super::served::{SOCKET, Served};
use super::{control, metrics};
use crate::config::{Config, DiskConfig, Seccomp};
use crate::device::{Spec, catalog};
use crate::ledger::{Ledger, Records};
use crate::sys::packet::Packets;
use crate::sys::{process, seccomp, spawn};
use crate::throttled_log::warn_throttled;
use crate::transfer::{Pool, open_pagemap};

/// Marks a disk whose parked pieces should go back as soon as a new process serves.
pub(super) const UNPARK: &str = "unpark";
const HOUSEKEEPING: Duration = Duration::from_millis(500);

pub(super) struct Server {
    pub disks: Mutex<BTreeMap<String, Arc<Served>>>,
    pub pool: Arc<Pool>,
    pub faults: Arc<Faults>,
    pub parent: Arc<Parent>,
    pub history: History,
    pub seccomp: Seccomp,
    /// Commands that change something hold it for reading, and leaving takes it for good.
    pub commands: RwLock<()>,
    /// Held while a disk is added or removed.
    pub membership: Mutex<()>,
    ledger: Ledger,
}

/// Whether this binary reads state of `version` and can open the devices in `needs`. After a driver
/// upgrade, only the process that is running may be able to.
pub fn can_take(version: u64, needs: &[Spec]) -> Result<&'static str> {
    ensure!(version == link::VERSION, "this binary takes state of version {} only", link::VERSION);
    for device in needs {
        catalog::open(&catalog::resolve_one(device)?)
            .with_context(|| format!("cannot open {device}"))?;
    }
    Ok(link::CAN_TAKE)
}

/// Runs the process. It ends by `_exit`, so that nothing is freed or wiped by accident.
pub fn run(calls: RawFd, orders: RawFd) -> Result<std::convert::Infallible> {
    let (calls, orders) = (Packets(process::inherit(calls)?), Packets(process::inherit(orders)?));
    // Only the parent decides when to stop: systemd signals every process of a unit.
    process::ignore_signals(&[
        libc::SIGTERM,
        libc::SIGINT,
        libc::SIGHUP,
        libc::SIGTTOU,
        libc::SIGXFSZ,
    ]);
    let _ = rustix::thread::set_name(c"vram-serve");
    // A thread that panics would leave its queue hanging; a new process does better.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        process::exit_now(101)
    }));
    let parent = Arc::new(Parent::new(calls));
    let server = Server::start(&parent).unwrap_or_else(|error| {
        parent.tell(News::Leaving(format!("{error:#}")));
        process::exit_now(1)
    });
    loop {
        match orders.receive() {
            Ok(Some((Order::Shutdown, _)) | None) => server.shut_down(),
            Ok(Some((order, Some(client)))) => server.obey(order, client),
            Ok(Some(_)) => {}
            Err(error) => warn_throttled!("a control command was dropped: {error}"),
        }
    }
}

fn confine(config: &Config) -> Result<()> {
    open_pagemap();
    if config.lock_memory {
        process::lock_memory()?;
    }
    process::harden()?;
    match config.seccomp.unwrap_or_default() {
        Seccomp::Off => Ok(()),
        mode => seccomp::install(mode == Seccomp::Log)
            .context("cannot install the seccomp filter (see --seccomp)"),
    }
}

impl Server {
    fn start(parent: &Arc<Parent>) -> Result<Arc<Self>> {
        let mut records = parent.records()?;
        let config: Config =
            records.take_value(link::CONFIG_KEY)?.context("there is no configuration")?;
        confine(&config)?;
        let ledger = Ledger::new(parent.clone());
        let faults = Faults::new(&mut records, &ledger, parent)?;
        let server = Arc::new(Self {
            disks: Mutex::default(),
            pool: faults.pool(),
            faults,
            parent: parent.clone(),
            history: records.take_value(link::HISTORY_KEY)?.unwrap_or_default(),
            seccomp: config.seccomp.unwrap_or_default(),
            commands: RwLock::default(),
            membership: Mutex::default(),
            ledger,
        });
        if let Some(version) = records.take_value(link::VERSION_KEY)? {
            can_take(version, &[])?;
            server.restore(records.take_folder("disk"))?;
            if server.all().is_empty() && config.disk.iter().any(|disk| disk.socket_path.is_none())
            {
                parent.tell(News::Finished(Some(
                    "the connection of --fd was lost in a crash".into(),
                )));
                process::exit_now(1);
            }
        } else {
            server
                .create(config.disk)
                .inspect_err(|_| server.all().iter().for_each(|disk| disk.release()))?;
        }
        server.faults.replaceable.store(server.all().iter().all(|disk| !disk.connected), Relaxed);
        if let Some(((), Some(listener))) = records.take(link::METRICS_KEY)? {
            let server = server.clone();
            spawn("metrics", move || metrics::serve(&listener.into(), || server.status()))?;
        }
        server.record_needs()?;
        let keeper = server.clone();
        spawn("housekeeping", move || keeper.keep_house())?;
        parent.tell(News::Ready(serde_json::to_value(server.status())?));
        Ok(server)
    }

    fn create(&self, disks: Vec<DiskConfig>) -> Result<()> {
        let several = disks.len() > 1;
        for config in disks {
            let name = config.name();
            self.add(config).map_err(|error| {
                if several { error.context(format!("disk '{name}'")) } else { error }
            })?;
        }
        self.ledger.put(link::VERSION_KEY, &link::VERSION, None)
    }

    fn restore(self: &Arc<Self>, mut all: Records) -> Result<()> {
        for name in all.names() {
            let mut records = all.take_folder(&name);
            let unpark = records.take_value::<()>(UNPARK)?.is_some();
            let restored = Served::restore(records, &self.pool, self.ledger.folder(&folder(&name)));
            let Some(disk) =
                restored.with_context(|| format!("cannot take over '{name}'"))?.map(Arc::new)
            else {
                self.ledger.delete(&folder(&name))?;
                continue;
            };
            self.disks.lock().insert(name, disk.clone());
            if unpark {
                let server = self.clone();
                spawn("unpark", move || server.return_after_restart(&disk))?;
            }
        }
        Ok(())
    }

    pub fn all(&self) -> Vec<Arc<Served>> {
        self.disks.lock().values().cloned().collect()
    }

    pub fn add(&self, config: DiskConfig) -> Result<Arc<Served>> {
        let (name, _alone) = (config.name(), self.membership.lock());
        config.validate()?;
        self.all().iter().try_for_each(|other| config.check_distinct(&other.config))?;
        let ledger = self.ledger.folder(&folder(&name));
        let socket = self.parent.listen(
            ledger.key(SOCKET),
            config.socket_path.clone(),
            config.socket_group.clone(),
        );
        let created = socket.and_then(|socket| Served::create(config, socket, &self.pool, ledger));
        let disk = Arc::new(created.inspect_err(|_| drop(self.ledger.delete(&folder(&name))))?);
        self.disks.lock().insert(name, disk.clone());
        Ok(disk)
    }

    /// Wipes a disk and forgets it.
    pub fn remove(&self, disk: &Served) -> Result<()> {
        self.disks.lock().remove(&disk.backend.name);
        disk.release();
        self.ledger.delete(&folder(&disk.backend.name))
    }

    fn obey(self: &Arc<Self>, order: Order, client: OwnedFd) {
        let (server, client, retiring) =
            (self.clone(), client.into(), matches!(order, Order::Retire));
        let started = spawn("command", move || match order {
            Order::Command(request) => {
                let outcome = control::parse(request)
                    .and_then(|it| server.execute(it, &control::progress_to(&client)));
                control::finish(&client, outcome);
            }
            _ => {
                let Err(error) = server.retire(&control::progress_to(&client));
                server.parent.tell(News::Staying(format!("{error:#}")));
            }
        });
        if let (Err(error), true) = (started, retiring) {
            self.parent.tell(News::Staying(error.to_string()));
        }
    }

    /// Writes down the devices that a new binary must be able to open.
    pub fn record_needs(&self) -> Result<()> {
        let usages = self.all().into_iter().flat_map(|disk| disk.backend.disk.volume.usage());
        let good = usages.filter(|it| it.lost_bytes == 0 && it.open.is_some());
        let needs: BTreeSet<_> = good.map(|usage| usage.device.to_string()).collect();
        self.ledger.put(link::NEEDS_KEY, &needs, None)
    }

    fn keep_house(&self) {
        loop {
            std::thread::sleep(HOUSEKEEPING);
            for disk in self.all() {
                if disk.has_ended() {
                    self.shut_down();
                }
                if let Err(error) = disk.backend.disk.volume.reclaim() {
                    warn_throttled!(
                        "{}: cannot free discarded memory: {error:#}",
                        disk.backend.name
                    );
                }
            }
        }
    }

    fn shut_down(&self) -> ! {
        // A second caller would cancel the first one's save.
        static FIRST: Mutex<()> = Mutex::new(());
        let _only = FIRST.lock();
        let _forever = loop {
            self.all().iter().for_each(|disk| disk.backend.disk.volume.interrupt());
            if let Some(guard) = self.commands.try_write_for(Duration::from_millis(50)) {
                break guard;
            }
        };
        let mut errors = Vec::new();
        for disk in self.all() {
            errors.extend(disk.close(false).err().map(|error| format!("{error:#}")));
            let _ = self.remove(&disk);
        }
        self.parent.tell(News::Finished((!errors.is_empty()).then(|| errors.join("; "))));
        process::exit_now(0)
    }
}

fn folder(disk: &str) -> String {
    format!("disk/{disk}")
}
