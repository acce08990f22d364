//! Upgrades from earlier releases, whose real binaries `ci/releases` builds.

mod fixtures;
mod format2;
mod parent;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::vm::Vm;
use crate::support::*;

/// A file of the release that wrote records of `format`.
pub fn released(format: u32, name: &str) -> PathBuf {
    let path = Path::new("target/released").join(format.to_string()).join(name);
    path.canonicalize()
        .unwrap_or_else(|_| panic!("{} is missing: ci/test builds it", path.display()))
}

/// The striped disk has a part on every kind of device. OpenCL's cannot outlive a crash, so it is
/// a disk of its own, and is added only where nothing is killed.
const DISKS: &str = "control = 'control.sock'
    [[disk]]\nsocket-path = 'plain.sock'\nsize = '8M'\ndevice = 'sim:0'
    [[disk]]\nsocket-path = 'striped.sock'\nsize = '16M'\ndevice = ['sim:0', 'vulkan:0', 'hsa:0', 'ram']
    [[disk]]\nsocket-path = 'thin.sock'\nsize = '64M'\ndevice = 'sim:1'\nthin = true
    [[disk]]\nsocket-path = 'parked.sock'\nsize = '8M'\ndevice = 'sim:2'\n";

/// A front end that knows what its disk must hold.
struct User {
    front: Front,
    model: Model,
}

impl User {
    /// It uses the first 16 MiB at most, so that a thin disk stays thin.
    fn of(daemon: &Daemon, disk: &str) -> Self {
        let mut front = Front::with_queues(&daemon.path(&format!("{disk}.sock")), 2);
        let seed = disk.bytes().map(u64::from).sum();
        let mut model = Model::new(0, seed);
        model.bytes = random_bytes(seed, front.capacity().min(16 * MIB));
        front.write(0, &model.bytes).unwrap();
        Self { front, model }
    }
}

/// Puts `binary` where the daemon was started from, as a package does.
pub fn install(binary: &Path, folder: &Path) {
    output_of(Command::new("install").arg(binary).arg(folder.join("installed")));
}

/// Has `launch` run a copy of the release that wrote records of `format`.
pub fn of_release(format: u32, mut launch: Launch) -> Launch {
    install(&released(format, "vhost-user-vram"), launch.folder.path());
    launch.binary = launch.folder.path().join("installed");
    launch
}

fn four_disks() -> Launch {
    Launch::bare("--config disks.toml").file("disks.toml", DISKS).with_hsa(true)
}

fn start_with_users(launch: Launch) -> (Daemon, Vec<User>) {
    let daemon = launch.start();
    let users = ["plain", "striped", "thin", "parked"].map(|disk| User::of(&daemon, disk));
    daemon.run("park --disk parked");
    (daemon, users.into())
}

/// Runs `action` while every user checks random I/O, and then has each check its whole disk.
fn under_io<T>(users: &mut [User], action: impl FnOnce() -> T) -> T {
    let Some((User { front, model }, others)) = users.split_first_mut() else { return action() };
    let outcome = beside(|| model.round(front), || under_io(others, action));
    model.check_all(front);
    outcome
}

fn reconnects(users: &[User]) -> Vec<u32> {
    users.iter().map(|user| user.front.reconnects).collect()
}

fn runs(pid: u32, binary: &Path) -> bool {
    fs::read(format!("/proc/{pid}/exe")).unwrap() == fs::read(binary).unwrap()
}

/// The bytes that a disk has on each device.
fn homes(daemon: &Daemon, disk: &str) -> Vec<(String, u64)> {
    let disks = daemon.status()["disks"].take();
    let disk = disks.as_array().unwrap().iter().find(|it| it["name"] == disk).unwrap();
    let homes = disk["homes"].as_array().unwrap().iter();
    homes.map(|it| (it["device"].as_str().unwrap().into(), it["bytes"].as_u64().unwrap())).collect()
}

