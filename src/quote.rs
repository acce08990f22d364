//! Quoting input in messages.
