//! The start of a serving process: it confines itself, and makes the disks or takes them over.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::broker::Broker;
use super::faults::Faults;
use super::housekeeping::keep_house;
use super::park_requests::USER;
use super::served::{SOCKET, ServedDisk, Start};
use super::state::{Server, StopState};
use super::stopping::{self, StopCause};
use super::{
    detach, host_files, membership, metrics, orders, parking, reload, status, stow, watcher,
};
use crate::api::link::{self, ExitReason, News, ParentLink};
use crate::api::status::Landlock;
use crate::api::{Changeable, DaemonRecord, DiskSpec, Restarted};
use crate::config::{DiskConfig, Seccomp};
use crate::device::Spec;
use crate::export::ublk::{Driver, Lease};
use crate::export::vhost::LastProcess;
use crate::records::{FORMAT, RecordStore, Records};
use crate::sharing::Sharing;
use crate::store::Store;
use crate::sys::process::{self, Role};
use crate::sys::socket::Packets;
use crate::sys::{sandbox, signals, spawn, test_switch};
use crate::transfer::{Pool, prepare_guard};
use crate::upgrade::{self, Migration};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Without it, a CUDA context holds the card at its top clock even while it is idle.
const NO_PERF_BOOST: &str = "CUDA_DISABLE_PERF_BOOST";

/// Whether this binary reads records of `format` and can open the devices in `needs`. After a
/// driver upgrade, only the process that is running may be able to.
pub fn can_take(format: u64, needs: &[Spec]) -> Result<String> {
    upgrade::check_format(format)?;
    // By its name, a daemon that yields to compute programs knows that this is none.
    let _ = rustix::thread::set_name(c"vram-check");
    for device in needs {
        Pool::default().open_stored(device)?;
    }
    Ok([link::CAN_TAKE, link::KNOWS_HOST_DISKS, link::CAN_BE_PARENT].join("\n"))
}

/// Runs the process. It ends by `_exit`, so that nothing is freed or wiped by accident.
pub fn run(calls: RawFd, orders: RawFd) -> Result<Infallible> {
    let calls = Packets(process::inherit(calls)?);
    let orders = Packets(process::inherit(orders)?);
    // Only the parent decides when to stop: systemd signals every process of a unit.
    signals::ignore();
    let _ = rustix::thread::set_name(c"vram-serve");
    // A thread that panics would leave its queue hanging; a new process does better.
    process::exit_on_panic("the serving process");
    if std::env::var_os(NO_PERF_BOOST).is_none() {
        // SAFETY: the process has only just begun, and has started no thread.
        unsafe { std::env::set_var(NO_PERF_BOOST, "1") };
    }
    // SAFETY: the process has only just begun, and has started no thread.
    let (broker, calls) = unsafe { Broker::fork(calls, &orders) }?;
    let parent = Arc::new(ParentLink::new(calls));
    match start(&parent, broker) {
        Ok(server) => orders::obey(&server, &orders),
        Err(error) => {
            parent.tell(News::Leaving(format!("{error:#}")));
            process::exit_now(1)
        }
    }
}

