//! The hook scripts, called as libvirt and Proxmox call them, and `snippet`.
//!
//! `libvirt` has the real libvirt call its hook.

mod proxmox;
mod saved;
mod snippets;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;

use crate::support::front::Snapshot;
use crate::support::mirror::Mirror;
use crate::support::*;

const UUID: &str = "11111111-2222-3333-4444-555555555555";
const OTHER_UUID: &str = "aaaaaaaa-2222-3333-4444-555555555555";

/// A daemon that is set up for the hooks, with a cap of 256 MiB for each VM.
pub struct Host {
    pub daemon: Daemon,
}

impl Host {
    /// `disks` is added to the daemon's config file.
    pub fn new(disks: &str) -> Self {
        let config = format!("control = 'control.sock'\n{disks}");
        let daemon = Launch::bare("--config config.toml").file("config.toml", config).start();
        let control = daemon.path("control.sock");
        let mut settings = format!("control = {control:?}\nmax-size = '256M'\ndevice = 'sim:0'\n");
        for (key, folder) in [
            ("images", "images"),
            ("managed-saves", "saves"),
            ("libvirt-domains", "domains"),
            ("libvirt-logs", "logs"),
            ("proxmox-nodes", "nodes"),
        ] {
            fs::create_dir(daemon.path(folder)).unwrap();
            settings += &format!("{key} = {:?}\n", daemon.path(folder));
        }
        fs::write(daemon.path("hooks.toml"), settings).unwrap();
        // The scripts find this in the path, in place of the installed program.
        let (binary, settings) = (daemon::binary(), daemon.path("hooks.toml"));
        let wrapper = format!("#!/bin/sh\nexec {binary:?} \"$@\" --settings {settings:?}\n");
        fs::write(daemon.path("wrapper"), wrapper).unwrap();
        // Installed by another process, so that no thread's child holds it open for writing.
        let installed = daemon.path("bin/vhost-user-vram");
        output_of(Command::new("install").arg("-D").arg(daemon.path("wrapper")).arg(installed));
        Self { daemon }
    }

    /// VMs may be saved and migrated. Their images go to the folder `images`.
    pub fn migratable() -> Self {
        let host = Self::new("");
        host.add_settings("migratable = true");
        host
    }

    fn add_settings(&self, lines: &str) {
        let path = self.daemon.path("hooks.toml");
        fs::write(&path, fs::read_to_string(&path).unwrap() + lines + "\n").unwrap();
    }

    /// How many images and notes there are.
    pub fn images(&self) -> usize {
        let files = fs::read_dir(self.daemon.path("images")).unwrap().flatten();
        files.filter(|file| file.file_name().to_string_lossy().contains(".img")).count()
    }

    /// Does what the package's timer does, and returns [`Self::images`].
    pub fn prune(&self, manager: &str) -> usize {
        let program = self.daemon.path("bin/vhost-user-vram");
        output_of(Command::new(program).args(["hook", manager, "prune"]));
        self.images()
    }

    /// What a reboot of the host does to the daemon.
    pub fn rebooted(self) -> Self {
        Self { daemon: self.daemon.finish().start() }
    }

    pub fn search_path(&self) -> String {
        format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", self.daemon.path("bin").display())
    }

    /// Returns what the script said, if it failed. It must print nothing: libvirt would read that.
    fn hook(&self, script: &str, arguments: &[&str], description: &str) -> Result<(), String> {
        fs::write(self.daemon.path("100.conf"), description).unwrap();
        let mut command = Command::new(format!("examples/hooks/{script}"));
        command.args(arguments).stdin(fs::File::open(self.daemon.path("100.conf")).unwrap());
        command.env("PATH", self.search_path()).env("PVE_CONFIG_FOLDER", self.daemon.path(""));
        let output = command.output().unwrap();
        assert_eq!(output.stdout, b"");
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8(output.stderr).unwrap())
        }
    }

    fn libvirt(&self, operation: &str, domain: &str) -> Result<(), String> {
        self.hook("libvirt", &["unused", operation, "begin", "-"], domain)
    }

    fn release(&self, reason: &str, domain: &str) {
        self.hook("libvirt", &["unused", "release", "end", reason], domain).unwrap();
    }

    /// A domain whose metadata holds `asks`, and that attaches these sockets of the daemon's
    /// folder.
    fn domain(&self, name: &str, uuid: &str, asks: &str, sockets: &[&str]) -> String {
        let disk = |socket: &&str| {
            let path = self.daemon.path(socket);
            format!("<disk type='vhostuser'><source type='unix' path='{}'/></disk>", path.display())
        };
        format!(
            "<domain><name>{name}</name><uuid>{uuid}</uuid><metadata>\
             <v:disks xmlns:v='urn:vhost-user-vram'>{asks}</v:disks></metadata>\
             <devices>{}</devices></domain>",
            sockets.iter().map(disk).collect::<String>()
        )
    }

    pub fn disks(&self) -> Vec<String> {
        let disks = self.daemon.status()["disks"].take();
        disks.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
    }
}

