//! The settings of one disk.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::lenient;
use crate::device::{Engine, Spec};
use crate::disk::{Limits, Poll};
use crate::export::blk::{MAX_QUEUES, SERIAL_LEN};
use crate::store::{Blueprint, MIN_MEMORY_LIMIT, Share};
use crate::sys::cpus::{self, CpuList};
use crate::sys::socket;
use crate::text::quote::quoted;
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
    /// Where to listen for the front end
    #[arg(long, value_name = "PATH")]
    pub socket_path: Option<PathBuf>,
    /// Serve a block device on this host through ublk, in place of a socket
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch", skip_serializing_if = "std::ops::Not::not")]
    pub ublk: bool,
    /// Let this group connect too, such as QEMU's
    #[arg(long, value_name = "GROUP")]
    pub socket_group: Option<String>,
    /// What control commands call the disk [default: the socket's name]
    #[arg(long, visible_alias = "disk")]
    #[serde(alias = "disk")]
    pub name: Option<String>,
    /// Like 4G, 1.5GiB or 512M [default: the shares' sum, the loaded image's size, or 2G]
    #[arg(long)]
    pub size: Option<Size>,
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
    /// The logical block size; SeaBIOS boots only from 512 [default: 512; 4096 with --compress]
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
    /// The most memory that a thin or compressed disk takes on its devices
    #[arg(long, value_name = "SIZE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_limit: Option<Size>,
    /// Where a thin or compressed disk grows past its limit or a full device, like ram or file:DIR
    /// [default: none; for swap, the daemon's state folder]
    #[arg(long, value_name = "SPEC")]
    pub spill: Option<Spec>,
    /// Start from this raw image; a pipe needs --size
    #[arg(long, value_name = "FILE")]
    pub load: Option<PathBuf>,
    /// Load the image as it is, even if it looks like qcow2, gzip or another format
    #[arg(long)]
    #[serde(deserialize_with = "lenient::switch", skip_serializing_if = "std::ops::Not::not")]
    pub assume_raw: bool,
    /// Write a raw image when the daemon stops, and start from it unless --load is given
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
pub const SWAP_SERIAL: &str = "vram-swap";
/// As long as the longest path of a socket, from which a name may be taken.
const LONGEST_NAME: usize = 107;

pub fn fit_for_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.".contains(c)
}

/// A name that is too long ends in a checksum, so that names which begin alike get distinct serials.
fn serial_for(name: &str) -> String {
    let whole = format!("vram-{name}");
    if whole.len() <= SERIAL_LEN {
        return whole;
    }
    format!("{whole:.11}-{:08x}", crc32fast::hash(name.as_bytes()))
}

/// Whether a disk's name or serial makes it a swap disk, without `--swap`.
pub fn is_marked_as_swap(name: &str, serial: &str, has_image: bool) -> bool {
    // A name like "swapfiles" gets the swap serial by accident. If such a disk has an image, its
    // data is meant to last, and must not be wiped for the next guest.
    let is_another_word =
        name.strip_prefix("swap").is_some_and(|rest| rest.starts_with(char::is_alphabetic));
    name == "swap" || (serial.starts_with(SWAP_SERIAL) && !(is_another_word && has_image))
}

impl DiskConfig {
    pub fn name(&self) -> String {
        if let Some(name) = &self.name {
            return name.clone();
        }
        match self.socket_path.as_deref().and_then(Path::file_stem) {
            Some(stem) => stem.to_string_lossy().replace(|c| !fit_for_name(c), "_"),
            None => "disk".into(),
        }
    }

    pub fn serial(&self) -> String {
        if let Some(serial) = &self.serial {
            return serial.clone();
        }
        let by_name = serial_for(&self.name());
        if self.swap && !by_name.starts_with(SWAP_SERIAL) { SWAP_SERIAL.into() } else { by_name }
    }

    pub fn is_swap(&self) -> bool {
        let has_image = self.load.is_some() || self.save_on_exit.is_some();
        self.swap || is_marked_as_swap(&self.name(), &self.serial(), has_image)
    }

    /// Whether it sets room aside in the state folder, since it names no other.
    pub(super) fn needs_state_folder(&self) -> bool {
        self.is_swap() && (self.thin || self.compress) && !matches!(self.spill, Some(Spec::File(_)))
    }

