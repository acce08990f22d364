//! Control commands on their way to a serving process.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Error, anyhow};
use serde_json::Value;

use super::child::Child;
use crate::api::link::Order;
use crate::api::{self, ErrorCode, Response};

/// How long a command waits while there is no serving process at all.
const PATIENCE: Duration = Duration::from_secs(5);

/// Answers a client with an error, or hangs up if it has no room for one.
pub fn refuse(client: &UnixStream, error: Error) {
    answer(client, Err(error));
}

pub fn answer(client: &UnixStream, outcome: anyhow::Result<Response>) {
    // Only a client that has left progress unread can be short of room.
    let _ = client.set_write_timeout(Some(Duration::from_millis(10)));
    api::finish(client, outcome);
}

struct Command {
    client: UnixStream,
    request: Value,
    arrived: Instant,
}

impl Command {
    /// The parent reads no more of a request than this, since a newer child may know more commands.
    fn only_looks(&self) -> bool {
        self.request["command"] == "status" || self.request["command"] == "list"
    }
}

/// The commands that no child has been given yet, the oldest first.
#[derive(Default)]
pub struct Waiting(VecDeque<Command>);

impl Waiting {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, client: UnixStream, request: Value) {
        self.0.push_back(Command { client, request, arrived: Instant::now() });
    }

    pub fn take_back_from(&mut self, ended: &Child) {
        for (client, request) in ended.unread_commands().into_iter().rev() {
            self.0.push_front(Command { client, request, arrived: Instant::now() });
        }
    }

    /// Gives `child` as many as it has room for. One that is `retiring` gets only those that change
    /// nothing, and the others wait for its successor.
    pub fn deliver(&mut self, child: &Child, retiring: bool) {
        let mut has_room = true;
        self.0.retain(|command| {
            if !has_room || (retiring && !command.only_looks()) {
                return true;
            }
            match child.order(&Order::Command(command.request.clone()), Some(&command.client)) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => has_room = false,
                Err(error) => {
                    refuse(&command.client, anyhow!("cannot pass the command on: {error}"))
                }
            }
            !has_room
        });
    }

    pub fn refuse_overdue(&mut self, why: &str) {
        while let Some(command) = self.0.pop_front_if(|it| it.arrived.elapsed() >= PATIENCE) {
            refuse(&command.client, ErrorCode::Unavailable.error(why));
        }
    }

    pub fn refuse_all(&mut self, why: &str) {
        for command in self.0.drain(..) {
            refuse(&command.client, ErrorCode::Unavailable.error(why));
        }
    }
}
