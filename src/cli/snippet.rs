//! The `snippet` subcommand: what to paste into a VM's settings.
//!
//! Only that goes to standard output. Advice goes to standard error.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::args::Target;
use super::ask::ask;
use super::output::say;
use crate::daemon::control::Request;
use crate::daemon::status::DiskStatus;
use crate::quote::{is_invisible, quoted, shown};
use crate::size::{GIB, MIB, Size};
use crate::vm_hooks::{self, Settings, Vm, Wish};

#[derive(Clone, Copy, clap::ValueEnum)]
enum FrontEnd {
    Qemu,
    Libvirt,
    Proxmox,
    CloudHypervisor,
}

#[derive(clap::Args)]
#[group(id = "snippet")]
#[command(after_help = "Examples:\n  \
    vhost-user-vram snippet qemu --memory 8G                        for the running daemon's disk\n  \
    vhost-user-vram snippet libvirt --vm web --disk swap --size 4G  for one that comes with its VM")]
pub struct Options {
    /// What runs the VM
    front_end: FrontEnd,
    /// The VM's memory, which must be shared
    #[arg(long, value_name = "SIZE", default_value = "4G")]
    memory: Size,
    /// Attach this socket, without asking a daemon
    #[arg(long, value_name = "PATH", conflicts_with_all = ["disk", "control", "vm"])]
    socket_path: Option<PathBuf>,
    /// Have a hook make the disk whenever this VM starts: a libvirt name or UUID, or a Proxmox ID
    ///
    /// --disk then names the new disk. A guest with the swap rule uses one whose name starts with
    /// "swap" as swap.
    #[arg(long, requires_all = ["size", "disk"], conflicts_with = "control")]
    vm: Option<String>,
    /// The size of that disk
    #[arg(long, requires = "vm")]
    size: Option<String>,
    #[command(flatten)]
    target: Target,
}

pub fn run(options: &Options) -> Result<()> {
    let path = std::path::absolute(socket(options)?)?;
    let socket = path.to_str().filter(|text| !text.chars().any(is_invisible));
    let socket = socket.with_context(|| format!("the path {} cannot be pasted", shown(&path)))?;
    let memory = options.memory.0;
    ensure!(
        memory > 0 && memory.is_multiple_of(MIB),
        "--memory must be a whole number of MiB, like 4G or 512M"
    );
    let wanted = options.target.disk.as_deref().zip(options.size.as_deref());
    let text = match options.front_end {
        FrontEnd::Qemu => {
            log::info!(
                "Use these in place of any other -m. If the VM has NUMA nodes, keep their \
                 memory backends and give each share=on."
            );
            format!("-m {} {}", amount(memory), qemu_flags(&path, socket, memory).join(" \\\n"))
        }
        FrontEnd::Libvirt => libvirt(socket, wanted),
        FrontEnd::Proxmox => {
            log::info!(
                "Put these in /etc/pve/qemu-server/{}.conf. --memory must be the VM's own. This \
                 has not been tried on Proxmox itself.",
                options.vm.as_deref().unwrap_or("ID")
            );
            if wanted.is_some() {
                log::info!(
                    "First copy /usr/share/vhost-user-vram/proxmox-hookscript to \
                     /var/lib/vz/snippets/vhost-user-vram."
                );
            }
            proxmox(&qemu_flags(&path, socket, memory), memory, wanted)
        }
        FrontEnd::CloudHypervisor => {
            ensure!(
                !socket.contains([',', '"']),
                "cloud-hypervisor cannot take a path with , or \""
            );
            let disk = for_shell(&format!("vhost_user=true,socket={socket}"));
            format!("--memory size={},shared=on --disk {disk}", amount(memory))
        }
    };
    say(text);
    Ok(())
}

