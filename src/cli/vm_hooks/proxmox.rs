//! Reads a Proxmox VM's config file.

use std::path::PathBuf;

use anyhow::{Result, bail};
use percent_encoding::percent_decode_str;

use super::vm::{Order, Vm, Wish, is_uuid};
use crate::text::quote::quoted;

/// A line of the VM's notes that starts with this word asks for a disk.
pub const KEYWORD: &str = "vram-disk";

/// The sections that follow these lines are snapshots and pending changes.
fn current_lines(config: &str) -> impl Iterator<Item = &str> {
    config.lines().take_while(|line| !line.starts_with('['))
}

/// As in Proxmox, the last line with the key counts.
fn value<'a>(config: &'a str, key: &str) -> Option<&'a str> {
    let values = current_lines(config).filter_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    values.last().map(str::trim)
}

pub fn vm(id: u32, config: &str) -> Vm {
    let mut smbios = value(config, "smbios1").unwrap_or_default().split(',');
    let uuid = smbios.find_map(|field| field.strip_prefix("uuid="));
    Vm::in_proxmox(id, uuid.filter(|uuid| is_uuid(uuid)))
}

/// Whether the VM's next start resumes it. `qm unlock` takes the lock away, but leaves the state.
pub fn is_hibernated(config: &str) -> bool {
    value(config, "lock") == Some("suspended") || value(config, "vmstate").is_some()
}

pub fn order(config: &str) -> Result<Order> {
    let mut wishes = Vec::new();
    for note in notes(config).lines() {
        let words: Vec<_> = note.split_whitespace().collect();
        match &words[..] {
            [KEYWORD, name, size @ ..] if !size.is_empty() => {
                wishes.push(Wish::new(name, &size.join(" "))?);
            }
            [KEYWORD, ..] => bail!("the note {} must be like '{KEYWORD} swap 4G'", quoted(note)),
            _ => {}
        }
    }
    Ok(Order { wishes, attached: sockets_in(value(config, "args").unwrap_or_default()) })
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
