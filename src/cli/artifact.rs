//! `artifact`: a run's files.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use client::{Error, Files, Run};
use protocol::wire::{
    Artifact, ArtifactList, ArtifactPath, ErrorCode, Invalid, ListOptions, Node, NodeKind, OrgId, RunId, RunKey,
    escape_name,
};

use super::progress::shown;
use super::service::{self, DEFAULT_ORG, DEFAULT_RUN, Service, block_on, note, print, print_json};
use super::units::parse_milliseconds;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store a file, or a folder as it is
    Put {
        /// A file or a folder of this machine; `-` is standard input
        source: PathBuf,
        /// Its path in the run, or a `FOLDER/` to put it in [default: the source's name]
        #[arg(required_if_eq("source", "-"), value_parser = typed_path())]
        path: Option<String>,
        /// Mark it executable, whatever its mode here
        #[arg(long)]
        executable: bool,
        /// Remove the run once it has been unused for this long [default: never]
        #[arg(long, value_name = "TIME", value_parser = parse_milliseconds)]
        expire: Option<u64>,
        #[command(flatten)]
        place: Place,
    },
    /// Fetch a file, or a folder as it is
    Get {
        /// Its path in the run
        #[arg(value_parser = typed_path().try_map(|text| parse_path(&text)))]
        path: ArtifactPath,
        /// Where to save it; into an existing folder, under its own name
        #[arg(default_value = "-")]
        target: PathBuf,
        #[command(flatten)]
        place: Place,
    },
    /// List the files, links and empty folders
    Ls {
        /// Only this file or folder
        #[arg(value_parser = typed_path().try_map(|text| parse_path(&text)))]
        path: Option<ArtifactPath>,
        /// Print JSON, with each file's hash
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        place: Place,
    },
    /// Remove files, or the whole run
    Rm {
        /// Their paths in the run
        #[arg(required_unless_present = "all", value_parser = typed_path())]
        paths: Vec<String>,
        /// Also remove a folder of artifacts, with all its files
        #[arg(short, long)]
        recursive: bool,
        /// Remove all that the run holds, its state included
        #[arg(long, conflicts_with_all = ["paths", "state"])]
        all: bool,
        #[command(flatten)]
        place: Place,
    },
    /// Say when the run is removed
    Expire {
        /// How long after its last use, such as 12h or 30d, or `never`
        #[arg(value_name = "TIME", value_parser = parse_expiry)]
        after: Expiry,
        #[command(flatten)]
        place: Place,
    },
}

#[derive(Clone)]
struct Expiry(Option<Duration>);

fn parse_expiry(text: &str) -> Result<Expiry, &'static str> {
    (text != "never").then(|| parse_milliseconds(text).map(Duration::from_millis)).transpose().map(Expiry)
}

#[derive(clap::Args)]
struct Place {
    /// The org; through a gateway, the token's
    #[arg(long, default_value = DEFAULT_ORG)]
    org: OrgId,
    /// The run
    #[arg(long, default_value = DEFAULT_RUN)]
    run: RunId,
    /// The run's lasting folder, in place of its artifacts
    #[arg(long)]
    state: bool,
    #[command(flatten)]
    service: Service,
}

impl Place {
    async fn run(&self) -> anyhow::Result<Run> {
        Ok(self
            .service
            .connect(service::Files::Lasting)
            .await?
            .for_run(RunKey::new(self.org.clone(), self.run.clone())))
    }

    async fn files(&self) -> anyhow::Result<Files> {
        Ok(self.files_of(&self.run().await?))
    }

    fn files_of(&self, run: &Run) -> Files {
        if self.state { run.state() } else { run.files() }
    }
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    block_on(async {
        // Ending here, and not by the signal, removes a half-written file.
        tokio::select! {
            done = act(args.action) => done.map(|()| ExitCode::SUCCESS),
            Ok(()) = tokio::signal::ctrl_c() => Ok(ExitCode::from(130)),
        }
    })
}

