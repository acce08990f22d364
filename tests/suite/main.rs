//! Tests of the real binary, through its sockets. `gpu` and `nested` need more than CI has.

mod cards;
mod chaos;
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
mod radeon;
mod requests;
mod selftest;
mod service;
mod support;
mod survival;
mod unseen;
mod upgrade;