fn start(parent: &Arc<ParentLink>, broker: Broker) -> Result<Arc<Server>> {
    let mut records = parent.records()?;
    let config = records.take_value(link::CONFIG_KEY)?.context("there is no configuration")?;
    let daemon = upgrade::daemon_record(config).context("cannot read the daemon's settings")?;
    let grants = records.take_fd(link::GRANTS_KEY)?.map(File::from);
    let lifeline = records.take_fd(link::LIFELINE_KEY)?;
    if let Some(plan) = records.take_value(link::STOW_KEY)? {
        stow::write_and_exit(plan, records, daemon.config_file, parent, grants.as_ref());
    }
    let first_disks = first_disks(&mut records)?;
    let mut unstowed = Vec::new();
    if let Some(control) = records.take_value::<Option<PathBuf>>(link::START_KEY)?
        && !records.0.contains_key(link::VERSION_KEY)
    {
        let disks = first_disks.iter().flatten();
        let sockets = disks.map(|disk| stow::address_of(disk.socket_path.clone(), &disk.name()));
        let addresses: Vec<_> = sockets.chain(control).chain(daemon.config_file.clone()).collect();
        unstowed = stow::restore(&addresses, parent, grants.as_ref())?;
        if !unstowed.is_empty() {
            drop(records);
            records = parent.records()?;
        }
    }
    let migration = Migration::convert(&mut records)?;
    stow::finish_restoring(&mut records, parent)?;
    // The seccomp filter would not let the ublk driver be opened.
    let mut driver = None;
    if let Some((number, file)) = records.take(link::LEASE_KEY)? {
        let lease = Lease { number, file: file.context("the lease has no file")?.into() };
        driver = Some(Arc::new(Driver::open(lease, daemon.lock_memory)?));
    }
    let role = if driver.is_some() { Role::Host } else { Role::Guests };
    // SAFETY: nothing so far has logged, or started another thread.
    let landlock = unsafe { confine(&daemon, role, broker, grants) }?;
    // A parent that has died by now is followed by one that starts another process.
    ensure!(parent.is_there(), "the parent process has gone");
    if let Some(lifeline) = lifeline {
        parent.hold_lifeline(Packets(lifeline))?;
    }
    for disk in unstowed {
        log::info!("{disk}: taken up from where the last daemon kept it");
    }
    let faults = Faults::restore(&mut records, parent)?;
    let reloaded = records.take_record()?.map(|(changeable, _)| changeable);
    let stop = StopState {
        deferred: records.take_value(link::DEFERRED_STOP_KEY)?,
        stow_failure: records.take_value(stow::FAILURE_KEY)?,
        ..StopState::default()
    };
    let (pool, record_store) = (faults.pool(), RecordStore::new(parent.clone()));
    let changeable: Changeable = reloaded.unwrap_or(daemon.changeable.clone());
    let sharing = Sharing::restore(&mut records, pool.clone(), record_store.clone())?;
    let server = Arc::new(Server {
        disks: Default::default(),
        pending: Default::default(),
        pool,
        driver,
        faults,
        parent: parent.clone(),
        record_store,
        history: upgrade::history(records.take_value(link::HISTORY_KEY)?.unwrap_or_default()),
        landlock,
        changeable: changeable.into(),
        sharing,
        at_start: daemon,
        park_requests: records.take_record()?.map(|(it, _)| Mutex::new(it)).unwrap_or_default(),
        locks: Default::default(),
        changes: Default::default(),
        answers: Default::default(),
        has_new_settings: false.into(),
        stop: stop.into(),
    });
    server.configure_sharing(&server.changeable.lock());
    crate::device::inherit_file_key(&mut records, &server.record_store)?;
    let disks = records.take_folder(link::DISKS_KEY);
    match records.take_value(link::VERSION_KEY)? {
        None => create_disks(&server, &first_disks.unwrap_or_default())?,
        Some(format) => take_over(&server, format, disks, &migration, first_disks)?,
    }
    if let Some(listener) = records.take_fd(link::METRICS_KEY)? {
        let server = server.clone();
        spawn("metrics", move || metrics::serve(&listener.into(), &|| status::of_daemon(&server)))?;
    }
    if server.faults.has_leftover_jobs() {
        let server = server.clone();
        spawn("leftover-jobs", move || detach::after_leftover_jobs(&server))?;
    }
    let shared = server.clone();
    spawn("housekeeping", move || keep_house(&shared))?;
    let shared = server.clone();
    spawn("watcher", move || watcher::watch_cards(&shared))?;
    Ok(server)
}

