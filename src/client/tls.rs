//! TLS for `https` endpoints, or a clear refusal in a build without it.

use std::io;

use tokio::net::TcpStream;

use super::transport::Io;

#[cfg(feature = "tls")]
#[derive(Clone)]
pub struct Tls(tokio_rustls::TlsConnector);

/// `authorities` is PEM that takes the place of the system's certificate authorities.
#[cfg(feature = "tls")]
pub fn roots(authorities: Option<&[u8]>) -> Result<rustls::RootCertStore, String> {
    use rustls::pki_types::CertificateDer;
    use rustls::pki_types::pem::PemObject;

    let certificates = match authorities {
        Some(pem) => CertificateDer::pem_slice_iter(protocol::wire::json::without_bom(pem))
            .collect::<Result<_, _>>()
            .map_err(|error| format!("the certificate authorities are not PEM: {error}"))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() {
        return Err("no certificate authority was found; give a PEM file that holds the server's".to_owned());
    }
    Ok(roots)
}

#[cfg(feature = "tls")]
pub fn client_config(authorities: Option<&[u8]>) -> Result<rustls::ClientConfig, String> {
    // `ClientConfig::builder` would panic in an application that links a second provider and installs neither.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange; an application may install another")]
    let ring = || rustls::crypto::ring::default_provider().into();
    let provider = rustls::crypto::CryptoProvider::get_default().cloned().unwrap_or_else(ring);
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots(authorities)?)
        .with_no_client_auth();
    Ok(config)
}

#[cfg(feature = "tls")]
impl Tls {
    pub fn new(authorities: Option<&[u8]>) -> Result<Self, String> {
        Ok(Self(std::sync::Arc::new(client_config(authorities)?).into()))
    }

    pub(super) async fn secure(self, host: &str, stream: TcpStream) -> io::Result<Box<dyn Io>> {
        let name = host.to_owned().try_into().map_err(io::Error::other)?;
        Ok(Box::new(self.0.connect(name, stream).await?))
    }
}

#[cfg(not(feature = "tls"))]
#[derive(Clone)]
pub enum Tls {}

#[cfg(not(feature = "tls"))]
impl Tls {
    pub fn new(_: Option<&[u8]>) -> Result<Self, String> {
        Err("an https URL needs this crate's `tls` feature".to_owned())
    }

    pub(super) async fn secure(self, _: &str, _: TcpStream) -> io::Result<Box<dyn Io>> {
        match self {}
    }
}
