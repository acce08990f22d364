//! A disk's contents remember their guest, which is served only by what it last saw.
//!
//! These use the scripted front end, and `saving` has real ones. Its process is always the same, so
//! it is new memory that makes a restored guest a stranger.

use std::fs;
use std::os::unix::fs::FileExt;

use crate::support::front::*;
use crate::support::mirror::Mirror;
use crate::support::ring::{indirect, readable, writable};
use crate::support::*;

/// A guest with three rings. It uses only the last two, so the first says nothing about it.
fn guest_on(daemon: &Daemon) -> Front {
    let mut front = Front::with_queues(&daemon.socket(), 3);
    put(&mut front, 1, 1);
    put(&mut front, 2, 1);
    front
}

fn put(front: &mut Front, queue: usize, byte: u8) {
    front.memory.fill(DATA, 4096, byte);
    front.run(queue, &front.chain(OUT, 0, &[readable(DATA, 4096)])).unwrap();
}

/// Pauses the guest, and takes a snapshot.
fn saved(front: &Front) -> Snapshot {
    front.stop_rings();
    front.snapshot()
}

/// Starts the rings with a read waiting on the first, and returns the byte that it gets.
fn first_read(front: &mut Front) -> Result<u8, u8> {
    front.memory.fill(DATA, 4096, 0xee);
    let chain = front.chain(IN, 0, &[writable(DATA, 4096)]);
    front.submit(0, &chain);
    front.start().unwrap();
    front.wait(0);
    let byte = front.memory.read(DATA, 1)[0];
    assert!(front.status().is_ok() || byte == 0xee, "a read failed, and brought data");
    front.status().map(|()| byte)
}

#[track_caller]
fn assert_refused(daemon: &Daemon, front: &mut Front, why: &str) {
    assert_eq!(first_read(front), Err(IOERR));
    assert_eq!(front.write(0, &[9; 512]), Err(IOERR));
    assert_contains(daemon.log().rsplit_once("is refused").unwrap().1, why);
}

#[test]
fn a_running_guest_carries_on_after_a_stop_and_a_start_of_a_disk_that_is_saved_on_exit() {
    let mut daemon = Daemon::start("--size 8M --device sim:0 --save-on-exit image");
    let mut front = Front::with_queues(&daemon.socket(), 3);
    let mut model = Model::filled(&mut front, 1);
    for _ in 0..2 {
        model.rounds(&mut front, 3);
        // The first start has no guest, and must pass the note on.
        daemon = daemon.finish().start().finish().start();
        daemon.replace_child();
        model.check_all(&mut front);
    }
    assert!(!daemon.log().contains("refused"));
    let contents = front.read(0, 8 * MIB).unwrap();
    assert!(daemon.stop().success());
    assert!(fs::read(daemon.path("image")).unwrap() == contents, "the image is raw");
}

#[test]
#[ignore = "slow"]
fn only_the_image_of_the_guests_own_moment_serves_it() {
    let daemon = Daemon::start("--size 8M --device ram --save-on-exit image");
    let mut front = guest_on(&daemon);
    let path = |name: &str| daemon.path(name);
    let [image, note] = ["image", "image.guest"].map(path);
    let files = || [&image, &note].map(|path| fs::read(path).unwrap());
    let mut launch = daemon.finish();
    let [old_image, old_note] = files();

    let daemon = launch.start();
    front.reconnect();
    let old_guest = front.snapshot();
    put(&mut front, 2, 2);
    let new_guest = saved(&front);
    drop(front);
    launch = daemon.finish();
    let [new_image, new_note] = files();
    let mut edited = new_image.clone();
    edited[5 << 20] = 1;

    const OTHER_MOMENT: &str = "an image that is older or newer than the guest";
    const NO_NOTE: &str = "has no valid note of its guest";
    for (guest, bytes, text, outcome) in [
        (&new_guest, &new_image, &new_note[..], Ok(2)),
        (&old_guest, &old_image, &old_note, Ok(1)),
        (&new_guest, &old_image, &old_note, Err(OTHER_MOMENT)),
        (&old_guest, &new_image, &new_note, Err(OTHER_MOMENT)),
        (&new_guest, &old_image, &new_note, Err(NO_NOTE)),
        (&old_guest, &new_image, &old_note, Err(NO_NOTE)),
        (&new_guest, &edited, &new_note, Err(NO_NOTE)),
    ] {
        // These copies have no holes.
        fs::write(&image, bytes).and(fs::write(&note, text)).unwrap();
        let daemon = launch.start();
        let mut front = guest.arrive_at(&daemon.socket());
        match outcome {
            Ok(byte) => assert_eq!(first_read(&mut front), Ok(byte)),
            Err(why) => assert_refused(&daemon, &mut front, why),
        }
        front.reset();
        front.assert_holds(0, &bytes[..4096]);
        launch = daemon.finish();
    }
}

