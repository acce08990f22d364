//! virtio-blk as the specification has it.

use crate::support::front::message::{GET_FEATURES, SET_VRING_KICK};
use crate::support::front::*;
use crate::support::ring::{event, fired, readable, writable};
use crate::support::*;

fn start(flags: &str) -> (Daemon, Front) {
    let daemon = Daemon::start(&format!("--size 8M --device sim:0 {flags}"));
    let front = Front::connect(&daemon.socket());
    (daemon, front)
}

#[test]
fn the_configuration_space_has_each_field_in_its_place() {
    let (_daemon, front) = start("--num-queues 5");
    let config = front.config(0, 96);
    let field = |at: usize, len: usize| {
        config[at..at + len].iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    };
    assert_eq!(
        [field(0, 8), field(12, 4), field(20, 4), field(24, 1), field(26, 2), field(34, 2)],
        [16384, 126, 512, 3, 8, 5]
    );
    assert_eq!([36, 40, 44, 48, 52].map(|at| field(at, 4)), [1 << 21, 32, 8, 1 << 21, 32]);
    assert!((1..1 << 31).contains(&(field(8, 4) * field(12, 4))), "size_max times seg_max");
    assert_eq!(
        front.ask(GET_FEATURES, &[]).unwrap() & (1 << 26 | 1 << 34),
        0,
        "no dirty log, no packed ring"
    );
}

#[test]
fn the_serial_is_padded_cut_to_the_buffer_and_counted() {
    let (_daemon, mut front) = start("--serial short");
    for (len, expected) in [(32, &b"short\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\xee"[..]), (3, b"sho\xee")]
    {
        front.memory.fill(DATA, 64, 0xee);
        assert_eq!(front.request(GET_ID, 0, &[writable(DATA, len)]), Ok(expected.len() as u32));
        assert_eq!(front.memory.read(DATA, expected.len() as u64), expected);
    }
}

#[test]
fn a_discard_is_checked_whole_before_any_of_it_is_done() {
    let (_daemon, mut front) = start("");
    let model = Model::filled(&mut front, 1);
    let good = range(0, 4096, 0);
    for (kind, second, status) in [
        (DISCARD, range(0, 512, 1), UNSUPP),
        (WRITE_ZEROES, range(0, 512, 2), UNSUPP),
        (DISCARD, range(8 * MIB - 512, 1024, 0), IOERR),
        (DISCARD, words(&[u64::MAX, 1]), IOERR),
        (DISCARD, vec![0; 8], IOERR),
        (DISCARD, good.repeat(32), IOERR),
    ] {
        assert_eq!(front.zero(kind, &[good.clone(), second].concat()), Err(status));
    }
    model.check_all(&mut front);
    front.zero(WRITE_ZEROES, &range(512, 512, 1)).unwrap();
    front.assert_holds(0, &[&model.bytes[..512], &[0; 512], &model.bytes[1024..2048]].concat());
}

#[test]
fn a_read_only_disk_refuses_every_change() {
    let (_daemon, mut front) = start("--read-only");
    assert_eq!(front.write(0, &[1; 512]), Err(IOERR));
    assert_eq!(front.zero(DISCARD, &range(0, 512, 0)), Err(IOERR));
    assert_eq!(front.request(FLUSH, 0, &[]), Ok(1));
    front.assert_holds(0, &[0; 512]);
}

#[test]
fn interrupts_come_only_when_asked_for() {
    let daemon = Daemon::start("--size 1M --device ram");
    for features in [!0, !EVENT_IDX] {
        let mut front = Front::with(&daemon.socket(), Profile { features, ..Profile::default() });
        let chain = front.chain(FLUSH, 0, &[]);
        front.run(0, &chain).unwrap();
        daemon.await_idle_queues();
        fired(&front.rings[0].call);
        front.rings[0].want_interrupt(&front.memory, 3);
        front.memory.store(front.rings[0].available, 1);
        for _ in 0..3 {
            front.submit(0, &chain);
            eventually("it completes", || front.rings[0].reap(&front.memory).is_some());
        }
        daemon.await_idle_queues();
        assert!(!fired(&front.rings[0].call));
        front.memory.store(front.rings[0].available, 0);
        front.submit(0, &chain);
        eventually("the interrupt comes", || fired(&front.rings[0].call));
    }
}

#[test]
fn the_indexes_wrap() {
    let daemon = Daemon::start("--size 1M --device ram");
    let mut front = Front::connect(&daemon.socket());
    let chain = front.chain(IN, 0, &[writable(DATA, 512)]);
    for _ in 0..1100 {
        let heads: Vec<_> = (0..61).map(|_| front.submit(0, &chain)).collect();
        heads.into_iter().for_each(|head| assert_eq!(front.wait(0), (head, 513)));
    }
}

#[test]
fn a_kick_descriptor_can_be_replaced_on_a_running_ring() {
    let (daemon, mut front) = start("");
    front.write(0, &[1; 512]).unwrap();
    front.rings[0].kick = event();
    front.set_event(SET_VRING_KICK, 0, &front.rings[0].kick).unwrap();
    daemon.await_idle_queues();
    assert_eq!(front.request(OUT, 0, &[readable(DATA, 512)]), Ok(1));
}
