//! A VM, what it asks for, and the operator's rules for the disks that it may have.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;

use crate::cli::client::SERVICE;
use crate::config::{DiskConfig, lenient, read_toml};
use crate::device::Spec;
use crate::store::Share;
use crate::text::quote::{quoted, shown};
use crate::text::size::Size;

pub const DEFAULT_FILE: &str = "/etc/vhost-user-vram/hooks.toml";
const MAX_DISKS: usize = 8;
/// What is left of a serial number after `vram-`.
const MAX_NAME: usize = 15;
/// A longer name could make a socket's path too long.
const MAX_VM_NAME: usize = 48;

/// One disk that a VM asks for.
pub struct WantedDisk {
    pub name: String,
    size: Option<Size>,
    base: Option<PathBuf>,
    backing: Option<PathBuf>,
}

impl WantedDisk {
    /// `properties` are pairs of a key and its value.
    pub fn new<'a>(
        name: &str,
        properties: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self> {
        ensure!(
            is_plain(name, MAX_NAME),
            "the disk name {} must be 1 to {MAX_NAME} letters, digits, '-' and '_'",
            quoted(name)
        );
        let mut disk = Self { name: name.into(), size: None, base: None, backing: None };
        let bad_size = |why| anyhow!("the size of the disk '{name}': {why}");
        for (key, value) in properties {
            match key {
                "size" => disk.size = Some(value.parse().map_err(bad_size)?),
                "base" => disk.base = Some(value.into()),
                "backing" => disk.backing = Some(value.into()),
                _ => bail!(
                    "a VM can choose only a disk's name and size, and its base or backing file, not its {}",
                    quoted(key)
                ),
            }
        }
        ensure!(disk.size.is_some() || disk.has_file(), "the disk '{name}' has no size");
        Ok(disk)
    }

    fn has_file(&self) -> bool {
        self.base.is_some() || self.backing.is_some()
    }

    /// Fails unless the operator has allowed the disk's file. Nothing is opened to find that out.
    fn check_file(&self, settings: &HookSettings) -> Result<()> {
        for (file, allowed, key) in [
            (&self.base, &settings.bases, "bases"),
            (&self.backing, &settings.backings, "backings"),
        ] {
            let Some(file) = file else { continue };
            let is_in = |entry: &PathBuf| {
                file == entry || (file.file_name().is_some() && file.parent() == Some(entry))
            };
            ensure!(
                allowed.iter().any(is_in),
                "it asks for {}, and the host's list of {key} has neither that file nor its folder",
                shown(file)
            );
        }
        if settings.max_size.is_some() && self.base.is_some() && self.size.is_none() {
            bail!("the disk '{}' needs a size, since the host has a max-size", self.name);
        }
        Ok(())
    }
}

/// All that is taken from a VM's description, apart from who the VM is.
pub struct Wants {
    pub disks: Vec<WantedDisk>,
    /// The sockets that the VM's QEMU will connect to. No disk is ever made at a path from here.
    pub attached: Vec<PathBuf>,
}

