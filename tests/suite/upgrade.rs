//! Upgrades from the first release.
