//! Compressed disks: what they take and return, how they fill up, and what they keep through it
//! all.

mod cold;
mod refilling;

use std::fs;

use serde_json::Value;

use crate::support::front::{DISCARD, IOERR, range};
use crate::support::pages::{PAGE, page_with_noise, varied, with_noise};
use crate::support::*;

pub fn figure(daemon: &Daemon, name: &str) -> u64 {
    daemon.disk()["compression"][name].as_u64().unwrap()
}

/// Queues hand their writes in when they go to sleep, so only that shows that none is on its way.
pub fn await_compressors(daemon: &Daemon) {
    eventually("all pages are compressed", || {
        let are_queues_asleep = daemon.queue_threads().iter().all(|it| it.contains("State:\tS"));
        are_queues_asleep && figure(daemon, "waiting-bytes") == 0
    });
}

fn await_memory(daemon: &Daemon, most: u64) {
    eventually("memory is returned", || figure(daemon, "memory-bytes") <= most);
}

fn start(flags: &str) -> (Daemon, Front) {
    let daemon = Daemon::start(&format!("--compress {flags}"));
    let front = Front::connect(&daemon.socket());
    (daemon, front)
}

/// Writes `data` from the disk's start until it is full, and returns how much has fitted.
fn fill_up(front: &mut Front, data: &[u8]) -> u64 {
    let mut done = 0;
    for step in [256 * KIB, PAGE] {
        while front.write(done, &data[done as usize..][..step as usize]).is_ok() {
            done += step;
        }
    }
    done
}

#[test]
fn memory_follows_what_is_stored_and_all_of_it_comes_back() {
    let (daemon, mut front) = start("--size 128M --device sim:0");
    assert_eq!(
        (daemon.held_on("sim:0"), daemon.disk()["compression"]["ratio"].take()),
        (0, Value::Null)
    );
    let mut data = random_bytes(1, 48 * MIB);
    front.write(0, &data).unwrap();
    await_compressors(&daemon);
    assert_eq!(figure(&daemon, "stored-bytes"), 48 * MIB);
    await_memory(&daemon, 52 * MIB);
    assert!(daemon.held_on("sim:0") >= 48 * MIB);

    // Three of every four pages shrink to almost nothing, which leaves every slab in use.
    let mut rng = fastrand::Rng::with_seed(1);
    for (index, pages) in data.chunks_mut(4 * PAGE as usize).enumerate() {
        let smaller = [0; 3].map(|_| page_with_noise(&mut rng, 100)).concat();
        pages[..smaller.len()].copy_from_slice(&smaller);
        front.write(index as u64 * 4 * PAGE, &smaller).unwrap();
    }
    await_memory(&daemon, 16 * MIB);
    assert_eq!(daemon.disk()["compression"]["ratio"], 3.0);
    assert_contains(&daemon.run("status -v"), "Compression: 48 MiB stored in 16 MiB, ratio 3.00");
    front.assert_holds(0, &data);

    front.zero(DISCARD, &range(0, 48 * MIB, 0)).unwrap();
    eventually("all is returned", || figure(&daemon, "host-bytes") + daemon.held_on("sim:0") == 0);
    assert_eq!(figure(&daemon, "stored-bytes"), 0);
    Model::new(48 * MIB, 0).check_all(&mut front);
}

#[test]
fn pages_of_one_word_take_no_device_memory_and_an_empty_terabyte_no_host_memory() {
    let (daemon, mut front) = start("--size 1T --device sim:0");
    for offset in (0..1 << 40).step_by(1 << 30) {
        assert_eq!(front.read(offset, PAGE).unwrap(), [0; PAGE as usize]);
    }
    assert_eq!(figure(&daemon, "host-bytes"), 0);
    assert!(daemon.proc_status("RssAnon") + daemon.proc_status("RssShmem") < 16 * KIB);

    let words = [0, u64::MAX, 0x5a5a_5a5a_5a5a_5a5a, 0x7f12_3456_789a, 0xdead_beef_cafe_f00d];
    let data = words.map(|word: u64| word.to_le_bytes().repeat(512)).concat().repeat(200);
    let offset = (1 << 40) - data.len() as u64;
    front.write(offset, &data).unwrap();
    await_compressors(&daemon);
    await_memory(&daemon, 0);
    daemon.replace_child();
    front.assert_holds(offset, &data);
    assert_eq!(figure(&daemon, "stored-bytes"), data.len() as u64 / 5 * 4);
}

