//! What QEMU's command line needs for a disk.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde_json::Value;

use crate::text::quote::quoted;

/// Major and minor.
pub type Version = (u32, u32);

pub fn parse_version(text: &str) -> Result<Version> {
    let numbers = text.split(|c: char| !c.is_ascii_digit());
    numbers.map_while(|it| it.parse().ok()).next_tuple().context("write it like 7.2 or 10.0")
}

pub fn version_of(program: &str) -> Option<Version> {
    let output = Command::new(program).arg("--version").output().ok()?;
    parse_version(String::from_utf8_lossy(&output.stdout).split_once("version ")?.1).ok()
}

pub fn installed_version() -> Option<Version> {
    let usual = format!("qemu-system-{}", std::env::consts::ARCH);
    // Red Hat's distributions have only the second.
    [&usual, "/usr/libexec/qemu-kvm"].into_iter().find_map(version_of)
}

/// The id and the value of `-chardev` for a socket.
pub fn chardev(socket: &str, version: Option<Version>) -> (String, String) {
    // Named after the socket, so that the flags of several disks can stand side by side.
    let stem = Path::new(socket).file_stem().unwrap_or_default().to_string_lossy();
    let id = format!("vram-{}", stem.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
    // No spelling suits every QEMU: 9.2 added `reconnect-ms`, and 10.2 removed `reconnect`.
    let is_old = version.is_some_and(|version| version < (9, 2));
    let reconnect = if is_old { "reconnect=1" } else { "reconnect-ms=200" };
    let value = format!("socket,id={id},path={},{reconnect}", socket.replace(',', ",,"));
    (id, value)
}

/// The values of each use of the option `name`, which may have one dash or two.
fn values<'a>(arguments: &'a [String], name: &'a str) -> impl Iterator<Item = &'a str> {
    let is_it = move |word: &str| word.strip_prefix("--").or(word.strip_prefix('-')) == Some(name);
    arguments.windows(2).filter(move |pair| is_it(&pair[0])).map(|pair| pair[1].as_str())
}

/// The properties in an option's value, as a list or as JSON. A first word without `=` is the
/// property `implied`, and any other is a switch that is on.
fn properties(value: &str, implied: &str) -> HashMap<String, String> {
    if let Ok(Value::Object(object)) = serde_json::from_str(value) {
        let text = |value: Value| value.as_str().map_or(value.to_string(), String::from);
        return object.into_iter().map(|(key, value)| (key, text(value))).collect();
    }
    let property = |(index, part): (usize, &str)| {
        let (key, value) =
            part.split_once('=').unwrap_or(if index == 0 { (implied, part) } else { (part, "on") });
        (key.into(), value.replace('\0', ",,"))
    };
    value.replace(",,", "\0").split(',').enumerate().map(property).collect()
}

/// The properties of an option whose uses add up.
fn merged(arguments: &[String], names: &[&str], implied: &str) -> HashMap<String, String> {
    let all = names.iter().flat_map(|name| values(arguments, name));
    all.flat_map(|value| properties(value, implied)).collect()
}

/// Adds the disk at `socket`, which has so many `queues`, and shares the guest's memory.
pub fn attach(program: &str, arguments: &mut Vec<String>, socket: &str, queues: u16) -> Result<()> {
    let machine = merged(arguments, &["machine", "M"], "type");
    share_memory(arguments, &machine)?;
    let (id, chardev) = chardev(socket, version_of(program));
    let is_microvm = machine.get("type").is_some_and(|it| it == "microvm");
    let mut device = format!("vhost-user-blk{},chardev={id}", if is_microvm { "" } else { "-pci" });
    // QEMU asks for a queue for each vCPU, and fails if there are fewer.
    let smp = merged(arguments, &["smp"], "cpus");
    let count = |key: &str| smp.get(key)?.parse::<u32>().ok();
    let levels = ["sockets", "dies", "clusters", "modules", "cores", "threads"];
    let cpus =
        count("cpus").unwrap_or(levels.into_iter().filter_map(count).fold(1, u32::saturating_mul));
    if cpus > queues.into() {
        device += &format!(",num-queues={queues}");
    }
    arguments.extend(["-chardev".into(), chardev, "-device".into(), device]);
    Ok(())
}

fn share_memory(arguments: &mut Vec<String>, machine: &HashMap<String, String>) -> Result<()> {
    for object in values(arguments, "object").map(|value| properties(value, "qom-type")) {
        let kind = object.get("qom-type").and_then(|it| it.strip_prefix("memory-backend-"));
        let share =
            object.get("share").map(|it| matches!(it.as_str(), "on" | "yes" | "true" | "y"));
        let id = quoted(object.get("id").map_or("", String::as_str));
        match (kind, share) {
            (Some("ram"), _) => bail!(
                "the daemon cannot reach the memory backend {id}: make it memory-backend-memfd, \
                 with share=on"
            ),
            (Some("memfd" | "shm" | "file"), Some(false)) | (Some("file"), None) => {
                bail!("the daemon cannot reach the memory backend {id}: give it share=on")
            }
            _ => {}
        }
    }
    let nodes = values(arguments, "numa").map(|value| properties(value, "type"));
    let nodes = nodes.filter(|it| it.get("type").is_some_and(|it| it == "node")).collect_vec();
    if machine.contains_key("memory-backend") || nodes.iter().any(|it| it.contains_key("memdev")) {
        return Ok(());
    }
    let cure = "add -object memory-backend-memfd,id=mem,size=SIZE,share=on";
    ensure!(nodes.is_empty(), "NUMA nodes need shared memory: for each, {cure} and memdev=mem");
    ensure!(
        values(arguments, "readconfig").next().is_none(),
        "the memory of -readconfig cannot be seen: {cure} -machine memory-backend=mem"
    );

    let given = merged(arguments, &["m"], "size");
    let size = given.get("size").or(machine.get("memory.size")).map_or("128M", String::as_str);
    // Only for -m is a bare number in MiB.
    let is_bare = given.contains_key("size") && size.ends_with(|c: char| c.is_ascii_digit());
    let common = format!("id=vram-memory,size={size}{},share=on", if is_bare { "M" } else { "" });
    let mut backend = format!("memory-backend-memfd,{common}");
    if let Some(at) = arguments.iter().position(|it| it == "-mem-path" || it == "--mem-path") {
        let path = arguments.drain(at..(at + 2).min(arguments.len())).nth(1).unwrap_or_default();
        // Sharing a file would have the guest's memory written to it, which nobody has asked for.
        let file_system = rustix::fs::statfs(&path).map(|it| it.f_type);
        ensure!(
            Path::new(&path).is_dir()
                && matches!(file_system, Ok(libc::HUGETLBFS_MAGIC | libc::TMPFS_MAGIC)),
            "-mem-path is no folder of huge pages or on tmpfs: leave it out"
        );
        backend = format!("memory-backend-file,{common},mem-path={}", path.replace(',', ",,"));
    }
    arguments.extend(["-object".into(), backend]);
    arguments.extend(["-machine".into(), "memory-backend=vram-memory".into()]);
    Ok(())
}
