//! Live migration with real QEMU.