#[test]
fn a_full_disk_fails_a_write_whole_and_takes_what_needs_no_more_room() {
    // The limit, and a card that has no more.
    for (flags, fault) in [("--memory-limit 12M", ""), ("", "capacity=13000000")] {
        let launch = Launch::new(&format!("--compress --size 64M --device sim:0 {flags}"));
        let daemon = launch.file("sim:0", fault).start();
        assert_contains(&daemon.log(), "A write CAN FAIL");
        let mut front = Front::connect(&daemon.socket());
        let mut data = [with_noise(1, 4 * MIB, 1000), random_bytes(2, 16 * MIB)].concat();
        let fitted = fill_up(&mut front, &data);
        assert!((14 * MIB..15 * MIB).contains(&fitted), "{fitted}");
        assert_eq!(daemon.held_on("sim:0"), 12 * MIB);
        assert_contains(&daemon.log(), "the disk is full");
        data[fitted as usize..].fill(0);

        // Its first pages would fit.
        let larger = [with_noise(3, 64 * KIB, 500), random_bytes(4, 512 * KIB)].concat();
        assert_eq!(front.write(0, &larger), Err(IOERR));
        front.assert_holds(0, &data);

        for (offset, no_larger) in [
            (0, data[..MIB as usize].to_vec()),
            (5 * MIB, random_bytes(5, 3 * MIB)),
            (MIB, with_noise(6, MIB, 300)),
            (9 * MIB, with_noise(7, 3 * MIB, 500)),
        ] {
            front.write(offset, &no_larger).unwrap();
            data[offset as usize..][..no_larger.len()].copy_from_slice(&no_larger);
        }
        // What those have saved can be used, even by pages of another size.
        let gained = random_bytes(8, MIB);
        front.write(32 * MIB, &gained).unwrap();
        data[12 << 20..13 << 20].copy_from_slice(&varied(7, MIB));
        front.write(12 * MIB, &data[12 << 20..13 << 20]).unwrap();
        assert_eq!(front.write(40 * MIB, &random_bytes(9, 3 * MIB)), Err(IOERR));
        front.zero(DISCARD, &range(40 * MIB, 3 * MIB, 0)).unwrap();
        front.zero(DISCARD, &range(4 * MIB, 4 * MIB, 0)).unwrap();
        data[4 << 20..8 << 20].fill(0);
        front.write(40 * MIB, &random_bytes(9, 3 * MIB)).unwrap();
        daemon.replace_child();
        front.assert_holds(0, &data);
        front.assert_holds(32 * MIB, &gained);
    }
}

#[test]
#[ignore = "slow"]
fn kills_while_a_full_disk_is_overwritten_lose_no_page_and_no_room() {
    let (daemon, mut front) = start("--size 16M --memory-limit 4M --device sim:0");
    let fitted = fill_up(&mut front, &random_bytes(1, 8 * MIB));
    daemon.fault("sim:0", "slow");
    let mut seed = 1;
    let overwrite = || {
        seed += 1;
        let data = random_bytes(seed, fitted);
        front.write(0, &data).unwrap();
        front.assert_holds(0, &data);
    };
    let kills = || {
        for kill in 0..15 {
            pause(20 + 7 * kill);
            daemon.replace_child();
        }
    };
    during(kills, overwrite);
    daemon.fault("sim:0", "");
    front.zero(DISCARD, &range(0, 16 * MIB, 0)).unwrap();
    assert_eq!(fill_up(&mut front, &random_bytes(1, 8 * MIB)), fitted);
}

#[test]
fn data_spills_past_the_limit_and_comes_home_when_there_is_room() {
    let (daemon, mut front) = start("--size 32M --memory-limit 8M --device sim:0 --spill ram");
    assert_contains(&daemon.log(), "A write CAN FAIL");
    let data = random_bytes(1, 32 * MIB);
    front.write(0, &data).unwrap();
    assert_eq!(daemon.held_on("sim:0"), 8 * MIB);
    assert!(figure(&daemon, "spilled-bytes") >= 24 * MIB);
    front.assert_holds(0, &data);
    front.zero(DISCARD, &range(0, 28 * MIB, 0)).unwrap();
    eventually("the spill is empty", || daemon.held_on("ram") == 0);
    front.assert_holds(28 * MIB, &data[28 << 20..]);
}

