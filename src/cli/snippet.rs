//! The `snippet` subcommand: what to paste into a VM's settings.
//!
//! Only that goes to standard output. Advice goes to standard error.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::client::Target;
use super::output::{for_shell, is_plain};
use super::run::{cloud_hypervisor, qemu};
use super::vm_hooks::{self, HookSettings, Vm, WantedDisk};
use crate::text::quote::{is_invisible, quoted, shown};
use crate::text::size::{GIB, MIB, Size};

#[derive(Clone, Copy, clap::ValueEnum)]
enum FrontEnd {
    Qemu,
    Libvirt,
    Proxmox,
    CloudHypervisor,
    /// No front end: a script that installs the swap rule, to be run as root in a guest
    GuestSwap,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    vhost-user-vram snippet qemu --memory 8G                        for the running daemon's disk\n  \
    vhost-user-vram snippet libvirt --vm web --disk swap --size 4G  for one that comes with its VM")]
#[command(group = clap::ArgGroup::new("contents").multiple(true))]
pub struct Options {
    /// What runs the VM
    front_end: FrontEnd,
    /// The VM's memory, which must be shared
    #[arg(long, value_name = "SIZE", default_value = "4G")]
    memory: Size,
    /// The QEMU that will run the VM, like 7.2 [default: the one that is installed here]
    #[arg(long, value_name = "VERSION", value_parser = qemu::parse_version)]
    qemu_version: Option<qemu::Version>,
    /// Attach this socket, without asking a daemon
    #[arg(long, value_name = "PATH", conflicts_with_all = ["disk", "control", "vm"])]
    socket_path: Option<PathBuf>,
    /// Have a hook make the disk whenever this VM starts: a libvirt name or UUID, or a Proxmox ID
    ///
    /// --disk then names the new disk. A guest with the swap rule uses one whose name starts with
    /// "swap" as swap.
    #[arg(long, requires_all = ["contents", "disk"], conflicts_with = "control")]
    vm: Option<String>,
    /// The size of that disk
    #[arg(long, requires = "vm", group = "contents")]
    size: Option<String>,
    /// Its base image, which the hooks' settings must allow
    #[arg(long, value_name = "FILE", requires = "vm", group = "contents")]
    base: Option<String>,
    /// Its backing file, which the hooks' settings must allow
    #[arg(long, value_name = "FILE", requires = "vm", group = "contents", conflicts_with = "base")]
    backing: Option<String>,
    #[command(flatten)]
    target: Target,
}

impl Options {
    /// What the VM's description is to say of the disk that a hook makes.
    fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        let all = [("size", &self.size), ("base", &self.base), ("backing", &self.backing)];
        all.into_iter().filter_map(|(key, value)| Some((key, value.as_deref()?)))
    }
}

pub fn run(options: &Options) -> Result<String> {
    let memory = options.memory.0;
    let is_whole = memory > 0 && memory.is_multiple_of(MIB);
    ensure!(is_whole, "--memory must be a whole number of MiB, like 4G or 512M");
    Ok(match options.front_end {
        FrontEnd::Qemu => {
            let flags = qemu_flags(&socket_for_shell(options)?, options)?;
            log::info!(
                "Use these in place of any other -m. If the VM has NUMA nodes, keep their \
                 memory backends and give each share=on."
            );
            format!("-m {} {flags}", amount(memory))
        }
        FrontEnd::Libvirt => libvirt(&socket_to_paste(options)?, options),
        FrontEnd::Proxmox => proxmox(&socket_to_paste(options)?, options)?,
        FrontEnd::CloudHypervisor => {
            let disk = for_shell(&cloud_hypervisor::disk(&socket_for_shell(options)?)?)?;
            format!("--memory size={},shared=on --disk {disk}", amount(memory))
        }
        FrontEnd::GuestSwap => guest_swap(),
    })
}

/// The folder `examples/guest-swap` as one script, which unpacks and runs it.
fn guest_swap() -> String {
    macro_rules! files {
        ($($name:literal),*) => { [$(($name, include_str!(concat!("../../examples/guest-swap/", $name)))),*] };
    }
    let files = files![
        "90-vram-swap.conf",
        "90-vram-swap.initramfs",
        "90-vram-swap.rules",
        "vram-swap-hibernate.service",
        "vram-swap@.service",
        "install"
    ];
    let unpack =
        files.map(|(name, text)| format!("cat >\"$folder/{name}\" <<'END'\n{text}END\n")).concat();
    format!(
        "#!/bin/sh\nset -eu\nfolder=$(mktemp -d)\ntrap 'rm -r \"$folder\"' EXIT\n{unpack}\
         sh \"$folder/install\" </dev/null"
    )
}

fn socket_to_paste(options: &Options) -> Result<String> {
    let path = std::path::absolute(socket(options)?)?;
    let text = path.to_str().filter(|text| !text.chars().any(is_invisible));
    Ok(text.with_context(|| format!("the path {} cannot be pasted", shown(&path)))?.into())
}

fn socket_for_shell(options: &Options) -> Result<String> {
    let socket = socket_to_paste(options)?;
    if !is_plain(&socket) {
        log::info!(
            "The path needs its quotes. So paste this, or put `eval` before a command that has $(...)."
        );
    }
    Ok(socket)
}

