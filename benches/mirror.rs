//! Times a mirror.

fn main() {}
