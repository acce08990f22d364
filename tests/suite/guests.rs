//! Real Linux guests under QEMU.

use serde_json::{Value, json};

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
    vm.shell.assert_no_errors();
}

/// The balloon and free page reporting punch holes in memory that the guest is swapping through.
pub fn balloon_while_swapping(daemon: &Daemon) {
    let flags =
        disk_flags(&daemon.socket(), "") + " -device virtio-balloon-pci,free-page-reporting=on";
    let mut vm = Machine { memory_mib: 256, ..Machine::default() }.boot(&flags);
    vm.shell.begin_swapping(230);
    for size in [176, 256, 200, 256].map(|mib| mib * MIB) {
        let pinned = daemon.traffic("pinned-bytes");
        eventually("pins are in use", || daemon.traffic("pinned-bytes") > pinned + 4 * MIB);
        vm.qmp("balloon", json!({"value": size}));
        eventually("the balloon has moved", || {
            vm.qmp("query-balloon", json!({}))["actual"] == size
        });
    }
    let mut most = vm.backed_memory();
    vm.shell.end();
    // How much the guest reports depends on how fragmented its free memory is.
    eventually("some of what that program has freed is punched", || {
        let now = vm.backed_memory();
        most = most.max(now);
        now < most
    });
    vm.sh("exercise memory 230 1");
    vm.shell.assert_no_errors();
}

#[test]
#[ignore = "needs the guest images"]
fn a_guest_uses_ext4_and_swap_on_ram() {
    file_system_and_swap(&Daemon::start("--size 256M --device ram"));
}

#[test]
#[ignore = "needs the guest images"]
fn a_guest_uses_ext4_and_swap_on_a_mixed_disk() {
    file_system_and_swap(&Daemon::start(
        "--size 256M --device vulkan:0 --device opencl:0 --device hsa:0 --device ram",
    ));
}

#[test]
#[ignore = "needs the guest images"]
fn a_balloon_and_free_page_reporting_leave_swap_whole() {
    balloon_while_swapping(&Daemon::start("--size 512M --device sim:0"));
}

#[test]
#[ignore = "needs the guest images"]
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
#[ignore = "needs the guest images"]
fn sixteen_vcpus_get_sixteen_queues() {
    let daemon = Daemon::start("--size 16M --device ram --serial twenty-characters-ok");
    let mut vm = Machine { cpus: 16, memory_mib: 384, ..Machine::default() }
        .boot(&disk_flags(&daemon.socket(), ""));
    vm.sh("for cpu in $(seq 0 15); do taskset -c $cpu dd if=/dev/vda of=/dev/null count=1 iflag=direct; done");
    assert_eq!(daemon.disk()["queues"].as_array().unwrap().len(), 16);
    assert_eq!(vm.sh("cat /sys/block/vda/serial"), "twenty-characters-ok");
}

/// Adds a DIMM of 256 MiB that `backend` holds, and waits until the guest has it.
fn plug_in_memory(vm: &mut Vm, mut backend: Value) {
    let total = "awk '/^MemTotal/ {print $2}' /proc/meminfo";
    let before = vm.number(total);
    backend["id"] = "more".into();
    backend["size"] = (256 * MIB).into();
    vm.qmp("object-add", backend);
    vm.qmp("device_add", json!({"driver": "pc-dimm", "id": "dimm", "memdev": "more"}));
    vm.shell.until(&format!("[ $({total}) -ge {} ]", before + 256 * KIB));
}

/// With the old memory full, a request's buffers come from the new.
const USE_NEW_MEMORY: &str = "mount -t tmpfs -o size=250M none /mnt && \
    dd if=/dev/zero of=/mnt/fill bs=1M count=200 && exercise disk /dev/vda 1";

