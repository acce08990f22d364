//! The front end for the host itself: a block device, through Linux's ublk driver.
//!
//! The driver is spoken to with io_uring commands. A control command makes, recovers or deletes a
//! device. Each queue has one command waiting for each of its *tags*: the kernel ends that command
//! when it has a request under the tag, and the answer to the request waits for the next.
//!
//! A device outlives its serving process. The kernel holds its requests meanwhile, and issues again
//! those that were in flight.

mod abi;
mod buffers;
mod channel;
mod container;
mod control;
mod device;
mod driver;
mod host_disk;
mod lease;
mod links;
mod queues;
mod rings;
mod users;
mod worker;

pub use self::container::leave_mount_namespace_of_container;
pub use self::driver::{Driver, keep_sweeping, sweep};
pub use self::host_disk::HostDisk;
pub use self::lease::Lease;
