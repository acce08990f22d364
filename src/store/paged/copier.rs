//! Copying many blocks between slots and host memory, for the threads that may block.

use super::slot::Slot;
use super::store::Store;
use crate::device::Op;
use crate::device::block::PAGE;
use crate::store::linear::HeapIo;
use crate::store::range::Progress;
use crate::sys::now_ns;
use crate::transfer::{Batch, Data, back_off};

/// A slot, how many of its bytes to copy, and the buffer for them.
pub type Block<'a> = (Slot, usize, &'a mut [u8; PAGE]);

/// Says for each block whether it was copied. The caller sees that its slots are not reused.
pub fn copy_blocks<'a>(
    store: &'a Store,
    op: Op,
    blocks: impl IntoIterator<Item = Block<'a>>,
) -> Vec<bool> {
    let mut io = HeapIo::new(&store.space.heap, store.engine, None);
    let mut batch = Batch::default();
    batch.renew(usize::MAX);
    let mut copied = Vec::new();
    let mut jobs = 0;
    let mut data = Data::default();
    let mut last_progress = now_ns();
    let mut wait = |io: &mut HeapIo<'_>, copied: &mut [bool], jobs: &mut u32| {
        let progress = io.reap(false, |index, succeeded| {
            *jobs -= 1;
            copied[index as usize] &= succeeded;
        });
        if progress {
            last_progress = now_ns();
        }
        back_off(now_ns() - last_progress);
    };
    for (index, (slot, len, buffer)) in (0..).zip(blocks) {
        copied.push(true);
        let mut range = slot.range(len);
        data.set_to(buffer.as_mut_slice().into());
        loop {
            match io.start(&mut batch, op, &mut range, &mut data, index, &mut jobs) {
                Progress::Started => break,
                Progress::Blocked => wait(&mut io, &mut copied, &mut jobs),
                Progress::Failed => {
                    copied[index as usize] = false;
                    break;
                }
            }
        }
    }
    while jobs > 0 {
        wait(&mut io, &mut copied, &mut jobs);
    }
    drop(io);
    if copied.contains(&false) {
        store.space.notice_losses();
    }
    copied
}
