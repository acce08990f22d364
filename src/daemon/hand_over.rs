//! The host announces that a guest will come back in another process.
