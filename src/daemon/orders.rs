//! The serving process's main loop, which takes its parent's orders.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use rustix::event::{PollFd, PollFlags};
use serde_json::Value;

use super::control::{self, Request};
use super::link::{News, Order};
use super::server::Server;
use crate::activity::Running;
use crate::sys::packet::{Packets, TOO_MANY_FILES};
use crate::sys::{poll, spawn};
use crate::throttled_log::warn_throttled;

/// A descriptor that is held in reserve, and closed to make room for a client's. So a process that
/// has run out of them can still tell the client that it has.
fn spare_descriptor() -> Option<File> {
    File::open("/").ok()
}

impl Server {
    /// Every order is carried out or answered with an error.
    pub fn obey(self: &Arc<Self>, orders: &Packets) -> ! {
        let mut spare = spare_descriptor();
        loop {
            poll(&mut [PollFd::new(&orders.0, PollFlags::IN)], None);
            let Some(answering) = self.answers.begin() else {
                // The process is about to exit, and the parent gives unread orders to the next.
                std::thread::park();
                continue;
            };
            drop(spare);
            let Some(packet) = orders.receive_packet() else { self.end(answering) };
            spare = spare_descriptor();
            let has_room = spare.is_some() && !packet.lost_fd;
            match (packet.message, packet.fd.map(UnixStream::from)) {
                (Ok(Order::Shutdown), _) => self.end(answering),
                (Ok(Order::Retire), Some(client)) if has_room => self.start_retiring(client),
                (Ok(Order::Retire), _) => self.parent.tell(News::Staying(TOO_MANY_FILES.into())),
                (_, None) => warn_throttled!("a command cannot be answered: {TOO_MANY_FILES}"),
                (Ok(Order::Command(request)), Some(client)) if has_room => {
                    let client = Arc::new(client);
                    if let Err(error) = self.start_command(request, client.clone(), answering) {
                        control::finish(&client, Err(error));
                    }
                }
                (Ok(Order::Command(_)), Some(client)) => {
                    control::finish(&client, Err(anyhow!(TOO_MANY_FILES)));
                }
                (Err(error), Some(client)) => {
                    control::finish(
                        &client,
                        Err(anyhow!("the request is not understood: {error}")),
                    );
                }
            }
            // A client that was turned away has left room for it.
            spare = spare.or_else(spare_descriptor);
        }
    }

    /// A shutdown waits for the orders that are being answered, so it must not count as one.
    fn end(&self, answering: Running) -> ! {
        drop(answering);
        self.shut_down(None)
    }

    fn start_command(
        self: &Arc<Self>,
        request: Value,
        client: Arc<UnixStream>,
        answering: Running,
    ) -> Result<()> {
        let request: Request = control::parse(request)?;
        let counted = self.other_users.admit(&client)?;
        // This is taken here, in the order of arrival, so that a later restart waits for it.
        let changing = if request.only_looks() {
            None
        } else {
            Some(self.changes.begin().context("the serving process is leaving: try again")?)
        };
        let server = self.clone();
        let work = move || {
            let outcome = server.execute(request, &client);
            if let Some(until_recorded) = changing {
                // One that failed halfway may have moved data too.
                let _ = server.record_needs();
                drop(until_recorded);
                server.answer_and_close_device_nodes(|| control::finish(&client, outcome));
            } else {
                control::finish(&client, outcome);
            }
            drop((answering, counted));
        };
        spawn("command", work).context("cannot start a thread for the command")?;
        Ok(())
    }

    /// The parent answers `client`. We only send it progress.
    fn start_retiring(self: &Arc<Self>, client: UnixStream) {
        let server = self.clone();
        let work = move || {
            let Err(error) = server.retire(&control::progress_to(&client));
            server.parent.tell(News::Staying(format!("{error:#}")));
        };
        if let Err(error) = spawn("restart", work) {
            self.parent.tell(News::Staying(format!("cannot start a thread: {error}")));
        }
    }
}