const SWAP: &str = "<v:disk name='swap' size='8M'/>";
const NONE: [&str; 0] = [];

/// `snippet`'s output. It names the service's folder for a disk that a hook makes.
pub fn snippet(host: &Host, words: &str) -> String {
    let mut command = Command::new(daemon::binary());
    command.arg("snippet").args(words.split_whitespace());
    command.env("VHOST_USER_VRAM_CONTROL", host.daemon.path("control.sock"));
    output_of(&mut command).replace("/run/vhost-user-vram/", host.daemon.path("").to_str().unwrap())
}

#[test]
#[ignore = "needs root, to act as another user"]
fn a_domain_gets_blank_disks_at_each_start_and_they_go_when_it_stops() {
    let host = Host::new("[defaults]\nsocket-group = '0'");
    let asks = format!("{SWAP}<v:disk name='scratch' size='4M'/>");
    let by_uuid = format!("vm-{UUID}.scratch");
    let domain =
        host.domain("web.lan", UUID, &asks, &["vm-web.lan.swap.sock", &format!("{by_uuid}.sock")]);
    let socket = host.daemon.path("vm-web.lan.swap.sock");
    // The second start finds the disks of the first, as when libvirt has missed a stop.
    for _ in 0..2 {
        host.libvirt("prepare", &domain).unwrap();
        assert_eq!(host.disks(), [&by_uuid, "vm-web.lan.swap"]);
        let mut scratch = Front::connect(&host.daemon.path(&format!("{by_uuid}.sock")));
        Model::new(4 * MIB, 0).check_all(&mut scratch);
        Model::filled(&mut scratch, 1);
    }
    let swap = host.daemon.status()["disks"][1].take();
    assert_eq!([&swap["serial"], &swap["homes"][0]["device"]], ["vram-swap", "sim:0"]);
    assert_eq!(fs::metadata(&socket).unwrap().permissions().mode() & 0o777, 0o660);
    // Its owner may have taken the metadata out meanwhile, and the daemon may have crashed.
    host.daemon.replace_child();
    let edited = format!("<domain><name>web.lan</name><uuid>{UUID}</uuid></domain>");
    host.libvirt("release", &edited).unwrap();
    assert_eq!(host.disks(), NONE);
    assert!(!socket.exists());
}