async fn act(action: Action) -> anyhow::Result<()> {
    match action {
        Action::Put { source, path, executable, expire, place } => {
            let run = place.run().await?.expiring(expire.map(Duration::from_millis));
            put(place.files_of(&run), &source, path, executable).await
        }
        Action::Get { path, target, place } => get(&place.files().await?, &path, &target).await,
        Action::Ls { path, json, place } => {
            let hashes = (place.state && !json).then_some(false);
            let found = place.files().await?.entries_with(ListOptions { path: path.clone(), hashes }).await?;
            if let Some(path) = path {
                ensure!(!is_empty(&found), "the run holds no {path}; --org and --run choose another");
            }
            if json {
                return print_json(&found);
            }
            found.skipped.iter().for_each(|entry| note(format_args!("not listed: {} {}", entry.path, entry.message)));
            let unhashed = found.unhashed.iter().map(|file| (&file.path, file.bytes, file.executable));
            print(table(sized(&found.artifacts).chain(unhashed), &found.nodes))
        }
        Action::Expire { after, place } => Ok(place.run().await?.set_expiry(after.0).await?),
        Action::Rm { all: true, place, .. } => Ok(place.run().await?.delete().await?),
        Action::Rm { paths, recursive, place, .. } => {
            let files = place.files().await?;
            let mut failures = 0;
            for path in paths {
                let removed = remove(&files, &path, recursive, place.state)
                    .await
                    .with_context(|| format!("cannot remove {path}"));
                failures += usize::from(removed.inspect_err(|error| note(format_args!("{error:#}"))).is_err());
            }
            ensure!(failures == 0, "{failures} path(s) were not removed");
            Ok(())
        }
    }
}

/// A name may be typed as its bytes, or as a listing shows it.
fn typed_path() -> impl TypedValueParser<Value = String> {
    OsStringValueParser::new().map(|typed: OsString| match typed.to_str() {
        Some(text) if !text.contains(char::is_control) => text.to_owned(),
        _ => escape_name(typed.as_encoded_bytes()),
    })
}

/// As a shell completes it: `./name`, or `folder/`.
fn parse_path(text: &str) -> Result<ArtifactPath, Invalid> {
    text.trim_start_matches("./").trim_end_matches('/').parse()
}

/// The last part of a local path, which `.` has too.
pub fn name_of(source: &Path) -> anyhow::Result<ArtifactPath> {
    let resolved = || Some(source.canonicalize().ok()?.file_name()?.to_owned());
    let name = source.file_name().map(ToOwned::to_owned).or_else(resolved).unwrap_or_default();
    escape_name(name.as_encoded_bytes()).parse().with_context(|| format!("the name of {source:?}"))
}

/// The service removes a state's folder whole, and artifacts one by one.
async fn remove(files: &Files, text: &str, recursive: bool, in_state: bool) -> anyhow::Result<()> {
    const ADVICE: &str = "it is a folder; -r removes it with all its files";
    ensure!(recursive || !text.ends_with('/'), ADVICE);
    let path = parse_path(text)?;
    if in_state {
        return Ok(files.delete(&path).await?);
    }
    let found = files.entries(Some(path.as_str())).await?;
    let nodes = found.nodes.iter().rev().map(|node| &node.path);
    let mut paths: Vec<_> = found.artifacts.iter().map(|file| &file.path).chain(nodes).collect();
    ensure!(recursive || paths.iter().all(|found| **found == path), ADVICE);
    paths.extend(paths.is_empty().then_some(&path));
    for path in paths {
        files.delete(path).await?;
    }
    Ok(())
}

