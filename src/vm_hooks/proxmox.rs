//! Reads a Proxmox VM's config file.

use anyhow::{Result, bail};

use super::vm::{Order, Wish};
use crate::quote::quoted;

/// A line of the VM's notes that starts with this word asks for a disk.
pub const KEYWORD: &str = "vram-disk";

pub fn order(config: &str) -> Result<Order> {
    let mut order = Order { wishes: Vec::new(), attached: Vec::new() };
    // The sections that follow are snapshots and pending changes.
    for line in config.lines().take_while(|line| !line.starts_with('[')) {
        // Proxmox keeps the notes as comments.
        if let Some(note) = line.strip_prefix('#') {
            match note.split_whitespace().collect::<Vec<_>>()[..] {
                [KEYWORD, name, size] => order.wishes.push(Wish::new(name, size)?),
                [KEYWORD, ..] => {
                    bail!("the note {} must be like '{KEYWORD} swap 4G'", quoted(note))
                }
                _ => {}
            }
        } else if let Some(arguments) = line.strip_prefix("args:") {
            let words = arguments.split_whitespace().map(|word| word.trim_matches(['\'', '"']));
            let sockets = words.filter(|word| word.starts_with("socket,"));
            let options = sockets.flat_map(|socket| socket.split(','));
            let paths = options.filter_map(|option| option.strip_prefix("path="));
            order.attached.extend(paths.map(Into::into));
        }
    }
    Ok(order)
}
