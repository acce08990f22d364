//! The virtio-blk device (virtio 1.2, section 5.2): what it offers, and how it serves requests.

mod offer;
mod queue;
mod request;

pub use self::offer::{MAX_QUEUES, MAX_REQUEST, SERIAL_LEN, config_space, features};
pub use self::queue::Queue;
pub use self::request::{Chain, Defect};
