//! The parent's part in the daemon's end. It is the child that knows who needs the disks.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use serde_json::Value;

use super::{STOPPING, Supervisor, TICK};
use crate::api::link::Manner;
use crate::api::{self, Done, Request, Response, Stopped};
use crate::supervisor::commands::answer;
use crate::supervisor::store::RecordTable;
use crate::sys::spawn;

const STOP_KEY: &str = "parent/stop";
/// systemd is asked for this much more time, again and again, so that it kills no save.
const MORE_TIME: Duration = Duration::from_secs(60);

pub struct Stop {
    /// What the next signal means.
    on_signal: Manner,
    /// Set while the child is to stop.
    manner: Option<Manner>,
    /// When systemd was last asked for time, once it may be waiting for the daemon's end.
    asked_for_time: Option<Instant>,
    /// Those of `stop --discard`.
    clients: Vec<UnixStream>,
}

impl Stop {
    /// A parent that is no new `start` carries on with its predecessor's stop.
    pub fn new(store: &RecordTable, on_signal: Manner, is_a_start: bool) -> Self {
        if is_a_start {
            store.delete(STOP_KEY);
        }
        Self { on_signal, manner: store.get(STOP_KEY), asked_for_time: None, clients: Vec::new() }
    }

    pub fn manner(&self) -> Option<Manner> {
        self.manner
    }

    /// The daemon serves on, at least for now.
    pub fn put_off(&mut self, store: &RecordTable) {
        if self.clients.is_empty() {
            self.manner = None;
            store.delete(STOP_KEY);
        }
    }

    pub fn ask_systemd_for_time(&mut self) {
        if self.asked_for_time.is_some_and(|at| at.elapsed() >= TICK) {
            self.asked_for_time = Some(Instant::now());
            let more = NotifyState::ExtendTimeoutUsec(MORE_TIME.as_micros() as u32);
            let _ = spawn("notify", move || sd_notify::notify(false, &[more]));
        }
    }

    pub fn answer_clients(&self) {
        for client in &self.clients {
            answer(client, Ok(Response::Stopped(Stopped { pid: std::process::id() })));
        }
    }
}

impl Supervisor {
    pub(super) fn is_detaching(&self) -> bool {
        self.stop.manner == Some(Manner::Detach)
    }

    pub(super) fn hear_signal(&mut self, is_host_shutting_down: bool) {
        if self.stop.manner.is_none() {
            let manner = if is_host_shutting_down { Manner::Discard } else { self.stop.on_signal };
            self.begin_stop(manner);
        } else if let Some(child) = &mut self.child {
            child.kill_if_starting(Duration::ZERO, "stopped while starting");
        }
    }

    fn begin_stop(&mut self, mut manner: Manner) {
        if manner == Manner::Detach && !self.store.is_all_in_systemd() {
            manner = Manner::Stow;
        }
        let _ = self.store.put(STOP_KEY, manner, None);
        self.stop.manner = Some(manner);
        self.stop.asked_for_time.get_or_insert_with(Instant::now);
        self.crashes = 0;
        self.next_start = Instant::now();
        if let Some(child) = &mut self.child {
            child.told_to_stop = false;
        }
        if manner != Manner::Wait {
            self.waiting.refuse_all(STOPPING);
            let _ = spawn("notify", || sd_notify::notify(false, &[NotifyState::Stopping]));
        }
    }

    /// The parent takes the requests that must work with no child. For any other, it returns `client`.
    pub(super) fn hear_if_about_stopping(
        &mut self,
        client: UnixStream,
        request: &Value,
    ) -> Option<UnixStream> {
        if request["command"] != "stop" && request["command"] != "expect-stop" {
            return Some(client);
        }
        match api::parse(request.clone()) {
            Ok(Request::ExpectStop { manner }) => {
                self.stop.on_signal = manner;
                answer(&client, Ok(Response::Done(Done {})));
            }
            Ok(Request::Stop { discard: true }) => {
                self.stop.clients.push(client);
                self.begin_stop(Manner::Discard);
            }
            _ => return Some(client),
        }
        None
    }

    /// Whether the daemon ends although no child has lived to carry the stop out. With no child to
    /// ask, any front end that is connected counts as needing its disk.
    pub(super) fn ends_in_a_crash_loop(&mut self) -> bool {
        let Some(manner) = self.stop.manner else { return false };
        if manner == Manner::Discard || !self.store.release_departed_guests() {
            return true;
        }
        log::error!(
            "the daemon does not stop, since a guest is connected: `stop --discard` forces it"
        );
        self.stop.put_off(&self.store);
        false
    }
}
