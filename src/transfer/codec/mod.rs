//! Compressing and decompressing pages on a GPU, for compressed disks. Nothing here is loaded or allocated
//! until such a disk asks for it. Whenever a GPU cannot or should not do the work, the caller is
//! told so, and uses the CPU's code in `device::block`.

mod compress_queue;
mod decompress_queue;
mod decompressors;
mod device_codec;
mod proof;
mod shapes;
#[cfg(test)]
mod tests;
mod watched;

pub use compress_queue::CompressQueue;
pub use decompress_queue::StoredBlock;
pub(super) use decompressors::Decompressors;
pub(super) use device_codec::DeviceCodec;
