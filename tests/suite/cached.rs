//! Disks that are served from a file through a cache: `--backing` and `--base`.

mod guests;
mod qcow2;

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::cards::build_double;
use crate::support::front::*;
use crate::support::ring::{readable, writable};
use crate::support::*;

fn on_image(flags: &str, image: &[u8]) -> Launch {
    Launch::new(&format!("--device sim:0 --pin never {flags}")).file("image.raw", image)
}

fn on_bad_storage(launch: Launch) -> Launch {
    let double = build_double(&launch, "tests/host/bad_storage.c", "storage.so", &[]);
    launch.variable("LD_PRELOAD", &double)
}

fn cache(daemon: &Daemon, figure: &str) -> u64 {
    daemon.disk()["cache"][figure].as_u64().unwrap()
}

/// Reads `expected` at `offset` until none of it misses.
fn warm(daemon: &Daemon, front: &mut Front, offset: u64, expected: &[u8]) {
    eventually("all of it hits", || {
        misses_of(daemon, || front.assert_holds(offset, expected)) == 0
    });
}

fn misses_of(daemon: &Daemon, read: impl FnOnce()) -> u64 {
    let before = cache(daemon, "misses");
    read();
    cache(daemon, "misses") - before
}

fn flush(front: &mut Front) -> Result<u32, u8> {
    front.request(FLUSH, 0, &[])
}

#[test]
fn writes_and_discards_reach_the_file_and_no_command_takes_them_out() {
    let mut model = Model::cached(random_bytes(1, 8 * MIB + 1536), 1);
    let mut daemon = on_image("--backing image.raw", &model.bytes).start();
    let mut front = Front::with_queues(&daemon.socket(), 2);
    assert_eq!((front.capacity(), front.config(32, 1)), (8 * MIB + 1536, vec![1]));
    model.rounds(&mut front, 20);
    warm(&daemon, &mut front, 0, &model.bytes);
    daemon.kill_all();
    assert!(fs::read(daemon.path("image.raw")).unwrap() == model.bytes);

    let daemon = daemon.into_launch().start();
    let mut front = Front::with_queues(&daemon.socket(), 2);
    model.rounds(&mut front, 5);
    assert_contains(&daemon.refuses("save copy.raw"), "in its backing file already");
    assert_contains(&daemon.refuses("resize --size 1G"), "size of its backing file");
    daemon.see_off(front);
    daemon.run("wipe");
    assert_eq!(cache(&daemon, "cached-bytes"), 0);
    daemon.run("remove --disk disk");
    assert!(fs::read(daemon.path("image.raw")).unwrap() == model.bytes);
}

#[test]
fn a_miss_holds_up_no_hit_and_a_kill_meanwhile_loses_no_request() {
    let image = random_bytes(1, 8 * MIB);
    let daemon = on_bad_storage(on_image("--backing image.raw", &image)).start();
    let mut front = Front::connect(&daemon.socket());
    warm(&daemon, &mut front, 0, &image[..4096]);
    daemon.fault("storage-slow-end", "");
    let (header_at, data_at) = (HEADER + 1024, DATA + MIB);
    front.memory.write(header_at, &header(IN, 5 * MIB));
    let miss = [readable(header_at, 16), writable(data_at, 4096), writable(header_at + 16, 1)];
    let head = front.submit(0, &miss);
    // These are more than the ring has entries, and than a queue has in flight.
    (0..1100).for_each(|_| front.assert_holds(0, &image[..4096]));
    daemon.replace_child();
    front.assert_holds(4096, &image[4096..8192]);
    fs::remove_file(daemon.path("storage-slow-end")).unwrap();
    assert_eq!(front.wait(0), (head, 4097));
    assert!(front.memory.read(data_at, 4096) == image[5 * MIB as usize..][..4096]);
    front.assert_holds(0, &image);
    assert_eq!(front.reconnects, 0);
}

