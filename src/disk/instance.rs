//! The disk itself, and what commands do with it: reserving it, saving it and wiping it.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::{ArcMutexGuard, Mutex, MutexGuard, RawMutex};
use serde::{Deserialize, Serialize};

use super::accounting::{Limiter, Limits, QueueStats};
use super::guest::{DependentGuest, Fingerprint, Process};
use super::ownership::{
    Action, Circumstances, Contents, DataNeeded, Event, Force, ImageGuest, LiveOwnership, Need,
    Objection, Presence, Privacy, Reservation,
};
use super::settings::Settings;
use crate::records::{RecordStore, Records};
use crate::store::{Range, Store};
use crate::sys::sync::Activity;
use crate::text::throttled_log::LogAllowance;
use crate::transfer::{Counter, Pinning};

/// Front ends retry a lost connection at least this often.
const RECONNECT: Duration = Duration::from_secs(3);
/// Cleaning up after a front end that has just left may take this long.
const CLEAN_UP: Duration = Duration::from_secs(2);

pub struct Disk {
    pub settings: Settings,
    pub store: Store,
    pub limiter: Limiter,
    /// One for each queue on offer.
    pub queues: Box<[QueueStats]>,
    /// Guests that were refused because their data is not on the disk.
    pub refusals: Counter,
    pub pinning: Arc<Pinning>,
    /// Queues that are doing again what a killed process had in flight. Until they are done, a
    /// sector may be part old and part new.
    pub replays: Arc<Activity>,
    /// Lets in one user at a time: a front end, or a command that needs the disk unused.
    pub(super) access: Arc<Mutex<()>>,
    pub(super) ownership: Mutex<LiveOwnership>,
    write_observer: OnceLock<Arc<dyn WriteObserver>>,
    /// Until then, a front end that lost its connection may be on its way back.
    expected_until: Mutex<Instant>,
    visits_logged: LogAllowance,
}

/// Keeps every other user out of the disk until it is dropped.
pub struct ExclusiveAccess(ArcMutexGuard<RawMutex, ()>);

impl ExclusiveAccess {
    /// Never lets another user in, not even one that is waiting already.
    pub fn for_good(self) {
        std::mem::forget(self.0);
    }
}

/// Follows what the guest of a `--migratable` disk writes. The queues' threads call it.
pub trait WriteObserver: Send + Sync {
    /// The range may have changed, even if its request has failed. The copy has ended, and the
    /// guest has not been told yet. So if a kill prevents this call, the write is done again.
    fn written(&self, range: Range);

    /// Nanoseconds until a queue may take its next request.
    fn delay(&self, now: u64) -> u64;
}

/// Who may still need a disk's contents, though no guest is using them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct OwnershipStatus {
    /// `hand-over` has been run.
    #[serde(rename = "is-spared")]
    pub has_reservation: bool,
    /// The contents came from an image or a mirror, for a guest that has not been served yet.
    pub awaits_guest: bool,
    /// A mirror is bringing the contents, or has, and no guest has been served yet.
    pub is_received: bool,
    /// A mirror has brought only part of the contents so far.
    pub is_incomplete: bool,
    /// A mirror has begun to send the contents, and the other host has not confirmed.
    #[serde(rename = "is-owed")]
    pub is_unconfirmed: bool,
    /// The guest has left, and another host has confirmed that it has the contents.
    pub is_delivered: bool,
    /// The guest stopped while its memory was being migrated.
    pub was_migrating: bool,
}

