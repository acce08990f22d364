//! The steps of a `restart`: check the new binary, ask the old child to leave, try a new child,
//! and replace the parent.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::binary::Binary;
use super::event::Event;
use super::store::RecordTable;
use crate::api::link::{LEASE_KEY, NEEDS_KEY, VERSION_KEY};
use crate::api::{self, Restarted};
use crate::sys::process::Role;
use crate::sys::spawn;

pub struct Restart {
    pub client: UnixStream,
    pub step: Step,
    /// Set once the parent has been replaced. A second child is then tried only for new settings.
    pub reconfigured: Option<Reconfigured>,
}

pub struct Reconfigured {
    /// The children's settings before the change.
    pub old_record: Value,
    /// What the client is to be told besides the new child's version and id.
    pub outcome: Restarted,
}

pub enum Step {
    /// The new binary is being asked whether it can open these devices.
    Checking { devices: Vec<String> },
    /// The old child is to make way. It has been `told` so, unless it is busy or still starting.
    Retiring { binary: Binary, told: bool },
    /// The old child has gone, and the next one runs this binary.
    Trying(Binary),
    /// That child serves, and has said this. The parent follows once no command is on its way.
    Upgrading(Restarted),
}

fn devices_in_use(store: &RecordTable) -> Vec<String> {
    store.get(NEEDS_KEY).unwrap_or_default()
}

impl Step {
    /// The check runs on a thread, so that a crash meanwhile is answered. It ends in an event.
    /// The binary comes from `sender`, if a client has opened it.
    pub fn check(
        path: PathBuf,
        sender: Option<UnixStream>,
        store: &RecordTable,
        events: &Sender<Event>,
    ) -> Result<Self> {
        let version: Value = store.get(VERSION_KEY).context("the daemon is still starting")?;
        let devices = devices_in_use(store);
        let role = if store.has(LEASE_KEY) { Role::Host } else { Role::Guests };
        let (asked, events) = (devices.clone(), events.clone());
        spawn("check", move || {
            let opened = match &sender {
                Some(client) => api::fetch_file(client).and_then(Binary::new),
                None => Binary::open(&path),
            };
            let outcome = opened
                .and_then(|mut binary| binary.can_take(&version, &asked, role).map(|()| binary))
                .with_context(|| {
                    format!("{} is refused, and the old one still serves", path.display())
                });
            let _ = events.send(Event::Checked(outcome));
        })?;
        Ok(Self::Checking { devices })
    }

    /// The step after a check that `binary` has passed.
    pub fn after_check(
        &self,
        binary: Binary,
        store: &RecordTable,
        has_child: bool,
    ) -> Result<Self> {
        let was_checked = |device: &String| matches!(self, Self::Checking { devices } if devices.contains(device));
        ensure!(
            devices_in_use(store).iter().all(was_checked),
            "another device came into use meanwhile, so the old process still serves: try again"
        );
        Ok(if has_child { Self::Retiring { binary, told: false } } else { Self::Trying(binary) })
    }
}
