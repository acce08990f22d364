//! Where a disk's bytes are.

use std::sync::Arc;
use std::time::Duration;

use super::table::PlainVolume;
use crate::device::Spec;
use crate::transfer::OpenDevice;

/// How much of a disk is on one device.
pub struct Usage {
    pub device: Spec,
    /// `None` while the device is not open.
    pub open: Option<Arc<OpenDevice>>,
    pub bytes: u64,
    /// How many of `bytes` are here only until they are unparked.
    pub parked_bytes: u64,
    pub lost_bytes: u64,
}

impl PlainVolume {
    /// One entry for each device that holds part of the disk, or that a thin disk would grow on.
    pub fn usage(&self) -> Vec<Usage> {
        let mut all = Vec::new();
        for (index, backing) in self.backings() {
            let usage = self.usage_of(&backing.placement.device, &mut all);
            let len = self.tiers.piece_len(index) as u64;
            if backing.live().is_ok() {
                usage.bytes += len;
                if backing.placement.parked_from.is_some() {
                    usage.parked_bytes += len;
                }
            } else {
                usage.lost_bytes += len;
            }
        }
        // A queue may hold this lock inside a driver that hangs, which must not hide the rest.
        if let Some(targets) = self.targets.try_lock_for(Duration::from_millis(100)) {
            for placement in targets.placements() {
                self.usage_of(&placement.device, &mut all);
            }
        }
        all
    }

    /// Finds or adds the entry of `device`.
    fn usage_of<'a>(&self, device: &Spec, all: &'a mut Vec<Usage>) -> &'a mut Usage {
        if let Some(position) = all.iter().position(|usage| usage.device == *device) {
            return &mut all[position];
        }
        let open = self.pool.find(device);
        all.push_mut(Usage {
            device: device.clone(),
            open,
            bytes: 0,
            parked_bytes: 0,
            lost_bytes: 0,
        })
    }
}
