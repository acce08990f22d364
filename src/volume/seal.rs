//! Proof that exported memory still has its contents.
//!
//! After a GPU reset a driver may import memory that has been cleared. So each disk keeps a random
//! token on each GPU, its *seal*, and trusts that GPU's pieces only if the token reads back.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::records::{StoredSeal, Token};
use super::table::Volume;
use crate::device::Spec;
use crate::transfer::{Extent, OpenDevice};

const SEAL_LEN: usize = 4096;

impl Volume {
    /// Puts a seal on `device` unless an intact one is there.
    pub(super) fn seal(&self, device: &Arc<OpenDevice>) -> Result<()> {
        let mut seals = self.seals.lock();
        let spec = &device.spec;
        if *spec == Spec::RAM || seals.contains(&(spec.clone(), true)) {
            return Ok(());
        }
        // A new token must not vouch for pieces that could not be had under the old one.
        ensure!(
            !self.backings().any(|(_, it)| it.is_out_of_reach() && it.placement.device == *spec),
            "{spec} has lost pieces of this disk: `restart` tries them again, and `wipe` gives them up"
        );
        let mut extents = Extent::allocate(device, &[SEAL_LEN])?;
        let mut extent = extents.pop().context("the device returned no memory")?;
        let mut token = fastrand::u128(1..).to_le_bytes();
        extent.write(0, &mut token)?;
        let export = extent.export()?.context("the device cannot export memory")?;
        self.ledger.put_seal(spec, &StoredSeal { token, export })?;
        seals.push((spec.clone(), true));
        Ok(())
    }

    /// Fails unless the seal on `device` reads back.
    pub(super) fn check_seal(
        &self,
        device: &Arc<OpenDevice>,
        seal: Option<StoredSeal>,
    ) -> Result<()> {
        let seal = seal.context("its token is missing")?;
        let mut found = Token::default();
        Extent::import(device, seal.export, SEAL_LEN)?.read(0, &mut found)?;
        ensure!(found == seal.token, "{} has lost its contents, as after a reset", device.spec);
        self.seals.lock().push((device.spec.clone(), true));
        Ok(())
    }

    /// Frees the seals on devices that hold nothing else of this disk.
    pub(super) fn prune_seals(&self) -> Result<()> {
        // No thin piece can appear meanwhile.
        let _targets = self.targets.lock();
        let mut seals = self.seals.lock();
        let in_use = |device: &Spec| self.backings().any(|(_, it)| it.placement.device == *device);
        for (device, _) in seals.extract_if(.., |(device, _)| !in_use(device)) {
            self.ledger.delete_seal(&device)?;
        }
        Ok(())
    }
}
