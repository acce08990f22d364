//! Real cloud-hypervisor, run with the daemon inside an emulated host that has KVM.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::support::vm::{Machine, Vm, image, initrd_with};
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
echo STAGE verified
printf rebooted | dd of=/dev/vda conv=fsync
reboot -f
"#;

fn add_program(root: &Path, program: &Path, name: &str) {
    let script = r#"install -D -s "$0" "$1/usr/bin/$2"; for l in $(ldd "$0" | grep -o '/[^ ]*'); do install -D $l "$1$l"; done"#;
    output_of(Command::new("sh").args(["-ec", script]).args([program, root]).arg(name));
}

/// Ends an `until` or a `while`. Each wait ends by a deadline, and then shows the logs.
const ALIVE: &str = "; do sleep 0.2; [ $((n += 1)) -lt 600 ] || break; done; \
    [ $n -lt 600 ] && n=0 || ! { tail -n 40 /*.log; vhost-user-vram status $C; }";

/// The emulated host, where the daemon has these `flags` and the inner guest is swapping.
fn host_with_swapping_guest(flags: &str) -> Vm {
    let folder = tempfile::tempdir().unwrap();
    let hypervisor = std::env::var("CLOUD_HYPERVISOR").unwrap();
    let [inner, outer, initrd] = ["inner", "outer", "initrd"].map(|name| folder.path().join(name));
    fs::create_dir(&inner).and(fs::write(inner.join("script"), INNER_GUEST)).unwrap();
    add_program(&outer, Path::new(&hypervisor), "cloud-hypervisor");
    add_program(&outer, &daemon::binary(), "vhost-user-vram");
    add_program(&outer, Path::new("/usr/bin/curl"), "curl");
    fs::copy(image("vmlinuz"), outer.join("vmlinuz"))
        .and(fs::copy("examples/cloud-hypervisor", outer.join("example")))
        .unwrap();
    initrd_with(&inner, &outer.join("inner"));
    initrd_with(&outer, &initrd);
    let mut host =
        Machine { memory_mib: 2048, initrd: Some(initrd), ..Machine::default() }.boot("-cpu max");
    host.sh("modprobe kvm-amd && truncate -s 1M /flag && n=0");
    start_daemon(&mut host, "first", flags);
    host.sh("MEMORY=176M /example /disk path=/flag,image_type=raw --api-socket /api --kernel /vmlinuz --initramfs /inner --console off --serial tty \
        --cmdline 'console=ttyS0 quiet mode=script' >>/guest.log 2>&1 & hypervisor=$!");
    host.sh(&format!("until grep -q 'STAGE swapping' /guest.log {ALIVE}"));
    host
}

/// Its disk is at `/disk`, and `$C` names its control socket.
fn start_daemon(host: &mut Vm, name: &str, flags: &str) {
    host.sh(&format!("C='--control /{name}.control'"));
    host.sh(&format!(
        "vhost-user-vram --socket-path /disk $C --size 128M --device ram {flags} >/{name}.log 2>&1 & daemon=$!"
    ));
    host.sh(&format!("until grep -q Ready /{name}.log {ALIVE}"));
}

fn await_io(host: &mut Vm) {
    host.sh(&format!(
        "until vhost-user-vram status $C | awk '$1 == \"all\" && $2 > 50 {{ok=1}} END {{exit !ok}}' {ALIVE}"
    ));
}

/// Has the inner guest check its memory and its log, and waits until it says that it is at `stage`.
fn finish_guest(host: &mut Vm, stage: &str) {
    host.sh("echo go | dd of=/flag conv=notrunc");
    host.sh(&format!("until grep -q 'STAGE {stage}' /guest.log {ALIVE}"));
}

