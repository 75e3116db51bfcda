//! The node's certificate.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

/// Two PEM files.
#[derive(Debug, Clone)]
pub struct Tls {
    /// The node's own first, then its issuers'.
    pub certificates: PathBuf,
    pub key: PathBuf,
}

impl Tls {
    pub(super) fn acceptor(&self) -> Result<TlsAcceptor> {
        let (chain_name, key_name) = (self.certificates.display(), self.key.display());
        let chain: Vec<_> = CertificateDer::pem_file_iter(&self.certificates)
            .and_then(Iterator::collect)
            .with_context(|| format!("cannot read the TLS certificate {chain_name}"))?;
        ensure!(!chain.is_empty(), "{chain_name} holds no certificate in PEM format");
        let key = PrivateKeyDer::from_pem_file(&self.key)
            .with_context(|| format!("cannot read an unencrypted TLS key in PEM format from {key_name}"))?;
        #[expect(deprecated, reason = "it is the provider that the store's client uses")]
        let provider = rustls::crypto::ring::default_provider();
        let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .with_context(|| format!("cannot use the key {key_name} with the certificate {chain_name}"))?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(Arc::new(config).into())
    }
}
