//! A folder on a file system as a device, for hosts that have no RAM to park a disk in.
//!
//! Each allocation is a file with no name. Nothing maps those files, so an error of the storage
//! comes back from a system call, and never as a signal. All that is written to them is encrypted.

mod cipher;
mod device;
mod device_queue;
mod key;
mod storage;

pub use device::{check_folder, info, open};
pub use key::inherit_key;
