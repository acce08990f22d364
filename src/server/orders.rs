//! The serving process's main loop, which takes the parent's orders.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags};
use serde_json::Value;

use super::state::Attendance::{Attended, Unattended};
use super::state::Server;
use super::stopping::{self, StopCause};
use super::{commands, detach};
use crate::api::link::{Manner, News, Order, RESTART_ASKED};
use crate::api::status::Landlock;
use crate::api::{self, ErrorCode, OtherUsers, Request, Response, Stopped};
use crate::sys::socket::{Packets, TOO_MANY_FILES};
use crate::sys::sync::Running;
use crate::sys::{self, poll, spawn};
use crate::text::throttled_log::warn_throttled;
use crate::upgrade;

/// How often a process that is leaving of its own accord checks whether it stays after all.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

/// A descriptor that is held in reserve, and closed to make room for a client's. So a process that
/// has run out of them can still tell the client that it has.
fn spare_descriptor() -> Option<File> {
    File::open("/dev/null").ok()
}

/// The main loop. Every order is carried out or answered with an error.
pub fn obey(server: &Arc<Server>, orders: &Packets) -> ! {
    let other_users = OtherUsers::default();
    let mut spare = spare_descriptor();
    let mut detaching: Option<JoinHandle<()>> = None;
    loop {
        poll(&mut [PollFd::new(&orders.0, PollFlags::IN)], None);
        // A parent that has asked for the restart holds back commands that change something. Any
        // other parent sends them on, and they wait unread for the next process.
        let may_read_when_closed = detaching.as_ref().is_some_and(|it| !it.is_finished());
        if server.changes.is_closed() && !may_read_when_closed {
            thread::sleep(LOOK_AGAIN);
            continue;
        }
        if server.landlock == Landlock::On {
            // Get access to the files that the order may need, while it is still unread.
            detach::for_new_device_nodes(server);
            sys::broker::show_next_order();
        }
        // This is taken before the order is read, so that a later restart waits for it.
        let changing = server.changes.begin();
        if changing.is_none() && !may_read_when_closed {
            continue;
        }
        let Some(answering) = server.answers.begin() else {
            // The process is about to exit, and the parent gives unread orders to the next.
            drop(changing);
            thread::park();
            continue;
        };
        // A shutdown waits for these, so they are dropped before one begins.
        let running = (changing, answering);
        drop(spare);
        let Some(packet) = orders.receive_packet() else {
            drop(running);
            outlast_the_parent(server)
        };
        spare = spare_descriptor();
        let has_room = spare.is_some() && !packet.lost_fd;
        match (packet.message, packet.fd.map(UnixStream::from)) {
            (Ok(Order::Shutdown), _) => {
                drop(running);
                let manner = upgrade::manner_of_stop(server.stop.lock().expected);
                let why = stopping::for_signal(server, manner, Unattended);
                log::warn!(
                    "{why}. Its parent is of an earlier version, and takes no more commands"
                );
            }
            (Ok(Order::Stop(manner)), _) => {
                drop(running);
                let attendance = if manner == Manner::Wait { Attended } else { Unattended };
                let why = stopping::for_signal(server, manner, attendance);
                // The parent hears first, so that it heeds a signal that follows the log's message.
                server.parent.tell(News::NotStopped);
                log::warn!("{why}");
            }
            (Ok(Order::Detach), Some(client)) if has_room => {
                detaching = start_detach(server, client)
            }
            (Ok(Order::Detach), _) => server.parent.tell(News::Staying(TOO_MANY_FILES.into())),
            (_, None) => warn_throttled!("a command cannot be answered: {TOO_MANY_FILES}"),
            (Ok(Order::Command(request)), Some(client)) if has_room => {
                let (client, (changing, answering)) = (Arc::new(client), running);
                let command = Command { client: client.clone(), changing, answering };
                if let Err(error) = command.start(server.clone(), request, &other_users) {
                    api::finish(&client, Err(error));
                }
            }
            (Ok(Order::Command(_)), Some(client)) => {
                api::finish(&client, Err(ErrorCode::Unavailable.error(TOO_MANY_FILES)));
            }
            (Err(error), Some(client)) => api::finish(&client, Err(api::not_understood(error))),
        }
        // A client that was turned away has left room for it.
        spare = spare.or_else(spare_descriptor);
    }
}

/// Serves on for as long as a guest needs this process, which no command can reach any more.
fn outlast_the_parent(server: &Server) -> ! {
    let why = stopping::for_signal(server, Manner::Wait, Unattended);
    log::warn!("the parent process has gone, and no command reaches the daemon: {why}");
    loop {
        thread::park();
    }
}

/// The parent answers `client`. This process only sends it progress.
fn start_detach(server: &Arc<Server>, client: UnixStream) -> Option<JoinHandle<()>> {
    let shared = server.clone();
    let thread = spawn("restart", move || {
        let Err(error) = detach::detach(&shared, RESTART_ASKED, &api::progress_to(&client));
        shared.parent.tell(News::Staying(format!("{error:#}")));
    });
    let stay = |why: &_| server.parent.tell(News::Staying(format!("cannot start a thread: {why}")));
    thread.inspect_err(stay).ok()
}

/// A client's command, and its counts in [`Server::changes`] and [`Server::answers`].
struct Command {
    client: Arc<UnixStream>,
    changing: Option<Running>,
    answering: Running,
}

impl Command {
    /// Runs and answers the command on a thread of its own.
    fn start(self, server: Arc<Server>, request: Value, other_users: &OtherUsers) -> Result<()> {
        let Self { client, mut changing, answering } = self;
        log::debug!("request: {request}");
        let request = api::parse(request)?;
        let admitted = other_users.admit(&client)?;
        let unavailable = |why: &str| ErrorCode::Unavailable.error(why);
        let no_thread = |why| unavailable(&format!("cannot start a thread for the command: {why}"));
        if let Request::Stop { discard, if_unused } = request {
            let cause = match (if_unused, discard) {
                (true, _) => StopCause::Unused,
                (_, true) => StopCause::Discard,
                _ => StopCause::Request,
            };
            let stop = move || {
                let stopped = Response::Stopped(Stopped { pid: parent_id() });
                let answer = || api::finish(&client, Ok(stopped));
                let Err(error) = stopping::shut_down(&server, cause, answer);
                api::finish(&client, Err(error));
            };
            return spawn("stop", stop).map(drop).map_err(no_thread);
        }
        if request.only_looks() {
            changing = None;
        } else if changing.is_none() {
            return Err(unavailable("the serving process is leaving: try again"));
        }
        let work = move || {
            let outcome = commands::execute(&server, request, &client);
            if let Some(until_recorded) = changing {
                // A command that failed halfway may have moved data too.
                let _ = server.record_needs();
                server.sharing.note_change();
                drop(until_recorded);
                detach::answer_and_close_device_nodes(&server, || api::finish(&client, outcome));
            } else {
                api::finish(&client, outcome);
            }
            drop((answering, admitted));
            detach::for_new_settings(&server);
        };
        spawn("command", work).map(drop).map_err(no_thread)
    }
}
