//! Random multi-segment I/O through libblkio, checked against a byte array.
//!
//! It shares no code with `bench` and `selftest`, since it is what checks the daemon independently.

use std::mem::MaybeUninit;
use std::path::Path;

use blkio::{Blkio, Blkioq, ReqFlags, iovec};

use super::PATIENCE;
use super::model::data;

const DEPTH: usize = 8;
const SLOT: usize = 512 << 10;

/// Each queue has a thread, and owns one part of the disk and of `model`.
pub fn check(socket: &Path, model: &mut [u8], queues: usize, rounds: usize) {
    check_while(socket, model, queues, |rounds_done| rounds_done < rounds);
}

/// Like [`check`], for as long as `go_on` says so. libblkio never reconnects.
pub fn check_while(
    socket: &Path,
    model: &mut [u8],
    queues: usize,
    go_on: impl Fn(usize) -> bool + Sync,
) {
    let mut connection = Blkio::new("virtio-blk-vhost-user").unwrap();
    connection.set_str("path", socket.to_str().unwrap()).unwrap();
    connection.connect().unwrap();
    assert_eq!(connection.get_u64("capacity").unwrap(), model.len() as u64);
    let block = connection.get_i32("request-alignment").unwrap() as usize;
    connection.set_i32("num-queues", queues as i32).unwrap();
    let started = connection.start().unwrap();
    let region = connection.alloc_mem_region(queues * DEPTH * SLOT).unwrap();
    connection.map_mem_region(&region).unwrap();
    // SAFETY: the region is mapped until `connection` is dropped, and the daemon touches a buffer
    // only while its request is in flight, when we do not.
    let buffers = unsafe { std::slice::from_raw_parts_mut(region.addr as *mut u8, region.len) };
    buffers.fill(1);
    let part = model.len() / queues / 4096 * 4096;
    std::thread::scope(|scope| {
        let shares = model.chunks_mut(part).zip(buffers.chunks_mut(DEPTH * SLOT));
        for (index, (mut queue, (model, buffers))) in
            started.queues.into_iter().zip(shares).enumerate()
        {
            let mut rng = fastrand::Rng::with_seed(index as u64);
            let go_on = &go_on;
            scope.spawn(move || {
                let mut rounds_done = 0;
                while go_on(rounds_done) {
                    round(&mut queue, (index * part, block), model, buffers, &mut rng);
                    rounds_done += 1;
                }
            });
        }
    });
}

fn round(
    queue: &mut Blkioq,
    (base, block): (usize, usize),
    model: &mut [u8],
    buffers: &mut [u8],
    rng: &mut fastrand::Rng,
) {
    let (zone, flags) = (model.len() / DEPTH / block * block, ReqFlags::empty());
    let (mut reads, mut vectors) = (Vec::new(), Vec::new());
    for slot in 0..DEPTH {
        let lens: Vec<_> = (0..rng.usize(1..8)).map(|_| block.max(512 << rng.u32(..8))).collect();
        let start = slot * zone + rng.usize(..=(zone - lens.iter().sum::<usize>()) / block) * block;
        let (writing, mut offset, mut vector) = (rng.bool(), start, Vec::new());
        for (index, len) in lens.into_iter().enumerate() {
            let at = slot * SLOT + (7 - index) * (SLOT / 8);
            buffers[at..][..len].copy_from_slice(&data(slot % 2 == 0, rng.u64(..), len as u64));
            if writing {
                model[offset..][..len].copy_from_slice(&buffers[at..][..len]);
            } else {
                reads.push((at, offset, len));
            }
            vector.push(iovec { iov_base: buffers[at..].as_mut_ptr().cast(), iov_len: len });
            offset += len;
        }
        let submit = if writing { Blkioq::writev } else { Blkioq::readv };
        submit(queue, (base + start) as u64, vector.as_ptr(), vector.len() as u32, slot, flags);
        vectors.push(vector);
    }
    let mut completions = [const { MaybeUninit::uninit() }; DEPTH];
    assert_eq!(queue.do_io(&mut completions, DEPTH, Some(&mut { PATIENCE }), None).unwrap(), DEPTH);
    // SAFETY: all were just filled.
    assert!(completions.iter().all(|it| unsafe { it.assume_init_ref() }.ret == 0));
    for (at, offset, len) in reads {
        assert!(buffers[at..][..len] == model[offset..][..len], "wrong data at {}", base + offset);
    }
}