#[test]
fn a_domain_that_asks_for_what_it_may_not_have_is_told_why_and_gets_nothing() {
    let host = Host::new("");
    let disk = |name: &str, size: &str| format!("<v:disk name='{name}' size='{size}'/>");
    let nine: String = (0..9).map(|number| disk(&number.to_string(), "1M")).collect();
    let cases = [
        (disk("../../x", "8M"), "must be 1 to 15 letters"),
        (disk("other.swap", "8M"), "must be 1 to 15 letters"),
        (disk("swap", "lots"), "the size of the disk 'swap'"),
        (
            disk("swap", "200M") + &disk("b", "57M"),
            "asks for 257 MiB, and the host's max-size is 256",
        ),
        (SWAP.repeat(2), "two disks named 'swap'"),
        (nine, "asks for 9 disks"),
        ("<v:disk name='swap' size='8M' load='/x'/>".into(), "only a disk's name and size"),
        ("<v:disk name='swap'/>".into(), "has no size"),
        (disk("swop", "8M"), "/vm-web.swop.sock or "),
        // The first disk is made, and must be taken back when the second does not fit.
        (SWAP.to_owned() + &disk("big", "100M"), "disk 'vm-web.big'"),
    ];
    host.daemon.fault("sim:0", &format!("capacity={}", 64 * MIB));
    for (asks, reason) in cases {
        let domain = host.domain("web", UUID, &asks, &["vm-web.swap.sock"]);
        assert_contains(&host.libvirt("prepare", &domain).unwrap_err(), reason);
        assert_eq!(host.disks(), NONE);
    }
    // Neither another domain's socket, nor a name that imitates its UUID, nor a path as a name.
    let imitation = format!("vm-{OTHER_UUID}.swap.sock");
    for (name, socket) in
        [("web", "vm-db.swap.sock"), (OTHER_UUID, &imitation), ("a/b", "vm-a/b.swap.sock")]
    {
        let refusal = host.libvirt("prepare", &host.domain(name, UUID, SWAP, &[socket]));
        assert_contains(&refusal.unwrap_err(), &format!("vm-{UUID}.swap.sock, not"));
    }
    // A cap that cannot be read is not a missing cap.
    fs::write(host.daemon.path("hooks.toml"), "max-sise = '1M'").unwrap();
    let refusal = host.libvirt("prepare", &host.domain("web", UUID, SWAP, &[]));
    assert_contains(&refusal.unwrap_err(), "unknown field `max-sise`");
    assert_eq!(host.disks(), NONE);
}

#[test]
fn a_domain_gets_only_the_files_that_the_operator_has_allowed() {
    let host = Host::migratable();
    for file in ["images/base.raw", "data.raw", "secret.raw"] {
        fs::write(host.daemon.path(file), [7; 8192]).unwrap();
    }
    host.add_settings("bases = ['images']\nbackings = ['data.raw']");
    let ask = |key: &str, file: &str| {
        let path = host.daemon.path(file);
        let words = format!("libvirt --vm web --disk root --size 8K --{key} {}", path.display());
        let text = snippet(&host, &words);
        let disk = text.lines().find(|line| line.contains("<vram:disk ")).unwrap();
        host.libvirt("prepare", &host.domain("web", UUID, &disk.replace("vram:", "v:"), &[]))
    };
    for (key, file) in [
        ("base", "secret.raw"),
        ("base", "images/../secret.raw"),
        ("base", "images/.."),
        ("backing", "images/base.raw"),
    ] {
        assert_contains(&ask(key, file).unwrap_err(), "has neither that file nor its folder");
    }
    for (key, file) in [("base", "images/base.raw"), ("backing", "data.raw")] {
        ask(key, file).unwrap();
        let mut front = Front::connect(&host.daemon.path("vm-web.root.sock"));
        front.assert_holds(0, &[7; 8192]);
        // Without the dirty log, QEMU refuses to save or migrate the VM.
        assert_eq!(front.ask(front::message::GET_FEATURES, &[]).unwrap() & front::LOG_ALL, 0);
        host.daemon.see_off(front);
    }
}

#[test]
fn the_hooks_rules_are_read_as_the_config_is() {
    let host = Host::new("");
    let domain = host.domain("web", UUID, SWAP, &[]);
    let path = host.daemon.path("hooks.toml");
    let rules = fs::read_to_string(&path).unwrap();
    let from_windows = format!("\u{feff}{rules}compress = \"true\"\n").replace('\n', "\r\n");
    let utf16: Vec<_> = from_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(&path, utf16).unwrap();
    host.libvirt("prepare", &domain).unwrap();
    assert!(host.daemon.disk()["compression"].is_object());

    fs::write(&path, format!("compress =\u{a0}true\n{rules}")).unwrap();
    let refusal = host.libvirt("prepare", &domain).unwrap_err();
    assert_contains(&refusal, "hooks.toml: line 1 (");
    assert_contains(&refusal, "it has a no-break space");
    assert!(refusal.lines().count() == 1 && !refusal.contains("\\n"), "{refusal}");
}

