//! The control protocol: one line of JSON in; lines of progress and then one result out.

mod client;
mod messages;
mod serving;

pub use self::client::{Call, News, call};
pub use self::messages::{
    HandOverAction, Moved, NO_CONFIG_FILE, Reloaded, Request, Streamed, parse,
};
pub use self::serving::{
    OtherUsers, accept, fetch_file, finish, has_hung_up, is_owner, progress_to, tell_stage,
};