/// The disks of the settings. `None` unless this is the first process of a start.
fn first_disks(records: &mut Records) -> Result<Option<Vec<DiskConfig>>> {
    let mut configs = records.take_folder(link::FIRST_DISKS_KEY);
    let keys = configs.names();
    let read = keys.iter().map(|key| configs.take_value(key)?.context("a disk has no settings"));
    let disks: Vec<_> = read.collect::<Result<_>>()?;
    Ok((records.0.contains_key(link::START_KEY) || !disks.is_empty()).then_some(disks))
}

/// Gives up what serving does not need, before the process hears from any guest. `grants` is the
/// broker's file of lasting grants, if the parent has one.
///
/// # Safety
/// The process has only one thread. So nothing has been logged yet.
unsafe fn confine(
    daemon: &DaemonRecord,
    role: Role,
    broker: Broker,
    grants: Option<File>,
) -> Result<Landlock> {
    let mode = daemon.seccomp.unwrap_or_default();
    let state = if role == Role::Host {
        Landlock::HostDisks
    } else if mode != Seccomp::On {
        Landlock::NoSeccomp
    } else if grants.is_none() {
        Landlock::OldParent
    } else {
        // SAFETY: the caller's promise is the one that this needs.
        let is_on = unsafe { sandbox::restrict_files() }.context("cannot give up file access")?;
        if is_on { Landlock::On } else { Landlock::NotInKernel }
    };
    match grants {
        Some(grants) if state == Landlock::On => broker.employ(grants)?,
        _ => broker.dismiss(),
    }
    // This may log, which starts a thread, so it comes after Landlock.
    prepare_guard();
    if daemon.lock_memory {
        process::lock_memory(role)?;
    }
    process::harden()?;
    log::debug!("confining the process: seccomp {mode:?}, Landlock {state:?}");
    if mode != Seccomp::Off {
        sandbox::filter_system_calls(role, state == Landlock::On, mode == Seccomp::Log)
            .context("cannot install the seccomp filter (see --seccomp)")?;
    }
    Ok(state)
}

/// Makes all of the first disks, or none.
fn create_disks(server: &Server, configs: &[DiskConfig]) -> Result<()> {
    delete_stray_devices(server, &[]);
    for config in configs {
        if let Err(error) = membership::add(server, config, Start::default()) {
            server.all().iter().for_each(|served| served.release(None));
            let which = format!("disk '{}'", config.name());
            return Err(if configs.len() == 1 { error } else { error.context(which) });
        }
    }
    finish_start(server)?;
    report_ready(server);
    Ok(())
}

