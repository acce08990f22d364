//! One `restart`, from the check of the new binary until its client has the answer.
//!
//! It replaces the serving process first, since the parent can fall back from one that fails. The
//! parent then runs the same binary, and reads its own settings again. If they have changed, a
//! second round replaces the serving process again, beginning at [`RestartStep::Asking`].

use std::convert::Infallible;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde_json::Value;

use super::binary::{Binary, ExecCause};
use super::intake::answer;
use super::record_table::RecordTable;
use super::settings::{Applied, Launch};
use crate::api::link::{CONFIG_KEY, NEEDS_KEY, VERSION_KEY};
use crate::api::{self, Response, Restarted};

/// During the parent's `exec`: the reply so far to the `restart`, with its client's connection.
const RESTART_KEY: &str = "parent/restart";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RestartStep {
    /// The new binary is being asked whether it can take over.
    Checking,
    /// The old serving process is to be told to exit, unless it is busy or still starting.
    Asking,
    AwaitingExit,
    /// The old serving process has gone, and the next runs the new binary.
    Trying,
    /// The new process serves. The parent runs the new binary once no command is in transit.
    Upgrading,
}

pub struct Restart {
    pub client: Arc<UnixStream>,
    pub step: RestartStep,
    /// The new binary, once it has passed the check.
    pub binary: Binary,
    pub reply: Restarted,
    /// Only in the second round: the serving process's settings, to fall back to.
    pub old_config: Option<Value>,
}

pub fn at_step(restart: &mut Option<Restart>, step: RestartStep) -> Option<&mut Restart> {
    restart.as_mut().filter(|restart| restart.step == step)
}

/// Checks the binary at `path`, or the file that a `sender` has attached. It may take seconds.
pub fn check(path: &Path, sender: Option<&UnixStream>, records: &RecordTable) -> Result<Binary> {
    let version = records.get(VERSION_KEY).context("the daemon is still starting")?;
    let in_use = || records.get::<Vec<String>>(NEEDS_KEY).unwrap_or_default();
    let devices = in_use();
    let binary = match sender {
        Some(sender) => api::fetch_file(sender).and_then(Binary::new),
        None => Binary::open(path),
    };
    let refused = format!("{} is refused, and the old one still serves", path.display());
    let binary =
        binary.and_then(|it| it.check(&version, &devices, records.role())).context(refused)?;
    ensure!(
        in_use().iter().all(|device| devices.contains(device)),
        "another device came into use meanwhile, so the old process still serves: try again"
    );
    Ok(binary)
}

impl Restart {
    /// Runs the new binary in this process, as the next parent. It returns only if that fails.
    pub fn exec_parent(&self, records: &RecordTable) -> Result<Infallible> {
        records.put(RESTART_KEY, &self.reply, Some(self.client.try_clone()?.into()))?;
        let outcome = records.lock().exec(&self.binary.path());
        records.delete(RESTART_KEY);
        outcome
    }

    /// Carries on with the `restart` that has made this process the parent, if there is one.
    /// Returns it if it needs a second round.
    pub fn resume(
        cause: ExecCause,
        launch: &Launch,
        binary: &Binary,
        records: &RecordTable,
    ) -> Option<Self> {
        let (reply, client) = (records.get(RESTART_KEY), records.descriptor(RESTART_KEY));
        records.delete(RESTART_KEY);
        let (reply, client) = (reply?, Arc::new(UnixStream::from(client.ok()?)));
        if cause == ExecCause::Death {
            let error = anyhow!("the new binary serves, but the parent has died in its upgrade");
            answer(&client, Err(error));
            return None;
        }
        let old_config: Value = records.get(CONFIG_KEY).unwrap_or_default();
        let reconfigured = launch.reconfigure(&old_config, records);
        let reply = Restarted {
            parent_pid: Some(std::process::id()),
            control: Applied::from_records(records).control,
            not_applied: reconfigured.err().map(|error| format!("{error:#}")),
            ..reply
        };
        if records.get(CONFIG_KEY).as_ref() == Some(&old_config) {
            answer(&client, Ok(Response::Restarted(reply)));
            return None;
        }
        let binary = binary.clone();
        Some(Self {
            client,
            step: RestartStep::Asking,
            binary,
            reply,
            old_config: Some(old_config),
        })
    }

    /// Puts the old settings back, and tells the client.
    pub fn fail(self, error: Error, records: &RecordTable) {
        log::debug!("a restart has failed while {:?}: {error:#}", self.step);
        if let Some(old_config) = self.old_config {
            let _ = records.put(CONFIG_KEY, old_config, None);
        }
        answer(&self.client, Err(error));
    }
}
