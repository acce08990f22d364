//! The rules for when a disk may be wiped, removed or overwritten.
//!
//! The table says what each [`Action`] requires while a [`Need`] holds. An empty cell requires
//! nothing. "force" is `--force`, or for a stop `--discard`. "save" is `--save-on-exit`. A boot
//! cannot be forced. `forbids` has the exceptions (*).
//!
//! |Need           |Wipe   |Remove       |RemoveByOwner|Receive|Stop          |Boot    |
//! |---------------|-------|-------------|-------------|-------|--------------|--------|
//! |`Connected`    |force  |force        |force        |refused|force or save |        |
//! |`Mirroring`    |force  |force        |refused      |refused|force or save*|        |
//! |`Unconfirmed`  |force  |force        |refused      |force  |force or save |refused*|
//! |`Reserved`     |force  |force or save|             |force  |force or save |refused*|
//! |`Disconnected` |force  |force        |             |force  |force or save |refused*|
//! |`Awaited`      |force  |force or save|             |force  |force or save |        |
//! |`ReadOnlyImage`|refused|             |             |force  |              |refused*|
//! |`Data`         |       |             |             |force  |              |        |
//!
//! Without a command, a disk is wiped before a newcomer that may `Boot`
//! ([`Ownership::needs_wipe`]), and when the guest of `--wipe-on-disconnect` has left
//! ([`Ownership::is_abandoned`]). If `Remove` is allowed, a disk is also removed when the program
//! that added it ends, and when a start finds that its fixed settings have changed. A disk on a
//! connected `--fd` ends with that connection, unless [`Ownership::is_needed_later`].
//!
//! What these rules allow may still be refused, for users that they know nothing of:
//!
//! - `Disk::access_for` refuses while any front end is connected, even one that has no guest yet.
//! - `Export::hang_up_for` and `Export::check_unused` refuse while the host uses a host disk.
//! - `disk/migration.rs` and `mirror/receiving.rs` check a mirror against what it would replace.
//!
//! Nobody asks here when the matter is settled already: a wipe or a removal that a kill interrupted
//! is finished, and a disk of the library ends when its owner drops it.

use std::fmt;

use super::state::{Contents, LastGuest, Ownership, Reservation};
use crate::disk::guest::Process;

/// Something that destroys or replaces the contents.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Wipe,
    Remove,
    /// By the program that added the disk, which knows whether its VM will be back.
    RemoveByOwner,
    Receive,
    /// The daemon's end.
    Stop,
    /// A guest that the contents do not belong to starts to use the disk, in the given process.
    Boot(Option<Process>),
}

/// A reason to keep the contents, the gravest first. Its text follows the disk's name.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Need {
    #[error("is in use by a guest: stop that VM")]
    Connected,
    #[error("is being copied by a mirror: let that finish")]
    Mirroring,
    #[error(
        "holds the data of a guest that may have migrated, and its mirror has not finished: \
         run `mirror` again"
    )]
    Unconfirmed,
    #[error("is reserved for a guest that was saved or is changing its VMM: restore that guest")]
    Reserved,
    #[error(
        "is in use by a guest that has lost its connection, in process {}: let it reconnect, or \
         stop that VM", .0.pid
    )]
    Disconnected(Process),
    /// A hook keeps the contents for its VM, or a mirror has brought their only copy.
    #[error("is kept for a guest that has yet to come: let that guest run")]
    Awaited,
    #[error("is read-only, and --save-on-exit would replace its image with the new contents")]
    ReadOnlyImage,
    /// The data is nowhere else, but no guest is waiting for it.
    #[error("holds other data: `save` what you need of it")]
    Data,
}

/// Whether the operator has said to go ahead, whoever needs the data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Force {
    No,
    Yes,
}

impl From<bool> for Force {
    fn from(is_forced: bool) -> Self {
        if is_forced { Self::Yes } else { Self::No }
    }
}

/// Whether the next guest may read what the last guest left.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Privacy {
    #[default]
    Shared,
    /// The disk is wiped before another guest boots on it, as a swap disk is.
    Private,
    /// The disk is also wiped as soon as its guest has left.
    WipedOnDisconnect,
}

/// What decisions depend on besides the disk's history. It is not persisted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Circumstances {
    /// As the disk's settings give it.
    pub privacy: Privacy,
    pub is_read_only: bool,
    pub is_saved_on_exit: bool,
    /// The contents are in a backing file, and were there before the disk.
    pub is_backed: bool,
    /// The last guest's front end is connected.
    pub is_connected: bool,
    pub has_sender: bool,
    pub has_receiver: bool,
}

/// Why an action is refused. Its text follows the disk's name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Objection {
    pub action: Action,
    pub need: Need,
}

/// The error of an action that would destroy data which somebody needs.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DataNeeded(pub String);

impl Ownership {
    /// Whether `action` loses nothing that anybody needs.
    pub fn may(&self, action: Action, force: Force, now: Circumstances) -> Result<(), Objection> {
        let mut needs = self.needs(now).filter(|&need| self.forbids(need, action, now));
        let need = needs.find(|need| force == Force::No || !need.yields_to_force(action));
        need.map_or(Ok(()), |need| Err(Objection { action, need }))
    }

    /// Whether the disk must be wiped before a newcomer sees it.
    pub fn needs_wipe(&self, privacy: Privacy) -> bool {
        !self.is_whole() || self.has_private_data(privacy)
    }

