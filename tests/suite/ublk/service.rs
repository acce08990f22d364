//! The package's service for host disks, under a real systemd.

use std::fs;
use std::time::{Duration, Instant};

use super::host::Files;
use crate::examples::add_shell_and_package;
use crate::support::vm::Vm;
use crate::support::*;

const SERVICE: &str = "vhost-user-vram-host";

fn boot() -> Vm {
    let files = Files::new();
    add_shell_and_package(&files.place(""));
    let mut vm = files.boot("system.img", 768);
    // This Debian has no kernel of its own, so it gets the modules and the means to load them.
    vm.sh("mount -t ext4 /dev/vda /mnt && cp -r /extra/. /mnt && cp -r /lib/modules /mnt/usr/lib");
    vm.sh("cp /bin/busybox /mnt/usr/sbin/modprobe");
    vm.sh(
        "cp /usr/bin/mkfs.ext4 /mnt/usr/sbin && cp -n /lib/*-linux-gnu/* /mnt/usr/lib/*-linux-gnu",
    );
    vm.sh("ln -s ../shell.service /mnt/etc/systemd/system/multi-user.target.wants");
    vm.sh("for unit in getty.target serial-getty@.service; do ln -s /dev/null /mnt/etc/systemd/system/$unit; done");
    vm.shell.send("exec switch_root /mnt /sbin/init");
    vm.shell.await_boot();
    vm
}

#[test]
#[ignore = "needs the guest images"]
fn the_service_mounts_from_fstab_outlives_an_upgrade_and_hangs_no_shutdown() {
    let mut vm = boot();
    let or_log = "|| ! journalctl -n 40";
    vm.sh("dpkg -i /package.deb && sed -i 's/2G/16M/; s/auto/ram/; 1i lock-memory = true' /etc/vhost-user-vram/host.toml");
    let manual = fs::read_to_string("docs/host-disks.md").unwrap();
    let fstab = manual.lines().find(|line| line.starts_with("/dev/vram/scratch ")).unwrap();
    vm.sh(&format!("echo '{fstab}' >>/etc/fstab && systemctl daemon-reload"));
    vm.sh(&format!("systemctl start {SERVICE} scratch.mount {or_log}"));
    vm.sh("cp /bin/bash /scratch && sync");
    vm.shell.until("systemctl is-active vhost-user-vram-sweep");

    // The service is not enabled, and no daemon of VMs' disks runs.
    vm.sh("systemd-run -u nap -p Requires=sleep.target -p After=sleep.target sleep 1000");
    vm.shell.until("systemctl is-active nap && vhost-user-vram list --json | grep '\"sleep\"'");
    vm.sh("systemctl stop nap");
    vm.shell.until("! vhost-user-vram list --json | grep '\"sleep\"'");

    let serving = vm.number("pgrep vram-serve");
    vm.sh("dpkg -i /package.deb");
    assert_ne!(vm.number("pgrep vram-serve"), serving);
    vm.sh("dd if=/scratch/bash iflag=direct bs=1M status=none | cmp - /bin/bash");
    assert_contains(&vm.sh("! dpkg -r vhost-user-vram"), "Stop the service");

    for verb in ["restart", "kill --signal KILL"] {
        let serving = vm.number("pgrep vram-serve");
        vm.sh(&format!("systemctl {verb} {SERVICE}"));
        let is_replaced = format!("pgrep vram-serve | grep -vx {serving}");
        vm.sh(&format!("timeout 60 sh -c 'until {is_replaced}; do sleep 0.2; done' {or_log}"));
        vm.sh(&format!(
            "dd if=/scratch/bash iflag=direct bs=1M status=none | cmp - /bin/bash {or_log}"
        ));
    }
    vm.sh(&format!("systemctl stop {SERVICE}"));
    vm.shell.until("[ -z \"$(ls -A /sys/class/ublk-char)$(ls -A /dev/vram)\" ]");
    vm.shell.until("! mountpoint /scratch");
    vm.shell.until("[ $(systemctl is-active vhost-user-vram-sweep) = inactive ]");
    // The disk was mounted, so its data has waited.
    vm.sh(&format!(
        "systemctl start {SERVICE} scratch.mount && cmp /scratch/bash /bin/bash {or_log}"
    ));
    vm.sh(&format!("systemctl stop scratch.mount && systemctl stop {SERVICE}"));

    // Nothing orders these uses before the service's stop.
    let start_and_swap = format!(
        "systemctl start {SERVICE} && vhost-user-vram add --ublk --name swap --size 16M --device ram && \
         mkswap /dev/vram/swap && swapon /dev/vram/swap {or_log}"
    );
    vm.sh(&start_and_swap);
    vm.sh(&format!("systemctl stop {SERVICE} && ! grep ublk /proc/swaps"));
    vm.sh(&start_and_swap);
    vm.sh("mkfs.ext4 -q /dev/vram/scratch && mount /dev/vram/scratch /mnt && cp /bin/bash /mnt");
    vm.shell.send("systemctl poweroff");
    let began = Instant::now();
    while !vm.console().contains("reboot: Power down") {
        assert!(began.elapsed() < Duration::from_secs(300), "the shutdown hangs");
        pause(100);
    }
    let console = vm.console().to_lowercase();
    assert!(!console.contains("timed out") && !console.contains("-error on swap"), "{console}");
}
