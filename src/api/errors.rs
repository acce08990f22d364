//! The errors of the control protocol. A program goes by the code, and a person by the message.

use serde::{Deserialize, Serialize};

use crate::disk::DataNeeded;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorCode {
    /// The request is not understood.
    BadRequest,
    /// This client may not send it.
    NotAllowed,
    NoSuchDisk,
    NoConfigFile,
    /// It would destroy data that a guest or a mirror needs.
    DataNeeded,
    /// The daemon cannot take it at the moment.
    Unavailable,
    #[serde(other)]
    Failed,
}

/// The last line of a request that has failed.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{error}")]
pub struct Failure {
    pub error: String,
    /// Versions 0.1 and 0.2 send none.
    pub code: Option<ErrorCode>,
}

impl ErrorCode {
    pub fn error(self, message: impl ToString) -> anyhow::Error {
        Failure { error: message.to_string(), code: Some(self) }.into()
    }

    pub fn of(error: &anyhow::Error) -> Self {
        if error.is::<DataNeeded>() {
            return Self::DataNeeded;
        }
        error.downcast_ref::<Failure>().and_then(|failure| failure.code).unwrap_or(Self::Failed)
    }
}

impl From<&anyhow::Error> for Failure {
    fn from(error: &anyhow::Error) -> Self {
        Self { error: format!("{error:#}"), code: Some(ErrorCode::of(error)) }
    }
}
