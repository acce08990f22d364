//! VMs that are saved and restored.
