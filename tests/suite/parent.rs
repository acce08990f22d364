//! The parent can be killed and replaced, and the daemon goes on.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;

use crate::support::*;
use crate::upgrade::install;

#[test]
fn its_death_is_not_even_a_pause_and_the_daemon_is_protected_again() {
    let mut daemon = Daemon::start("--size 8M --device sim:0 --thin");
    daemon.run("add --socket-path added.sock --size 1M --device ram --compress");
    let mut front = Front::with_queues(&daemon.socket(), 2);
    let mut model = Model::new(8 * MIB, 1);
    let child = daemon.child();
    for _ in 0..3 {
        during(|| daemon.kill_parent(), || model.round(&mut front));
        assert_eq!(daemon.child(), child);
    }
    daemon.replace_child();
    daemon::signal(daemon.standby(), Signal::KILL);
    eventually("another stands by", || daemon.log().contains("so another is started"));
    daemon.standby();
    daemon.kill_parent();
    for command in ["park", "restart", "unpark", "remove added"] {
        daemon.run(command);
    }
    model.check_all(&mut front);
    assert_eq!(front.reconnects, 0);

    let processes = [daemon.standby(), daemon.child()];
    drop(front);
    daemon.stop();
    assert!(!processes.into_iter().any(daemon::is_alive));
    assert!(!daemon.socket().exists() && !daemon.path("control.sock").exists());
}

#[test]
fn a_move_and_a_save_carry_on_through_its_death() {
    let daemon = Daemon::start("--size 32M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    for request in [
        r#"{"command": "move", "from": "sim:0", "to": "sim:1"}"#.into(),
        serde_json::json!({"command": "save", "file": daemon.path("image")}).to_string(),
    ] {
        ["sim:0", "sim:1"].iter().for_each(|device| daemon.fault(device, "slow"));
        let mut replies = daemon.send(&request);
        replies.next().unwrap();
        daemon.kill_parent();
        ["sim:0", "sim:1"].iter().for_each(|device| daemon.fault(device, ""));
        assert!(replies.last().unwrap()["ok"].is_object());
    }
    daemon.replace_child();
    model.check_all(&mut front);
    assert!(fs::read(daemon.path("image")).unwrap() == model.bytes);
}

#[test]
#[ignore = "needs PoCL"]
fn its_death_costs_no_memory_that_cannot_be_exported() {
    let daemon = Daemon::start("--size 4M --device opencl:1");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.kill_parent();
    model.check_all(&mut front);
}

#[test]
fn a_kill_of_both_processes_ends_the_daemon() {
    let daemon = Daemon::start("--size 1M --device ram");
    let (standby, both) = (daemon.standby(), [daemon.parent(), daemon.child()]);
    for signal in [Signal::STOP, Signal::KILL] {
        both.iter().for_each(|&pid| daemon::signal(pid, signal));
    }
    eventually("the standby ends too", || !daemon::is_alive(standby));
    assert!(!daemon.socket().exists());
    daemon.into_launch().start();
}

#[test]
fn a_serving_process_that_is_left_alone_serves_its_guest_to_the_end_and_saves() {
    let daemon = Daemon::start("--size 1M --device ram");
    daemon.run("add --socket-path saved.sock --size 1M --device ram --save-on-exit image");
    let saved = Model::filled(&mut Front::connect(&daemon.path("saved.sock")), 2);
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    let child = daemon.child();
    let others = [daemon.standby(), daemon.parent()];
    for signal in [Signal::STOP, Signal::KILL] {
        others.iter().for_each(|&pid| daemon::signal(pid, signal));
    }
    eventually("it says so", || daemon.log().contains("no command reaches the daemon"));
    front.stop_rings();
    front.start_rings().unwrap();
    model.rounds(&mut front, 2);
    model.check_all(&mut front);
    drop(front);
    eventually("it ends", || !daemon::is_alive(child));
    assert!(fs::read(daemon.path("image")).unwrap() == saved.bytes);
}

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

#[test]
fn restart_replaces_it_under_its_id_and_applies_the_top_keys() {
    const DISK: &str = "[[disk]]\nsocket-path = 'disk.sock'\nsize = '4M'\ndevice = 'sim:0'\n";
    let launch =
        Launch::bare("--config config").file("config", format!("control = 'control.sock'\n{DISK}"));
    let daemon = launch.with_own_binary().start();
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    let mut restart_with = |keys: &str| {
        fs::write(daemon.path("config"), format!("{keys}\n{DISK}")).unwrap();
        let output =
            during(|| daemon.subcommand("restart").output().unwrap(), || model.round(&mut front));
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };

    install(&daemon::binary(), &daemon.path(""));
    let (group, address) = (rustix::process::getegid().as_raw(), free_address());
    let keys = format!("control-group = '{group}'\nseccomp = 'log'\nmetrics = '{address}'");
    assert_eq!(restart_with(&format!("control = 'control.sock'\n{keys}")), "");
    for pid in [daemon.process.id(), daemon.standby(), daemon.child()] {
        assert_eq!(fs::read_link(format!("/proc/{pid}/exe")).unwrap(), daemon.path("installed"));
    }
    assert_eq!(daemon.path("control.sock").metadata().unwrap().mode() & 0o777, 0o660);
    assert_eq!(daemon.status()["seccomp"], "log");
    let (mut metrics, mut page) = (TcpStream::connect(&address).unwrap(), String::new());
    metrics.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    metrics.read_to_string(&mut page).unwrap();
    assert_contains(&page, "disk=\"disk\"");

    assert_contains(&restart_with("no such key"), "the config file is not applied");
    assert_contains(&restart_with("control = 'no/folder'"), "cannot listen at");
    assert_eq!(restart_with("control = 'moved.sock'"), "");
    assert!(!daemon.path("control.sock").exists() && TcpStream::connect(&address).is_err());
    std::os::unix::fs::symlink("moved.sock", daemon.path("control.sock")).unwrap();
    daemon.kill_parent();
    model.check_all(&mut front);
    assert_eq!(front.reconnects, 0);
}

#[test]
fn no_command_is_lost_while_it_is_replaced() {
    let daemon = Daemon::start("--size 1M --device ram");
    let limit = || {
        let reply = daemon.send(r#"{"command": "limit", "max-iops": 5}"#).last();
        assert!(reply.as_ref().is_some_and(|it| it["ok"].is_object()), "{reply:?}");
    };
    beside(limit, || (0..10).for_each(|_| _ = daemon.run("restart")));
}

#[test]
fn reload_changes_how_a_disk_is_served_under_its_guest() {
    const CONFIG: &str = "control = 'control.sock'\n[[disk]]\nsocket-path = 'disk.sock'\nsize = '1M'\ndevice = 'ram'\n";
    let daemon = Launch::bare("--config config").file("config", CONFIG).start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    let group = rustix::process::getegid().as_raw();
    fs::write(
        daemon.path("config"),
        format!("{CONFIG}migratable = true\npoll = '1ms'\nsocket-group = '{group}'"),
    )
    .unwrap();
    assert_contains(&daemon.run("reload"), "change how 'disk' is served");
    eventually("the new process offers the dirty log", || {
        front.ask(front::message::GET_FEATURES, &[]).unwrap() & front::LOG_ALL != 0
    });
    assert_eq!(daemon.socket().metadata().unwrap().mode() & 0o777, 0o660);
    assert!(!daemon.run("reload --dry-run").contains("'disk'"));
    model.check_all(&mut front);
    assert_eq!(front.reconnects, 0);
}
