// SHIM: the whole file.
use super::{Capabilities, Device, Op, Place, Result};

impl dyn Device + '_ {
    pub fn traits(&self) -> Capabilities {
        self.capabilities()
    }
    pub fn has_kernel(&self) -> bool {
        self.capabilities().has_kernel
    }
    pub fn has_codec(&self) -> bool {
        self.capabilities().has_codec
    }
    pub fn never_evicts(&self) -> bool {
        self.capabilities().never_evicts
    }
    pub fn is_storage(&self) -> bool {
        self.capabilities().is_storage
    }
    pub fn pinning_stalls_device_queues(&self) -> bool {
        !self.capabilities().pins_without_stalling
    }
    pub unsafe fn copy_plainly(&self, op: Op, disk: Place, host: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.copy_blocking(op, disk, host) }
    }
}
