//! Applying the config file to a running daemon. A `reload` never destroys data.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use itertools::Itertools;

use super::membership;
use super::served::{ServedDisk, Start};
use super::state::Server;
use crate::api::{Changeable, DiskSpec, Reloaded, fixed_settings};
use crate::config::{Config, DiskConfig};
use crate::device::catalog;
use crate::disk::{Action, Force, Settings};
use crate::text::size::Size;

pub fn reload(server: &Server, config: &Config, dry_run: bool) -> Reloaded {
    let mut reload = Reload { server, dry_run, outcome: Reloaded::default() };
    reload.daemon_settings(config);
    config.disk.iter().for_each(|disk| reload.disk(disk));
    let in_file: HashSet<_> = config.disk.iter().map(DiskConfig::name).collect();
    // A disk that has an owner, such as a VM's hook, is not meant to be in the file.
    for served in server.all().iter().filter(|served| served.spec.owner.is_none()) {
        let name = served.name();
        if !in_file.contains(name) {
            let why = "is not in the file, but removing it would destroy data: use `remove`";
            reload.skip(format!("'{name}' {why}"));
        }
    }
    reload.finish("reload")
}

/// Does what a reload would, for a start that has found disks waiting. A disk that nobody needs is
/// made anew if its settings call for that, as at any other start.
pub fn apply_at_start(server: &Server, configs: &[DiskConfig]) {
    let mut reload = Reload { server, dry_run: false, outcome: Reloaded::default() };
    for config in configs {
        if let Ok(served) = server.one(Some(&config.name()))
            && !fixed_differences(&served, config).is_empty()
            && served.disk.may(Action::Remove, Force::No).is_ok()
            && served.export.check_unused(&served.disk).is_ok()
        {
            let what = format!("remove '{}', whose settings have changed", served.name());
            reload.apply(what, || {
                let _membership = server.lock_membership()?;
                membership::remove(server, &served, Action::Remove, Force::No)
            });
        }
        reload.disk(config);
    }
    reload.finish("start");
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

    fn skip(&mut self, why: String) {
        self.outcome.not_applied.push(why);
    }

    fn finish(self, occasion: &str) -> Reloaded {
        let Reloaded { applied, not_applied, failed } = &self.outcome;
        if !self.dry_run {
            applied.iter().for_each(|line| log::info!("{occasion}, done: {line}"));
            not_applied.iter().for_each(|line| log::warn!("{occasion}, not applied: {line}"));
            failed.iter().for_each(|line| log::error!("{occasion}, failed: {line}"));
        }
        self.outcome
    }

    fn daemon_settings(&mut self, config: &Config) {
        let Server { at_start, changeable, .. } = self.server;
        let when = match at_start.is_parent_replaced {
            true => "at the next `restart`",
            false => "only when the daemon starts",
        };
        for (key, value) in fixed_settings(config) {
            let old = at_start.fixed_in_file.as_ref().and_then(|settings| settings.get(&key));
            if old.is_some_and(|old| *old != value) {
                self.skip(format!("{key}: it changes {when}"));
            }
        }
        let mut new = Changeable::of(config);
        new.park_to = at_start.park_to_flag.clone().or(new.park_to);
        new.sharing = at_start.sharing_flags.or(new.sharing);
        let (server, old) = (self.server, changeable.lock().clone());
        if (&new.defaults, &new.park_to) != (&old.defaults, &old.park_to) {
            self.apply("take the new defaults and park-to".into(), || {
                new.park_to.as_ref().map(catalog::resolve).transpose()?;
                server.change_settings(|it| (it.defaults, it.park_to) = (new.defaults, new.park_to))
            });
        }
        if new.sharing != old.sharing {
            self.apply("set keep-free, vram-limit and yield-to-compute".into(), || {
                server.change_settings(|it| it.sharing = new.sharing)
            });
        }
    }

    fn disk(&mut self, config: &DiskConfig) {
        let (server, name) = (self.server, config.name());
        let Ok(served) = server.one(Some(&name)) else {
            return self.apply(format!("add '{name}'"), || {
                config.warnings().iter().for_each(|warning| log::warn!("{name}: {warning}"));
                membership::add(server, config, Start::default()).map(drop)
            });
        };
        let config = &match config.in_bytes() {
            Ok(config) => config,
            Err(error) => return self.outcome.failed.push(format!("'{name}': {error:#}")),
        };
        let new = DiskSpec::of(config);
        if new.limits != served.disk.limiter.get() {
            self.apply(format!("set the limits of '{name}'"), || {
                let _membership = server.lock_membership()?;
                // The disk may have been removed meanwhile, and must then get no new record.
                server.one(Some(&name))?.set_limits(new.limits)
            });
        }
        if retuned(&served, &new).is_some() {
            self.apply(format!("change how '{name}' is served"), || retune(server, &new));
        }
        let store = &served.disk.store;
        let size = Size(store.size());
        let wanted = wanted_size(config).unwrap_or(size);
        if wanted > size {
            self.apply(format!("grow '{name}' from {size} to {wanted}"), || served.resize(wanted));
        } else if wanted < size {
            let why = format!("shrinking it from {size} to {wanted} would destroy data");
            self.skip(format!("size of '{name}': {why}"));
        }
        match (store.memory_limit().map(Size), config.memory_limit()) {
            (Some(old), Some(new)) if new > old => {
                let what = format!("raise the memory limit of '{name}' from {old} to {new}");
                self.apply(what, || store.raise_memory_limit(new.0));
            }
            (old, new) if old == new || (new.is_none() && store.is_backed()) => {}
            _ => self.skip(format!(
                "memory-limit of '{name}': a running disk's limit can only be raised"
            )),
        }
        let keys = fixed_differences(&served, config);
        if !keys.is_empty() {
            self.skip(format!(
                "{keys} of '{name}': a disk keeps that for its life. To make it anew, without its \
                 data, `remove` it and `reload`"
            ));
        }
    }
}