    /// Whether the disk must be wiped because its guest has left.
    pub fn is_abandoned(&self, privacy: Privacy) -> bool {
        privacy == Privacy::WipedOnDisconnect
            && self.last_guest == LastGuest::Left
            && self.reservation.is_none()
            && !self.is_unconfirmed()
    }

    /// Whether a mirror, or a guest that is away, needs the contents after the front end has gone.
    pub fn is_needed_later(&self, now: Circumstances) -> bool {
        use Need::{Awaited, Mirroring, Reserved, Unconfirmed};
        self.needs(now).any(|need| matches!(need, Mirroring | Unconfirmed | Reserved | Awaited))
    }

    /// The privacy of the contents, on a disk whose settings give it `privacy`.
    pub fn privacy_on(&self, privacy: Privacy) -> Privacy {
        if privacy == Privacy::Shared && self.came_private { Privacy::Private } else { privacy }
    }

    /// Whether the contents hold a guest's data that no other guest may see.
    pub fn has_private_data(&self, privacy: Privacy) -> bool {
        self.came_private || (privacy != Privacy::Shared && self.has_guest_data())
    }

    fn has_guest_data(&self) -> bool {
        matches!(self.contents, Contents::Used(_) | Contents::Received { .. })
    }

    /// A guest that has lost its connection may come back for as long as its process lives.
    pub fn is_running(&self, now: Circumstances) -> bool {
        let has_ended = || self.last_process().is_some_and(Process::has_ended);
        self.is_in_use() && (now.is_connected || !has_ended())
    }

    /// Every reason to keep the contents.
    pub fn needs(&self, now: Circumstances) -> impl Iterator<Item = Need> {
        let is_disconnected = !now.is_connected && self.is_running(now);
        let is_kept_by_hook = self.reservation == Some(Reservation::Always) && self.has_guests();
        let is_only_copy = matches!(self.contents, Contents::Received { is_only_copy: true, .. });
        let is_awaited = is_kept_by_hook || (is_only_copy && self.awaits_guest());
        let has_data =
            is_only_copy || matches!(self.contents, Contents::Loaded | Contents::Used(_));
        let needs = [
            now.is_connected.then_some(Need::Connected),
            (now.has_sender || now.has_receiver).then_some(Need::Mirroring),
            self.is_unconfirmed().then_some(Need::Unconfirmed),
            self.is_reserved().then_some(Need::Reserved),
            self.last_process().filter(|_| is_disconnected).map(Need::Disconnected),
            (is_awaited && !self.is_delivered()).then_some(Need::Awaited),
            (now.is_read_only && now.is_saved_on_exit).then_some(Need::ReadOnlyImage),
            (has_data && !self.is_delivered()).then_some(Need::Data),
        ];
        needs.into_iter().flatten()
    }

    fn forbids(&self, need: Need, action: Action, now: Circumstances) -> bool {
        use Action::*;
        use Need::*;
        match (action, need) {
            (Receive, _) => true,
            (Wipe, _) => need != Data,
            (Remove | Stop, ReadOnlyImage | Data) => false,
            // The image keeps the data, and its note keeps the reservation.
            (Remove, Reserved | Awaited) => !now.is_saved_on_exit,
            (Remove, _) => true,
            (RemoveByOwner, _) => matches!(need, Connected | Mirroring | Unconfirmed),
            // Part of a mirror's copy is never saved.
            (Stop, Mirroring) if now.has_receiver => true,
            (Stop, _) => !now.is_saved_on_exit,
            // A mirror may begin before the disk's first guest has booted.
            (Boot(_), Unconfirmed) => self.has_guests() || self.has_guest_data(),
            (Boot(_), Reserved) => {
                // A guest that was saved just after a device reset comes back looking like a boot.
                let looks_like_a_boot = self.fingerprint().is_some_and(|it| !it.shows_use());
                self.reservation != Some(Reservation::Always) && !looks_like_a_boot
            }
            // If the same VMM process has booted anew, its old guest is gone.
            (Boot(newcomer), Disconnected(process)) => !newcomer.is_some_and(|it| it.is(process)),
            // Private data is wiped before a newcomer sees the disk.
            (Boot(_), ReadOnlyImage) => self.has_private_data(now.privacy),
            (Boot(_), _) => false,
        }
    }
}

impl Need {
    fn yields_to_force(self, action: Action) -> bool {
        match action {
            Action::Wipe => self != Self::ReadOnlyImage,
            Action::RemoveByOwner => !matches!(self, Self::Mirroring | Self::Unconfirmed),
            Action::Receive => !matches!(self, Self::Connected | Self::Mirroring),
            Action::Remove | Action::Stop | Action::Boot(_) => true,
        }
    }
}

impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = match (self.action, self.need.yields_to_force(self.action)) {
            (Action::Wipe, false) => "To be rid of the disk, use `remove`",
            (Action::Wipe | Action::Remove, _) => "To destroy the data, add --force",
            (Action::RemoveByOwner, _) => "To destroy the data, run `remove --force`",
            (Action::Receive, false) => "To destroy the data, run `wipe --force` first",
            (Action::Receive, true) => "To overwrite the data, give `receive` the flag --force",
            (Action::Stop, _) => "To destroy the data, run `stop --discard`",
            (Action::Boot(_), _) if self.need == Need::ReadOnlyImage => {
                "Its data is private: to serve it to any guest, copy the image alone with `cp`"
            }
            (Action::Boot(_), _) => "To give the data up, run `hand-over --cancel`",
        };
        write!(f, "{}. {advice}", self.need)
    }
}
