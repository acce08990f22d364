//! A daemon that a subcommand starts for its own use.