/// `first_disks` are there if the daemon has been started anew on disks that were kept for it.
fn take_over(
    server: &Arc<Server>,
    format: u64,
    mut all: Records,
    migration: &Migration,
    first_disks: Option<Vec<DiskConfig>>,
) -> Result<()> {
    upgrade::check_format(format)?;
    log::debug!("taking over the disks {:?}, from records of format {format}", all.names());
    let mut disks = Vec::new();
    for name in all.names() {
        let mut records = all.take_folder(&name);
        let restored = restore_disk(server, &name, &mut records);
        if let Some(served) = restored.with_context(|| format!("cannot take over '{name}'"))? {
            disks.push((Arc::new(served), records));
        }
    }
    ensure!(!test_switch::on("fail-before-ready"), "a test has asked for this failure");
    // Until the parent hears that we are ready, it falls back to the last binary. Serving writes
    // records, so if that binary could not read them, the parent must hear it first.
    let is_migrating = format < FORMAT;
    if is_migrating {
        report_ready(server);
        for (served, records) in &disks {
            migration.commit(served.name(), &server.record_store)?;
            let goes_back = records.0.contains_key(parking::UNPARK);
            if !goes_back && upgrade::lacks_park_request(format, &served.disk.store) {
                let disk = Some(served.name());
                server.change_park_requests(|it| it.add(USER, disk, &Spec::RAM, None))?;
            }
        }
        // This comes last, so that after a kill the next process does the rest.
        server.record_store.put(link::VERSION_KEY, &FORMAT, None)?;
    }
    let nodes: Vec<_> = disks.iter().filter_map(|(it, _)| it.export.block_device()?.node).collect();
    delete_stray_devices(server, &nodes);
    let was_killed = server.history.last_reason == Some(ExitReason::Killed);
    let last = if was_killed { LastProcess::Killed } else { LastProcess::Ended };
    // Some disk has lost the only front end that it could have.
    let mut is_connection_lost = false;
    for (served, records) in disks {
        let goes_back = records.0.contains_key(parking::UNPARK);
        server.faults.suspend_if_jobs_are_left(&served.disk);
        served.resume(records, last)?;
        is_connection_lost |=
            !served.export.outlives_the_process() && !served.disk.is_needed_later();
        server.disks.lock().insert(served.name().into(), served.clone());
        if goes_back {
            let bring_back = move |server: &Server| parking::bring_back(server, &served);
            parking::unpark_in_background(server, server.changes.begin(), bring_back)?;
        }
    }
    if let Some(configs) = first_disks {
        reload::apply_at_start(server, &configs);
        finish_start(server)?;
    }
    // Every disk has been taken over, so scratch memory that is unclaimed is on an unused device.
    server.faults.scratch.release_unclaimed()?;
    server.record_needs()?;
    if !is_migrating {
        report_ready(server);
    }
    log::info!("version {VERSION} has taken over, as process {}", std::process::id());
    if is_connection_lost && server.all().len() == 1 {
        let cause = StopCause::ConnectionEnded(Some("the connection of --fd was lost in a crash"));
        let Err(error) = stopping::shut_down(server, cause, || ());
        log::error!("{error:#}");
    }
    Ok(())
}

/// `None` for a disk that was being made or removed. No release would serve it, so it is wiped.
fn restore_disk(server: &Server, name: &str, records: &mut Records) -> Result<Option<ServedDisk>> {
    let resources = server.resources_for(name);
    let Some((spec, _)) = records.take_record::<DiskSpec>()? else {
        log::debug!("{name}: was being made or removed, so its remains are wiped");
        let base = host_files::restore(records, false).unwrap_or_default();
        // A disk that was being made may lack records, and then it holds no data yet.
        let _ = Store::release_remains(records, base, resources.pool, resources.record_store);
        return server.delete_records_of(name).map(|()| None);
    };
    let socket = match records.take(SOCKET)? {
        Some(((), socket)) => Some(socket.context("its socket is missing")?),
        // A disk that was stowed has no socket.
        None if spec.socket_path.is_some() => Some(server.listen(&spec)?),
        None => None,
    };
    ServedDisk::restore(spec, socket.map(Into::into), records, resources).map(Some)
}

fn finish_start(server: &Server) -> Result<()> {
    server.record_store.delete(link::FIRST_DISKS_KEY)?;
    server.record_store.delete(link::START_KEY)?;
    server.record_needs()?;
    server.record_store.put(link::VERSION_KEY, &FORMAT, None)?;
    for served in server.all() {
        let status = serde_json::to_value(status::of_disk(server, &served))?;
        server.parent.tell(News::Introducing(status));
    }
    Ok(())
}

/// From this moment the parent answers a crash with this binary, and not with the last.
fn report_ready(server: &Server) {
    server.faults.replaceable.store(true, Relaxed);
    let (version, pid) = (VERSION.into(), std::process::id());
    server.parent.tell(News::Ready(Restarted { version, pid, ..Restarted::default() }));
}

/// Deletes the block devices of dead daemons, and those of this one that are not `in_use`. Such a
/// device would hold its I/O for ever, and its link may have a name that is needed.
fn delete_stray_devices(server: &Server, in_use: &[PathBuf]) {
    if let Some(Err(error)) = server.driver.as_ref().map(|driver| driver.delete_strays(in_use)) {
        log::warn!("{error:#}");
    }
}
