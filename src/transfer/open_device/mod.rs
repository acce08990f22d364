//! An open device, shared by every disk that uses it.

mod handle;
mod room;

pub use handle::OpenDevice;
