//! A connection outlives its serving process.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use rustix::process::Signal;

use crate::support::front::message::*;
use crate::support::front::*;
use crate::support::memory::Memory;
use crate::support::mirror::Mirror;
use crate::support::ring::writable;
use crate::support::*;

/// Whether the parent holds some guest's memory.
fn holds_guest_memory(daemon: &Daemon) -> bool {
    let fds = fs::read_dir(format!("/proc/{}/fd", daemon.process.id())).unwrap().flatten();
    let mut names = fds.filter_map(|fd| fs::read_link(fd.path()).ok());
    names.any(|name| name.to_string_lossy().contains("memfd:guest"))
}

/// Waits until the last message is wholly on record. Its reply comes a moment before that.
fn between_messages(daemon: &Daemon) {
    eventually("the connection's thread sleeps", || {
        let threads = fs::read_dir(format!("/proc/{}/task", daemon.child())).unwrap().flatten();
        threads.into_iter().any(|thread| {
            let read = |name| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
            let call = read("syscall");
            read("comm") == "vhost-user\n" && call.starts_with(&format!("{} ", libc::SYS_ppoll))
        })
    });
}

#[test]
fn a_kill_or_a_restart_between_any_two_steps_of_the_protocol_is_unseen() {
    let daemon = Daemon::start("--size 8M --device sim:0 --wipe-on-disconnect");
    let mut front =
        Front::unconfigured(&daemon.socket(), Profile { queues: 2, ..Profile::default() });
    let mut model = Model::new(8 * MIB, 1);
    let mut turn = 0;
    let mut replace = || {
        between_messages(&daemon);
        turn += 1;
        if turn % 2 == 0 { drop(daemon.run("restart")) } else { daemon.replace_child() }
    };
    let (split, size) = (8 * MIB, front.memory.size);
    front.ask(GET_FEATURES, &[]).unwrap();
    replace();
    front.negotiate().unwrap();
    replace();
    front.start_ring(0, 0).unwrap();
    replace();
    front.enable(0, true).and(front.start_ring(1, 0)).and(front.enable(1, true)).unwrap();
    model.rounds(&mut front, 2);
    replace();
    front.change_region(REM_MEM_REG, 0, size).unwrap();
    replace();
    front.change_region(ADD_MEM_REG, 0, split).unwrap();
    replace();
    front.change_region(ADD_MEM_REG, split, size - split).unwrap();
    model.rounds(&mut front, 2);
    // A pause of cloud-hypervisor's, then one of QEMU's.
    front.enable(0, false).unwrap();
    replace();
    front.enable(0, true).unwrap();
    model.rounds(&mut front, 2);
    replace();
    assert_eq!(front.stop_ring(1), front.rings[1].next_used);
    front.stop_ring(0);
    replace();
    front.start_rings().unwrap();
    model.rounds(&mut front, 2);
    front.reset();
    replace();
    model.check_all(&mut front);
    assert_eq!((front.reconnects, &daemon.disk()["client"]["kept"]), (0, &true.into()));
}

#[test]
fn a_ring_that_was_stopped_stays_quiet_under_the_next_process() {
    let daemon = Daemon::start("--size 8M --device ram");
    let mut front = Front::connect(&daemon.socket());
    front.read(0, 512).unwrap();
    front.enable(0, false).unwrap();
    front.submit(0, &front.chain(IN, 0, &[writable(DATA, 512)]));
    daemon.run("restart");
    assert_stays("the request waits", 200, || front.rings[0].used_index(&front.memory) == 1);
    front.enable(0, true).unwrap();
    assert_eq!((front.wait(0).1, front.reconnects), (513, 0));
}

#[test]
fn a_kill_inside_a_message_hangs_up_and_the_guest_is_no_stranger() {
    let daemon = Daemon::start("--size 8M --device sim:0 --wipe-on-disconnect");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    // Stopping the ring waits for this request, so the message stays in hand.
    front.memory.fill(HEADER, 128, 0);
    daemon.hang_a_copy("sim:0", || front.submit(0, &front.chain(IN, 0, &[writable(DATA, 512)])));
    front.begin_to_stop_ring(0);
    let child = daemon.child();
    daemon::signal(child, Signal::STOP);
    daemon.fault("sim:0", "");
    daemon::signal(child, Signal::KILL);
    eventually("it is hung up on", || front.hung_up());
    assert_contains(&daemon.log(), "ended inside a message");
    // It has even rebooted meanwhile.
    front.clear_rings();
    front.reconnect();
    model.check_all(&mut front);
}

