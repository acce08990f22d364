//! A disk as a block device of this host, through ublk.
