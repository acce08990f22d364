//! A ublk device that keeps nothing: the yardstick of `examples/measure-host`.
//!
//! It answers every request at once, and is built from libublk alone. It prints its block device's
//! path, and serves it until its standard input closes.

use std::io::Read;

use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::{BufDescList, UblkDev, UblkIOCtx, UblkQueue};
use libublk::{BufDesc, UblkError, UblkFlags, UblkIORes};

const SIZE: u64 = 1 << 30;

fn serve_queue(index: u16, device: &UblkDev) {
    let buffers = device.alloc_queue_io_bufs();
    let answer = |queue: &UblkQueue, tag: u16, _: &UblkIOCtx| {
        let done = UblkIORes::Result((queue.get_iod(tag).nr_sectors * 512) as i32);
        let buffer = BufDesc::Slice(buffers[usize::from(tag)].as_slice());
        queue.complete_io_cmd_unified(tag, buffer, Ok(done)).expect("an answer is refused");
    };
    UblkQueue::new(index, device)
        .and_then(|queue| queue.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers))))
        .expect("a queue does not start")
        .wait_and_handle_io(answer);
}

fn main() -> Result<(), UblkError> {
    // The queues are those of a host disk.
    let control = UblkCtrlBuilder::default()
        .name("null")
        .nr_queues(std::thread::available_parallelism()?.get().min(4) as u16)
        .depth(128)
        .io_buf_bytes(128 << 10)
        .dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV)
        .build()?;
    let describe = |device: &mut UblkDev| {
        device.set_default_params(SIZE);
        Ok(())
    };
    let await_end = |control: &UblkCtrl| {
        println!("{}", control.get_bdev_path());
        let _ = std::io::stdin().read_to_end(&mut Vec::new());
        control.kill_dev().expect("the device does not stop");
    };
    control.run_target(describe, serve_queue, await_end).map(drop)
}
