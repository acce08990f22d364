//! A guest or a front end that sends anything.

use std::os::fd::AsFd;

use crate::support::front::message::*;
use crate::support::front::*;
use crate::support::ring::{Buffer, INDIRECT, NEXT, fired, indirect, readable, writable};
use crate::support::*;

const TABLE: u64 = HEADER + 4096;

fn victim() -> (Daemon, Model) {
    let daemon = Daemon::start("--size 8M --device sim:0 --device ram");
    let model = Model::filled(&mut Front::connect(&daemon.socket()), 1);
    (daemon, model)
}

#[track_caller]
fn assert_unharmed(daemon: &Daemon, model: &Model) {
    model.check_all(&mut Front::connect(&daemon.socket()));
    assert_eq!(daemon.status()["restarts"], 0);
}

#[test]
fn a_bad_request_gets_its_status_and_changes_nothing() {
    let (daemon, model) = victim();
    let mut front = Front::connect(&daemon.socket());
    let end = front.memory.size;
    for (kind, sector, data, status) in [
        (OUT, 16383, vec![readable(DATA, 1024)], IOERR),
        (OUT, 1 << 55, vec![readable(DATA, 512)], IOERR),
        (OUT, u64::MAX, vec![readable(DATA, 1024)], IOERR),
        (OUT, 0, vec![readable(DATA, 511)], IOERR),
        (OUT, 0, vec![readable(DATA, 512), readable(end - 256, 512)], IOERR),
        (OUT, 0, vec![readable(u64::MAX - 255, 512)], IOERR),
        (OUT, 0, vec![readable(DATA, u32::MAX.into())], IOERR),
        (OUT, 0, vec![writable(DATA, 512)], IOERR),
        (OUT, 0, vec![writable(DATA, 1), readable(DATA, 512)], IOERR),
        (OUT, 0, vec![readable(DATA, 512); 3000], IOERR),
        (IN, 0, vec![readable(DATA, 512)], IOERR),
        (IN, 0, vec![writable(end, 512)], IOERR),
        (IN, 0, vec![writable(DATA, 16 * MIB); 300], IOERR),
        (99, 0, vec![], UNSUPP),
    ] {
        let table = indirect(&front.memory, TABLE, &front.chain(kind, 0, &data));
        front.memory.write(HEADER + 8, &sector.to_le_bytes());
        front.submit(0, &[table]);
        assert_eq!(
            (front.wait(0).1, front.status()),
            (1, Err(status)),
            "{kind} {sector} {:?}",
            data.first()
        );
    }
    assert_eq!(front.run(0, &[readable(HEADER, 15), writable(STATUS, 1)]), Err(IOERR));
    drop(front);
    assert_unharmed(&daemon, &model);
}

#[test]
fn a_broken_ring_stops_alone_until_a_reset() {
    fn raw(front: &mut Front, buffer: Buffer, next: Option<u16>) {
        front.rings[1].set(&front.memory, 0, buffer, next);
        front.rings[1].offer(&front.memory, 0);
    }
    fn table(len: u64, flags: u16) -> Buffer {
        Buffer { address: TABLE, len, flags: INDIRECT | flags }
    }
    let breakages: [fn(&mut Front); 11] = [
        |front| raw(front, writable(DATA, 512), Some(0)),
        |front| raw(front, readable(HEADER, 16), Some(256)),
        |front| raw(front, readable(HEADER, 16), None),
        |front| raw(front, writable(1 << 50, 1), None),
        |front| raw(front, table(0, 0), None),
        |front| raw(front, table(17, 0), None),
        |front| raw(front, table(16, NEXT), None),
        |front| raw(front, table(1 << 30, 0), None),
        |front| raw(front, indirect(&front.memory, TABLE, &[table(16, 0)]), None),
        |front| front.rings[1].offer(&front.memory, 256),
        |front| front.memory.store(front.rings[1].available + 2, 257),
    ];
    let (daemon, model) = victim();
    let mut front = Front::with_queues(&daemon.socket(), 2);
    for breakage in breakages {
        breakage(&mut front);
        front.rings[1].kick();
        eventually("the ring reports its error", || fired(&front.rings[1].error));
        front.share_memory().unwrap();
        front.assert_holds(0, &model.bytes[..4096]);
        assert_eq!(daemon.disk()["client"]["broken-queues"], serde_json::json!([1]));
        assert_eq!(front.rings[1].used_index(&front.memory), 0);
        front.reset();
        assert_eq!(front.run(1, &front.chain(FLUSH, 0, &[])), Ok(1));
        front.reset();
    }
    drop(front);
    assert_unharmed(&daemon, &model);
}

#[test]
fn descriptors_that_change_while_in_use_reach_nothing_else() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::unconfigured(&daemon.socket(), Profile::default());
    let (size, mut rng) = (front.memory.size, fastrand::Rng::with_seed(1));
    // The end of the file is no part of any region.
    front.memory.fill(6 * MIB, MIB, 0x5a);
    front.negotiate().and(front.change_region(REM_MEM_REG, 0, size)).unwrap();
    front.change_region(ADD_MEM_REG, 0, 6 * MIB).and(front.start_rings()).unwrap();
    front.read(0, 512).unwrap();
    for _ in 0..300 {
        for _ in 0..60 {
            front.submit(0, &front.chain(rng.u32(..2), 0, &[writable(6 * MIB - 8192, 8192)]));
        }
        for _ in 0..200 {
            let address = if rng.u8(..8) == 0 {
                HEADER + rng.u64(..16)
            } else {
                rng.u64(..180) * 16 + rng.u64(8..16)
            };
            front.memory.write(address, &[rng.u8(..)]);
        }
        front.reset();
    }
    assert!(front.memory.read(6 * MIB, MIB) == [0x5a; 1 << 20]);
    assert_eq!(daemon.status()["restarts"], 0);
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_truncated_memory_file_costs_only_its_own_connection() {
    let (daemon, model) = victim();
    for keep in [DATA, 0] {
        let mut front = Front::connect(&daemon.socket());
        eventually("memory is pinned", || front.read(0, 8 * MIB).is_ok() && daemon.pinned() > 0);
        let chain = front.chain(IN, 0, &[writable(DATA, 8 * MIB)]);
        front.enable(0, false).unwrap();
        front.rings[0].post(&front.memory, &chain);
        front.memory.file.set_len(keep).unwrap();
        front.enable(0, true);
        eventually("it is hung up on", || front.hung_up());
    }
    assert_unharmed(&daemon, &model);
}

