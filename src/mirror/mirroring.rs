//! A disk's part in migrations: the one stream that it has at a time, and what outlasts that.

use std::num::NonZeroU64;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use parking_lot::{Mutex, MutexGuard};

use super::messages::Answer;
use super::pipe::Pipe;
use super::receiving::{self, Destination};
use super::sending::Source;
use super::standing::{Stage, Standing, Watcher};
use super::tracker::Tracker;
use crate::disk::{Disk, Force, GuestState};
use crate::records::{RecordStore, Records};

/// A stream whose client has gone may take this long to notice.
const MOMENT: Duration = Duration::from_secs(2);
/// A hook removes a disk as soon as its guest has left, when the mirror may be about to finish.
const LAST_CONFIRMATION: Duration = Duration::from_secs(10);

/// The stream that is running.
struct Current {
    standing: Standing,
    /// The transfer that it is receiving.
    incoming: Option<u64>,
    /// Why it is to end.
    dismissal: Option<&'static str>,
}

pub struct Mirroring {
    disk: Arc<Disk>,
    record_store: RecordStore,
    tracker: OnceLock<Arc<Tracker>>,
    /// Held for the whole of a stream. It is false once the disk has been removed.
    turn: Mutex<bool>,
    current: Mutex<Option<Current>>,
}

/// No stream runs, or starts, while this lives.
pub struct Turn<'a> {
    mirroring: &'a Mirroring,
    disk_exists: MutexGuard<'a, bool>,
}

impl Turn<'_> {
    /// The disk has been removed, so no stream ever starts again.
    pub fn for_good(mut self) {
        *self.disk_exists = false;
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Mirroring { disk, tracker, current, .. } = self.mirroring;
        *current.lock() = None;
        if let Some(tracker) = tracker.get()
            && !disk.claims().is_owed
        {
            tracker.stop();
        }
    }
}

impl Mirroring {
    /// `records` are what an earlier process left. No queue may have run yet. Nothing is written.
    pub fn new(disk: &Arc<Disk>, records: &mut Records, record_store: RecordStore) -> Result<Self> {
        Ok(Self {
            tracker: Tracker::resume(disk, records)?.map(OnceLock::from).unwrap_or_default(),
            disk: disk.clone(),
            record_store,
            turn: Mutex::new(true),
            current: Mutex::new(None),
        })
    }

    /// `None` for a disk that has no part in a migration.
    pub fn standing(&self) -> Option<Standing> {
        if let Some(current) = &*self.current.lock() {
            return Some(current.standing);
        }
        let claims = self.disk.claims();
        if claims.is_owed {
            let tracker = self.tracker.get().filter(|it| it.written.transfer().is_some());
            let size = self.disk.store.size();
            let bytes_left = tracker.map_or(size, |it| it.written.marked_bytes().min(size));
            Some(Standing { stage: Stage::Unfinished, bytes_left })
        } else if claims.is_incomplete {
            Some(Stage::Incomplete.into())
        } else {
            claims.is_received.then(|| Stage::Received.into())
        }
    }

