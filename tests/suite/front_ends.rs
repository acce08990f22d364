//! What particular front ends do, replayed over the real socket.

use crate::support::front::message::*;
use crate::support::front::*;
use crate::support::ring::{fired, indirect, readable, writable};
use crate::support::*;

fn slow_disk() -> Daemon {
    Launch::new("--size 8M --device sim:0").file("sim:0", "slow").start()
}

/// Posts `count` reads into consecutive pages, without kicking.
fn post_reads(front: &mut Front, count: u64) {
    for index in 0..count {
        let chain = front.chain(IN, 0, &[writable(DATA + 4096 * index, 4096)]);
        front.rings[0].post(&front.memory, &chain);
    }
}

/// After `stop` has returned, nothing may be written or signalled, until `resume`.
fn quiet_between(stop: impl Fn(&Front), resume: impl Fn(&Front)) {
    let daemon = slow_disk();
    let mut front =
        Front::with(&daemon.socket(), Profile { ring_size: 1024, ..Profile::default() });
    front.write(0, &[7; 4096]).unwrap();
    post_reads(&mut front, 128);
    front.rings[0].kick();
    // This spins, since the other requests must still be in flight at the stop.
    let began = std::time::Instant::now();
    while front.rings[0].used_index(&front.memory) == 1 {
        assert!(began.elapsed() < PATIENCE, "no read has completed");
    }
    stop(&front);
    fired(&front.rings[0].call);
    post_reads(&mut front, 128);
    front.rings[0].kick();
    let before = front.memory.read(0, DATA + MIB);
    assert_stays("the ring is quiet", 200, || {
        front.memory.read(0, DATA + MIB) == before && !fired(&front.rings[0].call)
    });
    resume(&front);
    (0..256).for_each(|_| assert_eq!(front.wait(0).1, 4097));
    assert_eq!(front.stop_ring(0), 257);
    assert!(front.memory.read(DATA, 128 * 4096) == [7; 128 * 4096]);
}

#[test]
fn a_ring_stopped_with_requests_in_flight_is_quiet_and_completes_each_once() {
    quiet_between(
        |front| assert_eq!(front.stop_ring(0), front.rings[0].used_index(&front.memory)),
        |front| front.start_rings().unwrap(),
    );
}

#[test]
fn cloud_hypervisor_pauses_by_disabling_the_ring() {
    quiet_between(|front| front.enable(0, false).unwrap(), |front| front.enable(0, true).unwrap());
}

#[test]
fn cloud_hypervisor_reconnects_with_the_available_index_and_no_negotiation() {
    let daemon = slow_disk();
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[7; 4096]).unwrap();
    post_reads(&mut front, 20);
    let child = daemon.child();
    daemon.kill_child();
    eventually("a new process serves", || daemon.child() != child);
    front.redial();
    front.acks = false;
    front.tell(SET_OWNER, &[], &[]).unwrap();
    let features = front.ask(GET_FEATURES, &[]).unwrap();
    front.tell(SET_PROTOCOL_FEATURES, &words(&[1 | 8 | 1 << 9 | 1 << 15]), &[]).unwrap();
    front.acks = true;
    front.tell(SET_FEATURES, &words(&[features]), &[]).unwrap();
    front.share_memory().and(front.start_ring(0, 21)).and(front.enable(0, true)).unwrap();
    (0..20).for_each(|_| assert_eq!(front.wait(0).1, 4097));
    assert!(front.memory.read(DATA, 20 * 4096) == [7; 20 * 4096]);
}

#[test]
fn old_cloud_hypervisor_reads_the_configuration_at_0x100() {
    let daemon = slow_disk();
    assert_eq!(
        Front::connect(&daemon.socket()).config(0x100, 60)[..8],
        (8 * MIB / 512).to_le_bytes()
    );
}

#[test]
fn firecracker_has_one_queue_few_features_and_a_short_configuration() {
    let daemon = Daemon::start("--size 8M --device sim:0 --block-size 4096");
    let features = VERSION_1 | EVENT_IDX | PROTOCOL_FEATURES | 1 << 5 | 1 << 9;
    let mut front = Front::with(
        &daemon.socket(),
        Profile { features, protocol_features: 1 << 9, ..Profile::default() },
    );
    assert_eq!(front.config(0, 60).len(), 60);
    // It does not learn the block size either.
    front.write(512, &[3; 512]).unwrap();
    assert_eq!(front.request(FLUSH, 0, &[]), Ok(1));
    front.assert_holds(0, &[[0; 512], [3; 512]].concat());
}