#[test]
#[ignore = "needs the earlier releases"]
fn the_first_upgrade_hangs_up_and_later_ones_under_the_same_parent_are_unseen() {
    let (daemon, mut users) = start_with_users(of_release(1, four_disks()));
    daemon.run("add --socket-path carried.sock --size 8M --device opencl:0");
    users.push(User::of(&daemon, "carried"));
    daemon.run("limit --disk plain --max-iops 123456");
    let placement = || ["plain", "striped", "thin", "parked"].map(|disk| homes(&daemon, disk));
    let placed = placement();

    install(&daemon::binary(), &daemon.path(""));
    under_io(&mut users, || daemon.run("restart"));
    assert_eq!(reconnects(&users), [1; 5]);
    assert!(runs(daemon.process.id(), &released(1, "vhost-user-vram")));
    assert!(runs(daemon.child(), &daemon::binary()));
    assert_eq!(placement(), placed);
    assert_contains(&daemon.run("limit --disk plain"), "123456");

    under_io(&mut users, || daemon.run("restart"));
    assert_eq!(users.pop().unwrap().front.reconnects, 1);
    daemon.run("remove carried --force");
    for _ in 0..2 {
        under_io(&mut users, || daemon.replace_child());
        under_io(&mut users, || daemon.run("restart"));
    }
    under_io(&mut users, || daemon.run("unpark --disk parked"));
    assert_eq!(reconnects(&users), [1; 4]);
    assert_eq!(homes(&daemon, "parked"), [("sim:2".into(), 8 * MIB)]);
    users[2].front.assert_holds(16 * MIB, &vec![0; 48 * MIB as usize]);
}

#[test]
#[ignore = "needs the earlier releases"]
fn a_new_binary_that_fails_before_it_serves_leaves_the_old_one_its_records() {
    // The last release does not know this switch.
    let launch = of_release(1, four_disks()).hooks("fail-before-ready");
    let (daemon, mut users) = start_with_users(launch);
    install(&daemon::binary(), &daemon.path(""));
    for _ in 0..2 {
        let refusal = under_io(&mut users, || daemon.refuses("restart"));
        assert_contains(&refusal, "the old one serves again");
        assert!(runs(daemon.child(), &released(1, "vhost-user-vram")));
    }
    under_io(&mut users, || daemon.run("unpark --disk parked"));
}

#[test]
#[ignore = "needs the earlier releases"]
fn a_downgrade_is_refused_while_the_disks_serve_on() {
    for upgraded in [false, true] {
        let launch = if upgraded { of_release(1, four_disks()) } else { four_disks() };
        let (daemon, mut users) = start_with_users(launch);
        let restart_with = |binary: PathBuf| format!("restart --binary {}", binary.display());
        if upgraded {
            under_io(&mut users, || daemon.run(&restart_with(daemon::binary())));
        }
        let before = (daemon.child(), reconnects(&users));
        let downgrade = restart_with(released(1, "vhost-user-vram"));
        let refusal = under_io(&mut users, || daemon.refuses(&downgrade));
        assert_contains(&refusal, "is refused, and the old one still serves");
        assert_eq!((daemon.child(), reconnects(&users)), before);
    }
}

#[test]
#[ignore = "needs the earlier releases"]
fn restart_names_the_front_end_that_has_not_come_back() {
    let (daemon, mut users) = start_with_users(of_release(1, four_disks()));
    install(&daemon::binary(), &daemon.path(""));
    // A test front end reconnects only while it waits for a request, so an idle one stays away.
    let _idle = users.remove(1);
    let output = under_io(&mut users, || daemon.subcommand("restart").output().unwrap());
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    println!("{said}");
    assert_contains(&said, "striped");
    assert_contains(&said, &std::process::id().to_string());
    assert!(!["plain", "thin", "parked"].iter().any(|disk| said.contains(disk)));
}

/// The last release knew a guest by the numbers of its memory files, and this one must go by them
/// once. Were the guest taken for a stranger, it would get errors or a wiped disk.
#[test]
#[ignore = "needs the earlier releases"]
fn a_guest_that_reconnects_keeps_its_data_through_the_first_upgrade() {
    let launch = Launch::new("--size 16M --device sim:0 --wipe-on-disconnect");
    let daemon = of_release(1, launch).start();
    let mut vm = Vm::reconnecting_to(&daemon.socket());
    vm.sh("printf kept | dd of=/dev/vda bs=1M seek=15 conv=fsync");
    vm.shell.begin("disk /dev/vda");
    crate::unseen::await_reads(&daemon);
    install(&daemon::binary(), &daemon.path(""));
    daemon.run("restart");
    crate::unseen::await_reads(&daemon);
    daemon.replace_child();
    vm.shell.end();
    assert_eq!(vm.sh("dd if=/dev/vda bs=1M skip=15 iflag=direct 2>/dev/null | head -c 4"), "kept");
}
