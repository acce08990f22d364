//! `mirror` and `receive`, and all that can go wrong between them, with the scripted front end.

use std::sync::atomic::Ordering::SeqCst;

use rustix::process::Signal;

use crate::support::front::{DATA, IN, IOERR};
use crate::support::mirror::*;
use crate::support::ring::writable;
use crate::support::*;

const PRIVATE: &str = "--size 8M --device ram --migratable --wipe-on-disconnect";

/// A guest that has filled the source's disk, and a front end that waits for it at the destination.
struct Scene {
    front: Front,
    next: Front,
    model: Model,
    source: Daemon,
    destination: Daemon,
}

impl Scene {
    fn new() -> Self {
        Self::with(PRIVATE, PRIVATE)
    }

    fn with(source: &str, destination: &str) -> Self {
        let source = Daemon::start(source);
        let destination = Daemon::start(destination);
        let mut front = Front::with_queues(&source.socket(), 2);
        let model = Model::filled(&mut front, 1);
        Self { next: incoming(&destination, &front), front, model, source, destination }
    }

    fn mirror(&self) -> Mirror {
        Mirror::between(&self.source, &self.destination)
    }

    fn mirror_over(&self, link: Link) -> Mirror {
        Mirror::over(link, &self.source, &receive_on(&self.destination))
    }

    fn write(&mut self, offset: u64, len: u64) {
        let bytes = random_bytes(self.model.rng.u64(..), len);
        self.front.write(offset, &bytes).unwrap();
        self.model.bytes[offset as usize..][..bytes.len()].copy_from_slice(&bytes);
    }

    fn work(&mut self, rounds: usize) {
        self.model.rounds(&mut self.front, rounds);
    }

    /// From here on `front` is the destination's, and `next` the one that the guest has left.
    fn move_guest(&mut self) {
        move_guest(&mut self.front, &mut self.next);
        std::mem::swap(&mut self.front, &mut self.next);
    }

    fn close_the_old_front_end(&self) {
        self.next.stream.shutdown(std::net::Shutdown::Both).unwrap();
        eventually("the source is vacant", || self.source.disk()["client"].is_null());
    }

    /// Migrates the guest with a mirror that is to succeed, and checks every byte.
    fn finish(&mut self, mut mirror: Mirror) {
        self.move_guest();
        self.model.check_all(&mut self.front);
        self.work(2);
        self.close_the_old_front_end();
        assert_contains(&mirror.succeeds(), "The destination has the whole disk");
        assert_eq!([stage(&self.source), stage(&self.destination)], ["none", "none"]);
    }

    /// Starts a read of the first block, and sees that it is neither served nor refused.
    fn begin_held_read(&mut self) {
        let chain = self.front.chain(IN, 0, &[writable(DATA, 4096)]);
        self.front.submit(0, &chain);
        assert_stays("the read waits", 300, || {
            self.front.rings[0].reap(&self.front.memory).is_none()
        });
    }

    fn end_held_read(&mut self) {
        self.front.wait(0);
        assert_eq!(self.front.status(), Ok(()));
        assert!(self.front.memory.read(DATA, 4096) == self.model.bytes[..4096]);
    }
}

fn image_of(daemon: &Daemon) -> Vec<u8> {
    daemon.run("save image");
    std::fs::read(daemon.path("image")).unwrap()
}

fn is_blank(daemon: &Daemon) -> bool {
    image_of(daemon).iter().all(|&byte| byte == 0)
}

#[test]
fn a_working_guest_moves_back_and_forth_between_unlike_disks() {
    // The last block is only one sector long.
    let common = format!("--size {} --migratable --wipe-on-disconnect", 12 * MIB + 512);
    back_and_forth(Scene::with(
        &format!("{common} --device sim:0 --device ram --stripe-size 8K"),
        &format!("{common} --device sim:1 --thin"),
    ));
}

#[test]
fn a_working_guest_moves_back_and_forth_between_a_compressed_disk_and_a_plain_one() {
    let compressed = PRIVATE.replace("ram", "sim:0 --compress");
    back_and_forth(Scene::with(&compressed, PRIVATE));
}