#[test]
fn a_swap_disk_of_the_hooks_is_private_and_has_room_for_every_write() {
    let host = Host::new("");
    host.add_settings("compress = true\nmemory-limit = '16M'");
    let domain = host.domain("web", UUID, "<v:disk name='swap2' size='32M'/>", &[]);
    host.libvirt("prepare", &domain).unwrap();
    let disk = host.daemon.disk();
    assert!(disk["serial"] == "vram-swap2" && disk["can-run-out"] == false, "{disk}");
    let socket = host.daemon.path("vm-web.swap2.sock");
    Model::filled(&mut Front::connect(&socket), 1);
    Model::new(32 * MIB, 0).check_all(&mut Front::connect(&socket));
}

#[test]
fn a_domain_that_would_wait_for_ever_for_one_of_our_sockets_does_not_start() {
    let host = Host::new("");
    let attaching = |socket: &str| {
        host.domain("web", UUID, "", &[socket]).replace("urn:vhost-user-vram", "urn:other")
    };
    let refusal = |socket: &str| host.libvirt("prepare", &attaching(socket)).unwrap_err();
    assert_contains(&refusal("disk0.sock"), "disk0.sock, where no disk is served");
    drop(std::os::unix::net::UnixListener::bind(host.daemon.path("stale.sock")).unwrap());
    assert_contains(&refusal("stale.sock"), "where no disk is served");
    assert_contains(&refusal("vm-web.swap.sock"), "put back the <metadata>");
    host.libvirt("prepare", &attaching("elsewhere/another-programs.sock")).unwrap();

    for socket in ["disk0.sock", "vm-web.swap.sock"] {
        host.daemon.run(&format!("add --socket-path {socket} --size 1M --device ram"));
        let mut front = Front::connect(&host.daemon.path(socket));
        let model = Model::filled(&mut front, 1);
        host.libvirt("prepare", &attaching(socket)).unwrap();
        model.check_all(&mut front);
    }
}

#[test]
#[ignore = "slow"]
fn the_hook_removes_no_disk_that_is_another_domains_the_operators_or_in_use() {
    let host = Host::new("");
    host.daemon.run("add --socket-path vm-db.swap.sock --size 8M --device ram");
    let web = host.domain("web", UUID, SWAP, &[]);
    host.libvirt("prepare", &web).unwrap();
    for name in ["web", "db"] {
        let namesake = host.domain(name, OTHER_UUID, SWAP, &[]);
        assert_contains(&host.libvirt("prepare", &namesake).unwrap_err(), "already");
        host.libvirt("release", &namesake).unwrap();
    }
    let mut front = Front::connect(&host.daemon.path("vm-web.swap.sock"));
    let model = Model::filled(&mut front, 1);
    assert_contains(&host.libvirt("prepare", &web).unwrap_err(), "is in use");
    for operation in ["release", "stopped", "reconnect", "migrate", "restore", "started"] {
        host.libvirt(operation, &web).unwrap();
    }
    model.check_all(&mut front);
    assert_eq!(host.disks(), ["vm-db.swap", "vm-web.swap"]);
}

#[test]
fn with_no_daemon_or_no_program_only_a_domain_that_asks_fails_and_only_to_start() {
    let mut host = Host::new("");
    let asking = host.domain("web", UUID, SWAP, &[]);
    let plain = format!("<domain><name>plain</name><uuid>{OTHER_UUID}</uuid></domain>");
    let foreign = host.domain("other", OTHER_UUID, "", &["spdk/disk.sock"]).replace("vram", "x");
    let check = |host: &Host, reason: &str| {
        assert_contains(&host.libvirt("prepare", &asking).unwrap_err(), reason);
        host.libvirt("prepare", &plain).and(host.libvirt("prepare", &foreign)).unwrap();
        for operation in ["start", "started", "reconnect", "stopped", "release"] {
            host.libvirt(operation, &asking).and(host.libvirt(operation, &plain)).unwrap();
        }
    };
    host.daemon.stop();
    check(&host, "cannot reach the daemon");
    fs::remove_file(host.daemon.path("bin/vhost-user-vram")).unwrap();
    check(&host, "not found");
}

