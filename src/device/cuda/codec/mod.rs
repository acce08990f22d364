//! Packing and unpacking pages with CUDA kernels, which are in this folder.

mod packer;
mod unpacker;

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use self::packer::CudaPacker;
use self::unpacker::CudaUnpacker;
use super::context::{Context, load_kernel};
use super::driver::attribute;
use crate::device::{Codec, Packer, Result, Unpacker};

const PACK: &str = concat!(include_str!("pack.ptx"), "\0");
const UNPACK: &str = concat!(include_str!("unpack.ptx"), "\0");
/// The threads that work on one page, as in `page.cuh`.
const THREADS: u32 = 256;

/// The kernels stay loaded until the context is destroyed.
pub struct CudaCodec {
    context: Arc<Context>,
    pack: sys::CUfunction,
    unpack: sys::CUfunction,
    multiprocessors: u32,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaCodec {}
// SAFETY: as above.
unsafe impl Sync for CudaCodec {}

impl CudaCodec {
    pub fn load(context: &Arc<Context>) -> Result<Self> {
        let _entered = context.enter()?;
        let count = attribute(context.device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        Ok(Self {
            context: context.clone(),
            pack: load_kernel(PACK, c"pack")?,
            unpack: load_kernel(UNPACK, c"unpack")?,
            multiprocessors: count.max(1),
        })
    }
}

impl Codec for CudaCodec {
    fn has_neighbour(&self, now_ns: u64) -> bool {
        self.context.sharing.giving_way(now_ns)
    }

    fn open_packer(&self) -> Result<Box<dyn Packer>> {
        Ok(Box::new(CudaPacker::new(&self.context, self.pack, self.multiprocessors)?))
    }

    fn open_unpacker(&self) -> Result<Box<dyn Unpacker>> {
        Ok(Box::new(CudaUnpacker::new(&self.context, self.unpack, self.multiprocessors)?))
    }
}
