//! A moment in a guest's use of a disk, in a form that outlasts its process, its memory and its host.
//!
//! Every request that the disk completes leaves a trace in one of the guest's rings. When a ring
//! stops, its first free entry also gets a random *nonce*. So rings with the same entries at the same
//! addresses are those of the same guest at the same moment, and no other guest can guess them.

use serde::{Deserialize, Serialize};

/// A digest of one ring's place and completions. Images and other hosts keep it, so the way in which
/// it is computed may never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RingDigest(u64);

impl RingDigest {
    /// Of every ring on which nothing has been completed, wherever it lies.
    pub const UNUSED: Self = Self(0);

    /// `completions` are the used ring's index and all of its entries.
    pub fn new(guest_address: u64, completions: &[u8]) -> Self {
        if completions.iter().all(|&byte| byte == 0) {
            return Self::UNUSED;
        }
        Self(hash(&[&guest_address.to_le_bytes(), completions]))
    }
}

/// All of a guest's rings, as they stand while none is being served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// How many there are. A front end starts them one by one, so this tells when it has shown all.
    rings: u16,
    /// Of those that show use, and 0 if none does.
    digest: u64,
}

impl Fingerprint {
    /// `rings` come with their indexes, in order.
    pub fn of(rings: impl IntoIterator<Item = (usize, RingDigest)>) -> Self {
        let mut all = Self::default();
        for (index, ring) in rings {
            all.rings += 1;
            if ring != RingDigest::UNUSED {
                let words = [all.digest, index as u64, ring.0].map(u64::to_le_bytes);
                all.digest = hash(&[words.as_flattened()]);
            }
        }
        all
    }

    /// Whether a device has completed requests on these rings since they were last reset.
    pub fn shows_use(self) -> bool {
        self.digest != 0
    }

    pub(super) fn has_same_completions(self, other: Self) -> bool {
        self.digest == other.digest
    }

    pub(super) fn has_as_many_rings_as(self, other: Self) -> bool {
        self.rings >= other.rings
    }
}

/// FNV-1a, which unlike the standard library's hashers is the same in every release. It is never 0.
fn hash(parts: &[&[u8]]) -> u64 {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for &byte in parts.iter().copied().flatten() {
        hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    }
    hash.max(1)
}
