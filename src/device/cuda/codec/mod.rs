//! Compressing and decompressing pages with CUDA kernels, which are in this folder.

mod compressor;
mod decompressor;

use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use self::compressor::CudaCompressor;
use self::decompressor::CudaDecompressor;
use super::context::{Context, load_kernel};
use super::driver::attribute;
use crate::device::{Codec, Compressor, Decompressor, Result};

const COMPRESS: &str = concat!(include_str!("pack.ptx"), "\0");
const DECOMPRESS: &str = concat!(include_str!("unpack.ptx"), "\0");
/// The threads that work on one page, as in `page.cuh`.
const THREADS: u32 = 256;

/// The kernels stay loaded until the context is destroyed.
pub struct CudaCodec {
    context: Arc<Context>,
    compress: sys::CUfunction,
    decompress: sys::CUfunction,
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
            compress: load_kernel(COMPRESS, c"pack")?,
            decompress: load_kernel(DECOMPRESS, c"unpack")?,
            multiprocessors: count.max(1),
        })
    }
}

impl Codec for CudaCodec {
    fn has_neighbour(&self, now_ns: u64) -> bool {
        self.context.sharing.giving_way(now_ns)
    }

    fn open_compressor(&self) -> Result<Box<dyn Compressor>> {
        Ok(Box::new(CudaCompressor::new(&self.context, self.compress, self.multiprocessors)?))
    }

    fn open_decompressor(&self) -> Result<Box<dyn Decompressor>> {
        Ok(Box::new(CudaDecompressor::new(&self.context, self.decompress, self.multiprocessors)?))
    }
}
