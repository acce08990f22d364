//! A VM, what it asks for, and the disks that it may have.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::settings::Settings;
use crate::config::DiskConfig;
use crate::store::Share;
use crate::text::quote::{quoted, shown};
use crate::text::size::Size;

const MAX_DISKS: usize = 8;
/// What is left of a serial number after `vram-`.
const MAX_NAME: usize = 15;
/// A longer name could make a socket's path too long.
const MAX_VM_NAME: usize = 48;

/// One disk that a VM asks for.
pub struct Wish {
    name: String,
    size: Size,
}

impl Wish {
    pub fn new(name: &str, size: &str) -> Result<Self> {
        ensure!(
            is_plain(name, MAX_NAME),
            "the disk name {} must be 1 to {MAX_NAME} letters, digits, '-' and '_'",
            quoted(name)
        );
        let size = size.parse().map_err(|why| anyhow!("the size of the disk '{name}': {why}"))?;
        Ok(Self { name: name.into(), size })
    }
}

/// All that is taken from a VM's description, apart from who the VM is.
pub struct Order {
    pub wishes: Vec<Wish>,
    /// The sockets that the VM's QEMU will connect to. No disk is ever made at a path from here.
    pub attached: Vec<PathBuf>,
}

fn is_plain(name: &str, longest: usize) -> bool {
    (1..=longest).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

pub(super) fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

/// What a VM is called by its manager.
pub(super) enum Name {
    Libvirt(String),
    Proxmox(u32),
}

pub struct Vm {
    pub(super) name: Name,
    /// What the daemon records with each disk, so that no other disk is ever removed for this VM.
    pub(super) owner: String,
    /// Its disks are named `PREFIX.NAME`, with any of these. No other VM has one of them.
    prefixes: Vec<String>,
}

impl Vm {
    pub(super) fn in_libvirt(name: &str, uuid: &str) -> Result<Self> {
        ensure!(is_uuid(uuid), "the domain's UUID {} is not one", quoted(uuid));
        let by_name = Self::libvirt_prefix(name).ok().filter(|_| !is_uuid(name));
        let prefixes = by_name.into_iter().chain([Self::libvirt_prefix(uuid)?]).collect();
        Ok(Self { name: Name::Libvirt(name.into()), owner: format!("libvirt:{uuid}"), prefixes })
    }

    /// A domain of which only the name, or only the UUID, is known. It can only name sockets.
    pub fn called(name_or_uuid: &str) -> Result<Self> {
        Ok(Self {
            name: Name::Libvirt(name_or_uuid.into()),
            owner: String::new(),
            prefixes: vec![Self::libvirt_prefix(name_or_uuid)?],
        })
    }

    fn libvirt_prefix(name: &str) -> Result<String> {
        ensure!(
            is_plain(&name.replace('.', "-"), MAX_VM_NAME),
            "the name {} cannot be part of a socket's: use the domain's UUID",
            quoted(name)
        );
        Ok(format!("vm-{name}"))
    }

    /// Proxmox gives a destroyed VM's ID to the next one, so only the SMBIOS `uuid` tells the two apart.
    pub fn in_proxmox(id: u32, uuid: Option<&str>) -> Self {
        let owner = match uuid {
            Some(uuid) => format!("proxmox:{id}:{}", uuid.to_ascii_lowercase()),
            None => format!("proxmox:{id}"),
        };
        Self { name: Name::Proxmox(id), owner, prefixes: vec![format!("pve-{id}")] }
    }

    /// Whether a disk with this `owner` was made for this VM. A Proxmox owner with no UUID, as the
    /// last release recorded them, counts for whichever VM has its ID.
    pub(super) fn is(&self, owner: &str) -> bool {
        owner == self.owner
            || matches!(self.name, Name::Proxmox(id) if owner == format!("proxmox:{id}"))
    }

    /// Whether a disk with this `owner` was made for this VM, or for another that had its Proxmox ID.
    pub(super) fn may_remove(&self, owner: &str) -> bool {
        self.is(owner)
            || matches!(self.name, Name::Proxmox(id) if owner.starts_with(&format!("proxmox:{id}:")))
    }

    /// Where a disk of this VM may have its socket, the usual place first.
    pub fn sockets(&self, wish: &Wish, settings: &Settings) -> Vec<PathBuf> {
        // A disk's name has no dot, so a file's name says exactly which VM and disk it is for.
        let path = |prefix| settings.socket_folder().join(format!("{prefix}.{}.sock", wish.name));
        self.prefixes.iter().map(path).collect()
    }

    /// Whether `socket` is named as one of this VM's would be.
    pub(super) fn implies(&self, socket: &Path) -> bool {
        let disk = socket.file_name().and_then(|name| name.to_str()?.strip_suffix(".sock"));
        let prefix = disk.and_then(|disk| disk.rsplit_once('.')).map(|(prefix, _)| prefix);
        self.prefixes.iter().any(|ours| Some(ours.as_str()) == prefix)
    }

    /// The settings of the disks that `order` asks for, if the VM may have them.
    pub(super) fn disks(&self, order: &Order, settings: &Settings) -> Result<Vec<DiskConfig>> {
        check_amounts(&order.wishes, settings)?;
        let mut unexplained: Vec<_> = order.attached.iter().collect();
        let mut detached = None;
        let mut disks = Vec::new();
        for wish in &order.wishes {
            let sockets = self.sockets(wish, settings);
            let attached = sockets.iter().find(|socket| order.attached.contains(socket));
            unexplained.retain(|socket| Some(*socket) != attached);
            let socket = attached.or(sockets.first()).context("the VM has no name")?;
            disks.push(disk_config(wish, socket, settings));
            if attached.is_none() {
                detached = Some((wish, sockets));
            }
        }
        // A disk that is not attached may be plugged in later, as after `virsh managedsave`. But
        // if some other socket is attached, that is likely meant for it, and QEMU would wait for it.
        if let (Some((wish, sockets)), Some(wrong)) = (detached, unexplained.first()) {
            let right: Vec<_> = sockets.iter().map(|socket| shown(socket)).collect();
            bail!(
                "the socket of the disk '{}' must be {}, not {}",
                wish.name,
                right.join(" or "),
                shown(wrong)
            );
        }
        Ok(disks)
    }
}

fn check_amounts(wishes: &[Wish], settings: &Settings) -> Result<()> {
    let count = wishes.len();
    ensure!(count <= MAX_DISKS, "it asks for {count} disks, and may have {MAX_DISKS}");
    let mut total = 0u64;
    for (index, wish) in wishes.iter().enumerate() {
        let repeated = wishes[..index].iter().any(|earlier| earlier.name == wish.name);
        ensure!(!repeated, "it asks for two disks named '{}'", wish.name);
        total = total.saturating_add(wish.size.0);
    }
    if let Some(cap) = settings.max_size {
        ensure!(total <= cap.0, "it asks for {}, and the host's max-size is {cap}", Size(total));
    }
    Ok(())
}

fn disk_config(wish: &Wish, socket: &Path, settings: &Settings) -> DiskConfig {
    let share = |device| Share { device, size: None };
    DiskConfig {
        socket_path: Some(socket.into()),
        size: Some(wish.size),
        serial: Some(format!("vram-{}", wish.name)),
        swap: wish.name.starts_with("swap"),
        compress: settings.compress,
        memory_limit: settings.memory_limit,
        spill: settings.spill.clone(),
        migratable: settings.migratable,
        device: settings.device.clone().map(share).into_iter().collect(),
        ..DiskConfig::default()
    }
}
