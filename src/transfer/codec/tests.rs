//! Every codec against the CPU's code and against liblz4. Those of real GPUs run in `ci/gpu`.

use std::sync::Arc;

use fastrand::Rng;

use super::compress_queue::CompressQueue;
use super::decompress_queue::{DecompressQueue, StoredBlock};
use super::proof::{check_compressed, decompress_all, salt, store_by_cpu};
use super::shapes;
use crate::device::block::{self, Compressed, PAGE};
use crate::device::liblz4::Liblz4;
use crate::device::{Codec, DecompressJob, Engine};
use crate::transfer::{Batch, Data, Extent, Grace, OpenDevice, Pool, Step, Transfers};

macro_rules! codec_tests {
    ($($(#[$attribute:meta])* $name:ident: $device:literal, $pages:literal;)*) => {$(
        mod $name {
            codec_tests!(@each $(#[$attribute])* liblz4_reads_what_it_compresses, $device, $pages);
            codec_tests!(@each $(#[$attribute])* it_decompresses_what_the_cpu_compresses, $device, $pages);
            codec_tests!(@each $(#[$attribute])* damaged_blocks_stay_in_their_page, $device, $pages);
            codec_tests!(@each $(#[$attribute])* blocks_are_stored_on_any_device, $device, $pages);
        }
    )*};
    (@each $(#[$attribute:meta])* $test:ident, $device:literal, $pages:literal) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            super::$test(&super::open($device), $pages);
        }
    };
}

codec_tests! {
    #[ignore = "needs liblz4"]
    sim: "sim:0", 320;
    #[ignore = "needs lavapipe and liblz4"]
    lavapipe: "vulkan:0", 320;
    #[ignore = "needs a GPU"]
    gpu_cuda: "cuda:0", 16384;
    #[ignore = "needs a GPU"]
    gpu_vulkan: "vulkan:0", 16384;
}

fn open(spec: &str) -> Arc<OpenDevice> {
    Pool::default().open(&spec.parse().unwrap()).unwrap()
}

fn codec(device: &Arc<OpenDevice>) -> &dyn Codec {
    let codec = device.codec_once_proved(Engine::Kernel);
    codec.unwrap_or_else(|| panic!("the codec is {:?}", device.codec_verdict()))
}

fn pages(count: usize) -> Vec<[u8; PAGE]> {
    (1000..).take(count).map(shapes::page).collect()
}

fn extent_with(device: &Arc<OpenDevice>, pages: &mut [[u8; PAGE]]) -> Extent {
    let extent = Extent::allocate(device, &[pages.len() * PAGE]).unwrap().remove(0);
    extent.write(0, pages.as_flattened_mut()).unwrap();
    extent
}

/// Compresses `pages` a batch at a time, and shows each batch with the number of its first page.
fn compress_all(
    device: &Arc<OpenDevice>,
    pages: &mut [[u8; PAGE]],
    mut each_batch: impl FnMut(&mut CompressQueue, usize, &[[u8; PAGE]]),
) {
    let extent = extent_with(device, pages);
    let mut queue = CompressQueue::with_codec(device, codec(device), Engine::Kernel).unwrap();
    let capacity = queue.capacity();
    for (first, batch) in (0..).step_by(capacity).zip(pages.chunks(capacity)) {
        let numbers = first..first + batch.len();
        let jobs: Vec<_> = numbers.map(|number| (&extent, number * PAGE, salt(number))).collect();
        queue.compress(&jobs).unwrap();
        each_batch(&mut queue, first, batch);
    }
}

/// liblz4 is stricter than our own decoder about how a block has to end.
fn liblz4_reads_what_it_compresses(device: &Arc<OpenDevice>, count: usize) {
    let liblz4 = Liblz4::load().unwrap();
    let (mut our_bytes, mut their_bytes) = (0, 0);
    let (mut filled, mut raw) = (0, 0);
    compress_all(device, &mut pages(count), |queue, first, batch| {
        for (index, page) in batch.iter().enumerate() {
            assert_eq!(check_compressed(queue, index, page, salt(first + index)), Ok(()));
            match queue.outcome(index) {
                Compressed::Filled(_) => filled += 1,
                Compressed::Raw { .. } => raw += 1,
                Compressed::Block { len } => {
                    let mut buffer = [0; PAGE];
                    let decompressed =
                        liblz4.decompress(&queue.padded_block(index)[4..len], &mut buffer);
                    assert!(
                        decompressed == Some(PAGE) && buffer == *page,
                        "page {}",
                        first + index
                    );
                    our_bytes += len;
                    their_bytes += 4 + liblz4.compress(page, &mut buffer).unwrap_or(PAGE);
                }
            }
        }
    });
    assert!(filled >= count / 16 && raw >= count / 16 && filled + raw < count / 4);
    assert!(our_bytes * 90 < their_bytes * 100, "{our_bytes} bytes, and liblz4 {their_bytes}");
}

/// Each page as the CPU stores it, in a slot of its own whose other bytes are not zeros.
fn stored_by_cpu(pages: &[[u8; PAGE]]) -> (Vec<[u8; PAGE]>, Vec<StoredBlock>) {
    let mut slots = vec![[0xff; PAGE]; pages.len()];
    let blocks = (0..pages.len()).map(|it| store_by_cpu(&pages[it], it, &mut slots[it])).collect();
    (slots, blocks)
}

fn it_decompresses_what_the_cpu_compresses(device: &Arc<OpenDevice>, count: usize) {
    let pages = pages(count);
    let (mut slots, blocks) = stored_by_cpu(&pages);
    let found = decompress_all(&extent_with(device, &mut slots), codec(device), &blocks).unwrap();
    assert_eq!((0..count).find(|&index| found[index] != Some(pages[index])), None);
}

fn damage(random: &mut Rng, slot: &mut [u8; PAGE], block: &mut StoredBlock) {
    let somewhere = random.usize(..block.len);
    match random.u8(..8) {
        0 => slot[somewhere] ^= 1 << random.u8(..8),
        1 => slot[somewhere..].fill(0xff),
        2 => slot[somewhere..].fill(0),
        3 => random.fill(&mut slot[somewhere..]),
        4 => block.len = somewhere.max(1),
        5 => block.len = random.usize(1..=PAGE),
        6 => block.len = random.usize(1..8),
        // The most tokens that fit, with offsets before the page, or lengths that go on and on.
        _ => {
            slot.fill([0x00, 0x01, 0x0f, 0xf0, 0xff][random.usize(..5)]);
            block.len = PAGE - 1;
        }
    }
}

/// It works on the decompressor itself, to see the bytes around each page and within a failed one.
fn damaged_blocks_stay_in_their_page(device: &Arc<OpenDevice>, count: usize) {
    const GUARD: [u8; PAGE] = [0x5a; PAGE];
    const AT_ONCE: usize = 31;
    let (mut slots, mut blocks) = stored_by_cpu(&pages(count));
    let mut random = Rng::with_seed(1);
    // Intact blocks in between leave something behind that could leak.
    for index in (0..count).filter(|index| index % 5 != 0) {
        damage(&mut random, &mut slots[index], &mut blocks[index]);
    }
    let extent = extent_with(device, &mut slots);
    let mut decompressor = codec(device).open_decompressor().unwrap();
    let staging = decompressor.staging();
    let host = staging.cpu as *mut [[u8; PAGE]; 2 * AT_ONCE + 1];
    let mut refused = 0;
    for blocks in blocks.chunks(AT_ONCE) {
        // SAFETY: the staging buffer is longer than that, and no job is running.
        unsafe { (*host).fill(GUARD) };
        let job = |(index, block): (usize, &StoredBlock)| DecompressJob {
            block: extent.place.at(block.offset),
            len: block.len as u32,
            key: block.key,
            host: staging.place.at((2 * index + 1) * PAGE),
        };
        let mut jobs: Vec<_> = blocks.iter().enumerate().map(job).collect();
        let mut intact = Vec::new();
        while intact.len() < blocks.len() {
            if !jobs.is_empty() {
                // SAFETY: the extent and the staging buffer outlive this loop.
                let taken = unsafe { decompressor.submit(&jobs, Engine::Kernel) }.unwrap();
                jobs.drain(..taken);
            }
            decompressor.poll(&mut intact).unwrap();
            std::thread::yield_now();
        }
        // SAFETY: as above.
        let host = unsafe { &*host };
        assert!(host.iter().step_by(2).all(|guard| *guard == GUARD));
        for (index, block) in blocks.iter().enumerate() {
            let mut page = [0; PAGE];
            let is_intact =
                block::decompress(&slots[block.offset / PAGE][..block.len], block.key, &mut page);
            let expected = if is_intact { page } else { GUARD };
            assert!(intact[index] == is_intact && host[2 * index + 1] == expected, "{block:?}");
            refused += usize::from(!is_intact);
        }
    }
    assert!(refused > count * 3 / 4, "only {refused} were damaged");
}

/// Blocks lie end to end, so that one that is stored too long spoils the next.
fn blocks_are_stored_on_any_device(device: &Arc<OpenDevice>, count: usize) {
    let targets = [device.clone(), open("sim:1"), open("ram")]
        .map(|device| Extent::allocate(&device, &[count * PAGE]).unwrap().remove(0));
    let mut expected = [const { Vec::new() }; 3];
    compress_all(device, &mut pages(count), |queue, _, batch| {
        let mut stores = Vec::new();
        for index in (0..batch.len()).filter(|&index| !queue.padded_block(index).is_empty()) {
            let contents = &mut expected[index % 3];
            stores.push((index, &targets[index % 3], contents.len()));
            contents.extend_from_slice(queue.padded_block(index));
        }
        stores.reverse();
        queue.store(&stores).unwrap();
    });
    for (target, mut expected) in targets.iter().zip(expected) {
        assert!(!expected.is_empty());
        expected.resize(target.len, 0);
        let mut found = vec![0; target.len];
        target.read(0, &mut found).unwrap();
        assert!(found == expected, "on {}", target.device.spec);
    }
}

#[test]
fn a_damaged_block_passes_on_nothing_of_the_staging_buffer() {
    let device = open("sim:0");
    let (mut slots, blocks) = stored_by_cpu(&pages(1));
    let extent = extent_with(&device, &mut slots);
    let mut buffer = [[0xee; PAGE]; 2];
    let mut data = Data::from(buffer.as_flattened_mut());
    let mut queue = DecompressQueue::open(&device, codec(&device), Engine::Auto).unwrap();
    let mut verdicts = Vec::new();
    // Each in turn is staged at the start of the buffer.
    for block in [blocks[0], StoredBlock { key: 0, ..blocks[0] }] {
        // SAFETY: the queue is drained while the extent lives.
        unsafe { queue.push((extent.place, block), None, &mut data, 0) };
        queue.drain(|_, intact| verdicts.push(intact));
    }
    drop(queue);
    assert_eq!(verdicts, [true, false]);
    assert!(buffer == [pages(1)[0], [0xee; PAGE]]);
}

#[test]
fn a_grace_period_waits_for_a_page_that_is_being_decompressed() {
    let device = open("sim:0");
    codec(&device);
    let (mut slots, blocks) = stored_by_cpu(&pages(1));
    let extent = extent_with(&device, &mut slots);
    let grace = Grace::new();
    let mut reader = grace.reader();
    let mut page = [0; PAGE];
    let mut data = Data::from(&mut page[..]);
    let mut transfers = Transfers::new(Engine::Auto, None);
    let step =
        transfers.decompress(&mut Batch::default(), (&reader, &extent), blocks[0], &mut data, 7);
    assert!(step == Some(Step::Queued(PAGE)));
    let mut ended = Vec::new();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| grace.synchronize());
        while reader.behind().is_none() {
            std::thread::yield_now();
        }
        // While more requests are said to be coming, a lone job is not even submitted.
        transfers.reap(&mut reader, true, |_, _| panic!("it has ended"));
        assert!(reader.behind().is_some(), "the queue has let the writer go on");
        while !writer.is_finished() {
            transfers.reap(&mut reader, false, |request, good| ended.push((request, good)));
            std::thread::yield_now();
        }
    });
    drop(transfers);
    assert_eq!(ended, [(7, true)]);
    assert!(page == pages(1)[0]);
}
