//! The pages that are written, and what one core with liblz4 makes of them.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::cli::bench::report::RUNS;
use crate::device::block::PAGE;
use crate::device::liblz4::Liblz4;

/// Up to `most` bytes of the file's pages, shuffled so that any part is like the whole. Same-filled
/// pages are left out, since they take no memory and would flatter the ratio.
pub fn load(path: &Path, most: usize) -> Result<Vec<[u8; PAGE]>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(most as u64).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    let pages = bytes.as_chunks::<PAGE>().0.iter();
    let mut pages: Vec<_> = pages.filter(|page| page[8..] != page[..PAGE - 8]).copied().collect();
    ensure!(
        !pages.is_empty(),
        "{} has no page of 4 KiB that is not same-filled; the example `sample-pages` makes some",
        path.display()
    );
    fastrand::Rng::with_seed(0).shuffle(&mut pages);
    Ok(pages)
}

pub struct OneCore {
    /// By exact lengths, where a page that does not shrink counts as it is.
    pub ratio: f64,
    pub packed_per_second: f64,
    pub unpacked_per_second: f64,
}

impl OneCore {
    pub fn measure(pages: &[[u8; PAGE]], run_time: Duration) -> Result<Self> {
        let liblz4 = Liblz4::load()?;
        let mut buffer = [0; 2 * PAGE];
        let mut blocks = Vec::new();
        for page in pages {
            let len = liblz4.compress(page, &mut buffer).context("liblz4 cannot pack a page")?;
            blocks.push(buffer[..len].to_vec());
        }
        let stored: usize = blocks.iter().map(|block| block.len().min(PAGE)).sum();
        Ok(Self {
            ratio: (pages.len() * PAGE) as f64 / stored as f64,
            packed_per_second: best_rate(pages, run_time, |page| {
                liblz4.compress(page, &mut buffer)
            })?,
            unpacked_per_second: best_rate(&blocks, run_time, |block| {
                liblz4.decompress(block, &mut buffer[..PAGE])
            })?,
        })
    }
}

/// The most items a second in any run. A run goes over all items at least once.
fn best_rate<T>(
    items: &[T],
    run_time: Duration,
    mut work: impl FnMut(&T) -> Option<usize>,
) -> Result<f64> {
    let mut best = 0.0;
    for _ in 0..RUNS {
        let began = Instant::now();
        let mut done = 0;
        while done == 0 || began.elapsed() < run_time {
            ensure!(items.iter().all(|item| work(item).is_some()), "liblz4 has failed");
            done += items.len();
        }
        best = f64::max(best, done as f64 / began.elapsed().as_secs_f64());
    }
    Ok(best)
}
