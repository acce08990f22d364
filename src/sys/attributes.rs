//! Passing a file's owner, permissions and extended attributes on to its replacement.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr};

/// Linux allows no longer list of names, and no longer value.
const LONGEST: usize = 64 << 10;
/// Access control lists of all kinds begin with this.
const ACL: &[u8] = b"system.";
/// These vouch for the old contents.
const OF_THE_CONTENTS: [&[u8]; 4] =
    [b"user.vhost-user-vram.", b"security.capability", b"security.ima", b"security.evm"];

/// Who may use a new file.
#[derive(Clone, Copy, PartialEq)]
pub enum Readers {
    AsBefore,
    OnlyTheOwner,
}

pub fn copy_owner(old: &File, new: &File) -> io::Result<()> {
    let owner = |file: &File| file.metadata().map(|it| (it.uid(), it.gid()));
    let (user, group) = owner(old)?;
    if owner(new)? == (user, group) {
        return Ok(());
    }
    std::os::unix::fs::fchown(new, Some(user), Some(group))
}

/// False if `new` has not got the access control list of `old`.
fn copy_extended(old: &File, new: &File, readers: Readers) -> bool {
    // The folder's default list would take effect with the old file's mode.
    let _ = fremovexattr(new, "system.posix_acl_access");
    let (mut names, mut value) = (vec![0; LONGEST], vec![0; LONGEST]);
    let len = match flistxattr(old, &mut names[..]) {
        Ok(len) => len,
        Err(error) => return error == rustix::io::Errno::OPNOTSUPP,
    };
    let mut has_acl = true;
    for name in names[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let is_acl = name.starts_with(ACL);
        if OF_THE_CONTENTS.iter().any(|start| name.starts_with(start))
            || (is_acl && readers == Readers::OnlyTheOwner)
        {
            continue;
        }
        let copied = fgetxattr(old, name, &mut value[..])
            .and_then(|len| fsetxattr(new, name, &value[..len], XattrFlags::empty()));
        has_acl &= copied.is_ok() || !is_acl;
    }
    has_acl
}

/// Copies what it can. Where the permissions would then apply to other people than before, `new`
/// stays for its owner alone.
pub fn copy(old: &File, new: &File, readers: Readers) -> io::Result<()> {
    let readers = if copy_owner(old, new).is_ok() { readers } else { Readers::OnlyTheOwner };
    let has_acl = copy_extended(old, new, readers);
    let kept = if has_acl && readers == Readers::AsBefore { 0o777 } else { 0o700 };
    // Some file systems have no modes.
    let _ = new.set_permissions(Permissions::from_mode(old.metadata()?.mode() & kept));
    Ok(())
}
