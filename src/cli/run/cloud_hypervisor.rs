//! What cloud-hypervisor's command line needs for a disk. It reconnects without being asked.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::text::quote::quoted;

/// The value of `--disk` for a socket.
pub fn disk(socket: &str) -> Result<String> {
    ensure!(!socket.contains([',', '"']), "cloud-hypervisor cannot take a path with , or \"");
    Ok(format!("vhost_user=true,socket={socket}"))
}

/// Where the values are of the last use of `option`, which may be several words.
fn values(arguments: &[String], option: &str) -> Option<Range<usize>> {
    let start = arguments.iter().rposition(|it| it == option)? + 1;
    Some(start..start + arguments[start..].iter().take_while(|it| !it.starts_with('-')).count())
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
    match values(arguments, "--memory-zone").or_else(|| values(arguments, "--memory")) {
        Some(places) => arguments[places].iter_mut().try_for_each(share)?,
        None => arguments.extend(["--memory".into(), "size=512M,shared=on".into()]),
    }
    match values(arguments, "--disk") {
        Some(places) => arguments.insert(places.end, disk(socket)?),
        None => arguments.extend(["--disk".into(), disk(socket)?]),
    }
    Ok(())
}

fn share(memory: &mut String) -> Result<()> {
    let shared = property(memory, "shared");
    if !matches!(shared, Some("on" | "true")) {
        // Sharing a file would have the guest's memory written to it, which nobody has asked for.
        let is_free = shared.is_none() && property(memory, "file").is_none();
        ensure!(
            is_free,
            "the daemon cannot reach the memory {}: give it shared=on",
            quoted(memory)
        );
        memory.push_str(",shared=on");
    }
    Ok(())
}
