//! The control protocol: one line of JSON in; lines of progress and then one result out.

mod client;
pub mod link;
mod messages;
mod serving;

pub use self::client::{Call, News, call};
pub use self::messages::{
    HandOverAction, Moved, NO_CONFIG_FILE, ParkingCost, Reloaded, Request, Streamed, parse,
};
pub use self::serving::{
    OtherUsers, fetch_file, finish, has_hung_up, is_owner, progress_to, read_request, tell_stage,
};
