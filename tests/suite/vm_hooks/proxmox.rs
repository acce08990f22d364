//! The hookscript, with the configs and variables that Proxmox gives it.

use std::fs;
use std::process::Command;

use serde_json::json;

use super::{Host, NONE, OTHER_UUID, UUID, snippet};
use crate::support::front::Snapshot;
use crate::support::mirror::Mirror;
use crate::support::*;

const SOCKET: &str = "pve-100.scratch.sock";

fn config(host: &Host, uuid: &str) -> String {
    let lines = snippet(host, "proxmox --vm 100 --disk scratch --size 8M");
    format!("{lines}smbios1: base64=1,serial=YQ==,uuid={uuid}\n")
}

fn phase(host: &Host, phase: &str, config: &str) -> Result<(), String> {
    host.hook("proxmox", &["100", phase], config)
}

fn put_on_node(host: &Host, node: &str, config: &str) {
    let folder = host.daemon.path(&format!("nodes/{node}/qemu-server"));
    fs::create_dir_all(&folder).and(fs::write(folder.join("100.conf"), config)).unwrap();
}

/// Calls the script on a node that does not have the VM's config.
fn on_the_target(host: &Host, phase: &str, source: &str) {
    let mut script = Command::new("examples/hooks/proxmox");
    script.args(["100", phase]).env("PATH", host.search_path()).env("PVE_MIGRATED_FROM", source);
    output_of(script.env("PVE_CONFIG_FOLDER", host.daemon.path("qemu-server")));
}

/// Fills the disk, and ends the guest's process as a save does.
fn run_guest(host: &Host) -> (Snapshot, Model) {
    let mut front = Front::connect(&host.daemon.path(SOCKET));
    let model = Model::filled(&mut front, 1);
    front.stop_rings();
    (front.snapshot(), model)
}

fn assert_is_blank(host: &Host) {
    Model::new(8 * MIB, 0).check_all(&mut Front::connect(&host.daemon.path(SOCKET)));
}

#[test]
fn notes_are_read_as_proxmox_reads_them() {
    let host = Host::new("");
    let config = config(&host, UUID);
    for note in [
        "#vram-disk scratch 8M%0D",
        "#Owner%3A Zo%C3%A9%0D\n#vram-disk%C2%A0scratch%098 MiB%0D\n#100%",
        "\u{feff}#vram-disk scratch 8M\r",
        "description: Web server%0Avram-disk scratch 8M",
    ] {
        let config = config.replace("#vram-disk scratch 8M", note);
        phase(&host, "pre-start", &config).unwrap();
        assert_eq!(host.daemon.disk()["size"], 8 * MIB, "{note}");
        phase(&host, "post-stop", &config).unwrap();
    }
}

#[test]
fn a_vm_whose_notes_were_rewritten_is_told_so_and_gets_no_leftover_disk() {
    let host = Host::new("");
    let config = config(&host, UUID);
    let rewritten = config.replace("#vram-disk scratch 8M", "#Managed by Terraform.");
    for _ in 0..2 {
        let refusal = phase(&host, "pre-start", &rewritten).unwrap_err();
        assert_contains(&refusal, "pve-100.scratch.sock, but does not ask for that disk");
        assert_contains(&refusal, "a tool that rewrites notes");
        phase(&host, "pre-start", &config).unwrap();
    }
}

#[test]
fn a_migrations_target_reads_the_config_from_the_source_and_keeps_the_mirrors_copy() {
    let [source, target] = [(); 2].map(|()| Host::migratable());
    put_on_node(&target, "one", &config(&target, UUID));
    on_the_target(&target, "pre-start", "one");
    assert_eq!(target.disks(), ["pve-100.scratch"]);
    // The migration has failed.
    on_the_target(&target, "post-stop", "");
    assert_eq!(target.disks(), NONE);

    phase(&source, "pre-start", &config(&source, UUID)).unwrap();
    let (guest, model) = run_guest(&source);
    on_the_target(&target, "pre-start", "one");
    Mirror::between(&source.daemon, &target.daemon).succeeds();
    on_the_target(&target, "pre-start", "one");
    model.check_all(&mut guest.restore(&target.daemon.path(SOCKET)));
}

