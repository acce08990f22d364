//! `bench --compress`: what a compressed disk holds and how fast it is, each figure beside a
//! reference from the same run.

mod disk;
mod pages;
mod rows;

pub use self::rows::run;
