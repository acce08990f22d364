//! Nothing blocks the parent, and no command or signal is lost.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::support::ring::fired;
use crate::support::*;

const STATUS: &str = r#"{"command": "status"}"#;

#[test]
fn a_stop_behind_hundreds_of_commands_saves_and_exits_and_each_is_answered() {
    let mut daemon = Daemon::start("--size 8M --device ram --save-on-exit image");
    let model = Model::filled(&mut Front::connect(&daemon.socket()), 1);
    let child = daemon.child();
    daemon::signal(child, Signal::STOP);
    let clients: Vec<_> = (0..600).map(|_| daemon.send(STATUS)).collect();
    daemon.await_parent();
    daemon::signal(daemon.process.id(), Signal::TERM);
    eventually("the parent has taken the signal", || {
        let status = fs::read_to_string(format!("/proc/{}/status", daemon.parent())).unwrap();
        status.contains("ShdPnd:\t0000000000000000")
    });
    daemon::signal(child, Signal::CONT);
    eventually("the daemon exits", || daemon.process.try_wait().unwrap().is_some());
    assert!(daemon.stop().success() && fs::read(daemon.path("image")).unwrap() == model.bytes);
    assert!(clients.into_iter().all(|replies| replies.count() == 1));
}

#[test]
fn a_command_waits_for_the_next_process() {
    let daemon = Daemon::start("--size 8M --device ram");
    let child = daemon.child();
    daemon::signal(child, Signal::STOP);
    let mut unread = daemon.send(r#"{"command": "limit", "max-iops": 7}"#);
    daemon.await_parent();
    daemon::signal(child, Signal::KILL);
    assert_eq!(unread.next().unwrap()["ok"]["iops"], 7);
    let restarts = || (0..5).for_each(|_| drop(daemon.run("restart")));
    during(restarts, || {
        for command in [STATUS, r#"{"command": "limit", "max-iops": 8}"#] {
            let reply = daemon.send(command).last().unwrap();
            assert!(reply["ok"].is_object(), "{reply}");
        }
    });
}

#[test]
fn a_binary_that_is_no_file_is_refused() {
    let daemon = Daemon::start("--size 8M --device ram");
    output_of(Command::new("mkfifo").arg(daemon.path("fifo")));
    for path in ["fifo", "/dev/zero", "."] {
        assert_contains(
            &daemon.refuses(&format!("restart --binary {path}")),
            "not an ordinary file",
        );
    }
    daemon.run("restart");
}

#[test]
fn a_process_with_no_free_descriptor_says_so_and_the_next_restart_works() {
    let daemon = Daemon::start("--size 8M --device ram");
    let child = daemon.child();
    daemon::await_no_command(child);
    let is_free = |fd: &u64| fs::read_link(format!("/proc/{child}/fd/{fd}")).is_err();
    let highest = (0..200).rfind(|fd| !is_free(fd)).unwrap();
    // Below the first gap, every number is taken. Without any room, not even the spare helps.
    for limit in [(0..).find(is_free).unwrap().min(highest + 1), 2] {
        let usual = daemon::limit_descriptors(child, Some(limit));
        assert_contains(&daemon.refuses("restart"), "too many open files");
        daemon::limit_descriptors(child, usual);
    }
    daemon.run("restart");
}

#[test]
fn recovery_and_shutdown_never_wait_for_a_log_that_nobody_reads() {
    let launch = Launch::new("--size 8M --device sim:0");
    let (_reader, mut writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write(&[b'.'; 4096]).is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false).unwrap();
    let mut command = launch.command();
    command.stderr(writer);
    let mut daemon = launch.start_with_own_stderr(command);
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    for _ in 0..3 {
        // The serving process logs this, and the parent the kill.
        front.read(8 * MIB, 512).unwrap_err();
        daemon.replace_child();
    }
    model.check_all(&mut front);
    daemon.see_off(front);
    assert!(daemon.stop().success());
}

#[test]
#[ignore = "slow"]
fn an_unmappable_ring_with_a_blocked_error_event_holds_nothing_up() {
    let mut daemon = Daemon::start("--size 8M --device ram");
    let blocked_front = || {
        let mut front = Front::unconfigured(&daemon.socket(), Profile::default());
        front.rings[0].descriptors = front.memory.size - 16;
        let front = front.started();
        fired(&front.rings[0].error);
        rustix::io::write(&front.rings[0].error, &(u64::MAX - 1).to_ne_bytes()).unwrap();
        rustix::io::ioctl_fionbio(&front.rings[0].error, false).unwrap();
        eventually("the ring is given up", || {
            daemon.disk()["client"]["broken-queues"] == json!([0])
        });
        front
    };
    let first = blocked_front();
    eventually("the status names the cure", || daemon.run("status -v").contains("share=on"));
    first.stream.shutdown(std::net::Shutdown::Both).unwrap();
    Front::connect(&daemon.socket()).assert_holds(0, &[0; 512]);
    let _second = blocked_front();
    assert!(daemon.stop().success());
}

#[test]
fn three_hundred_disks_start_and_are_taken_over() {
    let disk =
        |index| format!("[[disk]]\nsocket-path = 'd{index}.sock'\nsize = '4K'\ndevice = 'ram'\n");
    let config = "control = 'control.sock'\n".to_owned() + &(0..300).map(disk).collect::<String>();
    let daemon = Launch::bare("--config disks.toml").file("disks.toml", config).start();
    assert_eq!(daemon.log().matches("Disk 'd").count(), 300);
    let mut front = Front::connect(&daemon.path("d299.sock"));
    front.write(0, &[7; 512]).unwrap();
    daemon.run("restart");
    front.assert_holds(0, &[7; 512]);
    assert_eq!(daemon.status()["disks"].as_array().unwrap().len(), 300);
}

#[test]
fn idle_connections_do_not_keep_a_scrape_waiting() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    eventually("the port is free", || TcpStream::connect(address).is_err());
    let _daemon = Daemon::start(&format!("--size 8M --device ram --metrics {address}"));
    let mut idle: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
    let scrape = |stream: &mut TcpStream| {
        let mut reply = String::new();
        stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        assert_contains(&reply, "vram_disk_size_bytes");
    };
    scrape(&mut TcpStream::connect(address).unwrap());
    // The last idle one is still open, so the scrape did not wait for it to time out.
    scrape(&mut idle[99]);
}