#[test]
fn save_gives_a_paused_guest_an_image_to_come_back_to_again_and_again() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = guest_on(&daemon);
    let guest = saved(&front);
    // A link at the note's place is not the user's wish.
    fs::write(daemon.path("precious"), "untouched").unwrap();
    std::os::unix::fs::symlink("precious", daemon.path("image.guest")).unwrap();
    daemon.run("save image");
    assert_eq!(fs::read_to_string(daemon.path("precious")).unwrap(), "untouched");
    front.start_rings().unwrap();
    put(&mut front, 1, 2);
    for name in ["a", "b"] {
        daemon.run(&format!("add --socket-path {name}.sock --load image --device ram"));
        let mut restored = guest.arrive_at(&daemon.path(&format!("{name}.sock")));
        assert_eq!(first_read(&mut restored), Ok(1));
        put(&mut restored, 1, 3);
    }
    // Nobody can say where a running guest's rings were at the moment of the image.
    daemon.run("save --disk disk image");
    assert_contains(
        &fs::read_to_string(daemon.path("image.guest")).unwrap(),
        r#""fingerprint":null"#,
    );
}

#[test]
#[ignore = "slow"]
fn a_rewound_guest_is_refused_until_it_is_wound_forward_or_resets() {
    type Between = fn(&Daemon, &mut Front);
    let ways: [Between; 3] =
        [|_, _| (), |daemon, _| daemon.replace_child(), |_, front| front.redial()];
    for (flags, between) in ["", "--wipe-on-disconnect", "--migratable"].into_iter().zip(ways) {
        let daemon = Daemon::start(&format!("--size 8M --device sim:0 {flags}"));
        let mut front = guest_on(&daemon);
        let earlier = saved(&front);
        front.start_rings().unwrap();
        put(&mut front, 2, 2);
        let present = saved(&front);
        between(&daemon, &mut front);
        front.load(&earlier);
        assert_refused(&daemon, &mut front, "rewound to a snapshot");
        front.stop_rings();
        front.load(&present);
        assert_eq!(first_read(&mut front), Ok(2));
        front.stop_rings();
        front.load(&earlier);
        assert_eq!(first_read(&mut front), Err(IOERR));
        front.reset();
        front.assert_holds(0, &[2; 4096]);
    }
}

#[test]
fn the_failed_writes_of_a_rewound_guest_do_not_bring_it_back_into_step() {
    let daemon = Daemon::start("--size 8M --device ram");
    let mut front = guest_on(&daemon);
    let earlier = saved(&front);
    front.start_rings().unwrap();
    put(&mut front, 2, 2);
    front.stop_rings();
    front.load(&earlier);
    front.start_rings().unwrap();
    assert_eq!(front.run(2, &front.chain(OUT, 0, &[readable(DATA, 4096)])), Err(IOERR));
    front.stop_rings();
    assert_eq!(first_read(&mut front), Err(IOERR));
}

#[test]
fn a_guest_that_is_rewound_while_it_has_no_connection_is_refused_too() {
    for by_a_kill in [false, true] {
        let daemon = Daemon::start("--size 8M --device sim:0");
        let mut front = guest_on(&daemon);
        let earlier = front.snapshot();
        put(&mut front, 2, 2);
        if by_a_kill {
            // The message that stops a ring has to wait for a request, so the kill is in it.
            let chain = front.chain(OUT, 0, &[readable(DATA, 4096)]);
            daemon.hang_a_copy("sim:0", || front.submit(2, &chain));
            front.begin_to_stop_ring(2);
            daemon.kill_child();
            daemon.fault("sim:0", "");
        } else {
            front.tell(999, &[], &[]);
        }
        eventually("it is hung up on", || front.hung_up());
        front.load(&earlier);
        front.redial();
        assert_refused(&daemon, &mut front, "rewound to a snapshot");
    }
}

#[test]
fn rings_may_stop_and_start_one_at_a_time_but_not_go_back() {
    let daemon = Daemon::start("--size 8M --device ram");
    let mut front = guest_on(&daemon);
    let restart = |front: &Front, queue| front.start_ring(queue, 0).and(front.enable(queue, true));
    front.stop_rings();
    restart(&front, 2).unwrap();
    put(&mut front, 2, 2);
    restart(&front, 1).unwrap();
    put(&mut front, 1, 3);
    front.stop_ring(1);
    front.memory.write(front.rings[1].used + 4, &[7]);
    restart(&front, 1).unwrap();
    eventually("it is refused", || daemon.log().contains("rewound to a snapshot"));
    assert_eq!(front.run(2, &front.chain(IN, 0, &[writable(DATA, 512)])), Err(IOERR));
}

