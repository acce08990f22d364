//! A disk's part in migrations: the one stream that it has at a time, and what outlasts that.

use std::num::NonZeroU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use parking_lot::{Mutex, MutexGuard};

use super::pipe::Pipe;
use super::protocol::Answer::Blank;
use super::receiving::{DestinationEnd, read_offer};
use super::sending::{SourceEnd, StreamState};
use super::status::{MirrorStatus, Stage, Watcher};
use super::tracker::Tracker;
use crate::disk::{Disk, Force, Sending};
use crate::records::{RecordStore, Records};

/// A stream whose client has gone may take this long to notice.
const STREAM_END: Duration = Duration::from_secs(2);
/// A hook removes a disk as soon as its guest has left, when the mirror may be about to finish.
const LAST_CONFIRMATION: Duration = Duration::from_secs(10);

pub struct Mirroring {
    disk: Arc<Disk>,
    record_store: RecordStore,
    tracker: OnceLock<Arc<Tracker>>,
    /// Locked for the whole of a stream. Its value is false once the disk has been removed.
    stream_lock: Mutex<bool>,
    running: Mutex<Option<RunningStream>>,
}

struct RunningStream {
    status: MirrorStatus,
    /// The id of the mirror that the stream is bringing.
    incoming: Option<u64>,
    abort_reason: Option<&'static str>,
}

/// No other stream runs, or starts, while this lives.
pub struct StreamLock<'a> {
    mirroring: &'a Mirroring,
    disk_exists: MutexGuard<'a, bool>,
}

impl StreamLock<'_> {
    /// The disk has been removed, so no stream ever starts again.
    pub fn for_good(mut self) {
        *self.disk_exists = false;
    }
}

impl Drop for StreamLock<'_> {
    fn drop(&mut self) {
        *self.mirroring.running.lock() = None;
        if let Some(tracker) = self.mirroring.tracker.get()
            && !self.mirroring.is_unconfirmed()
        {
            tracker.stop();
        }
    }
}

impl Mirroring {
    /// `records` are what an earlier process left. No queue may have run yet. Nothing is written.
    pub fn new(disk: &Arc<Disk>, records: &mut Records, record_store: RecordStore) -> Result<Self> {
        let tracker = Tracker::resume(disk, records)?.map(OnceLock::from).unwrap_or_default();
        let (stream_lock, running) = (Mutex::new(true), Mutex::new(None));
        Ok(Self { disk: disk.clone(), record_store, tracker, stream_lock, running })
    }

    /// `None` for a disk that has no part in a migration.
    pub fn status(&self) -> Option<MirrorStatus> {
        if let Some(running) = &*self.running.lock() {
            return Some(running.status);
        }
        let ownership = self.disk.ownership_status();
        if ownership.is_unconfirmed {
            let tracker = self.tracker.get().filter(|it| it.dirty.mirror_id().is_some());
            let size = self.disk.store.size();
            let bytes_left = tracker.map_or(size, |it| it.dirty.marked_bytes().min(size));
            Some(MirrorStatus { stage: Stage::Unfinished, bytes_left })
        } else if ownership.is_incomplete {
            Some(Stage::Incomplete.into())
        } else {
            ownership.is_received.then(|| Stage::Received.into())
        }
    }

