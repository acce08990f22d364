//! The start of a serving process: it confines itself, and makes the disks or takes them over.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};

use super::broker::Broker;
use super::confinement::confine;
use super::ending::Cause;
use super::holds::USER;
use super::records::{DaemonRecord, DiskRecord};
use super::restart::UNPARK;
use super::served::{Restored, SOCKET};
use super::server::{DISKS, Server};
use super::stow::{self, Plan};
use super::{host_disks, metrics};
use crate::api::Restarted;
use crate::api::link::{self, News, Parent, Reason};
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::disk::Disk;
use crate::export::vhost::LastProcess;
use crate::records::{FORMAT, Persistence, Records};
use crate::sys::packet::Packets;
use crate::sys::process::{self, Role};
use crate::sys::{signals, socket, spawn};
use crate::transfer::Pool;
use crate::upgrade::{self, Migration};

/// Whether this binary reads records of `format` and can open the devices in `needs`. After a driver
/// upgrade, only the process that is running may be able to.
pub fn can_take(format: u64, needs: &[Spec]) -> Result<String> {
    ensure!(
        (1..=FORMAT).contains(&format),
        "this binary takes state of versions 1 to {FORMAT} only"
    );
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
    // A thread that panics would leave its queue hanging; a new process does better. The message
    // goes through the log, which never blocks.
    std::panic::set_hook(Box::new(|panic| {
        log::error!("the serving process {}", panic.to_string().replace('\n', " "));
        process::exit_now(101)
    }));
    // SAFETY: the process has only just begun, and has started no thread.
    let (broker, calls) = unsafe { Broker::fork(calls, &orders) }?;
    let parent = Arc::new(Parent::new(calls));
    match start(&parent, broker) {
        Ok(server) => server.obey(&orders),
        Err(error) => {
            parent.tell(News::Leaving(format!("{error:#}")));
            process::exit_now(1)
        }
    }
}

