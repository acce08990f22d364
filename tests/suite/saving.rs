//! Saving a VM's memory: the dirty log, and real QEMU's saves, restores and snapshots.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::support::front::message::*;
use crate::support::front::*;
use crate::support::memory::Memory;
use crate::support::ring::{Buffer, indirect, readable, writable};
use crate::support::vm::{Machine, Vm, disk_flags};
use crate::support::*;

const PAGE: u64 = 4096;
const MIGRATABLE: &str = "--size 8M --device sim:0 --migratable";

/// What a front end does to migrate a guest's memory: it copies all, and then what is marked.
struct Migration {
    log: Memory,
    copy: Vec<u8>,
}

impl Migration {
    fn begin(front: &Front) -> Self {
        let log = front.begin_logging();
        Self { log, copy: front.memory.read(0, front.memory.size) }
    }

    fn copy_page(&mut self, front: &Front, page: u64) {
        self.copy[page as usize..][..PAGE as usize].copy_from_slice(&front.memory.read(page, PAGE));
    }

    fn copy_marked(&mut self, front: &Front) {
        for page in self.log.take_marks() {
            self.copy_page(front, page);
        }
    }

    /// The hypervisor knows by itself what the guest has written.
    fn copy_what_the_guest_writes(&mut self, front: &Front) {
        for page in [front.rings[0].descriptors, front.rings[0].available, HEADER] {
            self.copy_page(front, page - page % PAGE);
        }
    }

    /// The addresses of the pages that the copy has wrong, once the rings have stopped.
    fn finish(mut self, front: &Front) -> Vec<u64> {
        front.stop_rings();
        self.copy_marked(front);
        self.copy_what_the_guest_writes(front);
        let differs = |page: &u64| {
            front.memory.read(*page, PAGE) != self.copy[*page as usize..][..PAGE as usize]
        };
        (0..front.memory.size).step_by(PAGE as usize).filter(differs).collect()
    }
}

// Each kind of thing that the daemon writes has a page of its own.
const KICK_WISH_PAGE: u64 = MIB;
const USED_PAGE: u64 = KICK_WISH_PAGE - PAGE;
const STATUS_PAGE: u64 = 3 * MIB;

/// Its used ring ends with a page, so the event that follows the entries starts the next.
fn guest_with_parts_apart(daemon: &Daemon) -> Front {
    let mut front = Front::unconfigured(&daemon.socket(), Profile::default());
    front.rings[0].used = KICK_WISH_PAGE - 4 - 8 * u64::from(front.profile.ring_size);
    let mut front = front.started();
    Model::filled(&mut front, 1);
    front.memory.fill(STATUS_PAGE, PAGE, 0xff);
    front
}

/// Makes a request available whose status is at `STATUS_PAGE + number`.
fn submit(front: &mut Front, kind: u32, number: u64, data: &[Buffer]) {
    front.memory.write(HEADER, &header(kind, number * PAGE));
    let chain = [&[readable(HEADER, 16)], data, &[writable(STATUS_PAGE + number, 1)]].concat();
    let table = indirect(&front.memory, HEADER + 256, &chain);
    front.submit(0, &[table]);
}

fn await_sleep(front: &Front) {
    let next = front.rings[0].next_available;
    eventually("the queue asks for a kick", || front.memory.load(KICK_WISH_PAGE) == next);
}

