//! Compressed disks.
