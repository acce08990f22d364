//! The disk outlives its serving process.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use crate::support::front::IOERR;
use crate::support::*;

#[test]
#[ignore = "needs lavapipe"]
fn kills_at_random_moments_lose_nothing() {
    for flags in ["ram", "sim:0 --device ram --thin", "vulkan:0", "hsa:0"] {
        let daemon = Daemon::start(&format!("--size 16M --device {flags}"));
        let (mut front, mut model) =
            (Front::with_queues(&daemon.socket(), 3), Model::new(16 * MIB, 1));
        let mut rng = fastrand::Rng::with_seed(2);
        model.round(&mut front);
        let kill = || {
            for count in 0..10 {
                if count % 4 != 3 {
                    daemon.status();
                }
                pause(rng.u64(..150));
                daemon.kill_child();
            }
        };
        during(kill, || model.round(&mut front));
        model.check_all(&mut front);
        assert_eq!(front.reconnects, 0, "{flags}");
        assert!(daemon.status()["restarts"].as_u64() >= Some(5), "{flags}");
    }
}

#[test]
#[ignore = "needs lavapipe"]
fn the_parent_loads_no_driver() {
    let daemon = Daemon::start("--size 8M --device vulkan:0");
    assert_contains(&daemon.proc("maps"), "libvulkan");
    assert!(
        !fs::read_to_string(format!("/proc/{}/maps", daemon.process.id()))
            .unwrap()
            .contains("libvulkan")
    );
}

#[test]
#[ignore = "needs ROCr's headers and the other stand-ins for GPUs"]
fn memory_that_cannot_be_exported_is_carried_through_a_restart_and_lost_in_a_crash() {
    for launch in [
        Launch::new("--size 16M --device opencl:0 --device ram"),
        Launch::new("--size 16M --device hsa:0 --device ram").with_hsa(false),
    ] {
        let daemon = launch.start();
        assert_contains(&daemon.log(), "is LOST in a crash");
        let mut front = Front::with_queues(&daemon.socket(), 2);
        let mut model = Model::filled(&mut front, 1);
        during(|| daemon.run("restart"), || model.round(&mut front));
        eventually("the data is back", || daemon.held_on("ram") == 8 * MIB);
        model.check_all(&mut front);
        daemon.replace_child();
        assert_eq!([front.read(0, 512).map(drop), front.write(0, &[0; 512])], [Err(IOERR); 2]);
        front.assert_holds(512 * KIB, &model.bytes[512 << 10..1 << 20]);
        drop(front);
        daemon.run("wipe");
        Model::new(16 * MIB, 0).check_all(&mut Front::connect(&daemon.socket()));
    }
}

