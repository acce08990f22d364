//! What is known of a device before it is opened.

use serde::Serialize;

use super::spec::{Api, Spec};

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

    /// The name by which users and the handed-over state know this device, such as `cuda:0`.
    pub fn spec(&self) -> Spec {
        match self.api {
            Api::File => Spec::File(self.name.clone().into()),
            api => Spec::Index(api, self.index),
        }
    }
}

/// A name as C drivers return it.
pub fn text_before_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}
