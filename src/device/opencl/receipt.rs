//! The commands that end each batch by asking the device's witness.
//!
//! OpenCL has no notion of a reset, and Rusticl reports a command as complete when amdgpu has
//! skipped it.

use std::ptr::null_mut;

use opencl3::command_queue::CommandQueue;
use opencl3::event::Event;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE};
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING};

use super::error::failed;
use crate::device::Result;
use crate::device::witness::{ANSWER_LEN, Witness};

/// A buffer on the device that holds `bytes`.
fn upload(
    context: &opencl3::context::Context,
    queue: &CommandQueue,
    bytes: &[u8],
) -> Result<Buffer<u8>> {
    // SAFETY: no host pointer is passed, and the write is done with `bytes` when it returns.
    unsafe {
        let buffer = Buffer::create(context, CL_MEM_READ_WRITE, bytes.len(), null_mut());
        let mut buffer = buffer.map_err(failed("clCreateBuffer"))?;
        let written = queue.enqueue_write_buffer(&mut buffer, CL_BLOCKING, 0, bytes, &[]);
        written.and_then(|event| event.wait()).map_err(failed("clEnqueueWriteBuffer"))?;
        Ok(buffer)
    }
}

/// A device's witness, in its memory.
pub struct ResidentWitness {
    expected: Witness,
    buffer: Buffer<u8>,
}

impl ResidentWitness {
    pub fn new(context: &opencl3::context::Context, queue: &CommandQueue) -> Result<Self> {
        let expected = Witness::new();
        Ok(Self { buffer: upload(context, queue, expected.bytes())?, expected })
    }
}

/// One question to the witness.
pub struct Receipt {
    offset: usize,
    /// The host address at which the answer arrives.
    answer: usize,
}

impl Receipt {
    /// # Safety
    /// Its commands have finished, and the memory for the answer is still there.
    pub unsafe fn check(&self, witness: &ResidentWitness) -> Result<()> {
        // SAFETY: as the caller promises.
        let answer = unsafe { (self.answer as *const [u8; ANSWER_LEN]).read_volatile() };
        witness.expected.check(self.offset, answer)
    }
}

/// A device queue's own buffer on the device, through which answers pass. A driver may serve a plain read
/// with the CPU, which would show nothing of the GPU. A copy between buffers needs the GPU.
pub struct Relay(Buffer<u8>);

impl Relay {
    pub fn new(context: &opencl3::context::Context, queue: &CommandQueue) -> Result<Self> {
        upload(context, queue, &[0; ANSWER_LEN]).map(Self)
    }

    /// Queues a question behind everything else in `queue`, which runs in order.
    ///
    /// # Safety
    /// `answer` is the address of `ANSWER_LEN` bytes that are left alone until `events` finish.
    pub unsafe fn ask(
        &mut self,
        queue: &CommandQueue,
        witness: &ResidentWitness,
        answer: usize,
        events: &mut Vec<Event>,
    ) -> Result<Receipt> {
        let offset = witness.expected.next_question();
        // SAFETY: both ranges lie in their buffers, and the caller vouches for the host's.
        unsafe {
            let copy =
                queue.enqueue_copy_buffer(&witness.buffer, &mut self.0, offset, 0, ANSWER_LEN, &[]);
            events.push(copy.map_err(failed("clEnqueueCopyBuffer"))?);
            let host = std::slice::from_raw_parts_mut(answer as *mut u8, ANSWER_LEN);
            let read = queue.enqueue_read_buffer(&self.0, CL_NON_BLOCKING, 0, host, &[]);
            events.push(read.map_err(failed("clEnqueueReadBuffer"))?);
        }
        Ok(Receipt { offset, answer })
    }
}
