//! One serving process, as its parent sees it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, pidfd_open, pidfd_send_signal, waitpgid,
};
use serde_json::Value;

use super::binary::Binary;
use super::event::Event;
use super::store::Store;
use crate::daemon::link::Order;
use crate::sys::packet::Packets;
use crate::sys::spawn;

pub struct Child {
    pub pid: u32,
    /// A pidfd, which stays right once the process has been reaped.
    process: Option<OwnedFd>,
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
        store: &Arc<Store>,
        events: &Sender<Event>,
    ) -> Result<Self> {
        let (calls, their_calls) = Packets::pair()?;
        let (orders, their_orders) = Packets::pair()?;
        // A child that has stopped reading must not stop the parent.
        rustix::io::ioctl_fionbio(&orders.0, true)?;
        let (hand_over, started) = channel::<std::process::Child>();
        let (store, events) = (store.clone(), events.clone());
        // The thread comes first, so that no child is ever left without one.
        spawn("store", move || {
            let Ok(mut process) = started.recv() else { return };
            store.serve(&calls, |news| drop(events.send(Event::News(news))));
            // Only once it is reaped are its copies over, and may another take its place.
            let _ = events.send(Event::Exited(process.wait()));
            // As the first process of a container, we inherit the child's file broker.
            let _ = waitpgid(Pid::from_child(&process), WaitOptions::empty());
        })?;
        let process = binary.start(&their_calls, &their_orders, input)?;
        let child = Self {
            pid: process.id(),
            process: pidfd_open(Pid::from_child(&process), PidfdFlags::empty()).ok(),
            orders,
            unread_orders: their_orders,
            started: Instant::now(),
            ready_at: None,
            last_words: None,
            told_to_stop: false,
        };
        let _ = hand_over.send(process);
        Ok(child)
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
        self.last_words = Some(why.into());
        if let Some(process) = &self.process {
            let _ = pidfd_send_signal(process, Signal::KILL);
        }
    }
}
