//! The TLS settings of every client: of HTTP, of an upstream proxy and of PostgreSQL.

/// `authorities` is PEM that takes the place of the system's certificate authorities.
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

pub fn client_config(authorities: Option<&[u8]>) -> Result<rustls::ClientConfig, String> {
    trusting(roots(authorities)?)
}

pub(crate) fn trusting(roots: rustls::RootCertStore) -> Result<rustls::ClientConfig, String> {
    // `ClientConfig::builder` would panic in an application that links a second provider and installs neither.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange; an application may install another")]
    let ring = || rustls::crypto::ring::default_provider().into();
    let provider = rustls::crypto::CryptoProvider::get_default().cloned().unwrap_or_else(ring);
    let config = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(config)
}
