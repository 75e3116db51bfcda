//! Errors, sorted by what the caller does next.

use std::fmt::Display;

use crate::secrets::scrub;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Cloneable, because one failed put or flush is the answer to everyone who waited on it.
#[derive(Debug, Clone, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// Fix the request.
    #[error("{0}")]
    Invalid(String),
    /// The request is past a stated limit.
    #[error("{0}")]
    TooLarge(String),
    /// The change feed cannot go on from a cursor without a gap. Start again from a snapshot.
    #[error("{0}")]
    Expired(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    AlreadyExists(String),
    /// The caller's API key lacks a right.
    #[error("{0}")]
    Denied(String),
    /// Try again. A write may or may not have been stored.
    #[error("{0}")]
    Unavailable(String),
    /// Nothing was done, since the table's shards are at another node, or on their way. Route the request anew.
    #[error("{0}")]
    Moved(String),
    /// A newer owner may have finished its replay, so it could miss anything that this one appends.
    #[error("shard {shard} has a newer owner: this node has epoch {ours}, and the store has {theirs}")]
    Fenced { shard: uuid::Uuid, ours: u64, theirs: u64, by_pennon: bool },
    #[error("{object} is damaged: {reason}")]
    Damaged { object: String, reason: String },
    /// A bug in Pennon.
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    pub fn invalid(message: impl Display) -> Self {
        Self::Invalid(message.to_string())
    }

    pub fn damaged(object: impl Display, reason: impl Display) -> Self {
        Self::Damaged { object: object.to_string(), reason: reason.to_string() }
    }

    /// Not damage, so that `repair` leaves the object alone.
    pub fn newer_format(object: impl Display, format: impl Display) -> Self {
        Self::Invalid(format!("{object} is in a newer format ({format}) than this Pennon reads: upgrade Pennon"))
    }

    /// For a request that has changed something by now, and so must not be made again unasked.
    pub fn after_effect(self) -> Self {
        if let Self::Moved(reason) = self { Self::Unavailable(reason) } else { self }
    }

    pub fn stopping() -> Self {
        Self::Unavailable("the node is stopping".into())
    }

    pub fn internal(message: impl Display) -> Self {
        Self::Internal(scrub(message))
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Unavailable(scrub(format!("the store failed: {error}")))
    }
}

impl From<lance_core::Error> for Error {
    fn from(error: lance_core::Error) -> Self {
        use lance_core::Error as Lance;
        match error {
            Lance::CorruptFile { path, source, .. } => Self::damaged(path, source),
            Lance::IO { .. } | Lance::NotFound { .. } | Lance::Timeout { .. } => {
                Self::Unavailable(scrub(format!("the store failed: {error}")))
            }
            other => Self::internal(other),
        }
    }
}

/// Rows are checked where they enter, so a kernel that fails later is a bug.
impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::internal(error)
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        if error.is_cancelled() { Self::stopping() } else { Self::internal(error) }
    }
}
