//! The control protocol: one line of JSON in; lines of progress and then one result out.

mod client;
mod errors;
pub mod link;
mod replies;
mod requests;
mod serving;
pub mod status;

pub use self::client::{Call, News, call};
pub use self::errors::{ErrorCode, Failure};
pub use self::replies::{
    Done, HandedOver, Moved, ParkingCost, Reloaded, Resized, Response, Restarted, Saved, Stopped,
    Streamed,
};
pub use self::requests::{HandOverAction, Request, parse};
pub use self::serving::{
    OtherUsers, fetch_file, finish, has_hung_up, is_owner, progress_to, read_request, tell_stage,
};
