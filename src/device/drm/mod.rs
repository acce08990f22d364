//! What Linux's own GPU drivers tell of a card, and need from us, whichever API drives it.

mod awake;
mod card;
mod fdinfo;
mod leftovers;
mod nodes;
mod queries;

pub use awake::KeepAwake;
pub use card::Card;
pub use leftovers::wait_for_leftover_jobs;
pub use nodes::has_gpu_node_open;
