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

impl CompressQueue {
    pub fn device(&self) -> &Arc<OpenDevice> {
        &self.device
    }
}
