//! What a new serving process makes of cards that have vanished, were reset, or are still busy.

use std::fs;

use super::{Host, with_render_nodes};
use crate::support::front::{DATA, IN, IOERR};
use crate::support::*;
use crate::upgrade;

const STRIPE: u64 = 512 * KIB;
const TWO_CARDS: &str = "--size 8M --device hsa:0 --device hsa:1";

fn stripe(model: &Model, number: u64) -> &[u8] {
    &model.bytes[(number * STRIPE) as usize..][..STRIPE as usize]
}

/// The second card becomes its driver's first.
fn lose_the_first_card_and_get_it_back(daemon: &Daemon, front: &mut Front, model: &Model) {
    daemon.fault("hsa-first-gone", "");
    daemon.replace_child();
    front.assert_holds(STRIPE, stripe(model, 1));
    assert_eq!(front.read(0, 512), Err(IOERR));
    let refusal = daemon.refuses("add --socket-path other.sock --size 4M --device hsa:0");
    assert_contains(&refusal, "hsa:0 is the card at beef:c2:03.1");
    // The check of the new binary must find the second card too.
    daemon.run("restart");
    assert_eq!(daemon.held_on("hsa:1"), 4 * MIB);

    fs::remove_file(daemon.path("hsa-first-gone")).unwrap();
    daemon.run("restart");
    model.check_all(front);
}

#[test]
#[ignore = "needs ROCr's headers"]
fn a_card_keeps_its_data_and_its_name_when_another_vanishes() {
    let daemon = Daemon::start(TWO_CARDS);
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    lose_the_first_card_and_get_it_back(&daemon, &mut front, &model);
}

#[test]
#[ignore = "needs ROCr's headers and the earlier releases"]
fn cards_that_were_recorded_by_index_alone_are_known_after_an_upgrade() {
    for format in [1, 2] {
        let daemon = upgrade::of_release(format, Launch::new(TWO_CARDS)).start();
        let mut front = Front::connect(&daemon.socket());
        let model = Model::filled(&mut front, 1);
        upgrade::install(&daemon::binary(), &daemon.path(""));
        daemon.run("restart");
        model.check_all(&mut front);
        lose_the_first_card_and_get_it_back(&daemon, &mut front, &model);
    }
}

/// Every other stripe is on a Radeon that has been reset a few times before.
fn half_on_a_radeon() -> Launch {
    let (host, launch) = Host::for_launch(Launch::new("--size 8M --device sim:0 --device ram"));
    host.add_card("0000:51:00.0", "amdgpu", &[]);
    with_render_nodes(launch).file("vram-losses", "3")
}

/// The reset leaves every byte as it was, reset markers included.
fn reset_the_radeon(daemon: &Daemon, front: &mut Front, model: &Model) {
    daemon.fault("vram-losses", "4");
    for _ in 0..2 {
        daemon.replace_child();
        assert_eq!(front.read(0, 512).map(drop), Err(IOERR));
        front.assert_holds(STRIPE, stripe(model, 1));
    }
    assert_contains(&daemon.log(), "a reset has cost the VRAM its contents");
}

#[test]
fn vram_that_amdgpu_calls_lost_is_not_served_even_if_its_tokens_read_back() {
    let daemon = half_on_a_radeon().start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.replace_child();
    model.check_all(&mut front);
    reset_the_radeon(&daemon, &mut front, &model);

    // What is written after the reset is good.
    drop(front);
    eventually("the disk is wiped", || {
        daemon.subcommand("wipe").output().unwrap().status.success()
    });
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 2);
    daemon.replace_child();
    model.check_all(&mut front);
}

#[test]
#[ignore = "needs an earlier release"]
fn pieces_of_an_earlier_release_get_amdgpus_count_in_the_upgrade() {
    let daemon = upgrade::of_release(2, half_on_a_radeon()).start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    upgrade::install(&daemon::binary(), &daemon.path(""));
    daemon.run("restart");
    model.check_all(&mut front);
    reset_the_radeon(&daemon, &mut front, &model);
}

#[test]
fn requests_wait_for_the_jobs_of_a_dead_process_and_other_disks_do_not() {
    for flags in ["", "--compress"] {
        let launch = Launch::new(&format!("--size 4M --device sim:0 {flags}"));
        let daemon = launch.hooks("short-timeouts").start();
        daemon.run("add --socket-path other.sock --size 4M --device sim:1");
        let mut front = Front::connect(&daemon.socket());
        let mut other = Front::connect(&daemon.path("other.sock"));
        let model = Model::filled(&mut front, 1);
        let mut other_model = Model::filled(&mut other, 2);

        // The process dies with a read in flight.
        daemon.fault("sim:0", "hang leftover-jobs");
        front.submit(0, &front.chain(IN, 0, &[ring::writable(DATA, 4096)]));
        daemon.replace_child();
        daemon.fault("sim:0", "leftover-jobs");
        assert_contains(&daemon.run("status -v"), "requests wait until those have ended");
        other_model.rounds(&mut other, 5);
        assert!(front.rings[0].reap(&front.memory).is_none(), "the read was answered");

        daemon.fault("sim:0", "");
        assert_eq!(front.wait(0).1, 4097);
        assert!(front.memory.read(DATA, 4096) == model.bytes[..4096]);
        model.check_all(&mut front);
        other_model.check_all(&mut other);
        assert_eq!(front.reconnects, 0);
    }
}
