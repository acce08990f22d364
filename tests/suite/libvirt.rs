//! Real guests under a real libvirtd, which runs our hook.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::support::vm::{Line, image};
use crate::support::*;
use crate::unseen;
use crate::vm_hooks::{Host, snippet};

/// libvirtd reads hooks only from /etc, so it gets mounts of its own. It also gets its own network,
/// which it may change, and its own process IDs, so that every QEMU ends with it.
const RUN_LIBVIRTD: &str = r#"
for folder in /etc/libvirt /run /var; do mount -t tmpfs none $folder; done
ln -s /run /var/run
# These files outlast a reboot, and are where the hook is told to look.
mkdir -p libvirt /var/lib/libvirt/qemu/save /etc/libvirt/qemu /var/log/libvirt/qemu
mount --bind saves /var/lib/libvirt/qemu/save
mount --bind domains /etc/libvirt/qemu
mount --bind logs /var/log/libvirt/qemu
install -D "$1" /etc/libvirt/hooks/qemu.d/vhost-user-vram
printf '%s\n' "unix_sock_dir = '$PWD/libvirt'" "auth_unix_rw = 'none'" >/etc/libvirt/libvirtd.conf
printf '%s\n' "stdio_handler = 'file'" "security_driver = 'none'" "namespaces = []" \
    "cgroup_controllers = []" "remember_owner = 0" "user = '+0'" "group = '+0'" >/etc/libvirt/qemu.conf
libvirtd 2>libvirt/log &
wait
"#;

struct Libvirt {
    libvirtd: Libvirtd,
    host: Host,
}

struct Libvirtd {
    process: Child,
    log: PathBuf,
}

impl Drop for Libvirtd {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            let log = fs::read_to_string(&self.log);
            eprintln!("libvirtd's log:\n{}", log.unwrap_or_default());
        }
    }
}

impl Libvirt {
    fn start(host: Host) -> Self {
        let mut command = Command::new("unshare");
        command.args(["--mount", "--net", "--pid", "--mount-proc", "--kill-child"]);
        command.args(["sh", "-ec", RUN_LIBVIRTD, "sh"]).arg(repository("examples/hooks/libvirt"));
        command.current_dir(host.daemon.path("")).env("PATH", host.search_path());
        let process = command.stdin(Stdio::null()).spawn().unwrap();
        let libvirtd = Libvirtd { process, log: host.daemon.path("libvirt/log") };
        let mut libvirt = Self { libvirtd, host };
        eventually("libvirtd listens", || {
            assert_eq!(
                libvirt.libvirtd.process.try_wait().unwrap(),
                None,
                "libvirtd did not start"
            );
            libvirt.host.daemon.path("libvirt/libvirt-sock").exists()
        });
        libvirt
    }

    fn command(&self, words: &str) -> Command {
        let socket = self.host.daemon.path("libvirt/libvirt-sock");
        let mut command = Command::new("virsh");
        command.args(["-q", "-c", &format!("qemu+unix:///system?socket={}", socket.display())]);
        command.args(words.split_whitespace()).current_dir(self.host.daemon.path(""));
        command
    }

    #[track_caller]
    fn virsh(&self, words: &str) -> String {
        output_of(&mut self.command(words))
    }

    #[track_caller]
    fn refuses(&self, words: &str) -> String {
        let output = self.command(words).output().unwrap();
        assert!(!output.status.success(), "{words}");
        String::from_utf8_lossy(&output.stderr).into()
    }

    /// Two serial ports, of which the second is the shell of the guest called `name`.
    fn serial_ports(&self, name: &str) -> String {
        let shell = self.host.daemon.path(&format!("{name}.shell"));
        let source = format!("<source mode='bind' path='{}'/>", shell.display());
        format!("<serial type='null'/><serial type='unix'>{source}</serial>")
    }

    /// Defines a small guest, and pastes a snippet into it. `devices` come before the snippet's disk.
    fn define(&self, name: &str, kernel: &Path, snippet: &str, devices: &str) {
        let (in_domain, in_devices) =
            snippet.split_at(snippet.find("<!-- Inside <devices>").unwrap());
        let xml = format!(
            "<domain type='qemu'><name>{name}</name><memory unit='MiB'>192</memory>{in_domain}\
             <os><type arch='x86_64' machine='q35'>hvm</type><kernel>{}</kernel><initrd>{}</initrd>\
             <cmdline>console=ttyS0 quiet</cmdline></os><features><acpi/></features>\
             <devices>{}{devices}{in_devices}</devices></domain>",
            kernel.display(),
            image("initrd").display(),
            self.serial_ports(name)
        );
        fs::write(self.host.daemon.path("domain.xml"), xml).unwrap();
        self.virsh("define domain.xml");
    }

