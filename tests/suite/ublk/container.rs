//! A container that runs the daemon, and mounts its disk.

use std::fs;

use super::host::{Files, Host};

/// The container's first process. It ends with the disk mounted and dirty.
const CONTAINER: &str = r#"
set -e
mount -t proc proc /proc
mount --make-rshared /
: >log
vhost-user-vram --ublk --name one --size 16M --device ram >>log 2>&1 &
until grep -q Ready log; do sleep 0.1; done
mkfs.ext4 -q /dev/vram/one
mount /dev/vram/one /mnt
head -c 1000000 /dev/urandom >/mnt/file
eval "$1"
echo ends >>log
"#;

#[test]
#[ignore = "needs the guest images"]
fn a_container_that_has_mounted_its_own_daemons_disk_ends() {
    let files = Files::new();
    fs::write(files.place("container"), CONTAINER).unwrap();
    let host = &mut Host::boot_with(files, 512);
    host.sh("modprobe ublk_drv");
    let run = |host: &mut Host, runtime: &str, last_command: &str| {
        host.sh(&format!(
            "rm -f ended log; ({runtime} sh /container '{last_command}'; touch ended) & true"
        ));
        host.until("grep -qs ^ends log");
        host.until("[ -e ended ]");
        host.sh("sync");
    };
    // Like Docker and Podman, this leaves no process of its own in the container's mount namespace.
    run(host, "unshare -p -f unshare -m", "true");
    host.sh("vram sweep");
    host.await_no_device();

    // In these the unmounting falls to a process that outlives the daemon, so the host has to help.
    host.sh("vhost-user-vram sweep --watch 2>swept & true");
    for (runtime, last_command) in
        [("unshare -p -f unshare -m", "sleep 1000 &"), ("unshare -m -p -f", "true")]
    {
        run(host, runtime, last_command);
        host.await_no_device();
    }
}
