//! The host's CPUs and memory, and the affinity of threads.

use std::fs::read_to_string;
use std::path::Path;
use std::str::FromStr;

use itertools::Itertools;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::text::size::GIB;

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

/// The memory of the host, or of a control group that has a limit.
struct Memory {
    total: u64,
    /// What can be taken without swapping, or meeting the limit.
    available: u64,
}

impl Memory {
    fn of_host() -> Option<Self> {
        // A test shows the memory of a made-up host in the file that this variable names.
        let made_up =
            std::env::var_os("VRAM_TEST_MEMINFO").filter(|_| cfg!(feature = "test-hooks"));
        let text = read_to_string(made_up.unwrap_or("/proc/meminfo".into())).ok()?;
        let bytes = |name| Some(field(&text, name)? * 1024);
        Some(Self { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? })
    }

    fn of_group(folder: &Path) -> Option<Self> {
        let read = |file| read_to_string(folder.join(file)).ok();
        // Past `memory.high` nothing is killed, but the group is slowed to a crawl.
        let limits = ["memory.max", "memory.high"].map(|file| field(&read(file)?, ""));
        let total = limits.into_iter().flatten().min()?;
        let stat = read("memory.stat")?;
        let cache = field(&stat, "inactive_file ")? + field(&stat, "active_file ")?;
        let used = field(&read("memory.current")?, "")?;
        Some(Self { total, available: (total + cache).saturating_sub(used) })
    }

    /// The memory of the host, and of each limited control group that this process is in.
    fn all() -> Vec<Self> {
        let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
        let folders = Path::new(own).ancestors().map(|it| Path::new("/sys/fs/cgroup").join(it));
        folders.filter_map(|folder| Self::of_group(&folder)).chain(Self::of_host()).collect()
    }

    /// What is left for other programs to grow into.
    fn headroom(&self) -> u64 {
        (self.total / 4).min(16 * GIB)
    }
}

pub fn total_memory() -> Option<u64> {
    Some(Memory::of_host()?.total)
}

/// What this process can take without swapping or meeting its control group's limit.
pub fn available_memory() -> Option<u64> {
    Memory::all().iter().map(|it| it.available).min()
}

/// What this process can take, and still leave plenty.
pub fn spare_memory() -> u64 {
    Memory::all().iter().map(|it| it.available.saturating_sub(it.headroom())).min().unwrap_or(0)
}

/// How much this process should give back. That begins well after [`spare_memory`] has run out, so
/// that what is given back is not taken again at once.
pub fn memory_shortage() -> u64 {
    let shortage = |it: &Memory| (it.headroom() / 2).saturating_sub(it.available);
    Memory::all().iter().map(shortage).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_lower_limit_counts_and_its_page_cache_is_available() {
        let folder = tempfile::tempdir().unwrap();
        let write = |file, text: &str| std::fs::write(folder.path().join(file), text).unwrap();
        let figures = || Memory::of_group(folder.path()).map(|it| (it.total, it.available));
        write("memory.current", "700\n");
        write("memory.stat", "shmem 400\ninactive_file 100\nactive_file 50\n");
        write("memory.max", "max\n");
        write("memory.high", "max\n");
        assert_eq!(figures(), None);
        write("memory.max", "1000\n");
        assert_eq!(figures(), Some((1000, 450)));
        write("memory.high", "500\n");
        assert_eq!(figures(), Some((500, 0)));
    }
}