    /// The guest waits until its shell is connected, so that nothing it prints is missed.
    fn boot(&self, name: &str) -> Line {
        self.virsh(&format!("start --paused {name}"));
        let mut shell = Line::connect(&self.host.daemon.path(&format!("{name}.shell")), || ());
        self.virsh(&format!("resume {name}"));
        shell.await_boot();
        shell
    }
}

/// A `<disk>` with no `<reconnect>`.
fn disk_element(socket: &Path, target: &str) -> String {
    format!(
        "<disk type='vhostuser' device='disk'><driver name='qemu' type='raw'/>\
         <source type='unix' path='{}'/><target dev='{target}' bus='virtio'/></disk>",
        socket.display()
    )
}

/// libvirt drops `<reconnect>` from a disk that is plugged in, so only a kept connection saves it.
#[test]
#[ignore = "needs root, libvirt and the guest images"]
fn the_example_boots_and_a_hot_plugged_disk_lives_through_fifty_kills_and_restarts() {
    let libvirt = Libvirt::start(Host::new(""));
    let daemon = &libvirt.host.daemon;
    let at = |name: &str| daemon.path(name).display().to_string();
    daemon.run("add --socket-path disk0.sock --size 16M --device ram");
    fs::copy(image("boot.img"), at("system.img")).unwrap();
    let example = fs::read_to_string("examples/libvirt.xml").unwrap();
    let domain = example
        .replace("'kvm'", "'qemu'")
        .replace("/var/lib/libvirt/images/", &at(""))
        .replace("/run/vhost-user-vram/", &at(""))
        .replace("<serial type='pty'/>", &libvirt.serial_ports("vram-guest"));
    fs::write(at("domain.xml"), domain).unwrap();
    libvirt.virsh("define domain.xml");
    let mut shell = libvirt.boot("vram-guest");
    shell.sh("exercise disk /dev/vdb 1");

    daemon.run("add --socket-path plugged.sock --size 16M --device sim:0");
    fs::write(at("disk.xml"), disk_element(&daemon.path("plugged.sock"), "vdc")).unwrap();
    libvirt.virsh("attach-device vram-guest disk.xml");
    shell.until("[ -b /dev/vdc ]");
    shell.begin("disk /dev/vdc");
    unseen::fifty_kills_and_restarts(daemon, |_| unseen::await_reads(daemon));
    shell.end();
    shell.sh("exercise disk /dev/vdb 1");
}

#[test]
#[ignore = "needs root, libvirt and the guest images"]
fn disks_come_and_go_with_two_vms_and_grow_and_are_parked_while_in_use() {
    let configured = "[[disk]]\nsocket-path = 'swap.sock'\nsize = '128M'\ndevice = 'sim:0'\n";
    let libvirt = Libvirt::start(Host::new(configured));
    let (host, daemon) = (&libvirt.host, &libvirt.host.daemon);
    let kernel = image("vmlinuz");
    let asking = |vm: &str, size: &str| {
        snippet(host, &format!("libvirt --vm {vm} --disk scratch --size {size}"))
    };

    // A start that fails leaves nothing, whether it is the hook that refuses or QEMU.
    libvirt.define("greedy", &kernel, &asking("greedy", "1G"), "");
    assert_contains(&libvirt.refuses("start greedy"), "asks for 1 GiB, and the host's max-size");
    libvirt.define("broken", &daemon.path("config.toml"), &asking("broken", "8M"), "");
    assert_contains(&libvirt.refuses("start broken"), "kernel");
    assert_contains(&daemon.log(), "vm-broken.scratch: added");
    assert_eq!(host.disks(), ["swap"]);

    libvirt.define(
        "web",
        &kernel,
        &asking("web", "8M"),
        &disk_element(&daemon.path("swap.sock"), "vda"),
    );
    libvirt.define("build", &kernel, &asking("build", "32M"), "");
    let mut build = libvirt.boot("build");
    daemon.replace_child();
    let mut web = libvirt.boot("web");
    assert_eq!(host.disks(), ["swap", "vm-build.scratch", "vm-web.scratch"]);
    assert_eq!(build.sh("cat /sys/block/vda/serial"), "vram-scratch");

    grows_a_mounted_file_system(daemon, &mut build);
    swaps_through_a_reload_and_a_park(daemon, &mut web);
    build.sh("echo 3 >/proc/sys/vm/drop_caches && md5sum -c /tmp/sums && umount /mnt && e2fsck -fn /dev/vda");
    build.assert_no_errors();

    build.send("poweroff -f");
    eventually("its disk has gone", || host.disks() == ["swap", "vm-web.scratch"]);
    daemon.replace_child();
    web.sh("exercise disk /dev/vdb 1");
    libvirt.virsh("destroy web");
    assert_eq!(host.disks(), ["swap"]);
    assert_eq!(daemon.traffic("used-bytes"), 192 * MIB);
}

