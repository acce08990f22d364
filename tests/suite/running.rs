//! `run`, and commands that take a disk's name.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Output};

use rustix::process::Signal;
use serde_json::Value;

use crate::support::vm::image;
use crate::support::*;

/// A stand-in for QEMU. It writes its process id to the file `$1`, and exits with the status that
/// appears in `$1.status`.
const VMM: &str = "#!/bin/sh
[ $1 != --version ] || exec echo QEMU emulator version 7.2.0
echo $$ >$1.new; mv $1.new $1
until [ -s $1.status ]; do sleep 0.02; done
exit $(cat $1.status)";

struct User(Launch);

impl User {
    fn new() -> Self {
        let launch =
            Launch::bare("").file("qemu-system-x86_64", VMM).file("base.raw", random_bytes(1, MIB));
        let vmm = launch.folder.path().join("qemu-system-x86_64");
        fs::set_permissions(vmm, fs::Permissions::from_mode(0o755)).unwrap();
        Self(launch)
    }

    fn command(&self, words: &str) -> Command {
        let mut command = self.0.command();
        command.args(words.split_whitespace());
        command
    }

    fn output(&self, words: &str) -> Output {
        self.command(words).output().unwrap()
    }

    fn run(&self, words: &str) -> String {
        output_of(&mut self.command(words))
    }

    /// Returns `run` and the VMM's process id.
    fn start(&self, flags: &str, vm: &str) -> (Child, u32) {
        let run = self
            .command(&format!("run --device sim:0 {flags} -- ./qemu-system-x86_64 {vm}"))
            .spawn()
            .unwrap();
        let file = self.0.folder.path().join(vm);
        eventually("the VMM runs", || file.exists());
        (run, fs::read_to_string(file).unwrap().trim().parse().unwrap())
    }

    fn end(&self, vm: &str, status: u8) {
        fs::write(self.0.folder.path().join(format!("{vm}.status")), status.to_string()).unwrap();
    }

    fn sockets(&self) -> usize {
        fs::read_dir(self.0.runtime.path().join("vhost-user-vram")).unwrap().count()
    }
}

#[test]
fn two_runs_share_a_daemon_and_a_base_and_the_last_leaves_nothing() {
    let user = User::new();
    let (mut first, _) = user.start("--base base.raw", "a");
    let (mut second, _) = user.start("--base base.raw", "b");
    let status: Value = serde_json::from_str(&user.run("status --json")).unwrap();
    let disk = &status["disks"][1];
    assert_eq!((&disk["name"], &disk["serial"]), (&"disk-2".into(), &"vram-disk".into()));
    assert_eq!(disk["cache"]["disks"], 2);
    user.run("park");
    assert_contains(&user.run("status"), "parked");

    user.end("a", 7);
    assert_eq!(first.wait().unwrap().code(), Some(7));
    assert_eq!(user.run("list").lines().count(), 2);
    daemon::signal(second.id(), Signal::TERM);
    assert_eq!(second.wait().unwrap().code(), Some(128 + 15));
    assert_eq!(user.sockets(), 0);
}

#[test]
fn a_killed_run_takes_its_vmm_its_disk_and_its_daemon_along() {
    let user = User::new();
    let (mut run, vmm) = user.start("--size 8M --save-on-exit kept.raw", "a");
    run.kill().unwrap();
    run.wait().unwrap();
    let has_ended =
        || fs::read_to_string(format!("/proc/{vmm}/stat")).ok().is_none_or(|it| it.contains(") Z"));
    eventually("all has gone", || has_ended() && user.sockets() == 0);
    assert!(user.0.folder.path().join("kept.raw").exists());
}

