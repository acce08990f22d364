//! Finds out whether a driver works on host memory in place.
//!
//! OpenCL lets a driver keep a copy of a buffer's host memory, and write that back whenever the
//! buffer is mapped. On a guest's pages, that would undo what the guest has stored meanwhile.

use std::sync::Arc;

use super::context::Context;
use super::memory::{HostBuffer, UnmappedBuffer};
use crate::device::{Error, Result, guest_like_file};
use crate::sys::mapping::Mapping;

const LEN: usize = 64 << 10;

/// Pins and unpins scratch memory, and stores to it between the steps as a running guest would.
pub fn prove(context: &Arc<Context>) -> Result<()> {
    if crate::sys::test_switch::on("no-in-place-proof") {
        return Ok(());
    }
    let refusal = || Error::unsupported("the OpenCL driver keeps a copy of host memory");
    // Rusticl decides for each buffer, so no trial speaks for the next. It also moves data to and
    // from the host with the CPU, so a pin would gain nothing.
    if context.platform_name().is_some_and(|name| name.contains("rusticl")) {
        return Err(refusal());
    }
    let memory = Mapping::shared(guest_like_file(LEN)?, 0, LEN)?;
    let store = |byte: u8| memory.bytes().copy_from(&[byte; LEN]);
    let still_holds = |byte: u8| {
        let mut found = vec![0u8; LEN];
        memory.bytes().copy_to(&mut found);
        if found == [byte; LEN] { Ok(()) } else { Err(refusal()) }
    };

    store(1);
    // SAFETY: the mapping is dropped after the buffer.
    let created = unsafe { UnmappedBuffer::new(context, Some(memory.as_ptr()), LEN) }?;
    store(2);
    let mapped: HostBuffer = created.map()?;
    still_holds(2)?;
    store(3);
    drop(mapped);
    still_holds(3)
}
