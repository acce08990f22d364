use std::time::Duration;

use fastrand::Rng;
use serde_json::json;

pub use super::Event::{self, *};
pub use super::Privacy::{self, Private, Shared, WipedOnDisconnect};
use super::Verdict::{Matching, Newcomer, Refused, Returning, Undecided};
pub use super::state::{MAX_GUESTS, Ownership};
pub use super::*;
use crate::disk::guest::{
    FileIdentity, Fingerprint, ObservedGuest, Process, RingDigest, RingPlace,
};

/// Linux gives out no process id that is this high.
const NO_SUCH_PID: u32 = 1 << 23;
pub const SHARED_REGION: FileIdentity = file(99, 5);
pub const MIRROR: IncomingMirror =
    IncomingMirror { id: 1, timeout: Duration::from_secs(5), is_private: false };

pub const fn file(inode: u64, born: u64) -> FileIdentity {
    FileIdentity { device: 1, inode, born: Some(born) }
}

/// A guest that has just booted, in a process that the rules take to have ended. Every guest also
/// has [`SHARED_REGION`].
pub fn booted(pid: u32, memory: FileIdentity) -> ObservedGuest {
    ObservedGuest {
        name: "a guest".into(),
        process: Some(Process { pid: NO_SUCH_PID + pid, started: Some(100) }),
        files: vec![memory, SHARED_REGION],
        ring: RingPlace { file: memory, offset: 4096 },
        fingerprint: rings(&[0]),
        is_complete: true,
    }
}

/// Returns the guests A and B, and where A's rings stop.
pub fn cast() -> (ObservedGuest, ObservedGuest, Fingerprint) {
    (booted(10, file(1, 5)), booted(20, file(2, 5)), rings(&[0, 7]))
}

/// Rings on which these many requests have been completed.
fn rings(counts: &[u32]) -> Fingerprint {
    let digest = |count: &u32| RingDigest::new(4096, &count.to_le_bytes());
    Fingerprint::of(counts.iter().map(digest).enumerate())
}

pub fn at(guest: &ObservedGuest, counts: &[u32]) -> ObservedGuest {
    ObservedGuest { fingerprint: rings(counts), ..guest.clone() }
}

pub fn running(guest: &ObservedGuest) -> ObservedGuest {
    at(guest, &[1])
}

pub fn with_ring(guest: &ObservedGuest, file: FileIdentity, offset: u64) -> ObservedGuest {
    ObservedGuest { ring: RingPlace { file, offset }, ..guest.clone() }
}

pub fn image_of(fingerprint: Fingerprint) -> ImageGuest {
    ImageGuest { fingerprint: Some(fingerprint), ..ImageGuest::default() }
}

