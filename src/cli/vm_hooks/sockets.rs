//! Checks that something listens at each of our sockets that a VM attaches.
//!
//! A QEMU that is told to reconnect waits for ever for a missing socket, and says nothing of why.

use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::disks::status;
use super::proxmox::KEYWORD;
use super::settings::Settings;
use super::vm::{Name, Order, Vm};
use crate::config::DiskConfig;
use crate::text::quote::shown;

/// `coming` are the disks that the hook is about to make.
pub fn check(vm: &Vm, order: &Order, coming: &[DiskConfig], settings: &Settings) -> Result<()> {
    for socket in &order.attached {
        let is_ours = socket.parent() == Some(settings.socket_folder());
        if !is_ours || coming.iter().any(|disk| disk.socket_path.as_ref() == Some(socket)) {
            continue;
        }
        if vm.implies(socket) {
            ensure!(
                is_operators(socket, settings),
                "it attaches {}, but does not ask for that disk: {}",
                shown(socket),
                how_to_ask(vm)
            );
        } else {
            UnixStream::connect(socket).with_context(|| {
                format!(
                    "it attaches {}, where no disk is served (start the service vhost-user-vram, \
                     or see `vhost-user-vram list`)",
                    shown(socket)
                )
            })?;
        }
    }
    Ok(())
}

/// A disk that a hook has made will not do, since it may be left from another VM of the same name.
fn is_operators(socket: &Path, settings: &Settings) -> bool {
    let disks = status(settings).map(|status| status.disks).unwrap_or_default();
    disks.iter().any(|it| it.socket_path.as_deref() == Some(socket) && it.life.owner.is_none())
}

fn how_to_ask(vm: &Vm) -> String {
    match vm.name {
        Name::Libvirt(_) => "put back the <metadata> of `vhost-user-vram snippet libvirt`".into(),
        Name::Proxmox(_) => format!(
            "its notes need a line of their own like '{KEYWORD} swap 4G', which a tool that \
             rewrites notes may have removed"
        ),
    }
}
