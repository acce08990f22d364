//! Contents that remember their guest.
