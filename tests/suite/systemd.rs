//! A guest that swaps to the package's services, while a real systemd does everything to them.
//!
//! The emulated machine plays the host, and runs the guest in a QEMU of its own.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::examples::add_shell_and_package;
use crate::support::vm::{Machine, Vm, image, initrd_with, once_more_after};
use crate::support::*;
use crate::upgrade::released;

/// It checks its memory until its host says so. Our two disks are small, since encryption is slow
/// under emulation. They come first, so they are always full, and a third takes the rest. Once they
/// are, it works in short bursts, which leaves its host time to run. It also keeps reading their
/// headers, which shows at once that it is served.
const GUEST: &str = r#"
set -e
progress() { echo $(cat /proc/uptime) $(grep pswp /proc/vmstat); }
for disk in vda vdb vdd; do mkswap /dev/$disk; swapon /dev/$disk; done
exercise memory 130 0 & pid=$!
until awk '/vdd/ && $4 > 0 {ok=1} END {exit !ok}' /proc/swaps; do sleep 1; progress; done
until dd if=/dev/vdc count=1 iflag=direct 2>/dev/null | grep -q go; do
    kill -STOP $pid; progress
    for disk in vda vdb; do dd if=/dev/$disk bs=4k count=24 iflag=direct 2>/dev/null | grep SWAPSPACE2 >/dev/null; done
    sleep 2; kill -CONT $pid; sleep 0.5
done
touch /stop; wait $pid; swapoff /dev/vda /dev/vdb
if dmesg | grep -E 'I/O error|-error on swap'; then exit 1; fi
echo STAGE verified
sleep 1000
"#;

const QEMU: &str = "/qemu/lib/ld-linux-x86-64.so.2 --library-path /qemu/lib /qemu/qemu -L /qemu/firmware \
    -name web -nodefaults -display none -accel kvm -m 192M -machine q35,memory-backend=mem \
    -object memory-backend-memfd,id=mem,size=192M,share=on -serial file:/guest.log \
    -chardev socket,id=a,path=/run/vhost-user-vram/disk0.sock,reconnect-ms=200 -device vhost-user-blk-pci,chardev=a \
    -chardev socket,id=b,path=/run/user/1000/swap.sock,reconnect-ms=200 -device vhost-user-blk-pci,chardev=b \
    -drive file=/flag,format=raw,if=none,id=c,file.locking=off -device virtio-blk-pci,drive=c \
    -drive file=/overflow,format=raw,if=none,id=d -device virtio-blk-pci,drive=d \
    -kernel /qemu/vmlinuz -initrd /qemu/initrd -append 'console=ttyS0 quiet mode=script'";

fn add_qemu_and_guest(extra: &Path) {
    let script = r#"mkdir -p qemu/lib qemu/firmware guest; program=$(command -v qemu-system-x86_64)
        cp "$program" qemu/qemu; cp $(ldd "$program" | grep -o '/[^ ]*') qemu/lib
        cp /usr/share/seabios/bios-256k.bin /usr/share/qemu/kvmvapic.bin /usr/share/qemu/linuxboot_dma.bin qemu/firmware"#;
    output_of(Command::new("sh").args(["-ec", script]).current_dir(extra));
    fs::copy(image("vmlinuz"), extra.join("qemu/vmlinuz")).unwrap();
    fs::write(extra.join("guest/script"), GUEST).unwrap();
    initrd_with(&extra.join("guest"), &extra.join("qemu/initrd"));
}

