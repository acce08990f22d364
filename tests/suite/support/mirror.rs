//! Mirrors between two daemons.
