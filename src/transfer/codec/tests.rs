//! Every codec against the CPU's code and against liblz4. Those of real GPUs run in `ci/gpu`.

use super::*;
use crate::device::DecompressJob;
use crate::device::liblz4::Liblz4;
use crate::transfer::{Batch, Grace, Pool, Transfers};

/// A module with each of the four tests for one device.
macro_rules! codec_tests {
    ($module:ident, $device:literal, $pages:literal, $needs:literal) => {
        mod $module {
            codec_tests!(@one liblz4_reads_what_it_compresses, $device, $pages, $needs);
            codec_tests!(@one it_decompresses_what_the_cpu_compresses, $device, $pages, $needs);
            codec_tests!(@one damaged_blocks_stay_in_their_page, $device, $pages, $needs);
            codec_tests!(@one blocks_are_stored_on_any_device, $device, $pages, $needs);
        }
    };
    (@one $test:ident, $device:literal, $pages:literal, $needs:literal) => {
        #[test]
        #[ignore = $needs]
        fn $test() {
            super::$test(&super::open($device), $pages);
        }
    };
}

codec_tests!(sim, "sim:0", 320, "needs liblz4");
codec_tests!(lavapipe, "vulkan:0", 320, "needs lavapipe and liblz4");
codec_tests!(gpu_cuda, "cuda:0", 16384, "needs a GPU");
codec_tests!(gpu_vulkan, "vulkan:0", 16384, "needs a GPU");

fn open(spec: &str) -> Arc<OpenDevice> {
    Pool::default().open(&spec.parse().unwrap()).unwrap()
}

fn codec(device: &Arc<OpenDevice>) -> &dyn Codec {
    let codec = once_proved(device, Engine::Kernel);
    codec.unwrap_or_else(|| panic!("the codec is {:?}", device.codec_verdict()))
}

fn pages(count: usize) -> Vec<[u8; PAGE]> {
    (1000..).take(count).map(sample_page).collect()
}

/// Compresses and checks `count` pages, and shows each batch.
fn compress(device: &Arc<OpenDevice>, count: usize, each: impl FnMut(&mut CompressQueue, &[Page])) {
    let mut pages = pages(count);
    let memory = filled_with(device, &mut pages).unwrap();
    prove_compressing(&memory, codec(device), &pages, each).unwrap();
}

/// liblz4 is stricter than our own decoder about how a block has to end.
fn liblz4_reads_what_it_compresses(device: &Arc<OpenDevice>, count: usize) {
    let liblz4 = Liblz4::load().unwrap();
    let (mut our_bytes, mut their_bytes, mut filled, mut raw) = (0, 0, 0, 0);
    compress(device, count, |queue, batch| {
        for (index, page) in batch.iter().enumerate() {
            match queue.outcomes[index] {
                Compressed::Filled(_) => filled += 1,
                Compressed::Incompressible { .. } => raw += 1,
                Compressed::Block { len } => {
                    let mut buffer = [0; PAGE];
                    let found = liblz4.decompress(&queue.padded_block(index)[4..len], &mut buffer);
                    assert!(found == Some(PAGE) && buffer == *page, "page {index} of its batch");
                    our_bytes += len;
                    their_bytes += 4 + liblz4.compress(page, &mut buffer).unwrap_or(PAGE);
                }
            }
        }
    });
    assert!(filled >= count / 16 && raw >= count / 16 && filled + raw < count / 4);
    assert!(our_bytes * 90 < their_bytes * 100, "{our_bytes} bytes, and liblz4 {their_bytes}");
}

fn it_decompresses_what_the_cpu_compresses(device: &Arc<OpenDevice>, count: usize) {
    let pages = pages(count);
    let (mut slots, blocks) = stored_by_cpu(&pages);
    let memory = filled_with(device, &mut slots).unwrap();
    let found = decompress_all(&memory, codec(device), &blocks).unwrap();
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
    let memory = filled_with(device, &mut slots).unwrap();
    let mut decompressor = codec(device).open_decompressor().unwrap();
    let staging = decompressor.staging();
    let host = staging.cpu as *mut [[u8; PAGE]; 2 * AT_ONCE + 1];
    let mut refused = 0;
    for blocks in blocks.chunks(AT_ONCE) {
        // SAFETY: the staging buffer is longer than that, and no job is running.
        unsafe { (*host).fill(GUARD) };
        let job = |(index, block): (usize, &StoredBlock)| DecompressJob {
            block: memory.place.at(block.offset),
            len: block.len as u32,
            key: block.key,
            host: staging.place.at((2 * index + 1) * PAGE),
        };
        let mut jobs: Vec<_> = blocks.iter().enumerate().map(job).collect();
        let mut intact = Vec::new();
        while intact.len() < blocks.len() {
            if !jobs.is_empty() {
                // SAFETY: the allocation and the staging buffer outlive this loop.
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
            let stored = &slots[block.offset / PAGE][..block.len];
            let is_intact = block::decompress(stored, block.key, &mut page);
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
        .map(|device| Allocation::allocate_one(&device, count * PAGE).unwrap());
    let mut expected = [const { Vec::new() }; 3];
    compress(device, count, |queue, batch| {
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
    let memory = filled_with(&device, &mut slots).unwrap();
    let mut buffer = [[0xee; PAGE]; 2];
    let mut data = Data::from(buffer.as_flattened_mut());
    let mut queue = DecompressQueue::open(&device, codec(&device), Engine::Auto).unwrap();
    let mut verdicts = Vec::new();
    // Each in turn is staged at the start of the buffer.
    for block in [blocks[0], StoredBlock { key: 0, ..blocks[0] }] {
        // SAFETY: the queue is drained while the allocation lives.
        unsafe { queue.push(&memory, block, None, &mut data, 0) };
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
    let memory = filled_with(&device, &mut slots).unwrap();
    let grace = Grace::new();
    let mut reader = grace.reader();
    let mut page = [0; PAGE];
    let mut data = Data::from(&mut page[..]);
    let mut transfers = Transfers::new(Engine::Auto, None);
    let mut batch = Batch::default();
    let step = transfers.decompress(&mut batch, (&reader, &memory), blocks[0], &mut data, 7);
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
