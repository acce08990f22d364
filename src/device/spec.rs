//! How users name devices ([`Spec`]), and what is known of one before it is opened ([`Info`]).

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Api {
    Cuda,
    Vulkan,
    Hsa,
    OpenCl,
    OpenClSvm,
    OpenClMap,
    Ram,
    File,
    #[cfg(feature = "test-hooks")]
    Sim,
}

impl Api {
    /// The APIs that reach GPUs, fastest first.
    pub const GPU: [Api; 6] =
        [Api::Cuda, Api::Vulkan, Api::Hsa, Api::OpenCl, Api::OpenClSvm, Api::OpenClMap];

    pub fn is_opencl(self) -> bool {
        matches!(self, Api::OpenCl | Api::OpenClSvm | Api::OpenClMap)
    }

    pub fn name(self) -> &'static str {
        match self {
            Api::Cuda => "cuda",
            Api::Vulkan => "vulkan",
            Api::Hsa => "hsa",
            Api::OpenCl => "opencl",
            Api::OpenClSvm => "opencl-svm",
            Api::OpenClMap => "opencl-map",
            Api::Ram => "ram",
            Api::File => "file",
            #[cfg(feature = "test-hooks")]
            Api::Sim => "sim",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Spec {
    Auto,
    Index(Api, usize),
    /// A card by its full PCI address, through one API or the fastest.
    Pci(Option<Api>, String),
    /// Unnamed files in a folder.
    File(PathBuf),
}

impl Spec {
    pub const RAM: Spec = Spec::Index(Api::Ram, 0);
    /// As a place to park on, stands for the daemon's `park-to`, or else for RAM and then the state
    /// folder. The store picks one for each piece.
    pub const PARKING_PLACE: Spec = Spec::Auto;

    /// False for host RAM and for files: places that no reset wipes, and that a disk is parked on.
    pub fn is_gpu(&self) -> bool {
        !matches!(self, Spec::Index(Api::Ram, _) | Spec::File(_))
    }

    /// Makes the folder of a `file:` device absolute, if it is relative to `base`.
    pub fn anchor(&mut self, base: &Path) {
        if let Spec::File(folder) = self {
            *folder = base.join(&*folder).components().collect();
        }
    }
}

pub fn pci_address(domain: u32, bus: u32, device: u32, function: u32) -> String {
    format!("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
}

/// Reads `01:00.0`, `0000:01:00.0`, or nvidia-smi's `00000000:01:00.0`.
fn parse_pci(text: &str) -> Option<String> {
    let (slot, function) = text.split_once('.')?;
    let hex = |field: &str| u32::from_str_radix(field, 16).ok();
    match slot.split(':').map(hex).collect::<Option<Vec<_>>>()?[..] {
        [bus, device] => Some(pci_address(0, bus, device, hex(function)?)),
        [domain, bus, device] => Some(pci_address(domain, bus, device, hex(function)?)),
        _ => None,
    }
}

impl FromStr for Spec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(folder) = text.strip_prefix("file:").filter(|folder| !folder.is_empty()) {
            // This drops doubled and final slashes, so that a folder has one spelling.
            return Ok(Spec::File(Path::new(folder).components().collect()));
        }
        let lower = text.trim().to_ascii_lowercase();
        let (prefix, rest) = lower.split_once(':').unwrap_or((&lower, "0"));
        let apis = Api::GPU.into_iter();
        #[cfg(feature = "test-hooks")]
        let apis = apis.chain([Api::Sim]);
        let spec = match (lower.as_str(), apis.into_iter().find(|api| api.name() == prefix)) {
            ("auto", _) => Some(Spec::Auto),
            ("ram", _) => Some(Spec::RAM),
            (_, Some(api)) => match rest.parse() {
                Ok(index) => Some(Spec::Index(api, index)),
                Err(_) => parse_pci(rest).map(|address| Spec::Pci(Some(api), address)),
            },
            (all, None) => parse_pci(all).map(|address| Spec::Pci(None, address)),
        };
        spec.ok_or_else(|| {
            let apis = Api::GPU.map(Api::name).join(", ");
            format!(
                "'{text}' is not a device: write auto, ram, file:DIR, a PCI address, or an API \
                 ({apis}) with an index or address, like cuda:0"
            )
        })
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Spec::Auto => write!(f, "auto"),
            Spec::Index(Api::Ram, _) => write!(f, "ram"),
            Spec::Index(api, index) => write!(f, "{}:{index}", api.name()),
            Spec::Pci(Some(api), address) => write!(f, "{}:{address}", api.name()),
            Spec::Pci(None, address) => write!(f, "{address}"),
            Spec::File(folder) => write!(f, "file:{}", folder.display()),
        }
    }
}

impl TryFrom<String> for Spec {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Spec> for String {
    fn from(spec: Spec) -> String {
        spec.to_string()
    }
}

/// What a device's memory really is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Class {
    Discrete,
    /// A GPU whose memory is host RAM.
    Integrated,
    /// No GPU at all.
    Host,
}

/// What is known of a device without opening it.
#[derive(Clone, Debug)]
pub struct Info {
    pub api: Api,
    /// In a daemon it stays with the card, whatever the driver's order: see `numbering`.
    pub index: usize,
    /// For files, their folder.
    pub name: String,
    pub pci: Option<String>,
    pub class: Class,
    pub total: u64,
    pub max_allocation: u64,
}

impl Info {
    /// Its name, with a warning if its memory is not what the name suggests.
    pub fn describe(&self) -> String {
        if self.api == Api::File {
            return "unnamed files".into();
        }
        let note = match self.class {
            Class::Integrated => ", an integrated GPU whose memory is host RAM",
            Class::Host if self.api != Api::Ram => ", no GPU: its memory is host RAM",
            _ => "",
        };
        format!("{}{note}", self.name)
    }

    pub fn is_at(&self, pci_address: &str) -> bool {
        self.pci.as_deref() == Some(pci_address)
    }

    /// The name by which users and the records know this device, such as `cuda:0`.
    pub fn spec(&self) -> Spec {
        match self.api {
            Api::File => Spec::File(self.name.clone().into()),
            api => Spec::Index(api, self.index),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn specs_have_one_spelling() {
        for (typed, canonical) in [
            ("CUDA:1", "cuda:1"),
            ("cuda", "cuda:0"),
            ("ram", "ram"),
            ("file:/Var//tmp/", "file:/Var/tmp"),
            ("opencl-svm:2", "opencl-svm:2"),
            ("01:00.0", "0000:01:00.0"),
            ("vulkan:00000000:C1:00.1", "vulkan:0000:c1:00.1"),
        ] {
            assert_eq!(typed.parse::<Spec>().unwrap().to_string(), canonical);
        }
        for typed in
            ["", "cuda:", "cuda:-1", "ram:1", "file:", "file", "gpu:0", "cuda:0:0", "1:2:3:4.0"]
        {
            assert!(typed.parse::<Spec>().is_err(), "{typed}");
        }
    }
}
