//! `doctor`: looks over the host, says what to mend, and changes nothing.

use std::fs;
use std::process::{Command, ExitCode};

use anyhow::Result;
use itertools::Itertools;
use rustix::fs::{Access, access};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use serde_json::{Value, json};

use super::client::Daemon;
use super::devices::{self, ListedDevice, Listing};
use super::output::{say, size};
use super::run::qemu;
use crate::api::Request;
use crate::device::Class;
use crate::device::drm::{DrmCard, host_path};

const NAME: &str = "vhost-user-vram";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum State {
    Ok,
    /// It matters only for some uses, or costs only speed.
    Note,
    Mend,
}

#[derive(Serialize)]
struct Finding {
    topic: &'static str,
    state: State,
    text: String,
}

#[derive(Default)]
struct Doctor(Vec<Finding>);

fn read(path: &str) -> Option<String> {
    Some(fs::read_to_string(host_path(path)).ok()?.trim().to_owned())
}

fn exists(path: &str) -> bool {
    host_path(path).symlink_metadata().is_ok()
}

/// What a program prints, whatever its status. `None` if it is not installed.
fn output_of(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).output().ok()?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Exits with 1 if anything needs mending.
pub fn run(json: bool) -> Result<ExitCode> {
    let (mut doctor, listing) = (Doctor::default(), devices::list()?);
    doctor.drivers(&listing);
    doctor.permissions();
    for card in DrmCard::all() {
        doctor.link(&card);
        doctor.bar(&card, &listing);
    }
    doctor.limits();
    doctor.qemu();
    if let Some(version) = output_of("virsh", &["--version"]) {
        doctor.libvirt(&version);
        doctor.confinement();
    }
    doctor.units();

    let Doctor(findings) = doctor;
    let (version, kernel) = (env!("CARGO_PKG_VERSION"), read("proc/sys/kernel/osrelease"));
    if json {
        let status = Daemon::default().ask::<Value>(&Request::Status {}).ok();
        let report = json!({"version": version, "kernel": kernel, "findings": findings, "devices": listing, "status": status});
        say(format!("{report:#}"));
    } else {
        say(format!("{NAME} {version}, on Linux {}", kernel.unwrap_or_default()));
        for Finding { topic, state, text } in &findings {
            say(format!("{:6}{topic:13}{text}", ["ok", "note", "MEND"][*state as usize]));
        }
    }
    let needs_mending = findings.iter().any(|it| it.state == State::Mend);
    Ok(if needs_mending { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

impl Doctor {
    fn find(&mut self, topic: &'static str, state: State, text: impl Into<String>) {
        self.0.push(Finding { topic, state, text: text.into() });
    }

    fn ok(&mut self, topic: &'static str, text: impl Into<String>) {
        self.find(topic, State::Ok, text);
    }

    fn note(&mut self, topic: &'static str, text: impl Into<String>) {
        self.find(topic, State::Note, text);
    }

    fn mend(&mut self, topic: &'static str, text: impl Into<String>) {
        self.find(topic, State::Mend, text);
    }

    fn drivers(&mut self, listing: &Listing) {
        let gpus = || listing.devices.iter().filter(|it| it.class != Class::Host);
        for ListedDevice { spec, name, total_bytes, auto, problem, .. } in gpus() {
            if let Some(why) = problem {
                self.mend("drivers", format!("{spec} ({name}) does not work: {why}"));
            } else if *auto {
                let total = size(*total_bytes);
                self.ok("drivers", format!("disks go to {spec} ({name}), with {total}"));
            }
        }
        if !gpus().any(|it| it.auto) {
            let state = if DrmCard::all().is_empty() { State::Note } else { State::Mend };
            self.find("drivers", state, "no GPU can be used, so disks go to host RAM");
            listing.missing.iter().for_each(|why| self.note("drivers", why));
        }
    }

    fn permissions(&mut self) {
        let entries = fs::read_dir(host_path("dev/dri")).into_iter().flatten().flatten();
        let names = entries.filter_map(|it| it.file_name().into_string().ok());
        let render_nodes = names.filter(|it| it.starts_with("renderD"));
        let render_nodes = render_nodes.map(|it| (format!("dri/{it}"), "render"));
        let others =
            [("nvidiactl", "video"), ("kfd", "render"), ("udmabuf", "kvm"), ("kvm", "kvm")];
        for (node, group) in render_nodes.chain(others.map(|(it, group)| (it.into(), group))) {
            match access(host_path("dev").join(&node), Access::READ_OK | Access::WRITE_OK) {
                Ok(()) => self.ok("permissions", format!("you may use /dev/{node}")),
                Err(rustix::io::Errno::NOENT) => {}
                Err(_) => {
                    let cure = format!("run `sudo usermod -aG {group} $USER`, and log in again");
                    self.mend("permissions", format!("you may not use /dev/{node}: {cure}"));
                }
            }
        }
        if !exists("dev/kvm") {
            self.note("permissions", "there is no /dev/kvm, so guests are emulated: turn virtualization on in the firmware");
        }
        let cards = DrmCard::all();
        if cards.iter().any(DrmCard::is_amd) && !exists("dev/udmabuf") {
            self.note("drivers", "without /dev/udmabuf a Radeon needs an extra copy for each request: use a kernel with CONFIG_UDMABUF");
        }
        if cards.iter().any(DrmCard::expects_cuda) && !exists("dev/nvidia-uvm") {
            let text = "CUDA has no /dev/nvidia-uvm: run `nvidia-modprobe -u -c 0` at boot";
            self.mend("drivers", text);
        }
    }

    /// An idle card lowers its link's speed, so what counts is the most that both ends can do.
    fn link(&mut self, card: &DrmCard) {
        let address = &card.address;
        let number = |name: &str| {
            card.attribute(name)?.split(' ').next()?.parse::<f64>().ok().filter(|&it| it > 0.0)
        };
        let (Some(width), Some(best_width), Some(best_speed)) =
            (number("current_link_width"), number("max_link_width"), number("max_link_speed"))
        else {
            return self.note("link", format!("Linux does not show the PCIe link of {address}"));
        };
        let speed = number("../max_link_speed").map_or(best_speed, |slot| slot.min(best_speed));
        let text = format!("{address} has x{width} at up to {speed} GT/s");
        if width < best_width || speed < best_speed {
            let best = format!("the card can do x{best_width} at {best_speed} GT/s");
            self.note("link", format!("{text}; {best}, so another slot may be faster"));
        } else {
            self.ok("link", text);
        }
    }

    fn bar(&mut self, card: &DrmCard, listing: &Listing) {
        let from_hex = |it: &str| u64::from_str_radix(it.trim_start_matches("0x"), 16).ok();
        let len = |line: &str| {
            let (start, end) = line.split(' ').map(from_hex).next_tuple()?;
            Some(end?.checked_sub(start?)? + 1)
        };
        let resources = card.attribute("resource").unwrap_or_default();
        let Some(largest) = resources.lines().take(6).filter_map(len).max() else { return };
        let shown = listing.devices.iter().filter(|it| it.pci.as_ref() == Some(&card.address));
        let text = format!("the CPU sees {} of {}", size(largest), card.address);
        // No card that is worth using has less memory than this.
        if largest < shown.map(|it| it.total_bytes).max().unwrap_or(1 << 30) {
            let cure =
                "turn on Resizable BAR in the firmware, for quicker single requests under Vulkan";
            self.note("BAR", format!("{text}: {cure}"));
        } else {
            self.ok("BAR", text);
        }
    }

    fn limits(&mut self) {
        match getrlimit(Resource::Nofile).maximum {
            Some(files @ ..8192) => {
                let text =
                    format!("{files} open files allow only a few large disks: raise `ulimit -Hn`");
                self.mend("limits", text);
            }
            _ => self.ok("limits", "there are enough open files"),
        }
        if let Err(why) = crate::sys::sigbus::enable_tripwires() {
            let cost = "so short requests are slower while a balloon is at work";
            self.note("limits", format!("userfaultfd is not allowed ({why}), {cost}"));
        }
    }

    fn qemu(&mut self) {
        match qemu::installed_version() {
            Some((major, minor)) if (major, minor) < (7, 2) => {
                self.mend("QEMU", format!("{major}.{minor} is too old: install 7.2 or later"));
            }
            Some((major, minor)) => self.ok("QEMU", format!("version {major}.{minor}")),
            None => self.note("QEMU", "it is not installed: a VM needs it, or cloud-hypervisor"),
        }
    }

    fn libvirt(&mut self, version: &str) {
        if qemu::parse_version(version).is_ok_and(|it| it < (7, 1)) {
            let text = format!("{version} has no vhost-user disks: install 7.1 or later");
            self.mend("libvirt", text);
        } else {
            self.ok("libvirt", format!("version {version}"));
        }
        if exists(&format!("etc/libvirt/hooks/qemu.d/{NAME}")) {
            self.ok("hooks", "libvirt's hook is installed");
        } else {
            let text =
                "for disks that come and go with libvirt's VMs, install the .deb or the .rpm";
            self.note("hooks", text);
        }
    }

    /// AppArmor and SELinux confine only the QEMU that libvirt starts.
    fn confinement(&mut self) {
        if read("sys/module/apparmor/parameters/enabled").as_deref() == Some("Y") {
            let profiles = ["abstractions", "local/abstractions"]
                .map(|it| read(&format!("etc/apparmor.d/{it}/libvirt-qemu")));
            let is_included = profiles.iter().flatten().any(|it| it.contains("libvirt-qemu.d"));
            let refusal = "libvirt's QEMU may not use the sockets";
            if !exists(&format!("etc/apparmor.d/abstractions/libvirt-qemu.d/{NAME}")) {
                self.note("AppArmor", format!("{refusal}: the .deb has a rule for that"));
            } else if is_included {
                self.ok("AppArmor", "libvirt's QEMU may use the service's sockets");
            } else {
                let cure = "add `include if exists <abstractions/libvirt-qemu.d>` to /etc/apparmor.d/local/abstractions/libvirt-qemu";
                self.mend("AppArmor", format!("{refusal}: {cure}"));
            }
        }
        if read("sys/fs/selinux/enforce").as_deref() == Some("1") {
            let cure =
                "if a VM cannot connect, run `audit2allow -a -M vram && semodule -i vram.pp`";
            self.note("SELinux", format!("it is enforcing: {cure}"));
        }
    }

    fn units(&mut self) {
        if !exists("run/systemd/system") {
            self.note("suspend", "without systemd, run `park` yourself before the host sleeps");
            return;
        }
        let guard = format!("systemd/system/sleep.target.requires/{NAME}-sleep.service");
        if ["lib", "usr/lib"].iter().any(|it| exists(&format!("{it}/{guard}"))) {
            for unit in [NAME, &format!("{NAME}-host")] {
                let state = output_of("systemctl", &["is-active", unit]).unwrap_or_default();
                if state == "failed" {
                    self.mend("units", format!("{unit} has failed: see `journalctl -u {unit}`"));
                } else {
                    self.ok("units", format!("{unit} is {state}"));
                }
            }
            self.ok("suspend", "the services' disks are parked before the host sleeps");
        } else {
            self.note("units", "for a service that starts at boot, install the .deb or the .rpm");
        }
        let has_polkit = exists("usr/share/polkit-1/actions/org.freedesktop.policykit.policy");
        if !has_polkit && !rustix::process::geteuid().is_root() {
            let text = "your own daemon cannot delay a suspend: install polkit, or `park` first";
            self.note("suspend", text);
        }
    }
}