#[test]
fn a_guest_in_new_memory_is_served_until_the_contents_have_moved_on() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let first = guest_on(&daemon);
    let guest = saved(&first);
    drop(first);
    daemon.replace_child();
    for writes in [false, true] {
        let mut restored = guest.arrive_at(&daemon.socket());
        assert_eq!(first_read(&mut restored), Ok(1));
        if writes {
            put(&mut restored, 1, 2);
        }
    }
    let why = "or by this one after the snapshot that it was restored from";
    assert_refused(&daemon, &mut guest.arrive_at(&daemon.socket()), why);

    let elsewhere = Daemon::start("--size 8M --device ram --migratable");
    let why = "the disk is blank. It was wiped, or lost with an earlier daemon, or the guest was \
        restored without its disk, or migrated with no mirror";
    assert_refused(&elsewhere, &mut guest.arrive_at(&elsewhere.socket()), why);
}

const PRIVATE: &str = "--size 8M --device sim:0 --wipe-on-disconnect";

fn is_blank(daemon: &Daemon) -> bool {
    daemon.run("save look");
    let mut page = [0; 4096];
    fs::File::open(daemon.path("look")).unwrap().read_exact_at(&mut page, 0).unwrap();
    page == [0; 4096]
}

#[test]
fn an_announced_hand_over_spares_a_private_disk_once() {
    let daemon = Daemon::start(PRIVATE);
    assert_contains(&daemon.refuses("hand-over"), "has no guest to be reserved for");
    let front = guest_on(&daemon);
    daemon.run("hand-over");
    daemon.replace_child();
    // A save that fails is tried again.
    front.stop_rings();
    front.start_rings().unwrap();
    let guest = saved(&front);
    daemon.see_off(front);
    daemon.replace_child();
    let mut restored = guest.arrive_at(&daemon.socket());
    assert_eq!(first_read(&mut restored), Ok(1));

    let guest = saved(&restored);
    daemon.see_off(restored);
    assert!(is_blank(&daemon));
    assert_refused(&daemon, &mut guest.arrive_at(&daemon.socket()), "`hand-over` was run first");
}

#[test]
#[ignore = "slow"]
fn a_reserved_disk_is_for_its_guest_alone_even_through_an_image() {
    for through_image in [false, true] {
        let mut daemon = Daemon::start(PRIVATE);
        let mut front = guest_on(&daemon);
        let earlier = front.snapshot();
        put(&mut front, 1, 2);
        daemon.run("hand-over");
        daemon.see_off(front);
        if through_image {
            daemon.run("save image");
            let image = daemon.path("image");
            daemon = Daemon::start(&format!("{PRIVATE} --load {}", image.display()));
        }
        assert_eq!(first_read(&mut earlier.arrive_at(&daemon.socket())), Err(IOERR));
        assert!(!is_blank(&daemon), "a refused guest has destroyed the data");
        if !through_image {
            assert!(Stranger::boot(&daemon.socket()).is_kept_out());
            daemon.run("hand-over --cancel");
        }
        Front::connect(&daemon.socket()).assert_holds(0, &[0; 4096]);
    }
}

#[test]
fn cancelling_a_hand_over_does_the_wipe_that_it_put_off() {
    let daemon = Daemon::start(PRIVATE);
    for has_left in [true, false] {
        let front = guest_on(&daemon);
        daemon.run("hand-over");
        if !has_left {
            assert_contains(&daemon.run("hand-over --cancel"), "contents are unchanged");
        }
        daemon.see_off(front);
        if has_left {
            assert!(!is_blank(&daemon));
            assert_contains(&daemon.run("hand-over --cancel"), "Wiped");
        }
        assert!(is_blank(&daemon));
    }
}

#[test]
#[ignore = "slow"]
fn a_private_disk_takes_no_fingerprint_until_it_is_announced() {
    let daemon = Daemon::start(PRIVATE);
    let front = guest_on(&daemon);
    front.tell(999, &[], &[]);
    eventually("it is hung up on", || front.hung_up());
    let copy = front.snapshot();
    let mut refused = copy.arrive_at(&daemon.socket());
    assert_refused(&daemon, &mut refused, "from another process");
    refused.stop_rings();
    assert_eq!(first_read(&mut refused), Err(IOERR));
    daemon.replace_child();
    daemon.run("hand-over");
    eventually("it is served after all", || refused.read(0, 512) == Ok(vec![1; 512]));
}