/// The size that the settings ask for, unless they leave it to a default or an image.
fn wanted_size(config: &DiskConfig) -> Option<Size> {
    let shares = config.device.iter().filter_map(|share| share.size);
    let sum = shares.fold(0, |sum: u64, share| sum.saturating_add(share.0));
    config.size().or(config.is_sized_by_shares().then_some(Size(sum)))
}

/// Lists the keys that differ from a running disk and are fixed for its life: they shape its memory
/// or name its files, or a running guest counts on them.
fn fixed_differences(served: &ServedDisk, config: &DiskConfig) -> String {
    let (old, new, store) = (&served.spec, DiskSpec::of(config), &served.disk.store);
    let (has, wants) = (&old.settings, &new.settings);
    let keys = [
        ("socket-path", old.socket_path != new.socket_path),
        ("device", old.layout.devices != new.layout.devices),
        ("stripe-size", old.layout.stripe_size != new.layout.stripe_size),
        ("spill", old.layout.spill != new.layout.spill),
        ("thin", !config.compress && !store.is_compressed() && store.is_thin() != config.grows()),
        ("backing", old.backing != new.backing),
        ("base", old.base != new.base),
        ("compress", store.is_compressed() != config.compress),
        ("recompress-after", old.layout.recompress_after != new.layout.recompress_after),
        ("save-on-exit", old.save_on_exit != new.save_on_exit),
        ("serial", has.serial != wants.serial),
        ("block-size", config.block_size.is_some() && has.block_size != wants.block_size),
        ("read-only", has.read_only != wants.read_only),
        ("num-queues", has.queues != wants.queues),
        ("engine", store.is_compressed() && has.engine != wants.engine),
        ("migratable", has.migratable && !wants.migratable),
        ("ublk", has.ublk != wants.ublk),
        ("swap", has.is_swap != wants.is_swap),
        ("wipe-on-disconnect", has.wipe_on_disconnect != wants.wipe_on_disconnect),
    ];
    keys.into_iter().filter(|(_, differs)| *differs).map(|(key, _)| key).join(", ")
}

/// The disk's settings with those of `new` that a new serving process can change, if any differs.
fn retuned(served: &ServedDisk, new: &DiskSpec) -> Option<DiskSpec> {
    let old = &served.spec;
    let is_compressed = served.disk.store.is_compressed();
    let settings = Settings {
        engine: if is_compressed { old.settings.engine } else { new.settings.engine },
        pin_limit: new.settings.pin_limit,
        cpus: new.settings.cpus.clone(),
        poll: new.settings.poll,
        migratable: old.settings.migratable || new.settings.migratable,
        ..old.settings.clone()
    };
    let differs = settings != old.settings || new.socket_group != old.socket_group;
    differs.then(|| DiskSpec { settings, socket_group: new.socket_group.clone(), ..old.clone() })
}

/// Records the [`retuned`] settings for the next serving process, and asks for one.
fn retune(server: &Server, new: &DiskSpec) -> Result<()> {
    let _membership = server.lock_membership()?;
    // Until now another disk could take the name, and it must keep its own socket and images.
    let served = server.one(Some(&new.settings.name))?;
    let Some(spec) = retuned(&served, new) else { return Ok(()) };
    if spec.socket_group != served.spec.socket_group {
        let is_parent_new = server.at_start.is_parent_replaced;
        ensure!(is_parent_new, "socket-group changes only when the daemon starts");
        server.listen(&spec)?;
    }
    served.change_spec(|next| *next = DiskSpec { limits: next.limits, ..spec })?;
    server.has_new_settings.store(true, Relaxed);
    Ok(())
}