#[test]
fn a_front_end_without_protocol_features_needs_no_enable() {
    let daemon = slow_disk();
    let profile = Profile { features: VERSION_1, ..Profile::default() };
    Front::with(&daemon.socket(), profile).assert_holds(0, &[0; 512]);
}

#[test]
fn windows_sends_512_segments_on_a_small_ring_and_16_discard_ranges() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::with(&daemon.socket(), Profile { ring_size: 128, ..Profile::default() });
    let mut data = random_bytes(1, 2 * MIB);
    let pages: Vec<_> = (0..512).rev().map(|page| readable(DATA + page * 8192, 4096)).collect();
    pages
        .iter()
        .zip(data.chunks(4096))
        .for_each(|(page, bytes)| front.memory.write(page.address, bytes));
    let table = indirect(&front.memory, HEADER + 4096, &front.chain(OUT, 0, &pages));
    assert_eq!(front.run(0, &[table]), Ok(1));
    front
        .zero(DISCARD, &(0..16).flat_map(|at| range(at * 8192, 4096, 0)).collect::<Vec<_>>())
        .unwrap();
    data.chunks_mut(8192).take(16).for_each(|part| part[..4096].fill(0));
    front.assert_holds(0, &data);
}

#[test]
fn a_request_kicked_before_its_ring_is_enabled_needs_no_second_kick() {
    let daemon = slow_disk();
    let mut front = Front::unconfigured(&daemon.socket(), Profile::default());
    front.negotiate().and(front.start_ring(0, 0)).unwrap();
    front.submit(0, &front.chain(IN, 0, &[writable(DATA, 512)]));
    assert_stays("the request waits", 200, || front.rings[0].used_index(&front.memory) == 0);
    fired(&front.rings[0].kick);
    front.enable(0, true).unwrap();
    assert_eq!((front.wait(0).1, front.status()), (513, Ok(())));
}

#[test]
fn only_started_queues_get_a_thread_and_each_has_its_own() {
    let daemon = Daemon::start("--size 8M --device ram");
    let mut front =
        Front::unconfigured(&daemon.socket(), Profile { queues: 4, ..Profile::default() });
    front.negotiate().and(front.start_ring(2, 0)).and(front.enable(2, true)).unwrap();
    assert_eq!(front.run(2, &front.chain(FLUSH, 0, &[])), Ok(1));
    assert_eq!(daemon.queue_threads().len(), 1);
    front.start_rings().unwrap();
    Model::new(8 * MIB, 1).rounds(&mut front, 10);
    assert_eq!(
        (daemon.queue_threads().len(), daemon.disk()["queues"].as_array().unwrap().len()),
        (4, 4)
    );
}

#[test]
#[ignore = "slow"]
fn a_hundred_reconnects_and_reboots_leak_nothing() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::with_queues(&daemon.socket(), 2);
    let mut model = Model::filled(&mut front, 1);
    let mut idle = Vec::new();
    for count in 1..=110 {
        model.round(&mut front);
        front.reset();
        model.round(&mut front);
        front.redial();
        front.negotiate().unwrap();
        if count % 100 == 10 {
            idle.push((daemon.resources(), daemon.proc_status("VmPin")));
        }
        front.start_rings().unwrap();
    }
    model.check_all(&mut front);
    assert_eq!((idle[0], idle[1].1), (idle[1], 0));
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn regions_come_and_go_under_io_and_are_unpinned() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::unconfigured(&daemon.socket(), Profile::default());
    // As libblkio does: no table, and a region that starts inside a page, added after the rings.
    let (split, size) = (DATA + 100 * 4096 + 1000, front.memory.size);
    front.negotiate().and(front.change_region(REM_MEM_REG, 0, size)).unwrap();
    front.change_region(ADD_MEM_REG, 0, split).and(front.start_rings()).unwrap();
    front.change_region(ADD_MEM_REG, split, size - split).unwrap();
    let model = Model::filled(&mut front, 1);
    for _ in 0..20 {
        front.memory.fill(DATA, 8 * MIB, 0);
        front.submit(0, &front.chain(IN, 0, &[writable(DATA, 4 * MIB)]));
        front.change_region(REM_MEM_REG, split, size - split).unwrap();
        // QEMU replaces a region like this, while the guest goes on using it.
        front.submit(0, &front.chain(IN, 0, &[writable(DATA + 4 * MIB, 4 * MIB)]));
        front.change_region(ADD_MEM_REG, split, size - split).unwrap();
        assert_eq!([front.wait(0).1, front.wait(0).1], [4 * MIB as u32 + 1; 2]);
        assert!(front.memory.read(DATA, 8 * MIB) == model.bytes[..4 << 20].repeat(2));
    }
    eventually("the region is pinned", || {
        front.read(0, 8 * MIB).is_ok() && daemon.pinned() > 4 * MIB
    });
    front.change_region(REM_MEM_REG, split, size - split).unwrap();
    eventually("it is unpinned", || front.read(0, 4096).is_ok() && daemon.pinned() <= 101 * 4096);
    assert_eq!(front.read(0, MIB), Err(IOERR));
}

