//! One serving process, as its parent sees it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, pidfd_open, pidfd_send_signal, waitpgid, waitpid,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::binary::Binary;
use super::event::Event;
use super::store::RecordTable;
use crate::api::link::Order;
use crate::sys::packet::Packets;
use crate::sys::{poll, spawn};

/// The records by which the next parent adopts the child.
const FOLDER: &str = "parent/child";
const PROCESS: &str = "parent/child/process";
const ORDERS: &str = "parent/child/orders";
const UNREAD_ORDERS: &str = "parent/child/unread-orders";
const LIFELINE: &str = "parent/child/lifeline";

/// It comes with a pidfd.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct ChildRecord {
    pid: u32,
    is_ready: bool,
    last_words: Option<String>,
}

pub struct Child {
    pub pid: u32,
    /// A pidfd, which stays right once the process has been reaped.
    process: OwnedFd,
    orders: Packets,
    /// The child's own end, from which what it never read can be taken back.
    unread_orders: Packets,
    started: Instant,
    pub ready_at: Option<Instant>,
    /// Why it is ending, if that is known.
    pub last_words: Option<String>,
    pub told_to_stop: bool,
}

impl Child {
    /// Its news and its end arrive as `events`.
    pub fn start(
        binary: &Binary,
        input: Stdio,
        store: &Arc<RecordTable>,
        events: &Sender<Event>,
    ) -> Result<Self> {
        let (calls, their_calls) = Packets::pair()?;
        let (orders, unread_orders) = Packets::pair()?;
        let (lifeline, their_lifeline) = Packets::pair()?;
        // A child that has stopped reading must not stop the parent.
        rustix::io::ioctl_fionbio(&orders.0, true)?;
        rustix::io::ioctl_fionbio(&lifeline.0, true)?;
        store.put(ORDERS, (), Some(orders.0.try_clone()?))?;
        store.put(UNREAD_ORDERS, (), Some(unread_orders.0.try_clone()?))?;
        store.put(LIFELINE, (), Some(lifeline.0))?;
        let mut process = binary.start(&their_calls, &unread_orders, input)?;
        // A child can do nothing before its first call is answered, and by then it is on record.
        let watch = || {
            let pidfd = pidfd_open(Pid::from_child(&process), PidfdFlags::empty())?;
            let child = Self::new(process.id(), pidfd, orders, unread_orders);
            child.record(store)?;
            child.watch(calls, Some(their_lifeline.0), store, events)?;
            anyhow::Ok(child)
        };
        watch().inspect_err(|_| {
            let _ = process.kill().and_then(|()| process.wait());
            store.delete(FOLDER);
        })
    }

    fn new(pid: u32, process: OwnedFd, orders: Packets, unread_orders: Packets) -> Self {
        Self {
            pid,
            process,
            orders,
            unread_orders,
            started: Instant::now(),
            ready_at: None,
            last_words: None,
            told_to_stop: false,
        }
    }

    /// Carries on with the child of an earlier parent, if that had one. It may have ended.
    pub fn adopt(store: &Arc<RecordTable>, events: &Sender<Event>) -> Result<Option<Self>> {
        let Some(record) = store.get::<ChildRecord>(PROCESS) else { return Ok(None) };
        let socket = |key| store.descriptor(key).map(Packets);
        let process = store.descriptor(PROCESS)?;
        let mut child = Self::new(record.pid, process, socket(ORDERS)?, socket(UNREAD_ORDERS)?);
        child.ready_at = record.is_ready.then(Instant::now);
        child.last_words = record.last_words;
        // It may not have been given its lifeline yet.
        child
            .kill_if_starting(Duration::ZERO, "the serving process lost its parent while starting");
        let (calls, their_calls) = Packets::pair()?;
        // This fails only for a child that has ended.
        let _ = socket(LIFELINE)?.send(&(), Some(their_calls.0.as_fd()));
        child.watch(calls, None, store, events)?;
        Ok(Some(child))
    }

    /// Tells the next parent how the child stands.
    pub fn record(&self, store: &RecordTable) -> Result<()> {
        let last_words = self.last_words.clone();
        let record = ChildRecord { pid: self.pid, is_ready: self.ready_at.is_some(), last_words };
        store.put(PROCESS, record, Some(self.process.try_clone()?))
    }

    pub fn forget(store: &RecordTable) {
        store.delete(FOLDER);
    }

    /// Answers its calls on a new thread, and reports its end.
    fn watch(
        &self,
        calls: Packets,
        lifeline: Option<OwnedFd>,
        store: &Arc<RecordTable>,
        events: &Sender<Event>,
    ) -> Result<()> {
        let (store, events) = (store.clone(), events.clone());
        let (pid, process) = (Pid::from_raw(self.pid as i32), self.process.try_clone()?);
        spawn("store", move || {
            store.serve(&calls, process.as_fd(), lifeline, |news| {
                let (heard, until_heard) = channel();
                let _ = events.send(Event::News(news, heard));
                let _ = until_heard.recv();
            });
            // Only once it has ended are its copies over, and may another take its place.
            while !has_ended(&process, None) {}
            let status = pid.and_then(|pid| waitpid(Some(pid), WaitOptions::NOHANG).ok()?);
            let _ =
                events.send(Event::Exited(status.map(|(_, it)| ExitStatus::from_raw(it.as_raw()))));
            // As the first process of a container, we inherit the child's file broker.
            let _ = pid.map(|pid| waitpgid(pid, WaitOptions::empty()));
        })?;
        Ok(())
    }

    /// Whether it was serving, and ends within `patience` without having said why.
    pub fn is_killed_within(&self, patience: Duration) -> bool {
        self.ready_at.is_some()
            && self.last_words.is_none()
            && has_ended(&self.process, Some(patience))
    }

    /// It never waits. If the child has too many orders unread, the error is `WouldBlock`.
    pub fn order(&self, order: &Order, client: Option<&UnixStream>) -> io::Result<()> {
        self.orders.send(order, client.map(AsFd::as_fd))
    }

    /// The commands that a child which has ended never read, and so never began.
    pub fn unread_commands(&self) -> Vec<(UnixStream, Value)> {
        let mut commands = Vec::new();
        if rustix::io::ioctl_fionbio(&self.unread_orders.0, true).is_err() {
            return commands;
        }
        while let Some(packet) = self.unread_orders.receive_packet() {
            if let (Ok(Order::Command(request)), Some(client)) = (packet.message, packet.fd) {
                commands.push((client.into(), request));
            }
        }
        commands
    }

    pub fn kill_if_starting(&mut self, longer_than: Duration, why: &str) {
        if self.ready_at.is_some() || self.started.elapsed() < longer_than {
            return;
        }
        self.last_words.get_or_insert(why.into());
        let _ = pidfd_send_signal(&self.process, Signal::KILL);
    }
}

fn has_ended(process: &OwnedFd, patience: Option<Duration>) -> bool {
    let mut fds = [PollFd::new(process, PollFlags::IN)];
    poll(&mut fds, patience);
    !fds[0].revents().is_empty()
}
