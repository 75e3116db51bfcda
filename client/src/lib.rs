//! Pennon's gRPC messages, and a client.

/// Generated from `proto/pennon/v1/pennon.proto`.
pub mod proto {
    tonic::include_proto!("pennon.v1");

    /// The service's description, for gRPC reflection.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