async fn put(files: Files, source: &Path, path: Option<String>, executable: bool) -> anyhow::Result<()> {
    let text = match path.unwrap_or_else(|| "./".to_owned()) {
        folder if folder.ends_with('/') => {
            ensure!(source != "-", "standard input has no name to take into {folder}; give its whole path");
            folder + name_of(source)?.as_str()
        }
        whole => whole,
    };
    let path = parse_path(&text).with_context(|| format!("the path {text:?}"))?;
    let files = if executable { files.marking_executable() } else { files };
    if source == "-" {
        let stored =
            shown("sent", files, async |files| files.upload(&path, tokio::io::stdin(), None, false).await).await;
        return print(table(sized(&[stored.context("cannot store standard input")?]), &[]));
    }
    let sent = shown("sent", files, async |files| files.upload_path(source, &path).await).await?;
    sent.remarks.iter().for_each(note);
    print(table(sized(&sent.artifacts), &sent.nodes))
}

async fn get(files: &Files, path: &ArtifactPath, target: &Path) -> anyhow::Result<()> {
    if target == "-" {
        let poured = match io::stdout().is_terminal() {
            true => pour(files, path, tokio::io::stdout()).await,
            false => {
                shown("received", files.clone(), async |files| pour(&files, path, tokio::io::stdout()).await).await
            }
        };
        return match poured.as_ref().err().and_then(anyhow::Error::downcast_ref) {
            Some(Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            _ => poured,
        };
    }
    // A rename would replace /dev/null, or a pipe, with a file.
    if target.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        let device = tokio::fs::OpenOptions::new().write(true).open(target).await?;
        return shown("received", files.clone(), async |files| pour(&files, path, device).await).await;
    }
    match shown("received", files.clone(), async |files| files.download_path(path, target).await).await {
        Err(Error::Refused(refusal)) if refusal.code == ErrorCode::NotFound => {
            anyhow::bail!("{refusal}; --org and --run choose another")
        }
        saved => saved?.remarks.iter().for_each(note),
    }
    Ok(())
}

async fn pour(
    files: &Files,
    path: &ArtifactPath,
    mut writer: impl tokio::io::AsyncWrite + Unpin,
) -> anyhow::Result<()> {
    let download = files.download(path).await;
    if download.is_err()
        && let Ok(found) = files.entries(Some(path.as_str())).await
    {
        let is_link = found.nodes.iter().any(|node| node.path == *path && node.kind == NodeKind::Symlink);
        let is_file = found.artifacts.iter().any(|file| file.path == *path);
        let what = if is_link { "link" } else { "folder" };
        ensure!(
            is_file || (found.artifacts.is_empty() && found.nodes.is_empty()),
            "{path} is a {what}; name a TARGET to save it as"
        );
    }
    Ok(download.with_context(|| format!("cannot fetch {path}"))?.copy_to(&mut writer).await?)
}

fn is_empty(found: &ArtifactList) -> bool {
    found.artifacts.is_empty() && found.unhashed.is_empty() && found.nodes.is_empty() && found.skipped.is_empty()
}

fn sized(artifacts: &[Artifact]) -> impl Iterator<Item = (&ArtifactPath, u64, bool)> {
    artifacts.iter().map(|file| (&file.path, file.bytes, file.executable))
}

/// A folder has a row only if nothing in it has one.
fn table<'a>(files: impl Iterator<Item = (&'a ArtifactPath, u64, bool)>, nodes: &'a [Node]) -> String {
    let row = |bytes: u64, kind: char, name: &dyn std::fmt::Display| format!("{bytes:>12} {kind} {name}\n");
    let files =
        files.map(|(path, bytes, executable)| (path.as_str(), row(bytes, if executable { 'x' } else { '-' }, path)));
    let nodes = nodes.iter().map(|node| match &node.target {
        Some(target) => (node.path.as_str(), row(0, 'l', &format_args!("{} -> {target}", node.path))),
        None => (node.path.as_str(), row(0, 'd', &node.path)),
    });
    let rows: BTreeMap<_, _> = files.chain(nodes).collect();
    let parents: BTreeSet<_> = rows.keys().filter_map(|path| Some(path.rsplit_once('/')?.0)).collect();
    rows.into_iter().filter(|(path, _)| !parents.contains(path)).map(|(_, row)| row).collect()
}
