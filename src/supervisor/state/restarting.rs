//! The parent's part in a `restart`. The child is replaced first, since the parent can fall back from
//! a child that fails. The parent then runs the same binary, and reads its own settings again.

use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::{REDELIVER, STOPPING, Supervisor};
use crate::api::link::CONFIG_KEY;
use crate::api::{self, Request, Response, Restarted};
use crate::supervisor::binary::Binary;
use crate::supervisor::commands::{answer, refuse};
use crate::supervisor::restart::{Reconfigured, Restart, Step};
use crate::supervisor::settings::{InForce, Launch};
use crate::supervisor::succession::Occasion;

/// During the parent's `exec`: what the new child has said, with the client's connection.
const RESTART_KEY: &str = "parent/restart";

/// The answer to a `restart`: the child's fields of `about`, and the parent's of `outcome`.
fn merged(about: Restarted, outcome: Restarted) -> Response {
    Response::Restarted(Restarted { version: about.version, pid: about.pid, ..outcome })
}

impl Supervisor {
    pub(super) fn begin_restart(&mut self, client: UnixStream, request: Value) {
        match self.check_binary(&client, request) {
            Ok(step) => self.restart = Some(Restart { client, step, reconfigured: None }),
            Err(error) => refuse(&client, error),
        }
    }

    fn check_binary(&self, client: &UnixStream, request: Value) -> Result<Step> {
        let Request::Restart { binary, attached } = api::parse(request)? else {
            bail!("not a restart")
        };
        ensure!(self.first_start.is_none(), "the daemon is still starting");
        ensure!(self.restart.is_none(), "a restart is in progress");
        let sender = attached.then(|| client.try_clone()).transpose()?;
        Step::check(binary.unwrap_or(self.installed.clone()), sender, &self.store, &self.events)
    }

    pub(super) fn checked(&mut self, binary: Result<Binary>) {
        let Some(restart) = &mut self.restart else { return };
        let next = binary.and_then(|binary| {
            ensure!(self.stop.manner().is_none(), STOPPING);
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

    pub(super) fn fail_restart(&mut self, error: anyhow::Error) {
        let Some(restart) = self.restart.take() else { return };
        if let Some(reconfigured) = restart.reconfigured {
            let _ = self.store.put(CONFIG_KEY, reconfigured.old_record, None);
        }
        self.intake.reopen();
        refuse(&restart.client, error);
    }

    /// The child has ended, for the reason `why`. True if a restart has asked it to.
    pub(super) fn carry_restart_past(&mut self, why: &str) -> bool {
        match self.restart.take() {
            Some(Restart { client, step: Step::Retiring { binary, .. }, reconfigured }) => {
                self.restart = Some(Restart { client, step: Step::Trying(binary), reconfigured });
                return true;
            }
            other => self.restart = other,
        }
        if let Some(Restart { step: Step::Trying(_), reconfigured, .. }) = &self.restart {
            let error = match reconfigured {
                None => anyhow!("the new binary did not start, so the old one serves again: {why}"),
                Some(_) => anyhow!("the new settings did not work, so the old ones stay: {why}"),
            };
            self.fail_restart(error);
        }
        false
    }

    /// A new child serves, and has said `about`.
    pub(super) fn restart_has_a_child(&mut self, about: Restarted) {
        let is_trying = |restart: &mut Restart| matches!(restart.step, Step::Trying(_));
        let Some(Restart { client, step: Step::Trying(binary), reconfigured }) =
            self.restart.take_if(is_trying)
        else {
            return;
        };
        self.binary = binary;
        match reconfigured {
            Some(Reconfigured { outcome, .. }) => answer(&client, Ok(merged(about, outcome))),
            None if self.binary.can_be_parent => {
                self.intake.close();
                self.restart =
                    Some(Restart { client, step: Step::Upgrading(about), reconfigured: None });
            }
            None => answer(&client, Ok(Response::Restarted(about))),
        }
    }

    /// Runs the new binary in this process. Call it when no event is on its way from the intake.
    pub(super) fn upgrade_parent(&mut self) {
        if self.stop.manner().is_some() || self.finished.is_some() {
            return self.fail_restart(anyhow!(STOPPING));
        }
        // The next parent would know nothing of these commands, and would kill a child that is starting.
        let is_serving = self.child.as_ref().is_some_and(|child| child.ready_at.is_some());
        if !is_serving && self.crashes > super::FREE_CRASHES {
            return self.fail_restart(anyhow!("the new serving process keeps crashing"));
        }
        if !is_serving || !self.waiting.is_empty() {
            return std::thread::sleep(REDELIVER / 10);
        }
        let Some(Restart { client, step: Step::Upgrading(about), .. }) = &self.restart else {
            return;
        };
        let exec = || {
            self.store.put(RESTART_KEY, about, Some(client.try_clone()?.into()))?;
            self.store.exec(&self.binary.path())
        };
        let Err(error) = exec();
        self.store.delete(RESTART_KEY);
        self.fail_restart(error.context("the new binary serves, but cannot replace the parent"));
    }

    /// Answers the `restart` that has made this process the parent, if one has.
    pub fn finish_restart(&mut self, launch: &Launch, occasion: Occasion) {
        let kept =
            self.store.get::<Restarted>(RESTART_KEY).zip(self.store.descriptor(RESTART_KEY).ok());
        self.store.delete(RESTART_KEY);
        let Some((about, client)) = kept.map(|(about, fd)| (about, UnixStream::from(fd))) else {
            return;
        };
        if occasion == Occasion::Death {
            return refuse(
                &client,
                anyhow!("the new binary serves, but the parent has died in its upgrade"),
            );
        }
        let old_record: Value = self.store.get(CONFIG_KEY).unwrap_or_default();
        let complaint =
            self.reconfigure(launch, &old_record).err().map(|error| format!("{error:#}"));
        let control = InForce::of(&self.store).control;
        let outcome = Restarted {
            parent_pid: Some(std::process::id()),
            control,
            not_applied: complaint,
            ..about.clone()
        };
        let has_changed = self.store.get::<Value>(CONFIG_KEY).as_ref() != Some(&old_record);
        match self.binary.file.try_clone().map_err(Into::into).and_then(Binary::new) {
            Ok(binary) if has_changed => {
                let step = Step::Retiring { binary, told: false };
                let reconfigured = Some(Reconfigured { old_record, outcome });
                self.restart = Some(Restart { client, step, reconfigured });
            }
            _ => answer(&client, Ok(merged(about, outcome))),
        }
    }

    /// Applies the keys of the config file that only the parent can. The others are for `reload`.
    fn reconfigure(&self, launch: &Launch, old_record: &Value) -> Result<()> {
        let Some(path) = &launch.config_file else { return Ok(()) };
        // Reading a pipe again could take for ever.
        ensure!(path.is_file(), "{} is not an ordinary file", path.display());
        let (config, mut record) = launch.read()?;
        record.changeable = serde_json::from_value(old_record["changeable"].clone())?;
        launch.apply(&config, &record, &self.store).with_context(|| path.display().to_string())
    }
}
