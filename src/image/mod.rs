//! Image files. A disk is saved to a raw one and loaded from one in `copy.rs`, which is the file to
//! read first. A qcow2 image can be loaded too, or be a base: `chain.rs` finds its files, and
//! `qcow2.rs` reads them.

mod attribute;
pub mod chain;
mod copy;
mod formats;
mod qcow2;
mod reading;

pub use self::attribute::Attribute;
pub use self::copy::{load, save};
pub use self::qcow2::Qcow2;
pub use self::reading::Image;
