//! The mirror and its stream.
