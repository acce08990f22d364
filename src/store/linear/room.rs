//! Whether devices have room for what is about to be allocated.

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::text::size::Size;
use crate::transfer::OpenDevice;

/// Bytes that are to be allocated on a device.
pub type Need = (Arc<OpenDevice>, u64);

/// Two APIs may lead to one card.
fn same_card(one: &OpenDevice, other: &OpenDevice) -> bool {
    one.spec == other.spec || (one.info.pci.is_some() && one.info.pci == other.info.pci)
}

/// Refuses what cannot fit, before anything is allocated.
pub fn check_room(needs: &[Need]) -> Result<()> {
    let mut checked: Vec<&Arc<OpenDevice>> = Vec::new();
    for (device, _) in needs {
        if checked.iter().any(|earlier| Arc::ptr_eq(earlier, device)) {
            continue;
        }
        checked.push(device);
        let on_this_card = needs.iter().filter(|(other, _)| same_card(device, other));
        let wanted: u64 = on_this_card.map(|(_, bytes)| bytes).sum();
        // Where the driver does not tell what is free, only what exceeds the card can be refused.
        let free = device.free_memory().unwrap_or(device.info.total);
        ensure!(
            wanted <= free,
            "{} ({}) has {} free, and {} is needed",
            device.spec,
            device.info.name,
            Size(free),
            Size(wanted)
        );
    }
    Ok(())
}
