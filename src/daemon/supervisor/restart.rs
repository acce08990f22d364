//! The first two steps of a `restart`: checking the new binary, and asking the old one to leave.

use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::binary::Binary;
use super::{Event, Restart, Supervisor};
use crate::daemon::control;
use crate::daemon::link::{NEEDS_KEY, Order, VERSION_KEY};
use crate::sys::spawn;

impl Supervisor<'_> {
    /// The check runs on a thread, so that a crash meanwhile is answered.
    pub(super) fn check_binary(&mut self, client: &UnixStream, request: Value) -> Result<()> {
        let control::Request::Restart { binary: path } = control::parse(request)? else {
            bail!("not a restart")
        };
        let version = self.store.get(VERSION_KEY).filter(|_| self.announce.is_none());
        let version = version.context("the daemon is still starting")?;
        ensure!(self.checking.is_none() && self.restart.is_none(), "a restart is in progress");
        let path = path.unwrap_or(self.installed.clone());
        let binary = Binary::open(&path)?;
        let needs = self.needs()?;
        let asked = needs.clone();
        let (client, events) = (client.try_clone()?, self.events.clone());
        spawn("check", move || {
            let refused = || format!("{} is refused, and the old one still serves", path.display());
            let outcome = binary.can_take(&version, &needs).with_context(refused);
            drop(events.send(Event::Checked(client, outcome.map(|()| binary))));
        })?;
        self.checking = Some(asked);
        Ok(())
    }

    fn needs(&self) -> Result<Vec<String>> {
        Ok(serde_json::from_value(self.store.get(NEEDS_KEY).unwrap_or(json!([])))?)
    }

    pub(super) fn begin_restart(
        &mut self,
        client: &UnixStream,
        checked: Result<Binary>,
    ) -> Result<()> {
        let (asked, binary) = (self.checking.take().unwrap_or_default(), checked?);
        ensure!(!self.stopping, "the daemon is stopping");
        ensure!(
            self.needs()?.iter().all(|device| asked.contains(device)),
            "another device came into use meanwhile, so the old process still serves: try again"
        );
        let restart = Restart { client: client.try_clone()?, binary, trying: self.child.is_none() };
        if !restart.trying {
            self.order(&Order::Retire, Some(client))?;
        }
        self.restart = Some(restart);
        Ok(())
    }
}
