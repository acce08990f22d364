//! An extended attribute that says "this daemon wrote this file, and it is raw".
//!
//! A guest may write anything to its disk, so an image's bytes cannot tell that. The mark holds the
//! image's length, since it outlasts a tool that overwrites the file with something else.

use std::fs::File;

use rustix::fs::XattrFlags;

const ATTRIBUTE: &str = "user.vhost-user-vram.raw-length";

/// Does nothing on a file system that has no extended attributes.
pub fn set(file: &File, len: u64) {
    let _ = rustix::fs::fsetxattr(file, ATTRIBUTE, len.to_string().as_bytes(), XattrFlags::empty());
}

pub fn is_on(file: &File, len: u64) -> bool {
    let mut value = [0; 20];
    let found = rustix::fs::fgetxattr(file, ATTRIBUTE, &mut value);
    found.is_ok_and(|found| value[..found] == *len.to_string().as_bytes())
}
