//! Starting, failing to start, and the subcommands that need no daemon.

use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::Command;

use serde_json::Value;

use crate::support::memory::Memory;
use crate::support::*;

fn json_of(launch: Launch) -> Value {
    serde_json::from_str(&output_of(&mut launch.command())).unwrap()
}

#[test]
#[ignore = "needs PoCL"]
fn a_bad_setting_gets_one_clear_message_and_leaves_nothing() {
    for (flags, message) in [
        ("--size 4X", "'4X' is not a size"),
        ("--size 1000", "1000 bytes is not a positive number of 512-byte blocks"),
        ("--size 6K --block-size 4096", "4096-byte blocks"),
        ("--size 9T", "at most 4 TiB"),
        ("--size 5G --device sim:0", "sim:0 (simulated GPU) has 4 GiB free, and 5 GiB is needed"),
        ("--size 6G --device sim:0 --device sim:0", "has 4 GiB free, and 6 GiB is needed"),
        ("--size 3T --device ram", "free, and 3 TiB is needed"),
        ("--size 1G --device ram=2G", "the shares add up to 2 GiB and the size is 1 GiB"),
        ("--device gpu", "'gpu' is not a device"),
        ("--device cuda:99", "cuda"),
        ("--device opencl:99", "there is no device opencl:99"),
        ("--device ffff:01:00.0", "there is no device ffff:01:00.0"),
        ("--block-size 1024", "512 or 4096"),
        ("--num-queues 65", "1 to 64"),
        ("--stripe-size 12K", "power of two"),
        ("--serial twenty-one-characters", "at most 20"),
        ("--name café", "has 'é' in it: use only a to z"),
        ("--load \x1b[2J.raw", "/\\u{1b}[2J.raw: No such file"),
        ("--spill ram", "--spill needs --thin"),
        ("--cpus 1000", "CPU 1000 is not available"),
        ("--socket-group no-such-group", "there is no group"),
        ("--metrics nonsense", "cannot serve metrics"),
        ("--load missing.raw", "cannot load"),
        ("--save-on-exit no/folder.raw", "cannot save to"),
        ("--config disks.toml", "cannot be used with"),
    ] {
        assert_contains(&Launch::new(flags).fails(), message);
    }

    assert_contains(&Launch::bare("--fd 77").fails(), "descriptor 77 was not passed");
    assert_contains(&Launch::bare("--fd 0").fails(), "not a Unix stream socket");
    assert_contains(
        &Launch::bare(&format!("--socket-path {}", "x".repeat(105))).fails(),
        "107 bytes",
    );
    assert_contains(
        &Launch::new("--device opencl-svm:0").hooks("no-svm").fails(),
        "has no shared virtual memory: use opencl:0",
    );
}

#[test]
fn check_finds_what_the_host_lacks() {
    let disk = "[[disk]]\nsocket-path = 'disk.sock'\n";
    let check = |text: String| Launch::bare("--config disks.toml --check").file("disks.toml", text);
    for (text, message) in [
        ("[[disk]]\nsocket-path = 'no/disk.sock'".into(), "/no is needed for"),
        (format!("{disk}save-on-exit = 'no/disk.raw'"), "/no is needed for"),
        (format!("{disk}load = 'no.raw'"), "cannot load"),
        (format!("{disk}size = 4"), "not a positive number of 512-byte blocks"),
        (format!("{disk}socket-group = 'no-such-group'"), "there is no group"),
        (format!("{disk}device = ['ram', 'sim:9']"), "there is no device sim:9"),
        (
            format!("control = 'c'\ncontrol-group = 'no-such-group'\n{disk}"),
            "control-group: there is no group",
        ),
        (format!("park-to = 'file:no'\n{disk}"), "park-to: "),
        (format!("[defaults]\ndevice = 'sim:9'\n{disk}"), "[defaults]: there is no device"),
    ] {
        assert_contains(&check(text).fails(), message);
    }
    let sound = check(format!("{disk}device = ['sim:0', 'file:.']\nsave-on-exit = 'new.raw'"));
    assert_eq!(json_of(sound)["disk"][0]["device"][0], "sim:0");
}

#[test]
fn only_a_stale_socket_is_replaced() {
    let launch = Launch::new("--size 1M --device ram").file("disk.sock", "precious");
    assert_contains(&launch.fails(), "it exists and is not a socket");
    let path = launch.folder.path().join("disk.sock");
    assert_eq!(std::fs::read(&path).unwrap(), b"precious");
    std::fs::remove_file(&path).unwrap();
    let live = UnixListener::bind(&path).unwrap();
    assert_contains(&launch.fails(), "in use by another process");
    drop(live);
    eventually("nobody listens", || UnixStream::connect(&path).is_err());
    let mut daemon = launch.start();
    Front::connect(&path).assert_holds(0, &[0; 512]);
    assert!(daemon.stop().success() && !path.exists() && !daemon.path("control.sock").exists());
}

