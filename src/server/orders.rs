//! The serving process's main loop, which takes its parent's orders.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use serde_json::Value;

use super::ending::Cause;
use super::server::Server;
use crate::api::link::{News, Order};
use crate::api::{self, ErrorCode, Request, Response, Stopped};
use crate::sys::activity::Running;
use crate::sys::packet::{Packets, TOO_MANY_FILES};
use crate::sys::{poll, spawn};
use crate::text::throttled_log::warn_throttled;

/// How often a process that is leaving of its own accord looks whether it stays after all.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

/// A descriptor that is held in reserve, and closed to make room for a client's. So a process that
/// has run out of them can still tell the client that it has.
fn spare_descriptor() -> Option<File> {
    File::open("/dev/null").ok()
}

impl Server {
    /// Every order is carried out or answered with an error.
    pub fn obey(self: &Arc<Self>, orders: &Packets) -> ! {
        let mut spare = spare_descriptor();
        let mut retiring: Option<JoinHandle<()>> = None;
        loop {
            poll(&mut [PollFd::new(&orders.0, PollFlags::IN)], None);
            // A parent that has asked for the restart holds changes back. Any other sends them on,
            // and they wait unread for the next process.
            let may_read_when_closed = retiring.as_ref().is_some_and(|it| !it.is_finished());
            if self.changes.is_closed() && !may_read_when_closed {
                std::thread::sleep(LOOK_AGAIN);
                continue;
            }
            self.prepare_for_next_order();
            // This is taken before the order is read, so that a later restart waits for it.
            let changing = self.changes.begin();
            if changing.is_none() && !may_read_when_closed {
                continue;
            }
            let Some(answering) = self.answers.begin() else {
                // The process is about to exit, and the parent gives unread orders to the next.
                drop(changing);
                std::thread::park();
                continue;
            };
            drop(spare);
            let Some(packet) = orders.receive_packet() else {
                drop((changing, answering));
                self.outlast_the_parent()
            };
            spare = spare_descriptor();
            let has_room = spare.is_some() && !packet.lost_fd;
            match (packet.message, packet.fd.map(UnixStream::from)) {
                (Ok(Order::Shutdown), _) => {
                    // A shutdown waits for the orders that are being answered.
                    drop((changing, answering));
                    self.obey_old_parents_stop();
                }
                (Ok(Order::Stop(manner)), _) => {
                    drop((changing, answering));
                    self.obey_stop(manner);
                }
                (Ok(Order::Retire), Some(client)) if has_room => {
                    retiring = self.start_retiring(client)
                }
                (Ok(Order::Retire), _) => self.parent.tell(News::Staying(TOO_MANY_FILES.into())),
                (_, None) => warn_throttled!("a command cannot be answered: {TOO_MANY_FILES}"),
                (Ok(Order::Command(request)), Some(client)) if has_room => {
                    let client = Arc::new(client);
                    if let Err(error) =
                        self.start_command(request, client.clone(), changing, answering)
                    {
                        api::finish(&client, Err(error));
                    }
                }
                (Ok(Order::Command(_)), Some(client)) => {
                    api::finish(&client, Err(ErrorCode::Unavailable.error(TOO_MANY_FILES)));
                }
                (Err(error), Some(client)) => {
                    api::finish(
                        &client,
                        Err(ErrorCode::BadRequest
                            .error(format!("the request is not understood: {error}"))),
                    );
                }
            }
            // A client that was turned away has left room for it.
            spare = spare.or_else(spare_descriptor);
        }
    }

    fn stop_for(&self, client: &UnixStream, discard: bool) {
        let daemon = Response::Stopped(Stopped { pid: std::os::unix::process::parent_id() });
        let farewell = || api::finish(client, Ok(daemon));
        let cause = if discard { Cause::Discard } else { Cause::Request };
        let Err(error) = self.shut_down(cause, farewell);
        api::finish(client, Err(error));
    }

    fn start_command(
        self: &Arc<Self>,
        request: Value,
        client: Arc<UnixStream>,
        changing: Option<Running>,
        answering: Running,
    ) -> Result<()> {
        let request: Request = api::parse(request)?;
        let counted = self.other_users.admit(&client)?;
        let server = self.clone();
        if let Request::Stop { discard } = request {
            spawn("stop", move || server.stop_for(&client, discard))
                .context("cannot start a thread for the command")?;
            return Ok(());
        }
        let changing = if request.only_looks() {
            None
        } else {
            Some(changing.ok_or_else(|| {
                ErrorCode::Unavailable.error("the serving process is leaving: try again")
            })?)
        };
        let work = move || {
            let outcome = server.execute(request, &client);
            if let Some(until_recorded) = changing {
                // One that failed halfway may have moved data too.
                let _ = server.record_needs();
                drop(until_recorded);
                server.answer_and_close_device_nodes(|| api::finish(&client, outcome));
            } else {
                api::finish(&client, outcome);
            }
            drop((answering, counted));
            server.make_way_for_new_settings();
        };
        spawn("command", work).context("cannot start a thread for the command")?;
        Ok(())
    }

    /// The parent answers `client`. We only send it progress.
    fn start_retiring(self: &Arc<Self>, client: UnixStream) -> Option<JoinHandle<()>> {
        let server = self.clone();
        let work = move || {
            let Err(error) = server.retire(&api::progress_to(&client));
            server.parent.tell(News::Staying(format!("{error:#}")));
        };
        let stay =
            |error: &_| self.parent.tell(News::Staying(format!("cannot start a thread: {error}")));
        spawn("restart", work).inspect_err(stay).ok()
    }
}
