//! The two ends of a mirror, as commands.
