//! What the parent's other threads tell its main thread.

use std::os::unix::net::UnixStream;
use std::process::ExitStatus;
use std::sync::mpsc::Sender;

use anyhow::Result;
use serde_json::Value;

use super::binary::Binary;
use crate::api::link::News;

pub enum Event {
    /// A signal has asked the daemon to end.
    Signal {
        is_host_shutting_down: bool,
    },
    Request(UnixStream, Value),
    /// The binary that a `restart` names has been asked whether it can take over.
    Checked(Result<Binary>),
    /// The child gets its answer when the channel is dropped. So it tells the next parent too, unless
    /// this one has acted on the news.
    News(News, Sender<()>),
    /// There is no status for a child that an earlier parent has started.
    Exited(Option<ExitStatus>),
    StandbyEnded(u32),
}
