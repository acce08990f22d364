//! The client's side of a control connection.

use std::io::{BufRead, BufReader};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::replies::{Reply, send};
use super::requests::Request;
use crate::mirror::Stage;
use crate::sys::{packet, poll};
use crate::text::quote::shown;

/// How often a request that may be repeated is sent, if serving processes die before they answer.
const TRIES: usize = 10;
const LOOK_FOR_CANCEL: Duration = Duration::from_millis(100);

/// Sends a request and returns its result.
pub fn call<T: DeserializeOwned>(path: &Path, request: &Request) -> Result<T> {
    Call { path, request, files: &[], is_cancelled: &|| false }.make(|_, _| ())
}

/// What a daemon says before its answer.
pub enum News {
    Progress { done: u64, total: u64 },
    Stage(Stage),
}

pub struct Call<'a> {
    pub path: &'a Path,
    pub request: &'a Request,
    /// What the request calls attached, in the order in which the daemon asks.
    pub files: &'a [BorrowedFd<'a>],
    /// Once it says so, the connection is closed, which cancels a move or a save.
    pub is_cancelled: &'a dyn Fn() -> bool,
}

impl Call<'_> {
    pub fn make<T: DeserializeOwned>(&self, mut progress: impl FnMut(u64, u64)) -> Result<T> {
        let tries = if self.request.may_repeat() { TRIES } else { 1 };
        let mut on_news = |news| {
            if let News::Progress { done, total } = news {
                progress(done, total);
            }
        };
        for _ in 0..tries {
            if let Some(result) = self.try_once(&mut on_news)? {
                return Ok(result);
            }
        }
        bail!(
            "no answer came from {}: it is no control socket, or the serving process ended. Try again",
            shown(self.path)
        )
    }

    /// `None` if the connection was closed before the answer.
    pub fn try_once<T: DeserializeOwned>(
        &self,
        on_news: &mut impl FnMut(News),
    ) -> Result<Option<T>> {
        let stream = UnixStream::connect(self.path).with_context(|| {
            format!("cannot reach the daemon's control socket at {}", shown(self.path))
        })?;
        send(&stream, self.request)?;
        let mut reader = BufReader::new(&stream);
        let mut files = self.files.iter();
        loop {
            ensure!(!(self.is_cancelled)(), "cancelled");
            if reader.buffer().is_empty() {
                let mut fds = [PollFd::new(&stream, PollFlags::IN)];
                poll(&mut fds, Some(LOOK_FOR_CANCEL));
                if fds[0].revents().is_empty() {
                    continue;
                }
            }
            let mut line = String::new();
            if reader.read_line(&mut line).is_err() || !line.ends_with('\n') {
                return Ok(None);
            }
            match serde_json::from_str::<Reply<Value>>(&line)
                .context("the reply is not understood")?
            {
                Reply::Progress { done, total } => on_news(News::Progress { done, total }),
                Reply::Stage(stage) => on_news(News::Stage(stage)),
                Reply::SendFile {} => {
                    let file =
                        *files.next().context("the daemon asks for a file, and there is none")?;
                    // An earlier try may have read from it. A pipe cannot be wound back.
                    let _ = rustix::fs::seek(file, rustix::fs::SeekFrom::Start(0));
                    // If the serving process has just died, the next read says so.
                    let _ = packet::send_descriptor(&stream, file);
                }
                Reply::Ok(result) => return Ok(Some(serde_json::from_value(result)?)),
                Reply::Error(failure) => bail!(failure),
            }
        }
    }
}
