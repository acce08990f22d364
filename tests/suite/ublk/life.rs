//! A host disk from the start of its daemon to its end, by every way that there is.

use super::host::Host;
use crate::support::*;

const ONE_DISK: &str = "--ublk --name one --size 16M --device ram";

/// The steps share a machine, since booting one takes longer than most of them.
#[test]
#[ignore = "needs the guest images"]
fn a_host_disk_is_made_used_and_always_cleared_away() {
    let host = &mut Host::boot(512);
    what_is_missing_is_named_with_its_cure(host);
    host.start(ONE_DISK);
    host.sh("head -c 4194304 /dev/urandom >noise");
    the_device_is_as_described_and_does_each_kind_of_request(host);
    the_serving_process_is_confined(host);
    other_disks_come_and_go(host);
    a_disk_in_use_is_neither_removed_nor_wiped_nor_resized(host);
    a_full_queue_outlives_a_kill(host);
    only_a_forced_stop_ends_a_disk_in_use_and_it_fails_the_io(host);
    a_kill_during_a_recovery_is_recovered_from(host);
    no_kill_leaves_a_device_behind(host);
    host.assert_kernel_is_well();
}

fn assert_has_noise(host: &mut Host) {
    host.sh("dd if=/dev/vram/one bs=1M count=4 iflag=direct 2>/dev/null | cmp - noise");
}

fn write_noise(host: &mut Host) {
    host.sh("dd if=noise of=/dev/vram/one bs=1M oflag=direct conv=fsync");
}

/// Starts `$load`, which goes on until its I/O fails.
fn begin_load(host: &mut Host) {
    host.sh("exercise disk /dev/vram/one 0 >exercise.out 2>&1 & load=$!");
    host.until("ls -l /proc/$load/fd | grep -q ublkb");
}

fn what_is_missing_is_named_with_its_cure(host: &mut Host) {
    let says = |host: &mut Host, prefix: &str, flags: &str, cure: &str| {
        let complaint = host.refuses(&format!("{prefix} vhost-user-vram {ONE_DISK} {flags}"));
        assert_contains(&complaint, cure);
        assert_eq!(complaint.lines().count(), 1, "{complaint}");
    };
    says(host, "", "", "modprobe ublk_drv");
    host.sh("modprobe ublk_drv");
    says(host, "/tools/bin/setpriv --bounding-set -sys_admin", "", "use sudo");
    says(
        host,
        "/tools/bin/setpriv --bounding-set -sys_resource",
        "--lock-memory",
        "CAP_SYS_RESOURCE",
    );
    host.sh("sysctl -w kernel.io_uring_disabled=2");
    says(host, "", "", "kernel.io_uring_disabled");
    host.sh("sysctl -w kernel.io_uring_disabled=0");
}

fn the_device_is_as_described_and_does_each_kind_of_request(host: &mut Host) {
    assert_contains(&host.sh("cat log"), "at /dev/vram/one (/dev/ublkb0)");
    assert_eq!(
        host.sh("cd /sys/block/ublkb0; echo $(cat size ro queue/rotational queue/io_timeout; ls mq); cd /tmp"),
        "32768 0 0 1000 0 1"
    );
    write_noise(host);
    assert_has_noise(host);
    host.sh("blkdiscard -o 4096 -l 8192 /dev/vram/one");
    host.sh("/tools/bin/blkdiscard -z -o 1049088 -l 512 /dev/vram/one");
    host.sh("cp noise expected; dd if=/dev/zero of=expected bs=4096 seek=1 count=2 conv=notrunc");
    host.sh("dd if=/dev/zero of=expected bs=512 seek=2049 count=1 conv=notrunc; truncate -s 16M expected");
    host.sh("cmp /dev/vram/one expected && vram save image && cmp image expected");
    let disk = host.disk("one");
    assert_eq!(disk["block-device"]["node"], "/dev/ublkb0");
    let counts =
        ["written-bytes", "discarded-bytes", "errors"].map(|name| disk["io"][name].as_u64());
    assert_eq!(counts, [4 * MIB, 8192 + 512, 0].map(Some));
    write_noise(host);
}

fn the_serving_process_is_confined(host: &mut Host) {
    let filters = host.sh("grep -h '^Seccomp:' /proc/$(pidof vram-serve)/task/*/status | sort -u");
    assert_eq!(filters, "Seccomp:\t2");
    assert_contains(&host.refuses("vram add --socket-path guest.sock --size 1M"), "another daemon");
}

fn other_disks_come_and_go(host: &mut Host) {
    host.sh("vram add --ublk --name fixed --load image --read-only --block-size 4096 --device ram");
    host.sh("cmp /dev/vram/fixed image");
    host.refuses("dd if=noise of=/dev/vram/fixed bs=4096 count=1 oflag=direct");
    assert_eq!(
        host.sh("cat /sys/block/ublkb1/ro /sys/block/ublkb1/queue/logical_block_size"),
        "1\n4096"
    );
    let rival = host.refuses(&format!("vram {ONE_DISK} --control rival.sock"));
    assert_contains(&rival, "another daemon's disk, /dev/ublkb0");
    // Neither that daemon's end nor a sweep may touch this one's devices.
    host.sh("vram sweep && cmp /dev/vram/fixed image");
    host.sh(
        "vram remove fixed && [ \"$(ls /dev/vram /sys/class/ublk-char | grep -c '^[a-z]')\" = 2 ]",
    );
}