#[test]
#[ignore = "slow"]
fn a_kill_while_the_hook_runs_neither_stops_a_start_nor_leaves_a_disk() {
    let host = Host::new("");
    let domain = host.domain("web", UUID, &format!("{SWAP}<v:disk name='b' size='64M'/>"), &[]);
    for delay in [0, 10, 20, 40, 80] {
        for (operation, expected) in [("prepare", 2), ("release", 0)] {
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    pause(delay);
                    host.daemon.replace_child();
                });
                host.libvirt(operation, &domain).unwrap();
            });
            assert_eq!(host.disks().len(), expected, "{operation}, killed after {delay} ms");
        }
    }
}

const SCRATCH: &str = "<v:disk name='scratch' size='8M'/>";
const SOCKET: &str = "vm-web.scratch.sock";

/// Starts a guest, fills its disk, and ends its process as a save does.
fn run_and_save(host: &Host, domain: &str) -> (Snapshot, Model) {
    host.libvirt("prepare", domain).unwrap();
    let mut front = Front::connect(&host.daemon.path(SOCKET));
    Model::new(8 * MIB, 0).check_all(&mut front);
    host.daemon.run("resize --size 16M");
    let model = Model::filled(&mut front, 1);
    front.stop_rings();
    (front.snapshot(), model)
}

#[test]
fn a_saved_domain_gets_its_disk_back_and_one_that_boots_gets_it_blank() {
    let mut host = Host::migratable();
    let domain = host.domain("web", UUID, SCRATCH, &[]);
    let managed_save = host.daemon.path("saves/web.save");
    // Before libvirt 10.5 only the file of a managed save tells.
    for reason in ["saved", "-"] {
        let (guest, model) = run_and_save(&host, &domain);
        if reason == "-" {
            fs::write(&managed_save, "").unwrap();
        }
        host.release(reason, &domain);
        assert_eq!((host.disks().len(), host.images()), (0, 2));
        host = host.rebooted();
        host.libvirt("prepare", &domain).unwrap();
        host.release("failed", &domain);
        assert_eq!((host.disks().len(), host.images()), (0, 2));
        host.libvirt("prepare", &domain).unwrap();
        model.check_all(&mut guest.restore(&host.daemon.path(SOCKET)));
        let _ = fs::remove_file(&managed_save);
        host.release("shutdown", &domain);
        assert_eq!((host.disks().len(), host.images()), (0, 0));
    }
    run_and_save(&host, &domain);
    fs::write(&managed_save, "").unwrap();
    host.release("saved", &domain);
    fs::remove_file(&managed_save).unwrap();
    run_and_save(&host, &domain);
}

#[test]
fn the_operator_may_have_disks_compressed_within_a_limit_and_they_are_saved_like_others() {
    let host = Host::migratable();
    let domain = host.domain("web", UUID, "<v:disk name='scratch' size='32M'/>", &[]);
    host.add_settings("memory-limit = '16M'\nspill = 'ram'");
    assert_contains(&host.libvirt("prepare", &domain).unwrap_err(), "need compress = true");
    host.add_settings("compress = true");
    host.libvirt("prepare", &domain).unwrap();
    let mut front = Front::connect(&host.daemon.path(SOCKET));
    // These pages do not shrink, so half of them have to spill.
    let mut model = Model::compressed(32 * MIB, 1);
    model.bytes = random_bytes(1, 32 * MIB);
    front.write(0, &model.bytes).unwrap();
    assert!(host.daemon.disk()["compression"].is_object());
    assert!((1..=16 * MIB).contains(&host.daemon.held_on("sim:0")));
    assert!(host.daemon.held_on("ram") >= 16 * MIB);
    front.stop_rings();
    let guest = front.snapshot();
    drop(front);
    host.release("saved", &domain);
    host.libvirt("prepare", &domain).unwrap();
    model.check_all(&mut guest.restore(&host.daemon.path(SOCKET)));
}

#[test]
fn a_disk_that_cannot_be_saved_stays_in_the_daemon_for_its_domain() {
    let host = Host::migratable();
    let domain = host.domain("web", UUID, SCRATCH, &[]);
    let (guest, model) = run_and_save(&host, &domain);
    fs::remove_dir(host.daemon.path("images")).unwrap();
    fs::write(host.daemon.path("saves/web.save"), "").unwrap();
    host.release("saved", &domain);
    host.libvirt("prepare", &domain).unwrap();
    model.check_all(&mut guest.restore(&host.daemon.path(SOCKET)));
}

