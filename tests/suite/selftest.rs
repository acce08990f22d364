//! The `selftest` subcommand.