#[test]
fn a_vm_that_hibernates_gets_its_disk_back_and_one_that_is_destroyed_leaves_no_image() {
    let mut host = Host::migratable();
    let running = config(&host, UUID);
    let hibernated = format!("{running}lock: suspended\nvmstate: local:100/state.raw\n");
    phase(&host, "pre-start", &running).unwrap();
    let (guest, model) = run_guest(&host);
    put_on_node(&host, "one", &hibernated);
    phase(&host, "post-stop", &hibernated).unwrap();
    assert_eq!((host.disks().len(), host.images()), (0, 2));
    host = host.rebooted();
    phase(&host, "pre-start", &hibernated).unwrap();
    model.check_all(&mut guest.restore(&host.daemon.path(SOCKET)));
    // A snapshot's state is not the VM's.
    phase(&host, "post-stop", &format!("{running}[old]\nvmstate: local:100/old.raw\n")).unwrap();
    assert_eq!((host.disks().len(), host.images()), (0, 0));

    for successor in [Some(config(&host, OTHER_UUID)), None] {
        put_on_node(&host, "one", &hibernated);
        phase(&host, "pre-start", &running).unwrap();
        run_guest(&host);
        phase(&host, "post-stop", &hibernated).unwrap();
        // While the cluster's file system is not mounted, no VM counts as destroyed.
        fs::remove_dir_all(host.daemon.path("nodes")).unwrap();
        phase(&host, "post-stop", "").unwrap();
        assert_eq!(host.images(), 2);
        fs::create_dir(host.daemon.path("nodes")).unwrap();
        successor.inspect(|config| put_on_node(&host, "two", config));
        assert_eq!(host.prune("proxmox"), 0);
    }
}

#[test]
fn a_later_vm_with_the_same_id_inherits_no_disk() {
    let host = Host::migratable();
    for later in ["", "lock: suspended\n"] {
        // No hook runs when this one migrates away.
        phase(&host, "pre-start", &config(&host, UUID)).unwrap();
        run_guest(&host);
        phase(&host, "pre-start", &(config(&host, OTHER_UUID) + later)).unwrap();
        assert_is_blank(&host);
    }
}

#[test]
fn a_disk_whose_owner_has_no_uuid_is_still_found() {
    let host = Host::migratable();
    let config = config(&host, UUID);
    let add = |socket: &str, owner: &str| {
        let disk = json!({"socket-path": host.daemon.path(socket), "size": "8M", "device": "ram", "migratable": true});
        let always = json!({"command": "hand-over", "disk": socket.strip_suffix(".sock"), "action": "always"});
        for request in [json!({"command": "add", "disk": disk, "owner": owner}), always] {
            let reply = host.daemon.send(&request.to_string()).last().unwrap();
            assert!(reply["error"].is_null(), "{reply}");
        }
    };
    add("pve-1000.scratch.sock", "proxmox:1000");
    add(SOCKET, "proxmox:100");
    let (guest, model) = run_guest(&host);
    let hibernated = format!("{config}lock: suspended\n");
    put_on_node(&host, "one", &hibernated);
    phase(&host, "post-stop", &hibernated).unwrap();
    assert_eq!(host.disks(), ["pve-1000.scratch"]);
    phase(&host, "pre-start", &hibernated).unwrap();
    model.check_all(&mut guest.restore(&host.daemon.path(SOCKET)));
    phase(&host, "post-stop", &config).unwrap();

    add(SOCKET, "proxmox:100");
    run_guest(&host);
    phase(&host, "pre-start", &config).unwrap();
    assert_is_blank(&host);
}
