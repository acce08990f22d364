//! After `park`, no device node of a GPU is open, unless closing them would cost something.

use super::{Host, free_address, metrics, open_files, with_failing_cuda};
use crate::support::mirror::Mirror;
use crate::support::*;

/// `auto` takes the simulated cards, and on its way starts a libcuda that keeps a node open.
fn daemon_with_a_node_open(flags: &str) -> Daemon {
    let (host, launch) = Host::for_launch(Launch::new(&format!("--size 16M {flags}")));
    host.write("dev/nvidiactl", "");
    let daemon = with_failing_cuda(launch).start();
    assert!(has_node_open(&daemon));
    daemon
}

fn has_node_open(daemon: &Daemon) -> bool {
    !open_files(daemon, "/dev/nvidia").is_empty()
}

#[test]
fn park_closes_the_device_nodes_and_no_guest_notices() {
    let address = free_address();
    let daemon = daemon_with_a_node_open(&format!("--metrics {address}"));
    let mut front = Front::with_queues(&daemon.socket(), 2);
    let mut model = Model::filled(&mut front, 1);
    let old = daemon.child();
    let park = || {
        assert_contains(&daemon.run("park"), "Moved 16 MiB");
        assert!(!std::fs::exists(format!("/proc/{old}")).unwrap(), "`park` returned too early");
    };
    during(park, || model.round(&mut front));
    assert!(!has_node_open(&daemon));
    assert_contains(&metrics(&address), "vram_last_restart{reason=\"requested\"} 1");

    // A disk that is added meanwhile has to look for its cards.
    daemon.run("add --socket-path other.sock --size 4M");
    assert!(!has_node_open(&daemon));
    daemon.run("park");
    assert_eq!(daemon.status()["restarts"], 2);
    assert_contains(&daemon.run("unpark"), "Moved 20 MiB");
    model.check_all(&mut front);
    assert_eq!(front.reconnects, 0);
}

#[test]
fn the_process_stays_while_any_disk_is_on_a_gpu() {
    let daemon = daemon_with_a_node_open("");
    daemon.run("add --socket-path other.sock --size 4M --device sim:0");
    daemon.run("park --disk disk");
    assert_eq!(daemon.status()["restarts"], 0);
    daemon.run("park --disk other");
    assert_eq!(daemon.status()["restarts"], 1);
}

#[test]
fn the_process_stays_for_a_front_end_that_would_lose_its_connection() {
    let daemon = daemon_with_a_node_open("");
    // A parent that is out of descriptors cannot keep the connection.
    let usual = daemon::limit_descriptors(daemon.process.id(), Some(3));
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon::limit_descriptors(daemon.process.id(), usual);
    daemon.run("park");
    eventually("the log says why", || daemon.log().contains("would lose the connection"));
    model.check_all(&mut front);
    assert_eq!((front.reconnects, has_node_open(&daemon)), (0, true));
}

#[test]
fn the_nodes_are_closed_only_once_a_mirror_has_ended() {
    let source = daemon_with_a_node_open("--migratable");
    let destination = Daemon::start("--size 16M --device ram --migratable");
    let mut front = Front::connect(&source.socket());
    let model = Model::filled(&mut front, 1);
    let mut mirror = Mirror::between(&source, &destination).in_step();
    source.run("park");
    assert_eq!(source.status()["restarts"], 0);
    mirror.signal(rustix::process::Signal::TERM);
    mirror.fails();
    eventually("the nodes are closed", || !has_node_open(&source));
    model.check_all(&mut front);
}

#[test]
fn a_confined_daemon_finds_its_own_nodes() {
    let (host, launch) = Host::for_launch(Launch::new("--size 16M").confined());
    host.write("dev/nvidiactl", "");
    let daemon = with_failing_cuda(launch).start();
    daemon.run("park");
    assert_eq!(daemon.status()["restarts"], 1);
}