#[test]
fn a_failed_flush_stays_failed_and_a_guest_without_flushes_gets_durable_writes() {
    let daemon = on_bad_storage(on_image("--backing image.raw", &[0; 8192])).start();
    daemon.fault("storage-volatile", "");
    let profile = Profile { features: !(1 << 9), ..Profile::default() };
    let mut front = Front::with(&daemon.socket(), profile);
    front.write(512, &[1; 512]).unwrap();
    assert_eq!(fs::read(daemon.path("durable")).unwrap()[512], 1);
    daemon.see_off(front);

    let mut front = Front::connect(&daemon.socket());
    front.write(512, &[2; 512]).unwrap();
    assert_eq!(fs::read(daemon.path("durable")).unwrap()[512], 1);
    flush(&mut front).unwrap();
    assert_eq!(fs::read(daemon.path("durable")).unwrap()[512], 2);

    daemon.fault("storage-flush-fails", "");
    assert_eq!(flush(&mut front), Err(IOERR));
    fs::remove_file(daemon.path("storage-flush-fails")).unwrap();
    assert_eq!(flush(&mut front), Err(IOERR));
    daemon.replace_child();
    assert_eq!(flush(&mut front), Err(IOERR));
    assert_contains(&daemon.run("status --disk disk"), "a flush has FAILED");
}

#[test]
fn a_write_that_the_file_refuses_is_an_error_and_is_not_cached() {
    let daemon = on_bad_storage(on_image("--backing image.raw", &[1; 8192])).start();
    let mut front = Front::connect(&daemon.socket());
    warm(&daemon, &mut front, 0, &[1; 8192]);
    daemon.fault("storage-full", "");
    assert_eq!(front.write(0, &[2; 4096]), Err(IOERR));
    warm(&daemon, &mut front, 0, &[1; 8192]);
}

#[test]
fn a_lost_or_full_card_is_only_a_miss() {
    for fault in ["lost", "ecc", "capacity=0"] {
        let mut model = Model::cached(random_bytes(1, 8 * MIB), 1);
        let daemon = on_image("--backing image.raw", &model.bytes).start();
        let mut front = Front::with_queues(&daemon.socket(), 2);
        warm(&daemon, &mut front, 0, &model.bytes[..MIB as usize]);
        daemon.fault("sim:0", fault);
        for _ in 0..2 {
            model.rounds(&mut front, 10);
            model.check_all(&mut front);
            daemon.replace_child();
        }
    }
}

#[test]
fn one_long_scan_leaves_the_hot_pages_in_the_cache() {
    for flags in ["", "--compress"] {
        let image = pages::with_noise(1, 64 * MIB, 2000);
        let daemon =
            on_image(&format!("--backing image.raw --memory-limit 8M {flags}"), &image).start();
        let (hot, cold) = image.split_at(4 * MIB as usize);
        let mut front = Front::connect(&daemon.socket());
        warm(&daemon, &mut front, 0, hot);
        front.assert_holds(4 * MIB, cold);
        assert_eq!(misses_of(&daemon, || front.assert_holds(0, hot)), 0);
        assert_eq!(cache(&daemon, "memory-bytes"), 8 * MIB);
        assert_eq!(cache(&daemon, "cached-bytes") > 8 * MIB, flags == "--compress");
    }
}

#[test]
fn disks_on_one_base_share_its_cache_and_see_no_other_disks_writes() {
    let base = random_bytes(1, 8 * MIB);
    let address = crate::cards::free_address();
    let daemon = on_image(&format!("--base image.raw --metrics {address}"), &base).start();
    daemon
        .run("add --socket-path other.sock --base image.raw --size 12M --compress --device sim:0");
    let mut fronts = ["disk.sock", "other.sock"].map(|it| Front::connect(&daemon.path(it)));
    let larger = [&base[..], &[0; 4 * MIB as usize]].concat();
    warm(&daemon, &mut fronts[0], 0, &base);
    fronts[1].assert_holds(0, &larger);
    let other: Value = daemon.status()["disks"][1]["cache"].take();
    assert_eq!(
        (&other["misses"], &other["hits"], &other["disks"]),
        (&0.into(), &2048.into(), &2.into())
    );
    assert_eq!(cache(&daemon, "cached-bytes"), 8 * MIB);
    let metrics = crate::cards::metrics(&address);
    assert_contains(&metrics, "vram_cache_hits_total{disk=\"other\"} 2048");

    let mut models = [Model::cached(base.clone(), 1), Model::cached(larger.clone(), 2)];
    for _ in 0..2 {
        for (model, front) in models.iter_mut().zip(&mut fronts) {
            model.rounds(front, 5);
            model.check_all(front);
        }
        daemon.replace_child();
    }
    assert_eq!(cache(&daemon, "disks"), 2);
    daemon.run("save saved.raw --disk other");
    assert!(fs::read(daemon.path("saved.raw")).unwrap() == models[1].bytes);

    drop(fronts);
    eventually("it can be wiped", || {
        daemon.subcommand("wipe --disk other").output().unwrap().status.success()
    });
    daemon.run("remove --disk disk");
    warm(&daemon, &mut Front::connect(&daemon.path("other.sock")), 0, &larger);
    assert!(fs::read(daemon.path("image.raw")).unwrap() == base);
}

