//! Serves a disk to the host itself, as a block device of Linux's ublk driver.
//!
//! The `driver` takes io_uring commands. Control commands make, recover and delete a device. Each
//! queue has 128 *tags*, each with a buffer and a command waiting in the `command_ring`. The kernel
//! ends that command when it has a request for the tag, which the `worker` answers with the next.
//!
//! A device outlives its serving process. The kernel holds its requests meanwhile, and issues again
//! those that were in flight. `host_disk` has that life cycle.

mod abi;
mod command_ring;
mod driver;
mod host_disk;
mod lease;
mod nodes;
mod worker;

pub use self::driver::{Driver, keep_sweeping, sweep};
pub use self::host_disk::HostDisk;
pub use self::lease::{Lease, leave_mount_namespace_of_container};