fn socket(options: &Options) -> Result<PathBuf> {
    if let Some(path) = &options.socket_path {
        return Ok(path.clone());
    }
    if let (Some(vm), Some(name)) = (&options.vm, options.target.disk()) {
        return socket_of_hook(vm, &name, options);
    }
    let mut disks = options.target.daemon.disks()?;
    let names = disks.iter().map(|disk| &disk.name).join(", ");
    if let Some(name) = &options.target.disk() {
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

/// Where the hook of `vm` will serve the disk `name`.
fn socket_of_hook(vm: &str, name: &str, options: &Options) -> Result<PathBuf> {
    for file in options.base.iter().chain(&options.backing) {
        let is_one_word = !file.chars().any(|c| c.is_whitespace() || is_invisible(c) || c == '%');
        let can_be_pasted = is_one_word || matches!(options.front_end, FrontEnd::Libvirt);
        ensure!(
            file.starts_with('/') && can_be_pasted,
            "{} must be an absolute path, with no space or % for Proxmox",
            quoted(file)
        );
    }
    let vm = match options.front_end {
        FrontEnd::Libvirt => Vm::called(vm)?,
        FrontEnd::Proxmox => {
            Vm::in_proxmox(vm.parse().ok().context("a Proxmox ID is a number")?, None)
        }
        _ => bail!("--vm is for libvirt and Proxmox, which have hooks"),
    };
    let settings = HookSettings::read(Path::new(vm_hooks::DEFAULT_FILE))?;
    let disk = WantedDisk::new(name, options.properties())?;
    Ok(vm.sockets(&disk.name, &settings).remove(0))
}

fn amount(bytes: u64) -> String {
    let (unit, suffix) = if bytes.is_multiple_of(GIB) { (GIB, "G") } else { (MIB, "M") };
    format!("{}{suffix}", bytes / unit)
}

fn for_xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('\'', "&apos;")
}

/// The flags are one line, so that they can be pasted, or taken with `$(...)`.
fn qemu_flags(socket: &str, options: &Options) -> Result<String> {
    let version = options.qemu_version.or_else(qemu::installed_version);
    if version.is_none() {
        log::info!("No QEMU was found here. For one that is older than 9.2, give --qemu-version.");
    }
    let (memory, (id, chardev)) = (amount(options.memory.0), qemu::chardev(socket, version));
    let chardev = for_shell(&chardev)?;
    Ok(format!(
        "-object memory-backend-memfd,id=mem,size={memory},share=on -machine memory-backend=mem \
         -chardev {chardev} -device vhost-user-blk-pci,chardev={id}"
    ))
}

fn libvirt(socket: &str, options: &Options) -> String {
    let mut metadata = String::new();
    if let (Some(name), Some(_)) = (options.target.disk(), &options.vm) {
        let namespace = vm_hooks::NAMESPACE;
        let attribute = |(key, value)| format!("{key}='{}'", for_xml(value));
        let rest = options.properties().map(attribute).join(" ");
        metadata = format!(
            "<metadata>\n  <vram:disks xmlns:vram='{namespace}'>\n    \
             <vram:disk name='{name}' {rest}/>\n  </vram:disks>\n</metadata>\n"
        );
    }
    format!(
        "<!-- Inside <domain>. Merge with such elements as are there. -->\n{metadata}\
         <memoryBacking>\n  <source type='memfd'/>\n  <access mode='shared'/>\n</memoryBacking>\n\
         <!-- Inside <devices>. Each disk needs a target of its own. -->\n\
         <disk type='vhostuser' device='disk' snapshot='no'>\n  <driver name='qemu' type='raw'/>\n  \
         <source type='unix' path='{}'>\n    <reconnect enabled='yes' timeout='1'/>\n  </source>\n  \
         <target dev='vdz' bus='virtio'/>\n</disk>",
        for_xml(socket)
    )
}

fn proxmox(socket: &str, options: &Options) -> Result<String> {
    let id = options.vm.as_deref().unwrap_or("ID");
    log::info!(
        "Put these in /etc/pve/qemu-server/{id}.conf. --memory must be the VM's own. This has not \
         been tried on Proxmox itself."
    );
    log::info!(
        "A VM with hugepages or virtiofs has shared memory already. Keep its own numa line, and \
         leave -object and -machine out of args."
    );
    let mut hook = String::new();
    if let (Some(name), Some(_)) = (options.target.disk(), &options.vm) {
        log::info!(
            "First copy /usr/share/vhost-user-vram/proxmox-hookscript to \
             /var/lib/vz/snippets/vhost-user-vram."
        );
        let word = |(key, value): (&str, &str)| match key {
            "size" => value.replace(char::is_whitespace, ""),
            _ => format!("{key}={value}"),
        };
        let (keyword, rest) = (vm_hooks::KEYWORD, options.properties().map(word).join(" "));
        hook = format!("#{keyword} {name} {rest}\nhookscript: local:snippets/vhost-user-vram\n");
    }
    let memory = options.memory.0 / MIB;
    Ok(format!("{hook}memory: {memory}\nnuma: 0\nargs: {}", qemu_flags(socket, options)?))
}