#[test]
#[ignore = "slow"]
fn a_bad_message_ends_only_its_connection() {
    let message = |code: u32, len: u32| [code, 1, len].map(u32::to_le_bytes).concat();
    type Attack<'a> = &'a dyn Fn(&Front) -> Option<()>;
    let attacks: [Attack<'_>; 14] = [
        &|front| front.send_raw(&message(999, 0), &[]),
        &|front| front.send_raw(&message(SET_FEATURES, 1 << 30), &[]),
        &|front| front.send_raw(&message(SET_FEATURES, 8)[..5], &[]),
        &|front| front.send_raw(&message(GET_FEATURES, 0).repeat(10_000), &[]),
        &|front| {
            front
                .send_raw(&message(SET_OWNER, 0), &[front.memory.file.as_fd(); 60])
                .and(front.send_raw(&[0; 24], &[]))
        },
        &|front| front.tell(SET_FEATURES, &words(&[1 << 34]), &[]),
        &|front| front.set_ring(SET_VRING_NUM, 0, 100),
        &|front| front.set_ring(SET_VRING_NUM, 64, 128),
        &|front| front.set_event(SET_VRING_KICK, 0, std::io::pipe().unwrap().0),
        &|front| front.set_event(SET_VRING_CALL, 0, &front.memory.file),
        &|front| front.change_region(ADD_MEM_REG, 4096, 4096),
        &|front| front.change_region(ADD_MEM_REG, front.memory.size, 4096),
        &|front| front.change_region(REM_MEM_REG, 0, 4096),
        &|front| {
            let add = |at: u64| {
                front.tell(
                    ADD_MEM_REG,
                    &words(&[0, at << 32, 4096, 0, 0]),
                    &[front.memory.file.as_fd()],
                )
            };
            (1..600).try_for_each(add)
        },
    ];
    let (daemon, model) = victim();
    for (index, attack) in attacks.into_iter().enumerate() {
        let front = Front::connect(&daemon.socket());
        attack(&front);
        eventually(&format!("attack {index} is hung up on"), || front.hung_up());
    }
    assert_unharmed(&daemon, &model);
}

#[test]
fn a_blocked_interrupt_descriptor_hangs_nothing() {
    let (daemon, model) = victim();
    let mut front = Front::connect(&daemon.socket());
    front.read(0, 512).unwrap();
    daemon.await_idle_queues();
    fired(&front.rings[0].call);
    rustix::io::write(&front.rings[0].call, &(u64::MAX - 1).to_ne_bytes()).unwrap();
    rustix::io::ioctl_fionbio(&front.rings[0].call, false).unwrap();
    front.rings[0].want_interrupt(&front.memory, 0);
    front.submit(0, &front.chain(FLUSH, 0, &[]));
    eventually("it completes", || front.rings[0].used_index(&front.memory) == 2);
    daemon.run("move --from sim:0 --to sim:1");
    assert_eq!(front.stop_ring(0), 2);
    drop(front);
    assert_unharmed(&daemon, &model);
}

#[test]
fn a_client_that_vanishes_mid_request_leaves_nothing_behind() {
    let (daemon, model) = victim();
    daemon.fault("sim:0", "slow");
    let mut front = Front::connect(&daemon.socket());
    front.read(0, 512).unwrap();
    (0..20).for_each(|_| _ = front.submit(0, &front.chain(IN, 0, &[writable(DATA, 8 * MIB)])));
    drop(front);
    eventually("its memory is let go", || daemon.resources()[2] == 0);
    assert_unharmed(&daemon, &model);
}

#[test]
fn a_flood_of_bad_requests_floods_neither_the_log_nor_memory() {
    let (daemon, _) = victim();
    let mut front = Front::connect(&daemon.socket());
    let before = daemon.proc_status("RssAnon");
    let crumbs: Vec<_> =
        (0..2040).map(|at| writable(DATA + 2 * at, if at == 0 { 9 } else { 1 })).collect();
    let table = indirect(&front.memory, TABLE, &front.chain(IN, 0, &crumbs));
    (0..250).for_each(|_| _ = front.submit(0, &[table]));
    (0..250).for_each(|_| assert_eq!(front.wait(0).1, 2049));
    (0..5000).for_each(|_| assert_eq!(front.read(8 * MIB, 512), Err(IOERR)));
    assert!(daemon.log().matches("a request is refused").count() <= 30);
    assert!(daemon.proc_status("RssAnon") < before + 4 * KIB);
}

#[test]
fn a_ring_outside_guest_memory_is_reported() {
    let (daemon, _) = victim();
    let mut front = Front::unconfigured(&daemon.socket(), Profile::default());
    front.rings[0].descriptors = front.memory.size - 16;
    let front = front.started();
    eventually("the ring reports its error", || fired(&front.rings[0].error));
    assert_contains(&daemon.log(), "its ring is not in guest memory");
}
