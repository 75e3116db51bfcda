//! Pennon's gRPC messages, and a client.
//!
//! ```no_run
//! # async fn example(rows: arrow::array::RecordBatch) -> pennon_client::Result<()> {
//! let client = pennon_client::Client::connect("127.0.0.1:7433").await?;
//! client.upsert("docs", &rows).await?;
//! let scan = pennon_client::proto::ScanRequest { table: "docs".into(), ..Default::default() };
//! let rows = client.scan(scan).await?.into_batch().await?;
//! # Ok(())
//! # }
//! ```

mod client;
mod ipc;
mod rows;
mod writer;

pub use client::Client;
pub use ipc::{decode_schema, encode_rows, encode_schema};
pub use rows::Rows;
pub use writer::Writer;

/// Generated from `proto/pennon/v1/pennon.proto`.
pub mod proto {
    tonic::include_proto!("pennon.v1");

    /// The service's description, for gRPC reflection.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

/// The largest message that a node accepts.
pub const MAX_REQUEST_BYTES: usize = 256 << 20;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("'{0}' is not an address; write it as HOST:PORT")]
    Address(String),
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
    pub fn code(&self) -> tonic::Code {
        match self {
            Self::Address(_) => tonic::Code::InvalidArgument,
            Self::Connect { .. } => tonic::Code::Unavailable,
            Self::Status(status) => code_of(status),
            Self::Arrow(_) => tonic::Code::Internal,
        }
    }
}

/// A status's code, except that a broken connection is `Unavailable` whatever tonic makes of it.
pub fn code_of(status: &tonic::Status) -> tonic::Code {
    // A status that the node sent has no cause.
    if std::error::Error::source(status).is_some() { tonic::Code::Unavailable } else { status.code() }
}
