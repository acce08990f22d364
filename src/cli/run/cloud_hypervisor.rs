//! What cloud-hypervisor's command line needs for a disk. It reconnects without being asked.

use anyhow::{Result, bail, ensure};
use itertools::Itertools;

use crate::text::quote::quoted;

/// The value of `--disk` for a socket.
pub fn disk(socket: &str) -> Result<String> {
    ensure!(!socket.contains([',', '"']), "cloud-hypervisor cannot take a path with , or \"");
    Ok(format!("vhost_user=true,socket={socket}"))
}

/// Where the values of `option` are. It may be repeated, and each use may have several.
fn values(arguments: &[String], option: &str) -> Vec<usize> {
    let is_value = |at: &usize| !arguments[*at].starts_with('-');
    let uses = arguments.iter().positions(|it| it == option);
    uses.flat_map(|at| (at + 1..arguments.len()).take_while(is_value)).collect()
}

fn property<'a>(value: &'a str, key: &str) -> Option<&'a str> {
    value.split(',').find_map(|part| part.strip_prefix(key)?.strip_prefix('='))
}

/// Adds the disk at `socket`, after any others, and shares the guest's memory.
pub fn attach(arguments: &mut Vec<String>, socket: &str) -> Result<()> {
    let split = |word: String| match word.split_once('=') {
        Some((option @ ("--memory" | "--memory-zone" | "--disk"), value)) => {
            vec![option.into(), value.into()]
        }
        _ => vec![word],
    };
    *arguments = arguments.drain(..).flat_map(split).collect();
    ensure!(
        !arguments.iter().any(|it| it.starts_with("--restore")),
        "a snapshot names its own disks: serve those with `vhost-user-vram --socket-path PATH`"
    );
    let zones = values(arguments, "--memory-zone");
    let memories = if zones.is_empty() { values(arguments, "--memory") } else { zones };
    memories.iter().try_for_each(|&at| share(&mut arguments[at]))?;
    if memories.is_empty() {
        arguments.extend(["--memory".into(), "size=512M,shared=on".into()]);
    }
    match values(arguments, "--disk").last() {
        Some(last) => arguments.insert(last + 1, disk(socket)?),
        None => arguments.extend(["--disk".into(), disk(socket)?]),
    }
    Ok(())
}

fn share(memory: &mut String) -> Result<()> {
    let shared = property(memory, "shared");
    if !matches!(shared, Some("on" | "true")) {
        // Sharing a file would have the guest's memory written to it, which nobody has asked for.
        if shared.is_some() || property(memory, "file").is_some() {
            bail!("the daemon cannot reach the memory {}: give it shared=on", quoted(memory));
        }
        memory.push_str(",shared=on");
    }
    Ok(())
}
