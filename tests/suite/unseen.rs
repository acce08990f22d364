//! Kills and restarts that real front ends do not see.
