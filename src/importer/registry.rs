//! An image in a registry.

use std::io::{self, Read};
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use client::bridge;
use docker_credential::DockerCredential;
use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::secrets::RegistryAuth;

use super::Source;
use super::layer::Content;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const READ_TIMEOUT: Duration = Duration::from_secs(120);

/// `[SCHEME://][REGISTRY/]REPOSITORY[:TAG][@DIGEST]`, with Docker's defaults. A registry on loopback is plain HTTP.
#[derive(Clone, Debug)]
pub struct Reference {
    /// As it was written, without a scheme.
    pub name: String,
    image: oci_client::Reference,
    is_plain: bool,
}

impl FromStr for Reference {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (scheme, name) = text.split_once("://").unwrap_or(("docker", text));
        let image = name.parse().map_err(|error| anyhow!("{error}; write [REGISTRY/]REPOSITORY[:TAG][@DIGEST]"))?;
        let is_plain = match scheme {
            "docker" => is_on_loopback(&image),
            "http" => true,
            "https" => false,
            _ => anyhow::bail!("the scheme must be https or http"),
        };
        Ok(Self { name: name.to_owned(), image, is_plain })
    }
}

fn is_on_loopback(image: &oci_client::Reference) -> bool {
    let host = image.registry().rsplit_once(':').map_or(image.registry(), |(host, _)| host);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

struct Repository {
    client: oci_client::Client,
    image: oci_client::Reference,
}

/// A layer as the registry has it.
pub struct Blob {
    repository: Arc<Repository>,
    digest: String,
    pub bytes: u64,
}

impl Blob {
    /// The last read fails unless the bytes have the blob's digest.
    pub fn download(&self) -> impl Read + use<> {
        let (repository, digest, (sender, reader)) = (self.repository.clone(), self.digest.clone(), bridge::channel());
        let explained = |error: anyhow::Error| io::Error::other(format!("{error:#}"));
        tokio::spawn(async move {
            // By its digest alone, because a descriptor may name other servers to fetch it from.
            match repository.client.pull_blob_stream(&repository.image, digest.as_str()).await {
                Ok(mut pieces) => {
                    while let Some(piece) = pieces.next().await
                        && sender.send(piece.map_err(|error| explained(error.into()))).await.is_ok()
                    {
                    }
                }
                Err(error) => drop(sender.send(Err(explained(error.into()))).await),
            }
        });
        reader
    }
}

impl Source {
    /// Reads the manifest and the configuration for this machine's platform, and checks their digests.
    pub async fn pull(reference: &Reference) -> anyhow::Result<Self> {
        let (client, image) = (connect(reference)?, reference.image.clone());
        let login = login_for(&image);
        let auth = login.as_ref().unwrap_or(&RegistryAuth::Anonymous);
        let pulled = client.pull_manifest_and_config_and_list_digest(&image, auth).await;
        let (manifest, digest, config, index_digest) = pulled.map_err(|error| match (&error, &login) {
            (OciDistributionError::UnauthorizedError { .. }, Ok(_)) => {
                anyhow!("{} refused Docker's credentials for it, or has no such image", image.registry())
            }
            (OciDistributionError::UnauthorizedError { .. }, Err(why)) => {
                anyhow!("{0} wants credentials, or has no such image ({why}); see `docker login {0}`", image.registry())
            }
            _ => error.into(),
        })?;
        // The one that the reference stands for, which is what people pin.
        let digest = index_digest.unwrap_or(digest).parse().context("its digest")?;
        let repository = Arc::new(Repository { client, image });
        let blobs = manifest.layers.into_iter().map(|layer| {
            Content::Remote(Blob {
                repository: repository.clone(),
                digest: layer.digest,
                bytes: layer.size.max(0).cast_unsigned(),
            })
        });
        Self::described(digest, config.as_bytes(), blobs.collect())
    }
}

fn connect(reference: &Reference) -> anyhow::Result<oci_client::Client> {
    // The crate takes the process's provider, and panics on a host without certificate authorities.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    client::tls::roots(None)
        .map_err(|_| anyhow!("this host has no certificate authorities; install them, or set SSL_CERT_FILE"))?;
    let mut config = ClientConfig {
        protocol: if reference.is_plain { ClientProtocol::Http } else { ClientProtocol::Https },
        connect_timeout: Some(CONNECT_TIMEOUT),
        read_timeout: Some(READ_TIMEOUT),
        ..ClientConfig::default()
    };
    if is_on_loopback(&reference.image) {
        // Only naming a proxy turns off those of the environment, whose loopback is another one.
        config.http_proxy = Some(format!("http://{}", reference.image.registry()));
        config.no_proxy = Some("*,0.0.0.0/0".to_owned());
    }
    Ok(config.try_into()?)
}

/// From Docker's `config.json` and the helpers that it names. Public images need none, so a failure waits its turn.
fn login_for(image: &oci_client::Reference) -> Result<RegistryAuth, String> {
    let server = if image.registry() == "docker.io" { "https://index.docker.io/v1/" } else { image.registry() };
    match docker_credential::get_credential(server) {
        Ok(DockerCredential::UsernamePassword(name, password)) => Ok(RegistryAuth::Basic(name, password)),
        Ok(DockerCredential::IdentityToken(_)) => {
            Err("an identity token cannot be used; log in with a password".to_owned())
        }
        Err(error) => Err(format!("Docker's config.json: {}", error.to_string().lines().next().unwrap_or_default())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_is_plain_unless_a_scheme_says_otherwise() {
        let is_plain = |text: &str| text.parse::<Reference>().unwrap().is_plain;
        assert_eq!(["localhost/a", "127.0.0.1:5000/a:1", "http://registry.test/a"].map(is_plain), [true; 3]);
        let others =
            ["debian", "localhost.test/a", "127.0.0.1.test:5000/a", "https://localhost:5000/a", "localhost:5000"];
        assert_eq!(others.map(is_plain), [false; 5]);
    }
}
