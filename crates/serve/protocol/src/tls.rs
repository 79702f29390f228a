//! Reads the files of the `--ssl-*` flags, which secure both a process's own port and its calls to workers.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use reqwest::{Certificate, ClientBuilder, Identity};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::ClientCertVerifier;
use tokio_rustls::rustls::{Error, RootCertStore, ServerConfig};

use crate::client::cause;

/// Whether a client must show a certificate.
#[derive(Clone, Copy, PartialEq)]
pub enum ClientCertificates {
    Ignored,
    /// A client may come without one, but one that it shows must be valid.
    Optional,
    Required,
}

pub struct TlsSettings {
    pub certfile: Option<PathBuf>,
    /// Without this, the key is in `certfile`.
    pub keyfile: Option<PathBuf>,
    pub ca_certs: Option<PathBuf>,
    pub client_certificates: ClientCertificates,
}

/// By default the port speaks plain HTTP, and `https://` workers are verified by the system's authorities.
#[derive(Clone, Default)]
pub struct Tls {
    pub(crate) acceptor: Option<TlsAcceptor>,
    identity: Option<Identity>,
    authorities: Option<Vec<Certificate>>,
}

impl Tls {
    pub fn load(settings: &TlsSettings) -> Result<Self, String> {
        let read = |flag, path: &Option<PathBuf>| path.as_deref().map(|path| PemFile::read(flag, path)).transpose();
        let certfile = read("--ssl-certfile", &settings.certfile)?;
        let keyfile = read("--ssl-keyfile", &settings.keyfile)?;
        let ca_certs = read("--ssl-ca-certs", &settings.ca_certs)?;
        let roots = ca_certs.as_ref().map(PemFile::roots).transpose()?;
        let bundle =
            |file: PemFile| Certificate::from_pem_bundle(&file.bytes).map_err(|error| file.error(cause(&error)));
        let authorities = ca_certs.map(bundle).transpose()?;
        let Some(certfile) = certfile else {
            if keyfile.is_some() || settings.client_certificates != ClientCertificates::Ignored {
                return Err("--ssl-keyfile and --ssl-cert-reqs need --ssl-certfile".into());
            }
            return Ok(Self { authorities, ..Self::default() });
        };
        let acceptor = acceptor(&certfile, keyfile.as_ref(), verifier(settings.client_certificates, roots)?)?;
        let key = keyfile.map(|file| file.bytes).unwrap_or_default();
        let identity = Identity::from_pem(&[&certfile.bytes[..], b"\n", &key].concat());
        let identity = identity.map_err(|error| certfile.error(cause(&error)))?;
        Ok(Self { acceptor: Some(acceptor), identity: Some(identity), authorities })
    }

    /// Returns the scheme of the process's own port.
    pub fn scheme(&self) -> &'static str {
        if self.acceptor.is_some() { "https" } else { "http" }
    }

    /// Has a client trust only the given authorities, and show this process's certificate to a worker that asks.
    pub(crate) fn secure(&self, client: ClientBuilder) -> ClientBuilder {
        let client = self.authorities.clone().into_iter().fold(client, ClientBuilder::tls_certs_only);
        self.identity.clone().into_iter().fold(client, ClientBuilder::identity)
    }
}

fn verifier(clients: ClientCertificates, roots: Option<RootCertStore>) -> Result<Arc<dyn ClientCertVerifier>, String> {
    if clients == ClientCertificates::Ignored {
        return Ok(WebPkiClientVerifier::no_client_auth());
    }
    let roots = roots.ok_or("--ssl-cert-reqs needs --ssl-ca-certs, which says whose certificates clients may show")?;
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), aws_lc_rs::default_provider().into());
    let builder = if clients == ClientCertificates::Optional { builder.allow_unauthenticated() } else { builder };
    builder.build().map_err(|error| format!("--ssl-ca-certs cannot be used: {error}"))
}

fn acceptor(
    certfile: &PemFile,
    keyfile: Option<&PemFile>,
    verifier: Arc<dyn ClientCertVerifier>,
) -> Result<TlsAcceptor, String> {
    let chain = certfile.certificates()?;
    let keyfile = keyfile.unwrap_or(certfile);
    // The parser's own errors may quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(&keyfile.bytes)
        .map_err(|_| keyfile.error("it has no unencrypted private key in PEM; give one with --ssl-keyfile"))?;
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
    let config =
        builder.with_client_cert_verifier(verifier).with_single_cert(chain, key).map_err(|error| match error {
            Error::InconsistentKeys(_) => keyfile.error("it is not the key of the first certificate in --ssl-certfile"),
            Error::InvalidCertificate(_) => certfile.error(error),
            _ => keyfile.error(error),
        })?;
    Ok(Arc::new(config).into())
}

struct PemFile {
    /// This is the flag and the path, for errors.
    name: String,
    bytes: Vec<u8>,
}

impl PemFile {
    fn read(flag: &str, path: &Path) -> Result<Self, String> {
        let name = format!("{flag} {}", path.display());
        let bytes = std::fs::read(path).map_err(|error| format!("{name} cannot be read: {error}"))?;
        Ok(Self { name, bytes })
    }

    fn error(&self, problem: impl Display) -> String {
        format!("{} cannot be used: {problem}", self.name)
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, String> {
        let all = CertificateDer::pem_slice_iter(&self.bytes).collect::<Result<Vec<_>, _>>();
        all.ok()
            .filter(|all| !all.is_empty())
            .ok_or_else(|| self.error("it has no certificate in PEM, or a broken one"))
    }

    fn roots(&self) -> Result<RootCertStore, String> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates()? {
            roots.add(certificate).map_err(|error| self.error(error))?;
        }
        Ok(roots)
    }
}
