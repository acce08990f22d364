//! Real cloud-hypervisor, run with the daemon inside an emulated host that has KVM.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::vm::{Machine, image, initrd_with};
use crate::support::*;

const INNER_GUEST: &str = r#"
set -e
if [ "$(head -c 8 /dev/vda)" = rebooted ]; then echo STAGE rebooted; exit; fi
[ "$(ls /sys/block/vda/mq | wc -l)" = 2 ]
mkfs.ext4 -q /dev/vda; mount /dev/vda /mnt
head -c 2000000 /dev/urandom >/mnt/file; md5sum /mnt/file >/tmp/sum; fstrim /mnt; umount /mnt
e2fsck -fn /dev/vda; mount /dev/vda /mnt; md5sum -c /tmp/sum; umount /mnt
mkswap /dev/vda; swapon /dev/vda
exercise memory 130 0 & pid=$!
echo STAGE swapping
until dd if=/dev/vdb count=1 iflag=direct 2>/dev/null | grep -q go; do sleep 1; done
touch /stop; wait $pid; swapoff /dev/vda
if dmesg | grep -E 'I/O error|-error on swap'; then exit 1; fi
printf rebooted | dd of=/dev/vda conv=fsync
reboot -f
"#;

fn add_program(root: &Path, program: &Path, name: &str) {
    let script = r#"install -D -s "$0" "$1/usr/bin/$2"; for l in $(ldd "$0" | grep -o '/[^ ]*'); do install -D $l "$1$l"; done"#;
    output_of(Command::new("sh").args(["-ec", script]).args([program, root]).arg(name));
}

#[test]
#[ignore = "needs CLOUD_HYPERVISOR, the path of its binary"]
fn cloud_hypervisor_uses_ext4_and_swap_through_kills_and_restarts_running_and_paused() {
    let (folder, hypervisor) =
        (tempfile::tempdir().unwrap(), std::env::var("CLOUD_HYPERVISOR").unwrap());
    let [inner, outer, initrd] = ["inner", "outer", "initrd"].map(|name| folder.path().join(name));
    fs::create_dir(&inner).and(fs::write(inner.join("script"), INNER_GUEST)).unwrap();
    add_program(&outer, Path::new(&hypervisor), "cloud-hypervisor");
    add_program(&outer, &daemon::binary(), "vhost-user-vram");
    fs::copy(image("vmlinuz"), outer.join("vmlinuz"))
        .and(fs::copy("examples/cloud-hypervisor", outer.join("example")))
        .unwrap();
    initrd_with(&inner, &outer.join("inner"));
    initrd_with(&outer, &initrd);
    let mut host =
        Machine { memory_mib: 1536, initrd: Some(initrd), ..Machine::default() }.boot("-cpu max");
    host.sh("modprobe kvm-amd && truncate -s 1M /flag && n=0 C='--control /control'");
    host.sh("vhost-user-vram --socket-path /disk $C --size 256M --device ram >/daemon.log 2>&1 &");
    host.shell.until("grep -q Ready /daemon.log");
    host.sh("MEMORY=176M /example /disk path=/flag,image_type=raw --api-socket /api --kernel /vmlinuz --initramfs /inner --console off --serial tty \
        --cmdline 'console=ttyS0 quiet mode=script' >/guest.log 2>&1 &");
    // Each wait ends by a deadline, and then shows the logs.
    let alive = "; do sleep 0.2; [ $((n += 1)) -lt 600 ] || break; done; \
        [ $n -lt 600 ] && n=0 || ! { cat /guest.log /daemon.log; vhost-user-vram status $C; }";
    host.sh(&format!("until grep -q 'STAGE swapping' /guest.log {alive}"));
    let io_flows = format!(
        "until vhost-user-vram status $C | awk '$1 == \"all\" && $2 > 50 {{ok=1}} END {{exit !ok}}' {alive}"
    );
    // cloud-hypervisor has no option that keeps it from reconnecting, so the socket is hidden.
    host.sh("mv /disk /hidden");
    for paused in [false, true] {
        for count in 1..=50 {
            if !paused {
                host.sh(&io_flows);
            } else if count % 10 == 1 {
                host.sh(&io_flows);
                host.sh("exercise put /api /api/v1/vm.pause");
            }
            if count % 4 == 0 {
                host.sh("vhost-user-vram restart $C");
            } else {
                host.sh("old=$(pidof vram-serve) && kill -9 $old");
                host.sh(&format!("while [ -e /proc/$old ] || ! vhost-user-vram status $C {alive}"));
            }
            if paused && count % 10 == 0 {
                host.sh("exercise put /api /api/v1/vm.resume");
            }
        }
    }
    host.sh(&io_flows);
    // A reboot makes the device anew, and so does connect again.
    host.sh("mv /hidden /disk");
    host.sh("echo go | dd of=/flag conv=notrunc");
    host.sh(&format!("until grep -q 'STAGE rebooted' /guest.log {alive}"));
    assert_contains(&host.sh("vhost-user-vram status $C"), "100 restarts");
}