#[test]
fn the_hook_keeps_a_migrated_domains_disk_until_a_mirror_has_delivered_it() {
    // libvirt says that it has migrated, or the daemon has seen that, or a mirror has broken.
    for sign in ["migrated", "dirty log", "broken mirror"] {
        let [source, destination] = [(); 2].map(|()| Host::migratable());
        let domain = source.domain("web", UUID, SCRATCH, &[]);
        source.libvirt("prepare", &domain).and(destination.libvirt("prepare", &domain)).unwrap();
        let mut front = Front::connect(&source.daemon.path(SOCKET));
        let model = Model::filled(&mut front, 1);
        if sign == "dirty log" {
            front.begin_logging();
        } else if sign == "broken mirror" {
            Mirror::between(&source.daemon, &destination.daemon).in_step().signal(Signal::KILL);
        }
        front.stop_rings();
        let guest = front.snapshot();
        drop(front);
        let reason = if sign == "migrated" { sign } else { "-" };
        source.release(reason, &domain);
        assert_eq!(source.disks(), ["vm-web.scratch"], "{sign}");
        if sign == "broken mirror" {
            assert_contains(&source.libvirt("prepare", &domain).unwrap_err(), "run `mirror` again");
        }

        Mirror::between(&source.daemon, &destination.daemon).succeeds();
        source.release(reason, &domain);
        assert_eq!(source.disks(), NONE);
        destination.libvirt("prepare", &domain).unwrap();
        model.check_all(&mut guest.restore(&destination.daemon.path(SOCKET)));
    }
}

#[test]
fn a_proxmox_vm_gets_the_disk_that_its_snippet_asks_for() {
    let host = Host::new("");
    let config = snippet(&host, "proxmox --vm 100 --disk swap --size 8M --memory 2G");
    assert_contains(&config, "\nmemory: 2048\n");
    let config = config + "[snapshot]\n#vram-disk old 8M\n";
    let phase = |phase, config: &str| host.hook("proxmox", &["100", phase], config);
    for name in ["pre-start", "post-start", "pre-stop"] {
        phase(name, &config).unwrap();
        assert_eq!(host.disks(), ["pve-100.swap"]);
    }
    phase("post-stop", &config).unwrap();
    assert_eq!(host.disks(), NONE);
    let cloned = config.replace("pve-100", "pve-99");
    assert_contains(&phase("pre-start", &cloned).unwrap_err(), "pve-100.swap.sock, not");
    assert_contains(&phase("pre-start", "#vram-disk swap").unwrap_err(), "'vram-disk swap 4G'");
    phase("pre-start", "memory: 512").unwrap();
    assert_eq!(host.disks(), NONE);
}

#[test]
#[ignore = "needs QEMU"]
fn qemu_takes_the_snippet_through_a_shell_whatever_the_sockets_name() {
    let daemon =
        Launch::bare("--socket-path it's,$odd&.sock --control control.sock --size 8M --device ram")
            .start();
    let flags = daemon.run("snippet qemu --memory 64M");
    let line = format!(
        "echo quit | timeout 60 qemu-system-x86_64 -nodefaults -display none -S -monitor stdio {flags}"
    );
    output_of(Command::new("sh").args(["-c", &line]));
    assert_contains(&daemon.run("snippet libvirt"), "it&apos;s,$odd&amp;.sock'>");
    assert_contains(&daemon.refuses("snippet cloud-hypervisor"), "cannot take a path with ,");

    daemon.run("add --socket-path b.sock --size 8M --device ram");
    assert_contains(&daemon.refuses("snippet qemu"), "name one with --disk");
    assert_contains(&daemon.refuses("snippet qemu --disk c"), "there is no disk 'c'");
    let expected = format!(
        "--memory size=4G,shared=on --disk vhost_user=true,socket={}\n",
        daemon.path("b.sock").display()
    );
    assert_eq!(daemon.run("snippet cloud-hypervisor --disk b"), expected);
    let refusal =
        |words: &str| Launch::bare(&format!("snippet {words} --disk swap --size 1G")).fails();
    assert_contains(&refusal("qemu --vm web"), "--vm is for libvirt and Proxmox");
    assert_contains(&refusal("libvirt --vm café"), "use the domain's UUID");
}