#[test]
fn json_of_any_depth_gets_an_error_line() {
    let daemon = Daemon::start("--size 1M --device ram");
    for depth in 120..135 {
        let nested = "[".repeat(depth) + &"]".repeat(depth);
        for line in [nested.clone(), format!(r#"{{"command": "wipe", "disk": {nested}}}"#)] {
            assert!(daemon.send(&line).last().unwrap()["error"].is_string(), "{depth}");
        }
    }
}

#[test]
fn a_path_cannot_forge_a_line_or_drive_the_terminal() {
    let daemon = Daemon::start("--size 1M --device ram");
    let name = "a\x1b[2J\nReady.";
    let request = json!({"command": "add", "disk": {"socket-path": daemon.path(name), "size": "1M", "device": "ram", "name": "odd"}});
    assert!(daemon.send(&request.to_string()).last().unwrap()["ok"].is_object());
    let mut save = daemon.subcommand("save --disk odd");
    let refusal = save.arg(format!("{name}/{}", "x".repeat(5000))).output().unwrap().stderr;
    let refusal = String::from_utf8(refusal).unwrap();
    assert!(refusal.lines().count() == 1 && refusal.len() < 2500, "{refusal}");
    for text in [daemon.run("status -v"), daemon.run("list"), refusal] {
        assert!(!text.contains('\x1b') && !text.contains("\nReady."), "{text}");
    }
}
