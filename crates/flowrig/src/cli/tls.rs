//! The flags for TLS, which have vLLM's names.

use std::path::PathBuf;

use clap::Args;
use flowrig_protocol::tls::{ClientCertificates, Tls, TlsSettings};

#[derive(Args)]
pub struct TlsOptions {
    /// Serve HTTPS with the certificate chain in this PEM file, which is also shown to workers that ask for one
    #[arg(long, value_name = "FILE")]
    ssl_certfile: Option<PathBuf>,
    /// The certificate's private key, in PEM and not encrypted [default: the one in --ssl-certfile]
    #[arg(long, value_name = "FILE")]
    ssl_keyfile: Option<PathBuf>,
    /// The only authorities that are trusted for the certificates of clients and of https:// workers
    #[arg(long, value_name = "FILE")]
    ssl_ca_certs: Option<PathBuf>,
    /// Whether a client needs a certificate: 0 for no, 1 to verify one that it shows, 2 for yes
    #[arg(long, value_name = "N", default_value = "0", value_parser = parse_requirement)]
    ssl_cert_reqs: ClientCertificates,
}

impl TlsOptions {
    pub fn requires_certificates(&self) -> bool {
        self.ssl_cert_reqs == ClientCertificates::Required
    }

    pub fn load(&self) -> anyhow::Result<Tls> {
        let settings = TlsSettings {
            certfile: self.ssl_certfile.clone(),
            keyfile: self.ssl_keyfile.clone(),
            ca_certs: self.ssl_ca_certs.clone(),
            client_certificates: self.ssl_cert_reqs,
        };
        Tls::load(&settings).map_err(anyhow::Error::msg)
    }
}

/// Takes the numbers of Python's `ssl.CERT_NONE`, `CERT_OPTIONAL` and `CERT_REQUIRED`.
fn parse_requirement(text: &str) -> Result<ClientCertificates, &'static str> {
    match text {
        "0" => Ok(ClientCertificates::Ignored),
        "1" => Ok(ClientCertificates::Optional),
        "2" => Ok(ClientCertificates::Required),
        _ => Err("expected 0 (no client certificates), 1 (optional) or 2 (required)"),
    }
}
