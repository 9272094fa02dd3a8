//! The documents of an OCI layout and of `docker save`.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, bail, ensure};
use protocol::wire::Digest;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Source;
use super::layer::Content;
use super::local::Members;
use super::settings::{Platform, architecture};

const DOCUMENT_MAX_BYTES: u64 = 16 << 20;
const NESTING_MAX: usize = 4;
const NAME_ANNOTATIONS: [&str; 2] = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];

/// An index has `manifests`, and an image's manifest the rest.
#[derive(Deserialize)]
struct Document {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: Digest,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

/// `None` if it is neither.
pub fn read(members: &Members, tag: Option<&str>, name: &str) -> anyhow::Result<Option<Source>> {
    if members.open("oci-layout").is_ok() {
        return read_layout(members, tag, name).map(Some);
    }
    // A root may have a file of this name too.
    let Ok(saved) = bytes_of(members, "manifest.json").and_then(|bytes| parse::<Vec<Saved>>(&bytes)) else {
        return Ok(None);
    };
    let images = saved.iter().map(|image| (image.repo_tags.clone().unwrap_or_default(), &image.config, image));
    let image = choose(images.collect(), tag, name)?;
    let config = bytes_of(members, &image.config)?;
    let layers = image.layers.iter().map(|path| members.open(path).map(Content::Stored));
    Source::described(Digest::of(&config), &config, layers.collect::<Result<_, _>>()?).map(Some)
}

fn read_layout(members: &Members, tag: Option<&str>, name: &str) -> anyhow::Result<Source> {
    let index: Document = parse(&bytes_of(members, "index.json")?)?;
    let listed = for_this_machine(index.manifests.unwrap_or_default())?;
    let images = listed.iter().map(|entry| (entry.names(), &entry.digest, entry));
    let digest = &choose(images.collect(), tag, name)?.digest;
    let mut next = digest.clone();
    for _ in 0..NESTING_MAX {
        let Document { manifests, config, layers } = parse(&blob(members, &next)?)?;
        if let Some(config) = config {
            let layers =
                layers.iter().flatten().map(|layer| members.open(&path_of(&layer.digest)).map(Content::Stored));
            return Source::described(
                digest.clone(),
                &blob(members, &config.digest)?,
                layers.collect::<Result<_, _>>()?,
            );
        }
        next = for_this_machine(manifests.unwrap_or_default())?.swap_remove(0).digest;
    }
    bail!("its indexes are nested too deeply")
}

fn for_this_machine(mut entries: Vec<Descriptor>) -> anyhow::Result<Vec<Descriptor>> {
    entries.retain(|entry| entry.platform.as_ref().is_none_or(Platform::runs_here));
    ensure!(!entries.is_empty(), "it holds no image for linux/{}", architecture());
    Ok(entries)
}

impl Descriptor {
    fn names(&self) -> Vec<String> {
        NAME_ANNOTATIONS.iter().filter_map(|key| self.annotations.as_ref()?.get(*key).cloned()).collect()
    }
}

/// Each image comes with its names, and with what tells it from others, since one may be listed twice.
fn choose<Image>(
    mut images: Vec<(Vec<String>, impl PartialEq, Image)>,
    tag: Option<&str>,
    name: &str,
) -> anyhow::Result<Image> {
    let known: Vec<_> = images.iter().flat_map(|(names, ..)| names.clone()).collect();
    let is_one = |images: &[(_, _, _)]| !images.is_empty() && images.iter().all(|image| image.1 == images[0].1);
    if tag.is_some() || !is_one(&images) {
        let wanted = tag.unwrap_or(name);
        let spellings = [wanted.to_owned(), format!("{wanted}:latest")];
        let fits =
            |given: &String| spellings.iter().any(|wanted| given == wanted || given.ends_with(&format!("/{wanted}")));
        images.retain(|(names, ..)| names.iter().any(fits));
        ensure!(is_one(&images), "no single image in it is named {wanted}; choose among {known:?} with PATH:NAME");
    }
    Ok(images.swap_remove(0).2)
}

fn path_of(digest: &Digest) -> String {
    format!("blobs/{}", digest.as_str().replace(':', "/"))
}

fn blob(members: &Members, digest: &Digest) -> anyhow::Result<Vec<u8>> {
    let bytes = bytes_of(members, &path_of(digest))?;
    ensure!(Digest::of(&bytes) == *digest, "its {} does not have that digest", path_of(digest));
    Ok(bytes)
}

fn bytes_of(members: &Members, name: &str) -> anyhow::Result<Vec<u8>> {
    let (mut member, mut bytes) = (members.open(name)?, Vec::new());
    ensure!(member.bytes <= DOCUMENT_MAX_BYTES, "its {name} is larger than 16 MiB");
    member.read_to_end(&mut bytes).with_context(|| format!("cannot read its {name}"))?;
    Ok(bytes)
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    serde_json::from_slice(bytes).context("one of its manifests is malformed")
}
