//! The GPUs' device nodes that this process has open.

use std::fs;

use super::card::host_path;

/// How the paths of NVIDIA's nodes, of render nodes and of ROCr's node begin.
const PREFIXES: [&str; 3] = ["dev/nvidia", "dev/dri/", "dev/kfd"];

/// A driver's library keeps some nodes open from its first call to the end of the process. While it
/// does, Linux cannot hand the card to another driver, or unload the card's own.
pub fn has_gpu_node_open() -> bool {
    let prefixes = PREFIXES.map(|prefix| host_path(prefix).to_string_lossy().into_owned());
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let mut files = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
    files.any(|file| prefixes.iter().any(|prefix| file.to_string_lossy().starts_with(prefix)))
}
