//! `doctor`: looks over the host, says what to mend, and changes nothing.

use std::fs;
use std::process::{Command, ExitCode};

use anyhow::Result;
use rustix::fs::{Access, access};
use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use serde_json::{Value, json};

use super::client::Daemon;
use super::devices::{self, Listing};
use super::output::{say, size};
use super::run::qemu;
use crate::api::Request;
use crate::device::Class;
use crate::device::drm::{Card, host_path};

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
    for card in Card::all() {
        doctor.link(&card);
        doctor.bar(&card, &listing);
    }
    doctor.limits();
    let has_libvirt = doctor.vmms();
    doctor.confinement(has_libvirt);
    doctor.units();

    let (version, kernel, findings) =
        (env!("CARGO_PKG_VERSION"), read("proc/sys/kernel/osrelease"), doctor.0);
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
    Ok(if findings.iter().any(|it| it.state == State::Mend) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

impl Doctor {
    fn find(&mut self, topic: &'static str, state: State, text: impl Into<String>) {
        self.0.push(Finding { topic, state, text: text.into() });
    }

    fn drivers(&mut self, listing: &Listing) {
        let gpus = || listing.devices.iter().filter(|it| it.class != Class::Host);
        for device in gpus() {
            let (spec, name) = (&device.spec, &device.name);
            match &device.problem {
                Some(why) => self.find(
                    "drivers",
                    State::Mend,
                    format!("{spec} ({name}) does not work: {why}"),
                ),
                None if device.auto => self.find(
                    "drivers",
                    State::Ok,
                    format!("disks go to {spec} ({name}), with {}", size(device.total_bytes)),
                ),
                None => {}
            }
        }
        if !gpus().any(|it| it.auto) {
            let state = if Card::all().is_empty() { State::Note } else { State::Mend };
            self.find("drivers", state, "no GPU can be used, so disks go to host RAM");
            listing.missing.iter().for_each(|why| self.find("drivers", State::Note, why));
        }
    }

    fn permissions(&mut self) {
        let entries = fs::read_dir(host_path("dev/dri")).into_iter().flatten().flatten();
        let names = entries.filter_map(|it| it.file_name().into_string().ok());
        let mut nodes: Vec<_> = names
            .filter(|it| it.starts_with("renderD"))
            .map(|it| (format!("dri/{it}"), "render"))
            .collect();
        nodes.extend(
            [("nvidiactl", "video"), ("kfd", "render"), ("udmabuf", "kvm"), ("kvm", "kvm")]
                .map(|(it, group)| (it.into(), group)),
        );
        for (node, group) in nodes {
            match access(host_path("dev").join(&node), Access::READ_OK | Access::WRITE_OK) {
                Ok(()) => self.find("permissions", State::Ok, format!("you may use /dev/{node}")),
                Err(rustix::io::Errno::NOENT) => {}
                Err(_) => {
                    let cure = format!("run `sudo usermod -aG {group} $USER`, and log in again");
                    self.find(
                        "permissions",
                        State::Mend,
                        format!("you may not use /dev/{node}: {cure}"),
                    );
                }
            }
        }
        if !exists("dev/kvm") {
            self.find("permissions", State::Note, "there is no /dev/kvm, so guests are emulated: turn virtualization on in the firmware");
        }
        let cards = Card::all();
        if cards.iter().any(Card::is_amd) && !exists("dev/udmabuf") {
            self.find("drivers", State::Note, "without /dev/udmabuf a Radeon needs an extra copy for each request: use a kernel with CONFIG_UDMABUF");
        }
        if cards.iter().any(Card::expects_cuda) && !exists("dev/nvidia-uvm") {
            self.find(
                "drivers",
                State::Mend,
                "CUDA has no /dev/nvidia-uvm: run `nvidia-modprobe -u -c 0` at boot",
            );
        }
    }

    /// An idle card lowers its link's speed, so what counts is the most that both ends can do.
    fn link(&mut self, card: &Card) {
        let number = |name: &str| {
            card.attribute(name)?.split(' ').next()?.parse::<f64>().ok().filter(|&it| it > 0.0)
        };
        let (Some(width), Some(best_width), Some(best_speed)) =
            (number("current_link_width"), number("max_link_width"), number("max_link_speed"))
        else {
            return self.find(
                "link",
                State::Note,
                format!("Linux does not show the PCIe link of {}", card.address),
            );
        };
        let speed = number("../max_link_speed").map_or(best_speed, |slot| slot.min(best_speed));
        let text = format!("{} has x{width} at up to {speed} GT/s", card.address);
        if width < best_width || speed < best_speed {
            let cure = format!(
                "the card can do x{best_width} at {best_speed} GT/s, so another slot may be faster"
            );
            self.find("link", State::Note, format!("{text}; {cure}"));
        } else {
            self.find("link", State::Ok, text);
        }
    }

    fn bar(&mut self, card: &Card, listing: &Listing) {
        let len = |line: &str| {
            let mut numbers =
                line.split(' ').map(|it| u64::from_str_radix(it.trim_start_matches("0x"), 16).ok());
            let (start, end) = (numbers.next()??, numbers.next()??);
            Some(end.checked_sub(start)? + 1)
        };
        let Some(largest) =
            card.attribute("resource").and_then(|it| it.lines().take(6).filter_map(len).max())
        else {
            return;
        };
        let shown = listing.devices.iter().filter(|it| it.pci.as_ref() == Some(&card.address));
        let text = format!("the CPU sees {} of {}", size(largest), card.address);
        // No card that is worth using has less memory than this.
        if largest < shown.map(|it| it.total_bytes).max().unwrap_or(1 << 30) {
            let cure =
                "turn on Resizable BAR in the firmware, for quicker single requests under Vulkan";
            self.find("BAR", State::Note, format!("{text}: {cure}"));
        } else {
            self.find("BAR", State::Ok, text);
        }
    }

    fn limits(&mut self) {
        match getrlimit(Resource::Nofile).maximum {
            Some(files @ ..8192) => {
                let text =
                    format!("{files} open files allow only a few large disks: raise `ulimit -Hn`");
                self.find("limits", State::Mend, text);
            }
            _ => self.find("limits", State::Ok, "there are enough open files"),
        }
        if let Err(why) = crate::sys::sigbus::enable_tripwires() {
            let cost = "so short requests are slower while a balloon is at work";
            self.find("limits", State::Note, format!("userfaultfd is not allowed ({why}), {cost}"));
        }
    }

    /// Returns whether libvirt is installed.
    fn vmms(&mut self) -> bool {
        match qemu::installed_version() {
            Some((major, minor)) if (major, minor) < (7, 2) => {
                self.find(
                    "QEMU",
                    State::Mend,
                    format!("{major}.{minor} is too old: install 7.2 or later"),
                );
            }
            Some((major, minor)) => {
                self.find("QEMU", State::Ok, format!("version {major}.{minor}"))
            }
            None => self.find(
                "QEMU",
                State::Note,
                "it is not installed: a VM needs it, or cloud-hypervisor",
            ),
        }
        let Some(version) = output_of("virsh", &["--version"]) else { return false };
        if qemu::parse_version(&version).is_ok_and(|it| it < (7, 1)) {
            self.find(
                "libvirt",
                State::Mend,
                format!("{version} has no vhost-user disks: install 7.1 or later"),
            );
        } else {
            self.find("libvirt", State::Ok, format!("version {version}"));
        }
        if exists(&format!("etc/libvirt/hooks/qemu.d/{NAME}")) {
            self.find("hooks", State::Ok, "libvirt's hook is installed");
        } else {
            self.find(
                "hooks",
                State::Note,
                "for disks that come and go with libvirt's VMs, install the .deb or the .rpm",
            );
        }
        true
    }

    /// Both confine only the QEMU that libvirt starts.
    fn confinement(&mut self, has_libvirt: bool) {
        if has_libvirt && read("sys/module/apparmor/parameters/enabled").as_deref() == Some("Y") {
            let profiles = ["abstractions", "local/abstractions"]
                .map(|it| read(&format!("etc/apparmor.d/{it}/libvirt-qemu")));
            let is_included = profiles.iter().flatten().any(|it| it.contains("libvirt-qemu.d"));
            if !exists(&format!("etc/apparmor.d/abstractions/libvirt-qemu.d/{NAME}")) {
                self.find(
                    "AppArmor",
                    State::Note,
                    "libvirt's QEMU may not use the sockets: the .deb has a rule for that",
                );
            } else if is_included {
                self.find("AppArmor", State::Ok, "libvirt's QEMU may use the service's sockets");
            } else {
                let cure = "add `include if exists <abstractions/libvirt-qemu.d>` to /etc/apparmor.d/local/abstractions/libvirt-qemu";
                self.find(
                    "AppArmor",
                    State::Mend,
                    format!("libvirt's QEMU may not use the sockets: {cure}"),
                );
            }
        }
        if has_libvirt && read("sys/fs/selinux/enforce").as_deref() == Some("1") {
            let cure =
                "if a VM cannot connect, run `audit2allow -a -M vram && semodule -i vram.pp`";
            self.find("SELinux", State::Note, format!("it is enforcing: {cure}"));
        }
    }

    fn units(&mut self) {
        if !exists("run/systemd/system") {
            return self.find(
                "suspend",
                State::Note,
                "without systemd, run `park` yourself before the host sleeps",
            );
        }
        let guard = format!("systemd/system/sleep.target.requires/{NAME}-sleep.service");
        let is_packaged = ["lib", "usr/lib"].iter().any(|it| exists(&format!("{it}/{guard}")));
        for unit in [NAME.into(), format!("{NAME}-host")].iter().filter(|_| is_packaged) {
            match output_of("systemctl", &["is-active", unit]).unwrap_or_default().as_str() {
                "failed" => self.find(
                    "units",
                    State::Mend,
                    format!("{unit} has failed: see `journalctl -u {unit}`"),
                ),
                state => self.find("units", State::Ok, format!("{unit} is {state}")),
            }
        }
        if is_packaged {
            self.find(
                "suspend",
                State::Ok,
                "the services' disks are parked before the host sleeps",
            );
        } else {
            self.find(
                "units",
                State::Note,
                "for a service that starts at boot, install the .deb or the .rpm",
            );
        }
        if !rustix::process::geteuid().is_root()
            && !exists("usr/share/polkit-1/actions/org.freedesktop.policykit.policy")
        {
            self.find(
                "suspend",
                State::Note,
                "your own daemon cannot delay a suspend: install polkit, or `park` first",
            );
        }
    }
}