#[test]
fn a_front_end_that_leaves_while_no_process_can_start_has_its_memory_let_go() {
    let daemon =
        Launch::new("--size 8M --device sim:0 --wipe-on-disconnect").with_own_binary().start();
    let mut front = Front::connect(&daemon.socket());
    Model::filled(&mut front, 1);
    let mode =
        |mode| fs::set_permissions(daemon.path("installed"), fs::Permissions::from_mode(mode));
    mode(0o644).unwrap();
    daemon.kill_child();
    eventually("it backs off", || daemon.log().contains("The memory is kept"));
    assert!(holds_guest_memory(&daemon));
    drop(front);
    eventually("its memory is let go", || !holds_guest_memory(&daemon));
    mode(0o755).unwrap();
    eventually("it is seen to have left", || daemon.log().contains("its front end has left"));
    Model::new(8 * MIB, 0).check_all(&mut Front::connect(&daemon.socket()));
    eventually("the next one's memory is let go", || !holds_guest_memory(&daemon));
}

#[test]
fn a_connection_that_crashes_two_successors_is_dropped_alone() {
    let daemon = Launch::new("--size 8M --device sim:0").hooks("crash-resuming-bad").start();
    for name in ["bad", "after"] {
        daemon.run(&format!("add --socket-path {name}.sock --size 8M --device sim:0"));
    }
    let mut fronts =
        ["disk.sock", "after.sock", "bad.sock"].map(|it| Front::connect(&daemon.path(it)));
    let models = fronts.each_mut().map(|front| Model::filled(front, 1));
    daemon.replace_child();
    assert_eq!(daemon.status()["restarts"], 3);
    assert_contains(
        &daemon.log(),
        "bad: its front end has to reconnect: the last 2 processes crashed",
    );
    for (front, model) in fronts.iter_mut().zip(models) {
        model.check_all(front);
    }
    assert_eq!(fronts.map(|front| front.reconnects), [0, 0, 1]);
}

fn daemon_with_inherited_connection() -> (Daemon, Front) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let launch =
        Launch::bare("--fd 0 --control control.sock --size 8M --device sim:0 --migratable");
    let mut command = launch.command();
    command.stdin(std::os::fd::OwnedFd::from(theirs));
    let daemon = launch.start_with(command);
    let profile = Profile::default();
    (daemon, Front::over(ours, profile, Memory::new(profile.memory)).started())
}

fn await_exit(daemon: &mut Daemon) {
    eventually("the daemon exits", || {
        daemon.process.try_wait().unwrap().is_some_and(|it| it.success())
    });
}

#[test]
fn an_inherited_connection_lives_through_a_kill_and_a_restart() {
    let (mut daemon, mut front) = daemon_with_inherited_connection();
    let model = Model::filled(&mut front, 1);
    daemon.replace_child();
    daemon.run("restart");
    model.check_all(&mut front);
    drop(front);
    await_exit(&mut daemon);
}

#[test]
#[ignore = "slow"]
fn a_daemon_outlives_its_inherited_connection_until_its_disk_has_followed_the_guest() {
    for is_announced in [false, true] {
        let (mut daemon, mut front) = daemon_with_inherited_connection();
        let destination = Daemon::start("--size 8M --device ram --migratable");
        let model = Model::filled(&mut front, 1);
        if is_announced {
            daemon.run("hand-over");
        } else {
            Mirror::between(&daemon, &destination).in_step().signal(Signal::KILL);
        }
        front.stop_rings();
        let guest = front.snapshot();
        drop(front);
        // Without a claim on the disk, the daemon would have ended by now.
        assert_stays("the daemon runs", 1200, || daemon::is_alive(daemon.parent()));
        daemon.replace_child();
        Mirror::between(&daemon, &destination).succeeds();
        await_exit(&mut daemon);
        model.check_all(&mut guest.restore(&destination.socket()));
    }
}

#[test]
#[ignore = "slow"]
fn status_says_whether_a_front_end_would_see_a_restart() {
    let daemon = Daemon::start("--size 8M --device ram");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    assert_contains(&daemon.run("list --json"), r#""kept": true"#);
    assert!(!daemon.run("restart").contains("has not come back"));
    drop(front);
    // A parent that is out of descriptors cannot keep the next connection.
    eventually("the first is let go", || !holds_guest_memory(&daemon));
    let usual = daemon::limit_descriptors(daemon.process.id(), Some(3));
    let mut front = Front::connect(&daemon.socket());
    model.check_all(&mut front);
    daemon::limit_descriptors(daemon.process.id(), usual);
    assert_eq!(daemon.disk()["client"]["kept"], false);
    assert_contains(&daemon.run("restart"), "has not come back");
    model.check_all(&mut front);
}