#[test]
#[ignore = "needs CLOUD_HYPERVISOR, the path of its binary"]
fn cloud_hypervisor_uses_ext4_and_swap_through_kills_and_restarts_running_and_paused() {
    let mut host = host_with_swapping_guest("");
    // cloud-hypervisor has no option that keeps it from reconnecting, so the socket is hidden.
    host.sh("mv /disk /hidden");
    for paused in [false, true] {
        for count in 1..=50 {
            if !paused {
                await_io(&mut host);
            } else if count % 10 == 1 {
                await_io(&mut host);
                host.sh("exercise put /api /api/v1/vm.pause");
            }
            if count % 4 == 0 {
                host.sh("vhost-user-vram restart $C");
            } else {
                host.sh("old=$(pidof vram-serve) && kill -9 $old");
                host.sh(&format!("while [ -e /proc/$old ] || ! vhost-user-vram status $C {ALIVE}"));
            }
            if paused && count % 10 == 0 {
                host.sh("exercise put /api /api/v1/vm.resume");
            }
        }
    }
    await_io(&mut host);
    // A reboot makes the device anew, and so does connect again.
    host.sh("mv /hidden /disk");
    finish_guest(&mut host, "rebooted");
    assert_contains(&host.sh("vhost-user-vram status $C"), "100 restarts");
}

/// The shell's words for a call to the cloud-hypervisor at `socket`.
fn api(socket: &str, call: &str, body: &str) -> String {
    format!(
        "curl -sS --fail-with-body --unix-socket {socket} -X PUT -H 'Content-Type: application/json' \
         -d '{body}' http://localhost/api/v1/{call}"
    )
}

fn start_hypervisor(host: &mut Vm, socket: &str) {
    host.sh(&format!("cloud-hypervisor --api-socket {socket} >>/guest.log 2>&1 & hypervisor=$!"));
    host.sh(&format!("until [ -S {socket} ] {ALIVE}"));
}

fn migrate(host: &mut Vm, from: &str, to: &str, is_local: bool) {
    start_hypervisor(host, to);
    let url = format!("unix:{to}.migration");
    let receive = api(to, "vm.receive-migration", &json!({"receiver_url": url}).to_string());
    host.sh(&format!("{receive} >>/guest.log 2>&1 & receiver=$!"));
    host.sh(&format!("until [ -S {to}.migration ] {ALIVE}"));
    // An emulated host copies memory slowly, so the guest is allowed a long pause.
    let order = json!({"destination_url": url, "local": is_local, "downtime_ms": 60_000});
    host.sh(&api(from, "vm.send-migration", &order.to_string()));
    host.sh("wait $receiver || ! tail -n 40 /*.log");
}

/// The order and the binary's C library both matter: `docs/front-ends.md` says why.
#[test]
#[ignore = "needs CLOUD_HYPERVISOR, the path of its binary"]
fn cloud_hypervisor_keeps_its_swap_through_a_mirrored_migration_a_snapshot_and_a_local_migration() {
    let flags = "--wipe-on-disconnect --migratable";
    let mut host = host_with_swapping_guest(flags);
    await_io(&mut host);

    // The guest's settings name the same socket on both hosts.
    host.sh("rm /disk && source=$C");
    // The emulated host has too little speed for both a mirror and a guest that is not held back.
    host.sh("vhost-user-vram limit $source --max-bandwidth 256K");
    start_daemon(&mut host, "second", flags);
    host.sh("vhost-user-vram mirror $source -- vhost-user-vram receive $C >/mirror.log 2>&1 & mirror=$!");
    host.sh(&format!("until grep -q 'In step' /mirror.log {ALIVE}"));
    migrate(&mut host, "/api", "/remote", false);
    host.sh("wait $mirror || ! tail -n 40 /*.log");
    await_io(&mut host);

    host.sh(
        "mkdir /snapshot && vhost-user-vram hand-over $C && exercise put /remote /api/v1/vm.pause",
    );
    host.sh(&api("/remote", "vm.snapshot", r#"{"destination_url": "file:///snapshot"}"#));
    host.sh("kill $hypervisor; wait $hypervisor; vhost-user-vram save $C /image");
    host.sh("kill $daemon && wait $daemon");
    start_daemon(&mut host, "third", &format!("{flags} --load /image"));
    start_hypervisor(&mut host, "/restored");
    host.sh(&api("/restored", "vm.restore", r#"{"source_url": "file:///snapshot"}"#));
    host.sh("exercise put /restored /api/v1/vm.resume && rm -r /snapshot /image");
    await_io(&mut host);

    host.sh("vhost-user-vram hand-over $C");
    migrate(&mut host, "/restored", "/local", true);
    await_io(&mut host);

    finish_guest(&mut host, "verified");
    println!("{}", host.sh("! grep refused /*.log && tail -n 20 /*.log"));
}
