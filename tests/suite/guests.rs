//! Real Linux guests under QEMU.

use serde_json::json;

use crate::support::vm::{Machine, Vm, disk_flags, image};
use crate::support::*;

/// ext4 with checksums and a trim, then swap under pressure.
pub fn file_system_and_swap(daemon: &Daemon) {
    let mut vm = Vm::on(&daemon.socket());
    vm.sh("mkfs.ext4 -q /dev/vda && mount /dev/vda /mnt && cd /mnt");
    vm.sh("for i in 1 2 3 4; do head -c 3000001 /dev/urandom >$i; done; md5sum 1 3 >/tmp/sums; sync; rm 2 4; sync");
    vm.sh("cd / && fstrim /mnt && umount /mnt && echo 3 >/proc/sys/vm/drop_caches && e2fsck -fn /dev/vda");
    vm.sh("mount /dev/vda /mnt && (cd /mnt && md5sum -c /tmp/sums) && umount /mnt");
    assert!(daemon.disk()["io"]["discarded-bytes"].as_u64() > Some(100 * MIB));
    vm.sh("head -c 1048576 /dev/zero >/tmp/zeros; blkdiscard /dev/vda && head -c 1048576 /dev/vda | cmp - /tmp/zeros");
    vm.sh("mkswap /dev/vda && swapon /dev/vda && exercise memory 170 2");
    assert!(vm.swapped_in() > 20_000);
    vm.assert_no_errors();
}

/// The balloon and free page reporting punch holes in memory that the guest is swapping through.
pub fn balloon_while_swapping(daemon: &Daemon) {
    let flags =
        disk_flags(&daemon.socket(), "") + " -device virtio-balloon-pci,free-page-reporting=on";
    let mut vm = Machine { memory_mib: 256, ..Machine::default() }.boot(&flags);
    vm.begin_swapping(230);
    for size in [176, 256, 200, 256].map(|mib| mib * MIB) {
        let pinned = daemon.traffic("pinned-bytes");
        eventually("pins are in use", || daemon.traffic("pinned-bytes") > pinned + 4 * MIB);
        vm.qmp("balloon", json!({"value": size}));
        eventually("the balloon has moved", || {
            vm.qmp("query-balloon", json!({}))["actual"] == size
        });
    }
    vm.end();
    // What that program freed is now reported and punched, and the next one reuses it.
    vm.sh("sleep 3; exercise memory 230 1");
    vm.assert_no_errors();
}

pub fn swapping_through_kills_a_restart_and_a_move(daemon: &Daemon, device: &str) {
    let (mut vm, mut rng) = (Vm::on(&daemon.socket()), fastrand::Rng::with_seed(5));
    vm.begin_swapping(170);
    let io_flows =
        || eventually("the guest is served", || daemon.disk()["io"]["reads"].as_u64() > Some(50));
    for _ in 0..20 {
        // Most kills land on a loaded process, and some on one that is starting.
        if rng.u8(..4) > 0 {
            io_flows();
        }
        pause(rng.u64(..150));
        daemon.kill_child();
    }
    io_flows();
    daemon.run("restart");
    io_flows();
    assert_contains(&daemon.run(&format!("move --from {device} --to ram")), "is released");
    daemon.run(&format!("move --from ram --to {device}"));
    vm.end();
    assert!(daemon.status()["restarts"].as_u64() > Some(15));
}

#[test]
fn a_guest_uses_ext4_and_swap_on_ram() {
    file_system_and_swap(&Daemon::start("--size 256M --device ram"));
}

#[test]
fn a_guest_uses_ext4_and_swap_on_a_mixed_disk() {
    file_system_and_swap(&Daemon::start(
        "--size 256M --device vulkan:0 --device opencl:0 --device hsa:0 --device ram",
    ));
}

#[test]
fn a_balloon_and_free_page_reporting_leave_swap_whole() {
    balloon_while_swapping(&Daemon::start("--size 512M --device sim:0"));
}

#[test]
fn a_swapping_guest_lives_through_kills_a_restart_and_a_move() {
    swapping_through_kills_a_restart_and_a_move(
        &Daemon::start("--size 256M --device vulkan:0"),
        "vulkan:0",
    );
}

#[test]
fn seabios_boots_from_the_disk_and_a_reboot_keeps_it() {
    let daemon =
        Daemon::start(&format!("--size 64M --device sim:0 --load {}", image("boot.img").display()));
    let mut vm = Machine { initrd: None, ..Machine::default() }
        .boot(&disk_flags(&daemon.socket(), ",bootindex=0"));
    vm.sh("echo kept | dd of=/dev/vda bs=1M seek=40 conv=fsync");
    vm.shell.send("reboot -f");
    vm.shell.await_boot();
    assert_eq!(vm.sh("dd if=/dev/vda bs=1M skip=40 2>/dev/null | head -n 1"), "kept");
    assert_eq!(vm.console().matches("Linux version").count(), 2);
}

