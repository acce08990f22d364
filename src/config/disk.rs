//! The settings of one disk, as the user has typed them, and the rules that they must follow.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::lenient;
use crate::device::{Engine, Spec, catalog};
use crate::disk::Poll;
use crate::export::blk::{MAX_QUEUES, SERIAL_LEN};
use crate::store::{MIN_MEMORY_LIMIT, Share, StoreConfig};
use crate::sys::file::folder_of;
use crate::sys::host::{self, CpuList};
use crate::sys::{folders, socket};
use crate::text::amount::Amount;
use crate::text::quote::{quoted, shown};
use crate::text::size::{GIB, KIB, Size};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum PinMode {
    /// Let devices copy straight to and from guest memory that is in use
    #[default]
    Auto,
    /// Copy everything through a small buffer
    Never,
}

#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[command(next_help_heading = "Disk")]
pub struct DiskConfig {
    /// Where to listen for the front end [default: NAME.sock, beside the control socket]
    #[arg(long, value_name = "PATH")]
    pub socket_path: Option<PathBuf>,
    /// Serve a block device on this host through ublk, in place of a socket
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch", skip_serializing_if = "std::ops::Not::not")]
    pub ublk: bool,
    /// Let this group connect too, such as QEMU's
    #[arg(long, value_name = "GROUP")]
    pub socket_group: Option<String>,
    /// What control commands call the disk [default: the socket's name, or else disk or swap]
    #[arg(long, visible_alias = "disk")]
    #[serde(alias = "disk")]
    pub name: Option<String>,
    /// Like 4G, 512M, or 25% of the card [default: the shares' sum, the loaded image's size, or 2G]
    #[arg(long)]
    pub size: Option<Amount>,
    /// Make it a guest's swap: it gets the swap serial, is private, and has room for every write
    ///
    /// A disk that is named swap, or whose serial starts with vram-swap, is such a disk too.
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch", skip_serializing_if = "std::ops::Not::not")]
    pub swap: bool,
    /// Where the disk lives; repeat it to stripe [default: auto]
    ///
    /// auto, ram, file:DIR, a PCI address, or cuda, vulkan, hsa, opencl, opencl-svm or opencl-map
    /// with an index or address, like cuda:0. Add a share for unequal cards: cuda:0=6G.
    #[arg(long, value_name = "SPEC")]
    #[serde(deserialize_with = "lenient::one_or_many")]
    pub device: Vec<Share>,
    /// How much goes to one device before the next
    #[arg(long, value_name = "SIZE", default_value = "512K")]
    pub stripe_size: Size,
    /// The most queues to offer; only those in use cost anything
    #[arg(long, value_name = "N", default_value_t = MAX_QUEUES)]
    #[serde(deserialize_with = "lenient::number")]
    pub num_queues: u16,
    /// The logical block size; SeaBIOS boots only from 512 [default: 512, or a saved image's]
    #[arg(long, value_name = "512|4096")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_size: Option<Size>,
    /// The serial number that the guest sees [default: vram-NAME; vram-swap with --swap]
    #[arg(long, value_name = "TEXT")]
    pub serial: Option<String>,
    /// Refuse writes
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch")]
    pub read_only: bool,
    /// How devices move data
    #[arg(long, value_enum, default_value_t)]
    pub engine: Engine,
    /// Whether to pin guest memory
    #[arg(long, value_enum, default_value_t)]
    pub pin: PinMode,
    /// The most guest memory to pin
    #[arg(long, value_name = "SIZE", default_value = "8G")]
    pub pin_limit: Size,
    /// Take memory as it is written, and return it once discarded
    ///
    /// With --compress, which does that anyway, it means that no room is set aside in the spill.
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch")]
    pub thin: bool,
    /// Store pages compressed, and take memory as they need it
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch", skip_serializing_if = "std::ops::Not::not")]
    pub compress: bool,
    /// How long a compressed page lies unread before zstd recompresses it; 0 is never
    /// [default: 60]
    #[arg(long, value_name = "SECONDS")]
    #[serde(
        deserialize_with = "lenient::optional_number",
        skip_serializing_if = "Option::is_none"
    )]
    pub recompress_after: Option<u32>,

    /// The most memory that a thin or compressed disk, or a cache, takes on its devices
    /// [default: none; for a cache, a quarter of the devices' memory]
    #[arg(long, value_name = "SIZE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_limit: Option<Amount>,
    /// Where a thin or compressed disk grows past its limit or a full device, like ram or file:DIR
    /// [default: none; for swap, the daemon's state folder]
    #[arg(long, value_name = "SPEC")]
    pub spill: Option<Spec>,
    /// Keep the disk in this raw file or block device, with a write-through cache on the devices
    #[arg(long, value_name = "FILE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backing: Option<PathBuf>,
    /// Serve this raw or qcow2 image, which is never changed, and keep the writes on the devices
    #[arg(long, value_name = "FILE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<PathBuf>,
    /// Let a qcow2 image name backing files outside its own folder
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch", skip_serializing_if = "std::ops::Not::not")]
    pub trust_backing_names: bool,
    /// Start from a copy of this raw or qcow2 image; a pipe needs --size
    #[arg(long, value_name = "FILE")]
    pub load: Option<PathBuf>,
    /// Take the image as it is, even if it looks like qcow2, gzip or another format
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch", skip_serializing_if = "std::ops::Not::not")]
    pub assume_raw: bool,
    /// Write a raw image when the daemon stops, and start from it if it exists
    #[arg(long, value_name = "FILE")]
    pub save_on_exit: Option<PathBuf>,
    /// Blank the disk whenever its front end leaves
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch")]
    pub wipe_on_disconnect: bool,
    /// Let the VM be saved and migrated; the disk follows by --save-on-exit or `mirror`
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch", skip_serializing_if = "std::ops::Not::not")]
    pub migratable: bool,
    /// Requests a second; 0 is no limit
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[serde(deserialize_with = "lenient::number")]
    pub max_iops: u64,
    /// Bytes a second; 0 is no limit
    #[arg(long, value_name = "SIZE", default_value = "0")]
    pub max_bandwidth: Size,
    /// Pin queue threads to these CPUs in turn, like 2-5,8 [default: the GPU's NUMA node]
    #[arg(long, value_name = "LIST")]
    pub cpus: Option<CpuList>,
    /// How long a queue watches an empty ring, at the cost of a core, like 2ms or always
    /// [default: 100us while requests come close together, else not at all]
    #[arg(long, value_name = "TIME|always")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub poll: Option<Poll>,
}