fn socket(options: &Options) -> Result<PathBuf> {
    let Options { target, .. } = options;
    if let Some(path) = &options.socket_path {
        return Ok(path.clone());
    }
    if let (Some(vm), Some(name), Some(size)) = (&options.vm, &target.disk, &options.size) {
        let vm = match options.front_end {
            FrontEnd::Libvirt => Vm::called(vm)?,
            FrontEnd::Proxmox => {
                Vm::in_proxmox(vm.parse().ok().context("a Proxmox ID is a number")?)
            }
            _ => bail!("--vm is for libvirt and Proxmox, which have hooks"),
        };
        let settings = Settings::read(Path::new(vm_hooks::DEFAULT_FILE))?;
        return Ok(vm.sockets(&Wish::new(name, size)?, &settings).remove(0));
    }
    let mut disks: Vec<DiskStatus> = ask(&target.daemon, &Request::List {})?;
    let names = disks.iter().map(|disk| disk.name.as_str()).collect::<Vec<_>>().join(", ");
    if let Some(name) = &target.disk {
        disks.retain(|disk| disk.name == *name);
        ensure!(!disks.is_empty(), "there is no disk {} (there are: {names})", quoted(name));
    }
    ensure!(disks.len() < 2, "the daemon has several disks ({names}): name one with --disk");
    let disk = disks.pop().context("the daemon has no disk: `add` makes one")?;
    if let Some(device) = &disk.block_device {
        bail!("'{}' is a host disk: give the VM {} like any drive", disk.name, shown(&device.link));
    }
    disk.socket_path.context("the disk's socket was passed with --fd, and has no path")
}

fn amount(bytes: u64) -> String {
    if bytes.is_multiple_of(GIB) {
        format!("{}G", bytes / GIB)
    } else {
        format!("{}M", bytes / MIB)
    }
}

fn for_shell(word: &str) -> String {
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./,=:".contains(c)) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn for_xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('\'', "&apos;")
}

/// There is no flag to reconnect, since no spelling of it suits both QEMU 7.2 and 10.2.
fn qemu_flags(path: &Path, socket: &str, memory: u64) -> [String; 3] {
    // Named after the socket, so that the flags of several disks can stand side by side.
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let id = format!("vram-{}", stem.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
    let chardev = format!("socket,id={id},path={}", socket.replace(',', ",,"));
    let size = amount(memory);
    [
        format!(
            "-object memory-backend-memfd,id=mem,size={size},share=on -machine memory-backend=mem"
        ),
        format!("-chardev {}", for_shell(&chardev)),
        format!("-device vhost-user-blk-pci,chardev={id}"),
    ]
}

/// `wanted` is the name and size of a disk that the hook should make.
fn libvirt(socket: &str, wanted: Option<(&str, &str)>) -> String {
    let mut xml =
        String::from("<!-- Inside <domain>. Merge with such elements as are there. -->\n");
    if let Some((name, size)) = wanted {
        xml += &format!(
            "<metadata>\n  <vram:disks xmlns:vram='{}'>\n    \
             <vram:disk name='{name}' size='{}'/>\n  </vram:disks>\n</metadata>\n",
            vm_hooks::NAMESPACE,
            for_xml(size)
        );
    }
    xml +=
        "<memoryBacking>\n  <source type='memfd'/>\n  <access mode='shared'/>\n</memoryBacking>\n";
    xml += "<!-- Inside <devices>. Each disk needs a target of its own. -->\n";
    xml + &format!(
        "<disk type='vhostuser' device='disk' snapshot='no'>\n  <driver name='qemu' type='raw'/>\n  \
         <source type='unix' path='{}'>\n    <reconnect enabled='yes' timeout='1'/>\n  </source>\n  \
         <target dev='vdz' bus='virtio'/>\n</disk>",
        for_xml(socket)
    )
}

fn proxmox(qemu_flags: &[String], memory: u64, wanted: Option<(&str, &str)>) -> String {
    let mut lines = Vec::new();
    if let Some((name, size)) = wanted {
        lines.push(format!(
            "#{} {name} {}",
            vm_hooks::KEYWORD,
            size.replace(char::is_whitespace, "")
        ));
        lines.push("hookscript: local:snippets/vhost-user-vram".into());
    }
    lines.push(format!("memory: {}", memory / MIB));
    lines.push("numa: 0".into());
    lines.push(format!("args: {}", qemu_flags.join(" ")));
    lines.join("\n")
}