#[test]
fn a_daemon_that_was_running_stays_and_takes_disks_by_their_names() {
    let user = User::new();
    let runtime = user.0.runtime.path().to_str().unwrap();
    let _daemon =
        Launch::bare("--device sim:0 --size 1%").variable("XDG_RUNTIME_DIR", runtime).start();
    let (mut run, _) = user.start("--swap --size 8M", "a");
    assert_contains(&user.run("status swap"), "serial vram-swap");
    user.end("a", 0);
    assert!(run.wait().unwrap().success());

    assert_contains(&user.run("resize 2%"), "'disk' has 81 MiB");
    assert_contains(
        &user.run("add scratch --size 4M --device ram"),
        &format!("{runtime}/vhost-user-vram/scratch.sock"),
    );
    assert_contains(&user.run("resize scratch 8M"), "'scratch' has 8 MiB");
    for words in [
        "save scratch copy.raw",
        "limit scratch --max-iops 9",
        "wipe scratch",
        "snippet qemu scratch",
        "remove scratch",
    ] {
        user.run(words);
    }
    assert_eq!(user.sockets(), 2);
    for (words, why) in [
        ("resize disk", "resize NAME 8G"),
        ("remove", "remove NAME"),
        ("add control", "control socket"),
        ("add a --size 0%", "above 0"),
    ] {
        assert_contains(&String::from_utf8_lossy(&user.output(words).stderr), why);
    }
}

#[test]
fn ten_disks_fit_a_screen_with_trouble_first_and_so_does_the_help() {
    let daemon = Daemon::start("--device sim:0 --device sim:1 --size 8M");
    for number in 1..10 {
        daemon.run(&format!(
            "add a-disk-that-has-a-long-name-{number} --thin --size 1023G --device ram"
        ));
    }
    Front::connect(&daemon.socket()).read(8 * MIB, 512).unwrap_err();
    let status = daemon.run("status");
    assert!(
        status.lines().count() < 24 && status.lines().all(|it| it.chars().count() <= 80),
        "{status}"
    );
    let first = status.lines().skip_while(|it| !it.starts_with("NAME")).nth(1).unwrap();
    assert!(first.starts_with("disk ") && first.ends_with("I/O ERRORS"), "{status}");

    let [short, long] = ["-h", "--help"].map(|flag| User::new().run(flag));
    assert!(short.lines().count() <= 50 && short.lines().all(|it| it.len() <= 80), "{short}");
    let commands =
        long.lines().skip_while(|it| *it != "Commands:").skip(1).take_while(|it| !it.is_empty());
    let names =
        commands.filter(|it| !it.starts_with("   ")).filter_map(|it| it.split_whitespace().next());
    assert!(
        names
            .filter(|it| *it != "help")
            .inspect(|name| assert_contains(&short, &format!("\n  {name} ")))
            .count()
            > 20
    );
}

