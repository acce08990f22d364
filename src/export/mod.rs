//! The ways in which a disk is offered: to a VMM by vhost-user, or to the host by ublk.

pub mod blk;
#[cfg(feature = "command")]
pub mod ublk;
pub mod vhost;