#[test]
#[ignore = "needs root, libvirt and the guest images"]
fn a_swapping_guest_comes_back_whole_from_a_managed_save_and_a_stop_of_the_daemon() {
    let mut libvirt = Libvirt::start(Host::migratable());
    let asking = snippet(&libvirt.host, "libvirt --vm web --disk swap --size 128M");
    libvirt.define("web", &image("vmlinuz"), &asking, "");
    libvirt.boot("web").begin_swapping(170);
    libvirt.virsh("managedsave web");
    assert_eq!((libvirt.host.disks().len(), libvirt.host.images()), (0, 2));
    libvirt.host = libvirt.host.rebooted();

    libvirt.virsh("start web");
    let mut guest = Line::connect(&libvirt.host.daemon.path("web.shell"), || ());
    guest.end();
    assert!(libvirt.host.daemon.disk()["io"]["reads"].as_u64().unwrap() > 0);
    libvirt.virsh("destroy web");
    assert_eq!((libvirt.host.disks().len(), libvirt.host.images()), (0, 0));
}

/// The guest stays paused, so it costs no boot. libvirt 9 gives its hook no reason for a stop.
#[test]
#[ignore = "needs root, libvirt and the guest images"]
fn libvirts_own_files_show_why_a_domain_has_stopped_and_that_it_is_undefined() {
    let libvirt = Libvirt::start(Host::migratable());
    let host = &libvirt.host;
    for name in ["web", "db"] {
        let asking = snippet(host, &format!("libvirt --vm {name} --disk scratch --size 8M"));
        libvirt.define(name, &image("vmlinuz"), &asking, "");
    }
    libvirt.virsh("start --paused web");
    libvirt.virsh("save web web.state");
    // An image, and its note.
    assert_eq!((host.disks().len(), host.images()), (0, 2));
    libvirt.virsh("restore web.state");
    libvirt.virsh("destroy web");
    assert_eq!((host.disks().len(), host.images()), (0, 0));

    for name in ["web", "db"] {
        libvirt.virsh(&format!("start --paused {name}"));
        libvirt.virsh(&format!("managedsave {name}"));
    }
    assert_eq!(host.prune("libvirt"), 4);
    libvirt.virsh("undefine --managed-save web");
    assert_eq!(host.prune("libvirt"), 2);
}

fn await_size(guest: &mut Line, bytes: u64) {
    guest.until(&format!("[ $(blockdev --getsize64 /dev/vda) = {bytes} ]"));
}

fn grows_a_mounted_file_system(daemon: &Daemon, guest: &mut Line) {
    guest.sh(
        "mkfs.ext4 -q /dev/vda && mount /dev/vda /mnt && head -c 2000000 /dev/urandom >/mnt/old",
    );
    let write_much = "dd if=/dev/zero of=/mnt/fill bs=1M count=40 conv=fsync";
    guest.sh(&format!("! {write_much}"));
    daemon.replace_child();
    daemon.run("resize --disk vm-build.scratch --size 96M");
    await_size(guest, 96 * MIB);
    daemon.replace_child();
    guest.sh(&format!("resize2fs /dev/vda && {write_much}"));
    guest.sh(
        "head -c 2000000 /dev/urandom >/mnt/new && md5sum /mnt/old /mnt/new >/tmp/sums && sync",
    );
}

fn swaps_through_a_reload_and_a_park(daemon: &Daemon, guest: &mut Line) {
    let kill_under_load = || {
        unseen::await_reads(daemon);
        daemon.replace_child();
    };
    guest.begin_swapping(170);
    kill_under_load();
    let config = fs::read_to_string(daemon.path("config.toml")).unwrap();
    fs::write(daemon.path("config.toml"), config.replace("128M", "192M")).unwrap();
    daemon.run("reload");
    await_size(guest, 192 * MIB);
    kill_under_load();

    // The command waits for a line, so that the test can look at the daemon meanwhile.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let file = format!("file:{}", folder.path().display());
    let mut park = daemon.subcommand(&format!("park --to {file}"));
    park.args(["--", "sh", "-c", "touch parked; read -r line; exit 7"]).stdin(Stdio::piped());
    let mut park = park.spawn().unwrap();
    eventually("the command runs", || {
        assert_eq!(park.try_wait().unwrap(), None);
        daemon.path("parked").exists()
    });
    for _ in 0..2 {
        kill_under_load();
        assert_eq!([daemon.held_on("sim:0"), daemon.held_on(&file)], [0, 192 * MIB]);
    }
    drop(park.stdin.take());
    assert_eq!(park.wait().unwrap().code(), Some(7));
    assert_eq!(daemon.held_on("sim:0"), 192 * MIB);
    kill_under_load();
    guest.end();

    // This needs more swap than there was at first.
    guest.sh("swapoff /dev/vda && mkswap /dev/vda && swapon /dev/vda && exercise memory 285 1");
    guest.assert_no_errors();
}
