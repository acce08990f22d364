//! Applying the config file to a running daemon. Nothing in here can destroy data.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};

use super::records::{Changeable, DiskRecord, fixed_settings};
use super::served::{SOCKET, ServedDisk};
use super::server::Server;
use crate::api::link::SETTINGS_CHANGED;
use crate::api::{self, ErrorCode, Reloaded};
use crate::config::{Config, DiskConfig};
use crate::disk::{Action, Force, Settings};
use crate::sys::broker::{Call, Session};
use crate::sys::open_without_waiting;
use crate::text::quote::shown;
use crate::text::size::Size;

/// The size that the settings ask for, unless they leave it to a default or an image.
fn wanted_size(config: &DiskConfig) -> Option<Size> {
    let shares: Option<Vec<Size>> = config.device.iter().map(|share| share.size).collect();
    let shares = shares.filter(|shares| !shares.is_empty());
    config
        .size
        .or_else(|| Some(Size(shares?.iter().fold(0, |sum: u64, it| sum.saturating_add(it.0)))))
}

/// The keys in which `config` differs from a running disk, of those that are fixed for its life: they
/// shape its memory or name its files, or a guest that is running counts on them.
fn fixed_differences(served: &ServedDisk, config: &DiskConfig) -> Vec<&'static str> {
    let (old, new) = (&served.record, DiskRecord::from(config));
    let store = &served.disk.store;
    let keys = [
        ("socket-path", old.socket_path != new.socket_path),
        ("device", old.origin.devices != new.origin.devices),
        ("stripe-size", old.origin.stripe_size != new.origin.stripe_size),
        ("spill", old.origin.spill != new.origin.spill),
        ("thin", !config.compress && !store.is_compressed() && store.is_thin() != config.thin),
        ("compress", store.is_compressed() != config.compress),
        ("save-on-exit", old.save_on_exit != new.save_on_exit),
        ("serial", old.settings.serial != new.settings.serial),
        ("block-size", old.settings.block_size != new.settings.block_size),
        ("read-only", old.settings.read_only != new.settings.read_only),
        ("num-queues", old.settings.queues != new.settings.queues),
        ("engine", store.is_compressed() && old.settings.engine != new.settings.engine),
        ("migratable", old.settings.migratable && !new.settings.migratable),
        ("ublk", old.settings.ublk != new.settings.ublk),
        ("swap", old.settings.is_swap != new.settings.is_swap),
        ("wipe-on-disconnect", old.settings.wipe_on_disconnect != new.settings.wipe_on_disconnect),
    ];
    keys.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key).collect()
}

/// The disk's record with those keys of `config` that a new serving process can change, if any differs.
fn retuned(served: &ServedDisk, config: &DiskConfig) -> Option<DiskRecord> {
    let (old, new) = (&served.record, DiskRecord::from(config));
    let is_compressed = served.disk.store.is_compressed();
    let settings = Settings {
        engine: if is_compressed { old.settings.engine } else { new.settings.engine },
        pin_limit: new.settings.pin_limit,
        cpus: new.settings.cpus,
        poll: new.settings.poll,
        migratable: old.settings.migratable || new.settings.migratable,
        ..old.settings.clone()
    };
    let differs = settings != old.settings || new.socket_group != old.socket_group;
    differs.then(|| DiskRecord { settings, socket_group: new.socket_group, ..old.clone() })
}

/// One pass over the file.
struct Reload<'a> {
    server: &'a Server,
    dry_run: bool,
    outcome: Reloaded,
}

impl Reload<'_> {
    /// One change that fails does not keep the others from being made.
    fn apply(&mut self, what: String, change: impl FnOnce() -> Result<()>) {
        let result = if self.dry_run { Ok(()) } else { change() };
        match result {
            Ok(()) => self.outcome.applied.push(what),
            Err(error) => self.outcome.failed.push(format!("{what}: {error:#}")),
        }
    }

    fn daemon_settings(&mut self, config: &Config) {
        let server = self.server;
        if let Some(at_start) = &server.at_start.fixed_in_file {
            for (key, value) in fixed_settings(config) {
                if at_start.get(&key).is_some_and(|old| *old != value) {
                    let when = match server.at_start.is_parent_replaced {
                        true => "at the next `restart`",
                        false => "only when the daemon starts",
                    };
                    self.outcome.not_applied.push(format!("{key}: it changes {when}"));
                }
            }
        }
        let mut new = Changeable::from(config);
        new.park_to = server.at_start.park_to_flag.clone().or(new.park_to);
        if new != *server.changeable.lock() {
            self.apply("take the new defaults and park-to".into(), || {
                let mut current = server.changeable.lock();
                server.record_store.persist(&new, None)?;
                *current = new;
                Ok(())
            });
        }
    }

    fn disk(&mut self, config: &DiskConfig) {
        let server = self.server;
        let name = config.name();
        let Ok(served) = server.one(Some(name.clone())) else {
            return self.apply(format!("add '{name}'"), || {
                config.warnings().iter().for_each(|warning| log::warn!("{name}: {warning}"));
                server.add(config, None, None).map(drop)
            });
        };
        if config.limits() != served.disk.limiter.get() {
            self.apply(format!("set the limits of '{name}'"), || {
                let _alone = server.lock_membership()?;
                // The disk may have been removed meanwhile, and must then get no new record.
                server.one(Some(name.clone()))?.set_limits(config.limits())
            });
        }
        if let Some(record) = retuned(&served, config) {
            self.apply(format!("change how '{name}' is served"), || server.retune(&name, record));
        }
        let size = Size(served.disk.store.size());
        match wanted_size(config) {
            Some(wanted) if wanted > size => {
                self.apply(format!("grow '{name}' from {size} to {wanted}"), || {
                    served.resize(wanted)
                });
            }
            Some(wanted) if wanted < size => self.outcome.not_applied.push(format!(
                "size of '{name}': shrinking it from {size} to {wanted} would destroy data"
            )),
            _ => {}
        }
        match (served.disk.store.memory_limit().map(Size), config.memory_limit) {
            (Some(old), Some(new)) if new > old => {
                self.apply(
                    format!("raise the memory limit of '{name}' from {old} to {new}"),
                    || served.disk.store.raise_memory_limit(new.0),
                );
            }
            (old, new) if old != new => self.outcome.not_applied.push(format!(
                "memory-limit of '{name}': a running disk's limit can only be raised"
            )),
            _ => {}
        }
        let keys = fixed_differences(&served, config);
        if !keys.is_empty() {
            self.outcome.not_applied.push(format!(
                "{} of '{name}': a disk keeps that for its life. To make it anew, without its data, \
                 `remove` it and `reload`",
                keys.join(", ")
            ));
        }
    }

    fn disks_not_in_the_file(&mut self, config: &Config) {
        let in_file: HashSet<_> = config.disk.iter().map(DiskConfig::name).collect();
        for served in self.server.all() {
            let name = served.disk.name();
            // A disk that a hook looks after is not meant to be in the file.
            if !in_file.contains(name) && served.record.owner.is_none() {
                self.outcome.not_applied.push(format!(
                    "'{name}' is not in the file, but removing it would destroy data: use `remove`"
                ));
            }
        }
    }
}

