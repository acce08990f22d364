//! Block devices of the host, in a guest whose kernel has ublk.