fn a_disk_in_use_is_neither_removed_nor_wiped_nor_resized(host: &mut Host) {
    host.sh("vram add --ublk --name two --size 8M --device ram && mkfs.ext4 -q /dev/vram/two");
    host.sh("mount /dev/vram/two /mnt");
    assert_contains(&host.refuses("vram remove two"), "is mounted");
    for command in [
        "save --disk two /mnt/image",
        "park --to file:/mnt",
        "move --from ram --to file:/mnt",
        "add --ublk --name three --size 1M --device ram --save-on-exit /mnt/image",
    ] {
        assert_contains(&host.refuses(&format!("vram {command}")), "would wait for itself");
    }
    assert_contains(&host.refuses("vram resize --disk two --size 12M"), "before Linux 6.16");
    host.sh("umount /mnt && modprobe loop && losetup /dev/loop0 /dev/vram/two");
    assert_contains(&host.refuses("vram remove two"), "behind the loop device loop0");
    host.sh("losetup -d /dev/loop0; sleep 1000 </dev/vram/two & holder=$!");
    assert_contains(&host.refuses("vram wipe --disk two"), "'sleep'");
    host.sh("kill $holder; vram resize --disk two --size 12M && e2fsck -fn /dev/vram/two");
    assert_eq!(host.sh("blockdev --getsize64 /dev/vram/two"), (12 * MIB).to_string());
    host.sh("vram wipe --disk two && head -c 12582912 /dev/zero | cmp - /dev/vram/two");
    host.sh("mkfs.ext4 -q /dev/vram/two && mount /dev/vram/two /mnt && vram remove two --force");
    host.sh("[ ! -e /dev/vram/two ] && umount /mnt");
}

/// A limit lets requests pile up until the daemon holds every tag of a queue. The kernel then has no
/// command left by whose end it would notice the kill.
fn a_full_queue_outlives_a_kill(host: &mut Host) {
    host.sh("vram limit --max-iops 1");
    host.sh("taskset 1 fio --name=fill --filename=/dev/vram/one --ioengine=libaio --direct=1 \
         --rw=randread --iodepth=256 --number_ios=1024 >fio.out & fio=$!");
    host.until("[ $(awk '{print $1}' /sys/block/ublkb0/inflight) -ge 128 ]");
    host.kill();
    host.sh("vram limit --max-iops 0 && wait $fio");
    assert_has_noise(host);
}

fn only_a_forced_stop_ends_a_disk_in_use_and_it_fails_the_io(host: &mut Host) {
    // More devices stay open than the kernel has threads for the daemon's commands.
    host.sh("for n in 3 4 5 6; do vram add --ublk --name a$n --size 1M --device ram --num-queues 1; done");
    host.sh("sleep 1000 3</dev/vram/a3 4</dev/vram/a4 5</dev/vram/a5 6</dev/vram/a6 & holder=$!");
    begin_load(host);
    host.sh("kill $daemon");
    host.until("grep -q 'stops once its guests have gone' log");
    assert_contains(&host.refuses("vram stop"), "'sleep'");
    host.sh("kill -0 $load && vram stop --discard && wait $daemon");
    host.await_no_device();
    assert_contains(&host.sh("cat log"), "'exercise'. Its I/O fails from now on");
    assert_contains(&host.sh("! wait $load && cat exercise.out"), "I/O at page");
    host.sh("kill $holder");
}

fn a_kill_during_a_recovery_is_recovered_from(host: &mut Host) {
    host.sh("export VRAM_TEST=pause-between-queues");
    host.start(ONE_DISK);
    host.sh("unset VRAM_TEST");
    write_noise(host);
    host.sh(
        "first=$(pidof vram-serve); kill -9 $first; cmp -n 4194304 /dev/vram/one noise & load=$!",
    );
    host.until("next=$(pidof vram-serve) && [ $next != $first ] && grep -qs queue-0 /proc/$next/task/*/comm");
    host.kill();
    host.sh("wait $load && [ $(grep -c 'taken over' log) = 1 ]");
    assert_has_noise(host);
    host.stop();
}

fn no_kill_leaves_a_device_behind(host: &mut Host) {
    let kill_under_load = |host: &mut Host, victims: &str| {
        host.start(ONE_DISK);
        begin_load(host);
        host.sh(&format!("victims=\"{victims}\"; kill -STOP $victims; kill -9 $victims"));
    };
    kill_under_load(host, "$daemon");
    host.until("grep -q 'has taken its place' log");
    host.kill();
    host.sh("touch /stop && wait $load && rm /stop && vram stop");
    host.await_no_device();
    for victims in ["$daemon $(pidof vram-serve)", "$daemon $(pidof vram-serve vram-standby)"] {
        kill_under_load(host, victims);
        host.await_no_device();
        host.sh("! wait $load");
    }
    // With the sweeper gone too, it falls to the next daemon, or to `sweep`.
    kill_under_load(host, "$daemon $(pidof vram-sweep vram-serve vram-standby)");
    host.until("! pidof vram-serve");
    host.sh("[ -e /dev/vram/one ] && kill -0 $load");
    host.start(ONE_DISK);
    host.sh("! wait $load && grep 'was left by a process that was killed' log");
    host.stop();
}
