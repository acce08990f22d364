//! Changing a running daemon without loss: `reload` and `resize`.

use std::fs;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use serde_json::json;

use crate::support::vm::Vm;
use crate::support::*;

const SET_BACKEND_REQ_FD: u32 = 21;
const CONFIG_CHANGE_MSG: u8 = 2;

fn config(disks: &[(&str, &str)]) -> String {
    let disk =
        |(name, rest): &(&str, &str)| format!("[[disk]]\nsocket-path = '{name}.sock'\n{rest}\n");
    "control = 'control.sock'\n".to_owned() + &disks.iter().map(disk).collect::<String>()
}

fn start(disks: &[(&str, &str)]) -> Daemon {
    Launch::bare("--config config").file("config", config(disks)).start()
}

#[test]
fn reload_adds_limits_and_grows_and_lists_what_it_leaves() {
    let small = "size = '8M'\ndevice = 'sim:0'";
    let daemon = start(&[("disk", small), ("shrunk", small), ("dropped", small)]);
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    assert_contains(&daemon.run("reload"), "runs as the file says");
    let changed = config(&[
        ("disk", "size = '12M'\ndevice = 'sim:0'\nmax-iops = 900000"),
        ("shrunk", "size = '4M'\ndevice = 'ram'\nserial = 'other'"),
        ("new", small),
    ]);
    fs::write(daemon.path("config"), &changed).unwrap();
    let restart = daemon.subcommand("restart").output().unwrap();
    assert_contains(&String::from_utf8_lossy(&restart.stderr), "the config file differs");
    fs::write(daemon.path("config"), format!("lock-memory = true\n{changed}")).unwrap();
    assert_contains(&daemon.run("reload --dry-run"), "To do: add 'new'");
    assert!(!daemon.path("new.sock").exists());
    let report = daemon.run("reload");
    for line in [
        "Done: set the limits of 'disk'",
        "Done: grow 'disk' from 8 MiB to 12 MiB",
        "Done: add 'new'",
        "Not applied: lock-memory: it changes at the next `restart`",
        "Not applied: size of 'shrunk': shrinking it from 8 MiB to 4 MiB would destroy data",
        "Not applied: device, serial of 'shrunk'",
        "Not applied: 'dropped' is not in the file",
    ] {
        assert_contains(&report, line);
    }
    assert_eq!(report.lines().count(), 7);
    daemon.replace_child();
    assert!(!daemon.run("reload").contains("Done"));
    model.bytes.resize(12 << 20, 0);
    model.check_all(&mut front);
    let disks = daemon.status()["disks"].take();
    let sizes: Vec<_> =
        disks.as_array().unwrap().iter().map(|it| it["size"].as_u64().unwrap() / MIB).collect();
    assert_eq!((sizes, &disks[0]["limits"]["iops"]), (vec![12, 8, 8, 8], &json!(900000)));
}

#[test]
fn a_bad_file_changes_nothing_and_one_failure_stops_no_other_change() {
    let small = "size = '8M'\ndevice = 'sim:0'";
    let daemon = start(&[("disk", small)]);
    fs::write(daemon.path("config"), config(&[("new", small), ("disk", "sise = 1")])).unwrap();
    assert_contains(&daemon.refuses("reload"), "unknown field `sise`");
    assert!(!daemon.path("new.sock").exists());
    output_of(std::process::Command::new("mkfifo").arg(daemon.path("fifo")));
    let from_fifo = json!({"command": "reload", "config": daemon.path("fifo")}).to_string();
    assert_contains(&daemon.send(&from_fifo).last().unwrap().to_string(), "not an ordinary file");
    let huge = "size = '900G'\ndevice = 'sim:0'";
    fs::write(daemon.path("config"), config(&[("disk", huge), ("huge", huge), ("new", small)]))
        .unwrap();
    let output = daemon.subcommand("reload").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert_eq!((output.status.code(), report.matches("FAILED").count()), (Some(1), 2), "{report}");
    assert!(daemon.path("new.sock").exists() && !daemon.path("huge.sock").exists());
    assert_eq!(daemon.disk()["size"], 8 * MIB);
    assert_contains(&Daemon::start("--size 1M --device ram").refuses("reload"), "--config");
}

#[test]
fn a_huge_wrong_file_is_refused_without_taking_memory() {
    let daemon = start(&[("disk", "size = '1M'\ndevice = 'ram'")]);
    let peak = daemon.proc_status("VmHWM");
    for size in [8 * MIB, 30 * MIB] {
        fs::write(daemon.path("wrong"), "1,".repeat(size as usize / 2)).unwrap();
        assert_contains(&daemon.refuses("reload --config wrong"), "larger than 1 MiB");
        let at_start = Launch::bare(&format!("--config {}", daemon.path("wrong").display()));
        assert_contains(&at_start.fails(), "larger than 1 MiB");
    }
    assert!(daemon.proc_status("VmHWM") < peak + 16 * KIB);
}

#[test]
fn a_front_end_is_told_of_growth_until_it_has_read_the_size_even_across_a_restart() {
    let daemon = Daemon::start("--size 8M --device sim:0 --block-size 4096");
    let mut front = Front::connect(&daemon.socket());
    assert_eq!(front.capacity(), 8 * MIB);
    let (mut channel, theirs) = UnixStream::pair().unwrap();
    front.tell(SET_BACKEND_REQ_FD, &[], &[theirs.as_fd()]).unwrap();
    front.read(0, 4096).unwrap();
    assert_contains(&daemon.refuses("resize --size 4M"), "shrink");
    assert_contains(&daemon.refuses("resize --size 9000000"), "4096-byte blocks");
    assert_eq!(rustix::io::ioctl_fionread(&channel), Ok(0));
    daemon.run("resize --size 16M");
    channel.set_read_timeout(Some(PATIENCE)).unwrap();
    for _ in 0..2 {
        let mut header = [0; 12];
        channel.read_exact(&mut header).unwrap();
        assert_eq!(header, [CONFIG_CHANGE_MSG, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0]);
        daemon.run("restart");
    }
    assert_eq!(front.capacity(), 16 * MIB);
    let sent = rustix::io::ioctl_fionread(&channel);
    assert_stays("no more is sent", 2200, || rustix::io::ioctl_fionread(&channel) == sent);
    assert_eq!(front.reconnects, 0);
}

#[test]
#[ignore = "needs the guest images"]
fn a_guest_that_was_paused_while_its_disk_grew_sees_that_when_it_runs_again() {
    let daemon = Daemon::start("--size 16M --device ram");
    let mut vm = Vm::on(&daemon.socket());
    daemon.run("resize --size 24M");
    vm.shell.until("[ $(cat /sys/block/vda/size) = 49152 ]");
    vm.qmp("stop", json!({}));
    daemon.run("resize --size 32M");
    daemon.run("restart");
    vm.qmp("cont", json!({}));
    vm.shell.until("[ $(cat /sys/block/vda/size) = 65536 ]");
    vm.sh("exercise disk /dev/vda 1");
}