#[test]
#[ignore = "slow"]
fn an_idle_disk_comes_home_once_another_program_has_left_the_card() {
    let launch = Launch::new("--compress --size 16M --device sim:0 --spill ram");
    let daemon = launch.file("sim:0", "capacity=1000000").start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    await_compressors(&daemon);
    // The rounds that the writes have caused are over after this.
    assert_stays("nothing is on the card", 2000, || daemon.held_on("sim:0") == 0);
    daemon.fault("sim:0", "");
    eventually("the spill is empty", || daemon.held_on("ram") == 0);
    model.check_all(&mut front);
}

#[test]
fn queues_and_compressors_take_turns_on_a_card_that_gives_one_device_queue() {
    let (daemon, mut front) = start("--size 16M --memory-limit 4M --device sim:0 --engine copy");
    front.write(0, &[1; 4096]).unwrap();
    daemon.fault("sim:0", "no-queue");
    let data = with_noise(1, 8 * MIB, 300);
    front.write(0, &data).unwrap();
    front.assert_holds(0, &data);
}

/// Whatever a write is answered with, the disk holds all of it or none, also after kills.
#[test]
fn random_writes_to_a_disk_that_is_always_nearly_full_match_the_model() {
    let (daemon, mut front) = start("--size 16M --memory-limit 4M --device sim:0");
    let mut rng = fastrand::Rng::with_seed(1);
    let mut model = vec![0; 16 << 20];
    let mut failures = 0;
    for round in 0..1200 {
        let len = rng.u64(1..40) * PAGE;
        let offset = rng.u64(..=(16 * MIB - len) / PAGE) * PAGE;
        let expected = &mut model[offset as usize..][..len as usize];
        let data = varied(round, len);
        if rng.u8(..5) == 0 {
            front.zero(DISCARD, &range(offset, len, 0)).unwrap();
            expected.fill(0);
        } else if front.write(offset, &data).is_ok() {
            expected.copy_from_slice(&data);
        } else {
            failures += 1;
        }
        if round % 300 == 299 {
            daemon.replace_child();
            front.assert_holds(0, &model);
        }
    }
    assert!((100..900).contains(&failures), "{failures}");
    assert_eq!(daemon.status()["restarts"], 4);
}

#[test]
#[ignore = "slow"]
fn with_a_spill_to_a_file_no_write_fails_though_the_card_is_full() {
    let launch = Launch::new("--compress --size 16M --device sim:0 --spill file:.");
    let daemon = launch.file("sim:0", "capacity=1000000").start();
    assert_contains(&daemon.log(), "No write can fail");
    let mut front = Front::with_queues(&daemon.socket(), 4);
    let mut model = Model::filled(&mut front, 1);
    model.rounds(&mut front, 10);
    daemon.run("resize --size 40M");
    daemon.replace_child();
    assert_eq!(daemon.disk()["can-run-out"], false);
    for seed in 0..2 {
        front.write(0, &random_bytes(seed, 40 * MIB)).unwrap();
    }
    front.assert_holds(0, &random_bytes(1, 40 * MIB));
    drop(front);
    daemon.run("wipe");
    assert_eq!(
        (daemon.disk()["can-run-out"].take(), figure(&daemon, "memory-bytes")),
        (false.into(), 0)
    );

    let thin = Daemon::start("--compress --size 1T --device sim:0 --spill file:. --thin");
    assert_contains(&thin.log(), "A write CAN FAIL");
    let too_large = Launch::new("--compress --size 4T --device sim:0 --spill file:.").fails();
    assert_contains(&too_large, "which ensures that no write fails");
}

#[test]
#[ignore = "slow"]
fn a_move_or_a_park_carries_the_compressed_bytes_and_images_are_raw() {
    let (daemon, mut front) = start("--size 64M --device sim:0");
    let mut data = with_noise(1, 64 * MIB, 600);
    data[MIB as usize..9 << 20].fill(0);
    front.write(0, &data).unwrap();
    await_compressors(&daemon);
    await_memory(&daemon, 16 * MIB);
    daemon.run("park");
    assert!(daemon.held_on("sim:0") == 0 && daemon.held_on("ram") <= 16 * MIB);
    front.write(0, &data[..MIB as usize]).unwrap();
    daemon.run("unpark");
    daemon.run("move --from sim:0 --to sim:1");
    front.assert_holds(0, &data);
    daemon.run("save image.raw");
    assert!(fs::read(daemon.path("image.raw")).unwrap() == data);

    let load = format!("--compress --device ram --load {}", daemon.path("image.raw").display());
    let loaded = Daemon::start(&format!("{load} --memory-limit 16M"));
    Front::connect(&loaded.socket()).assert_holds(0, &data);
    fs::remove_file(daemon.path("image.raw.guest")).unwrap();
    fs::write(daemon.path("image.raw"), random_bytes(1, 16 * MIB)).unwrap();
    assert_contains(
        &Launch::new(&format!("{load} --memory-limit 4M")).fails(),
        "raise --memory-limit",
    );
}

