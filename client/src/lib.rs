//! A client for Pennon, and its gRPC messages. It does not depend on Lance.
//!
//! [`Client::write`] makes one [`Write`], and a [`Writer`] pipelines many. Both reconnect and send again by
//! themselves, and the node applies each write once. A [`Producer`] keeps that promise when the program itself starts
//! again. [`Changes`] follows the change feed. Given several nodes of a cluster, all of these go on through another
//! when one fails, and rows go straight to their owners.
//!
//! `examples/pipeline.rs` is a whole program.

mod bucket;
mod changes;
mod client;
mod delivery;
mod ipc;
mod link;
mod nodes;
mod options;
mod retry;
mod route;
mod rows;
mod write;
mod writer;

pub use bucket::buckets;
pub use changes::{ChangeBatch, Changes};
pub use client::{Client, Stub};
pub use ipc::{decode_schema, encode_rows, encode_schema};
pub use options::{Credentials, Options, Tls};
pub use rows::Rows;
pub use tonic::Code;
pub use write::{Outcome, Write};
pub use writer::{Producer, Writer};

/// Generated from `proto/pennon/v1/pennon.proto`.
pub mod proto {
    tonic::include_proto!("pennon.v1");

    /// The service's description, for gRPC reflection.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

/// The largest message that a node accepts.
pub const MAX_REQUEST_BYTES: usize = 256 << 20;

/// Names the only node that may answer a call.
pub const NODE_HEADER: &str = "pennon-node";

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Refused by the client, before anything was sent.
    #[error("{0}")]
    Invalid(String),
    #[error("cannot reach a node at {address}")]
    Connect { address: String, source: tonic::transport::Error },
    /// The code says what to do next, as the `.proto` file describes.
    #[error("{}", .0.message())]
    Status(Box<tonic::Status>),
    #[error(transparent)]
    Arrow(#[from] arrow::error::ArrowError),
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        Self::Status(Box::new(status))
    }
}

impl Error {
    /// Whether the node was away or busy, so that the same call may yet succeed.
    pub fn is_transient(&self) -> bool {
        matches!(self.code(), Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled)
    }

    pub fn code(&self) -> Code {
        match self {
            Self::Invalid(_) => Code::InvalidArgument,
            Self::Connect { .. } => Code::Unavailable,
            Self::Status(status) => code_of(status),
            Self::Arrow(_) => Code::Internal,
        }
    }
}

/// A status's code, except that a broken connection is `Unavailable` whatever tonic makes of it.
pub fn code_of(status: &tonic::Status) -> Code {
    // A status that the node sent has no cause.
    if std::error::Error::source(status).is_some() { Code::Unavailable } else { status.code() }
}
