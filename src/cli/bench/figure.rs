//! One finding about a compressed disk.

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    /// One quantity divided by another of the same kind.
    Ratio,
    /// Likewise, but it is shown as a percentage.
    Share,
    PerSecond,
    Nanoseconds,
    Bytes,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Figure {
    pub row: &'static str,
    pub what: String,
    pub unit: Unit,
    pub value: f64,
    /// What the figure is held against. It is from the same run, and in the same unit.
    pub reference: Option<Reference>,
}

#[derive(Serialize)]
pub struct Reference {
    pub what: &'static str,
    pub value: f64,
}

impl Figure {
    pub fn new(row: &'static str, what: impl Into<String>, unit: Unit, value: f64) -> Self {
        Self { row, what: what.into(), unit, value, reference: None }
    }

    pub fn against(self, what: &'static str, value: f64) -> Self {
        Self { reference: Some(Reference { what, value }), ..self }
    }
}