/// Opens the file at `path`, or gets it from `client` if that has `attached` it.
pub(super) fn open_config(path: &Path, attached: bool, client: &UnixStream) -> Result<File> {
    if let Some(broker) = Session::open()? {
        return Ok(broker.ask_for_file(&Call::OpenConfig, Some(client.as_fd()))?);
    }
    let file = if attached {
        api::fetch_file(client)?
    } else {
        open_without_waiting(path).with_context(|| shown(path))?
    };
    // Reading a pipe could take for ever, and a shutdown waits for this command.
    ensure!(file.metadata()?.is_file(), "{} is not an ordinary file", shown(path));
    Ok(file)
}

fn log_outcome(occasion: &str, outcome: &Reloaded) {
    outcome.applied.iter().for_each(|line| log::info!("{occasion}, done: {line}"));
    outcome.not_applied.iter().for_each(|line| log::warn!("{occasion}, not applied: {line}"));
    outcome.failed.iter().for_each(|line| log::error!("{occasion}, failed: {line}"));
}

impl Server {
    /// Reads the file at `path`, which `client` may have `attached`, or else the daemon's own.
    pub fn reload(
        &self,
        path: Option<PathBuf>,
        attached: bool,
        client: &UnixStream,
        dry_run: bool,
    ) -> Result<Reloaded> {
        let path = path.or(self.at_start.config_file.clone()).ok_or_else(|| {
            ErrorCode::NoConfigFile
                .error("the daemon knows of no config file: name one with --config")
        })?;
        let file = open_config(&path, attached, client)?;
        let config = Config::read_from(file, &path)?;
        config.validate_changeable().with_context(|| shown(&path))?;
        let mut reload = Reload { server: self, dry_run, outcome: Reloaded::default() };
        reload.daemon_settings(&config);
        config.disk.iter().for_each(|disk| reload.disk(disk));
        reload.disks_not_in_the_file(&config);
        let outcome = reload.outcome;
        if !dry_run {
            log_outcome("reload", &outcome);
        }
        Ok(outcome)
    }

    /// Does what a reload would, for a start that has found disks waiting. A disk that nobody needs is
    /// made anew if its settings call for that, as at any other start.
    pub fn apply_at_start(&self, configs: &[DiskConfig]) {
        let mut reload = Reload { server: self, dry_run: false, outcome: Reloaded::default() };
        for config in configs {
            if let Ok(served) = self.one(Some(config.name()))
                && !fixed_differences(&served, config).is_empty()
                && served.disk.may(Action::Remove, Force::No).is_ok()
                && served.backend.check_unused(&served.disk).is_ok()
            {
                reload.apply(
                    format!("remove '{}', whose settings have changed", config.name()),
                    || {
                        let _alone = self.lock_membership()?;
                        self.remove(&served, Action::Remove, Force::No)
                    },
                );
            }
            reload.disk(config);
        }
        log_outcome("start", &reload.outcome);
    }

    fn retune(&self, name: &str, record: DiskRecord) -> Result<()> {
        let _alone = self.lock_membership()?;
        let served = self.one(Some(name.into()))?;
        if record.socket_group != served.record.socket_group {
            ensure!(
                self.at_start.is_parent_replaced,
                "socket-group changes only when the daemon starts"
            );
            let (path, group) = (served.record.socket_path.clone(), record.socket_group.clone());
            self.parent.listen(served.record_store.key(SOCKET), path, group)?;
        }
        served.change_record(record)?;
        self.has_new_settings.store(true, Relaxed);
        Ok(())
    }

    /// Has a new process take over, if a disk's record has settings that this one does not use.
    pub fn make_way_for_new_settings(&self) {
        if self.has_new_settings.swap(false, Relaxed) {
            let Err(error) = self.retire_because(SETTINGS_CHANGED, &|_, _| true);
            log::warn!("the new settings wait for a `restart`: {error:#}");
        }
    }
}
