//! A PostgreSQL server as its URL names it, and the TLS that the URL asks for.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{anyhow, bail, ensure};
use client::tls::{client_config, roots};
use config::files::read_text;
use percent_encoding::percent_decode_str;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

#[derive(Clone)]
pub struct Server {
    pub config: Config,
    ca: Option<PathBuf>,
    checks_name: bool,
}

impl Server {
    /// The driver knows neither `sslrootcert` nor every `sslmode`, so those two are read here.
    pub fn new(url: &str, ca: Option<&Path>) -> anyhow::Result<Self> {
        let after_password = url.find('@').unwrap_or(0);
        let (address, query) =
            url.split_at(url[after_password..].find('?').map_or(url.len(), |at| after_password + at));
        let (mut mode, mut named_ca, mut others) = (None, None, Vec::new());
        for pair in query.trim_start_matches('?').split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let value = percent_decode_str(value).decode_utf8_lossy();
            match name {
                "sslmode" => mode = Some(value),
                "sslrootcert" => named_ca = Some(value),
                // With an `@` in it, it may be a part of a password.
                _ if query.contains('@') || format!("postgresql://?{pair}").parse::<Config>().is_ok() => {
                    others.push(pair)
                }
                _ => bail!("the ledger's URL has the parameter `{name}`, which is not supported or has a wrong value"),
            }
        }
        // The error is left out, because it may quote a password.
        let parsed = format!("{address}?{}", others.join("&")).parse();
        let mut config: Config = parsed.map_err(|_| anyhow!("the ledger's URL is malformed"))?;
        let file = named_ca.as_deref().filter(|name| *name != "system").map(Path::new);
        ensure!(
            ca.is_none() || named_ca.is_none() || ca == file,
            "ledgerCa and the URL's sslrootcert name different authorities; keep one"
        );
        let ssl_mode = match mode.as_deref() {
            Some("disable") if ca.is_none() => SslMode::Disable,
            None | Some("allow" | "prefer") if ca.is_none() && named_ca.is_none() => SslMode::Prefer,
            None | Some("disable" | "allow" | "prefer" | "require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(_) => bail!("sslmode must be disable, allow, prefer, require, verify-ca or verify-full"),
        };
        config.ssl_mode(ssl_mode).application_name("sandbox-gateway");
        let ca = ca.or(file).map(Path::to_owned);
        // Anyone can get a certificate from the system's authorities, so with them the name always counts.
        let checks_name = mode.as_deref() != Some("verify-ca") || ca.is_none();
        Ok(Self { config, ca, checks_name })
    }

    /// Whether TLS is pointless: it is optional, and nothing leaves this machine.
    pub fn is_plain(&self) -> bool {
        let is_local = |host: &Host| match host {
            Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()),
            Host::Unix(_) => true,
        };
        match self.config.get_ssl_mode() {
            SslMode::Disable => true,
            SslMode::Prefer => self.config.get_hosts().iter().all(is_local),
            _ => false,
        }
    }

    pub fn tls(&self) -> anyhow::Result<ClientConfig> {
        let authorities = self.ca.as_deref().map(read_text).transpose()?;
        let authorities = authorities.as_deref().map(str::as_bytes);
        let mut tls = client_config(authorities).map_err(anyhow::Error::msg)?;
        if !self.checks_name {
            let (roots, provider) = (Arc::new(roots(authorities).map_err(anyhow::Error::msg)?), tls.crypto_provider());
            let usual =
                WebPkiServerVerifier::builder_with_provider(Arc::clone(&roots), Arc::clone(provider)).build()?;
            let verifier = AnyName { usual, roots, provider: Arc::clone(provider) };
            tls.dangerous().set_certificate_verifier(Arc::new(verifier));
        }
        Ok(tls)
    }
}

impl fmt::Display for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(name)) => name.clone(),
            Some(Host::Unix(path)) => path.display().to_string(),
            None => String::new(),
        };
        write!(formatter, "postgresql://{host}/{}", self.config.get_dbname().unwrap_or_default())
    }
}

/// `verify-ca`: the authority must have signed the certificate, whatever name it holds.
#[derive(Debug)]
struct AnyName {
    usual: Arc<WebPkiServerVerifier>,
    roots: Arc<RootCertStore>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let algorithms = self.provider.signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(&certificate.try_into()?, &self.roots, intermediates, now, algorithms)
            .map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(query: &str, ca: Option<&str>) -> anyhow::Result<Server> {
        Server::new(&format!("postgresql://user:a?secret@localhost/ledger?{query}"), ca.map(Path::new))
    }

    #[test]
    fn the_url_says_what_is_verified() {
        for (query, ca, expected) in [
            ("", None, (true, None, true)),
            ("sslmode=allow", None, (true, None, true)),
            ("sslmode=disable&sslrootcert=/a", None, (true, Some("/a"), true)),
            ("sslmode=disable", Some("/a"), (false, Some("/a"), true)),
            ("sslrootcert=system", None, (false, None, true)),
            ("sslrootcert=%2Fa%20b&connect_timeout=3&sslmode=verify-full", None, (false, Some("/a b"), true)),
            ("sslmode=verify-ca&sslrootcert=/a", Some("/a"), (false, Some("/a"), false)),
            ("sslmode=verify-ca", None, (false, None, true)),
        ] {
            let server = server(query, ca).unwrap();
            let found = (server.is_plain(), server.ca.as_deref().and_then(Path::to_str), server.checks_name);
            assert_eq!(found, expected, "{query}");
            assert_eq!(server.config.get_password(), Some(&b"a?secret"[..]));
        }
    }

    #[test]
    fn a_mistake_names_its_cause_and_never_the_password() {
        for (query, ca, words) in [
            ("sslmode=verify", None, "sslmode must be"),
            ("sslcert=/a", None, "`sslcert`"),
            ("sslrootcert=/a", Some("/b"), "keep one"),
            ("secret@host", None, "malformed"),
        ] {
            let message = server(query, ca).err().unwrap().to_string();
            assert!(message.contains(words) && !message.contains("secret"), "{message}");
        }
    }
}
