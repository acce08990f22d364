//! Tests of the real binary, through its sockets. `gpu` and `nested` need more than CI has.

mod command_line;
mod conformance;
mod examples;
mod failure;
mod front_ends;
mod gpu;
mod guard;
mod guests;
mod hostile;
mod images;
mod moving;
mod nested;
mod requests;
mod service;
mod support;
mod survival;
