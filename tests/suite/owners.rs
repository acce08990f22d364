//! Whose data is on the disk. The state machine has its own table of cases.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use rustix::process::Signal;

use crate::support::front::message::*;
use crate::support::front::*;
use crate::support::memory::Memory;
use crate::support::*;

fn front_in(daemon: &Daemon, file: File) -> Front {
    let profile = Profile::default();
    let stream = UnixStream::connect(daemon.socket()).unwrap();
    let mut front = Front::over(stream, profile, Memory::in_file(file, profile.memory));
    front.socket = daemon.socket();
    front
}

#[test]
#[ignore = "needs a file system that gives inode numbers out again, as ext4 does"]
fn a_new_memory_file_with_an_old_ones_inode_reads_zeros() {
    let daemon = Daemon::start("--size 8M --device sim:0 --wipe-on-disconnect");
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let new_file = || tempfile::tempfile_in(&folder).unwrap();
    // Another test may take the number first, so this is tried until the number comes back.
    eventually("the file system gives an inode number out again", || {
        let mut first = front_in(&daemon, new_file()).started();
        Model::filled(&mut first, 1);
        let inode = first.memory.file.metadata().unwrap().ino();
        first.lose_connection();
        drop(first);
        daemon.run("restart");
        let mut second = front_in(&daemon, new_file()).started();
        Model::new(8 * MIB, 0).check_all(&mut second);
        second.memory.file.metadata().unwrap().ino() == inode
    });
}

#[test]
fn a_guest_may_return_after_another_has_read_and_not_after_it_has_written() {
    let daemon = Daemon::start("--size 8M --device sim:0");
    let mut first = Front::connect(&daemon.socket());
    let model = Model::filled(&mut first, 1);
    first.lose_connection();
    model.check_all(&mut Front::connect(&daemon.socket()));
    first.reconnect();
    model.check_all(&mut first);
    first.lose_connection();
    Front::connect(&daemon.socket()).write(0, &[2; 512]).unwrap();
    daemon.replace_child();
    first.reconnect();
    assert_eq!([first.read(4096, 512).map(drop), first.write(0, &[1; 512])], [Err(IOERR); 2]);
    assert_contains(&daemon.log(), "written by another guest");
    first.reset();
    first.assert_holds(0, &[2; 512]);
}

#[test]
fn guests_that_share_a_region_do_not_pass_for_each_other() {
    let daemon = Daemon::start("--size 8M --device sim:0 --wipe-on-disconnect");
    let shared = Memory::new(MIB);
    let boot = || {
        let mut front = Front::unconfigured(&daemon.socket(), Profile::default());
        front.negotiate().unwrap();
        let region = words(&[0, 1 << 32, MIB, 1 << 32, 0]);
        front.tell(ADD_MEM_REG, &region, &[shared.file.as_fd()]).and(front.start_rings()).unwrap();
        front
    };
    let mut first = boot();
    Model::filled(&mut first, 1);
    first.lose_connection();
    Model::new(8 * MIB, 0).check_all(&mut boot());
}

#[test]
fn a_newcomer_that_proves_to_be_none_is_refused_even_after_a_kill() {
    let daemon = Daemon::start("--size 8M --device ram --wipe-on-disconnect");
    let mut front =
        Front::unconfigured(&daemon.socket(), Profile { queues: 2, ..Profile::default() });
    front.negotiate().and(front.start_ring(0, 0)).and(front.enable(0, true)).unwrap();
    front.write(0, &[1; 512]).unwrap();
    daemon.replace_child();
    front.memory.write(front.rings[1].used + 4, &[1]);
    front.start_ring(1, 0).unwrap();
    eventually("it is refused", || front.read(0, 512) == Err(IOERR));
    drop(front);
    Model::new(8 * MIB, 0).check_all(&mut Front::connect(&daemon.socket()));
}

#[test]
fn a_wipe_that_a_kill_interrupts_is_finished_before_the_disk_is_saved() {
    for by_command in [false, true] {
        let mut daemon = Daemon::start("--size 64M --device sim:0 --save-on-exit image");
        Model::filled(&mut Front::connect(&daemon.socket()), 1);
        let child = daemon.child();
        let before = daemon.traffic("transfers");
        daemon.fault("sim:0", "slow");
        let _wiping = daemon.send(r#"{"command": "wipe"}"#);
        eventually("the wipe has begun", || daemon.traffic("transfers") > before);
        daemon::signal(child, Signal::KILL);
        daemon.fault("sim:0", "");
        if by_command {
            eventually("a new process serves", || daemon.child() != child);
            daemon.run("save image");
        } else {
            assert!(daemon.stop().success());
        }
        assert!(fs::read(daemon.path("image")).unwrap() == vec![0; 64 << 20]);
    }
}

#[test]
fn a_guest_that_connects_during_a_removal_is_refused_before_it_is_served() {
    let daemon = Daemon::start("--size 64M --device sim:0 --save-on-exit image");
    let before = daemon.traffic("transfers");
    daemon.fault("sim:0", "slow");
    let mut replies = daemon.send(r#"{"command": "remove", "disk": "disk"}"#);
    eventually("the save has begun", || daemon.traffic("transfers") > before);
    let mut front = Front::unconfigured(&daemon.socket(), Profile::default());
    daemon.fault("sim:0", "");
    assert_eq!(front.start(), None);
    assert!(replies.next().unwrap()["ok"].is_object());
}
