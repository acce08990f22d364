//! Reads what libvirt has on a domain: its XML, its log and its managed save.

use std::io::{Read, Seek, SeekFrom};

use anyhow::{Context, Result, bail, ensure};
use roxmltree::{Document, Node};

use super::settings::Settings;
use super::vm::{Order, Vm, Wish};
use crate::sys::open_without_waiting;
use crate::text::quote::quoted;

/// Of the element in a domain's `<metadata>` that asks for disks. `examples/hooks/libvirt` has it too.
pub const NAMESPACE: &str = "urn:vhost-user-vram";
/// Only QEMU's last words follow the line of a domain's log that has the reason for its stop.
const LOG_TAIL: u64 = 64 << 10;

fn parse(xml: &str) -> Result<Document<'_>> {
    Document::parse(xml).context("the domain's XML cannot be read")
}

/// Only direct children in no namespace count, since a domain's metadata may hold anything.
fn children<'a>(parent: Node<'a, 'a>, name: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
    parent.children().filter(move |child| {
        child.tag_name().name() == name && child.tag_name().namespace().is_none()
    })
}

pub fn vm(xml: &str) -> Result<Vm> {
    let document = parse(xml)?;
    let text = |name| {
        let text = children(document.root_element(), name).next().and_then(|node| node.text());
        text.with_context(|| format!("the domain's XML has no <{name}>"))
    };
    Vm::in_libvirt(text("name")?, text("uuid")?)
}

pub fn order(xml: &str) -> Result<Order> {
    let document = parse(xml)?;
    let domain = document.root_element();
    let mut wishes = Vec::new();
    let metadata = children(domain, "metadata").flat_map(|metadata| metadata.children());
    for ours in metadata.filter(|node| node.tag_name().namespace() == Some(NAMESPACE)) {
        ensure!(ours.tag_name().name() == "disks", "its metadata must put <disk> inside <disks>");
        for disk in ours.children().filter(Node::is_element) {
            wishes.push(wish(disk)?);
        }
    }
    let disks = children(domain, "devices").flat_map(|devices| children(devices, "disk"));
    let sources = disks
        .filter(|disk| disk.attribute("type") == Some("vhostuser"))
        .flat_map(|disk| children(disk, "source"));
    let attached = sources.filter_map(|source| source.attribute("path")).map(Into::into).collect();
    Ok(Order { wishes, attached })
}

fn wish(disk: Node<'_, '_>) -> Result<Wish> {
    let element = disk.tag_name().name();
    ensure!(element == "disk", "<disks> holds only <disk>, not {}", quoted(element));
    if let Some(other) = disk.attributes().find(|it| !["name", "size"].contains(&it.name())) {
        bail!("a domain can choose only a disk's name and size, not its {}", quoted(other.name()));
    }
    let attribute = |name| disk.attribute(name).with_context(|| format!("a <disk> has no {name}"));
    Wish::new(attribute("name")?, attribute("size")?)
}

pub fn has_managed_save(name: &str, settings: &Settings) -> bool {
    settings.managed_saves.join(format!("{name}.save")).is_file()
}

/// Why the domain has stopped. libvirt logs that before it calls a hook, and tells the hook itself
/// only from version 10.5.
pub fn logged_reason(name: &str, settings: &Settings) -> Option<String> {
    let mut log = open_without_waiting(&settings.libvirt_logs.join(format!("{name}.log"))).ok()?;
    let len = log.metadata().ok()?.len();
    log.seek(SeekFrom::Start(len.saturating_sub(LOG_TAIL))).ok()?;
    let mut tail = Vec::new();
    log.take(LOG_TAIL).read_to_end(&mut tail).ok()?;
    let tail = String::from_utf8_lossy(&tail);
    let last_run = tail.rsplit(": starting up").next()?;
    let (_, reason) = last_run.rsplit_once(": shutting down, reason=")?;
    reason.lines().next().map(Into::into)
}
