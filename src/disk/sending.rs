//! A disk whose contents a mirror is sending to another host.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::custody::{GuestState, Presence};
use super::instance::Disk;
use super::ownership::Event;
use crate::store::Range;

/// Follows what the guest of a `--migratable` disk writes. The queues' threads call it.
pub trait WriteObserver: Send + Sync {
    /// The range may have changed, even if its request has failed. The copy has ended, and the guest
    /// has not been told yet. So whatever a kill keeps from being reported is done again.
    fn written(&self, range: Range);

    /// Nanoseconds until a queue may take its next request.
    fn delay(&self, now: u64) -> u64;
}

/// There is one at a time. The contents stay *owed* when it is dropped, since the guest may migrate
/// though its mirror has broken: they are not wiped when it leaves, and no newcomer gets them.
pub struct Sending {
    disk: Arc<Disk>,
    continues: bool,
}

impl Disk {
    pub fn begin_sending(self: &Arc<Self>) -> Result<Sending> {
        let name = self.name();
        ensure!(self.settings.migratable, "'{name}' cannot be mirrored: it needs --migratable");
        self.make_whole()?;
        let mut custody = self.custody.lock();
        ensure!(!custody.has_sender, "'{name}' is being mirrored already");
        let is_steady = custody.ownership().is_whole()
            && !(custody.has_receiver && custody.ownership().transfer().is_some());
        ensure!(is_steady, "'{name}' is being wiped or received: try again once that has ended");
        let continues = custody.ownership().is_unconfirmed();
        custody.apply(Event::SendingBegins)?;
        custody.has_sender = true;
        Ok(Sending { disk: self.clone(), continues })
    }
}

impl Sending {
    /// Whether the contents were owed already. If so, only a guest's writes have changed them since.
    pub fn continues(&self) -> bool {
        self.continues
    }

    pub fn presence(&self) -> Presence {
        self.disk.presence()
    }

    /// The other host has confirmed that it has the contents as they were at `sent`.
    pub fn delivered(&self, sent: Presence) -> Result<()> {
        {
            let mut custody = self.disk.custody.lock();
            let now = custody.presence();
            let is_final = now == sent && matches!(now.guest, GuestState::Left(_));
            ensure!(is_final, "the guest of '{}' has come back", self.disk.name());
            custody.apply(Event::Delivered)?;
        }
        self.disk.wipe_if_abandoned().map(drop)
    }

    /// The user has given the migration up. A guest that is not running may have migrated all the
    /// same, so then the contents stay owed.
    pub fn cancel(&self) -> Result<()> {
        let mut custody = self.disk.custody.lock();
        if custody.presence().guest == GuestState::Running {
            custody.apply(Event::SendingAbandoned)?;
        }
        Ok(())
    }

    /// The mirror never reached another host, so nobody there can need the contents.
    pub fn give_up(&self) -> Result<()> {
        self.disk.custody.lock().apply(Event::SendingAbandoned)?;
        self.disk.wipe_if_abandoned().map(drop)
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.disk.custody.lock().has_sender = false;
    }
}
