//! `image`: brings container images into the service, and lists and removes them.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use importer::{Destination, Imported, Reference, Source};
use protocol::wire::{Image, ImageName, OrgId};

use super::listings::{conclude, from_now, table};
use super::progress;
use super::service::{DEFAULT_ORG, Files, Service, block_on, note, print, print_json};
use super::units::size;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Fetch an image from a registry, with the credentials of `docker login`, and print its digest
    Pull {
        /// Such as python:3.12 or ghcr.io/OWNER/NAME@sha256:…
        reference: Reference,
        /// What to call it [default: REFERENCE]
        #[arg(long)]
        name: Option<ImageName>,
        #[command(flatten)]
        place: Place,
    },
    /// Take an image from an OCI layout, `docker save`, a tar of a root or a folder, and print its digest
    Import {
        name: ImageName,
        /// `-` is standard input, and PATH:TAG chooses among several images
        path: PathBuf,
        #[command(flatten)]
        place: Place,
    },
    /// List an org's images and the shared ones
    #[command(visible_alias = "list")]
    Ls(Scope),
    /// Remove images; what is built on them keeps working
    #[command(visible_alias = "remove")]
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<ImageName>,
        #[command(flatten)]
        place: Place,
    },
}

#[derive(clap::Args)]
struct Place {
    /// The image that every org may use, and not the org's own
    #[arg(long)]
    shared: bool,
    #[command(flatten)]
    scope: Scope,
}

#[derive(clap::Args)]
pub struct Scope {
    #[arg(long, default_value = DEFAULT_ORG)]
    pub org: OrgId,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub service: Service,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    match args.action {
        Action::Pull { reference, name, place } => {
            let name = name.map_or_else(|| reference.name.parse(), Ok).context("give it a --name: this one")?;
            let stored = block_on(async { store(Source::pull(&reference).await?, &name, &place, "pulling").await });
            stored.with_context(|| format!("cannot pull {}", reference.name))
        }
        Action::Import { name, path, place } => {
            let stored = Source::read(&path, name.as_str())
                .and_then(|source| block_on(store(source, &name, &place, "importing")));
            stored.with_context(|| format!("cannot import {}", path.display()))
        }
        Action::Ls(scope) => {
            let list = block_on(async {
                Ok(scope.service.connect(Files::Lasting).await?.image_list(scope.org.as_str()).await?)
            })?;
            if scope.json { print_json(&list) } else { print(images_table(list.images)) }?;
            conclude(&list.unreachable_hosts)
        }
        Action::Rm { names, place: Place { shared, scope } } => block_on(async {
            let client = scope.service.connect(Files::Lasting).await?;
            Ok(remove_each(&names, async |name| client.remove_image(scope.org.as_str(), name, shared).await).await)
        }),
    }
    // A registry or an image chose some of the text.
    .or_else(|error| {
        note(format_args!("{error:#}"));
        Ok(ExitCode::FAILURE)
    })
}

async fn store(source: Source, name: &ImageName, place: &Place, verb: &'static str) -> anyhow::Result<ExitCode> {
    let client = place.scope.service.connect(Files::Lasting).await?;
    let to = Destination { client: &client, org: &place.scope.org, name, shared: place.shared };
    let Imported { image, skipped, remarks } =
        progress::observed(verb, async |observer| source.store(to, observer).await).await?;
    remarks.iter().for_each(note);
    note(format_args!(
        "stored {name}: {}, {} layer(s), {skipped} of them already there",
        size(image.bytes),
        image.layers
    ));
    if place.scope.json { print_json(&image) } else { print(format!("{}\n", image.digest)) }?;
    Ok(ExitCode::SUCCESS)
}

/// One failure stops no other.
pub async fn remove_each(
    names: &[impl AsRef<str>],
    remove: impl AsyncFn(&str) -> Result<(), client::Error>,
) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for name in names.iter().map(AsRef::as_ref) {
        if let Err(error) = remove(name).await {
            note(format_args!("cannot remove {name}: {error}"));
            code = ExitCode::FAILURE;
        }
    }
    code
}

fn images_table(images: Vec<Image>) -> String {
    let rows = images.into_iter().map(|image| {
        [
            image.name.to_string(),
            image.digest.to_string(),
            size(image.bytes),
            image.layers.to_string(),
            if image.shared { "yes" } else { "no" }.to_owned(),
            from_now(&image.created_at),
            image.host.unwrap_or_default(),
        ]
    });
    table(["NAME", "DIGEST", "SIZE", "LAYERS", "SHARED", "STORED", "HOST"], rows)
}
