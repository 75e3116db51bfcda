//! Generates the gRPC messages, client and server from `proto/`.

use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // By itself, Cargo watches only this folder.
    println!("cargo::rerun-if-changed=../proto/pennon/v1/pennon.proto");
    let descriptors = PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.bin");
    tonic_prost_build::configure()
        .bytes(".")
        .file_descriptor_set_path(descriptors)
        .compile_protos(&["../proto/pennon/v1/pennon.proto"], &["../proto"])?;
    Ok(())
}