/// The files that hold the disk's pieces in RAM, which the parent has open.
fn piece_files(daemon: &Daemon) -> Vec<fs::File> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", daemon.process.id())).unwrap();
    let paths = descriptors.map(|entry| entry.unwrap().path());
    let is_piece = |path: &std::path::PathBuf| {
        fs::read_link(path)
            .is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:vram-disk"))
            && fs::metadata(path).is_ok_and(|it| it.len() == 4 * MIB)
    };
    paths
        .filter(is_piece)
        .map(|path| fs::File::options().read(true).write(true).open(path).unwrap())
        .collect()
}

#[test]
fn a_damaged_block_gives_an_error_and_its_neighbours_do_not() {
    use std::os::unix::fs::FileExt;
    let (daemon, mut front) = start("--size 8M --device ram");
    let data = [with_noise(1, MIB, 1500), random_bytes(2, MIB)].concat();
    front.write(0, &data).unwrap();
    await_compressors(&daemon);
    // A block starts with its page's first bytes, whether the page is compressed or not.
    let damaged = [7, 300];
    let mut hits = 0;
    for file in piece_files(&daemon) {
        let mut bytes = vec![0; 4 << 20];
        file.read_exact_at(&mut bytes, 0).unwrap();
        for page in damaged {
            let start = &data[page * PAGE as usize..][..12];
            for (at, _) in bytes.windows(12).enumerate().filter(|(_, found)| *found == start) {
                file.write_all_at(&[!start[3]], at as u64 + 3).unwrap();
                hits += 1;
            }
        }
    }
    assert!(hits >= 2);
    // The CPU decompresses from RAM, and the simulated GPU under load.
    for moved in [false, true] {
        for (page, expected) in data.chunks(PAGE as usize).enumerate() {
            let expected = if damaged.contains(&page) { Err(IOERR) } else { Ok(expected.to_vec()) };
            assert!(front.read(page as u64 * PAGE, PAGE) == expected, "page {page}");
        }
        for _ in 0..20 {
            front.assert_holds(8 * PAGE, &data[8 * PAGE as usize..300 * PAGE as usize]);
            assert_eq!([front.read(0, MIB), front.read(MIB, MIB)], [Err(IOERR), Err(IOERR)]);
        }
        assert_contains(&daemon.refuses("save image.raw"), "lost or damaged");
        if !moved {
            daemon.run("move --from ram --to sim:0");
        }
    }
    assert_contains(&daemon.log(), "the block at byte 28672 of its disk is damaged");
    front.write(0, &data).unwrap();
    front.assert_holds(0, &data);
}

#[test]
fn what_a_reset_has_wiped_gives_errors_and_can_be_written_again() {
    let (daemon, mut front) = start("--size 32M --device sim:0");
    let data = [random_bytes(1, 15 * MIB), [9; 1 << 20].into()].concat();
    front.write(0, &data).unwrap();
    await_compressors(&daemon);
    daemon.fault("sim:0", "reset-wipes-every=2");
    daemon.replace_child();
    daemon.fault("sim:0", "");
    let mut lost = 0;
    for (offset, expected) in (0..).step_by(64 << 10).zip(data.chunks(64 << 10)) {
        match front.read(offset, 64 * KIB) {
            Ok(found) => assert!(found == expected, "at {offset}"),
            Err(_) => lost += 64 * KIB,
        }
    }
    assert!((3 * MIB..13 * MIB).contains(&lost), "{lost}");
    front.assert_holds(15 * MIB, &[9; 1 << 20]);
    front.write(0, &data).unwrap();
    front.assert_holds(0, &data);
    eventually("the lost pieces have gone", || daemon.disk()["homes"][0]["lost-bytes"] == 0);
}