impl Disk {
    /// `records` are what an earlier process left of this disk, and are empty for a new one.
    /// Nothing is written.
    pub fn new(
        settings: Settings,
        limits: Limits,
        store: Store,
        records: &mut Records,
        record_store: RecordStore,
    ) -> Result<Arc<Self>> {
        let state = records.take_record()?.map(|(state, _)| state).unwrap_or_default();
        let limiter = Limiter::default();
        limiter.set(limits);
        let circumstances =
            Circumstances { is_backed: store.is_backed(), ..settings.circumstances() };
        Ok(Arc::new(Self {
            store,
            limiter,
            queues: (0..settings.queues).map(|_| QueueStats::default()).collect(),
            refusals: Counter::default(),
            pinning: Pinning::new(settings.pin_limit),
            replays: Arc::default(),
            access: Arc::default(),
            ownership: LiveOwnership::new(state, circumstances, record_store).into(),
            write_observer: OnceLock::new(),
            expected_until: Mutex::new(Instant::now()),
            visits_logged: LogAllowance::new(),
            settings,
        }))
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    /// A miss must not hold up the hits behind it.
    pub fn completes_out_of_order(&self) -> bool {
        self.store.cache().is_some()
    }

    /// Logs the coming or going of a front end, throttled, since a front end can repeat it at will.
    pub fn log_visit(&self, message: std::fmt::Arguments<'_>) {
        if let Some(suffix) = self.visits_logged.take() {
            log::info!("{}: {message}{suffix}", self.name());
        }
    }

    /// The queues may be running: any write that the observer is not told of has ended before this
    /// returns.
    pub fn observe_writes(&self, observer: Arc<dyn WriteObserver>) -> Result<()> {
        ensure!(self.write_observer.set(observer).is_ok(), "its writes are being observed already");
        // This pairs with the fence in `Requests::report_writes`.
        fence(SeqCst);
        Ok(())
    }

    #[inline]
    pub fn write_observer(&self) -> Option<&dyn WriteObserver> {
        self.write_observer.get().map(Arc::as_ref)
    }

    // Whose data is on the disk.

    pub fn presence(&self) -> Presence {
        self.ownership.lock().presence()
    }

    pub fn ownership_status(&self) -> OwnershipStatus {
        let ownership = self.ownership.lock();
        OwnershipStatus {
            has_reservation: ownership.reservation.is_some(),
            is_delivered: ownership.is_delivered(),
            awaits_guest: ownership.awaits_guest(),
            is_received: ownership.now.has_receiver || ownership.incoming().is_some(),
            is_incomplete: !ownership.is_whole() && !ownership.is_wiping(),
            is_unconfirmed: ownership.is_unconfirmed(),
            was_migrating: ownership.was_migrating(),
        }
    }

    /// Whether a mirror or a guest that is away still needs the contents.
    pub fn is_needed_later(&self) -> bool {
        let ownership = self.ownership.lock();
        ownership.is_needed_later(ownership.now)
    }

    /// Whether a mirror has brought this guest's data, and the guest has arrived and used it.
    pub fn has_served(&self, guest: Fingerprint) -> bool {
        let ownership = self.ownership.lock();
        let has_arrived = ownership.contents == Contents::Used(Some(guest));
        // Rings that were never used tell no guest apart.
        guest.shows_use() && has_arrived && !ownership.now.has_receiver
    }

    /// The process of a guest that has not left, if that is known.
    pub fn running_process(&self) -> Option<Process> {
        let ownership = self.ownership.lock();
        ownership.last_process().filter(|_| ownership.is_running(ownership.now))
    }

    /// From now on the contents are kept for the guest that they belong to.
    pub fn reserve(&self, reservation: Reservation) -> Result<()> {
        let mut ownership = self.ownership.lock();
        ensure!(
            reservation == Reservation::Always || ownership.has_guests(),
            "'{}' has no guest to be reserved for: run `hand-over` before the guest leaves",
            self.name()
        );
        ownership.apply(Event::Reserves(reservation))
    }

    /// Stops keeping the contents for an absent guest or an unfinished mirror, and does any wipe
    /// that was postponed for them. True if it has wiped.
    pub fn cancel_reservations(&self) -> Result<bool> {
        let mut ownership = self.ownership.lock();
        let now = ownership.now;
        let has_mirror = now.has_sender || now.has_receiver;
        ensure!(!has_mirror, "'{}' {}, or stop it", self.name(), Need::Mirroring);
        ownership.apply(Event::Released { is_connected: now.is_connected })?;
        drop(ownership);
        self.try_wipe_if_abandoned()
    }

    /// Learns which guest depended on the previous disk at `socket`, and takes over the guest file.
    /// Call it on a new disk, after any image has been loaded.
    pub fn recall_guest(&self, socket: &Path) -> Result<()> {
        let mut ownership = self.ownership.lock();
        if let Ok(Some(guest)) = DependentGuest::read(socket) {
            log::debug!("{}: {:?} depended on the previous disk", self.name(), guest.guest.process);
            ownership.apply(Event::Recalled(guest))?;
        }
        ownership.socket = Some(socket.into());
        Ok(())
    }

    /// Takes over the guest file from an earlier process, which a kill may have left out of date.
    pub fn resume_guest_file(&self, socket: &Path) {
        let mut ownership = self.ownership.lock();
        ownership.socket = Some(socket.into());
        if ownership.dependent_guest().is_some() {
            ownership.write_guest_file();
        }
    }

    // Loading and saving images.

    /// A new disk has been filled from an image. Call it before any front end can connect.
    pub fn note_image(&self, mut guest: Option<ImageGuest>) -> Result<()> {
        let mut ownership = self.ownership.lock();
        let is_saved_on_exit = self.settings.is_saved_on_exit;
        // Earlier releases did not note that the images of swap disks are private.
        if ownership.now.privacy == Privacy::Private && (guest.is_some() || is_saved_on_exit) {
            guest.get_or_insert_default().is_private = true;
        }
        if let Some(guest) = &mut guest {
            // An image that the disk never replaces keeps the guest's data, whoever boots here.
            guest.is_reserved &= is_saved_on_exit;
        }
        ownership.apply(Event::Loaded(guest))
    }

    /// Succeeds once the contents may be copied.
    pub fn ensure_whole(&self) -> Result<()> {
        self.finish_recovery()?;
        ensure!(
            self.ownership.lock().is_whole(),
            "'{}' holds only part of a mirror's copy: let that finish, or wipe the disk",
            self.name()
        );
        Ok(())
    }

    /// Waits until nothing that a kill has left half done is on the disk.
    pub(super) fn finish_recovery(&self) -> Result<()> {
        self.replays.wait();
        while self.is_wiping() {
            // A front end that has access has not been admitted, and may stay for ever.
            match self.try_access(CLEAN_UP) {
                Some(access) => self.finish_wipe(&access)?,
                None => ensure!(!self.is_wiping(), "'{}' is being wiped: try again", self.name()),
            }
        }
        Ok(())
    }

    /// Returns the guest that a just-saved image can serve. `began` is from the start of the save.
    pub fn guest_of_image(&self, began: Presence) -> Option<ImageGuest> {
        let ownership = self.ownership.lock();
        let ended = ownership.presence();
        let stood_still = ended.generation == began.generation;
        let fingerprint = began.stopped_at.filter(|it| stood_still && it.shows_use());
        // The data may have been wiped since the image took it.
        let is_private = began.has_private_data || ended.has_private_data;
        let is_reserved = fingerprint.is_some() && ownership.is_reserved();
        let guest = ImageGuest { fingerprint, is_private, is_reserved };
        (fingerprint.is_some() || is_private).then_some(guest)
    }

    // Destroying the contents. `ownership/rules.rs` has the rules.

    /// Fails if `action` would destroy data that somebody needs.
    pub fn may(&self, action: Action, force: Force) -> Result<()> {
        self.check(&self.ownership.lock(), action, force)
    }

    /// Like [`Self::may`], for a caller that holds the ownership lock.
    pub(super) fn check(&self, state: &LiveOwnership, action: Action, force: Force) -> Result<()> {
        let Err(objection) = state.may(action, force, state.now) else { return Ok(()) };
        let guest = state.last_name.as_ref().map(|name| format!(". Its last guest is {name}"));
        bail!(DataNeeded(format!("'{}' {objection}{}", self.name(), guest.unwrap_or_default())))
    }

    /// The error for a front end that has not started a guest, and so is unknown to the rules.
    pub(super) fn front_end_objects(&self, action: Action) -> DataNeeded {
        DataNeeded(format!("'{}' {}", self.name(), Objection { action, need: Need::Connected }))
    }

    /// Makes [`Self::access_for`] give a guest that may have lost its connection a moment to come
    /// back. No wait is needed if its process is visible, since the rules then check that.
    pub fn expect_return(&self) {
        let ownership = self.ownership.lock();
        let is_hidden = ownership.is_in_use() && ownership.last_process().is_none();
        if is_hidden || ownership.from_format_1.is_some() {
            *self.expected_until.lock() = Instant::now() + RECONNECT;
        }
    }

    /// Checks the rules, and keeps front ends out while the result lives, so the answer stays true.
    pub fn access_for(&self, action: Action) -> Result<ExclusiveAccess> {
        let expected_until = *self.expected_until.lock();
        std::thread::sleep(expected_until.saturating_duration_since(Instant::now()));
        let access = self.try_access(CLEAN_UP);
        self.may(action, Force::No)?;
        Ok(access.ok_or_else(|| self.front_end_objects(action))?)
    }

    /// For a disk that no front end can reach any more. It may have to wait for a wipe.
    pub fn wait_for_access(&self) -> ExclusiveAccess {
        ExclusiveAccess(self.access.lock_arc())
    }

    pub(super) fn try_access(&self, timeout: Duration) -> Option<ExclusiveAccess> {
        self.access.try_lock_arc_for(timeout).map(ExclusiveAccess)
    }

    pub fn is_wiping(&self) -> bool {
        self.ownership.lock().is_wiping()
    }

    /// Blanks the disk, if the rules allow it.
    pub fn wipe(&self, access: &ExclusiveAccess, force: Force) -> Result<()> {
        let ownership = self.ownership.lock();
        self.check(&ownership, Action::Wipe, force)?;
        self.erase(ownership, access)
    }

    /// Completes a wipe that a kill or an error has interrupted.
    pub fn finish_wipe(&self, access: &ExclusiveAccess) -> Result<()> {
        let ownership = self.ownership.lock();
        if ownership.is_wiping() {
            self.erase(ownership, access).context("cannot finish an interrupted wipe")?;
        }
        Ok(())
    }

    /// Does the wipe of `--wipe-on-disconnect`, if the guest has left and nobody needs its data.
    /// True if it has wiped.
    pub(super) fn wipe_if_abandoned(&self, access: &ExclusiveAccess) -> Result<bool> {
        let ownership = self.ownership.lock();
        let is_due = ownership.is_abandoned(ownership.now.privacy) || ownership.is_wiping();
        if is_due {
            self.erase(ownership, access)?;
            log::info!("{}: wiped, since its front end has left", self.name());
        }
        Ok(is_due)
    }

    /// Like [`Self::wipe_if_abandoned`], for a caller without access. If another front end has
    /// access already, the disk is wiped when its guest is admitted.
    pub(super) fn try_wipe_if_abandoned(&self) -> Result<bool> {
        let privacy = self.settings.circumstances().privacy;
        let is_abandoned = self.ownership.lock().is_abandoned(privacy);
        let access = is_abandoned.then(|| self.try_access(CLEAN_UP)).flatten();
        access.map_or(Ok(false), |access| self.wipe_if_abandoned(&access))
    }

    /// Does a wipe that was decided under the lock `ownership`. If a kill interrupts this, the
    /// record says so, and nobody sees the contents before [`Self::finish_wipe`] has run.
    pub(super) fn erase(
        &self,
        mut ownership: MutexGuard<'_, LiveOwnership>,
        _: &ExclusiveAccess,
    ) -> Result<()> {
        log::debug!("{}: wiping; its last guest is {:?}", self.name(), ownership.last_guest);
        ownership.apply(Event::WipeBegins)?;
        drop(ownership);
        self.store.wipe()?;
        self.ownership.lock().apply(Event::WipeEnds)
    }
}
