//! Who wants which disks parked.
//!
//! A *park request* has a name (`--hold`) and covers some disks or all. A disk stays parked while
//! any request covers it. So when the host wakes up and ends its own request, the card stays free
//! for the game that the user parked the disks for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::config::fit_for_name;
use crate::device::Spec;
use crate::disk::Process;
use crate::records::Record;
use crate::text::quote::quoted;

/// The request of a `park` that names none.
pub const USER: &str = "user";
/// The request that the package takes before a suspend.
const SLEEP: &str = "sleep";
const MOST_REQUESTS: usize = 32;
const LONGEST_NAME: usize = 40;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Disks {
    /// By name.
    Only(BTreeSet<String>),
    /// Also the disks that are added meanwhile, which start on `place`.
    All { place: Spec, except: BTreeSet<String> },
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct ParkRequest {
    disks: Disks,
    /// The request ends with this process.
    process: Option<Process>,
    /// The data is not in [`Spec::PARKING_PLACE`], and so stays exactly where it is. That is
    /// assumed of an earlier release's request, which does not say.
    #[serde(default = "yes")]
    names_a_place: bool,
}

fn yes() -> bool {
    true
}

impl ParkRequest {
    fn covers(&self, disk: &str) -> bool {
        match &self.disks {
            Disks::Only(disks) => disks.contains(disk),
            Disks::All { except, .. } => !except.contains(disk),
        }
    }
}

/// By name.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ParkRequests(BTreeMap<String, ParkRequest>);

impl Record for ParkRequests {
    const KEY: &str = "holds";
}

impl ParkRequests {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Fails unless a request called `name` may be added.
    pub fn check_name(&self, name: &str) -> Result<()> {
        ensure!(
            (1..=LONGEST_NAME).contains(&name.len()) && name.chars().all(fit_for_name),
            "a hold's name is up to {LONGEST_NAME} letters, digits, '-', '_' and '.', not {}",
            quoted(name)
        );
        let needs_no_room = self.0.contains_key(name) || [USER, SLEEP].contains(&name);
        ensure!(
            needs_no_room || self.0.len() < MOST_REQUESTS,
            "there are {MOST_REQUESTS} holds already: `status` lists them, and `unpark --hold` ends one"
        );
        Ok(())
    }

    /// Lets the request `name` cover one disk or all. Doing so twice changes nothing.
    pub fn add(&mut self, name: &str, disk: Option<&str>, to: &Spec, process: Option<Process>) {
        let new =
            ParkRequest { disks: Disks::Only(BTreeSet::new()), process, names_a_place: false };
        let request = self.0.entry(name.into()).or_insert(new);
        request.names_a_place |= *to != Spec::PARKING_PLACE;
        // Repeating a request may make it last longer, and never shorter.
        request.process.take_if(|earlier| Some(*earlier) != process);
        match (&mut request.disks, disk) {
            (Disks::Only(disks), Some(disk)) => _ = disks.insert(disk.into()),
            (Disks::All { except, .. }, Some(disk)) => _ = except.remove(disk),
            (disks, None) => *disks = Disks::All { place: to.clone(), except: BTreeSet::new() },
        }
    }

    /// Takes one disk or all out of the request `name`.
    pub fn release(&mut self, name: &str, disk: Option<&str>) {
        match (self.0.get_mut(name).map(|request| &mut request.disks), disk) {
            (Some(Disks::Only(disks)), Some(disk)) => _ = disks.remove(disk),
            (Some(Disks::All { except, .. }), Some(disk)) => _ = except.insert(disk.into()),
            _ => _ = self.0.remove(name),
        }
        self.drop_empty();
    }

    /// Makes the request `name` what it was in `earlier`.
    pub fn put_back(&mut self, name: &str, mut earlier: Self) {
        self.0.remove(name);
        self.0.extend(earlier.0.remove_entry(name));
    }

    /// Forgets a removed disk, so that a later disk of the same name starts afresh.
    pub fn forget(&mut self, disk: &str) {
        for request in self.0.values_mut() {
            let (Disks::Only(named) | Disks::All { except: named, .. }) = &mut request.disks;
            named.remove(disk);
        }
        self.drop_empty();
    }

    fn drop_empty(&mut self) {
        self.0.retain(|_, request| request.disks != Disks::Only(BTreeSet::new()));
    }

    pub fn cover(&self, disk: &str) -> bool {
        self.0.values().any(|request| request.covers(disk))
    }

    /// The names of the requests that cover `disk`.
    pub fn names_on(&self, disk: &str) -> Vec<String> {
        self.0.iter().filter(|(_, it)| it.covers(disk)).map(|(name, _)| name.clone()).collect()
    }

    pub fn name_a_place_for(&self, disk: &str) -> bool {
        self.0.values().any(|request| request.covers(disk) && request.names_a_place)
    }

    /// Whether the host is about to be suspended, or has only just woken.
    pub fn is_host_asleep(&self) -> bool {
        self.0.contains_key(SLEEP)
    }

    /// Where a new disk has to start, if all disks are parked.
    pub fn place_for_new_disks(&self) -> Option<Spec> {
        self.0.values().find_map(|request| match &request.disks {
            Disks::All { place, .. } => Some(place.clone()),
            Disks::Only(_) => None,
        })
    }

    /// A request whose process has ended without releasing it, as after a SIGKILL.
    pub fn find_abandoned(&self) -> Option<String> {
        let (name, _) = self.0.iter().find(|(_, it)| it.process.is_some_and(Process::has_ended))?;
        Some(name.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_parked_until_each_request_is_released_once() {
        let mut requests = ParkRequests::default();
        for (name, disk) in [(USER, Some("a")), (USER, Some("a")), ("sleep", None)] {
            requests.add(name, disk, &Spec::RAM, None);
        }
        assert_eq!(requests.names_on("a"), ["sleep", USER]);
        assert_eq!(requests.names_on("new"), ["sleep"]);
        assert_eq!(requests.place_for_new_disks(), Some(Spec::RAM));
        requests.release("sleep", Some("b"));
        assert!(requests.names_on("b").is_empty() && !requests.names_on("c").is_empty());
        requests.release("sleep", None);
        assert_eq!(requests.names_on("a"), [USER]);
        assert_eq!(requests.place_for_new_disks(), None);
        requests.release(USER, Some("a"));
        assert!(requests.is_empty());
    }

    #[test]
    fn a_removed_disk_leaves_no_trace_on_the_next_of_its_name() {
        let mut requests = ParkRequests::default();
        requests.add(USER, Some("a"), &Spec::RAM, None);
        requests.add("all", None, &Spec::RAM, None);
        requests.release("all", Some("a"));
        requests.forget("a");
        assert_eq!(requests.names_on("a"), ["all"]);
    }
}