fn boot_host() -> Vm {
    let folder = tempfile::tempdir().unwrap();
    let (root, initrd) = (folder.path().join("root"), folder.path().join("initrd"));
    add_shell_and_package(&root);
    add_qemu_and_guest(&root.join("extra"));
    fs::copy(released(2, "package.deb"), root.join("extra/released.deb")).unwrap();
    initrd_with(&root, &initrd);
    let disk = format!(
        "-cpu max,la57=off -no-reboot -drive file={},format=raw,if=virtio,snapshot=on",
        image("system.img").display()
    );
    let mut vm =
        Machine { memory_mib: 1536, initrd: Some(initrd), ..Machine::default() }.boot(&disk);
    vm.sh("echo -1 >/proc/sys/kernel/panic");
    // Each fault on the guest's memory is slow under emulation, so that comes in huge pages.
    vm.sh("echo always >/sys/kernel/mm/transparent_hugepage/shmem_enabled");
    vm.sh("modprobe kvm-amd && mount -t ext4 /dev/vda /mnt && cp -r /extra/. /mnt");
    vm.sh("ln -s ../shell.service /mnt/etc/systemd/system/multi-user.target.wants");
    vm.sh("for unit in getty.target serial-getty@.service; do ln -s /dev/null /mnt/etc/systemd/system/$unit; done");
    vm.shell.send("exec switch_root /mnt /sbin/init");
    vm.shell.await_boot();
    vm
}

/// One of the two services, by the shell's words for it.
struct Service {
    systemctl: &'static str,
    command: &'static str,
    user: &'static str,
    config: &'static str,
    state_folder: &'static str,
}

const SYSTEMS: Service = Service {
    systemctl: "systemctl",
    command: "vhost-user-vram",
    user: "vhost-user-vram",
    config: "/etc/vhost-user-vram/config.toml",
    state_folder: "/var/lib/vhost-user-vram",
};
const USERS: Service = Service {
    systemctl: "as_user systemctl --user",
    command: "as_user vhost-user-vram",
    user: "player",
    config: "/home/player/.config/vhost-user-vram/config.toml",
    state_folder: "/home/player/.local/state/vhost-user-vram",
};

const STOWED: &str = "kept for its guest";
const CONNECTED: &str = "has connected";

struct Host(Vm);

impl AsRef<Vm> for Host {
    fn as_ref(&self) -> &Vm {
        &self.0
    }
}

impl Host {
    /// A failure shows the logs.
    #[track_caller]
    fn sh(&mut self, command: &str) -> String {
        self.0.sh(&format!(
            "{{ {command}; }} || ! {{ journalctl -n 60; tail -n 30 /status /guest.log; }}"
        ))
    }

    #[track_caller]
    fn until(&mut self, command: &str) {
        self.sh(&format!(
            "end=$(($(date +%s) + 240)); until {command}; do sleep 0.3; [ $(date +%s) -lt $end ] || break; done; {command}"
        ));
    }

    #[track_caller]
    fn systemctl(&mut self, service: &Service, verb: &str) -> String {
        self.sh(&format!("{} {verb} vhost-user-vram", service.systemctl))
    }

    /// Waits until the guest has read from the present serving process, with its data on the GPU.
    #[track_caller]
    fn await_swapping(&mut self, Service { command, .. }: &Service) {
        // The last release has no `-v`, and says as much without it.
        self.until(&format!(
            "{{ {command} status -v || {command} status; }} >/status 2>&1 && ! grep -q file: /status \
             && awk '$1 == \"all\" && $2 > 20 {{ok=1}} END {{exit !ok}}' /status"
        ));
    }

    /// How often any service has logged each of these phrases.
    fn counts<const N: usize>(&mut self, phrases: [&str; N]) -> [usize; N] {
        let patterns = phrases.map(|phrase| format!("-e '{phrase}'")).join(" ");
        let found = self.0.sh(&format!(
            "journalctl --sync; journalctl -q -t vhost-user-vram | grep -o {patterns} || true"
        ));
        phrases.map(|phrase| found.matches(phrase).count())
    }

    fn kept_files(&mut self, service: &Service) -> u64 {
        self.0.number(&format!("find {} -type f | wc -l", service.state_folder))
    }