    /// Waits up to `patience` for the stream that is running to end.
    fn take_turn(&self, patience: Duration) -> Result<Turn<'_>> {
        let name = self.disk.name();
        let Some(disk_exists) = self.turn.try_lock_for(patience) else {
            bail!("a mirror is copying '{name}': let it finish, or stop it");
        };
        ensure!(*disk_exists, "'{name}' has been removed");
        Ok(Turn { mirroring: self, disk_exists })
    }

    /// Tells the stream that is running to end, if there is one and it `is_meant`.
    fn dismiss_if(&self, why: &'static str, is_meant: impl FnOnce(&Current) -> bool) {
        if let Some(current) = self.current.lock().as_mut()
            && is_meant(current)
        {
            current.dismissal = Some(why);
        }
    }

    /// Waits for the stream that is running to end, or ends it by force.
    pub fn make_way(&self, force: Force) -> Result<Turn<'_>> {
        self.dismiss_if("the disk is being wiped or removed", |_| force == Force::Yes);
        self.take_turn(LAST_CONFIRMATION)
    }

    /// Stops noting the guest's writes, if a command has given up the mirror that they were for.
    pub fn tidy_up(&self) {
        drop(self.take_turn(Duration::ZERO));
    }

    fn begin_stream(&self, stage: Stage) -> Result<Turn<'_>> {
        let name = self.disk.name();
        ensure!(
            self.disk.settings.migratable,
            "'{name}' needs --migratable, as does the other disk"
        );
        let turn = self.take_turn(MOMENT)?;
        let current = Current { standing: stage.into(), incoming: None, dismissal: None };
        *self.current.lock() = Some(current);
        Ok(turn)
    }

    /// Notes how the running stream stands, and fails if it is to end.
    fn note(&self, standing: Standing) -> Result<()> {
        if let Some(current) = &mut *self.current.lock() {
            current.standing = standing;
            if let Some(why) = current.dismissal {
                bail!(why);
            }
        }
        Ok(())
    }

    /// Sends the disk, and returns once its guest has left and the other end has confirmed. `run`
    /// is the same in all streams of one command.
    pub fn send(&self, pipe: Pipe, run: Option<NonZeroU64>, watcher: Watcher<'_>) -> Result<()> {
        let disk = &self.disk;
        self.dismiss_if("another `mirror` has taken over", |it| {
            it.standing.stage == Stage::Stalled
        });
        let _turn = self.begin_stream(Stage::Connecting)?;
        let tracker = match self.tracker.get() {
            Some(tracker) => tracker,
            None => {
                let created = Tracker::create(disk, &self.record_store)?;
                self.tracker.get_or_init(|| created)
            }
        };
        if run.is_some() && run == tracker.written.finished_run() && !disk.claims().is_owed {
            return Ok(());
        }
        // The marks hold only while the contents are owed without a break, since a wipe makes none.
        // So they count for nothing until that is known, even if this process is killed meanwhile.
        let earlier = tracker.written.transfer();
        tracker.written.set_transfer(None);
        let sending = disk.begin_sending()?;
        tracker.written.set_transfer(earlier.filter(|_| sending.continues()));

        let watcher = &|standing| self.note(standing).and_then(|()| watcher(standing));
        let mut source =
            Source { disk, sending: &sending, tracker, pipe, watcher, run, peer_revision: 0 };
        match source.offer() {
            Ok(agreement) => source.send(agreement),
            Err(error) if sending.continues() => Err(error),
            Err(error) => sending.give_up().and(Err(error)),
        }
    }

    /// The user has stopped a mirror. Its disk stays owed if its guest may have migrated.
    pub fn cancel(&self) -> Result<()> {
        let _turn = self.take_turn(MOMENT)?;
        if !self.disk.claims().is_owed {
            return Ok(());
        }
        let sending = self.disk.begin_sending()?;
        match sending.presence().guest {
            GuestState::Left(None) => sending.give_up(),
            _ => sending.cancel(),
        }
    }

    /// Fills the disk from a stream. A guest that arrives before its data waits for `wait`.
    pub fn receive(
        &self,
        pipe: &mut Pipe,
        wait: Duration,
        force: Force,
        watcher: Watcher<'_>,
    ) -> Result<()> {
        let standing = Stage::Receiving.into();
        let offer = receiving::read_offer(pipe, &|| watcher(standing))?;
        ensure!(
            self.standing().is_none_or(|standing| standing.stage != Stage::Connecting),
            "'{}' is itself the source of a mirror: name another disk or daemon for `receive`",
            self.disk.name()
        );
        // The source has given the old stream up, and a pipe that has stalled cannot tell us so.
        self.dismiss_if("a newer stream of the same mirror has taken over", |current| {
            current.incoming.is_some() && current.incoming == offer.earlier
        });
        let _turn = self.begin_stream(Stage::Receiving)?;
        let (destination, answer) = Destination::accept(&self.disk, &offer, wait, force)?;
        if let Some(current) = &mut *self.current.lock() {
            current.incoming = Some(destination.transfer);
        }
        let patience = || self.note(standing).and_then(|()| watcher(standing));
        receiving::follow(destination, &answer, pipe, &patience)
    }
}

/// Tells the source why its stream ends.
pub fn refuse(mut pipe: Pipe, error: &anyhow::Error) {
    pipe.say_last(&Answer::Error(format!("{error:#}")));
}
