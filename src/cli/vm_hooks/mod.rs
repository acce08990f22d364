//! Disks that come and go with their VM: what the scripts in `examples/hooks/` run.
//!
//! This runs as root, on a description that the VM's owner wrote. So `libvirt` and `proxmox` take
//! from it only names and sizes, `vm` checks those and derives every path, and `disks` asks the
//! daemon. Everything else comes from the operator's `settings`.

mod disks;
mod libvirt;
mod orphans;
mod proxmox;
mod saved;
mod settings;
mod sockets;
mod vm;

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use self::saved::{Beginning, Ending, Save};
use self::vm::Name;

pub use self::libvirt::NAMESPACE;
pub use self::proxmox::KEYWORD;
pub use self::settings::{DEFAULT_FILE, Settings};
pub use self::vm::{Vm, Wish};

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
#[derive(Clone, clap::Args)]
#[group(id = "hook")]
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

pub fn run(options: &Options) -> Result<()> {
    let has_images = Settings::read(&options.settings).is_ok_and(|settings| settings.migratable);
    let deadline = if has_images { DEADLINE_WITH_IMAGES } else { DEADLINE };
    let options = options.clone();
    let (done, outcome) = std::sync::mpsc::channel();
    crate::sys::spawn("hook", move || done.send(act(&options)).is_ok())?;
    let no_answer = |_| anyhow!("the vhost-user-vram daemon gave no answer in {deadline:?}");
    outcome.recv_timeout(deadline).map_err(no_answer)?
}

fn act(options: &Options) -> Result<()> {
    let act_for = match options.phase {
        Phase::Start => start,
        Phase::Stop => stop,
        Phase::Prune => return prune(None, options),
    };
    let text = read_description()?;
    let vm = match options.manager {
        Manager::Libvirt => libvirt::vm(&text)?,
        Manager::Proxmox => {
            proxmox::vm(options.vm_id.context("Proxmox's hook needs --vm-id")?, &text)
        }
    };
    let outcome = act_for(&vm, &text, options);
    // Other VMs' images are no reason to fail this one.
    if outcome.is_ok()
        && let Err(error) = prune(Some(&vm), options)
    {
        log::warn!("{error:#}");
    }
    outcome
}

fn start(vm: &Vm, description: &str, options: &Options) -> Result<()> {
    let start = || {
        let order = match options.manager {
            Manager::Libvirt => libvirt::order(description)?,
            Manager::Proxmox => proxmox::order(description)?,
        };
        let settings = Settings::read(&options.settings);
        if order.wishes.is_empty() {
            // A mistake in the rules must not stop a VM that they do not apply to.
            return settings.map_or(Ok(()), |settings| sockets::check(vm, &order, &[], &settings));
        }
        let settings = settings?;
        let disks = vm.disks(&order, &settings)?;
        sockets::check(vm, &order, &disks, &settings)?;
        let beginning = match vm.name {
            _ if has_managed_save(vm, description, &settings) => Beginning::Restore,
            Name::Libvirt(_) => Beginning::Unknown,
            Name::Proxmox(_) => Beginning::NoRestore,
        };
        disks::add(vm, &disks, beginning, &settings)
    };
    start().context("vhost-user-vram cannot give the VM its disks")
}

/// What the VM asks for plays no part here, since that can be edited while it runs.
fn stop(vm: &Vm, description: &str, options: &Options) -> Result<()> {
    let settings = Settings::read(&options.settings)?;
    let ending = match &vm.name {
        // That is also still so after a restore that has failed.
        _ if has_managed_save(vm, description, &settings) => Ending::Saved(Save::Managed),
        Name::Libvirt(name) => {
            let told = options.reason.clone().filter(|reason| reason != "-");
            let reason = told.or_else(|| libvirt::logged_reason(name, &settings));
            reason.as_deref().map_or(Ending::Unknown, Ending::from_libvirt)
        }
        Name::Proxmox(_) => Ending::ForGood,
    };
    disks::release(vm, ending, &settings)
        .context("the VM's disks were not freed: see `vhost-user-vram list`")
}

fn has_managed_save(vm: &Vm, description: &str, settings: &Settings) -> bool {
    match &vm.name {
        Name::Libvirt(name) => libvirt::has_managed_save(name, settings),
        Name::Proxmox(_) => proxmox::is_hibernated(description),
    }
}

fn prune(spared: Option<&Vm>, options: &Options) -> Result<()> {
    let settings = Settings::read(&options.settings)?;
    let pruned = match options.manager {
        Manager::Libvirt => {
            orphans::delete_for_libvirt(spared.map(saved::stem_of).as_deref(), &settings)
        }
        Manager::Proxmox => orphans::delete_for_proxmox(&settings),
    };
    pruned.context("the images of VMs that no longer exist were not deleted")
}

fn read_description() -> Result<String> {
    let mut bytes = Vec::new();
    std::io::stdin().take(MAX_DESCRIPTION + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_DESCRIPTION, "the VM's description is over 16 MiB long");
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}
