//! Adding and removing disks.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::parking;
use super::served::{ServedDisk, Start};
use super::state::{Pending, Server};
use crate::api::{DiskSpec, invalid};
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::disk::{Action, ExclusiveAccess, Force};

/// Makes a disk and serves it. An image may be slow to load, so only the disk's name is locked
/// meanwhile. This fills in the socket and the parking place of `start`.
pub fn add(server: &Server, config: &DiskConfig, start: Start) -> Result<Arc<ServedDisk>> {
    let config = &config.in_bytes()?;
    config.validate().and(config.validate_for(server.driver.is_some())).map_err(invalid)?;
    let name = config.name();
    let parked_on = claim_name(server, &name, config)?;
    server.sharing.prepare_for_new_disk();
    let create = || {
        let socket = (!config.ublk).then(|| server.listen(&DiskSpec::of(config))).transpose()?;
        let start = Start { socket, parked_on: parked_on.clone(), ..start };
        let served = ServedDisk::create(config, start, server.resources_for(&name))?;
        publish(server, Arc::new(served), parked_on.is_some())
    };
    let added = create().inspect_err(|_| drop(server.delete_records_of(&name)));
    server.pending.lock().remove(&name);
    added.inspect(|served| parking::catch_up(server, served, parked_on))
}

/// Takes the disk's name and socket. Returns where the disk has to start, if all disks are parked.
fn claim_name(server: &Server, name: &str, config: &DiskConfig) -> Result<Option<Spec>> {
    let _membership = server.lock_membership()?;
    let parked_on = server.park_requests().place_for_new_disks();
    let mut pending = server.pending.lock();
    let (disks, socket_path) = (server.all(), config.socket_path.clone());
    let served = disks.iter().map(|it| (it.name(), &it.spec.socket_path));
    let being_made = pending.iter().map(|(name, it)| (name.as_str(), &it.socket_path));
    for (other, its_socket) in served.chain(being_made) {
        if other == name {
            let why = format!("there is a disk named '{name}' already: give this one another name");
            bail!(invalid(why));
        } else if socket_path.is_some() && *its_socket == socket_path {
            bail!(invalid(format!("'{other}' has that socket already")));
        }
    }
    pending.insert(name.into(), Pending { socket_path, has_met_a_suspend: false });
    Ok(parked_on)
}

/// Lets commands see the new disk, unless a suspend may have wiped its GPU's memory.
fn publish(server: &Server, served: Arc<ServedDisk>, is_parked: bool) -> Result<Arc<ServedDisk>> {
    let name = served.name();
    let pending = server.pending.lock();
    let is_on_a_gpu = || served.disk.store.usage_with_cache().iter().any(|it| it.device.is_gpu());
    if pending[name].has_met_a_suspend && !is_parked && is_on_a_gpu() {
        drop(pending);
        served.release(None);
        bail!("the host was suspended while '{name}' was being loaded: add it again");
    }
    server.disks.lock().insert(name.into(), served.clone());
    Ok(served)
}

/// Saves a disk if it has `--save-on-exit`, and destroys it. The caller has the membership lock.
pub fn remove(server: &Server, served: &ServedDisk, action: Action, force: Force) -> Result<()> {
    // The program that owns a disk may force a guest off it, but cannot know better than a mirror
    // whether the data is still needed.
    let over_mirrors = if action == Action::RemoveByOwner { Force::No } else { force };
    let lockout = served.mirroring.lock_out_streams(over_mirrors)?;
    let access = served.withdraw(action, force)?;
    served.disk.store.interrupt();
    if let Err(error) = served.save_on_exit(access.as_ref()) {
        drop(access);
        served.export.serve()?;
        return Err(error.context("the disk is kept"));
    }
    lockout.for_good();
    destroy(server, served, access)?;
    log::info!("{}: wiped and removed", served.name());
    Ok(())
}

/// Wipes a disk and forgets it, whoever needs it.
pub fn destroy(
    server: &Server,
    served: &ServedDisk,
    access: Option<ExclusiveAccess>,
) -> Result<()> {
    let access = access.unwrap_or_else(|| served.hang_up());
    server.disks.lock().remove(served.name());
    served.release(Some(access));
    server.delete_records_of(served.name())?;
    server.change_park_requests(|requests| requests.forget(served.name()))
}