fn back_and_forth(mut scene: Scene) {
    for _ in 0..4 {
        let mirror = scene.mirror();
        eventually("the mirror is in step", || {
            scene.work(1);
            mirror.said().contains("In step")
        });
        scene.work(3);
        scene.finish(mirror);
        assert!(is_blank(&scene.source), "the wipe that was put off has not been done");
        std::mem::swap(&mut scene.source, &mut scene.destination);
        scene.next = incoming(&scene.destination, &scene.front);
    }
}

#[test]
fn zeros_are_not_sent_and_replace_what_the_destination_had() {
    for thin in ["", "--thin"] {
        let flags = format!("--size 64M --device ram --migratable {thin}");
        let source = Daemon::start(&flags);
        let destination = Daemon::start(&flags);
        Front::connect(&destination.socket()).write(20 * MIB, &random_bytes(1, MIB)).unwrap();
        let mut sparse = random_bytes(2, MIB);
        sparse.chunks_mut(8192).for_each(|pair| pair[..4096].fill(0));
        Front::connect(&source.socket()).write(40 * MIB, &sparse).unwrap();
        eventually("the destination is vacant", || destination.disk()["client"].is_null());

        let receive = receive_on(&destination) + " --force";
        let mut mirror = Mirror::over(Link::default(), &source, &receive);
        mirror.succeeds();
        assert!((MIB / 2..MIB / 2 + 32 * KIB).contains(&mirror.carried()), "{}", mirror.carried());
        assert!(image_of(&source) == image_of(&destination));
    }
}

#[test]
fn a_mirror_that_is_refused_leaves_both_disks_as_they_were() {
    let source = Daemon::start(PRIVATE);
    let mut front = Front::connect(&source.socket());
    let model = Model::filled(&mut front, 1);
    let refused = |transport: &str, reason: &str| {
        let said = Mirror::with_transport(&source, transport).fails();
        assert_contains(said.lines().last().unwrap(), reason);
        assert!(!said.contains("is kept here"), "{said}");
        assert_eq!(stage(&source), "none");
    };
    for (flags, reason) in [
        ("--size 9M --migratable", "has 9437184 bytes (9 MiB), and the source's disk 8388608"),
        ("--size 8M --migratable --block-size 4096", "--block-size of 4096"),
        ("--size 8M", "needs --migratable"),
        ("--size 8M --migratable", "is in use by a guest"),
    ] {
        let destination = Daemon::start(&format!("--device ram {flags}"));
        let mut other = Front::connect(&destination.socket());
        let its_model = Model::filled(&mut other, 2);
        refused(&receive_on(&destination), reason);
        its_model.check_all(&mut other);
    }
    refused(&receive_on(&source), "is itself the source of a mirror");
    refused(&format!("{} --disk other", receive_on(&source)), "exit status: 1");
    refused("exit 255", "exit status: 255");
    refused("cat", "one end must be `mirror`, and the other `receive`");
    refused("echo Welcome to this host, dear user; cat", "'Welcome to this host' in place of");
    model.check_all(&mut front);
    drop(front);
    eventually("the disk is wiped as usual", || is_blank(&source));

    let plain = Daemon::start("--size 8M --device ram");
    assert_contains(&Mirror::between(&plain, &source).fails(), "needs --migratable");
    assert_contains(&source.refuses("receive"), "through pipes or Unix sockets");
}

