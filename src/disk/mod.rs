//! A disk that knows no front end.

mod poll;

pub use self::poll::Poll;
