//! The real RADV, and pinning through udmabuf.