#[test]
fn the_cache_gives_way_before_any_data_moves() {
    let image = random_bytes(1, 32 * MIB);
    let launch = on_image("--backing image.raw", &image).hooks("quick-sharing");
    let daemon = launch.file("sim:0", format!("others={MIB}")).start();
    daemon.run("add --socket-path plain.sock --size 32M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    warm(&daemon, &mut front, 0, &image);
    let parked = || daemon.status()["disks"][1]["parked-bytes"].as_u64().unwrap();
    daemon.run("limit --vram-limit 44M");
    assert_eq!((cache(&daemon, "memory-bytes"), parked()), (12 * MIB, 0));
    daemon.run("limit --vram-limit 20M");
    assert_eq!((cache(&daemon, "memory-bytes"), parked()), (0, 12 * MIB));
    front.assert_holds(0, &image);

    daemon.run("limit --vram-limit 0");
    daemon.run("park");
    daemon.replace_child();
    front.assert_holds(0, &image);
    assert_eq!(cache(&daemon, "memory-bytes"), 0);
    assert!(
        daemon.status()["devices"].as_array().unwrap().iter().all(|it| it["device"] != "sim:0")
    );
    daemon.run("unpark");
    warm(&daemon, &mut front, 0, &image);
}

#[test]
fn a_cache_makes_room_on_a_full_card_for_a_new_disk() {
    let image = random_bytes(1, 32 * MIB);
    let daemon = on_image("--backing image.raw", &image).start();
    warm(&daemon, &mut Front::connect(&daemon.socket()), 0, &image);
    daemon.fault("sim:0", &format!("capacity={}", 48 * MIB));
    daemon.run("add --socket-path plain.sock --size 32M --device sim:0");
    assert_eq!(cache(&daemon, "memory-bytes"), 0);
}

#[test]
#[ignore = "needs qemu-io"]
fn both_are_locked_as_qemu_locks_them_and_bypass_the_page_cache() {
    for flag in ["--backing", "--base"] {
        let image = random_bytes(1, 8 * MIB);
        let daemon = on_image(&format!("{flag} image.raw"), &image).start();
        daemon.replace_child();
        let qemu_io = |words: &str| {
            let mut command = Command::new("qemu-io");
            command.args(words.split_whitespace()).args(["-f", "raw", "-c", "length"]);
            command.arg(daemon.path("image.raw")).output().unwrap().status.success()
        };
        assert_eq!([qemu_io(""), qemu_io("-r")], [false, true]);
        assert_contains(
            &daemon.refuses("add --socket-path b.sock --backing image.raw"),
            "it is in use",
        );

        let file = fs::File::open(daemon.path("image.raw")).unwrap();
        file.sync_all().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        Front::connect(&daemon.socket()).assert_holds(0, &image);
        let resident =
            output_of(Command::new("fincore").args(["-nbo", "RES"]).arg(daemon.path("image.raw")));
        let is_in_ram = rustix::fs::fstatfs(&file).unwrap().f_type == libc::TMPFS_MAGIC;
        assert_eq!(resident.trim(), if is_in_ram { "8388608" } else { "0" });
        daemon.await_vacancy();
        daemon.run("remove --disk disk");
        eventually("the lock has gone", || qemu_io(""));
    }
}

#[test]
fn both_wait_in_a_stow_for_their_guests_and_their_files_stay_where_they_are() {
    for flag in ["--backing", "--base"] {
        let mut model = Model::cached(random_bytes(1, 4 * MIB), 1);
        let launch = on_image(&format!("{flag} image.raw"), &model.bytes);
        let state = launch.folder.path().to_str().unwrap().to_owned();
        let daemon = launch.variable("STATE_DIRECTORY", &state).start();
        let mut front = Front::connect(&daemon.socket());
        model.rounds(&mut front, 5);
        daemon.send(r#"{"command": "expect-stop", "manner": "stow"}"#).last();
        daemon::signal(daemon.parent(), rustix::process::Signal::TERM);
        let launch = daemon.into_launch();
        let metadata = launch.folder.path().join("image.raw").metadata().unwrap();
        assert_eq!(std::os::unix::fs::MetadataExt::nlink(&metadata), 1);
        let daemon = launch.start();
        assert_contains(&daemon.log(), "taken up from where the last daemon kept it");
        front.reconnect();
        model.rounds(&mut front, 5);
        warm(&daemon, &mut front, 0, &model.bytes);
    }
}

#[test]
fn what_does_not_go_with_them_is_refused_and_the_file_is_left_alone() {
    for (flags, why) in [
        ("--backing image.raw --base image.raw", "a disk has one file"),
        ("--backing image.raw --swap", "one guest's memory for the next"),
        ("--backing image.raw --wipe-on-disconnect", "never wiped"),
        ("--backing image.raw --size 1M", "leave --size out"),
        ("--backing image.raw --block-size 4096", "truncate -s %4096"),
        ("--backing image.raw --migratable", "saved or migrated"),
        ("--backing /dev/null", "it is empty"),
        ("--base image.raw --swap", "a blank disk of its own"),
        ("--base image.raw --migratable", "saved or migrated"),
        ("--base image.raw --save-on-exit other.raw", "always starts from that file"),
        ("--base image.raw --size 4096", "and the disk only 4096"),
        ("--base missing.raw", "No such file"),
    ] {
        let launch = on_image(flags, &[7; 8704]);
        assert_contains(&launch.fails(), why);
        assert_eq!(fs::read(launch.folder.path().join("image.raw")).unwrap(), [7; 8704]);
    }
}

#[test]
#[ignore = "slow"]
fn bench_holds_each_row_against_its_reference() {
    let launch = Launch::bare(
        "bench --cached . --device ram --size 16M --milliseconds 20 --settle 0 --guest-memory 8M --json",
    );
    let report: Value = serde_json::from_str(&output_of(&mut launch.command())).unwrap();
    let figures = report["cached"].as_array().unwrap();
    assert_eq!(figures.len(), 10);
    assert!(
        figures
            .iter()
            .all(|it| it["value"].is_f64() && it["reference"]["value"].as_f64() > Some(0.0)),
        "{report}"
    );
    assert_eq!(figures[5]["value"], figures[5]["reference"]["value"], "ten disks share one cache");
}

#[test]
fn a_running_guest_carries_on_only_with_its_own_backing_file() {
    for (next, is_served) in [("image.raw", true), ("other.raw", false)] {
        let mut daemon =
            on_image("--backing image.raw", &[1; 8192]).file("other.raw", [2; 8192]).start();
        let mut front = Front::connect(&daemon.socket());
        front.write(0, &[3; 512]).unwrap();
        daemon.kill_all();
        let mut launch = daemon.into_launch();
        launch.flags = launch.flags.replace("image.raw", next);
        let daemon = launch.start();
        front.reconnect();
        // This front end keeps no in-flight region, so its queue must start with no request
        // waiting.
        eventually("the guest is judged", || {
            let client = daemon.disk()["client"].take();
            client["orphaned"] == true || (is_served && !daemon.queue_threads().is_empty())
        });
        daemon.await_idle_queues();
        assert_eq!(front.read(0, 512).ok(), is_served.then(|| vec![3; 512]));
    }
}