#[test]
fn auto_without_a_gpu_says_that_it_uses_ram_and_how_to_attach() {
    let daemon = Launch::new("--size 1.5m").variable("CUDA_VISIBLE_DEVICES", "").start();
    assert_contains(&daemon.log(), "No GPU was found, so this disk is in HOST RAM");
    assert_contains(&daemon.log(), "vhost-user-vram snippet qemu");
    assert_contains(&daemon.run("snippet qemu"), &format!("path={}", daemon.socket().display()));
    assert_eq!(Front::connect(&daemon.socket()).capacity(), 1536 * KIB);
}

fn with_descriptor(socket: impl Into<OwnedFd>) -> Daemon {
    let launch = Launch::bare("--fd 0 --size 1M --device ram");
    let mut command = launch.command();
    command.stdin(socket.into());
    launch.start_with(command)
}

#[test]
fn an_inherited_listening_socket_serves_one_client_after_another() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let _daemon = with_descriptor(UnixListener::bind(&path).unwrap());
    Front::connect(&path).write(0, &[7; 512]).unwrap();
    Front::connect(&path).assert_holds(0, &[7; 512]);
}

#[test]
fn an_inherited_connection_is_served_until_it_closes() {
    let ((ours, theirs), profile) = (UnixStream::pair().unwrap(), Profile::default());
    let mut daemon = with_descriptor(theirs);
    let mut front = Front::over(ours, profile, Memory::new(profile.memory)).started();
    Model::filled(&mut front, 1).check_all(&mut front);
    drop(front);
    eventually("the daemon exits", || {
        daemon.process.try_wait().unwrap().is_some_and(|it| it.success())
    });
}

#[test]
fn capabilities_are_printed_whatever_else_is_passed() {
    assert_eq!(json_of(Launch::bare("--no-such-flag --print-capabilities"))["type"], "block");
}

#[test]
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
fn devices_lists_every_api_and_says_what_is_missing() {
    let listing = json_of(Launch::bare("devices --json").with_hsa(true));
    let find = |spec: &str| {
        listing["devices"].as_array().unwrap().iter().find(|it| it["spec"] == spec).unwrap()
    };
    assert_eq!(find("opencl:1")["max-allocation-bytes"], 256 * MIB);
    assert_eq!(
        [&find("hsa:0")["auto"], &find("hsa:1")["auto"], &find("ram")["auto"]],
        [true, false, false]
    );
    assert_eq!(find("hsa:0")["pci"], "beef:c2:03.1");
    assert_contains(
        find("hsa:1")["name"].as_str().unwrap(),
        "integrated GPU whose memory is host RAM",
    );
    assert_eq!(find("vulkan:0")["survives-crash"], true);
}

#[test]
#[ignore = "needs ROCr"]
fn the_real_rocr_without_a_gpu_is_explained() {
    let text = output_of(&mut Launch::bare("devices").command());
    assert_contains(
        &text,
        "hsa is not available: hsa_init: HSA_STATUS_ERROR_OUT_OF_RESOURCES; to use it, install",
    );
}

#[test]
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
fn a_card_is_found_by_its_pci_address() {
    let daemon = Launch::new("--size 4M --device BEEF:C3:03.1").with_hsa(true).start();
    assert_eq!(daemon.held_on("hsa:1"), 4 * MIB);
}

#[test]
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
fn bench_measures_a_daemon_beside_its_references() {
    let report = json_of(Launch::bare("bench --json --device hsa:0 --size 16M --milliseconds 5 --only 4k-1q,scattered,trickle").with_hsa(true));
    let rows = report["rows"].as_array().unwrap();
    let names: Vec<_> = rows.iter().map(|row| row["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["4k-1q", "4k-1q", "scattered", "scattered", "trickle", "trickle-ram"]);
    assert!(rows.iter().all(|row| row["requests-per-second"].as_f64() > Some(0.0)));
    let table = output_of(
        &mut Launch::bare("bench --device sim:0 --size 16M --milliseconds 5 --only link,1m")
            .command(),
    );
    assert!(table.lines().any(|line| line.starts_with("1m") && line.ends_with('%')), "{table}");
}

#[test]
fn bench_writes_to_another_back_end_only_when_allowed() {
    let daemon = Daemon::start("--size 4M --device ram");
    for (flag, writes) in [(None, false), (Some("--allow-writes"), true)] {
        let mut bench = Command::new(daemon::binary());
        output_of(
            bench
                .args(["bench", "--milliseconds=5", "--only=4k-1q", "--socket-path"])
                .arg(daemon.socket())
                .args(flag),
        );
        let io = daemon.disk()["io"].take();
        assert_eq!((io["reads"] != 0, io["writes"] != 0), (true, writes));
    }
}

#[test]
fn rust_log_sets_the_level_and_one_for_another_program_hides_nothing() {
    let log_of = |directives| {
        let daemon =
            Launch::new("--size 8M --device sim:0").variable("RUST_LOG", directives).start();
        daemon.run("move --from sim:0 --to ram");
        let log = daemon.log();
        ["opened sim:0", "moved 8 MiB"].map(|line| log.contains(line))
    };
    assert_eq!(log_of("debug"), [true, true]);
    assert_eq!(log_of("another_crate=debug"), [false, true]);
    assert_eq!(log_of("warn"), [false, false]);
}