    pub fn block_size(&self) -> u64 {
        self.block_size.map_or(if self.compress { 4096 } else { 512 }, |size| size.0)
    }

    pub fn is_sized_by_shares(&self) -> bool {
        !self.device.is_empty() && self.device.iter().all(|share| share.size.is_some())
    }

    /// The volume that these settings ask for, when it starts from an image of `image_len` bytes.
    pub fn blueprint(&self, image_len: Option<u64>, parked_on: Option<Spec>) -> Blueprint {
        let mut shares = self.device.clone();
        if shares.is_empty() {
            shares.push(Share { device: Spec::Auto, size: None });
        }
        let size = match self.size {
            Some(Size(bytes)) => Some(bytes),
            None if self.is_sized_by_shares() => None,
            None => image_len.map(|len| len.next_multiple_of(self.block_size())),
        };
        Blueprint {
            size,
            shares,
            block_size: self.block_size(),
            stripe_size: self.stripe_size.0,
            thin: self.thin,
            memory_limit: self.memory_limit.map(|limit| limit.0),
            spill: self.spill.clone(),
            reserves_spill: self.is_swap()
                || (self.compress && !self.thin && matches!(self.spill, Some(Spec::File(_)))),
            compress_with: self.compress.then_some(self.engine),
            parked_on,
        }
    }

    pub fn limits(&self) -> Limits {
        Limits { iops: self.max_iops, bandwidth: self.max_bandwidth.0 }
    }

    /// Makes relative paths relative to `folder`.
    pub fn anchor(&mut self, folder: &Path) {
        for path in
            [&mut self.socket_path, &mut self.load, &mut self.save_on_exit].into_iter().flatten()
        {
            *path = folder.join(&path);
        }
        for spec in self.device.iter_mut().map(|share| &mut share.device).chain(&mut self.spill) {
            spec.anchor(folder);
        }
    }

    pub fn validate(&self) -> Result<()> {
        let name = self.name();
        if let Some(unfit) = name.chars().find(|&c| !fit_for_name(c)) {
            bail!(
                "the name {} has {} in it: use only a to z, A to Z, digits, '-', '_' and '.'",
                quoted(&name),
                quoted(&unfit.to_string())
            );
        }
        ensure!(
            (1..=LONGEST_NAME).contains(&name.len()),
            "the name {} must have 1 to {LONGEST_NAME} characters, not {}",
            quoted(&name),
            name.len()
        );
        let serial = self.serial();
        ensure!(
            serial.len() <= SERIAL_LEN && serial.bytes().all(|byte| (b' '..=b'~').contains(&byte)),
            "the serial {} must be at most {SERIAL_LEN} printable ASCII characters",
            quoted(&serial)
        );
        let stripe = self.stripe_size.0;
        ensure!(matches!(self.block_size(), 512 | 4096), "the block size must be 512 or 4096");
        ensure!(
            (1..=MAX_QUEUES).contains(&self.num_queues),
            "the number of queues must be 1 to {MAX_QUEUES}"
        );
        ensure!(
            stripe.is_power_of_two() && (4 * KIB..=GIB).contains(&stripe),
            "the stripe size must be a power of two from 4K to 1G, not {}",
            self.stripe_size
        );
        ensure!(self.device.len() <= 64, "a disk has at most 64 devices");
        ensure!(
            !self.compress || self.block_size() == 4096,
            "a compressed disk has blocks of 4096 bytes: leave --block-size out"
        );
        let takes_memory_as_needed = self.thin || self.compress;
        ensure!(
            takes_memory_as_needed || self.spill.is_none(),
            "--spill needs --thin or --compress"
        );
        if let Some(limit) = self.memory_limit {
            ensure!(takes_memory_as_needed, "--memory-limit needs --thin or --compress");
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
        if let Some(path) = &self.socket_path {
            socket::check_path(path)?;
        }
        for &cpu in self.cpus.iter().flat_map(|list| &list.0) {
            ensure!(cpus::allowed(cpu), "CPU {cpu} is not available to this process");
        }
        Ok(())
    }
}
