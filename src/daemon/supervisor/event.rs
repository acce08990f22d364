//! What the parent's other threads tell its main thread.

use std::os::unix::net::UnixStream;
use std::process::ExitStatus;

use anyhow::Result;
use serde_json::Value;

use super::binary::Binary;
use crate::daemon::link::News;

pub enum Event {
    /// SIGTERM or SIGINT has come.
    Stop,
    Request(UnixStream, Value),
    /// The binary that a `restart` names has been asked whether it can take over.
    Checked(Result<Binary>),
    News(News),
    Exited(std::io::Result<ExitStatus>),
}