/// Builds a binary that answers the check with `answer` once no file `hold` exists, and otherwise
/// fails.
fn impostor(path: &Path, answer: &str) {
    let source = path.with_extension("c");
    let body =
        format!(r#"creat("ran", 0600); while (!access("hold", 0)) usleep(999); puts("{answer}");"#);
    let includes = ["fcntl", "stdio", "unistd"].map(|it| format!("#include <{it}.h>\n")).concat();
    fs::write(&source, format!("{includes} int main() {{ {body} return 3; }}")).unwrap();
    output_of(std::process::Command::new("cc").arg(source).arg("-o").arg(path));
}

#[test]
fn restart_takes_the_installed_binary_and_refuses_one_that_cannot_take_over() {
    let daemon = Launch::new("--size 8M --device sim:0").with_own_binary().start();
    let mut front = Front::connect(&daemon.socket());
    let (model, installed, child) =
        (Model::filled(&mut front, 1), daemon.path("installed"), daemon.child());
    fs::rename(&installed, daemon.path("old")).unwrap();
    impostor(&installed, "what?");
    assert_contains(&daemon.refuses("restart"), "is refused, and the old one still serves");
    assert_eq!(daemon.child(), child);
    // A crash is answered with the binary that worked.
    daemon.kill_child();
    model.check_all(&mut front);
    impostor(&installed, "vhost-user-vram can take this state");
    assert_contains(&daemon.refuses("restart"), "the old one serves again");
    model.check_all(&mut front);
    output_of(std::process::Command::new("install").arg(daemon::binary()).arg(&installed));
    daemon.run("limit --max-iops 123456");
    daemon.run("restart");
    assert_eq!(fs::read_link(format!("/proc/{}/exe", daemon.child())).unwrap(), installed);
    model.check_all(&mut front);
    assert_eq!(daemon.disk()["limits"]["iops"], 123456);
    assert_contains(&Launch::bare("serving-process --can-take 4").fails(), "versions 1 to 3 only");
}

#[test]
fn crashes_and_commands_are_answered_while_a_new_binary_is_checked() {
    let daemon = Launch::new("--size 8M --device sim:0").file("hold", "").start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    impostor(&daemon.path("slow"), "vhost-user-vram can take this state");
    let mut replies =
        daemon.send(&json!({"command": "restart", "binary": daemon.path("slow")}).to_string());
    eventually("the check runs", || daemon.path("ran").exists());
    daemon.kill_child();
    model.check_all(&mut front);
    assert_contains(&daemon.refuses("restart"), "a restart is in progress");
    daemon.run("move --from sim:0 --to sim:1");
    fs::remove_file(daemon.path("hold")).unwrap();
    assert_contains(&replies.next().unwrap().to_string(), "another device came into use");
    daemon.run("restart");
}

#[test]
fn a_restart_after_a_fault_still_checks_the_other_devices() {
    let daemon = Daemon::start("--size 8M --device sim:0 --device sim:1");
    let mut front = Front::connect(&daemon.socket());
    daemon.fault("sim:0", "error");
    eventually("sim:0 fails", || front.read(0, 512) == Err(IOERR));
    daemon.fault("sim:0", "absent");
    daemon.fault("sim:1", "absent");
    assert_contains(&daemon.refuses("restart"), "cannot open sim:1");
    daemon.fault("sim:1", "");
    daemon.run("restart");
}

#[test]
#[ignore = "slow"]
fn a_crash_loop_backs_off_says_why_and_keeps_the_memory() {
    let daemon = Launch::new("--size 8M --device sim:0").with_own_binary().start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    let mode = |mode| {
        fs::set_permissions(daemon.path("installed"), fs::Permissions::from_mode(mode)).unwrap()
    };
    mode(0o644);
    daemon.kill_child();
    eventually("it backs off", || {
        daemon.log().contains("The memory is kept, and the next try is in 400ms")
    });
    assert_contains(
        &daemon.refuses("status"),
        "no serving process is running, and the memory is kept: it cannot be started",
    );
    mode(0o755);
    model.check_all(&mut front);
}

/// The simulated device's memory, as its next user would find it.
fn device_memory(daemon: &Daemon) -> Vec<File> {
    let fds = fs::read_dir(format!("/proc/{}/fd", daemon.process.id()))
        .unwrap()
        .flatten()
        .map(|it| it.path());
    let disk = fds
        .filter(|fd| fs::read_link(fd).is_ok_and(|it| it.to_string_lossy().contains("vram-disk")));
    disk.map(|fd| File::open(fd).unwrap())
        .filter(|file| file.metadata().unwrap().len() >= MIB)
        .collect()
}

fn is_blank(file: &File) -> bool {
    // An allocation ends in its reset marker, which holds nothing of the guest's.
    let mut bytes = vec![1; file.metadata().unwrap().len() as usize - 4096];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes.iter().all(|&byte| byte == 0)
}

#[test]
fn memory_is_wiped_however_it_is_released_and_no_orphan_stays() {
    let endings: [fn(&Daemon); 5] = [
        |daemon| daemon::signal(daemon.process.id(), Signal::TERM),
        |daemon| {
            daemon::signal(daemon.parent(), Signal::STOP);
            daemon::signal(daemon.standby(), Signal::KILL);
            daemon::signal(daemon.parent(), Signal::KILL);
        },
        |daemon| {
            daemon.kill_child();
            daemon::signal(daemon.process.id(), Signal::INT);
        },
        |daemon| drop(daemon.run("remove disk")),
        |daemon| drop(daemon.run("move --from sim:0 --to ram")),
    ];
    for ending in endings {
        let mut daemon = Daemon::start("--size 8M --device sim:0");
        Model::filled(&mut Front::connect(&daemon.socket()), 1);
        let (memory, child) = (device_memory(&daemon), daemon.child());
        assert!(memory.len() == 2 && !memory.iter().any(is_blank));
        ending(&daemon);
        eventually("the memory is wiped", || memory.iter().all(is_blank));
        daemon.stop();
        let status = || fs::read_to_string(format!("/proc/{child}/status"));
        eventually("the serving process has ended", || {
            status().map_or(true, |it| it.contains("zombie"))
        });
    }
}

#[test]
#[ignore = "slow"]
fn wipe_needs_a_vacant_disk_and_its_last_guest_gets_no_zeros() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    Model::filled(&mut front, 1);
    assert_contains(&daemon.refuses("wipe"), "is in use");
    daemon.run("restart");
    let reconnect = || {
        pause(200);
        front.read(0, 512).unwrap();
    };
    assert_contains(&during(|| daemon.refuses("wipe"), reconnect), "is in use");
    front.stream.shutdown(std::net::Shutdown::Both).unwrap();
    daemon.run("wipe");
    assert_eq!(front.read(0, 512), Err(IOERR));
    drop(front);
    Model::new(8 * MIB, 0).check_all(&mut Front::connect(&daemon.socket()));
}

#[test]
fn wipe_on_disconnect_spares_a_restart_and_misses_no_departure() {
    let daemon = Daemon::start("--size 8M --device sim:0 --wipe-on-disconnect");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.run("restart");
    model.check_all(&mut front);
    daemon.kill_child();
    front.read(0, 512).unwrap();
    model.check_all(&mut front);
    drop(front);
    eventually("it is wiped", || device_memory(&daemon).iter().all(is_blank));
    // This one leaves while no process has its connection.
    let mut front = Front::connect(&daemon.socket());
    Model::filled(&mut front, 2);
    daemon.run("restart");
    drop(front);
    Model::new(8 * MIB, 0).check_all(&mut Front::connect(&daemon.socket()));
}