#[test]
fn a_copy_by_the_dirty_log_is_whole_and_is_not_without_any_one_kind_of_mark() {
    for (switch, missed) in [
        ("", vec![]),
        ("unlogged-data", vec![DATA, DATA + PAGE]),
        ("unlogged-status", vec![STATUS_PAGE]),
        ("unlogged-used-ring", vec![USED_PAGE]),
        ("unlogged-kick-wish", vec![KICK_WISH_PAGE]),
    ] {
        let daemon = Launch::new(MIGRATABLE).hooks(switch).start();
        let mut front = guest_with_parts_apart(&daemon);
        await_sleep(&front);
        let migration = Migration::begin(&front);
        submit(&mut front, IN, 7, &[writable(DATA + 512, PAGE)]);
        front.wait(0);
        assert_eq!(migration.finish(&front), missed, "{switch}");
    }
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn exactly_the_written_pages_are_marked_also_where_the_gpu_writes_them() {
    let daemon = Daemon::start(MIGRATABLE);
    let mut front = guest_with_parts_apart(&daemon);
    eventually("memory is pinned", || front.read(0, 8 * MIB).is_ok() && daemon.pinned() >= 6 * MIB);
    let log = front.begin_logging();
    let staged = daemon.traffic("staged-bytes");
    let pages = |first: u64, count: u64| (first..first + count).map(|page| DATA + page * PAGE);
    let scattered = [writable(DATA + 7 * PAGE, 18 * PAGE), writable(DATA + 41 * PAGE - 512, 1024)];
    for (kind, data, written) in [
        (IN, &scattered[..], pages(7, 18).chain(pages(40, 2)).collect()),
        (OUT, &[readable(DATA, 8 * PAGE)], vec![]),
        (GET_ID, &[writable(DATA + PAGE - 10, 20)], pages(0, 2).collect()),
    ] {
        submit(&mut front, kind, 1, data);
        front.wait(0);
        let mut marked = log.take_marks();
        marked.retain(|page| ![USED_PAGE, KICK_WISH_PAGE].contains(page));
        assert_eq!(marked, [vec![STATUS_PAGE], written].concat());
    }
    assert_eq!(daemon.traffic("staged-bytes"), staged, "the device has not written them itself");

    front.set_logging(false);
    log.take_marks();
    front.read(0, MIB).unwrap();
    front.stop_rings();
    assert_eq!(log.take_marks(), [0; 0]);
}

#[test]
#[ignore = "needs root, to pin memory without a limit"]
fn a_page_is_marked_after_the_device_has_written_it_whatever_happens_meanwhile() {
    let daemon = Daemon::start(MIGRATABLE);
    let mut front = guest_with_parts_apart(&daemon);
    eventually("memory is pinned", || front.read(0, 8 * MIB).is_ok() && daemon.pinned() >= 6 * MIB);
    let mut migration = Migration::begin(&front);
    for (number, meanwhile) in
        ["nothing", "kill", "restart", "new log", "kill"].into_iter().enumerate()
    {
        let number = number as u64 + 1;
        daemon.hang_a_copy("sim:0", || {
            submit(&mut front, IN, number, &[writable(DATA + number * 64 * PAGE, 64 * PAGE)])
        });
        // A pass of the migration takes any mark that was made too early.
        migration.copy_marked(&front);
        if meanwhile == "kill" {
            daemon.kill_child();
        }
        daemon.fault("sim:0", "");
        if meanwhile == "restart" {
            daemon.run("restart");
        }
        if meanwhile == "new log" {
            let new = Memory::new(migration.log.size);
            front.set_log(&new).unwrap();
            migration.copy_marked(&front);
            migration.log = new;
        }
        front.wait(0);
    }
    assert_eq!(migration.finish(&front), [0; 0]);
    assert_eq!(front.reconnects, 0);
}

#[test]
fn a_bad_dirty_log_harms_nothing_and_a_plain_disk_offers_none() {
    const LOG_SHMFD: u64 = 2;
    let daemon = Daemon::start(MIGRATABLE);
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    let child = daemon.child();
    let log = front.begin_logging();
    log.file.set_len(0).unwrap();
    model.check_all(&mut front);
    front.set_log(&Memory::new(1)).unwrap();
    model.check_all(&mut front);
    assert_contains(&daemon.log(), "dirty log of 1 bytes does not reach the address");
    assert_eq!(front.set_log(&log), None);
    assert_contains(&daemon.log(), "exceeds its 0-byte file");
    model.check_all(&mut front);
    assert_eq!(daemon.child(), child);

    let plain = Daemon::start("--size 8M --device ram");
    let front = Front::connect(&plain.socket());
    assert_eq!(front.ask(GET_FEATURES, &[]).unwrap() & LOG_ALL, 0);
    assert_eq!(front.ask(GET_PROTOCOL_FEATURES, &[]).unwrap() & LOG_SHMFD, 0);
}

const READ_MARK: &str = "dd if=/dev/vda count=1 iflag=direct 2>/dev/null | tr -d '\\0'";

fn write_mark(vm: &mut Vm, mark: &str) {
    vm.sh(&format!("printf {mark} | dd of=/dev/vda conv=sync,fsync"));
}

#[track_caller]
fn assert_refused(daemon: &Daemon, vm: &mut Vm, why: &str) {
    vm.sh("! dd if=/dev/vda of=/dev/null count=1 iflag=direct");
    assert_contains(&daemon.log(), why);
}

/// `mode` is QEMU's. In its normal one, the guest runs on while its memory is written.
fn save(mut vm: Vm, mode: &str, file: &Path) {
    vm.qmp("migrate-set-parameters", json!({"mode": mode, "max-bandwidth": 1u64 << 34}));
    vm.qmp("migrate", json!({"uri": format!("file:{}", file.display())}));
    vm.await_migration("completed");
}

fn restore(flags: &str, mode: &str, file: &Path) -> Vm {
    let mut vm = Machine::default().power_on(&format!("{flags} -incoming defer"));
    vm.qmp("migrate-set-parameters", json!({"mode": mode}));
    vm.qmp("migrate-incoming", json!({"uri": format!("file:{}", file.display())}));
    vm.await_migration("completed");
    vm
}

#[test]
#[ignore = "needs the guest images"]
fn qemu_saves_no_guest_without_the_flag_but_cpr_reboot_keeps_its_swap() {
    let flags = "--size 128M --device sim:0 --wipe-on-disconnect";
    let daemon = Daemon::start(flags);
    let state = daemon.path("state");
    let mut vm = Vm::on(&daemon.socket());
    vm.shell.begin_swapping(170);
    let refusal = vm.try_qmp("migrate", json!({"uri": format!("file:{}", state.display())}));
    assert_contains(&refusal["error"]["desc"].to_string(), "Migration disabled");
    daemon.run("hand-over");
    save(vm, "cpr-reboot", &state);
    daemon.run("save image");
    let rebooted = Daemon::start(&format!("{flags} --load {}", daemon.path("image").display()));
    let mut vm = restore(&disk_flags(&rebooted.socket(), ""), "cpr-reboot", &state);
    vm.shell.end();
    assert_ne!(rebooted.disk()["io"]["reads"], 0);
}

#[test]
#[ignore = "needs QEMU"]
fn qemu_gets_errors_after_loadvm_from_an_older_image_and_with_no_mirror() {
    let daemon = Daemon::start(&format!("{MIGRATABLE} --save-on-exit image"));
    let [snapshots, state] = ["snapshots.qcow2", "state"].map(|name| daemon.path(name));
    output_of(Command::new("qemu-img").args(["create", "-f", "qcow2"]).arg(&snapshots).arg("1M"));
    let flags = disk_flags(&daemon.socket(), "");
    let mut vm =
        Machine::default().boot(&format!("{flags} -drive if=none,file={}", snapshots.display()));
    let monitor = |vm: &mut Vm, line: &str| {
        assert_eq!(vm.qmp("human-monitor-command", json!({"command-line": line})), "");
    };
    write_mark(&mut vm, "older");
    vm.qmp("stop", json!({}));
    daemon.run("save older");
    monitor(&mut vm, "savevm older");
    vm.qmp("cont", json!({}));
    write_mark(&mut vm, "newer");
    monitor(&mut vm, "savevm newer");
    monitor(&mut vm, "loadvm older");
    assert_refused(&daemon, &mut vm, "rewound to a snapshot");
    monitor(&mut vm, "loadvm newer");
    assert_eq!(vm.sh(READ_MARK), "newer");
    save(vm, "normal", &state);

    let daemon = daemon.finish().start();
    assert_eq!(restore(&flags, "normal", &state).sh(READ_MARK), "newer");
    let [older, older_note, image, note] =
        ["older", "older.guest", "image", "image.guest"].map(|name| daemon.path(name));
    let launch = daemon.finish();
    fs::rename(older, image).and(fs::rename(older_note, note)).unwrap();
    let daemon = launch.start();
    assert_refused(
        &daemon,
        &mut restore(&flags, "normal", &state),
        "older or newer than the guest",
    );

    let elsewhere = Daemon::start(MIGRATABLE);
    let mut vm = restore(&disk_flags(&elsewhere.socket(), ""), "normal", &state);
    assert_refused(&elsewhere, &mut vm, "migrated with no mirror");
}
