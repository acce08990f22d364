//! The threads through which signals and commands reach the parent.
//!
//! Each counts as running in `intake` from the moment that it takes something in until it has passed
//! that on. Before an `exec` the parent closes `intake`, so all else waits in the kernel for the next
//! parent.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags};

use super::event::Event;
use crate::api::{self, OtherUsers};
use crate::sys::activity::{Activity, Running};
use crate::sys::signals::EndRequests;
use crate::sys::systemd::Manager;
use crate::sys::{poll, spawn};

/// How soon a thread tries again while `intake` is closed, or the process is out of descriptors.
const RETRY: Duration = Duration::from_millis(20);

fn await_input(fd: impl AsFd, intake: &Arc<Activity>) -> Running {
    loop {
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], None);
        match intake.begin() {
            Some(running) => return running,
            None => std::thread::sleep(RETRY),
        }
    }
}

pub fn hear_signals(intake: &Arc<Activity>, events: &Sender<Event>) -> Result<()> {
    let (signals, intake, events) = (EndRequests::new()?, intake.clone(), events.clone());
    spawn("signals", move || {
        loop {
            let _until_passed_on = await_input(&signals, &intake);
            if signals.take() {
                let is_host_shutting_down = Manager::System.is_shutting_down();
                let _ = events.send(Event::Signal { is_host_shutting_down });
            }
        }
    })?;
    Ok(())
}

pub fn hear_commands(
    socket: OwnedFd,
    intake: &Arc<Activity>,
    events: &Sender<Event>,
) -> Result<()> {
    let (listener, intake, events) = (UnixListener::from(socket), intake.clone(), events.clone());
    listener.set_nonblocking(true)?;
    let others = OtherUsers::default();
    let accept = move |running: Running, listener: &UnixListener| -> Result<()> {
        let (client, _) = listener.accept()?;
        let counted = match others.admit(&client) {
            Ok(counted) => counted,
            Err(error) => {
                api::finish(&client, Err(error));
                return Ok(());
            }
        };
        let events = events.clone();
        spawn("control", move || {
            match api::read_request(&client) {
                Ok(request) => drop(events.send(Event::Request(client, request))),
                Err(error) => api::finish(&client, Err(error)),
            }
            drop((counted, running));
        })?;
        Ok(())
    };
    spawn("control", move || {
        loop {
            if accept(await_input(&listener, &intake), &listener).is_err() {
                std::thread::sleep(RETRY);
            }
        }
    })?;
    Ok(())
}