pub fn after(events: &[Event<'_>]) -> Ownership {
    events.iter().fold(Ownership::default(), |state, event| state.after(*event))
}

/// The state after guest A has written, and `more` has happened.
pub fn wrote(more: &[Event<'_>]) -> Ownership {
    let (a, ..) = cast();
    after(&[&[Joins(&a), Writes(a.guest())], more].concat())
}

/// The verdict while no front end is connected, and no mirror runs.
fn verdict(state: &Ownership, guest: &ObservedGuest, privacy: Privacy) -> Verdict {
    state.judge(guest, Circumstances { privacy, ..Circumstances::default() })
}

/// The verdict without its reason.
pub fn outcome(state: &Ownership, guest: &ObservedGuest, privacy: Privacy) -> &'static str {
    match verdict(state, guest, privacy) {
        Returning => "back",
        Newcomer => "new",
        Refused(_) => "refused",
        other => panic!("{other:?}, though no rings have stopped"),
    }
}

#[test]
fn each_action_is_refused_exactly_where_it_would_lose_data() {
    use Action::*;
    let (a, b, now) = cast();
    let [stop, save] = [false, true].map(|is_migrating| Stops { at: now, is_migrating });
    let living = ObservedGuest { process: Process::with_id(std::process::id()), ..a.clone() };
    let alive = |more: &[_]| after(&[&[Joins(&living), Writes(living.guest())], more].concat());
    let committed = |more: &[_]| after(&[&[Receives(MIRROR), Committed(Some(now))], more].concat());
    let given_up = Released { is_connected: false };
    let reserved_image = ImageGuest { is_reserved: true, ..image_of(now) };
    let idle = Circumstances::default();
    let connected = Circumstances { is_connected: true, ..idle };
    let sending = Circumstances { has_sender: true, ..idle };
    let receiving = Circumstances { has_receiver: true, ..idle };
    let read_only = Circumstances { is_read_only: true, ..idle };
    // The letters are the actions that are refused: Wipe, Remove, remove by Owner, receiVe, Stop
    // and Boot. The second set is for a disk with --save-on-exit.
    #[rustfmt::skip]
    let table = [
        ("blank", after(&[]), idle, "", ""),
        ("only read", after(&[Joins(&a), stop, Leaves]), idle, "", ""),
        ("half wiped", wrote(&[WipeBegins]), idle, "", ""),
        ("an image", after(&[Loaded(Some(image_of(now)))]), idle, "V", "V"),
        ("a read-only image", after(&[Loaded(None)]), read_only, "V", "WV"),
        ("a saved guest's image", after(&[Loaded(Some(reserved_image))]), idle, "WRVSB", "WVB"),
        ("connected", wrote(&[]), connected, "WROVS", "WROV"),
        ("paused", wrote(&[stop]), connected, "WROVS", "WROV"),
        ("disconnected", alive(&[stop]), idle, "WRVSB", "WRVB"),
        ("disconnected, and given up", alive(&[stop, given_up]), idle, "V", "V"),
        ("disconnected, and ended", wrote(&[stop]), idle, "V", "V"),
        ("left", wrote(&[stop, Leaves]), idle, "V", "V"),
        ("saved", wrote(&[save, Leaves]), idle, "WRVSB", "WVB"),
        ("saved, and back", wrote(&[save, Leaves, Joins(&a), stop, Leaves]), idle, "V", "V"),
        ("saved, and given up", wrote(&[save, Leaves, given_up]), idle, "V", "V"),
        ("saved between two drivers", wrote(&[Stops { at: rings(&[0]), is_migrating: true }, Leaves]), idle, "WRVS", "WV"),
        ("reserved", wrote(&[Reserves(Reservation::Once), stop, Leaves]), idle, "WRVSB", "WVB"),
        ("a hook's new disk", after(&[Reserves(Reservation::Always)]), idle, "", ""),
        ("kept by a hook", wrote(&[Reserves(Reservation::Always), save, Leaves]), idle, "WRVS", "WV"),
        ("mirrored before any guest", after(&[SendingBegins]), sending, "WROVS", "WROV"),
        ("being mirrored", wrote(&[SendingBegins, save, Leaves]), sending, "WROVSB", "WROVB"),
        ("unconfirmed", wrote(&[SendingBegins, stop, Leaves]), idle, "WROVSB", "WROVB"),
        ("delivered", wrote(&[SendingBegins, save, Leaves, Delivered]), idle, "", ""),
        ("delivered, and used again", wrote(&[SendingBegins, Leaves, Delivered, Joins(&a), Leaves]), idle, "V", "V"),
        ("being received", after(&[Receives(MIRROR)]), receiving, "WROVS", "WROVS"),
        ("received in part", after(&[Receives(MIRROR)]), idle, "", ""),
        ("committed, and still at the source", committed(&[]), idle, "", ""),
        ("received", committed(&[ReceivingEnds { is_reserved: false }]), idle, "WRVS", "WV"),
        ("received for a saved guest", committed(&[ReceivingEnds { is_reserved: true }]), idle, "WRVSB", "WVB"),
    ];
    let actions = [Wipe, Remove, RemoveByOwner, Receive, Stop, Boot(b.process)];
    for (what, state, circumstances, unsaved, saved) in table {
        let refused = [false, true].map(|is_saved_on_exit| {
            let now = Circumstances { is_saved_on_exit, ..circumstances };
            let refuses = |(_, action): &(char, _)| state.may(*action, Force::No, now).is_err();
            "WROVSB".chars().zip(actions).filter(refuses).map(|it| it.0).collect::<String>()
        });
        assert_eq!(refused, [unsaved, saved], "{what}");
    }
    assert_eq!(alive(&[stop]).may(Boot(living.process), Force::No, idle), Ok(()));
}

#[test]
fn each_history_gives_each_guest_its_verdict() {
    let (a, b, _) = cast();
    let a_rebooted = with_ring(&a, file(1, 5), 8192);
    let [a_in_shared, b_in_shared] = [&a, &b].map(|it| with_ring(it, SHARED_REGION, 0));
    let [a_hidden, b_hidden] = [&a, &b].map(|it| ObservedGuest { process: None, ..it.clone() });
    let same_inode = booted(10, file(1, 6));
    let same_file = booted(30, file(1, 5));
    let process = a.process.map(|process| Process { started: Some(200), ..process });
    let same_pid = ObservedGuest { process, ..a.clone() };
    #[rustfmt::skip]
    let table = [
        // What happened, the state, who comes, and the verdicts of a shared and a private disk.
        ("a new disk", after(&[]), a.clone(), "new", "new"),
        ("a lost disk", after(&[]), running(&a), "refused", "refused"),
        ("A returns", wrote(&[]), running(&a), "back", "back"),
        ("A rebooted meanwhile", wrote(&[]), a_rebooted, "back", "back"),
        ("A moved its rings to another file", wrote(&[]), running(&a_in_shared), "back", "back"),
        ("B boots", wrote(&[]), b.clone(), "new", "new"),
        ("B was running elsewhere", wrote(&[]), running(&b), "refused", "refused"),
        ("a new file has A's inode", wrote(&[]), same_inode, "new", "new"),
        ("a new process has A's id", wrote(&[]), same_pid, "back", "new"),
        ("a new process has A's memory", wrote(&[]), running(&same_file), "back", "refused"),
        ("it has another part of A's file", wrote(&[]), running(&with_ring(&same_file, file(1, 5), 1 << 30)), "refused", "refused"),
        ("B forges rings in shared memory", wrote(&[]), running(&b_in_shared), "refused", "refused"),
        ("and A's lie there too", after(&[Joins(&a_in_shared)]), running(&b_in_shared), "back", "refused"),
        ("A's process is hidden", after(&[Joins(&a_hidden)]), running(&a_hidden), "back", "back"),
        ("and so is B's", after(&[Joins(&a_hidden)]), running(&b_hidden), "refused", "refused"),
        ("only the newcomer is hidden", wrote(&[]), running(&a_hidden), "back", "refused"),
        ("B has only read", wrote(&[Joins(&b)]), running(&a), "back", "back"),
        ("B has written", wrote(&[Joins(&b), Writes(b.guest())]), running(&a), "refused", "refused"),
        ("and A has rebooted", wrote(&[Joins(&b), Writes(b.guest())]), a.clone(), "new", "new"),
        ("A wrote after B had read", wrote(&[Joins(&b), Writes(a.guest())]), running(&b), "refused", "refused"),
        ("A was disproved", wrote(&[Disproved(&a)]), running(&a), "refused", "refused"),
        ("a wipe has begun", wrote(&[WipeBegins]), running(&a), "refused", "refused"),
        ("nobody joins it", wrote(&[WipeBegins, Joins(&a)]), running(&a), "refused", "refused"),
        ("a wipe has ended", wrote(&[WipeBegins, WipeEnds]), running(&a), "refused", "refused"),
    ];
    for (what, state, guest, shared, private) in table {
        let verdicts = [Shared, Private].map(|privacy| outcome(&state, &guest, privacy));
        assert_eq!(verdicts, [shared, private], "{what}");
    }
}

#[test]
fn a_stopped_guest_is_known_by_its_rings_and_a_refusal_gives_the_reason() {
    use Refusal::*;
    let (a, b, now) = cast();
    let [stop, save] = [false, true].map(|is_migrating| Stops { at: now, is_migrating });
    let stopped = |more: &[_]| wrote(&[&[stop], more].concat());
    let saved = |more: &[_]| wrote(&[&[save, Leaves], more].concat());
    let image = Loaded(Some(image_of(now)));
    let so_far = |guest| ObservedGuest { is_complete: false, ..guest };
    let early = Refused(MirrorUnfinished(MIRROR.timeout));
    let needed = |need| Refused(Needed(Objection { action: Action::Boot(b.process), need }));
    #[rustfmt::skip]
    let table = [
        ("A was paused", stopped(&[]), so_far(at(&a, &[0, 7])), Matching, Matching),
        ("A has shown one ring", stopped(&[]), so_far(at(&a, &[0])), Undecided, Undecided),
        ("A has reset", stopped(&[]), so_far(at(&a, &[0, 0])), Returning, Returning),
        ("A was rewound", stopped(&[]), at(&a, &[0, 6]), Refused(Rewound), Refused(Rewound)),
        ("its stop is told twice", stopped(&[Stops { at: rings(&[0, 6]), is_migrating: false }]), at(&a, &[0, 6]), Refused(Rewound), Refused(Rewound)),
        ("A has another ring's count", stopped(&[]), at(&a, &[7, 0]), Refused(Rewound), Refused(Rewound)),
        ("A is now B", stopped(&[Leaves]), at(&b, &[0, 7]), Matching, Refused(Unannounced)),
        ("as was announced", stopped(&[Reserves(Reservation::Once), Leaves]), at(&b, &[0, 7]), Matching, Matching),
        ("B is an earlier A", stopped(&[Leaves]), at(&b, &[0, 6]), Refused(Overwritten), Refused(Overwritten)),
        ("A's disk was wiped", stopped(&[WipeBegins, WipeEnds]), at(&b, &[0, 7]), Refused(Blank(Shared)), Refused(Blank(WipedOnDisconnect))),
        ("A's data is unconfirmed", stopped(&[SendingBegins, Leaves]), b.clone(), needed(Need::Unconfirmed), needed(Need::Unconfirmed)),
        ("A was saved, and is now B", saved(&[]), at(&b, &[0, 7]), Matching, Matching),
        ("A was saved, and B boots", saved(&[]), b.clone(), needed(Need::Reserved), needed(Need::Reserved)),
        ("A was given up", saved(&[Released { is_connected: false }]), b.clone(), Newcomer, Newcomer),
        ("and was delivered", stopped(&[SendingBegins, Leaves, Delivered]), b.clone(), Newcomer, Newcomer),
        ("its image", after(&[image]), at(&b, &[0, 7]), Matching, Matching),
        ("an older image", after(&[image]), at(&b, &[0, 8]), Refused(ImageOfAnotherMoment), Refused(ImageOfAnotherMoment)),
        ("a bare image", after(&[Loaded(None)]), at(&b, &[0, 7]), Refused(ImageOfNoGuest), Refused(ImageOfNoGuest)),
        ("a mirror has begun", stopped(&[Leaves, Receives(MIRROR)]), at(&a, &[0, 7]), early, early),
        ("it is committed", after(&[Receives(MIRROR), Committed(Some(now))]), at(&b, &[0, 7]), Matching, Matching),
        ("for an earlier pause", after(&[Receives(MIRROR), Committed(Some(now))]), at(&b, &[0, 8]), early, early),
        ("for unused rings", after(&[Receives(MIRROR), Committed(Some(rings(&[0])))]), so_far(b.clone()), Newcomer, Newcomer),
        ("and open again", after(&[Receives(MIRROR), Committed(Some(now)), Receives(MIRROR)]), at(&b, &[0, 7]), early, early),
        ("a commit after a wipe", after(&[Receives(MIRROR), WipeBegins, WipeEnds, Committed(Some(now))]), at(&b, &[0, 7]), Refused(Blank(Shared)), Refused(Blank(WipedOnDisconnect))),
    ];
    for (what, state, guest, shared, private) in table {
        let verdicts = [Shared, WipedOnDisconnect].map(|privacy| verdict(&state, &guest, privacy));
        assert_eq!(verdicts, [shared, private], "{what}");
    }
    let receiving = after(&[Receives(MIRROR)]);
    assert_eq!(receiving.judge(&b, Circumstances { has_receiver: true, ..<_>::default() }), early);
    assert_eq!(verdict(&receiving, &b, Shared), Newcomer);
    assert!(receiving.needs_wipe(Shared));
    assert_eq!(verdict(&stopped(&[Leaves]), &at(&b, &[0, 7]), Private), Matching);
    let committed = receiving.after(Committed(Some(now)));
    assert_eq!(committed.after(Joins(&at(&b, &[0, 7]))).committed(), Some(now));
    assert_eq!(committed.after(Joins(&b)).committed(), None);
}

/// Images and other hosts hold fingerprints that earlier releases have made.
#[test]
fn a_fingerprint_is_the_same_in_every_release() {
    let stored = json!({"rings": 2, "digest": 0xc5ee_75c4_8dfc_e2fb_u64});
    assert_eq!(serde_json::to_value(rings(&[0, 7])).unwrap(), stored);
}

#[test]
fn a_newcomer_finds_a_private_disk_wiped_and_no_disk_half_wiped() {
    let (a, ..) = cast();
    let private_image = ImageGuest { is_private: true, ..ImageGuest::default() };
    for (events, shared, private) in [
        (&[][..], false, false),
        (&[Joins(&a)], false, false),
        (&[Joins(&a), Writes(a.guest())], false, true),
        (&[Loaded(Some(private_image)), Joins(&a), Writes(a.guest())], true, true),
        (&[Loaded(Some(private_image)), WipeBegins, WipeEnds], false, false),
        (&[Joins(&a), Writes(a.guest()), Disproved(&a)], false, true),
        (&[Joins(&a), WipeBegins], true, true),
        (&[WipeBegins, Joins(&a), Writes(a.guest())], true, true),
        (&[Joins(&a), WipeBegins, WipeEnds], false, false),
    ] {
        let needs = [Shared, Private].map(|privacy| after(events).needs_wipe(privacy));
        assert_eq!(needs, [shared, private], "{events:?}");
    }
}

#[test]
fn the_longest_list_fits_in_a_message_to_the_parent() {
    let mut state = Ownership::default();
    for number in 0..2 * MAX_GUESTS as u64 {
        let seen = booted(u32::MAX - NO_SUCH_PID, file(u64::MAX - number, u64::MAX));
        let stop = Stops { at: rings(&[u32::MAX; 64]), is_migrating: true };
        state = state.after(Joins(&seen)).after(stop);
    }
    assert_eq!(state.guests.len(), MAX_GUESTS);
    assert!(serde_json::to_vec(&state).unwrap().len() < 64 << 10);
}

/// A model for random histories. It numbers each state of the contents.
#[derive(Default)]
struct World {
    random: Rng,
    privacy: Privacy,
    state: Ownership,
    contents: u32,
    /// The states of the contents that hold a guest's data.
    written: Vec<u32>,
    /// Guests whose rings have stopped, or snapshots of them, with the state that each saw.
    copies: Vec<(ObservedGuest, u32)>,
    /// The copy that the disk has to serve, if it comes in its own process or as announced.
    entitled: Option<usize>,
    numbers: u32,
}

impl World {
    fn new_number(&mut self) -> u32 {
        self.numbers += 1;
        self.numbers
    }

    fn new_process(&mut self) -> ObservedGuest {
        booted(self.new_number(), file(1000 + u64::from(self.numbers), 5))
    }

    /// Each event is followed by a kill, which leaves only the record.
    fn apply(&mut self, event: Event<'_>) {
        let record = serde_json::to_value(self.state.after(event)).unwrap();
        self.state = serde_json::from_value(record).unwrap();
    }

    fn wipe(&mut self) {
        self.apply(WipeBegins);
        self.contents = self.new_number();
        self.entitled = None;
        self.apply(WipeEnds);
    }

    /// Serves a guest for a while, until its rings stop and perhaps its front end leaves.
    fn serve(&mut self, seen: &ObservedGuest) {
        self.apply(Joins(seen));
        if self.random.bool() {
            self.apply(Writes(seen.guest()));
            self.contents = self.new_number();
            self.written.push(self.contents);
        }
        let seen = at(seen, &[0, self.new_number()]);
        self.apply(Stops { at: seen.fingerprint, is_migrating: false });
        self.entitled = Some(self.copies.len());
        self.copies.push((seen, self.contents));
        if self.random.bool() {
            self.apply(Reserves(Reservation::Once));
        }
        if self.random.bool() {
            self.apply(Leaves);
            if self.state.is_abandoned(self.privacy) {
                self.wipe();
            }
        }
    }

    fn boot(&mut self) {
        let seen = self.new_process();
        let is_kept = self.state.is_unconfirmed() || self.state.is_reserved();
        match verdict(&self.state, &seen, self.privacy) {
            Newcomer => assert!(!is_kept || self.entitled.is_none()),
            Refused(Refusal::Needed(_)) => return assert!(is_kept),
            other => panic!("{other:?}"),
        }
        if self.state.needs_wipe(self.privacy) {
            self.wipe();
        }
        let is_anothers = self.written.contains(&self.contents);
        assert!(self.privacy == Shared || !is_anothers, "a private disk shows another's data");
        self.serve(&seen);
    }

    fn pick(&mut self) -> usize {
        let any = self.random.usize(..self.copies.len());
        self.entitled.filter(|_| self.random.bool()).unwrap_or(any)
    }

    fn come_back(&mut self) {
        let index = self.pick();
        let (mut seen, saw) = self.copies[index].clone();
        let has_moved = self.random.bool();
        if has_moved {
            seen = ObservedGuest { fingerprint: seen.fingerprint, ..self.new_process() };
        }
        if verdict(&self.state, &seen, self.privacy).serves() {
            assert_eq!(saw, self.contents, "a guest is served by contents that it has not seen");
            self.serve(&seen);
        } else {
            let is_expected = self.state.reservation.is_some() || self.state.awaits_guest();
            let may_be_refused = has_moved && self.privacy == WipedOnDisconnect && !is_expected;
            assert!(self.entitled != Some(index) || may_be_refused, "a guest has lost its data");
        }
    }

    /// Replaces the contents with some copy's, by an image or a mirror that may break off.
    fn bring(&mut self) {
        let index = self.pick();
        let (ObservedGuest { fingerprint, .. }, saw) = self.copies[index];
        if self.random.bool() {
            self.state = Ownership::default();
            let is_private = self.privacy != Shared;
            self.apply(Loaded(Some(ImageGuest { is_private, ..image_of(fingerprint) })));
        } else {
            self.apply(Receives(MIRROR));
            self.contents = self.new_number();
            self.entitled = None;
            if self.random.bool() {
                return;
            }
            self.apply(Committed(Some(fingerprint)));
        }
        self.contents = saw;
        self.entitled = Some(index);
    }
}

#[test]
fn a_running_guest_is_served_by_what_it_last_saw_and_by_nothing_else() {
    for seed in 0..300 {
        println!("seed {seed}");
        let privacy = [Shared, Private, WipedOnDisconnect][seed as usize % 3];
        let mut world = World { random: Rng::with_seed(seed), privacy, ..World::default() };
        world.boot();
        for _ in 0..60 {
            match world.random.u8(..12) {
                0 => world.wipe(),
                1 | 2 => world.boot(),
                3 => world.bring(),
                4 if world.state.is_in_use() => world.apply(SendingBegins),
                5 => world.apply(Released { is_connected: false }),
                _ => world.come_back(),
            }
        }
    }
}