fn is_plain(name: &str, longest: usize) -> bool {
    (1..=longest).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

pub fn is_uuid(text: &str) -> bool {
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
}

/// What a VM is called by its manager.
pub enum Name {
    Libvirt(String),
    Proxmox(u32),
}

pub struct Vm {
    pub name: Name,
    /// What the daemon records with each disk, so that no other disk is ever removed for this VM.
    pub owner: String,
    /// Its disks are named `PREFIX.NAME`, with any of these. No other VM has one of them.
    prefixes: Vec<String>,
}

impl Vm {
    pub fn in_libvirt(name: &str, uuid: &str) -> Result<Self> {
        ensure!(is_uuid(uuid), "the domain's UUID {} is not one", quoted(uuid));
        let by_name = Self::libvirt_prefix(name).ok().filter(|_| !is_uuid(name));
        let prefixes = by_name.into_iter().chain([Self::libvirt_prefix(uuid)?]).collect();
        Ok(Self { name: Name::Libvirt(name.into()), owner: format!("libvirt:{uuid}"), prefixes })
    }

    /// A domain of which only the name, or only the UUID, is known. Good only for `sockets`.
    pub fn called(name_or_uuid: &str) -> Result<Self> {
        let prefixes = vec![Self::libvirt_prefix(name_or_uuid)?];
        Ok(Self { name: Name::Libvirt(name_or_uuid.into()), owner: String::new(), prefixes })
    }

    fn libvirt_prefix(name: &str) -> Result<String> {
        ensure!(
            is_plain(&name.replace('.', "-"), MAX_VM_NAME),
            "the name {} cannot be part of a socket's: use the domain's UUID",
            quoted(name)
        );
        Ok(format!("vm-{name}"))
    }

    /// Proxmox gives a destroyed VM's ID to the next one, so only the SMBIOS `uuid` differs.
    pub fn in_proxmox(id: u32, uuid: Option<&str>) -> Self {
        let mut owner = format!("proxmox:{id}");
        owner.extend(uuid.map(|uuid| format!(":{}", uuid.to_ascii_lowercase())));
        Self { name: Name::Proxmox(id), owner, prefixes: vec![format!("pve-{id}")] }
    }

    /// Whether a disk with this `owner` was made for this VM. A Proxmox owner with no UUID, as an
    /// earlier release recorded it, counts for whichever VM has its ID.
    pub fn is(&self, owner: &str) -> bool {
        let Name::Proxmox(id) = self.name else { return owner == self.owner };
        owner == self.owner || owner == format!("proxmox:{id}")
    }

    /// Whether a disk with this `owner` was made for this VM, or another with its Proxmox ID.
    pub fn may_remove(&self, owner: &str) -> bool {
        let Name::Proxmox(id) = self.name else { return self.is(owner) };
        self.is(owner) || owner.starts_with(&format!("proxmox:{id}:"))
    }

    /// Where a disk of this VM may have its socket, the usual place first.
    pub fn sockets(&self, disk: &str, settings: &HookSettings) -> Vec<PathBuf> {
        // A disk's name has no dot, so a file's name says exactly which VM and disk it is for.
        let path = |prefix| settings.socket_folder().join(format!("{prefix}.{disk}.sock"));
        self.prefixes.iter().map(path).collect()
    }

    /// How the names of its images start, up to the first dot.
    pub fn image_stem(&self) -> String {
        self.owner.replace(':', "-")
    }

    /// Whether `socket` is named as one of this VM's would be.
    pub fn could_own(&self, socket: &Path) -> bool {
        let disk = socket.file_name().and_then(|name| name.to_str()?.strip_suffix(".sock"));
        let prefix = disk.and_then(|disk| disk.rsplit_once('.')).map(|(prefix, _)| prefix);
        self.prefixes.iter().any(|ours| Some(ours.as_str()) == prefix)
    }

    /// The settings of the disks that the VM asks for, if it may have them.
    pub fn disks(&self, wants: &Wants, settings: &HookSettings) -> Result<Vec<DiskConfig>> {
        let count = wants.disks.len();
        ensure!(count <= MAX_DISKS, "it asks for {count} disks, and may have {MAX_DISKS}");
        if let Some(name) = wants.disks.iter().map(|disk| &disk.name).duplicates().next() {
            bail!("it asks for two disks named '{name}'");
        }
        let sizes = wants.disks.iter().filter_map(|disk| disk.size);
        let total = Size(sizes.map(|size| size.0).fold(0, u64::saturating_add));
        if let Some(cap) = settings.max_size {
            ensure!(total <= cap, "it asks for {total}, and the host's max-size is {cap}");
        }
        let share = settings.device.clone().map(Share::from);
        let mut unexplained: Vec<_> = wants.attached.iter().collect();
        let (mut disks, mut detached) = (Vec::new(), None);
        for wanted @ WantedDisk { name, size, base, backing } in &wants.disks {
            wanted.check_file(settings)?;
            let grows = settings.compress || wanted.has_file();
            let sockets = self.sockets(name, settings);
            let attached = sockets.iter().find(|socket| wants.attached.contains(socket));
            unexplained.retain(|socket| Some(*socket) != attached);
            disks.push(DiskConfig {
                socket_path: attached.or(sockets.first()).cloned(),
                size: size.map(Into::into),
                base: base.clone(),
                backing: backing.clone(),
                block_size: settings.block_size,
                serial: Some(format!("vram-{name}")),
                swap: name.starts_with("swap"),
                compress: settings.compress,
                memory_limit: settings.memory_limit.filter(|_| grows).map(Into::into),
                spill: settings.spill.clone().filter(|_| grows && backing.is_none()),
                // QEMU then refuses to save or migrate the VM, before it begins.
                migratable: settings.migratable && !wanted.has_file(),
                device: Vec::from_iter(share.clone()),
                ..DiskConfig::default()
            });
            if attached.is_none() {
                detached = Some((name, sockets.iter().map(|socket| shown(socket)).join(" or ")));
            }
        }
        // A disk that is not attached may be plugged in later, as after `virsh managedsave`. But
        // another socket that is attached is likely meant for it, and QEMU would wait for that.
        if let (Some((name, right)), Some(wrong)) = (detached, unexplained.first()) {
            bail!("the socket of the disk '{name}' must be {right}, not {}", shown(wrong));
        }
        Ok(disks)
    }
}

/// The operator's rules.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct HookSettings {
    pub control: PathBuf,
    /// The most that one VM's disks may have together.
    pub max_size: Option<Size>,
    pub device: Option<Spec>,
    pub block_size: Option<Size>,
    /// The files that a VM may name as a base, and the folders in which it may name any file.
    pub bases: Vec<PathBuf>,
    /// The same for backing files, which the VM can write.
    pub backings: Vec<PathBuf>,
    #[serde(deserialize_with = "lenient::switch")]
    pub compress: bool,
    /// The memory limit of each disk.
    pub memory_limit: Option<Size>,
    pub spill: Option<Spec>,
    /// Whether VMs may be saved and migrated with their disks.
    #[serde(deserialize_with = "lenient::switch")]
    pub migratable: bool,
    /// Where the daemon keeps the disks of saved VMs.
    pub images: PathBuf,
    /// Where libvirt keeps the memory of VMs under `virsh managedsave`.
    pub managed_saves: PathBuf,
    /// Where libvirt keeps the XML of the domains that are defined.
    pub libvirt_domains: PathBuf,
    /// Where libvirt keeps a log for each domain.
    pub libvirt_logs: PathBuf,
    /// Where Proxmox has a folder for each node of the cluster.
    pub proxmox_nodes: PathBuf,
}

