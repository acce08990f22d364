//! A signal ends the daemon only once no guest needs it.

use std::fs;

use rustix::process::Signal;

use crate::support::mirror::{Link, Mirror, receive_on};
use crate::support::*;

const WAITING: &str = "stops once its guests have gone";

fn send_signal(pid: u32, signal: i32) {
    // SAFETY: sending a signal touches no memory.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

#[track_caller]
fn signal_is_put_off(daemon: &Daemon, signal: i32) {
    let count = || daemon.log().matches(WAITING).count();
    let before = count();
    send_signal(daemon.parent(), signal);
    eventually(&format!("signal {signal} is answered"), || count() > before);
}

#[test]
#[ignore = "slow"]
fn no_signal_to_any_of_its_processes_costs_a_guest_anything() {
    use libc::*;
    let mut daemon = Daemon::start("--size 4M --device sim:0");
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    let child = daemon.child();
    let mut others = daemon::children_of(daemon.parent());
    others.extend(daemon::children_of(child));
    let requests = [SIGTERM, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGIO];
    for signal in requests.into_iter().chain([SIGPWR, SIGXCPU, SIGRTMIN(), SIGRTMAX()]) {
        others.iter().for_each(|(pid, _)| send_signal(*pid, signal));
        signal_is_put_off(&daemon, signal);
    }
    [SIGHUP, SIGPIPE, SIGXFSZ].into_iter().for_each(|signal| send_signal(daemon.parent(), signal));
    signal_is_put_off(&daemon, SIGABRT);
    assert_contains(&daemon.log(), "stop --discard");
    assert_contains(&daemon.run("status -v"), "STOPPING");
    assert!(others.iter().all(|(pid, _)| daemon::is_alive(*pid)));
    model.check_all(&mut front);

    daemon.replace_child();
    model.check_all(&mut front);
    assert_eq!(front.reconnects, 0);
    drop(front);
    assert!(daemon.await_exit().success());
    assert!(!daemon.socket().exists());
}

#[test]
fn any_signal_saves_a_disk_with_its_note_and_ends_the_daemon() {
    let mut launch = Launch::new("--size 1M --device ram --save-on-exit image");
    let mut guest = None;
    for signal in [Signal::QUIT, Signal::USR1, Signal::ALARM, Signal::INT] {
        let mut daemon = launch.start();
        let (front, model) = guest.get_or_insert_with(|| {
            let mut front = Front::connect(&daemon.socket());
            let model = Model::filled(&mut front, 1);
            (front, model)
        });
        model.rounds(front, 2);
        daemon::signal(daemon.parent(), signal);
        assert!(daemon.await_exit().success());
        assert!(fs::read(daemon.path("image")).unwrap() == model.bytes);
        launch = daemon.into_launch();
    }
}

#[test]
fn a_signal_waits_for_a_saved_guest_and_for_a_mirror() {
    const DISK: &str = "--size 1M --device ram --migratable";
    let [mut source, destination] = [DISK; 2].map(Daemon::start);
    let mut front = Front::connect(&source.socket());
    let model = Model::filled(&mut front, 1);
    let guest = front.save();
    source.see_off(front);
    signal_is_put_off(&source, libc::SIGTERM);
    assert_contains(&source.log(), "is reserved for a guest");

    let front = guest.restore(&source.socket());
    Mirror::over(Link::default(), &source, &receive_on(&destination)).in_step().break_pipe();
    front.stop_rings();
    source.see_off(front);
    signal_is_put_off(&source, libc::SIGTERM);
    assert_contains(&source.log(), "its mirror has not finished");
    Mirror::between(&source, &destination).succeeds();
    assert!(source.await_exit().success());
    model.check_all(&mut guest.restore(&destination.socket()));
}

#[test]
fn a_signal_that_comes_during_a_restart_is_not_lost() {
    for delay in [0, 2, 5, 10, 20, 40, 80] {
        let mut daemon = Daemon::start("--size 1M --device ram");
        let _restart = daemon.send(r#"{"command": "restart"}"#);
        pause(delay);
        daemon::signal(daemon.parent(), Signal::TERM);
        assert!(daemon.await_exit().success());
    }
}
