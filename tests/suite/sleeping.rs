//! A guest that sleeps in RAM resets the device when it wakes, just as one that boots.

use rustix::process::Signal;

use crate::stowing::{as_a_service, stop_by_signal};
use crate::support::front::IOERR;
use crate::support::*;

const SWAP: &str = "--size 1M --device ram --swap";

fn asleep_on(daemon: &Daemon) -> Front {
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[7; 512]).unwrap();
    front.stop_rings();
    front
}

/// Returns what the guest reads first.
fn wake(front: &mut Front) -> Result<Vec<u8>, u8> {
    front.clear_rings();
    front.reconnect();
    front.read(0, 512)
}

#[test]
#[ignore = "slow"]
fn it_finds_its_data_after_a_stop_and_a_start() {
    let saving = Daemon::start(&format!("{SWAP} --save-on-exit image"));
    for daemon in [saving, as_a_service(Launch::new(SWAP)).start()] {
        let mut front = asleep_on(&daemon);
        let daemon = stop_by_signal(stop_by_signal(daemon).start()).start();
        assert!(Stranger::boot(&daemon.socket()).is_kept_out());
        assert_eq!(wake(&mut front), Ok(vec![7; 512]));
    }
}

#[test]
#[ignore = "slow"]
fn it_gets_errors_if_its_data_has_gone_until_it_boots() {
    type Loss = fn(Daemon) -> Daemon;
    let losses: [Loss; 3] = [
        |daemon| {
            daemon.run("wipe --force");
            daemon
        },
        |daemon| {
            daemon.run("stop --discard");
            daemon.into_launch().start().finish().start()
        },
        |mut daemon| {
            daemon.kill_all();
            daemon.into_launch().start()
        },
    ];
    for lose in losses {
        let daemon = Daemon::start(SWAP);
        let mut front = asleep_on(&daemon);
        let daemon = lose(daemon);
        // A pause before its first request must not pass for a reboot.
        front.clear_rings();
        front.reconnect();
        eventually("it is refused", || daemon.log().contains("may only have woken"));
        front.stop_rings();
        daemon.replace_child();
        assert_eq!(wake(&mut front), Err(IOERR));
        front.reset();
        front.assert_holds(0, &[0; 512]);
    }
}

#[test]
fn it_gets_errors_from_an_image_that_is_older_than_its_sleep() {
    let daemon = Daemon::start("--size 1M --device ram --save-on-exit image");
    let mut front = Front::connect(&daemon.socket());
    front.write(0, &[6; 512]).unwrap();
    daemon::signal(daemon.parent(), Signal::TERM);
    let mut daemon = daemon.into_launch().start();
    front.write(0, &[7; 512]).unwrap();
    front.stop_rings();
    daemon.kill_all();
    let _daemon = daemon.into_launch().start();
    assert_eq!(wake(&mut front), Err(IOERR));
}