    /// Does something that must neither copy data nor hang up on the guest.
    #[track_caller]
    fn only_pauses(&mut self, service: &Service, action: impl FnOnce(&mut Self)) {
        let [stows, connections, starts] = self.counts([STOWED, CONNECTED, "has taken over"]);
        action(self);
        self.until(&format!(
            "[ $(journalctl -q -t vhost-user-vram | grep -c 'has taken over') -gt {starts} ]"
        ));
        self.await_swapping(service);
        assert_eq!(self.counts([STOWED, CONNECTED]), [stows, connections]);
    }

    fn upgrade_from_the_last_release(&mut self) {
        self.sh("dpkg -i --force-confold /package.deb && as_user systemctl --user daemon-reload");
        self.systemctl(&USERS, "reload");
        for service in [&SYSTEMS, &USERS] {
            self.await_swapping(service);
            assert_contains(&self.sh(&format!("{} restart", service.command)), "Its parent stays");
            // The old parent has put nothing in the descriptor store.
            let [stows] = self.counts([STOWED]);
            self.systemctl(service, "restart");
            self.await_swapping(service);
            assert_eq!(self.counts([STOWED]), [stows + 1]);
        }
    }

    fn restart_stop_and_kill(&mut self, service: &Service) {
        let Service { config, user, .. } = service;
        self.only_pauses(service, |host| _ = host.systemctl(service, "restart"));
        self.only_pauses(service, |host| {
            let parent = host.systemctl(service, "show -P MainPID");
            host.systemctl(service, "reload");
            assert_eq!(host.systemctl(service, "show -P MainPID"), parent);
        });
        self.only_pauses(service, |host| {
            _ = host.systemctl(service, "kill --signal KILL --kill-whom main")
        });
        self.only_pauses(service, |host| {
            _ = host.sh(&format!("pkill -9 -u {user} '^(vhost-user-vram|vram-)'"))
        });
        self.only_pauses(service, |host| {
            host.sh(&format!("echo 'a mistake' >>{config}"));
            host.systemctl(service, "restart");
            host.sh(&format!("sed -i '$d' {config}"));
        });
        assert_contains(&self.sh(&format!("! {} stop", service.command)), "web");

        // The socket would start the service again as soon as QEMU reconnects.
        self.sh("systemctl mask --runtime --now vhost-user-vram.socket");
        self.systemctl(service, "stop");
        self.sh(&format!("! pgrep -u {user} vram-serve"));
        assert_ne!(self.kept_files(service), 0);
        self.systemctl(service, "start");
        self.await_swapping(service);
        assert_eq!(self.kept_files(service), 0);
    }

    fn suspend(&mut self) {
        // This stands in for the sleep itself.
        let look = "vhost-user-vram list; vhost-user-vram list --control /run/user/1000/vhost-user-vram/control.sock";
        self.sh(&format!(
            "mkdir /run/systemd/system/systemd-suspend.service.d && printf '[Service]\\nExecStart=\\nExecStart=/bin/sh -c \"{{ {look}; }} >/asleep\"' \
             >/run/systemd/system/systemd-suspend.service.d/test.conf && systemctl daemon-reload"
        ));
        self.until("systemd-inhibit --list | grep 'vhost-user-vram.*player.*delay'");
        self.sh("systemctl suspend");
        self.until("[ $(grep -c '(parked)' /asleep) = 2 ]");
        for Service { command, .. } in [SYSTEMS, USERS] {
            self.until(&format!("! {command} list | grep -q parked"));
        }
    }

    fn a_daemon_that_could_not_park_in_time_keeps_the_host_awake(&mut self) {
        const CONTROL: &str = "--control /run/other.sock";
        let is_blocked = "systemd-inhibit --list | grep -q 'sleep .*is in use.*block'";
        self.sh(&format!(
            "setsid -f vhost-user-vram --socket-path /run/big.sock {CONTROL} --size 16M --device sim:0 --park-to file:/var/tmp \
             --save-on-exit /var/tmp/image >/other.log 2>&1"
        ));
        self.until("systemd-inhibit --list | grep 'vhost-user-vram.*root.*delay'");
        self.sh(&format!("! {is_blocked} && vhost-user-vram resize {CONTROL} --size 800M"));
        self.until(is_blocked);
        self.sh("grep 'the host is kept awake' /other.log");
        self.sh(&format!("vhost-user-vram stop {CONTROL}"));
        self.until(&format!("! {is_blocked}"));
    }
}

