//! Noticing guest memory that the front end has not shared, which otherwise only makes a guest hang.

use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use super::vring::Vring;
use crate::transfer::GuestMemory;

const CURE: &str = "give every memory backend share=on (libvirt: <access mode='shared'/>; \
    cloud-hypervisor: shared=on)";

#[derive(Clone, Copy, PartialEq)]
pub enum Unshared {
    /// A ring or a buffer lies in no region. QEMU sends none for memory that has no file.
    Missing,
    /// QEMU sends the file even if it maps it privately, and the file then stays blank.
    Private,
}

impl Unshared {
    pub fn find(memory: &GuestMemory, vrings: &[Vring]) -> Option<Self> {
        let mut kicked_in_vain = false;
        for vring in vrings {
            let Some(signals) = vring.signals() else { continue };
            if signals.saw_unshared_memory.load(Relaxed) {
                return Some(Self::Missing);
            }
            let is_empty = || vring.mapped(memory).is_some_and(|ring| !ring.has_had_requests());
            kicked_in_vain |= signals.was_kicked.load(Relaxed) && is_empty();
        }
        // QEMU kicks every ring once by itself, so a kick alone proves nothing. But firmware and
        // boot loaders always leave something in a machine's first page.
        (kicked_in_vain && first_page_is_blank(memory)).then_some(Self::Private)
    }

    pub fn explain(self) -> String {
        match self {
            Self::Missing => format!("the guest uses memory that is not shared: {CURE}"),
            Self::Private => {
                format!("the guest's memory reads as blank, so it is probably not shared: {CURE}")
            }
        }
    }
}

fn first_page_is_blank(memory: &GuestMemory) -> bool {
    let Some((region, file)) = memory.regions().next() else { return false };
    let mut page = [0; 4096];
    // Reading a device could block.
    file.metadata().is_ok_and(|metadata| metadata.is_file())
        && file.read_exact_at(&mut page, region.file_offset).is_ok()
        && page == [0; 4096]
}
