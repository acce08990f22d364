//! SHIM: the whole of this file.

use std::sync::Arc;
use std::time::Duration;

use super::health::Traffic;
use super::proof::CopyMethods;
use super::{CompressQueue, Extent, OpenDevice, Verdict};
use crate::device::{Export, Spec, numbering};

impl OpenDevice {
    pub fn ways(&self) -> &CopyMethods {
        &self.proof.methods
    }
    pub fn proof_time(&self) -> Duration {
        self.proof.took
    }
    pub fn traffic(&self) -> Traffic {
        self.health.traffic()
    }
    pub fn portable_name(&self) -> Spec {
        numbering::portable_name(&self.info)
    }
}

impl CopyMethods {
    pub fn verdicts(&self) -> &[Verdict] {
        &self.verdicts
    }
}

impl Extent {
    pub fn kept_export(&self) -> Option<&Export> {
        self.kept_export.as_ref()
    }
    pub fn is_unencrypted_file(&self) -> bool {
        self.memory.is_unencrypted_file()
    }
    pub fn warm(&self) {
        self.memory.warm()
    }
}

impl super::Pinner {
    pub fn start_for_own_memory(
        pinning: &Arc<super::Pinning>,
        grace: &Arc<super::Grace>,
    ) -> std::io::Result<Option<Self>> {
        Ok(Self::start(pinning, grace)?.inspect(Self::keep_idle_pins))
    }
}

impl CompressQueue {
    pub fn outcome(&self, index: usize) -> crate::device::block::Compressed {
        self.outcomes[index]
    }

    pub fn device(&self) -> &Arc<OpenDevice> {
        &self.device
    }
}