#[test]
#[ignore = "needs the guest images"]
fn pause_memory_hot_plug_and_a_refused_migration_leave_io_whole() {
    let daemon = Daemon::start("--size 16M --device sim:0");
    let mut vm = Vm::on(&daemon.socket());
    vm.shell.begin("disk /dev/vda");
    for _ in 0..5 {
        crate::unseen::await_reads(&daemon);
        vm.qmp("stop", json!({}));
        pause(50);
        vm.qmp("cont", json!({}));
    }
    plug_in_memory(&mut vm, json!({"qom-type": "memory-backend-memfd", "share": true}));
    let refusal = vm.try_qmp("migrate", json!({"uri": "exec:cat >/dev/null"}));
    assert_contains(&refusal.to_string(), "Migration disabled");
    vm.shell.end();
    vm.sh(USE_NEW_MEMORY);
}

#[test]
#[ignore = "needs the guest images"]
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
        vm.shell.until("[ -b /dev/vda ]");
        assert_eq!(vm.sh("head -c 4 /dev/vda | tr -d '\\0'"), ["", "kept"][round]);
        vm.sh("printf kept | dd of=/dev/vda conv=fsync");
        vm.qmp("device_del", json!({"id": "disk"}));
        eventually("the device is gone", || {
            vm.try_qmp("chardev-remove", json!({"id": "vram"})).get("error").is_none()
        });
    }
}

#[test]
#[ignore = "needs the guest images"]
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
    vm.shell.assert_no_errors();
}

#[test]
#[ignore = "needs the guest images"]
fn a_running_guest_gets_errors_from_a_fresh_daemon_until_it_reboots() {
    let daemon = Daemon::start("--size 16M --device ram");
    let mut vm = Vm::reconnecting_to(&daemon.socket());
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

/// `virsh domdirtyrate-calc` has QEMU turn logging on, whether or not the daemon offered it.
#[test]
#[ignore = "needs the guest images"]
fn a_dirty_rate_probe_and_a_character_device_among_the_memory_disturb_nothing() {
    let daemon = Daemon::start("--size 16M --device sim:0");
    let ivshmem = " -object memory-backend-file,id=shm,mem-path=/dev/zero,size=4M,share=on \
        -device ivshmem-plain,memdev=shm";
    let mut vm = Machine::default().boot(&(disk_flags(&daemon.socket(), "") + ivshmem));
    vm.shell.begin("disk /dev/vda");
    for _ in 0..3 {
        let probe =
            json!({"calc-time": 200, "calc-time-unit": "millisecond", "mode": "dirty-bitmap"});
        vm.qmp("calc-dirty-rate", probe);
        eventually("the rate is measured", || {
            vm.qmp("query-dirty-rate", json!({}))["status"] == "measured"
        });
        // A daemon that had hung up would leave the guest waiting for ever.
        assert!(!vm.qmp("query-chardev", json!({})).to_string().contains("disconnected:unix:/"));
    }
    vm.shell.end();
    assert_eq!(daemon.status()["restarts"], 0);
}

fn names_the_missing_option(daemon: &Daemon) {
    eventually("the log names share=on", || {
        daemon.log().split("Ready.").last().unwrap().contains("share=on")
    });
    eventually("status names share=on", || daemon.run("status -v").contains("share=on"));
}

#[test]
#[ignore = "needs the guest images"]
fn memory_that_is_not_shared_is_named_as_the_cause() {
    // QEMU sends nothing of the first kind, and of the second a file that stays blank.
    for memory_backend in ["memory-backend-ram", "memory-backend-memfd,share=off"] {
        println!("{memory_backend}");
        let daemon = Daemon::start("--size 16M --device ram");
        let machine = Machine { memory_backend, ..Machine::default() };
        let _vm = machine.power_on(&disk_flags(&daemon.socket(), ""));
        names_the_missing_option(&daemon);
    }
}

#[test]
#[ignore = "needs the guest images"]
fn one_private_dimm_is_named_as_the_cause() {
    let daemon = Daemon::start("--size 16M --device ram");
    let mut vm = Vm::on(&daemon.socket());
    vm.sh("exercise disk /dev/vda 1");
    assert!(!daemon.run("status -v").contains("share=on"));
    plug_in_memory(&mut vm, json!({"qom-type": "memory-backend-ram"}));
    vm.shell.send(USE_NEW_MEMORY);
    names_the_missing_option(&daemon);
}