/// The flags' defaults.
impl Default for DiskConfig {
    fn default() -> Self {
        // Each disk of a config file starts from this, and building the parser is slow.
        static DEFAULT: LazyLock<DiskConfig> = LazyLock::new(|| {
            use clap::{Args, FromArgMatches};
            let no_flags = DiskConfig::augment_args(clap::Command::new("")).get_matches_from([""]);
            DiskConfig::from_arg_matches(&no_flags).expect("every flag is optional")
        });
        DEFAULT.clone()
    }
}

/// The guest's swap rule (`examples/guest-swap`) takes each disk whose serial starts with this.
const SWAP_SERIAL: &str = "vram-swap";
/// A name may be taken from a socket's path, which can be this long.
const LONGEST_NAME: usize = 107;
/// Up to this size, a bare number is more likely to mean megabytes or gigabytes than bytes.
const TINY: Size = Size(128 * KIB);

pub fn fit_for_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

/// A long name's serial ends in a checksum, so that names which begin alike get distinct serials.
fn serial_for(name: &str) -> String {
    let whole = format!("vram-{name}");
    if whole.len() <= SERIAL_LEN {
        return whole;
    }
    format!("{whole:.11}-{:08x}", crc32fast::hash(name.as_bytes()))
}

/// Whether a disk's name or serial makes it a swap disk, without `--swap`.
pub fn is_named_as_swap(name: &str, serial: &str, has_image: bool) -> bool {
    // A name like "swapfiles" gets the swap serial by accident. If such a disk has an image, its
    // data is meant to last, and must not be wiped for the next guest.
    let is_another_word =
        name.strip_prefix("swap").is_some_and(|rest| rest.starts_with(char::is_alphabetic));
    name == "swap" || (serial.starts_with(SWAP_SERIAL) && !(is_another_word && has_image))
}

/// Whether `path` lies directly in a folder like /tmp.
fn is_in_public_folder(path: &Path) -> bool {
    let sticky_and_open = libc::S_ISVTX | libc::S_IWOTH;
    folder_of(path).metadata().is_ok_and(|it| it.mode() & sticky_and_open == sticky_and_open)
}

