//! What a mirror does to a disk's ownership, at the source and at the destination.

use anyhow::{Result, bail, ensure};

use super::guest::Fingerprint;
use super::instance::Disk;
use super::ownership::{
    Action, Contents, Event, Force, IncomingMirror, LiveOwnership, Presence, Privacy,
};

/// A mirror is sending the disk. The contents stay unconfirmed when this is dropped, since the
/// guest may migrate though its mirror has broken: they are not wiped, and no newcomer gets them.
pub struct Sending<'a> {
    disk: &'a Disk,
    /// The contents were unconfirmed already, so only a guest's writes have changed them since.
    pub continues: bool,
    pub is_private: bool,
    pub is_reserved: bool,
}

impl<'a> Sending<'a> {
    pub fn begin(disk: &'a Disk) -> Result<Self> {
        let name = disk.name();
        ensure!(disk.settings.migratable, "'{name}' cannot be mirrored: it needs --migratable");
        disk.ensure_whole()?;
        let mut ownership = disk.ownership.lock();
        ensure!(!ownership.now.has_sender, "'{name}' is being mirrored already");
        let is_receiving = ownership.now.has_receiver && ownership.incoming().is_some();
        let is_steady = ownership.is_whole() && !is_receiving;
        ensure!(is_steady, "'{name}' is being wiped or received: try again once that has ended");
        let continues = ownership.is_unconfirmed();
        ownership.apply(Event::SendingBegins)?;
        ownership.now.has_sender = true;
        let is_private = ownership.privacy_on(ownership.now.privacy) != Privacy::Shared;
        Ok(Self { disk, continues, is_private, is_reserved: ownership.is_reserved() })
    }

    /// The other host has confirmed that it has the contents as they were at `sent`.
    pub fn delivered(&self, sent: Presence) -> Result<()> {
        let mut ownership = self.disk.ownership.lock();
        let is_final = ownership.presence() == sent && sent.has_left;
        ensure!(is_final, "the guest of '{}' has come back", self.disk.name());
        ownership.apply(Event::Delivered)?;
        drop(ownership);
        self.disk.try_wipe_if_abandoned().map(drop)
    }

    /// The user has given the migration up. A guest whose rings have stopped may have migrated all
    /// the same, so then the contents stay unconfirmed.
    pub fn cancel(&self) -> Result<()> {
        let mut ownership = self.disk.ownership.lock();
        if ownership.fingerprint().is_none() {
            ownership.apply(Event::SendingAbandoned)?;
        }
        drop(ownership);
        self.disk.try_wipe_if_abandoned().map(drop)
    }

    /// The mirror never reached another host, so nobody there can need the contents.
    pub fn give_up(&self) -> Result<()> {
        self.disk.ownership.lock().apply(Event::SendingAbandoned)?;
        self.disk.try_wipe_if_abandoned().map(drop)
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        self.disk.ownership.lock().now.has_sender = false;
    }
}

/// A mirror is filling the disk. It does not take the access lock, since the front end that the
/// guest will arrive in connects long before.
pub struct Receiving<'a> {
    disk: &'a Disk,
    mirror: IncomingMirror,
    force: Force,
    /// The mirror counts on what it has written so far, perhaps over an earlier connection.
    pub has_begun: bool,
    is_committed: bool,
}

fn check_replaceable(disk: &Disk, ownership: &LiveOwnership, force: Force) -> Result<()> {
    ensure!(!ownership.is_wiping(), "'{}' is being wiped: try again", disk.name());
    // A guest that has come paused has started no ring, so only its front end shows it.
    let is_only_copy = matches!(ownership.contents, Contents::Received { is_only_copy: true, .. });
    let is_irreplaceable = is_only_copy || ownership.contents == Contents::Loaded;
    if is_irreplaceable && ownership.awaits_guest() && disk.access.is_locked() {
        bail!(disk.front_end_objects(Action::Receive));
    }
    disk.check(ownership, Action::Receive, force)
}

impl<'a> Receiving<'a> {
    /// Changes nothing yet.
    pub fn begin(disk: &'a Disk, mirror: IncomingMirror, force: Force) -> Result<Self> {
        let name = disk.name();
        ensure!(!disk.settings.ublk, "'{name}' is a disk of this host, and not a VM's");
        let has_file = disk.store.cache().is_some();
        ensure!(!has_file, "'{name}' has --backing or --base, and takes no mirror");
        disk.finish_recovery()?;
        let mut ownership = disk.ownership.lock();
        ensure!(!ownership.now.has_receiver, "'{name}' is receiving another mirror already");
        let has_begun = ownership.incoming().is_some_and(|last| last.id == mirror.id);
        if !has_begun {
            check_replaceable(disk, &ownership, force)?;
        }
        ownership.now.has_receiver = true;
        Ok(Self { disk, mirror, force, has_begun, is_committed: false })
    }

    /// Must succeed before the first change to the contents, and before any change after a commit.
    /// It persists that the contents are incomplete, and belong to no guest.
    pub fn open(&mut self) -> Result<()> {
        let mut ownership = self.disk.ownership.lock();
        if self.has_begun {
            self.check_untouched(&ownership)?;
        } else {
            // A guest may have come since the last check. This one must ignore this mirror.
            ownership.now.has_receiver = false;
            let checked = check_replaceable(self.disk, &ownership, self.force);
            ownership.now.has_receiver = true;
            checked?;
        }
        ownership.apply(Event::Receives(self.mirror))?;
        (self.has_begun, self.is_committed) = (true, false);
        Ok(())
    }

    /// Every change has been made, so the contents serve the guest with this fingerprint.
    pub fn commit(&mut self, fingerprint: Option<Fingerprint>) -> Result<()> {
        let mut ownership = self.disk.ownership.lock();
        match self.check_untouched(&ownership) {
            Ok(()) => ownership.apply(Event::Committed(fingerprint))?,
            // The source commits when its guest stops, and again when the guest has left. By then
            // the guest runs here.
            Err(_) if self.has_begun && ownership.committed() == fingerprint => {}
            Err(error) => return Err(error),
        }
        self.is_committed = true;
        Ok(())
    }

    /// The last commit is final. That must be persisted before the source hears that it may wipe.
    pub fn finish(&self, is_reserved: bool) -> Result<()> {
        ensure!(self.is_committed, "the stream has ended without a commit");
        self.disk.ownership.lock().apply(Event::ReceivingEnds { is_reserved })
    }

    fn check_untouched(&self, ownership: &LiveOwnership) -> Result<()> {
        let is_ours = ownership.incoming().is_some_and(|last| last.id == self.mirror.id);
        ensure!(is_ours, "a guest has used '{}' since the mirror began", self.disk.name());
        Ok(())
    }
}

impl Drop for Receiving<'_> {
    fn drop(&mut self) {
        self.disk.ownership.lock().now.has_receiver = false;
    }
}