    /// Waits for the running stream to end, or ends it by force.
    pub fn lock_out_streams(&self, force: Force) -> Result<StreamLock<'_>> {
        self.abort_if("the disk is being wiped or removed", |_| force == Force::Yes);
        self.lock(LAST_CONFIRMATION)
    }

    /// Stops tracking the guest's writes, if a command has given up the mirror that needed them.
    pub fn stop_unneeded_tracking(&self) {
        drop(self.lock(Duration::ZERO));
    }

    /// Sends the disk, and returns once its guest has left and the other end has confirmed.
    /// `command_id` is the same in all streams of one command.
    pub fn send(&self, pipe: Pipe, command_id: Option<NonZeroU64>, watcher: Watcher) -> Result<()> {
        let disk = &self.disk;
        self.abort_if("another `mirror` has taken over", |it| it.status.stage == Stage::Stalled);
        let _lock = self.begin_stream(Stage::Connecting)?;
        let tracker = self.tracker.get().cloned();
        let tracker = tracker.map_or_else(|| Tracker::create(disk, &self.record_store), Ok)?;
        let tracker = self.tracker.get_or_init(|| tracker);
        let has_finished = command_id.is_some() && command_id == tracker.dirty.finished_command();
        if has_finished && !self.is_unconfirmed() {
            return Ok(());
        }
        // A wipe marks no block, so the map is valid only if the contents have stayed unconfirmed
        // throughout. The id is cleared until that is known, in case this process is killed.
        let earlier = tracker.dirty.mirror_id();
        tracker.dirty.set_mirror_id(None);
        let sending = Sending::begin(disk)?;
        tracker.dirty.set_mirror_id(earlier.filter(|_| sending.continues));
        let watcher = &|status| self.report(status, watcher);
        SourceEnd {
            disk,
            sending,
            tracker,
            pipe,
            watcher,
            command_id,
            stream: StreamState::default(),
        }
        .run()
    }

    /// The user has stopped a mirror. Its disk stays unconfirmed if its guest may have migrated.
    pub fn cancel(&self) -> Result<()> {
        let _lock = self.lock(STREAM_END)?;
        if self.is_unconfirmed() { Sending::begin(&self.disk)?.cancel() } else { Ok(()) }
    }

    /// Fills the disk from a stream. A guest that arrives before its data waits for `wait`.
    pub fn receive(
        &self,
        pipe: &mut Pipe,
        wait: Duration,
        force: Force,
        watcher: Watcher,
    ) -> Result<()> {
        let status = Stage::Receiving.into();
        let offer = read_offer(pipe, &|| watcher(status))?;
        ensure!(
            self.status().is_none_or(|status| status.stage != Stage::Connecting),
            "'{}' is itself the source of a mirror: name another disk or daemon for `receive`",
            self.disk.name()
        );
        // The source has given the old stream up, and a pipe that has stalled cannot tell us so.
        self.abort_if("a newer stream of the same mirror has taken over", |running| {
            running.incoming.is_some() && running.incoming == offer.earlier
        });
        let _lock = self.begin_stream(Stage::Receiving)?;
        let destination = DestinationEnd::accept(&self.disk, offer, wait, force)?;
        let answer = &destination.answer;
        log::debug!("{}: a mirror's offer gets the answer {answer:?}", self.disk.name());
        if let Some(running) = &mut *self.running.lock() {
            running.incoming = if *answer == Blank { Some(offer.new) } else { offer.earlier };
        }
        destination.run(pipe, &|| self.report(status, watcher))
    }

    fn is_unconfirmed(&self) -> bool {
        self.disk.ownership_status().is_unconfirmed
    }

    /// Waits up to `timeout` for the running stream to end.
    fn lock(&self, timeout: Duration) -> Result<StreamLock<'_>> {
        let name = self.disk.name();
        let Some(disk_exists) = self.stream_lock.try_lock_for(timeout) else {
            bail!("a mirror is copying '{name}': let it finish, or stop it");
        };
        ensure!(*disk_exists, "'{name}' has been removed");
        Ok(StreamLock { mirroring: self, disk_exists })
    }

    fn begin_stream(&self, stage: Stage) -> Result<StreamLock<'_>> {
        let is_migratable = self.disk.settings.migratable;
        ensure!(is_migratable, "'{}' needs --migratable, as does the other disk", self.disk.name());
        let lock = self.lock(STREAM_END)?;
        let running = RunningStream { status: stage.into(), incoming: None, abort_reason: None };
        *self.running.lock() = Some(running);
        Ok(lock)
    }

    /// Tells the running stream to end, if there is one and it `is_meant`.
    fn abort_if(&self, reason: &'static str, is_meant: impl FnOnce(&RunningStream) -> bool) {
        if let Some(running) = self.running.lock().as_mut().filter(|it| is_meant(it)) {
            running.abort_reason = Some(reason);
        }
    }

    /// Publishes the running stream's status, and fails if the stream is to end.
    fn report(&self, status: MirrorStatus, watcher: Watcher) -> Result<()> {
        if let Some(running) = &mut *self.running.lock() {
            running.status = status;
            if let Some(reason) = running.abort_reason {
                bail!(reason);
            }
        }
        watcher(status)
    }
}