impl DiskConfig {
    pub fn name(&self) -> String {
        match (&self.name, self.socket_path.as_deref().and_then(Path::file_stem)) {
            (Some(name), _) => name.clone(),
            (None, Some(stem)) => stem.to_string_lossy().replace(|c| !fit_for_name(c), "_"),
            (None, None) => "disk".into(),
        }
    }

    /// For a disk that has neither a name nor a socket.
    pub fn default_name(&self) -> &'static str {
        if self.swap { "swap" } else { "disk" }
    }

    pub fn serial(&self) -> String {
        let by_name = serial_for(&self.name());
        let needs_swap_serial = self.swap && !by_name.starts_with(SWAP_SERIAL);
        self.serial.clone().unwrap_or(if needs_swap_serial { SWAP_SERIAL.into() } else { by_name })
    }

    pub fn is_swap(&self) -> bool {
        let has_image = self.image().is_some() || self.save_on_exit.is_some();
        self.swap || is_named_as_swap(&self.name(), &self.serial(), has_image)
    }

    /// The devices to stripe over, with the default filled in.
    pub fn shares(&self) -> Vec<Share> {
        if self.device.is_empty() { vec![Spec::Auto.into()] } else { self.device.clone() }
    }

    /// All devices that the settings name, the spill among them.
    pub fn devices(&self) -> impl Iterator<Item = &Spec> {
        self.device.iter().map(|share| &share.device).chain(&self.spill)
    }

    /// The file of `--load`, `--base` or `--backing`. A disk has at most one of those.
    pub fn image(&self) -> Option<&Path> {
        self.load.as_deref().or(self.base.as_deref()).or(self.backing.as_deref())
    }

    /// The image, unless it is also the file of `--save-on-exit`, which is the daemon's own and
    /// need not exist yet.
    pub fn required_image(&self) -> Option<&Path> {
        self.image().filter(|&path| Some(path) != self.save_on_exit.as_deref())
    }

    /// Whether the disk is served from a base or a backing file, through a cache.
    pub fn is_cached(&self) -> bool {
        self.base.is_some() || self.backing.is_some()
    }

    pub fn writes_backing_file(&self) -> bool {
        self.backing.is_some() && !self.read_only
    }

    /// Whether the disk takes memory as it is needed.
    pub fn grows(&self) -> bool {
        self.thin || self.compress || self.is_cached()
    }

    /// `None` also for a percentage, until [`Self::in_bytes`].
    pub fn size(&self) -> Option<Size> {
        self.size?.bytes()
    }

    /// `None` also for a percentage, like [`Self::size`].
    pub fn memory_limit(&self) -> Option<Size> {
        self.memory_limit?.bytes()
    }

    /// The same settings without percentages. Looking those up starts the devices' drivers.
    pub fn in_bytes(&self) -> Result<Self> {
        let total = || catalog::total_memory(self.shares().iter().map(|share| &share.device));
        let in_bytes = |amount: Amount| amount.of(total).map(Amount::Bytes);
        let size = self.size.map(in_bytes).transpose()?;
        let memory_limit = self.memory_limit.map(in_bytes).transpose()?;
        Ok(Self { size, memory_limit, ..self.clone() })
    }

    /// Gives a VM's disk that has no socket one that is named after it, beside the `control` socket
    /// or else in the user's runtime folder.
    pub fn choose_socket(&mut self, control: Option<&Path>) -> Result<()> {
        if self.socket_path.is_some() || self.ublk {
            return Ok(());
        }
        let name = self.name.clone().unwrap_or(self.default_name().into());
        self.name = Some(name.clone());
        self.validate()?;
        ensure!(
            name != "control" && !name.starts_with("control-"),
            "the name '{name}' is that of a control socket: choose another, or give --socket-path"
        );
        let folder =
            control.map_or_else(folders::create_for_sockets, |it| Ok(folder_of(it).into()))?;
        self.socket_path = Some(folder.join(format!("{name}.sock")));
        Ok(())
    }

    pub fn block_size(&self) -> u64 {
        self.block_size.map_or(512, |size| size.0)
    }

    pub fn is_sized_by_shares(&self) -> bool {
        self.shares().iter().all(|share| share.size.is_some())
    }

    /// The store that these settings ask for, when it starts from an image of `image_len` bytes.
    pub fn store_config(&self, image_len: Option<u64>, parked_on: Option<Spec>) -> StoreConfig {
        let size = match self.size() {
            Some(Size(bytes)) => Some(bytes),
            None if self.is_sized_by_shares() => None,
            None => image_len.map(|len| len.next_multiple_of(self.block_size())),
        };
        let spills_to_file = matches!(self.spill, Some(Spec::File(_)));
        let asks_for_room = (self.compress || self.base.is_some()) && !self.thin;
        StoreConfig {
            size,
            shares: self.shares(),
            block_size: self.block_size(),
            stripe_size: self.stripe_size.0,
            thin: self.thin,
            memory_limit: self.memory_limit().map(|limit| limit.0),
            spill: self.spill.clone(),
            preallocates: self.is_swap() || (spills_to_file && asks_for_room),
            compresses: self.compress,
            recompress_after: self.recompress_after.map(u64::from),
            engine: self.engine,
            parked_on,
        }
    }

    /// Makes relative paths relative to `folder`.
    pub fn anchor(&mut self, folder: &Path) {
        let images = [&mut self.load, &mut self.save_on_exit, &mut self.base, &mut self.backing];
        for path in images.into_iter().chain([&mut self.socket_path]) {
            *path = path.take().map(|path| folder.join(path));
        }
        for spec in self.device.iter_mut().map(|share| &mut share.device).chain(&mut self.spill) {
            spec.anchor(folder);
        }
    }

    pub fn validate(&self) -> Result<()> {
        let name = self.name();
        let (len, unfit) = (name.len(), name.chars().find(|&c| !fit_for_name(c)));
        let name = quoted(&name);
        if let Some(c) = unfit.map(|c| quoted(&c.to_string())) {
            let cure = "use only a to z, A to Z, digits, '-', '_' and '.'";
            bail!("the name {name} has {c} in it: {cure}");
        }
        ensure!(
            (1..=LONGEST_NAME).contains(&len),
            "the name {name} must have 1 to {LONGEST_NAME} characters, not {len}"
        );
        let serial = self.serial();
        ensure!(
            serial.len() <= SERIAL_LEN && serial.bytes().all(|byte| (b' '..=b'~').contains(&byte)),
            "the serial {} must be at most {SERIAL_LEN} printable ASCII characters",
            quoted(&serial)
        );
        ensure!(matches!(self.block_size(), 512 | 4096), "the block size must be 512 or 4096");
        let (queues, stripe) = (self.num_queues, self.stripe_size);
        ensure!(matches!(queues, 1..=MAX_QUEUES), "the number of queues must be 1 to {MAX_QUEUES}");
        ensure!(
            stripe.0.is_power_of_two() && (4 * KIB..=GIB).contains(&stripe.0),
            "the stripe size must be a power of two from 4K to 1G, not {stripe}"
        );
        ensure!(self.device.len() <= 64, "a disk has at most 64 devices");
        self.validate_file()?;
        ensure!(
            self.compress || self.recompress_after.is_none(),
            "--recompress-after needs --compress"
        );
        let grows = self.grows();
        ensure!(grows || self.spill.is_none(), "--spill needs --thin, --compress or --base");
        ensure!(
            grows || self.memory_limit.is_none(),
            "--memory-limit needs --thin, --compress, --base or --backing"
        );
        if let Some(limit) = self.memory_limit() {
            ensure!(
                limit >= MIN_MEMORY_LIMIT,
                "the memory limit must be at least {MIN_MEMORY_LIMIT}, not {limit} (sizes take \
                 units, like 4G)"
            );
        }
        ensure!(
            !(self.wipe_on_disconnect && (self.read_only || self.save_on_exit.is_some())),
            "--wipe-on-disconnect would blank a disk that --read-only or --save-on-exit is meant to keep"
        );
        ensure!(!(self.swap && self.read_only), "a guest cannot swap to a --read-only disk");
        self.socket_path.as_deref().map(socket::check_path).transpose()?;
        for &cpu in self.cpus.iter().flat_map(|list| &list.0) {
            ensure!(host::is_cpu_allowed(cpu), "CPU {cpu} is not available to this process");
        }
        Ok(())
    }

    /// Checks the flags that do not go with `--backing` or `--base`.
    fn validate_file(&self) -> Result<()> {
        if !self.is_cached() {
            return Ok(());
        }
        let is_backed = self.backing.is_some();
        let conflict = if is_backed && self.base.is_some() {
            "--base, since a disk has one file"
        } else if self.load.is_some() {
            "--load, since the disk starts from that file already"
        } else if self.save_on_exit.is_some() {
            "--save-on-exit, since the disk always starts from that file"
        } else if self.migratable {
            "--migratable, since such a disk cannot follow a VM that is saved or migrated"
        } else if self.ublk {
            "--ublk, since only a VM's disk can have a cache"
        } else if is_backed && self.is_swap() {
            "swap, since the file would keep one guest's memory for the next"
        } else if self.is_swap() {
            "swap, since swap needs a blank disk of its own"
        } else if is_backed && self.wipe_on_disconnect {
            "--wipe-on-disconnect, since the file is never wiped"
        } else if is_backed && self.spill.is_some() {
            "--spill, since a full cache only drops pages"
        } else if is_backed && self.device.iter().any(|share| share.size.is_some()) {
            "a device's share, since --memory-limit sets the size of the cache"
        } else {
            return Ok(());
        };
        bail!("{} does not go with {conflict}", if is_backed { "--backing" } else { "--base" })
    }

    /// Checks that the disk is of the kind that a daemon serves.
    pub fn validate_for(&self, daemon_serves_host: bool) -> Result<()> {
        ensure!(
            self.ublk || !daemon_serves_host,
            "a daemon of host disks (see --host-disks) has rights that no guest may come near: give \
             --ublk, or add a VM's disk to another daemon, such as the service vhost-user-vram"
        );
        ensure!(
            !self.ublk || daemon_serves_host,
            "a daemon of VMs' disks is kept from root and io_uring, which a host disk needs: give \
             --ublk disks a daemon of their own, such as the service vhost-user-vram-host, and name \
             it with --control"
        );
        let only_for_guests = [
            ("--socket-path", self.socket_path.is_some()),
            ("--socket-group", self.socket_group.is_some()),
            ("--wipe-on-disconnect", self.wipe_on_disconnect),
            ("--migratable", self.migratable),
        ];
        if let Some((flag, _)) = only_for_guests.iter().find(|(_, is_set)| *is_set && self.ublk) {
            bail!("{flag} is for a VM's disk: leave it out with --ublk");
        }
        let name = self.name();
        ensure!(
            !self.ublk || !matches!(name.as_str(), "." | ".."),
            "the name '{name}' cannot be that of a link in /dev: choose another"
        );
        Ok(())
    }

    /// Warns of settings that are allowed but seldom meant, and says what to write instead.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let sizes =
            self.size().into_iter().chain(self.device.iter().filter_map(|share| share.size));
        for size @ Size(bytes) in sizes.filter(|&size| size <= TINY) {
            warnings.push(format!(
                "a size of {bytes} is only {size}, since a number with no unit is in bytes: did \
                 you mean {bytes}M?"
            ));
        }
        let serial = self.serial();
        let is_accidental = self.serial.is_none() && !self.swap && self.name() != "swap";
        if is_accidental && self.is_swap() && !self.ublk {
            warnings.push(format!(
                "its name gives it the serial '{serial}', so it is a swap disk, and each VM that \
                 boots finds it blank: add --swap to confirm that, or choose another --serial"
            ));
        }
        if let Some(path) = self.socket_path.as_deref().filter(|path| is_in_public_folder(path)) {
            warnings.push(format!(
                "any user can make {} while this daemon is not running, and a VM would give that \
                 user its memory: put the socket in a private folder, such as $XDG_RUNTIME_DIR",
                shown(path)
            ));
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_trap_gets_one_warning_and_sound_settings_get_none() {
        for (settings, expected) in [
            ("size = 4096", Some("did you mean 4096M?")),
            ("device = 'ram=8192'", Some("is only 8 KiB")),
            ("name = 'swapfiles'", Some("finds it blank")),
            ("name = 'swapfiles'\nsave-on-exit = 'image'", None),
            ("name = 'swap2'\nswap = true", None),
            ("socket-path = 'swap.sock'", None),
            ("socket-path = '/tmp/vram.sock'", Some("a private folder")),
            ("serial = 'vram-swap1'\nthin = true", None),
            ("name = 'swap'\nserial = 'vram-swap'\nsize = '1M'", None),
            ("disk = 'swap'\nserial = 'data'\nthin = true", None),
        ] {
            let warnings = toml::from_str::<DiskConfig>(settings).unwrap().warnings();
            assert_eq!(warnings.len(), usize::from(expected.is_some()), "{settings}");
            assert!(warnings.concat().contains(expected.unwrap_or_default()), "{warnings:?}");
        }
    }
}