#[test]
fn the_usual_ways_of_giving_memory_are_understood_and_others_start_nothing() {
    let user = User::new();
    let (qemu, other) = ("./qemu-system-x86_64", "cloud-hypervisor");
    let memfd = "-object memory-backend-memfd,id=m,size=1G";
    for (vmm, arguments, expected) in [
        (
            qemu,
            "",
            "id=vram-memory,size=128M,share=on -machine memory-backend=vram-memory -chardev",
        ),
        (qemu, "-m 1G --m 512", "size=512M,share=on"),
        (qemu, "-m size=1.5G,slots=2,maxmem=4G", "size=1.5G,share=on"),
        (
            qemu,
            "-mem-path /dev/shm -m 1G",
            "x86_64 -m 1G -object memory-backend-file,id=vram-memory,size=1G,share=on,mem-path=/dev/shm",
        ),
        (qemu, &format!("{memfd} -M q35,memory-backend=m"), "memory-backend=m -chardev"),
        (qemu, &format!("{memfd} -numa node,memdev=m"), "memdev=m -chardev"),
        (qemu, "-M microvm", "reconnect=1 -device vhost-user-blk,chardev=vram-run-"),
        (qemu, "-smp sockets=2,cores=40", ",num-queues=64"),
        (
            other,
            "--memory-zone id=a --memory-zone id=b",
            "id=a,shared=on --memory-zone id=b,shared=on",
        ),
        (other, "--kernel k", "--memory size=512M,shared=on --disk vhost_user=true,socket=/"),
        (other, "--disk path=a path=b --memory=size=1G", "path=b vhost_user=true,socket=/"),
        (
            other,
            "--memory size=0 --memory-zone id=a,size=1G id=b,size=1G,shared=on",
            "size=0 --memory-zone id=a,size=1G,shared=on id=b,size=1G,shared=on --disk",
        ),
    ] {
        assert_contains(&user.run(&format!("run --dry-run -- {vmm} {arguments}")), expected);
    }
    for (words, why) in [
        (
            format!("-- {qemu} -object memory-backend-ram,id=m,size=1G"),
            "make it memory-backend-memfd",
        ),
        (
            format!(r#"-- {qemu} -object {{"qom-type":"memory-backend-file","id":"m"}}"#),
            "'m': give it share=on",
        ),
        (format!("-- {qemu} -numa node,mem=1G"), "memdev=mem"),
        (format!("-- {qemu} -mem-path base.raw"), "leave it out"),
        (format!("-- {other} --memory size=1G,shared=off"), "give it shared=on"),
        ("-- firecracker".into(), "For another VMM"),
        ("-- qemu-system-none".into(), "cannot find"),
        (format!("--base missing -- {qemu} a"), "No such file"),
        (format!("--device sim:0 --size 1T -- {qemu} a"), "is needed"),
    ] {
        let output = user.output(&format!("run {words}"));
        assert!(!output.status.success());
        assert_contains(&String::from_utf8_lossy(&output.stderr), why);
        assert_eq!(user.sockets(), 0, "{words}");
    }
}

#[test]
#[ignore = "needs QEMU"]
fn a_real_guest_gets_its_swap_disk_and_its_end_is_that_of_run() {
    let user = User::new();
    let (kernel, initrd) = (image("vmlinuz"), image("initrd"));
    let mut command = user.command("run --swap --size 16M --device sim:0 -- qemu-system-x86_64 -m 192 -nodefaults -display none");
    command.args([
        "-serial",
        "null",
        "-serial",
        "unix:shell,server=on",
        "-append",
        "console=ttyS0",
    ]);
    let mut run = command.arg("-kernel").arg(kernel).arg("-initrd").arg(initrd).spawn().unwrap();
    let mut shell = vm::Line::connect(&user.0.folder.path().join("shell"), || {
        assert_eq!(run.try_wait().unwrap(), None)
    });
    shell.await_boot();
    assert_eq!(shell.sh("cat /sys/block/vda/serial; echo"), "vram-swap");
    shell.sh("mkswap /dev/vda && swapon /dev/vda");
    shell.send("poweroff -f");
    assert!(run.wait().unwrap().success());
    assert_eq!(user.sockets(), 0);
}

#[test]
fn check_says_whether_the_disks_fit() {
    let check = |flags: &str| {
        let launch = Launch::new(&format!("--device sim:0 {flags} --check"))
            .file("sim:0", "others=2147483648");
        let output = launch.command().output().unwrap();
        (output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned())
    };
    for (flags, succeeds, verdict) in [
        ("--size 25%", true, "fit: they need 1 GiB of the 4 GiB of sim:0"),
        ("--size 3G", true, "DO NOT FIT right now"),
        ("--size 5G", false, "which has only 4 GiB"),
        ("--size 5G --vram-limit 1G", true, "fit: they need 1 GiB"),
    ] {
        let (has_succeeded, text) = check(flags);
        assert_contains(&text, verdict);
        assert_eq!(has_succeeded, succeeds);
    }
}

#[test]
fn doctor_says_what_to_mend_on_a_made_up_host() {
    let launch = Launch::bare("doctor --json");
    let (host, card) = (launch.folder.path().to_owned(), "sys/bus/pci/devices/0000:01:00.0");
    fs::create_dir_all(host.join(card)).unwrap();
    std::os::unix::fs::symlink("amdgpu", host.join(card).join("driver")).unwrap();
    for (name, text) in [
        ("current_link_width", "4"),
        ("max_link_width", "16"),
        ("max_link_speed", "16.0 GT/s PCIe"),
        ("resource", "0x00000000c0000000 0x00000000cfffffff 0x000000000014220c"),
    ] {
        fs::write(host.join(card).join(name), text).unwrap();
    }
    let launch = launch.variable("VRAM_TEST_HOST", host.to_str().unwrap());
    let output = launch.command().output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let findings = serde_json::from_slice::<Value>(&output.stdout).unwrap()["findings"].to_string();
    for part in [
        "no GPU can be used",
        "has x4 at up to 16 GT/s; the card can do x16",
        "sees 256 MiB",
        "Resizable BAR",
        "CONFIG_UDMABUF",
        "run `park` yourself",
    ] {
        assert_contains(&findings, part);
    }
}
