//! One serving process, as its parent sees it.
//!
//! Three sockets join the two. The serving process makes *calls*, most of them about records. The
//! parent sends *orders*. Each later parent sends a new socket for calls over the *lifeline*.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use rustix::event::PollFlags;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, pidfd_open, pidfd_send_signal, waitpgid, waitpid,
};
use serde::{Deserialize, Serialize};

use super::binary::Binary;
use super::intake::{Command, ParentEvent, answer};
use super::record_table::RecordTable;
use crate::api::link::Order;
use crate::sys::socket::Packets;
use crate::sys::{is_ready, spawn};

/// The folder of the records by which the next parent adopts the process.
pub const PROCESS_FOLDER: &str = "parent/child";
const RECORD_KEY: &str = "parent/child/process";
const ORDERS_KEY: &str = "parent/child/orders";
const UNREAD_ORDERS_KEY: &str = "parent/child/unread-orders";
const LIFELINE_KEY: &str = "parent/child/lifeline";

/// What is on record of the process, together with its pidfd.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ProcessRecord {
    pub pid: u32,
    pub is_ready: bool,
    /// Why it is ending, if that is known.
    #[serde(rename = "last-words")]
    pub exit_reason: Option<String>,
}

pub struct ServingProcess {
    pub record: ProcessRecord,
    /// When it became ready, or until then, when it was started.
    pub since: Instant,
    pub has_stop_order: bool,
    pidfd: OwnedFd,
    orders: Packets,
    /// The process's own end, from which the orders that it never read can be taken back.
    unread_orders: Packets,
}

impl ServingProcess {
    /// Its news and its exit arrive as `events`.
    pub fn start(
        binary: &Binary,
        stdin: Stdio,
        records: &Arc<RecordTable>,
        events: &Sender<ParentEvent>,
    ) -> Result<Self> {
        let (calls, their_calls) = Packets::pair()?;
        let (orders, their_orders) = Packets::pair()?;
        let (lifeline, their_lifeline) = Packets::pair()?;
        // A process that has stopped reading must not stop the parent.
        rustix::io::ioctl_fionbio(&orders.0, true)?;
        rustix::io::ioctl_fionbio(&lifeline.0, true)?;
        records.put(ORDERS_KEY, (), Some(orders.0))?;
        records.put(UNREAD_ORDERS_KEY, (), Some(their_orders.0.try_clone()?))?;
        records.put(LIFELINE_KEY, (), Some(lifeline.0))?;
        let mut child = binary.start(&their_calls, &their_orders, stdin)?;
        // It can do nothing before its first call is answered, and by then it is on record.
        let watch = || {
            let record = ProcessRecord { pid: child.id(), is_ready: false, exit_reason: None };
            let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
            records.put(RECORD_KEY, &record, Some(pidfd))?;
            Self::watch(record, calls, Some(their_lifeline.0), records.clone(), events.clone())
        };
        watch().inspect_err(|_| {
            let _ = child.kill().and_then(|()| child.wait());
            records.delete(PROCESS_FOLDER);
        })
    }

    /// Carries on with the serving process of an earlier parent, if it had one. It may have ended.
    pub fn adopt(records: &Arc<RecordTable>, events: &Sender<ParentEvent>) -> Result<Option<Self>> {
        let Some(record) = records.get(RECORD_KEY) else { return Ok(None) };
        let (calls, their_calls) = Packets::pair()?;
        let mut process = Self::watch(record, calls, None, records.clone(), events.clone())?;
        // It may not have been given its lifeline yet.
        process.kill_if_starting("the serving process lost its parent while starting");
        // This fails only for a process that has ended.
        let _ = Packets(records.descriptor(LIFELINE_KEY)?).send(&(), Some(their_calls.0.as_fd()));
        Ok(Some(process))
    }

    /// Starts a thread that answers the calls of the process on record, and reports its exit.
    fn watch(
        record: ProcessRecord,
        calls: Packets,
        lifeline: Option<OwnedFd>,
        records: Arc<RecordTable>,
        events: Sender<ParentEvent>,
    ) -> Result<Self> {
        let (pid, pidfd) = (Pid::from_raw(record.pid as i32), records.descriptor(RECORD_KEY)?);
        let process = Self {
            record,
            since: Instant::now(),
            has_stop_order: false,
            pidfd: pidfd.try_clone()?,
            orders: Packets(records.descriptor(ORDERS_KEY)?),
            unread_orders: Packets(records.descriptor(UNREAD_ORDERS_KEY)?),
        };
        spawn("records", move || {
            records.serve(&calls, pidfd.as_fd(), lifeline, |news| {
                let (handled, until_handled) = channel();
                let _ = events.send(ParentEvent::News(news, handled));
                let _ = until_handled.recv();
            });
            // Its transfers end only with its exit, so no other process may start before then.
            while !is_ready(&pidfd, PollFlags::IN, None) {}
            let status = pid.and_then(|pid| waitpid(Some(pid), WaitOptions::NOHANG).ok()?);
            let status = status.map(|(_, status)| ExitStatus::from_raw(status.as_raw()));
            let _ = events.send(ParentEvent::Exited(status));
            // As the first process of a container, the parent must reap the file broker too.
            let _ = pid.map(|pid| waitpgid(pid, WaitOptions::empty()));
        })?;
        Ok(process)
    }

    /// Records a change of `record` for the next parent.
    pub fn persist(&self, records: &RecordTable) {
        let Ok(pidfd) = self.pidfd.try_clone() else { return };
        let _ = records.put(RECORD_KEY, &self.record, Some(pidfd));
    }

    /// Whether it was serving, and exits within `timeout` without having said why.
    pub fn is_killed_within(&self, timeout: Duration) -> bool {
        self.record.is_ready
            && self.record.exit_reason.is_none()
            && is_ready(&self.pidfd, PollFlags::IN, Some(timeout))
    }

    pub fn kill_if_starting(&mut self, why: &str) {
        if !self.record.is_ready {
            self.record.exit_reason.get_or_insert(why.into());
            let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
        }
    }

    /// It never waits. If the process has too many orders unread, the error is `WouldBlock`.
    pub fn order(&self, order: &Order, client: Option<&UnixStream>) -> io::Result<()> {
        self.orders.send(order, client.map(AsFd::as_fd))
    }

    /// Passes on as many commands as the process has room for. If it `is_leaving`, it gets only
    /// those that change nothing, and the others wait for the next process.
    pub fn deliver(&self, commands: &mut VecDeque<Command>, is_leaving: bool) {
        let mut is_full = false;
        commands.retain(|command| {
            if is_full || (is_leaving && !command.is_one_of(&["status", "list"])) {
                return true;
            }
            match self.order(&Order::Command(command.request.clone()), Some(&command.client)) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => is_full = true,
                Err(error) => {
                    answer(&command.client, Err(anyhow!("cannot pass the command on: {error}")));
                }
            }
            is_full
        });
    }

    /// The commands that a process which has exited never read, and so never began.
    pub fn unread_commands(&self) -> impl Iterator<Item = Command> {
        std::iter::from_fn(|| self.unread_orders.try_receive()).filter_map(|packet| {
            let Ok(Order::Command(request)) = packet.message else { return None };
            Some(Command::new(packet.fd?.into(), request))
        })
    }
}
