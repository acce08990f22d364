//! The examples and the package, used as their readers would.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use crate::support::vm::{Machine, Vm, disk_flags, image, initrd_with};
use crate::support::*;
use crate::upgrade;

#[test]
fn the_library_serves_a_disk_until_it_is_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let builder = vhost_user_vram::Disk::builder(folder.path().join("socket")).size(8 * MIB);
    assert_contains(
        &builder.clone().device("gpu").start().unwrap_err().to_string(),
        "'gpu' is not a device",
    );
    let disk = builder.device("ram").device("sim:0").start().unwrap();
    let mut front = Front::connect(&folder.path().join("socket"));
    Model::filled(&mut front, 1).check_all(&mut front);
    assert_eq!(disk.devices(), ["ram", "sim:0"]);
    drop(disk);
    assert!(front.hung_up() && fs::read_dir(&folder).unwrap().count() == 0);
}

#[test]
fn the_example_config_serves_its_disks() {
    let daemon = Launch::bare("--config disks.toml")
        .file("disks.toml", fs::read("examples/disks.toml").unwrap())
        .start();
    assert_eq!(
        ["swap.sock", "scratch.sock"].map(|it| Front::connect(&daemon.path(it)).capacity()),
        [1024 * MIB, 1536 * MIB]
    );
}

/// Types `line` at the shell of the guest that `command` boots, and returns all its output.
fn at_the_console(command: &mut Command, line: &str) -> String {
    let mut guest = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(guest.stdout.take().unwrap());
    let (mut boot, mut rest) = (Vec::new(), Vec::new());
    while !boot.ends_with(b"# ") {
        assert_ne!(
            output.read_until(b' ', &mut boot).unwrap(),
            0,
            "{}",
            String::from_utf8_lossy(&boot)
        );
    }
    guest.stdin.as_ref().unwrap().write_all(format!("{line}; exit\n").as_bytes()).unwrap();
    output.read_until(0, &mut rest).unwrap();
    assert!(guest.wait().unwrap().success());
    String::from_utf8_lossy(&rest).into()
}

#[test]
#[ignore = "needs the guest images"]
fn boot_vm_gives_a_shell_on_a_disk() {
    let mut command = Command::new("timeout");
    command.args(["300", "examples/boot-vm", "--size", "32M"]).env("VRAM_BINARY", daemon::binary());
    assert_contains(&at_the_console(&mut command, "exercise disk /dev/vda 1"), "verified 1 rounds");
}

#[test]
#[ignore = "needs the guest images"]
fn measure_guest_prints_a_full_table_and_leaves_no_file() {
    let storage = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut command = Command::new("timeout");
    command.args(["600", "examples/measure-guest", "--device", "sim:0"]);
    command.env("VRAM_BINARY", daemon::binary()).env("FOLDER", storage.path());
    command.envs([
        ("ACCEL", "tcg"),
        ("CPUS", "2"),
        ("WORKING_SET_MIB", "16"),
        ("RUNTIME", "100ms"),
    ]);
    let output = output_of(&mut command);
    println!("{output}");
    assert_contains(&output, "This disk: 32 MiB on sim:0");
    assert_contains(&output, "these figures measure the emulator");
    let rows: Vec<_> =
        output.lines().skip_while(|line| !line.ends_with("host file")).skip(1).collect();
    assert_eq!(rows.len(), 10);
    for row in rows {
        let mut cells = row.split_whitespace().rev().take(3);
        assert!(cells.all(|cell| cell.parse::<f64>().unwrap() > 0.0), "{row}");
    }
    assert_eq!(fs::read_dir(&storage).unwrap().count(), 0);
}

#[test]
#[ignore = "needs the guest images"]
fn the_qemu_example_attaches_a_disk() {
    let (daemon, mut command) = (Daemon::start("--size 16M --device ram"), Command::new("timeout"));
    command
        .args(["300", "examples/qemu"])
        .arg(daemon.socket())
        .arg("-kernel")
        .arg(image("vmlinuz"))
        .arg("-initrd")
        .arg(image("initrd"));
    command.args([
        "-nodefaults",
        "-display",
        "none",
        "-serial",
        "stdio",
        "-append",
        "console=ttyS0 quiet mode=console",
    ]);
    assert_contains(&at_the_console(&mut command, "exercise disk /dev/vda 1"), "verified 1 rounds");
}

