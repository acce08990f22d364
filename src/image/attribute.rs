//! Extended attributes that say what an image's bytes cannot, since a guest may write anything.
//!
//! Each holds the image's length, since it outlasts a tool that overwrites the file with something
//! else. On a file system that stores no extended attributes, every image reads as having none.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::XattrFlags;

use super::formats::{Format, SAMPLE};

#[derive(Clone, Copy)]
pub enum Attribute {
    /// This daemon or one of its guests wrote the file, so it is raw.
    Raw,
    /// The data is private, even if the image is parted from its note.
    Private,
    /// A running disk has newer contents. This stays set if that disk's daemon is killed.
    InUse,
}

impl Attribute {
    fn name(self) -> &'static str {
        match self {
            Self::Raw => "user.vhost-user-vram.raw-length",
            Self::Private => "user.vhost-user-vram.private",
            Self::InUse => "user.vhost-user-vram.in-use",
        }
    }

    pub fn set(self, file: &File) {
        let Ok(metadata) = file.metadata() else { return };
        let len = metadata.len().to_string();
        let _ = rustix::fs::fsetxattr(file, self.name(), len.as_bytes(), XattrFlags::empty());
    }

    /// Sets `Raw` on a file that a guest is about to write, so that no header of the guest's is
    /// ever believed. A container that was named by mistake is left as it is, but a file that has
    /// merely been grown since it got the attribute gets it again.
    pub fn claim_as_raw(file: &File) {
        let (mut start, mut end) = ([0; SAMPLE], [0; SAMPLE]);
        let len = file.metadata().map_or(0, |it| it.len());
        let _ = file.read_exact_at(&mut start, 0);
        let _ = file.read_exact_at(&mut end, len.saturating_sub(SAMPLE as u64));
        let was_raw = rustix::fs::fgetxattr(file, Self::Raw.name(), &mut [0; 20]).is_ok();
        if was_raw || Format::of(&start, &end).is_none() {
            Self::Raw.set(file);
        }
    }

    pub fn clear(self, file: &File) {
        let _ = rustix::fs::fremovexattr(file, self.name());
    }

    pub fn is_on(self, file: &File) -> bool {
        let Ok(metadata) = file.metadata() else { return false };
        let mut value = [0; 20];
        let found = rustix::fs::fgetxattr(file, self.name(), &mut value);
        found.is_ok_and(|found| value[..found] == *metadata.len().to_string().as_bytes())
    }
}
