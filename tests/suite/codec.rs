//! What devices pack and unpack.