#[test]
#[ignore = "slow"]
fn a_gpu_that_is_busy_or_packs_wrongly_leaves_the_work_to_the_cpu() {
    for fault in [
        "neighbour",
        "no-codec",
        "no-compressor",
        "no-decompressor",
        "sloppy=compressor",
        "sloppy=decompressor",
    ] {
        let daemon =
            Launch::new("--compress --size 16M --device sim:0").file("sim:0", fault).start();
        let mut front = Front::connect(&daemon.socket());
        let data = with_noise(1, 16 * MIB, 500);
        front.write(0, &data).unwrap();
        await_memory(&daemon, 4 * MIB);
        front.assert_holds(0, &data);
    }
}

#[test]
fn a_thin_disk_keeps_to_its_memory_limit_too() {
    for spill in ["", "--spill ram"] {
        let daemon =
            Daemon::start(&format!("--thin --size 64M --memory-limit 9M --device sim:0 {spill}"));
        let mut front = Front::connect(&daemon.socket());
        let data = random_bytes(1, 8 * MIB);
        front.write(0, &data).unwrap();
        daemon.replace_child();
        assert_eq!(front.write(32 * MIB, &data).is_ok(), !spill.is_empty());
        assert_eq!(daemon.held_on("sim:0"), 8 * MIB);
        front.zero(DISCARD, &range(0, 8 * MIB, 0)).unwrap();
        eventually("there is room again", || daemon.held_on("sim:0") == 0);
        front.write(48 * MIB, &data).unwrap();
        assert_eq!(daemon.held_on("sim:0"), 8 * MIB);
    }
}

#[test]
fn a_higher_memory_limit_is_applied_to_a_running_disk_and_a_lower_one_is_not() {
    for kind in ["compress", "thin"] {
        let config = |limit| {
            format!(
                "control = 'control.sock'\n[[disk]]\nsocket-path = 'disk.sock'\nsize = '32M'\ndevice = 'sim:0'\n{kind} = true\nmemory-limit = '{limit}'"
            )
        };
        let daemon = Launch::bare("--config disks.toml").file("disks.toml", config("8M")).start();
        let mut front = Front::connect(&daemon.socket());
        let data = random_bytes(1, 20 * MIB);
        assert_eq!(front.write(0, &data), Err(IOERR));
        fs::write(daemon.path("disks.toml"), config("24M")).unwrap();
        assert_contains(&daemon.run("reload"), "Done: raise the memory limit of 'disk'");
        daemon.replace_child();
        front.write(0, &data).unwrap();
        assert_eq!(front.write(20 * MIB, &data[..12 << 20]), Err(IOERR));
        fs::write(daemon.path("disks.toml"), config("16M")).unwrap();
        assert_contains(&daemon.run("reload"), "can only be raised");
        assert_eq!(
            (daemon.disk()["memory-limit"].take(), daemon.held_on("sim:0")),
            ((24 * MIB).into(), 24 * MIB)
        );
        front.assert_holds(0, &data);
    }
}

#[test]
fn a_disk_can_be_grown_and_have_its_limit_raised_any_number_of_times() {
    for (flags, command) in [
        ("--compress --size 1G --memory-limit 4M", "limit --memory-limit"),
        ("--compress --size 4M --spill file:.", "resize --size"),
        ("--thin --size 4M", "resize --size"),
    ] {
        let daemon = Daemon::start(&format!("{flags} --device sim:0"));
        for megabytes in (6..=300).step_by(2) {
            daemon.run(&format!("{command} {megabytes}M"));
        }
        let mut front = Front::connect(&daemon.socket());
        let offsets = (0..300 * MIB).step_by(13 << 20).chain([300 * MIB - PAGE]);
        for offset in offsets.clone() {
            front.write(offset, &random_bytes(offset, PAGE)).unwrap();
        }
        daemon.replace_child();
        daemon.run(&format!("{command} 302M"));
        daemon.run("restart");
        for offset in offsets {
            front.assert_holds(offset, &random_bytes(offset, PAGE));
        }
        let raised = if command.starts_with("limit") { "memory-limit" } else { "size" };
        assert_eq!(daemon.disk()[raised], 302 * MIB);
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    for (flags, reason) in [
        ("--recompress-after 5", "needs --compress"),
        ("--compress --block-size 4096 --size 1049088", "4096-byte blocks"),
        ("--compress --memory-limit 512", "at least 4 MiB"),
        ("--memory-limit 1G", "needs --thin, --compress"),
        ("--thin --size 1T --memory-limit 8M", "in pieces of 32 MiB"),
    ] {
        assert_contains(&Launch::new(&format!("--device ram {flags}")).fails(), reason);
    }
}
