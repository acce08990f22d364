//! Packing and unpacking pages on a GPU, for compressed disks. Nothing here is loaded or allocated
//! until such a disk asks for it. Whenever a GPU cannot or should not do the work, the caller is
//! told so, and uses the CPU's code in `device::block`.

mod device_codec;
mod pack_queue;
mod proof;
mod shapes;
#[cfg(test)]
mod tests;
mod unpack_queue;
mod unpackers;
mod watched;

pub(super) use device_codec::DeviceCodec;
pub use pack_queue::PackQueue;
pub use unpack_queue::StoredBlock;
pub(super) use unpackers::Unpackers;
