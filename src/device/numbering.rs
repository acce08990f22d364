//! Keeps a name such as `cuda:1` on the same card for a daemon's whole life.
//!
//! Drivers number their cards anew in each process, so when one card vanishes, the next process
//! finds the others under new indexes. Pieces, faults and metrics all know a device by its name. So
//! the first process that lists a card records which card the name stands for, and later processes
//! renumber their listings to match. Earlier releases recorded nothing, so the first process after
//! an upgrade goes by the driver's order.

use std::collections::HashMap;
use std::sync::LazyLock;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Error, Info, Result, Spec};
use crate::records::{RecordStore, Records};

/// The record that maps each name to an [`Identity`].
const KEY: &str = "cards";

/// What tells one of an API's devices from the others, in any process.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Identity {
    pci: Option<String>,
    /// How many devices with the same `pci` were listed before this one. Two drivers of one API can
    /// both show a card, and several devices may have no address.
    occurrence: usize,
}

#[derive(Default)]
struct Numbering {
    identities: HashMap<Spec, Identity>,
    /// Each device's index in its driver's latest listing.
    driver_indexes: HashMap<Spec, usize>,
    record_store: RecordStore,
}

/// The numbering is global, since each driver numbers its devices once for the whole process.
static NUMBERING: LazyLock<Mutex<Numbering>> = LazyLock::new(Mutex::default);

impl Numbering {
    fn renumber(&mut self, listed: Vec<Info>) -> anyhow::Result<Vec<Info>> {
        let mut identities = self.identities.clone();
        let mut renumbered: Vec<Info> = Vec::new();
        for mut info in listed {
            let driver_index = info.index;
            let occurrence = renumbered.iter().filter(|other| other.pci == info.pci).count();
            let identity = Identity { pci: info.pci.clone(), occurrence };
            let known_index = identities.iter().find_map(|(name, known)| match name {
                Spec::Index(api, index) if *api == info.api && *known == identity => Some(*index),
                _ => None,
            });
            if let Some(index) = known_index {
                info.index = index;
            } else {
                while identities.contains_key(&info.spec()) {
                    info.index += 1;
                }
                identities.insert(info.spec(), identity);
            }
            self.driver_indexes.insert(info.spec(), driver_index);
            renumbered.push(info);
        }
        // A name is on record before any data is stored under it.
        if identities != self.identities {
            self.record_store.put(KEY, &identities, None)?;
            self.identities = identities;
        }
        Ok(renumbered)
    }
}

/// Takes over the names that earlier processes have given, and records new ones in `record_store`.
pub fn restore(records: &mut Records, record_store: &RecordStore) -> anyhow::Result<()> {
    let identities = records.take_value(KEY)?.unwrap_or_default();
    *NUMBERING.lock() =
        Numbering { identities, record_store: record_store.clone(), ..Numbering::default() };
    Ok(())
}

/// Gives the devices that one API has `listed` the indexes by which this daemon knows them.
pub(super) fn renumber(listed: Vec<Info>) -> Result<Vec<Info>> {
    let renumbered = NUMBERING.lock().renumber(listed);
    renumbered.map_err(|error| Error::other(format!("cannot record its devices: {error:#}")))
}

/// The device with the index that its driver has for it in this process.
pub(super) fn as_the_driver_lists(info: &Info) -> Info {
    let index = NUMBERING.lock().driver_indexes.get(&info.spec()).copied();
    Info { index: index.unwrap_or(info.index), ..info.clone() }
}

/// The address of the card that `name` stands for, even if no driver shows that card any more.
pub(super) fn address_of(name: &Spec) -> Option<String> {
    NUMBERING.lock().identities.get(name)?.pci.clone()
}

/// A name by which a process that lacks the daemon's records finds the device.
pub fn portable_name(info: &Info) -> Spec {
    let identity = NUMBERING.lock().identities.get(&info.spec()).cloned();
    match identity {
        Some(Identity { pci: Some(address), occurrence: 0 }) => Spec::Pci(Some(info.api), address),
        _ => as_the_driver_lists(info).spec(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{Api, ram};

    /// The indexes of devices that a driver lists at these addresses. `""` is no address.
    fn indexes(numbering: &mut Numbering, addresses: &[&str]) -> Vec<usize> {
        let info = |(index, address): (usize, &&str)| Info {
            api: Api::Vulkan,
            index,
            pci: (!address.is_empty()).then(|| address.to_string()),
            ..ram::info()
        };
        let listed = addresses.iter().enumerate().map(info).collect();
        numbering.renumber(listed).unwrap().iter().map(|info| info.index).collect()
    }

    #[test]
    fn a_card_keeps_its_index_and_no_other_card_ever_gets_it() {
        let numbering = &mut Numbering::default();
        assert_eq!(indexes(numbering, &["a", "b", "b", ""]), [0, 1, 2, 3]);
        assert_eq!(indexes(numbering, &["b", "b", ""]), [1, 2, 3]);
        assert_eq!(indexes(numbering, &["new", "", "b", "a"]), [4, 3, 1, 0]);
        assert_eq!(numbering.driver_indexes[&Spec::Index(Api::Vulkan, 0)], 3);
    }
}