fn put(root: &Path, path: &str, contents: impl AsRef<[u8]>) {
    let path = root.join("extra").join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

/// Gives a Debian guest `shell.service`, which takes the test's commands.
fn add_shell(root: &Path) {
    put(
        root,
        "shell",
        "stty raw -echo; echo @@ready; while read -r l; do eval \"$l\" </dev/null; printf '\\n@@%s\\n' $?; done",
    );
    put(
        root,
        "etc/systemd/system/shell.service",
        "[Service]\nExecStart=/bin/sh -c 'exec sh /shell </dev/ttyS1 >/dev/ttyS1 2>&1'",
    );
}

/// The same, and `/package.deb`.
pub fn add_shell_and_package(root: &Path) {
    add_shell(root);
    output_of(
        Command::new("packaging/build-deb")
            .env("BINARY", daemon::binary())
            .env("OUTPUT", root.join("extra/package.deb")),
    );
}

const SWAPS_TO_VDB: &str = "grep -q '^/dev/vdb.*[[:space:]]100$' /proc/swaps";

/// Puts the rule's files where their first lines say, and its installer in `/guest-swap`.
fn add_swap_rule(root: &Path) {
    put(root, "guest-swap", output_of(&mut Launch::bare("snippet guest-swap").command()));
    for file in fs::read_dir("examples/guest-swap").unwrap().flatten() {
        let text = fs::read_to_string(file.path()).unwrap();

        if let Some(place) = text.lines().next().unwrap().strip_prefix("# In the guest: /") {
            put(root, place, &text);
        }
    }
}

#[test]
#[ignore = "needs the guest images"]
fn the_swap_rule_formats_no_data_and_leaves_no_page_on_the_disk_in_hibernation() {
    let daemon =
        Daemon::start(&format!("--device ram --thin --load {}", image("system.img").display()));
    let [ext4, raw] = ["ext4.img", "raw.img"].map(|name| daemon.path(name));
    output_of(Command::new("/usr/sbin/mkfs.ext4").arg("-q").arg(&ext4).arg("8M"));
    fs::write(&raw, [vec![0; (8 << 20) - 4], b"mine".into()].concat()).unwrap();
    let mut flags = disk_flags(&daemon.socket(), "");
    for (name, contents) in [("b", "--size 32M"), ("c", "--load ext4.img"), ("d", "--load raw.img")]
    {
        daemon.run(&format!(
            "add --socket-path {name}.sock --device ram --serial vram-swap-{name} {contents}"
        ));
        flags += &format!(
            " -chardev socket,id={name},path={} -device vhost-user-blk-pci,chardev={name}",
            daemon.path(&format!("{name}.sock")).display()
        );
    }
    let root = daemon.path("root");
    add_swap_rule(&root);
    add_shell(&root);
    // These stand in for hibernation itself, and for the tool that rebuilds the initramfs.
    let hibernate = "[Service]\nExecStart=\nExecStart=/bin/sh -c 'cat /proc/swaps >/hibernated'";
    put(&root, "etc/systemd/system/systemd-hibernate.service.d/test.conf", hibernate);
    initrd_with(&root, &daemon.path("initrd"));
    let machine = Machine {
        memory_mib: 512,
        initrd: Some(daemon.path("initrd")),
        append: "mode=system systemd.wants=shell.service",
        ..Machine::default()
    };
    let mut vm = machine.boot(&flags);
    vm.shell.until(SWAPS_TO_VDB);
    vm.sh("ln -s /bin/true /usr/sbin/update-initramfs && cat /guest-swap | sh");
    assert_eq!(vm.sh(". /etc/initramfs-tools/conf.d/90-vram-swap; echo $RESUME"), "none");
    assert_contains(&vm.sh("dmesg | grep 'swap on /dev/vdb'"), "Dc");
    for (disk, image) in [("vdc", ext4), ("vdd", raw)] {
        vm.shell.until(&format!("systemctl is-failed vram-swap@{disk}"));
        let sum = output_of(Command::new("md5sum").stdin(fs::File::open(image).unwrap()));
        assert_eq!(vm.sh(&format!("md5sum </dev/{disk}")), sum.trim());
    }

    assert!(!vm.sh("systemctl start systemd-hibernate && cat /hibernated").contains("/dev/vdb"));
    vm.shell.until(SWAPS_TO_VDB);
    vm.shell.until("[ -z \"$(systemctl list-jobs --no-legend 'vram-swap*')\" ]");
    vm.sh(
        "rm /hibernated && ln -sf /bin/false /usr/sbin/swapoff && ln -sf /bin/false /sbin/swapoff",
    );
    vm.sh("! systemctl start systemd-hibernate && [ ! -e /hibernated ]");
}

#[test]
#[ignore = "needs systemd-analyze and dpkg-deb"]
fn the_packages_units_make_no_cycle_and_guard_sleep_without_being_enabled() {
    let folder = tempfile::tempdir().unwrap();
    let package = folder.path().join("package.deb");
    let mut build = Command::new("packaging/build-deb");
    output_of(build.env("BINARY", daemon::binary()).env("OUTPUT", &package));
    output_of(Command::new("dpkg-deb").arg("-x").arg(package).arg(folder.path()));
    let units = folder.path().join("lib/systemd/system");
    let boot = "[Unit]\nWants=basic.target machine.slice vhost-user-vram.service \
        vhost-user-vram-host.service vhost-user-vram-prune.timer";
    fs::write(units.join("boot.target"), boot).unwrap();
    let mut verify = Command::new("systemd-analyze");
    verify
        .args(["verify", "--man=no", "boot.target", "sleep.target"])
        .env("SYSTEMD_LOG_LEVEL", "debug");
    let output = verify.env("SYSTEMD_UNIT_PATH", format!("{}:", units.display())).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(!said.contains("ordering cycle"), "{said}");
    for daemon in ["vhost-user-vram", "vhost-user-vram-host"] {
        assert_contains(&said, &format!("Installed new job {daemon}.service/start"));
        assert_contains(&said, &format!("Requires: {daemon}-sleep.service"));
        let sleep = fs::read_to_string(units.join(format!("{daemon}-sleep.service"))).unwrap();
        assert_contains(&sleep, &format!("\nEnvironment=VHOST_USER_VRAM_CONTROL=/run/{daemon}/"));
        assert_contains(&sleep, "\nBefore=nvidia-suspend-then-hibernate.service");
    }
    let service = fs::read_to_string(units.join("vhost-user-vram.service")).unwrap();
    assert!(
        service.lines().any(|it| it.starts_with("Before=") && it.contains("pve-ha-lrm.service"))
    );
    let apparmor = "etc/apparmor.d/abstractions/libvirt-qemu.d/vhost-user-vram";
    assert_contains(&fs::read_to_string(folder.path().join(apparmor)).unwrap(), "*.sock rw,");
}

/// The guest is a real Debian, which boots from one of our disks and swaps to another.
#[test]
#[ignore = "needs the guest images"]
fn under_systemd_the_swap_rule_and_the_package_work() {
    let daemon =
        Daemon::start(&format!("--device ram --thin --load {}", image("system.img").display()));
    daemon.run("add --socket-path swap.sock --size 64M --device ram --serial vram-swap");
    let root = daemon.path("root");
    add_swap_rule(&root);
    add_shell_and_package(&root);
    put(&root, "released.deb", fs::read(upgrade::released(1, "package.deb")).unwrap());
    initrd_with(&root, &daemon.path("initrd"));
    let swap = format!(
        " -chardev socket,id=swap,path={} -device vhost-user-blk-pci,chardev=swap",
        daemon.path("swap.sock").display()
    );
    let machine = Machine {
        memory_mib: 768,
        initrd: Some(daemon.path("initrd")),
        append: "mode=system systemd.wants=shell.service",
        ..Machine::default()
    };
    let mut vm = machine.boot(&(disk_flags(&daemon.socket(), "") + &swap));

    vm.shell.until(SWAPS_TO_VDB);
    assert_eq!(
        vm.sh("cat /proc/sys/vm/page-cluster /sys/block/vdb/queue/rotational; wc -l </proc/swaps"),
        "0\n0\n2"
    );

    vm.sh("dpkg -i /package.deb && test -s /usr/share/man/man1/vhost-user-vram.1.gz");
    vm.sh("sed -i 's/2G/16M/; s/auto/sim:0/; /^swap/d' /etc/vhost-user-vram/config.toml && systemctl enable vhost-user-vram");
    vm.sh("systemctl start vhost-user-vram.socket && ! systemctl -q is-active vhost-user-vram");
    assert_eq!(vm.sh("stat -c '%a %G' /run/vhost-user-vram/disk0.sock"), "660 kvm");
    vm.sh("vhost-user-vram bench --socket-path /run/vhost-user-vram/disk0.sock --allow-writes --only 4k-1q --milliseconds 10 || ! journalctl -u vhost-user-vram");
    let contents = "systemctl show -p MainPID vhost-user-vram && vhost-user-vram save /var/lib/vhost-user-vram/i >/dev/null 2>&1 && md5sum /var/lib/vhost-user-vram/i";
    let before = vm.sh(contents);
    vm.sh("dpkg -i /package.deb && vhost-user-vram status | grep 'a restart was asked for'");
    vm.sh("echo 1000 >/proc/$(pgrep vram-serve)/oom_score_adj && echo f >/proc/sysrq-trigger");
    vm.shell.until("vhost-user-vram status | grep -q SIGKILL");
    vm.sh("systemd-run -u nap -p Requires=sleep.target -p After=sleep.target sleep 1000 && vhost-user-vram status -v | grep '16 MiB on ram'");
    vm.sh("systemctl stop nap");
    vm.shell.until("vhost-user-vram status -v | grep -q '16 MiB on sim:0'");
    assert_eq!(vm.sh(contents), before);
    assert_contains(&vm.sh("systemctl show -p Before vhost-user-vram"), "libvirt-guests.service");
    vm.sh("dpkg -r vhost-user-vram && ! pgrep vram-serve");

    only_an_upgrade_that_would_hang_up_is_left_to_the_operator(&mut vm);
}

/// The last release hangs up on its front ends when it is replaced, and some never come back.
fn only_an_upgrade_that_would_hang_up_is_left_to_the_operator(vm: &mut Vm) {
    let install =
        |vm: &mut Vm, package: &str| vm.sh(&format!("dpkg -i --force-confold /{package}"));
    let serving_process = |vm: &mut Vm| vm.number("pgrep vram-serve");
    let await_reads =
        |vm: &mut Vm| vm.shell.until("vhost-user-vram list --json | grep -q '\"reads\": [1-9]'");
    // libblkio, which never reconnects, with a read every 10 ms.
    let connect_front_end = |vm: &mut Vm| {
        vm.sh(
            "vhost-user-vram bench --socket-path /run/vhost-user-vram/disk0.sock --only trickle \
            --milliseconds 600000 >/dev/null 2>&1 & front_end=$!",
        );
        await_reads(vm);
    };
    // It starts from its own config file, since it would not understand today's.
    vm.sh("dpkg --purge vhost-user-vram");
    install(vm, "released.deb");
    vm.sh("sed -i 's/2G/16M/; s/auto/sim:0/' /etc/vhost-user-vram/config.toml");
    vm.sh("systemctl start vhost-user-vram");
    let released = serving_process(vm);
    connect_front_end(vm);
    assert_contains(&install(vm, "package.deb"), "systemctl reload vhost-user-vram");
    assert_eq!(serving_process(vm), released);

    vm.sh("kill -9 $front_end");
    vm.shell.until("! vhost-user-vram list --json | grep -q '\"client\": {'");
    install(vm, "package.deb");
    let upgraded = serving_process(vm);
    assert_ne!(upgraded, released);

    connect_front_end(vm);
    install(vm, "package.deb");
    assert_ne!(serving_process(vm), upgraded);
    await_reads(vm);
}