#[test]
fn sixteen_vcpus_get_sixteen_queues() {
    let daemon = Daemon::start("--size 16M --device ram --serial twenty-characters-ok");
    let mut vm = Machine { cpus: 16, memory_mib: 384, ..Machine::default() }
        .boot(&disk_flags(&daemon.socket(), ""));
    vm.sh("for cpu in $(seq 0 15); do taskset -c $cpu dd if=/dev/vda of=/dev/null count=1 iflag=direct; done");
    assert_eq!(daemon.disk()["queues"].as_array().unwrap().len(), 16);
    assert_eq!(vm.sh("cat /sys/block/vda/serial"), "twenty-characters-ok");
}

#[test]
fn pause_memory_hot_plug_and_a_refused_migration_leave_io_whole() {
    let daemon = Daemon::start("--size 16M --device sim:0");
    let mut vm = Vm::on(&daemon.socket());
    vm.begin("disk /dev/vda");
    for _ in 0..5 {
        pause(200);
        vm.qmp("stop", json!({}));
        pause(50);
        vm.qmp("cont", json!({}));
    }
    let total = "awk '/^MemTotal/ {print $2}' /proc/meminfo";
    let before = vm.number(total);
    vm.qmp(
        "object-add",
        json!({"qom-type": "memory-backend-memfd", "id": "more", "size": 256 * MIB, "share": true}),
    );
    vm.qmp("device_add", json!({"driver": "pc-dimm", "id": "dimm", "memdev": "more"}));
    vm.until(&format!("[ $({total}) -ge {} ]", before + 256 * KIB));
    let refusal = vm.try_qmp("migrate", json!({"uri": "exec:cat >/dev/null"}));
    assert_contains(&refusal.to_string(), "Migration disabled");
    vm.end();
    // With the old memory full, buffers come from the new.
    vm.sh("mount -t tmpfs -o size=250M none /mnt && dd if=/dev/zero of=/mnt/fill bs=1M count=200");
    vm.sh("exercise disk /dev/vda 1");
}

#[test]
fn the_disk_is_plugged_in_pulled_and_plugged_in_again() {
    let daemon = Daemon::start("--size 16M --device ram");
    let mut vm = Machine { board: "pc", ..Machine::default() }.boot("");
    for round in 0..2 {
        let address = json!({"type": "unix", "data": {"path": daemon.socket()}});
        vm.qmp("chardev-add", json!({"id": "vram", "backend": {"type": "socket", "data": {"addr": address, "server": false}}}));
        vm.qmp(
            "device_add",
            json!({"driver": "vhost-user-blk-pci", "id": "disk", "chardev": "vram"}),
        );
        vm.until("[ -b /dev/vda ]");
        assert_eq!(vm.sh("head -c 4 /dev/vda | tr -d '\\0'"), ["", "kept"][round]);
        vm.sh("printf kept | dd of=/dev/vda conv=fsync");
        vm.qmp("device_del", json!({"id": "disk"}));
        eventually("the device is gone", || {
            vm.try_qmp("chardev-remove", json!({"id": "vram"})).get("error").is_none()
        });
    }
}

#[test]
fn ring_options_block_sizes_and_read_only_all_work() {
    let variants = [
        ("", ",event_idx=off,indirect_desc=off"),
        ("", ",queue-size=4"),
        ("", ",queue-size=1024,packed=on"),
        ("--block-size 4096", ""),
        ("--read-only", ""),
    ];
    let daemons =
        variants.map(|(flags, _)| Daemon::start(&format!("--size 16M --device sim:0 {flags}")));
    let attach = |at: usize| {
        let (socket, options) = (daemons[at].socket(), variants[at].1);
        format!(
            "-chardev socket,id=c{at},path={} -device vhost-user-blk-pci,chardev=c{at}{options} ",
            socket.display()
        )
    };
    let mut vm = Machine::default().boot(&(0..5).map(attach).collect::<String>());
    for disk in ["a", "b", "c", "d"] {
        vm.sh(&format!("exercise disk /dev/vd{disk} 1"));
    }
    assert_eq!(vm.sh("cd /sys/block; cat vd[ad]/queue/logical_block_size vda/queue/physical_block_size vd[ae]/ro"), "512\n4096\n4096\n0\n1");
    vm.sh("! dd if=/dev/zero of=/dev/vde count=1 && dd if=/dev/vde of=/dev/null count=1");
    vm.assert_no_errors();
}

#[test]
fn a_running_guest_gets_errors_from_a_fresh_daemon_until_it_reboots() {
    let daemon = Daemon::start("--size 16M --device ram");
    let mut vm = Vm::on(&daemon.socket());
    vm.sh("exercise disk /dev/vda 1");
    let daemon = daemon.finish().start();
    vm.sh("! dd if=/dev/vda of=/dev/null count=1 iflag=direct");
    vm.qmp("stop", json!({}));
    vm.qmp("cont", json!({}));
    vm.sh("! dd if=/dev/vda of=/dev/null count=1 iflag=direct");
    assert_contains(&daemon.log(), "a running guest has reconnected");
    vm.shell.send("reboot -f");
    vm.shell.await_boot();
    vm.sh("exercise disk /dev/vda 1");
}
