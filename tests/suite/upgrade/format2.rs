//! What the release of format 2 left to this one: running disks, images with notes, and mirrors.

use std::fs;

use rustix::process::Signal;

use super::{four_disks, install, of_release, reconnects, released, start_with_users, under_io};
use crate::stowing::{as_a_service, stop_by_signal};
use crate::support::mirror::{Mirror, incoming, move_guest};
use crate::support::*;

const DISK: &str = "--size 1M --device ram --migratable";

fn old(flags: &str) -> Daemon {
    of_release(2, Launch::new(flags)).start()
}

fn upgrade(daemon: &Daemon) {
    install(&daemon::binary(), &daemon.path(""));
    daemon.run("restart");
}

#[test]
#[ignore = "needs the earlier releases"]
fn its_running_disks_are_taken_over_unseen() {
    let (daemon, mut users) = start_with_users(of_release(2, four_disks()));
    under_io(&mut users, || upgrade(&daemon));
    under_io(&mut users, || daemon.run("unpark"));
    let downgrade = format!("restart --binary {}", released(2, "vhost-user-vram").display());
    assert_contains(&daemon.refuses(&downgrade), "the old one still serves");
    assert_eq!(reconnects(&users), [0; 4]);
    assert_contains(&daemon.refuses("stop"), "is in use by a guest");
    under_io(&mut users, || daemon.replace_child());
}

#[test]
#[ignore = "needs the earlier releases"]
fn a_guest_that_it_saved_is_restored_and_its_swap_is_private_from_then_on() {
    for through_image in [false, true] {
        let mut daemon = old(&format!("{DISK} --name swap --save-on-exit image"));
        let mut front = Front::connect(&daemon.socket());
        let model = Model::filled(&mut front, 1);
        let guest = front.save();
        daemon.see_off(front);
        if through_image {
            let launch = daemon.finish();
            install(&daemon::binary(), launch.folder.path());
            daemon = launch.start();
        } else {
            upgrade(&daemon);
            assert!(Stranger::boot(&daemon.socket()).is_kept_out());
        }
        model.check_all(&mut guest.restore(&daemon.socket()));
        Stranger::boot(&daemon.socket()).front.assert_holds(0, &[0; 4096]);
    }
}

#[test]
#[ignore = "needs the earlier releases"]
fn a_guest_migrates_from_it_and_back_but_private_data_does_not_go_back() {
    let [there, here] = [old(DISK), Daemon::start(DISK)];
    let mut front = Front::connect(&there.socket());
    let mut model = Model::filled(&mut front, 1);
    for (source, destination) in [(&there, &here), (&here, &there)] {
        let mut mirror = Mirror::between(source, destination).in_step();
        let mut next = incoming(destination, &front);
        move_guest(&mut front, &mut next);
        front = next;
        mirror.succeeds();
        model.rounds(&mut front, 2);
        model.check_all(&mut front);
    }
    let private = Daemon::start(&format!("{DISK} --swap"));
    assert_contains(&Mirror::between(&private, &old(DISK)).fails(), "too old to keep it so");
}

#[test]
#[ignore = "needs the earlier releases"]
fn under_its_parent_a_save_that_fails_at_a_stop_is_tried_again() {
    let launch = of_release(2, Launch::new("--size 1M --device ram --save-on-exit images/disk"));
    fs::create_dir(launch.folder.path().join("images")).unwrap();
    let mut daemon = launch.start();
    upgrade(&daemon);
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    fs::remove_dir_all(daemon.path("images")).unwrap();
    daemon::signal(daemon.process.id(), Signal::TERM);
    eventually("it says why", || daemon.log().contains("tries again by itself"));
    model.check_all(&mut front);
    fs::create_dir(daemon.path("images")).unwrap();
    assert!(daemon.stop().success());
    assert!(fs::read(daemon.path("images/disk")).unwrap() == model.bytes);
}

#[test]
#[ignore = "needs the earlier releases"]
fn under_an_earlier_parent_a_signal_waits_for_the_guest_or_stows_its_disk() {
    for format in [1, 2] {
        for is_a_service in [false, true] {
            let launch = of_release(format, Launch::new("--size 1M --device sim:0"));
            let mut daemon = if is_a_service { as_a_service(launch) } else { launch }.start();
            upgrade(&daemon);
            let mut front = Front::connect(&daemon.socket());
            let model = Model::filled(&mut front, 1);
            if is_a_service {
                // As the unit does. An earlier parent hides from its child that it is a service.
                let announced = daemon.send(r#"{"command": "expect-stop", "manner": "stow"}"#);
                assert!(announced.last().unwrap()["ok"].is_object());
                daemon = stop_by_signal(daemon).start();
                model.check_all(&mut front);
                daemon.kill_parent();
                model.check_all(&mut front);
            } else {
                daemon::signal(daemon.parent(), Signal::TERM);
                eventually("it says why", || daemon.log().contains("once its guests have gone"));
                model.check_all(&mut front);
                drop(front);
                assert!(daemon.await_exit().success());
            }
        }
    }
}
