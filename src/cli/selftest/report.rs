//! What `selftest` found, as text and as JSON.

use serde::Serialize;

use crate::device::{Info, Spec};
use crate::text::size::Size;

/// How a check ended, with what it saw or the reason.
#[derive(Serialize)]
#[serde(tag = "outcome", content = "detail", rename_all = "kebab-case")]
pub enum Outcome {
    Passed(String),
    /// The check cannot be made on this device.
    Skipped(String),
    Failed(String),
}

#[derive(Serialize)]
pub struct Finding {
    name: &'static str,
    #[serde(flatten)]
    outcome: Outcome,
    /// The last lines that the daemon logged. They are kept only for a check that failed.
    log: Vec<String>,
}

impl Finding {
    pub fn new(name: &'static str, outcome: Outcome, log: Vec<String>) -> Self {
        let log = if matches!(outcome, Outcome::Failed(_)) { log } else { Vec::new() };
        Self { name, outcome, log }
    }

    pub fn lines(&self) -> String {
        let (word, detail) = match &self.outcome {
            Outcome::Passed(detail) => ("ok", detail),
            Outcome::Skipped(detail) => ("skipped", detail),
            Outcome::Failed(detail) => ("FAILED", detail),
        };
        let mut text = format!("  {word:8}{:12}{detail}", self.name);
        for line in &self.log {
            text += &format!("\n{:22}log: {line}", "");
        }
        text
    }
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct DeviceReport {
    device: Spec,
    name: String,
    pci: Option<String>,
    total_bytes: u64,
    pub driver: Option<String>,
    pub checks: Vec<Finding>,
}

impl DeviceReport {
    pub fn of(device: &Info) -> Self {
        Self {
            device: device.spec(),
            name: device.describe(),
            pci: device.pci.clone(),
            total_bytes: device.total,
            driver: None,
            checks: Vec::new(),
        }
    }

    pub fn heading(&self) -> String {
        let Self { device, name, .. } = self;
        let size = Size(self.total_bytes);
        let address = self.pci.as_ref().map_or(String::new(), |pci| format!(" at {pci}"));
        let driver = self.driver.as_deref().unwrap_or("unknown");
        format!("{device}: {name}; {size}{address}; driver: {driver}")
    }

    fn failed(&self) -> bool {
        self.checks.iter().any(|check| matches!(check.outcome, Outcome::Failed(_)))
    }
}

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    kernel: String,
    /// Whether no check failed.
    passed: bool,
    devices: Vec<DeviceReport>,
}

impl Report {
    pub fn of_this_host() -> Self {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease");
        let release = release.as_deref().map_or("of unknown version", str::trim);
        Self {
            version: env!("CARGO_PKG_VERSION"),
            kernel: format!("Linux {release} on {}", std::env::consts::ARCH),
            passed: true,
            devices: Vec::new(),
        }
    }

    pub fn heading(&self) -> String {
        format!("vhost-user-vram {}, {}", self.version, self.kernel)
    }

    pub fn add(&mut self, device: DeviceReport) {
        self.passed &= !device.failed();
        self.devices.push(device);
    }

    pub fn failed_devices(&self) -> impl Iterator<Item = &Spec> {
        self.devices.iter().filter(|report| report.failed()).map(|report| &report.device)
    }

    pub fn summary(&self) -> String {
        let (mut passed, mut skipped, mut failed) = (0, 0, 0);
        for check in self.devices.iter().flat_map(|device| &device.checks) {
            match check.outcome {
                Outcome::Passed(_) => passed += 1,
                Outcome::Skipped(_) => skipped += 1,
                Outcome::Failed(_) => failed += 1,
            }
        }
        format!("{passed} passed, {skipped} skipped, {failed} failed.")
    }
}
