//! What a serving process writes down, so that the next one can carry on.
//!
//! `docs/architecture.md` lists the records. A release must read those of every earlier one.

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Holds records, and their descriptors, beyond the life of this process.
pub trait Keeper: Send + Sync {
    /// Once this returns, the record survives a kill.
    fn put(&self, key: String, value: Value, fd: Option<BorrowedFd<'_>>) -> Result<()>;

    /// Deletes `key` and every key under `key/`.
    fn delete(&self, key: String) -> Result<()>;
}

/// A folder of records. Without a keeper it forgets everything.
#[derive(Clone, Default)]
pub struct Ledger {
    keeper: Option<Arc<dyn Keeper>>,
    prefix: String,
}

impl Ledger {
    pub fn new(keeper: Arc<dyn Keeper>) -> Self {
        Self { keeper: Some(keeper), prefix: String::new() }
    }

    pub fn is_kept(&self) -> bool {
        self.keeper.is_some()
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn folder(&self, name: &str) -> Self {
        Self { keeper: self.keeper.clone(), prefix: self.key(name) + "/" }
    }

    pub fn put(
        &self,
        name: &str,
        value: &impl Serialize,
        fd: Option<BorrowedFd<'_>>,
    ) -> Result<()> {
        let Some(keeper) = &self.keeper else { return Ok(()) };
        keeper.put(self.key(name), serde_json::to_value(value)?, fd)
    }

    pub fn delete(&self, name: &str) -> Result<()> {
        self.keeper.as_ref().map_or(Ok(()), |keeper| keeper.delete(self.key(name)))
    }
}

/// The records that an earlier process left.
#[derive(Default)]
pub struct Records(pub BTreeMap<String, (Value, Option<OwnedFd>)>);

impl Records {
    pub fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
    ) -> Result<Option<(T, Option<OwnedFd>)>> {
        let Some((value, fd)) = self.0.remove(name) else { return Ok(None) };
        let value = serde_json::from_value(value);
        Ok(Some((value.with_context(|| format!("cannot read the record '{name}'"))?, fd)))
    }

    pub fn take_value<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        Ok(self.take(name)?.map(|(value, _)| value))
    }

    pub fn take_folder(&mut self, name: &str) -> Records {
        let prefix = format!("{name}/");
        let inside = self.0.extract_if(.., |key, _| key.starts_with(&prefix));
        Records(inside.map(|(key, record)| (key[prefix.len()..].into(), record)).collect())
    }

    /// The records and folders at the top level.
    pub fn names(&self) -> Vec<String> {
        let tops = self.0.keys().filter_map(|key| key.split('/').next().map(String::from));
        tops.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}