#[test]
fn no_mirror_overwrites_the_only_copy_of_a_guest_that_is_away_or_has_come_paused() {
    const MIGRATABLE: &str = "--size 8M --device ram --migratable";
    let stranger = Daemon::start(MIGRATABLE);
    let _running = guest_on(&stranger);
    let source = Daemon::start(MIGRATABLE);
    let front = guest_on(&source);
    let guest = saved(&front);
    source.run("hand-over");
    source.see_off(front);
    assert_contains(&Mirror::between(&stranger, &source).fails(), "is reserved for a guest");

    source.run("save image");
    let loaded = Daemon::start(&format!("{MIGRATABLE} --load {}", source.path("image").display()));
    let received = Daemon::start(MIGRATABLE);
    Mirror::between(&source, &received).succeeds();
    for daemon in [loaded, received] {
        let mut paused = guest.arrive_at(&daemon.socket());
        paused.negotiate().unwrap();
        daemon.replace_child();
        assert_contains(&Mirror::between(&stranger, &daemon).fails(), "is in use by a guest");
        assert_eq!(first_read(&mut paused), Ok(1));
    }
}

#[test]
fn an_unfinished_mirror_does_not_replace_the_image_that_is_saved_on_exit() {
    let flags = "--size 8M --device ram --migratable";
    let daemon = Daemon::start(&format!("{flags} --save-on-exit image"));
    let guest = saved(&guest_on(&daemon));
    let mut daemon = daemon.finish().start();
    let source = Daemon::start(flags);
    let _running = guest_on(&source);
    drop(Mirror::overwriting(&source, &daemon).in_step());
    assert!(daemon.stop().success());
    assert_contains(&daemon.log(), "stays as it was");
    let daemon = daemon.finish().start();
    assert_eq!(first_read(&mut guest.arrive_at(&daemon.socket())), Ok(1));
}

/// The same requests on rings at the same addresses.
#[test]
#[ignore = "slow"]
fn two_guests_with_the_same_history_are_not_taken_for_each_other() {
    type Parting = fn(&Front);
    let partings: [Parting; 3] =
        [Front::lose_connection, Front::stop_rings, |front| front.enable(0, false).unwrap()];
    for (first_parting, second_parting) in [(0, 0), (0, 1), (1, 1), (2, 2)] {
        let daemon = Daemon::start("--size 8M --device ram");
        let visit = |byte, parting: Parting| {
            let mut front = Front::connect(&daemon.socket());
            put(&mut front, 0, byte);
            parting(&front);
            let guest = front.snapshot();
            daemon.see_off(front);
            guest
        };
        let first = visit(1, partings[first_parting]);
        let second = visit(2, partings[second_parting]);
        assert_refused(&daemon, &mut first.arrive_at(&daemon.socket()), "not as it left it");
        assert_eq!(first_read(&mut second.arrive_at(&daemon.socket())), Ok(2));
    }
}

#[test]
fn a_guest_that_is_rewound_by_a_whole_turn_of_its_ring_is_refused() {
    let daemon = Daemon::start("--size 8M --device ram");
    let mut front = Front::connect(&daemon.socket());
    let flush = |front: &mut Front, count: u32| {
        for _ in 0..count / 64 {
            let chain = front.chain(FLUSH, 0, &[]);
            (0..64).for_each(|_| _ = front.submit(0, &chain));
            (0..64).for_each(|_| _ = front.wait(0));
        }
    };
    flush(&mut front, 1024);
    let earlier = saved(&front);
    front.start_rings().unwrap();
    flush(&mut front, 1 << 16);
    front.stop_rings();
    front.load(&earlier);
    assert_refused(&daemon, &mut front, "rewound to a snapshot");
}

#[test]
fn a_kill_inside_the_stop_of_a_loadvm_with_a_write_in_flight_gets_the_rewound_guest_refused() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = guest_on(&daemon);
    let earlier = saved(&front);
    front.start_rings().unwrap();
    daemon.hang_a_copy("sim:0", || front.submit(2, &front.chain(OUT, 0, &[readable(DATA, 4096)])));
    front.begin_to_stop_ring(2);
    daemon.kill_child();
    daemon.fault("sim:0", "");
    eventually("it is hung up on", || front.hung_up());
    front.load(&earlier);
    front.redial();
    assert_refused(&daemon, &mut front, "rewound to a snapshot");
}

#[test]
fn the_nonce_never_overwrites_an_unread_completion() {
    let daemon = Daemon::start("--size 8M --device ram");
    let mut front = Front::with(&daemon.socket(), Profile { ring_size: 8, ..Profile::default() });
    // Every descriptor becomes the head of a request whose completion the guest has not read.
    let table = indirect(&front.memory, DATA, &front.chain(FLUSH, 0, &[]));
    let heads: Vec<_> = (0..8).map(|_| front.submit(0, &[table])).collect();
    eventually("all are completed", || front.rings[0].used_index(&front.memory) == 8);
    front.stop_rings();
    front.start_rings().unwrap();
    assert_eq!(heads.iter().map(|_| front.wait(0).0).collect::<Vec<_>>(), heads);

    put(&mut front, 0, 1);
    let used = front.rings[0].used;
    let before = front.memory.read(used, 4 + 8 * 8);
    front.stop_rings();
    assert_ne!(front.memory.read(used, 4 + 8 * 8)[2..], before[2..]);
}
