//! Data for compressed disks.

use fastrand::Rng;

pub const PAGE: u64 = 4096;

/// A page that compresses to about `noise` bytes, since the rest repeats what has come before.
pub fn page_with_noise(rng: &mut Rng, noise: usize) -> Vec<u8> {
    let mut page = vec![0; PAGE as usize];
    let mut done = 0;
    while done < page.len() {
        let end = (done + rng.usize(64..512)).min(page.len());
        let fresh = ((end - done) * noise / PAGE as usize).max(1);
        rng.fill(&mut page[done..done + fresh]);
        let back = rng.usize(1..=done + fresh);
        for at in done + fresh..end {
            page[at] = page[at - back];
        }
        done = end;
    }
    page
}

/// Pages that each compress to about `noise` bytes.
pub fn with_noise(seed: u64, len: u64, noise: usize) -> Vec<u8> {
    let mut rng = Rng::with_seed(seed);
    (0..len / PAGE).map(|_| page_with_noise(&mut rng, noise)).collect::<Vec<_>>().concat()
}

/// Pages of every kind: zeros, filled with four or eight bytes, random, and of every size between.
pub fn varied(seed: u64, len: u64) -> Vec<u8> {
    let mut rng = Rng::with_seed(seed);
    let mut bytes = Vec::new();
    while (bytes.len() as u64) < len {
        bytes.append(&mut match rng.u8(..16) {
            0 => vec![0; PAGE as usize],
            1 => rng.u32(..).to_le_bytes().repeat(1024),
            2 => rng.u64(..).to_le_bytes().repeat(512),
            3 => page_with_noise(&mut rng, 4096),
            // Only zstd shrinks these.
            4..6 => (0..PAGE).map(|_| rng.u8(b'a'..=b'p')).collect(),
            _ => {
                let noise = rng.usize(..4096);
                page_with_noise(&mut rng, noise)
            }
        });
    }
    bytes.truncate(len as usize);
    bytes
}
