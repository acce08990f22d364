//! Who wants which disks parked.
//!
//! A disk stays parked while any hold has it. So when the host wakes up and lets go of its own hold,
//! the card stays free for the game that the user parked the disks for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::device::Spec;
use crate::disk::Process;
use crate::ledger::Record;
use crate::quote::quoted;

/// The hold of a `park` that names none.
pub const USER: &str = "user";
const MOST_HOLDS: usize = 32;
const LONGEST_NAME: usize = 40;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Hold {
    /// If it is for all disks, future ones too: where a disk that is added meanwhile starts.
    all_disks_on: Option<Spec>,
    /// The disks that it has or, if it is for all, those that have been let go.
    disks: BTreeSet<String>,
    /// It ends by itself once this process has.
    process: Option<Process>,
}

impl Hold {
    fn has(&self, disk: &str) -> bool {
        self.all_disks_on.is_some() != self.disks.contains(disk)
    }

    fn set(&mut self, disk: &str, held: bool) {
        if held == self.all_disks_on.is_some() {
            self.disks.remove(disk);
        } else {
            self.disks.insert(disk.into());
        }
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
        let is_fit = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        ensure!(
            (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(is_fit),
            "a hold's name is up to {LONGEST_NAME} letters, digits, '-', '_' and '.', not {}",
            quoted(name)
        );
        ensure!(
            self.0.len() < MOST_HOLDS || self.0.contains_key(name),
            "there are {MOST_HOLDS} holds already: `status` lists them, and `unpark --hold` ends one"
        );
        let hold = self.0.entry(name.into()).or_default();
        hold.process = process;
        match disk {
            Some(disk) => hold.set(disk, true),
            None => {
                hold.all_disks_on = Some(to.clone());
                hold.disks.clear();
            }
        }
        Ok(())
    }

    /// Lets one disk or all go from the hold `name`.
    pub fn release(&mut self, name: &str, disk: Option<&str>) {
        match (self.0.get_mut(name), disk) {
            (Some(hold), Some(disk)) => hold.set(disk, false),
            _ => drop(self.0.remove(name)),
        }
        self.drop_empty();
    }

    /// A later disk of the same name has nothing to do with this one.
    pub fn forget(&mut self, disk: &str) {
        for hold in self.0.values_mut() {
            hold.disks.remove(disk);
        }
        self.drop_empty();
    }

    fn drop_empty(&mut self) {
        self.0.retain(|_, hold| hold.all_disks_on.is_some() || !hold.disks.is_empty());
    }

    pub fn names_on(&self, disk: &str) -> Vec<String> {
        self.0.iter().filter(|(_, hold)| hold.has(disk)).map(|(name, _)| name.clone()).collect()
    }

    /// Where a new disk has to start, if all disks are parked.
    pub fn place_for_new_disks(&self) -> Option<Spec> {
        self.0.values().find_map(|hold| hold.all_disks_on.clone())
    }

    /// A hold whose process has ended without letting go, as after a SIGKILL.
    pub fn find_abandoned(&self) -> Option<String> {
        let has_ended = |process: Process| Process::with_id(process.pid) != Some(process);
        let abandoned = self.0.iter().find(|(_, hold)| hold.process.is_some_and(has_ended));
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
