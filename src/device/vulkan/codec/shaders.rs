//! The pipelines around `pack.comp` and `unpack.comp`.

use std::sync::Arc;

use crate::device::Result;
use crate::device::vulkan::context::Context;
use crate::device::vulkan::pipeline::Pipeline;

/// Whoever has pages in a batch holds on to these.
pub struct Shaders {
    pub context: Arc<Context>,
    pub compress: Pipeline,
    pub decompress: Pipeline,
}

impl Shaders {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let unbuilt = Pipeline::default();
        let mut shaders = Self { context: context.clone(), compress: unbuilt, decompress: unbuilt };
        shaders.compress.build(&context.device, include_bytes!("pack.spv"))?;
        shaders.decompress.build(&context.device, include_bytes!("unpack.spv"))?;
        Ok(shaders)
    }
}

impl Drop for Shaders {
    fn drop(&mut self) {
        // SAFETY: every compressor and decompressor is gone, and has waited for its batches.
        unsafe {
            self.compress.destroy(&self.context.device);
            self.decompress.destroy(&self.context.device);
        }
    }
}