fn start(parent: &Arc<Parent>, broker: Broker) -> Result<Arc<Server>> {
    let mut records = parent.records()?;
    let daemon: DaemonRecord =
        records.take_value(link::CONFIG_KEY)?.context("there is no configuration")?;
    let grants = records.take(link::GRANTS_KEY)?.and_then(|((), file)| file).map(File::from);
    let lifeline = records.take(link::LIFELINE_KEY)?.and_then(|((), socket)| socket);
    if let Some(plan) = records.take_value(link::STOW_KEY)? {
        stow_and_exit(plan, records, &daemon, parent, grants.as_ref());
    }
    let first_disks = first_disks(&mut records)?;
    let mut restored = Vec::new();
    if let Some(control) = records.take_value::<Option<PathBuf>>(link::START_KEY)?
        && !records.0.contains_key(link::VERSION_KEY)
    {
        let sockets = first_disks
            .iter()
            .flatten()
            .map(|it| stow::address_of(it.socket_path.as_deref(), &it.name()));
        let addresses: Vec<_> = sockets.chain(control).chain(daemon.config_file.clone()).collect();
        restored = stow::restore(&addresses, parent, grants.as_ref())?;
        if !restored.is_empty() {
            drop(records);
            records = parent.records()?;
        }
    }
    let migration = Migration::convert(&mut records)?;
    stow::finish_restoring(&mut records, parent)?;
    let host = host_disks::open(&mut records, daemon.lock_memory)?;
    let role = if host.is_some() { Role::Host } else { Role::Guests };
    // SAFETY: nothing so far has logged, or started another thread.
    unsafe { confine(&daemon, role, broker, grants.map(Into::into)) }?;
    // A parent that has died by now is followed by one that starts another process.
    ensure!(parent.is_there(), "the parent process has gone");
    if let Some(lifeline) = lifeline {
        parent.hold_lifeline(Packets(lifeline))?;
    }
    restored
        .iter()
        .for_each(|disk| log::info!("{disk}: taken up from where the last daemon kept it"));
    let server = Arc::new(Server::new(parent, daemon, host, &mut records)?);
    crate::device::inherit_file_key(&mut records, &server.record_store)?;
    match records.take_value(link::VERSION_KEY)? {
        None => server.create(&first_disks.unwrap_or_default())?,
        Some(format) => {
            server.take_over(format, records.take_folder(DISKS), &migration, first_disks)?
        }
    }
    if let Some(((), Some(listener))) = records.take(link::METRICS_KEY)? {
        let server = server.clone();
        spawn("metrics", move || metrics::serve(&listener.into(), &|| server.status()))?;
    }
    server.restart_after_leftover_jobs()?;
    let keeper = server.clone();
    spawn("housekeeping", move || {
        keeper.make_way_for_new_settings();
        keeper.keep_house();
    })?;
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

/// Ends the daemon, or leaves it to a process that serves on if the stow cannot be written.
fn stow_and_exit(
    plan: Plan,
    mut records: Records,
    daemon: &DaemonRecord,
    parent: &Parent,
    grants: Option<&File>,
) -> ! {
    let names: Vec<_> = plan.0.keys().cloned().collect();
    let control = records.0.remove("control").and_then(|(_, socket)| socket::bound_path(socket?));
    let addresses = control.into_iter().chain(daemon.config_file.clone()).collect();
    match stow::write(plan, records, addresses, grants) {
        Ok(()) => {
            names.iter().for_each(|disk| {
                log::info!("{disk}: kept for its guest until the daemon's next start")
            });
            parent.tell(News::Finished(None));
        }
        Err(error) => {
            let _ = parent.put(stow::FAILURE_KEY.into(), format!("{error:#}").into(), None);
            let _ = parent.delete(link::STOW_KEY.into());
            parent.tell(News::Leaving(link::RESTART_ASKED.into()));
        }
    }
    process::exit_now(0)
}

impl Server {
    /// From this moment the parent answers a crash with this binary, and no longer with the last.
    fn report_ready(&self) {
        self.faults.replaceable.store(true, Relaxed);
        let about = Restarted {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            ..Restarted::default()
        };
        self.parent.tell(News::Ready(about));
    }

    /// Makes all of the first disks, or none.
    fn create(&self, configs: &[DiskConfig]) -> Result<()> {
        self.delete_stray_devices(&[]);
        if let Err(error) = self.add_all(configs) {
            for served in self.all() {
                served.release(served.hang_up());
            }
            return Err(error);
        }
        self.finish_start()?;
        self.report_ready();
        Ok(())
    }

    fn finish_start(&self) -> Result<()> {
        self.record_store.delete(link::FIRST_DISKS_KEY)?;
        self.record_store.delete(link::START_KEY)?;
        self.record_needs()?;
        self.record_store.put(link::VERSION_KEY, &FORMAT, None)?;
        for served in self.all() {
            self.parent.tell(News::Introducing(serde_json::to_value(self.disk_status(&served))?));
        }
        Ok(())
    }

    /// Such a device would hold its I/O for ever, and its link may have a name that is needed.
    fn delete_stray_devices(&self, in_use: &[PathBuf]) {
        if let Some(host) = &self.host
            && let Err(error) = host.delete_strays(in_use)
        {
            log::warn!("{error:#}");
        }
    }

    fn add_all(&self, configs: &[DiskConfig]) -> Result<()> {
        for config in configs {
            match self.add(config, None, None) {
                Ok(_) => {}
                Err(error) if configs.len() == 1 => return Err(error),
                Err(error) => return Err(error.context(format!("disk '{}'", config.name()))),
            }
        }
        Ok(())
    }

    /// `first_disks` are there if the daemon has been started anew on disks that were kept for it.
    fn take_over(
        self: &Arc<Self>,
        format: u64,
        mut all: Records,
        migration: &Migration,
        first_disks: Option<Vec<DiskConfig>>,
    ) -> Result<()> {
        can_take(format, &[])?;
        let mut disks = Vec::new();
        for name in all.names() {
            let mut records = all.take_folder(&name);
            if Restored::is_remnant(&records) {
                self.clear_remnant(&name, records)?;
                continue;
            }
            self.listen_again(&name, &mut records)?;
            let unpark = records.take_value::<()>(UNPARK)?.is_some();
            let restored = Restored::read(
                records,
                &self.pool,
                self.host.as_deref(),
                self.record_store_of(&name),
            );
            disks.push((restored.with_context(|| format!("cannot take over '{name}'"))?, unpark));
        }
        ensure!(
            !crate::sys::test_switch::on("fail-before-ready"),
            "a test has asked for this failure"
        );
        // Until the parent hears that we are ready, it falls back to the last binary. Serving writes
        // records, so if that binary could not read them, the parent must hear it first.
        let migrating = format < FORMAT;
        if migrating {
            self.report_ready();
            for (restored, unpark) in &disks {
                migration.commit(restored.disk().name(), &self.record_store)?;
                if format == 1 && !unpark {
                    self.hold_if_parked(restored.disk())?;
                }
            }
            // This comes last, so that after a kill the next process does the rest.
            self.record_store.put(link::VERSION_KEY, &FORMAT, None)?;
        }
        let devices: Vec<_> = disks.iter().filter_map(|(disk, _)| disk.device_node()).collect();
        self.delete_stray_devices(&devices);
        let connection_lost = self.serve_all(disks)?;
        if let Some(configs) = first_disks {
            self.apply_at_start(&configs);
            self.finish_start()?;
        }
        self.faults.release_unused_scratch()?;
        self.record_needs()?;
        if !migrating {
            self.report_ready();
        }
        log::info!(
            "version {} has taken over, as process {}",
            env!("CARGO_PKG_VERSION"),
            std::process::id()
        );
        if connection_lost && self.all().len() == 1 {
            let cause = Cause::ConnectionEnded(Some("the connection of --fd was lost in a crash"));
            let Err(error) = self.shut_down(cause, || ());
            log::error!("{error:#}");
        }
        Ok(())
    }

    /// A disk that was stowed has no socket.
    fn listen_again(&self, name: &str, records: &mut Records) -> Result<()> {
        if records.0.contains_key(SOCKET) {
            return Ok(());
        }
        let record: DiskRecord = records.peek_record()?.context("it has no settings")?;
        if record.socket_path.is_some() {
            let key = self.record_store_of(name).key(SOCKET);
            let socket = self.parent.listen(key, record.socket_path, record.socket_group)?;
            records.0.insert(SOCKET.into(), (serde_json::Value::Null, Some(socket)));
        }
        Ok(())
    }

    /// Format 1 had no holds. Without one, the next resume from a suspend would unpark the disk.
    fn hold_if_parked(&self, disk: &Disk) -> Result<()> {
        if disk.store.usage().iter().all(|usage| usage.parked_bytes == 0) {
            return Ok(());
        }
        self.change_holds(|holds| holds.take(USER, Some(disk.name()), &Spec::RAM, None))
    }

    /// Wipes what there is of a disk that was being made or removed. No release would serve it.
    fn clear_remnant(&self, name: &str, mut records: Records) -> Result<()> {
        if let Ok(store) =
            upgrade::store::restore(&mut records, &self.pool, self.record_store_of(name))
        {
            store.release();
        }
        self.delete_records_of(name)
    }

    /// Each disk comes with whether its parked pieces should go back. Returns whether some disk has
    /// lost the only front end that it could have.
    fn serve_all(self: &Arc<Self>, disks: Vec<(Restored, bool)>) -> Result<bool> {
        let last = match self.history.last_reason() {
            Some(Reason::Killed) => LastProcess::Killed,
            _ => LastProcess::Ended,
        };
        let mut connection_lost = false;
        for (restored, unpark) in disks {
            self.faults.leftover_jobs.suspend_if_affected(restored.disk());
            let served = Arc::new(restored.serve(last)?);
            connection_lost |= !served.backend.outlives_the_process() && !served.disk.is_needed();
            self.disks.lock().insert(served.disk.name().into(), served.clone());
            if unpark {
                self.unpark_after_restart(served)?;
            }
        }
        Ok(connection_lost)
    }
}
