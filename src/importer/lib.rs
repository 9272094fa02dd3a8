//! Reads container images from registries and files, and sends them to a service as plain tars.
//!
//! It runs with the caller's rights and unpacks nothing: the daemon does that, in a sandbox.

mod compression;
mod layer;
mod layout;
mod local;
mod registry;
mod settings;
mod user;

use std::io::{self, Write};
use std::sync::Arc;

use anyhow::{Context, ensure};
use client::{Client, Step, bridge};
use protocol::wire::{Digest, Image, ImageImport, ImageName, OrgId};
pub use registry::Reference;

use self::layer::{Content, Layer};
use self::settings::Settings;

/// Is told how many bytes there are to read, and then of each that was.
pub type Observer = Arc<dyn Fn(Step) + Send + Sync>;

/// An image whose description has been read, and whose layers have not.
pub struct Source {
    digest: Option<Digest>,
    settings: Settings,
    layers: Vec<Layer>,
}

/// Where an image is to be stored.
pub struct Destination<'a> {
    pub client: &'a Client,
    pub org: &'a OrgId,
    pub name: &'a ImageName,
    pub shared: bool,
}

/// What an import did.
pub struct Imported {
    pub image: Image,
    /// How many layers were there already.
    pub skipped: usize,
    /// A sentence for each entry of a folder that was left out.
    pub remarks: Vec<String>,
}

impl Source {
    /// `config` is the image's configuration, which has the hash of each layer's tar.
    fn described(digest: Digest, config: &[u8], contents: Vec<Content>) -> anyhow::Result<Self> {
        let (settings, hashes) = settings::read(config)?;
        ensure!(
            hashes.len() == contents.len(),
            "it has {} layers, and its configuration lists {}",
            contents.len(),
            hashes.len()
        );
        let layers = hashes.into_iter().zip(contents).map(|(hash, content)| Layer { hash: Some(hash), content });
        Ok(Self { digest: Some(digest), settings, layers: layers.collect() })
    }

    fn root(content: Content) -> Self {
        Self { digest: None, settings: Settings::default(), layers: vec![Layer { hash: None, content }] }
    }

    /// Reading, decompressing and sending overlap. The daemon checks each layer's hash while it unpacks.
    pub async fn store(self, to: Destination<'_>, observer: Observer) -> anyhow::Result<Imported> {
        let Self { digest, settings, mut layers } = self;
        let mut import = ImageImport::default();
        (import.digest, import.environment, import.working_dir) =
            (digest, settings.environment(), settings.working_dir());
        import.layers = layers.iter().map(|layer| layer.hash.clone()).collect();
        ImageImport::parse(&serde_json::to_vec(&import)?).context("the image cannot be used")?;
        let known: Vec<_> = import.layers.iter().map_while(Clone::clone).collect();
        if !known.is_empty() {
            import.skip = to.client.present_layers(to.org.as_str(), known).await?.min(layers.len());
        }
        let watching = observer.clone();
        let resolving = move || user::resolve(settings.user(), &mut layers, &watching).map(|user| (user, layers));
        (import.user, layers) = tokio::task::spawn_blocking(resolving).await??;
        let skipped = import.skip;
        observer(Step::Planned(layers[skipped..].iter().map(Layer::bytes).sum()));
        let (body, writing) = bridge::produce(move |writer| write_body(&import, &layers, &observer, writer));
        let image = to.client.put_image(to.org.as_str(), to.name.as_str(), to.shared, body).await?;
        Ok(Imported { image, skipped, remarks: writing.await?.unwrap_or_default() })
    }
}

fn write_body(
    import: &ImageImport,
    layers: &[Layer],
    observer: &Observer,
    writer: &mut dyn Write,
) -> io::Result<Vec<String>> {
    serde_json::to_writer(&mut *writer, import)?;
    writer.write_all(b"\n")?;
    writer.flush()?;
    let mut remarks = Vec::new();
    for (index, layer) in layers.iter().enumerate().skip(import.skip) {
        let written = layer.write_frames(writer, observer);
        remarks.extend(written.map_err(|error| io::Error::new(error.kind(), layer.failure(index, &error)))?);
    }
    Ok(remarks)
}
