//! Tests of the real binary, through its sockets. `gpu` and `nested` need more than CI has.

mod conformance;
mod gpu;
mod guard;
mod guests;
mod support;
