//! Reads what the two VM managers have on a VM: libvirt's XML and log, and Proxmox's config file.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use percent_encoding::percent_decode_str;
use roxmltree::{Document, Node};

use super::vm::{HookSettings, Vm, WantedDisk, Wants, is_uuid};
use crate::sys::open_without_waiting;
use crate::text::quote::quoted;

/// The XML namespace of the `<metadata>` that asks for disks. `examples/hooks/libvirt` has it too.
pub const NAMESPACE: &str = "urn:vhost-user-vram";
/// A line of a Proxmox VM's notes that starts with this word asks for a disk.
pub const KEYWORD: &str = "vram-disk";
/// Only QEMU's last messages follow the line of a domain's log that has the reason for its stop.
const LOG_TAIL: u64 = 64 << 10;

fn parse(xml: &str) -> Result<Document<'_>> {
    Document::parse(xml).context("the domain's XML cannot be read")
}

/// Only direct children in no namespace count, since a domain's metadata may hold anything.
fn children<'a>(parent: Node<'a, 'a>, name: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
    parent.children().filter(move |child| child.tag_name() == name.into())
}

pub fn libvirt_vm(xml: &str) -> Result<Vm> {
    let document = parse(xml)?;
    let text = |name| {
        let text = children(document.root_element(), name).next().and_then(|node| node.text());
        text.with_context(|| format!("the domain's XML has no <{name}>"))
    };
    Vm::in_libvirt(text("name")?, text("uuid")?)
}

pub fn libvirt_wants(xml: &str) -> Result<Wants> {
    let document = parse(xml)?;
    let domain = document.root_element();
    let mut wanted = Vec::new();
    let metadata = children(domain, "metadata").flat_map(|metadata| metadata.children());
    for ours in metadata.filter(|node| node.tag_name().namespace() == Some(NAMESPACE)) {
        ensure!(ours.tag_name().name() == "disks", "its metadata must put <disk> inside <disks>");
        for disk in ours.children().filter(Node::is_element) {
            wanted.push(wanted_disk(disk)?);
        }
    }
    let disks = children(domain, "devices").flat_map(|devices| children(devices, "disk"));
    let disks = disks.filter(|disk| disk.attribute("type") == Some("vhostuser"));
    let sources = disks.flat_map(|disk| children(disk, "source"));
    let attached = sources.filter_map(|source| source.attribute("path")).map(Into::into).collect();
    Ok(Wants { disks: wanted, attached })
}

fn wanted_disk(disk: Node<'_, '_>) -> Result<WantedDisk> {
    let element = disk.tag_name().name();
    ensure!(element == "disk", "<disks> holds only <disk>, not {}", quoted(element));
    let others =
        disk.attributes().filter(|it| it.name() != "name").map(|it| (it.name(), it.value()));
    WantedDisk::new(disk.attribute("name").context("a <disk> has no name")?, others)
}

/// Why the domain has stopped. libvirt logs that before it calls a hook, and tells the hook itself
/// only from version 10.5.
pub fn logged_reason(name: &str, settings: &HookSettings) -> Option<String> {
    let log = open_without_waiting(&settings.libvirt_logs.join(format!("{name}.log"))).ok()?;
    let mut tail = vec![0; LOG_TAIL as usize];
    let len = log.read_at(&mut tail, log.metadata().ok()?.len().saturating_sub(LOG_TAIL)).ok()?;
    let tail = String::from_utf8_lossy(&tail[..len]);
    let last_run = tail.rsplit(": starting up").next()?;
    last_run.rsplit_once(": shutting down, reason=")?.1.lines().next().map(Into::into)
}

/// The lines of a Proxmox config before its sections, which are snapshots and pending changes.
fn current_lines(config: &str) -> impl Iterator<Item = &str> {
    config.lines().take_while(|line| !line.starts_with('['))
}

/// As in Proxmox, the last line with the key counts.
fn value<'a>(config: &'a str, key: &str) -> Option<&'a str> {
    let values = current_lines(config).filter_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    values.last().map(str::trim)
}

pub fn proxmox_vm(id: u32, config: &str) -> Vm {
    let mut smbios = value(config, "smbios1").unwrap_or_default().split(',');
    let uuid = smbios.find_map(|field| field.strip_prefix("uuid="));
    Vm::in_proxmox(id, uuid.filter(|uuid| is_uuid(uuid)))
}

/// Whether the VM's next start resumes it. `qm unlock` takes the lock away, but leaves the state.
pub fn is_hibernated(config: &str) -> bool {
    value(config, "lock") == Some("suspended") || value(config, "vmstate").is_some()
}

pub fn proxmox_wants(config: &str) -> Result<Wants> {
    let mut wanted = Vec::new();
    for note in notes(config).lines() {
        if let [KEYWORD, words @ ..] = &note.split_whitespace().collect::<Vec<_>>()[..] {
            ensure!(words.len() > 1, "the note {} must be like '{KEYWORD} swap 4G'", quoted(note));
            // The size comes first, and may have a space before its unit.
            let size = words[1..].iter().take_while(|word| !word.contains('=')).join(" ");
            let rest = words[1..].iter().skip_while(|word| !word.contains('='));
            let rest = rest.map(|word| word.split_once('=').unwrap_or((word, "")));
            let size = Some(("size", size.as_str())).filter(|it| !it.1.is_empty());
            wanted.push(WantedDisk::new(words[0], size.into_iter().chain(rest))?);
        }
    }
    Ok(Wants { disks: wanted, attached: sockets_in(value(config, "args").unwrap_or_default()) })
}

/// Proxmox writes the notes as comments with percent escapes, and also reads them from a key.
fn notes(config: &str) -> String {
    let lines = current_lines(config)
        .filter_map(|line| line.strip_prefix('#').or(line.strip_prefix("description:")));
    lines.map(|line| percent_decode_str(line).decode_utf8_lossy() + "\n").collect()
}

/// The sockets that QEMU connects to, given these arguments.
fn sockets_in(arguments: &str) -> Vec<PathBuf> {
    let socket = |word: &String| {
        // In QEMU's options a doubled comma is a comma of the value.
        let word = word.replace(",,", "\0");
        let options: Vec<_> = word.strip_prefix("socket,")?.split(',').collect();
        let listens = options.iter().any(|it| it.starts_with("server") && *it != "server=off");
        let path = options.iter().find_map(|option| option.strip_prefix("path="))?;
        (!listens).then(|| path.replace('\0', ",").into())
    };
    shlex::split(arguments).unwrap_or_default().iter().filter_map(socket).collect()
}
