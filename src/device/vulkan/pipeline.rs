//! A compute pipeline around a shader whose only argument is the address of a table.

use ash::vk;

use super::discover::failed;
use crate::device::Result;

/// Only handles. Whoever has built it destroys it.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Pipeline {
    module: vk::ShaderModule,
    pub layout: vk::PipelineLayout,
    pub raw: vk::Pipeline,
}

impl Pipeline {
    /// Whatever the outcome, `destroy` frees what was made.
    pub fn build(&mut self, device: &ash::Device, spirv: &[u8]) -> Result<()> {
        let code = ash::util::read_spv(&mut std::io::Cursor::new(spirv))?;
        let compute = vk::ShaderStageFlags::COMPUTE;
        let table_address = [vk::PushConstantRange::default().stage_flags(compute).size(8)];
        // SAFETY: the descriptions are valid, and the device has buffer addresses enabled.
        unsafe {
            let info = vk::ShaderModuleCreateInfo::default().code(&code);
            self.module =
                device.create_shader_module(&info, None).map_err(failed("vkCreateShaderModule"))?;
            let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&table_address);
            self.layout = device
                .create_pipeline_layout(&info, None)
                .map_err(failed("vkCreatePipelineLayout"))?;
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(compute)
                .module(self.module)
                .name(c"main");
            let info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(self.layout);
            let made = device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
            self.raw = made.map_err(|(_, error)| failed("vkCreateComputePipelines")(error))?[0];
        }
        Ok(())
    }

    /// # Safety
    /// No command uses the pipeline, and it is not used again.
    pub unsafe fn destroy(&self, device: &ash::Device) {
        // SAFETY: as the caller promises. Null handles are allowed.
        unsafe {
            device.destroy_pipeline(self.raw, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_shader_module(self.module, None);
        }
    }
}