impl Default for HookSettings {
    fn default() -> Self {
        Self {
            control: SERVICE.into(),
            max_size: None,
            device: None,
            block_size: None,
            bases: Vec::new(),
            backings: Vec::new(),
            compress: false,
            memory_limit: None,
            spill: None,
            migratable: false,
            images: "/var/lib/vhost-user-vram".into(),
            managed_saves: "/var/lib/libvirt/qemu/save".into(),
            libvirt_domains: "/etc/libvirt/qemu".into(),
            libvirt_logs: "/var/log/libvirt/qemu".into(),
            proxmox_nodes: "/etc/pve/nodes".into(),
        }
    }
}

impl HookSettings {
    /// A missing file means the defaults. An unreadable one does not, since it may hold a cap.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut settings: Self =
                if path.try_exists()? { read_toml(File::open(path)?)? } else { Self::default() };
            let path = std::path::absolute(path)?;
            settings.anchor(path.parent().unwrap_or(&path));
            let has_limit = settings.memory_limit.is_some() || settings.spill.is_some();
            let may_grow =
                settings.compress || !settings.bases.is_empty() || !settings.backings.is_empty();
            ensure!(may_grow || !has_limit, "memory-limit and spill need compress = true");
            Ok(settings)
        };
        read().with_context(|| format!("cannot use {}", shown(path)))
    }

    /// Makes relative paths relative to `folder`, as those of the daemon's config are.
    fn anchor(&mut self, folder: &Path) {
        let paths = [&mut self.control, &mut self.images, &mut self.proxmox_nodes];
        let libvirts = [&mut self.managed_saves, &mut self.libvirt_domains, &mut self.libvirt_logs];
        for path in itertools::chain!(paths, libvirts, &mut self.bases, &mut self.backings) {
            *path = folder.join(&path);
        }
        for device in self.device.iter_mut().chain(&mut self.spill) {
            device.anchor(folder);
        }
    }

    /// The daemon can write there, and QEMU is allowed to look there.
    pub fn socket_folder(&self) -> &Path {
        self.control.parent().unwrap_or(Path::new("/"))
    }
}
