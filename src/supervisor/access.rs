//! Who may send which command.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::api::{ErrorCode, is_owner};
use crate::sys::{process, socket};

/// How many children that have ended are still recognised as the sender of a request.
const FORMER_CHILDREN: usize = 256;
/// What the control group may do. A command that a newer child knows is not among them.
const GROUP_COMMANDS: [&str; 4] = ["status", "list", "park", "unpark"];
/// The fields that it may send with them. Above all, it may not name a destination.
const GROUP_FIELDS: [&str; 4] = ["command", "disk", "hold", "while-client-lives"];

#[derive(Default)]
pub struct Access {
    /// The socket is open to a group. Without one, whoever can open it may do anything.
    has_group: bool,
    /// The ids of the serving processes, the newest first.
    children: VecDeque<u32>,
}

impl Access {
    pub fn set_has_group(&mut self, has_group: bool) {
        self.has_group = has_group;
    }

    pub fn note_child(&mut self, pid: u32) {
        self.children.truncate(FORMER_CHILDREN);
        self.children.push_front(pid);
    }

    pub fn check(&self, client: &UnixStream, request: &Value) -> Result<()> {
        // If the serving process could name a file to save to, or a binary to restart with, it could
        // leave its confinement.
        if self.is_a_child(socket::peer_pid(client)) {
            log::error!("the serving process has sent a command to its parent, which is refused");
            bail!(ErrorCode::NotAllowed.error("the serving process may not send commands"));
        }
        ensure!(
            !self.has_group || is_owner(client) || is_for_the_group(request),
            ErrorCode::NotAllowed.error(
                "the control group may only look, and park and unpark without --to: use sudo"
            )
        );
        Ok(())
    }

    fn is_a_child(&self, pid: u32) -> bool {
        // A living process with a former child's id has only inherited the number.
        self.children.front() == Some(&pid)
            || (self.children.contains(&pid) && !process::exists(pid))
    }
}

fn is_for_the_group(request: &Value) -> bool {
    let Some(fields) = request.as_object() else { return false };
    GROUP_COMMANDS.iter().any(|command| request["command"] == *command)
        && fields.keys().all(|field| GROUP_FIELDS.contains(&field.as_str()))
}
