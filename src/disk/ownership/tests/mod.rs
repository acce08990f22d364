mod format2;
mod gate;
mod histories;

use std::time::Duration;

use Outcome::{Newcomer, Refused, Returning};
use serde_json::json;

use super::Privacy::{Private, Shared, WipedOnDisconnect};
use super::*;
use crate::disk::fingerprint::RingDigest;
use crate::disk::guest::{FileIdentity, RingPlace};

const SHARED_REGION: FileIdentity = file(99, 5);

const fn file(inode: u64, born: u64) -> FileIdentity {
    FileIdentity { device: 1, inode, born: Some(born) }
}

/// A guest that has just booted. Every guest also has [`SHARED_REGION`].
fn booted(pid: u32, memory: FileIdentity) -> Evidence {
    Evidence {
        name: "a guest".into(),
        process: Some(Process { pid, started: Some(100) }),
        files: vec![memory, SHARED_REGION],
        ring: RingPlace { file: memory, offset: 4096 },
        fingerprint: rings(&[0]),
        is_complete: true,
    }
}

fn running(evidence: &Evidence) -> Evidence {
    at(evidence, &[1])
}

/// Rings on which these many requests have been completed.
fn rings(counts: &[u32]) -> Fingerprint {
    let digest = |count: &u32| RingDigest::new(4096, &count.to_le_bytes());
    Fingerprint::of(counts.iter().map(digest).enumerate())
}

fn at(evidence: &Evidence, counts: &[u32]) -> Evidence {
    Evidence { fingerprint: rings(counts), ..evidence.clone() }
}

/// A verdict without its reason.
#[derive(Debug, PartialEq)]
enum Outcome {
    Returning,
    Newcomer,
    Refused,
}

/// No front end is connected, no process runs and no mirror does.
fn quiet(privacy: Privacy) -> Circumstances {
    Circumstances {
        privacy,
        is_read_only: false,
        is_saved_on_exit: false,
        is_connected: false,
        is_running: false,
        has_sender: false,
        has_receiver: false,
    }
}

fn image_of(fingerprint: Fingerprint) -> ImageGuest {
    ImageGuest { fingerprint: Some(fingerprint), ..ImageGuest::default() }
}

fn verdict(state: &Ownership, evidence: &Evidence, privacy: Privacy) -> Verdict {
    state.judge(evidence, quiet(privacy))
}

fn outcome(state: &Ownership, evidence: &Evidence, privacy: Privacy) -> Outcome {
    match verdict(state, evidence, privacy) {
        Verdict::Returning => Returning,
        Verdict::Newcomer => Newcomer,
        Verdict::Refused(_) => Refused,
        other => panic!("{other:?}, though no rings have stopped"),
    }
}

fn with_ring(evidence: &Evidence, file: FileIdentity, offset: u64) -> Evidence {
    Evidence { ring: RingPlace { file, offset }, ..evidence.clone() }
}

