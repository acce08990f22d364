//! What `status` and the log say about the front end that is connected.

use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::vring::Vring;
use crate::text::quote::abridged;
use crate::transfer::GuestMemory;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Client {
    /// 0 if the front end is in another PID namespace.
    pub pid: u32,
    /// What the front end calls its VM, where that can be found.
    pub vm: Option<String>,
    /// The queues that are running.
    pub queues: Vec<usize>,
    /// Queues that are stopped until the guest resets the device.
    pub broken_queues: Vec<usize>,
    /// The guest's data is not on this disk, so its requests fail.
    pub orphaned: bool,
    /// The connection is persisted, and so outlives this serving process.
    #[serde(default)]
    pub kept: bool,
    /// What is wrong with the front end's set-up, and the remedy.
    pub problem: Option<String>,
}

impl Client {
    /// The front end, as a message names it.
    pub fn who(&self) -> String {
        match (&self.vm, self.pid) {
            (Some(vm), pid) => format!("VM '{vm}' (process {pid})"),
            (None, 0) => "a process in another namespace".into(),
            (None, pid) => format!("process {pid}"),
        }
    }
}

/// A ring or a buffer lies in no region. QEMU sends none for memory that has no file.
pub const MEMORY_MISSING: &str = "the guest uses memory that is not shared";
/// QEMU sends the file even if it maps it privately, and the file then stays blank.
const MEMORY_PRIVATE: &str = "the guest's memory reads as blank, so it is probably not shared";
pub const SHARE_MEMORY: &str = "give every memory backend share=on (libvirt: \
    <access mode='shared'/>; cloud-hypervisor: shared=on)";

/// Notices guest memory that the front end has not shared, which otherwise only makes a guest hang.
pub fn find_unshared_memory(memory: &GuestMemory, vrings: &[Vring]) -> Option<&'static str> {
    let mut kicked_in_vain = false;
    for vring in vrings {
        let Some(flags) = vring.flags() else { continue };
        if flags.saw_unshared_memory.load(Relaxed) {
            return Some(MEMORY_MISSING);
        }
        let is_empty = || vring.mapped(memory).is_some_and(|it| !it.has_had_requests());
        kicked_in_vain |= flags.was_kicked.load(Relaxed) && is_empty();
    }
    // QEMU kicks every queue once by itself, so a kick alone proves nothing. But firmware and boot
    // loaders always leave something in a machine's first page.
    let (region, file) = memory.regions().next().filter(|_| kicked_in_vain)?;
    // Reading a device could block.
    file.metadata().ok().filter(|metadata| metadata.is_file())?;
    let mut page = [0; 4096];
    file.read_exact_at(&mut page, region.file_offset).ok()?;
    (page == [0; 4096]).then_some(MEMORY_PRIVATE)
}

/// QEMU's `-name` or Firecracker's `--id`, from the contents of `/proc/PID/cmdline`.
pub fn vm_name(command_line: &[u8]) -> Option<String> {
    let line = String::from_utf8_lossy(command_line);
    let mut words = line.split('\0').skip_while(|word| !["-name", "--name", "--id"].contains(word));
    // QEMU separates options by commas, and doubles a comma that is part of one.
    let options = words.nth(1)?.replace(",,", "\0");
    let mut options = options.split(',');
    let first = options.clone().next().filter(|option| !option.contains('='));
    let name = options.find_map(|option| option.strip_prefix("guest=")).or(first)?;
    Some(abridged(&name.replace('\0', ","), 64))
}

#[test]
fn the_name_is_found_as_libvirt_proxmox_and_people_write_it() {
    for (words, name) in [
        ("qemu -name guest=web,,db,debug-threads=on -S", Some("web,db")),
        ("kvm -id 100 -name web,debug-threads=on", Some("web")),
        ("qemu -name process=other", None),
        ("firecracker --id web", Some("web")),
        ("qemu -m 4G -name", None),
    ] {
        assert_eq!(vm_name(words.replace(' ', "\0").as_bytes()).as_deref(), name, "{words}");
    }
}
