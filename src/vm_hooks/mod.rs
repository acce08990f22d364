//! Disks that come and go with their VM: what the scripts in `examples/hooks/` run.
//!
//! This runs as root, on a description that the VM's owner wrote. So `libvirt` and `proxmox` take
//! from it only names and sizes, `vm` checks those and derives every path, and `disks` asks the
//! daemon. Everything else comes from the operator's `settings`.

mod disks;
mod libvirt;
mod proxmox;
mod saved;
mod settings;
mod vm;

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

pub use self::libvirt::NAMESPACE;
pub use self::proxmox::KEYWORD;
use self::saved::Ending;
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
}

/// The VM's XML or config file comes on standard input.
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
    let text = read_description()?;
    let vm = match options.manager {
        Manager::Libvirt => libvirt::vm(&text)?,
        Manager::Proxmox => Vm::in_proxmox(options.vm_id.context("Proxmox's hook needs --vm-id")?),
    };
    // What the VM asks for plays no part in stopping, since that can be edited while it runs.
    if let Phase::Stop = options.phase {
        let settings = Settings::read(&options.settings)?;
        let ending = Ending::of(&vm, options.reason.as_deref(), &settings);
        return disks::release(&vm, ending, &settings)
            .context("the VM's disks were not freed: see `vhost-user-vram list`");
    }
    let start = || {
        let order = match options.manager {
            Manager::Libvirt => libvirt::order(&text)?,
            Manager::Proxmox => proxmox::order(&text)?,
        };
        if order.wishes.is_empty() {
            return Ok(());
        }
        let settings = Settings::read(&options.settings)?;
        disks::add(&vm, &vm.disks(&order, &settings)?, &settings)
    };
    start().context("vhost-user-vram cannot give the VM its disks")
}

fn read_description() -> Result<String> {
    let mut bytes = Vec::new();
    std::io::stdin().take(MAX_DESCRIPTION + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_DESCRIPTION, "the VM's description is over 16 MiB long");
    Ok(String::from_utf8_lossy(&bytes).into())
}