fn after(events: &[Event<'_>]) -> Ownership {
    events.iter().fold(Ownership::default(), |state, event| state.after(*event))
}

#[test]
fn each_history_gives_each_guest_its_verdict() {
    use Event::{Disproved, Joins, WipeBegins, WipeEnds, Writes};
    let a = booted(10, file(1, 5));
    let b = booted(20, file(2, 5));
    let a_rebooted = with_ring(&a, file(1, 5), 8192);
    let a_in_shared = with_ring(&a, SHARED_REGION, 0);
    let b_in_shared = with_ring(&b, SHARED_REGION, 0);
    let a_hidden = Evidence { process: None, ..a.clone() };
    let b_hidden = Evidence { process: None, ..b.clone() };
    let same_inode = booted(10, file(1, 6));
    let same_file = booted(30, file(1, 5));
    let same_pid = Evidence { process: Some(Process { pid: 10, started: Some(200) }), ..a.clone() };
    let a_wrote = [Joins(&a), Writes(a.guest())];
    let then = |more: &[Event<'_>]| more.iter().fold(after(&a_wrote), |it, event| it.after(*event));
    #[rustfmt::skip]
    let table = [
        // What happened, the state, who comes, and the verdicts of a shared and a private disk.
        ("a new disk", after(&[]), a.clone(), Newcomer, Newcomer),
        ("a lost disk", after(&[]), running(&a), Refused, Refused),
        ("A returns", then(&[]), running(&a), Returning, Returning),
        ("A rebooted meanwhile", then(&[]), a_rebooted, Returning, Returning),
        ("A moved its rings to another file", then(&[]), running(&a_in_shared), Returning, Returning),
        ("B boots", then(&[]), b.clone(), Newcomer, Newcomer),
        ("B was running elsewhere", then(&[]), running(&b), Refused, Refused),
        ("a new file has A's inode", then(&[]), same_inode, Newcomer, Newcomer),
        ("a new process has A's id", then(&[]), same_pid, Returning, Newcomer),
        ("a new process has A's memory", then(&[]), running(&same_file), Returning, Refused),
        ("it has another part of A's file", then(&[]), running(&with_ring(&same_file, file(1, 5), 1 << 30)), Refused, Refused),
        ("B forges rings in shared memory", then(&[]), running(&b_in_shared), Refused, Refused),
        ("and A's lie there too", after(&[Joins(&a_in_shared)]), running(&b_in_shared), Returning, Refused),
        ("A's process is hidden", after(&[Joins(&a_hidden)]), running(&a_hidden), Returning, Returning),
        ("and so is B's", after(&[Joins(&a_hidden)]), running(&b_hidden), Refused, Refused),
        ("only the newcomer is hidden", then(&[]), running(&a_hidden), Returning, Refused),
        ("B has only read", then(&[Joins(&b)]), running(&a), Returning, Returning),
        ("B has written", then(&[Joins(&b), Writes(b.guest())]), running(&a), Refused, Refused),
        ("and A has rebooted", then(&[Joins(&b), Writes(b.guest())]), a.clone(), Newcomer, Newcomer),
        ("A wrote after B had read", then(&[Joins(&b), Writes(a.guest())]), running(&b), Refused, Refused),
        ("A was disproved", then(&[Disproved(&a)]), running(&a), Refused, Refused),
        ("a wipe has begun", then(&[WipeBegins]), running(&a), Refused, Refused),
        ("nobody joins it", then(&[WipeBegins, Joins(&a)]), running(&a), Refused, Refused),
        ("a wipe has ended", then(&[WipeBegins, WipeEnds]), running(&a), Refused, Refused),
    ];
    for (what, state, evidence, shared, private) in table {
        let verdicts = [Shared, Private].map(|privacy| outcome(&state, &evidence, privacy));
        assert_eq!(verdicts, [shared, private], "{what}");
    }
}

#[test]
fn a_stopped_guest_is_known_by_its_rings_and_a_refusal_gives_the_reason() {
    use Event::*;
    use Refusal::*;
    use Verdict::{Matching, Newcomer, Refused, Returning, Undecided};
    let a = booted(10, file(1, 5));
    let b = booted(20, file(2, 5));
    let now = rings(&[0, 7]);
    let stop = Stops { at: now, is_migrating: false };
    let patience = Duration::from_secs(5);
    let transfer = Transfer { id: 1, patience, is_private: false };
    let image = Loaded(Some(image_of(now)));
    let stopped =
        |more: &[Event<'_>]| after(&[&[Joins(&a), Writes(a.guest()), stop], more].concat());
    let so_far = |evidence: Evidence| Evidence { is_complete: false, ..evidence };
    let early = Refused(MirrorUnfinished(patience));
    let needed = |need| Refused(Needed(Objection { action: Action::Boot(b.process), need }));
    let saved = |more: &[Event<'_>]| {
        let stop = Stops { at: now, is_migrating: true };
        after(&[&[Joins(&a), Writes(a.guest()), stop, Leaves], more].concat())
    };
    #[rustfmt::skip]
    let table = [
        ("A was paused", stopped(&[]), so_far(at(&a, &[0, 7])), Matching, Matching),
        ("A has shown one ring", stopped(&[]), so_far(at(&a, &[0])), Undecided, Undecided),
        ("A has reset", stopped(&[]), so_far(at(&a, &[0, 0])), Returning, Returning),
        ("A was rewound", stopped(&[]), at(&a, &[0, 6]), Refused(Rewound), Refused(Rewound)),
        ("its stop is told twice", stopped(&[Stops { at: rings(&[0, 6]), is_migrating: false }]), at(&a, &[0, 6]), Refused(Rewound), Refused(Rewound)),
        ("A has another ring's count", stopped(&[]), at(&a, &[7, 0]), Refused(Rewound), Refused(Rewound)),
        ("A is now B", stopped(&[Leaves]), at(&b, &[0, 7]), Matching, Refused(Unannounced)),
        ("as was announced", stopped(&[Announced(Reservation::Once), Leaves]), at(&b, &[0, 7]), Matching, Matching),
        ("B is an earlier A", stopped(&[Leaves]), at(&b, &[0, 6]), Refused(Overwritten), Refused(Overwritten)),
        ("A's disk was wiped", stopped(&[WipeBegins, WipeEnds]), at(&b, &[0, 7]), Refused(Blank(Shared)), Refused(Blank(WipedOnDisconnect))),
        ("A's data is owed", stopped(&[SendingBegins, Leaves]), b.clone(), needed(Need::Unconfirmed), needed(Need::Unconfirmed)),
        ("A was saved, and is now B", saved(&[]), at(&b, &[0, 7]), Matching, Matching),
        ("A was saved, and B boots", saved(&[]), b.clone(), needed(Need::Reserved), needed(Need::Reserved)),
        ("A was given up", saved(&[ClaimsGivenUp { is_connected: false }]), b.clone(), Newcomer, Newcomer),
        ("and was delivered", stopped(&[SendingBegins, Leaves, Delivered]), b.clone(), Newcomer, Newcomer),
        ("its image", after(&[image]), at(&b, &[0, 7]), Matching, Matching),
        ("an older image", after(&[image]), at(&b, &[0, 8]), Refused(ImageOfAnotherMoment), Refused(ImageOfAnotherMoment)),
        ("a bare image", after(&[Loaded(None)]), at(&b, &[0, 7]), Refused(ImageOfNoGuest), Refused(ImageOfNoGuest)),
        ("a mirror has begun", stopped(&[Leaves, Receives(transfer)]), at(&a, &[0, 7]), early, early),
        ("it is sealed", after(&[Receives(transfer), Sealed(Some(now))]), at(&b, &[0, 7]), Matching, Matching),
        ("for an earlier pause", after(&[Receives(transfer), Sealed(Some(now))]), at(&b, &[0, 8]), early, early),
        ("for unused rings", after(&[Receives(transfer), Sealed(Some(rings(&[0])))]), so_far(b.clone()), Newcomer, Newcomer),
        ("and open again", after(&[Receives(transfer), Sealed(Some(now)), Receives(transfer)]), at(&b, &[0, 7]), early, early),
        ("a seal after a wipe", after(&[Receives(transfer), WipeBegins, WipeEnds, Sealed(Some(now))]), at(&b, &[0, 7]), Refused(Blank(Shared)), Refused(Blank(WipedOnDisconnect))),
    ];
    for (what, state, evidence, shared, private) in table {
        let verdicts =
            [Shared, WipedOnDisconnect].map(|privacy| verdict(&state, &evidence, privacy));
        assert_eq!(verdicts, [shared, private], "{what}");
    }
    let receiving = after(&[Receives(transfer)]);
    assert_eq!(receiving.judge(&b, Circumstances { has_receiver: true, ..quiet(Shared) }), early);
    assert_eq!(verdict(&receiving, &b, Shared), Newcomer);
    assert!(receiving.needs_wipe(Shared));
    assert_eq!(verdict(&stopped(&[Leaves]), &at(&b, &[0, 7]), Private), Matching);
    let sealed = receiving.after(Sealed(Some(now)));
    assert_eq!(sealed.after(Joins(&at(&b, &[0, 7]))).received(), Some(now));
    assert_eq!(sealed.after(Joins(&b)).received(), None);
}

/// Images and other hosts hold fingerprints that earlier releases have made.
#[test]
fn a_fingerprint_is_the_same_in_every_release() {
    let stored = json!({"rings": 2, "digest": 0xc5ee_75c4_8dfc_e2fb_u64});
    assert_eq!(serde_json::to_value(rings(&[0, 7])).unwrap(), stored);
}

#[test]
fn a_newcomer_finds_a_private_disk_wiped_and_no_disk_half_wiped() {
    use Event::{Disproved, Joins, WipeBegins, WipeEnds, Writes};
    let a = booted(10, file(1, 5));
    let private_image = ImageGuest { is_private: true, ..ImageGuest::default() };
    for (events, shared, private) in [
        (&[][..], false, false),
        (&[Joins(&a)], false, false),
        (&[Joins(&a), Writes(a.guest())], false, true),
        (&[Event::Loaded(Some(private_image)), Joins(&a), Writes(a.guest())], true, true),
        (&[Event::Loaded(Some(private_image)), WipeBegins, WipeEnds], false, false),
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
fn guests_of_format_1_are_known_until_another_writes_and_a_younger_file_is_not() {
    let state =
        Ownership::from_format_1(json!({"files": [[1, 1], [1, 99]], "wiping": false})).unwrap();
    let a = running(&booted(10, file(1, 5)));
    let b = booted(20, file(2, 5));
    assert_eq!(outcome(&state, &a, WipedOnDisconnect), Returning);
    assert_eq!(outcome(&state, &booted(10, file(1, u64::MAX)), WipedOnDisconnect), Newcomer);
    assert_eq!(outcome(&state.after(Event::Writes(b.guest())), &a, Shared), Refused);
    assert_eq!(
        outcome(&state, &running(&with_ring(&b, SHARED_REGION, 0)), WipedOnDisconnect),
        Refused
    );
    let later = Some(Process { pid: 30, started: Some(u64::MAX) });
    assert_eq!(
        outcome(&state, &Evidence { process: later, ..a.clone() }, WipedOnDisconnect),
        Refused
    );
    assert!(state.needs_wipe(WipedOnDisconnect));
    assert!(Ownership::from_format_1(json!({"files": [], "wiping": true})).unwrap().is_wiping());
}

#[test]
fn the_longest_list_fits_in_a_message_to_the_parent() {
    let mut state = Ownership::default();
    for number in 0..2 * MOST_GUESTS as u64 {
        let evidence = booted(u32::MAX, file(u64::MAX - number, u64::MAX));
        let stop = Event::Stops { at: rings(&[u32::MAX; 64]), is_migrating: true };
        state = state.after(Event::Joins(&evidence)).after(stop);
    }
    assert_eq!(state.guests.len(), MOST_GUESTS);
    assert!(serde_json::to_vec(&state).unwrap().len() < 64 << 10);
}
