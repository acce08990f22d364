//! Seeded pages that take a codec through all its cases.

use fastrand::Rng;

use crate::device::block::PAGE;

/// Seeds take turns with this many kinds of page.
pub const KINDS: u64 = 16;

pub fn page(seed: u64) -> [u8; PAGE] {
    let mut random = Rng::with_seed(seed);
    let mut page = [0; PAGE];
    match seed % KINDS {
        0 => random.fill(&mut page),
        // One word all over: as it is, and but for one byte.
        kind @ (1 | 2) => {
            let word = if random.bool() { random.u64(..).to_le_bytes() } else { [0; 8] };
            page = std::array::from_fn(|index| word[index % 8]);
            if kind == 2 {
                let odd = [0, PAGE - 1, PAGE - random.usize(1..20), random.usize(..PAGE)];
                page[odd[random.usize(..odd.len())]] ^= 1;
            }
        }
        // Noise that leaves the block close to the longest that is allowed.
        3 => {
            let len = random.usize(3780..3850);
            random.fill(&mut page[..len]);
        }
        // As many short matches as there can be.
        4 => page.fill_with(|| random.u8(..2)),
        5 => {
            let words: [[u8; 4]; 24] = std::array::from_fn(|_| random.u32(..).to_le_bytes());
            page.as_chunks_mut().0.fill_with(|| words[random.usize(..words.len())]);
        }
        kind => patchwork(&mut page, &mut random, 4 << (kind - 6)),
    }
    page
}

/// Noise, runs of one byte and copies from near and far, each up to `longest` bytes.
fn patchwork(page: &mut [u8; PAGE], random: &mut Rng, longest: usize) {
    let mut start = 0;
    while start < PAGE {
        let end = (start + random.usize(1..=longest)).min(PAGE);
        match random.u8(..4) {
            0 => page[start..end].fill(random.u8(..)),
            kind @ (1 | 2) if start > 0 => {
                let farthest = if kind == 1 { start.min(20) } else { start };
                let offset = random.usize(1..=farthest);
                for index in start..end {
                    page[index] = page[index - offset];
                }
            }
            _ => random.fill(&mut page[start..end]),
        }
        start = end;
    }
}
