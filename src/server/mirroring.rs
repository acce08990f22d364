//! The commands of a live migration: `mirror` and `receive`.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::server::Server;
use crate::api::{self, Streamed};
use crate::disk::Force;
use crate::mirror::{self, Pipe, Stage, Standing};

/// How long a guest that arrives before its data waits, unless `receive` says otherwise. It is time
/// enough to run `mirror` again, and where Linux begins to report tasks as hung.
const USUAL_WAIT_SECONDS: u32 = 120;

fn fetch_pipe(client: &UnixStream) -> Result<Pipe> {
    let input = api::fetch_file(client)?;
    Pipe::new(input, api::fetch_file(client)?)
}

impl Server {
    /// A stream can last for hours, so it must end for whatever would otherwise wait for it.
    fn check_stream_may_go_on(&self, client: &UnixStream) -> Result<()> {
        ensure!(!self.changes.is_closed(), "the serving process is leaving");
        ensure!(!api::has_hung_up(client), "its command has been stopped");
        Ok(())
    }

    pub fn mirror(
        &self,
        disk: Option<String>,
        run: Option<NonZeroU64>,
        client: &UnixStream,
    ) -> Result<Streamed> {
        let served = self.one(disk)?;
        let name = served.disk.name();
        let size = served.disk.store.size();
        let progress = api::progress_to(client);
        let most_done = Cell::new(0);
        let told = Cell::new(Stage::Connecting);
        let watcher = |Standing { stage, bytes_left }| {
            if stage == Stage::Copying {
                // What the guest writes meanwhile does not turn the first copy's progress back.
                most_done.set(most_done.get().max(size.saturating_sub(bytes_left)));
                progress(most_done.get(), size);
            }
            if stage != told.get() && api::tell_stage(client, stage) {
                if told.get() == Stage::Connecting {
                    log::info!("{name}: is being mirrored");
                }
                told.set(stage);
            }
            self.check_stream_may_go_on(client)
        };
        match served.mirroring.send(fetch_pipe(client)?, run, &watcher) {
            Ok(()) => log::info!("{name}: its mirror is whole and confirmed"),
            Err(_) if self.changes.is_closed() => return Ok(Streamed { finished: false }),
            Err(error) => {
                log::warn!("{name}: its mirror has ended early: {error:#}");
                return Err(error);
            }
        }
        Ok(Streamed { finished: true })
    }

    pub fn receive(
        &self,
        disk: Option<String>,
        wait_seconds: Option<u32>,
        force: Force,
        client: &UnixStream,
    ) -> Result<Streamed> {
        let served = self.one(disk)?;
        let name = served.disk.name();
        let wait = Duration::from_secs(wait_seconds.unwrap_or(USUAL_WAIT_SECONDS).into());
        let mut pipe = fetch_pipe(client)?;
        let watcher = |_| self.check_stream_may_go_on(client);
        match served.mirroring.receive(&mut pipe, wait, force, &watcher) {
            Ok(()) => log::info!("{name}: has been received whole"),
            Err(_) if self.changes.is_closed() => return Ok(Streamed { finished: false }),
            Err(error) => {
                log::warn!("{name}: cannot receive a mirror: {error:#}");
                mirror::refuse(pipe, &error);
                return Err(error);
            }
        }
        Ok(Streamed { finished: true })
    }
}
