//! Real guests on a base and on a backing file.

use std::fs;

use super::qcow2::sh;
use super::{cache, on_bad_storage, on_image};
use crate::support::vm::{Machine, Vm, disk_flags, image};
use crate::support::*;

#[test]
#[ignore = "needs QEMU"]
fn two_guests_boot_from_one_compressed_qcow2_base() {
    let launch = Launch::new("--base base.qcow2 --device sim:0");
    let convert =
        format!("qemu-img convert -c -f raw -O qcow2 {} base.qcow2", image("boot.img").display());
    sh(launch.folder.path(), &convert);
    let daemon = launch.start();
    daemon.run("add --socket-path second.sock --base base.qcow2 --compress --device sim:0");
    let boot = |socket| {
        Machine { initrd: None, ..Machine::default() }.boot(&disk_flags(&daemon.path(socket), ""))
    };
    let mut first = boot("disk.sock");
    let cached = cache(&daemon, "cached-bytes");
    let mut second = boot("second.sock");
    assert!(cached > 8 * MIB && cache(&daemon, "cached-bytes") <= cached + cached / 10);

    let sum = "dd if=/dev/vda bs=1M iflag=direct 2>/dev/null | md5sum";
    let original = first.sh(sum);
    first.sh("echo changed | dd of=/dev/vda bs=512 seek=3 conv=fsync");
    daemon.replace_child();
    assert_ne!(first.sh(sum), original);
    assert_eq!(second.sh(sum), original);
}

#[test]
#[ignore = "needs QEMU"]
fn ext4_on_a_backing_file_outlasts_kills_a_lost_device_and_a_power_cut() {
    const WRITE: &str = "for n in $(seq $from $to); do head -c $((n * 9001)) /dev/urandom >/mnt/$n; \
                         md5sum /mnt/$n >>/mnt/sums; [ $((n % 8)) != 0 ] || sync; done; sync";
    const CHECK: &str = "e2fsck -fn /dev/vda && mount /dev/vda /mnt && md5sum -cs /mnt/sums";
    let launch = on_image("--backing image.raw --memory-limit 8M", &vec![0; 48 * MIB as usize]);
    let mut daemon = on_bad_storage(launch).start();
    let mut vm = Vm::reconnecting_to(&daemon.socket());
    assert_eq!(vm.sh("cat /sys/block/vda/queue/write_cache"), "write back");
    vm.sh("mkfs.ext4 -q /dev/vda && mount /dev/vda /mnt");

    // The reads keep requests in flight, which overtake one another.
    vm.sh("while [ ! -e /stop ]; do dd if=/dev/vda of=/dev/null bs=256k iflag=direct 2>/dev/null; done &");
    for (round, from) in [1, 17, 33].into_iter().enumerate() {
        vm.sh(&format!("from={from} to={}; ({WRITE}) & pid=$!", from + 15));
        if round == 2 {
            daemon.fault("sim:0", "lost");
        } else {
            daemon.kill_all();
            daemon = daemon.into_launch().start();
        }
        vm.sh("wait $pid");
    }
    vm.sh(&format!("touch /stop; wait; umount /mnt && {CHECK}"));
    vm.shell.assert_no_errors();

    daemon.fault("storage-volatile", "");
    vm.sh(&format!("from=49 to=56; {WRITE}; head -c 2000000 /dev/urandom | dd of=/mnt/late bs=64k oflag=direct iflag=fullblock"));
    daemon.kill_all();
    drop(vm);
    let launch = daemon.into_launch().file("sim:0", "");
    let path = |name| launch.folder.path().join(name);
    assert!(fs::read(path("durable")).unwrap() != fs::read(path("image.raw")).unwrap());
    fs::rename(path("durable"), path("image.raw")).unwrap();
    let daemon = launch.start();
    let mut vm = Vm::on(&daemon.socket());
    // Mounting replays the journal.
    vm.sh(&format!("mount /dev/vda /mnt && umount /mnt && {CHECK}"));
    assert_eq!(vm.number("wc -l </mnt/sums"), 56);
}
