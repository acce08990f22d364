//! The host's CPUs and memory, and the affinity of threads.

use std::fs::read_to_string;
use std::path::Path;
use std::str::FromStr;

use itertools::Itertools;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

/// CPU numbers, written as in sysfs: `2-5,8`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CpuList(pub Vec<usize>);

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || format!("'{text}' is not a list of CPUs: write it like 2-5,8");
        let number =
            |text: &str| text.trim().parse::<usize>().ok().filter(|&cpu| cpu < CpuSet::MAX_CPU);
        let mut cpus = Vec::new();
        for range in text.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let ends = number(first).zip(number(last)).filter(|(first, last)| first <= last);
            let (first, last) = ends.ok_or_else(bad)?;
            cpus.extend(first..=last);
        }
        Ok(Self(cpus))
    }
}

impl TryFrom<String> for CpuList {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<CpuList> for String {
    fn from(list: CpuList) -> Self {
        list.0.iter().join(",")
    }
}

/// Whether this thread may run on `cpu`.
pub fn is_cpu_allowed(cpu: usize) -> bool {
    sched_getaffinity(None).is_ok_and(|set| set.is_set(cpu))
}

/// The allowed CPUs on the NUMA node of the PCI device at `address`.
pub fn cpus_near(address: &str) -> Vec<usize> {
    let text = read_to_string(format!("/sys/bus/pci/devices/{address}/local_cpulist"));
    let list = text.ok().and_then(|text| text.parse::<CpuList>().ok());
    list.into_iter().flat_map(|list| list.0).filter(|&cpu| is_cpu_allowed(cpu)).collect()
}

/// Keeps the calling thread on `cpus`.
pub fn set_affinity(cpus: &[usize]) -> std::io::Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    Ok(sched_setaffinity(None, &set)?)
}

/// How many threads of this process can run at once.
#[cfg(feature = "command")]
pub fn cpu_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The number on the first line that begins with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    rest.split_whitespace().next()?.parse().ok()
}

fn meminfo(name: &str) -> Option<u64> {
    Some(field(&read_to_string("/proc/meminfo").ok()?, name)? * 1024)
}

pub fn total_memory() -> Option<u64> {
    meminfo("MemTotal:")
}

/// What this process can take without swapping or meeting its control group's limit.
pub fn available_memory() -> Option<u64> {
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let room = Path::new(own).ancestors().filter_map(|group| {
        let read = |file| read_to_string(Path::new("/sys/fs/cgroup").join(group).join(file)).ok();
        let limit = field(&read("memory.max")?, "")?;
        let stat = read("memory.stat")?;
        let cache = field(&stat, "inactive_file ")? + field(&stat, "active_file ")?;
        Some((limit + cache).saturating_sub(field(&read("memory.current")?, "")?))
    });
    room.chain(meminfo("MemAvailable:")).min()
}
