//! How much host memory there is.

use std::fs::read_to_string;
use std::path::Path;

fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    rest.split_whitespace().next()?.parse().ok()
}

fn meminfo(name: &str) -> Option<u64> {
    Some(field(&read_to_string("/proc/meminfo").ok()?, name)? * 1024)
}

pub fn total() -> Option<u64> {
    meminfo("MemTotal:")
}

/// What this process can take without swapping or meeting its control group's limit.
pub fn available() -> Option<u64> {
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