fn await_commit(destination: &Daemon) {
    eventually("the destination has it all", || {
        let mut replies = destination.send(r#"{"command": "hand-over", "action": "show"}"#);
        replies.next().unwrap()["ok"]["awaits-guest"] == true
    });
}

#[test]
fn a_migration_that_is_cancelled_in_its_last_stage_can_be_tried_again() {
    let mut scene = Scene::new();
    let mirror = scene.mirror().in_step();
    for _ in 0..5 {
        scene.front.stop_rings();
        await_commit(&scene.destination);
        scene.front.start_rings().unwrap();
        scene.work(2);
    }
    scene.finish(mirror);
}

#[test]
fn a_guest_that_outran_its_data_is_held_until_mirror_runs_again_and_sends_the_rest() {
    let mut scene = Scene::new();
    let mut mirror = scene.mirror_over(Link::default()).in_step();
    // The destination has committed for this pause, and never hears that the guest has run on.
    scene.front.stop_rings();
    await_commit(&scene.destination);
    mirror.link.is_stalled.store(true, SeqCst);
    scene.front.start_rings().unwrap();
    scene.write(0, 64 * KIB);
    assert_contains(&mirror.break_pipe(), "run this again to finish");
    scene.write(MIB, 64 * KIB);
    scene.source.replace_child();
    scene.write(2 * MIB, 64 * KIB);
    scene.move_guest();
    scene.begin_held_read();
    scene.close_the_old_front_end();

    assert_eq!(stage(&scene.source), "unfinished");
    assert_contains(&scene.source.refuses("remove disk"), "run `mirror` again");
    let mut again = scene.mirror_over(Link::default());
    scene.end_held_read();
    again.succeeds();
    assert!(again.carried() < 3 * MIB, "{} bytes were sent again", again.carried());
    scene.model.check_all(&mut scene.front);
    assert!(is_blank(&scene.source));
    scene.source.run("remove disk");
}

#[test]
#[ignore = "slow"]
fn the_wait_for_data_ends_in_errors_and_the_source_keeps_it_from_all_others() {
    let mut scene = Scene::new();
    let receive = receive_on(&scene.destination) + " --wait 1";
    Mirror::over(Link::default(), &scene.source, &receive).in_step().break_pipe();
    assert_eq!(stage(&scene.destination), "incomplete");
    scene.move_guest();
    assert_eq!(scene.front.read(0, 4096), Err(IOERR));
    assert_contains(&scene.destination.log(), "is refused");
    scene.close_the_old_front_end();

    let mut newcomer = Front::connect(&scene.source.socket());
    assert_eq!(newcomer.read(0, 4096), Err(IOERR));
    assert_eq!(newcomer.write(0, &[1; 4096]), Err(IOERR));
    drop(newcomer);

    scene.mirror().succeeds();
    eventually("the guest is served after all", || scene.front.read(0, 4096).is_ok());
    scene.model.check_all(&mut scene.front);
}

#[test]
fn a_lost_confirmation_is_made_good_without_touching_the_running_guest() {
    for closes_first in [true, false] {
        let mut scene = Scene::new();
        let mut mirror = scene.mirror_over(Link::default()).in_step();
        scene.move_guest();
        scene.work(3);
        mirror.break_pipe();
        if closes_first {
            scene.close_the_old_front_end();
        }
        let mut again = scene.mirror();
        if !closes_first {
            again.await_words("In step");
            scene.close_the_old_front_end();
        }
        again.succeeds();
        scene.model.check_all(&mut scene.front);
        assert!(is_blank(&scene.source));
    }
}

#[test]
fn a_source_that_has_been_wiped_cannot_replace_what_it_has_delivered() {
    let mut scene = Scene::new();
    let mut mirror = scene.mirror().in_step();
    scene.front.stop_rings();
    scene.front.stream.shutdown(std::net::Shutdown::Both).unwrap();
    mirror.succeeds();
    assert_eq!(stage(&scene.destination), "received");
    assert_contains(&scene.mirror().fails(), "is in use by a guest");
    scene.next.stream.shutdown(std::net::Shutdown::Both).unwrap();
    eventually("the copy is still kept with no front end there", || {
        scene.mirror().fails().contains("a guest that has yet to come")
    });
    assert!(image_of(&scene.destination) == scene.model.bytes);
    scene.destination.run("wipe --force");
    scene.mirror().succeeds();
    scene.model.bytes.fill(0);
    assert!(image_of(&scene.destination) == scene.model.bytes);
}

#[test]
fn a_source_whose_guest_runs_on_after_all_cannot_write_to_the_destinations() {
    let mut scene = Scene::new();
    let mut mirror = scene.mirror().in_step();
    scene.move_guest();
    scene.model.check_all(&mut scene.front);
    scene.next.clear_rings();
    scene.next.start_rings().unwrap();
    scene.next.write(0, &random_bytes(9, MIB)).unwrap();
    assert_contains(&mirror.fails(), "a guest has used 'disk' since the mirror began");
    scene.model.check_all(&mut scene.front);
}

#[test]
fn a_source_keeps_its_disk_until_the_destination_has_heard_of_the_end() {
    let scene = Scene::new();
    // This passes on every frame but the last.
    let link = Link { breaks_at: Some(b"\"end\""), ..Link::default() };
    let mut mirror = scene.mirror_over(link).in_step();
    scene.front.stop_rings();
    scene.front.stream.shutdown(std::net::Shutdown::Both).unwrap();
    assert_contains(&mirror.fails(), "The disk is kept here");
    assert!(image_of(&scene.source) == scene.model.bytes);
    scene.mirror().succeeds();
    assert!(is_blank(&scene.source) && image_of(&scene.destination) == scene.model.bytes);
}

#[test]
#[ignore = "slow"]
fn a_stall_holds_up_neither_the_guest_nor_its_front_end_nor_the_next_mirror() {
    let mut scene = Scene::new();
    let slow = Link { bytes_per_second: (16 * MIB).into(), ..Link::default() };
    let mut stalled = scene.mirror_over(slow).in_step();
    stalled.link.is_stalled.store(true, SeqCst);
    scene.write(0, 8 * MIB);
    stalled.await_words("The pipe has stalled");
    // With the brake still on, these would take 250 ms each, until the stalled mirror gave up.
    for block in 0..400 {
        scene.write(block * 4096, 4096);
    }
    scene.front.stop_rings();
    scene.front.start_rings().unwrap();
    assert_eq!(stage(&scene.source), "stalled");

    let mirror = scene.mirror().in_step();
    assert_contains(&stalled.fails(), "another `mirror` has taken over");
    assert_contains(&scene.destination.log(), "a newer stream of the same mirror has taken over");
    assert_contains(&scene.mirror().fails(), "a mirror is copying 'disk'");
    scene.finish(mirror);
}

#[test]
#[ignore = "slow"]
fn a_guest_that_outruns_the_link_is_slowed_until_it_is_in_step() {
    let flags = "--size 24M --device ram --migratable";
    let mut scene = Scene::with(flags, flags);
    let mirror = scene.mirror_over(Link { bytes_per_second: (12 * MIB).into(), ..Link::default() });
    let mut offsets = (0..24 * MIB).step_by(64 << 10).cycle();
    let mut write_on = |scene: &mut Scene| {
        let offset = offsets.next().unwrap();
        let block = &mut scene.model.bytes[offset as usize..][..64 << 10];
        block[0] = block[0].wrapping_add(1);
        scene.front.write(offset, block).unwrap();
    };
    let began = std::time::Instant::now();
    while !mirror.said().contains("In step") {
        assert!(began.elapsed() < PATIENCE, "the mirror does not converge");
        write_on(&mut scene);
    }
    assert_contains(&mirror.said(), "Catching up");
    for _ in 0..200 {
        write_on(&mut scene);
    }
    // Unchecked, those writes would have left 12 MiB.
    let left = scene.source.disk()["mirror"]["bytes-left"].as_u64().unwrap();
    assert!(left < 4 * MIB, "{left} bytes are left");
    scene.finish(mirror);
}

#[test]
fn a_damaged_stream_is_refused_and_the_next_one_carries_on() {
    let mut scene = Scene::new();
    let mut damaged = scene.mirror_over(Link { damage_at: (6 * MIB).into(), ..Link::default() });
    assert_contains(&damaged.fails(), "the destination says: the stream is damaged");
    scene.work(1);
    let mirror = scene.mirror().in_step();
    scene.finish(mirror);
}

#[test]
fn kills_and_restarts_of_either_serving_process_do_not_end_the_mirror() {
    let flags = "--size 16M --device sim:0 --device ram --migratable";
    let mut scene = Scene::with(flags, flags);
    let mirror = scene.mirror();
    let disturb = || {
        for (round, daemon) in [&scene.source, &scene.destination].repeat(3).iter().enumerate() {
            eventually("a stream runs", || {
                stage(&scene.destination) == "receiving"
                    && ["copying", "catching-up", "in-step"].contains(&&*stage(&scene.source))
            });
            if round < 4 {
                daemon.replace_child();
            } else {
                daemon.run("restart");
            }
            eventually("the mirror notices", || {
                mirror.said().matches("Carrying on").count() > round
            });
        }
    };
    during(disturb, || scene.model.round(&mut scene.front));
    scene.finish(mirror);
}

#[test]
#[ignore = "needs PoCL"]
fn a_destination_that_has_lost_what_it_confirmed_is_filled_anew() {
    let mut scene = Scene::with(PRIVATE, "--size 8M --device opencl:0 --migratable");
    let mut mirror = scene.mirror().in_step();
    scene.destination.replace_child();
    mirror.await_words("Carrying on");
    scene.finish(mirror);
}

#[test]
fn a_destination_whose_device_has_failed_confirms_no_commit() {
    let scene = Scene::with(PRIVATE, "--size 8M --device sim:0 --migratable");
    let receive = receive_on(&scene.destination) + " --disk disk";
    let mut mirror = Mirror::with_transport(&scene.source, &receive).in_step();
    eventually("all is confirmed", || scene.source.disk()["mirror"]["bytes-left"] == 0);
    // The stream has nothing to write, so it is another disk's guest that meets the failure.
    scene.destination.run("add --socket-path other.sock --size 4M --device sim:0");
    let mut other = Front::connect(&scene.destination.path("other.sock"));
    scene.destination.fault("sim:0", "lost");
    assert_eq!(other.read(0, 4096), Err(IOERR));
    eventually("the loss is known", || {
        scene.destination.disk()["homes"][0]["lost-bytes"].as_u64() > Some(0)
    });
    scene.front.stop_rings();
    scene.front.stream.shutdown(std::net::Shutdown::Both).unwrap();
    mirror.fails();
    assert_eq!(stage(&scene.source), "unfinished");
    assert!(image_of(&scene.source) == scene.model.bytes);
}

#[test]
fn kills_during_the_guests_pause_lose_nothing() {
    let mut scene = Scene::new();
    let mut mirror = scene.mirror_over(Link::default()).in_step();
    mirror.link.is_stalled.store(true, SeqCst);
    scene.write(0, 2 * MIB);
    scene.move_guest();
    scene.begin_held_read();
    mirror.break_pipe();
    scene.source.replace_child();
    scene.destination.replace_child();
    let mut again = scene.mirror();
    scene.end_held_read();
    scene.source.replace_child();
    scene.close_the_old_front_end();
    again.succeeds();
    scene.model.check_all(&mut scene.front);
}

#[test]
fn a_kill_in_the_wipe_that_follows_a_delivery_does_not_fail_the_mirror() {
    let mut scene = Scene::with(&PRIVATE.replace("ram", "sim:0"), PRIVATE);
    let mut mirror = scene.mirror().in_step();
    scene.move_guest();
    scene.model.check_all(&mut scene.front);
    scene.source.fault("sim:0", "hang");
    scene.next.stream.shutdown(std::net::Shutdown::Both).unwrap();
    eventually("the disk is delivered", || {
        let claims = scene.source.send(r#"{"command": "hand-over", "action": "show"}"#).last();
        claims.unwrap()["ok"]["is-owed"] == false
    });
    scene.source.kill_child();
    scene.source.fault("sim:0", "");
    assert_contains(&mirror.succeeds(), "Carrying on");
    scene.model.check_all(&mut scene.front);
}

#[test]
fn a_cancel_gives_the_disk_back_only_while_its_guest_runs() {
    let mut scene = Scene::new();
    let mut mirror = scene.mirror().in_step();
    mirror.signal(Signal::TERM);
    assert_contains(&mirror.fails(), "error: cancelled\n");
    assert_eq!(stage(&scene.source), "none");
    // Nobody notes these, so the next mirror must start afresh.
    scene.work(3);

    let mut mirror = scene.mirror().in_step();
    scene.front.stop_rings();
    mirror.signal(Signal::TERM);
    assert_contains(&mirror.fails(), "cancelled. The disk is kept here");
    scene.front.start_rings().unwrap();
    let mirror = scene.mirror().in_step();
    scene.finish(mirror);
}

#[test]
fn a_cancel_gives_back_a_disk_that_has_had_no_guest() {
    let data = random_bytes(1, 8 * MIB);
    let source = Launch::new(&format!("{PRIVATE} --load image")).file("image", data).start();
    let destination = Daemon::start(PRIVATE);
    let slow = Link { bytes_per_second: (64 * KIB).into(), ..Link::default() };
    let mut mirror = Mirror::over(slow, &source, &receive_on(&destination));
    await_stage(&destination, "receiving");
    mirror.await_words("0%");
    mirror.signal(Signal::TERM);
    assert_contains(&mirror.fails(), "error: cancelled\n");
    assert_eq!(stage(&source), "none");
}

#[test]
fn a_mirror_into_a_full_disk_goes_on_once_its_limit_is_raised() {
    let roomy = "--size 32M --device ram --migratable";
    let mut scene = Scene::with(roomy, &format!("{roomy} --thin --memory-limit 8M"));
    assert_contains(&scene.mirror().fails(), "has failed or is full");
    assert_contains(&scene.destination.run("limit --memory-limit 32M"), "may take 32 MiB");
    let mirror = scene.mirror().in_step();
    scene.finish(mirror);
}

#[test]
fn a_destination_that_was_left_for_another_starts_afresh() {
    let mut scene = Scene::new();
    scene.mirror_over(Link::default()).in_step().break_pipe();
    scene.work(3);
    let other = Daemon::start(PRIVATE);
    Mirror::over(Link::default(), &scene.source, &receive_on(&other)).in_step().break_pipe();
    let mirror = scene.mirror().in_step();
    scene.finish(mirror);
}

#[test]
fn a_mirror_ends_for_growth_and_goes_on_once_both_disks_have_grown() {
    let mut scene = Scene::new();
    let mut mirror = scene.mirror().in_step();
    scene.source.run("resize --size 12M");
    assert_contains(&mirror.fails(), "`resize` the destination's too");
    scene.model.bytes.resize(12 << 20, 0);
    scene.write(11 * MIB, MIB);
    scene.destination.run("resize --size 12M");
    let mirror = scene.mirror().in_step();
    scene.finish(mirror);
}

#[test]
fn a_destination_that_cannot_store_says_so() {
    let mut scene = Scene::with(PRIVATE, "--size 8M --device sim:0 --migratable");
    let mut mirror = scene.mirror().in_step();
    scene.destination.fault("sim:0", "error");
    eventually("the mirror notices", || {
        scene.write(0, 4096);
        stage(&scene.source) == "unfinished"
    });
    assert_contains(&mirror.fails(), "the destination says: 'disk' gives I/O errors");
    scene.model.check_all(&mut scene.front);
}

#[test]
fn only_force_or_the_daemons_end_takes_a_disk_from_a_mirror() {
    let mut scene = Scene::new();
    let mut mirror = scene.mirror().in_step();
    scene.next.stream.shutdown(std::net::Shutdown::Both).unwrap();
    assert_contains(&scene.destination.refuses("wipe"), "is being copied by a mirror");
    scene.destination.run("remove disk --force");
    assert_contains(&mirror.fails(), "the disk is being wiped or removed");

    let destination = Daemon::start(PRIVATE);
    let mut mirror = Mirror::between(&scene.source, &destination).in_step();
    assert!(scene.source.stop().success());
    mirror.fails();
    await_stage(&destination, "incomplete");
}