#[test]
#[ignore = "needs the guest images and the earlier releases"]
fn a_guests_swap_outlives_an_upgrade_restarts_stops_kills_and_a_suspend() {
    // QEMU's emulation of AMD-V now and then leaves the host with its guest's registers.
    once_more_after("TASK stack guard page was hit", || Host(boot_host()), do_everything_to);
}

fn do_everything_to(host: &mut Host) {
    host.sh("dpkg -i /released.deb && useradd -m -u 1000 player && loginctl enable-linger player");
    host.sh("as_user() { setpriv --reuid 1000 --regid 1000 --clear-groups env -i HOME=/home/player XDG_RUNTIME_DIR=/run/user/1000 PATH=/usr/bin \"$@\"; }");
    host.sh(&format!("sed -i 's/2G/4M/; s/auto/sim:0/' {}", SYSTEMS.config));
    let disk = "[[disk]]\\nsocket-path = \"/run/user/1000/swap.sock\"\\nsize = \"4M\"\\ndevice = \"sim:0\"\\n";
    host.sh(&format!("as_user mkdir -p $(dirname {0}) && printf '{disk}' >{0}", USERS.config));
    host.until("as_user systemctl --user is-active default.target");
    for service in [&SYSTEMS, &USERS] {
        host.systemctl(service, "start");
    }
    // Nothing stops the guest before the host's last moment.
    host.sh(&format!("truncate -s 128M /flag /overflow && systemd-run -u guest -p DefaultDependencies=no --slice=-.slice --nice=19 {QEMU}"));
    [&SYSTEMS, &USERS].into_iter().for_each(|service| host.await_swapping(service));

    host.upgrade_from_the_last_release();
    [&SYSTEMS, &USERS].into_iter().for_each(|service| host.restart_stop_and_kill(service));
    host.suspend();
    [&SYSTEMS, &USERS].into_iter().for_each(|service| host.await_swapping(service));
    host.sh("echo go | dd of=/flag conv=notrunc");
    host.until("grep -q 'STAGE verified' /guest.log || ! systemctl -q is-active guest");
    host.sh("grep 'STAGE verified' /guest.log");
    host.a_daemon_that_could_not_park_in_time_keeps_the_host_awake();

    // A copy goes with its guest, also while the service stays stopped.
    host.systemctl(&SYSTEMS, "stop");
    assert_ne!(host.kept_files(&SYSTEMS), 0);
    host.sh("systemctl stop guest");
    host.until(&format!("[ -z \"$(ls -A {})\" ]", SYSTEMS.state_folder));

    host.sh("printf '[Service]\\nStandardError=append:/dev/console' | install -D /dev/stdin /run/systemd/system/vhost-user-vram.service.d/test.conf");
    host.sh("systemctl daemon-reload && systemctl start vhost-user-vram");
    host.sh(&format!(": >/flag; truncate -s 1M /flag && systemd-run -u guest -p DefaultDependencies=no --slice=-.slice --nice=19 {QEMU}"));
    host.until("vhost-user-vram status -v | grep -q 'Client: .*web'");
    host.0.shell.send("systemctl poweroff");
    let began = Instant::now();
    while !host.0.console().contains("reboot: Power down") {
        assert!(began.elapsed() < Duration::from_secs(300), "the shutdown hangs");
        pause(100);
    }
    let console = host.0.console();
    assert_contains(&console, "its data is discarded");
    assert!(
        !console.contains(STOWED) && !console.to_lowercase().contains("timed out"),
        "{console}"
    );
}
