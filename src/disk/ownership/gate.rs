//! The one place that decides whether a disk's contents may be destroyed or replaced.

use std::fmt;

use super::Ownership;
use super::state::{Contents, Outgoing, Privacy, Reservation};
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
    /// A guest that has no claim on the contents starts to use the disk, from this process.
    Boot(Option<Process>),
}

/// A reason to keep the contents. The gravest comes first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// A front end is connected.
    Connected,
    /// A mirror is reading or writing them.
    Mirroring,
    /// A mirror has begun to send them, and the other host has not confirmed that it has all.
    Unconfirmed,
    /// Their guest has been saved or handed over.
    Reserved,
    /// Their guest's VM is still running, and has only lost its connection.
    Disconnected(Process),
    /// A hook keeps them for its VM, or a mirror has brought them for a guest that has yet to come.
    Awaited,
    /// The disk is read-only, and its next save would replace its image.
    ReadOnlyImage,
    /// The disk holds data that nobody has a claim on, and that is nowhere else.
    Data,
}

/// What the gate and the verdicts depend on besides the disk's history.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances {
    /// As the disk's settings give it.
    pub privacy: Privacy,
    pub is_read_only: bool,
    pub is_saved_on_exit: bool,
    /// The last guest's front end is connected.
    pub is_connected: bool,
    /// The last guest's process has not ended.
    pub is_running: bool,
    pub has_sender: bool,
    pub has_receiver: bool,
}

/// Why an action is refused. It is shown after the disk's name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Objection {
    pub action: Action,
    pub need: Need,
}

impl Ownership {
    /// Whether `action` loses nothing that anybody needs.
    pub fn may(&self, action: Action, now: Circumstances) -> Result<(), Objection> {
        match self.needs(now).find(|&need| self.forbids(need, action, now)) {
            Some(need) => Err(Objection { action, need }),
            None => Ok(()),
        }
    }

    /// Every reason that there is to keep the contents.
    pub fn needs(&self, now: Circumstances) -> impl Iterator<Item = Need> {
        let is_delivered = self.outgoing == Outgoing::Delivered;
        let process = self.last_process();
        let is_disconnected = self.is_in_use() && !now.is_connected && now.is_running;
        let is_kept_by_hook = self.hand_over == Some(Reservation::Always) && self.has_guests();
        let (is_only_copy, has_data) = match self.contents {
            Contents::Received { is_only_copy, .. } => (is_only_copy, is_only_copy),
            Contents::Loaded | Contents::Used(_) => (false, true),
            Contents::Blank | Contents::Wiping | Contents::Arriving(_) => (false, false),
        };
        let is_awaited = is_kept_by_hook || (is_only_copy && self.awaits_guest());
        [
            now.is_connected.then_some(Need::Connected),
            (now.has_sender || now.has_receiver).then_some(Need::Mirroring),
            self.is_unconfirmed().then_some(Need::Unconfirmed),
            self.is_reserved().then_some(Need::Reserved),
            process.filter(|_| is_disconnected).map(Need::Disconnected),
            (is_awaited && !is_delivered).then_some(Need::Awaited),
            (now.is_read_only && now.is_saved_on_exit).then_some(Need::ReadOnlyImage),
            (has_data && !is_delivered).then_some(Need::Data),
        ]
        .into_iter()
        .flatten()
    }

    fn forbids(&self, need: Need, action: Action, now: Circumstances) -> bool {
        use Need::{Awaited, Connected, Data, Mirroring, ReadOnlyImage, Reserved, Unconfirmed};
        match action {
            Action::Receive => true,
            Action::Wipe => need != Data,
            Action::Remove => match need {
                // The image keeps the data, and its note the reservation.
                Reserved | Awaited => !now.is_saved_on_exit,
                ReadOnlyImage | Data => false,
                Connected | Mirroring | Unconfirmed | Need::Disconnected(_) => true,
            },
            Action::RemoveByOwner => matches!(need, Connected | Mirroring | Unconfirmed),
            Action::Stop => match need {
                ReadOnlyImage | Data => false,
                // Part of a mirror's copy is never saved.
                Mirroring => !now.is_saved_on_exit || now.has_receiver,
                _ => !now.is_saved_on_exit,
            },
            Action::Boot(newcomer) => self.forbids_boot(need, newcomer),
        }
    }

    fn forbids_boot(&self, need: Need, newcomer: Option<Process>) -> bool {
        match need {
            // A mirror may begin before the disk's first guest has booted.
            Need::Unconfirmed => {
                self.has_guests()
                    || matches!(self.contents, Contents::Used(_) | Contents::Received { .. })
            }
            Need::Reserved => {
                // A guest that was saved between two drivers comes back looking like a boot.
                let looks_like_a_boot = self.fingerprint().is_some_and(|it| !it.shows_use());
                self.hand_over != Some(Reservation::Always) && !looks_like_a_boot
            }
            // A process with new memory has replaced its own guest.
            Need::Disconnected(process) => !newcomer.is_some_and(|it| it.is(process)),
            _ => false,
        }
    }
}

impl Need {
    /// Whether `--force` overrides it for `action`.
    pub fn yields_to_force(self, action: Action) -> bool {
        match self {
            Self::Connected => action != Action::Receive,
            Self::Mirroring => !matches!(action, Action::Receive | Action::RemoveByOwner),
            Self::Unconfirmed => action != Action::RemoveByOwner,
            Self::ReadOnlyImage => action != Action::Wipe,
            _ => true,
        }
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connected => f.write_str("is in use by a guest: stop that VM"),
            Self::Mirroring => f.write_str("is being copied by a mirror: let that finish"),
            Self::Unconfirmed => f.write_str(
                "holds the data of a guest that may have migrated, and its mirror has not finished: \
                 run `mirror` again",
            ),
            Self::Reserved => f.write_str(
                "is kept for a guest that was saved or handed over: restore that guest",
            ),
            Self::Disconnected(process) => write!(
                f,
                "is in use by a guest that has lost its connection, in process {}: let it \
                 reconnect, or stop that VM",
                process.pid
            ),
            Self::Awaited => {
                f.write_str("is kept for a guest that has yet to come: let that guest run")
            }
            Self::ReadOnlyImage => f.write_str(
                "is read-only, and --save-on-exit would replace its image with the new contents",
            ),
            Self::Data => f.write_str("holds other data: `save` what you need of it"),
        }
    }
}

impl fmt::Display for Objection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { action, need } = *self;
        let way_to_force = match action {
            Action::Wipe if !need.yields_to_force(action) => "To be rid of the disk, use `remove`",
            Action::Receive if !need.yields_to_force(action) => {
                "To destroy the data, run `wipe --force` first"
            }
            Action::Wipe | Action::Remove => "To destroy the data, add --force",
            Action::RemoveByOwner => "To destroy the data, run `remove --force`",
            Action::Receive => "To overwrite the data, give `receive` the flag --force",
            Action::Stop => "To destroy the data, run `stop --discard`",
            Action::Boot(_) => "To give the data up, run `hand-over --cancel`",
        };
        write!(f, "{need}. {way_to_force}")
    }
}
