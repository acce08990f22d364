//! Who wants which disks parked.
//!
//! A disk stays parked while any hold has it. So when the host wakes up and lets go of its own hold,
//! the card stays free for the game that the user parked the disks for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::config::fit_for_name;
use crate::device::Spec;
use crate::disk::Process;
use crate::records::Record;
use crate::text::quote::quoted;

/// The hold of a `park` that names none.
pub const USER: &str = "user";
/// The hold that the package takes before a suspend.
const SLEEP: &str = "sleep";
const MOST_HOLDS: usize = 32;
const LONGEST_NAME: usize = 40;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Disks {
    Only(BTreeSet<String>),
    /// Also those that are added meanwhile, which start on `place`.
    All {
        place: Spec,
        except: BTreeSet<String>,
    },
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Hold {
    disks: Disks,
    /// It ends by itself once this process has.
    process: Option<Process>,
}

impl Disks {
    fn contains(&self, disk: &str) -> bool {
        match self {
            Self::Only(disks) => disks.contains(disk),
            Self::All { except, .. } => !except.contains(disk),
        }
    }

    fn insert(&mut self, disk: &str) {
        match self {
            Self::Only(disks) => disks.insert(disk.into()),
            Self::All { except, .. } => except.remove(disk),
        };
    }

    fn remove(&mut self, disk: &str) {
        match self {
            Self::Only(disks) => disks.remove(disk),
            Self::All { except, .. } => except.insert(disk.into()),
        };
    }
}

/// By name.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Holds(BTreeMap<String, Hold>);

impl Record for Holds {
    const KEY: &str = "holds";
}

impl Holds {
    /// Takes one disk or all under the hold `name`. Saying so twice changes nothing.
    pub fn take(
        &mut self,
        name: &str,
        disk: Option<&str>,
        to: &Spec,
        process: Option<Process>,
    ) -> Result<()> {
        ensure!(
            (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(fit_for_name),
            "a hold's name is up to {LONGEST_NAME} letters, digits, '-', '_' and '.', not {}",
            quoted(name)
        );
        ensure!(
            self.0.len() < MOST_HOLDS || self.0.contains_key(name) || [USER, SLEEP].contains(&name),
            "there are {MOST_HOLDS} holds already: `status` lists them, and `unpark --hold` ends one"
        );
        let new = Hold { disks: Disks::Only(BTreeSet::new()), process };
        let hold = self.0.entry(name.into()).or_insert(new);
        // Saying it again may make a hold last longer, and never shorter.
        if hold.process != process {
            hold.process = None;
        }
        match disk {
            Some(disk) => hold.disks.insert(disk),
            None => hold.disks = Disks::All { place: to.clone(), except: BTreeSet::new() },
        }
        Ok(())
    }

    /// Lets one disk or all go from the hold `name`.
    pub fn release(&mut self, name: &str, disk: Option<&str>) {
        match (self.0.get_mut(name), disk) {
            (Some(hold), Some(disk)) => hold.disks.remove(disk),
            _ => drop(self.0.remove(name)),
        }
        self.drop_empty();
    }

    /// Makes the hold `name` what it was in `earlier`.
    pub fn put_back(&mut self, name: &str, earlier: &Self) {
        match earlier.0.get(name) {
            Some(hold) => self.0.insert(name.into(), hold.clone()),
            None => self.0.remove(name),
        };
    }

    /// A later disk of the same name has nothing to do with this one.
    pub fn forget(&mut self, disk: &str) {
        for hold in self.0.values_mut() {
            let (Disks::Only(named) | Disks::All { except: named, .. }) = &mut hold.disks;
            named.remove(disk);
        }
        self.drop_empty();
    }

    fn drop_empty(&mut self) {
        self.0.retain(|_, hold| hold.disks != Disks::Only(BTreeSet::new()));
    }

    pub fn names_on(&self, disk: &str) -> Vec<String> {
        self.0
            .iter()
            .filter(|(_, hold)| hold.disks.contains(disk))
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Whether the host is about to be suspended, or has only just woken.
    pub fn is_host_asleep(&self) -> bool {
        self.0.contains_key(SLEEP)
    }

    /// Where a new disk has to start, if all disks are parked.
    pub fn place_for_new_disks(&self) -> Option<Spec> {
        self.0.values().find_map(|hold| match &hold.disks {
            Disks::All { place, .. } => Some(place.clone()),
            Disks::Only(_) => None,
        })
    }

    /// A hold whose process has ended without letting go, as after a SIGKILL.
    pub fn find_abandoned(&self) -> Option<String> {
        let abandoned =
            self.0.iter().find(|(_, hold)| hold.process.is_some_and(Process::has_ended));
        abandoned.map(|(name, _)| name.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_held_until_each_name_has_let_go_once() {
        let mut holds = Holds::default();
        for (name, disk) in [(USER, Some("a")), (USER, Some("a")), ("sleep", None)] {
            holds.take(name, disk, &Spec::RAM, None).unwrap();
        }
        assert_eq!(holds.names_on("a"), ["sleep", USER]);
        assert_eq!(
            (holds.names_on("new"), holds.place_for_new_disks()),
            (vec!["sleep".into()], Some(Spec::RAM))
        );
        holds.release("sleep", Some("b"));
        assert!(holds.names_on("b").is_empty() && !holds.names_on("c").is_empty());
        holds.release("sleep", None);
        assert_eq!((holds.names_on("a"), holds.place_for_new_disks()), (vec![USER.into()], None));
        holds.release(USER, Some("a"));
        assert!(holds == Holds::default());
    }

    #[test]
    fn a_removed_disk_leaves_no_mark_on_the_next_of_its_name() {
        let mut holds = Holds::default();
        holds.take(USER, Some("a"), &Spec::RAM, None).unwrap();
        holds.take("all", None, &Spec::RAM, None).unwrap();
        holds.release("all", Some("a"));
        holds.forget("a");
        assert_eq!(holds.names_on("a"), ["all"]);
    }
}
