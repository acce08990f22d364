//! Disks that come and go with their VM: what the scripts in `examples/hooks/` run.
//!
//! This runs as root, on a description that the VM's owner wrote. So `managers` takes from it only
//! names, sizes and images, `vm` checks those and derives every other path,
//! and `disks` asks the daemon. Everything else comes from the operator's [`HookSettings`].

mod disks;
mod images;
mod managers;
mod vm;

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use self::disks::{Disks, StartReason, StopReason};
use self::images::Save;
use self::vm::Name;

pub use self::managers::{KEYWORD, NAMESPACE};
pub use self::vm::{DEFAULT_FILE, HookSettings, Vm, WantedDisk};

/// libvirt's own limit for a domain's XML is lower.
const MAX_DESCRIPTION: u64 = 16 << 20;
/// A hook holds up its VM manager, so it must end even if the daemon never answers.
const DEADLINE: Duration = Duration::from_secs(120);
/// Saving and loading images takes time.
const DEADLINE_WITH_IMAGES: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, clap::ValueEnum)]
enum Manager {
    Libvirt,
    Proxmox,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Phase {
    Start,
    Stop,
    /// Only delete the images of saved VMs that no longer exist. It reads no description.
    Prune,
}

/// For a start or a stop, the VM's XML or config file comes on standard input.
#[derive(clap::Args)]
pub struct Options {
    manager: Manager,
    phase: Phase,
    /// The VM's number in Proxmox
    #[arg(long, value_name = "N")]
    vm_id: Option<u32>,
    /// Why the VM has stopped, as libvirt says it
    #[arg(long, allow_hyphen_values = true)]
    reason: Option<String>,
    /// The operator's rules
    #[arg(long, value_name = "FILE", default_value = DEFAULT_FILE)]
    settings: PathBuf,
}

pub fn run(options: Options) -> Result<()> {
    let has_images =
        HookSettings::read(&options.settings).is_ok_and(|settings| settings.migratable);
    let deadline = if has_images { DEADLINE_WITH_IMAGES } else { DEADLINE };
    let (done, outcome) = std::sync::mpsc::channel();
    crate::sys::spawn("hook", move || done.send(act(&options)).is_ok())?;
    let no_answer = |_| anyhow!("the vhost-user-vram daemon gave no answer in {deadline:?}");
    outcome.recv_timeout(deadline).map_err(no_answer)?
}

fn act(options: &Options) -> Result<()> {
    if let Phase::Prune = options.phase {
        return prune(None, options);
    }
    let mut bytes = Vec::new();
    std::io::stdin().take(MAX_DESCRIPTION + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_DESCRIPTION, "the VM's description is over 16 MiB long");
    let (description, ..) = &encoding_rs::UTF_8.decode(&bytes);
    let id = options.vm_id.context("Proxmox's hook needs --vm-id");
    let vm = &match options.manager {
        Manager::Libvirt => managers::libvirt_vm(description)?,
        Manager::Proxmox => managers::proxmox_vm(id?, description),
    };
    if let Phase::Start = options.phase {
        start(vm, description, options).context("vhost-user-vram cannot give the VM its disks")?;
    } else {
        stop(vm, description, options)?;
    }
    // Other VMs' images are no reason to fail this VM.
    prune(Some(vm), options).unwrap_or_else(|error| log::warn!("{error:#}"));
    Ok(())
}

fn start(vm: &Vm, description: &str, options: &Options) -> Result<()> {
    let (wants, usual_reason) = match options.manager {
        Manager::Libvirt => (managers::libvirt_wants(description)?, StartReason::Unknown),
        Manager::Proxmox => (managers::proxmox_wants(description)?, StartReason::NoRestore),
    };
    let settings = HookSettings::read(&options.settings);
    if wants.disks.is_empty() {
        // A mistake in the rules must not stop a VM that they do not apply to.
        let Ok(settings) = &settings else { return Ok(()) };
        return Disks { vm, settings }.check_sockets(&wants, &[]);
    }
    let settings = &settings?;
    let (disks, configs) = (Disks { vm, settings }, vm.disks(&wants, settings)?);
    disks.check_sockets(&wants, &configs)?;
    let is_restore = has_managed_save(vm, description, settings);
    disks.add(&configs, if is_restore { StartReason::Restore } else { usual_reason })
}

/// What the VM asks for plays no part here, since that can be edited while it runs.
fn stop(vm: &Vm, description: &str, options: &Options) -> Result<()> {
    let settings = &HookSettings::read(&options.settings)?;
    let reason = match &vm.name {
        // A managed save also remains after a restore that has failed.
        _ if has_managed_save(vm, description, settings) => StopReason::Saved(Save::Managed),
        Name::Libvirt(name) => {
            let told = options.reason.clone().filter(|reason| reason != "-");
            match told.or_else(|| managers::logged_reason(name, settings)).as_deref() {
                Some("saved") => StopReason::Saved(Save::ToFile),
                Some("migrated") => StopReason::Migrated,
                Some("shutdown" | "destroyed" | "crashed") => StopReason::ForGood,
                _ => StopReason::Unknown,
            }
        }
        Name::Proxmox(_) => StopReason::ForGood,
    };
    let released = Disks { vm, settings }.release(reason);
    released.context("the VM's disks were not freed: see `vhost-user-vram list`")
}

fn has_managed_save(vm: &Vm, description: &str, settings: &HookSettings) -> bool {
    match &vm.name {
        Name::Libvirt(name) => settings.managed_saves.join(format!("{name}.save")).is_file(),
        Name::Proxmox(_) => managers::is_hibernated(description),
    }
}

fn prune(busy: Option<&Vm>, options: &Options) -> Result<()> {
    let settings = HookSettings::read(&options.settings)?;
    let pruned = match options.manager {
        Manager::Libvirt => images::prune_libvirt(busy, &settings),
        Manager::Proxmox => images::prune_proxmox(&settings),
    };
    pruned.context("the images of VMs that no longer exist were not deleted")
}