#[test]
fn a_second_front_end_is_turned_away() {
    let daemon = slow_disk();
    let mut first = Front::connect(&daemon.socket());
    assert_eq!(Front::unconfigured(&daemon.socket(), Profile::default()).start(), None);
    first.assert_holds(0, &[0; 512]);
    assert_eq!(first.reconnects, 0);
}

#[test]
#[ignore = "slow"]
fn any_sign_of_use_on_any_ring_makes_a_fresh_daemon_refuse_until_a_reset() {
    for wrapped in [false, true] {
        let daemon = Daemon::start("--size 8M --device ram");
        let mut front = Front::with_queues(&daemon.socket(), 3);
        front.run(2, &front.chain(OUT, 0, &[readable(DATA, 512)])).unwrap();
        let launch = daemon.finish();
        if wrapped {
            let ring = &mut front.rings[2];
            (ring.next_available, ring.next_used) = (0, 0);
            [ring.available + 2, ring.used + 2]
                .into_iter()
                .for_each(|index| front.memory.store(index, 0));
        }
        let daemon = launch.start();
        // The unused ring 0 starts first, with a request waiting.
        assert_eq!(front.read(0, 512), Err(IOERR));
        assert_contains(&daemon.log(), "a running guest has reconnected");
        daemon.kill_child();
        assert_eq!(front.write(0, &[1; 512]), Err(IOERR));
        front.reset();
        front.assert_holds(0, &[0; 512]);
    }
}

#[test]
fn qemu_turns_the_dirty_log_on_and_off_to_measure_a_guest_and_nothing_is_disturbed() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    let features = front.ask(GET_FEATURES, &[]).unwrap();
    for logging in [LOG_ALL, 0] {
        front.tell(SET_LOG_BASE, &words(&[4096, 0]), &[]).unwrap();
        front.tell(SET_FEATURES, &words(&[features | logging]), &[]).unwrap();
        model.rounds(&mut front, 3);
    }
    assert_eq!(front.reconnects, 0);
}

#[test]
fn a_legacy_driver_may_have_any_layout_and_none_is_told_of_a_write_cache() {
    const ANY_LAYOUT: u64 = 1 << 27;
    const CONFIG_WCE: u64 = 1 << 11;
    let daemon = Daemon::start("--size 8M --device ram");
    let mut front = Front::unconfigured(&daemon.socket(), Profile::default());
    front.negotiate().unwrap();
    assert_ne!(front.ask(GET_FEATURES, &[]).unwrap() & CONFIG_WCE, 0);
    assert_eq!(front.config(32, 1), [0], "writeback");
    let legacy = ANY_LAYOUT | EVENT_IDX | PROTOCOL_FEATURES;
    front.tell(SET_FEATURES, &words(&[legacy]), &[]).and(front.start_rings()).unwrap();
    front.assert_holds(0, &[0; 512]);
    assert_eq!(front.reconnects, 0);
}

#[test]
fn a_character_device_among_the_guests_memory_is_mapped() {
    use std::os::fd::AsFd;
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    let zero = std::fs::File::options().read(true).write(true).open("/dev/zero").unwrap();
    front.tell(ADD_MEM_REG, &words(&[0, 1 << 32, MIB, 1 << 32, 0]), &[zero.as_fd()]).unwrap();
    Model::filled(&mut front, 1).check_all(&mut front);
    assert_eq!(front.reconnects, 0);
}

#[test]
fn a_buffer_in_memory_that_is_not_shared_fails_and_the_cure_is_named() {
    let daemon = Daemon::start("--size 8M --device ram");
    let mut front = Front::connect(&daemon.socket());
    assert_eq!(front.request(IN, 0, &[writable(1 << 32, 512)]), Err(IOERR));
    eventually("the status names the cure", || daemon.run("status -v").contains("share=on"));
    assert_contains(&daemon.log(), "is not shared: give every memory backend share=on");
}
