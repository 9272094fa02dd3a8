//! `artifact`: a run's files.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};

use super::progress::Meter;
use super::service::{self, DEFAULT_ORG, DEFAULT_RUN, Service, block_on, note, print, print_json};
use super::transfer;
use crate::client::{Error, Files, Run};
use crate::wire::{Artifact, ArtifactList, ArtifactPath, ErrorCode, Invalid, OrgId, RunId, RunKey};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store a file, or all files of a folder
    Put {
        /// A file or a folder of this machine; `-` is standard input
        source: PathBuf,
        /// Its path in the run, or a `FOLDER/` to put it in [default: the source's name]
        #[arg(required_if_eq("source", "-"))]
        path: Option<String>,
        /// Mark it executable, whatever its mode here
        #[arg(long)]
        executable: bool,
        #[command(flatten)]
        place: Place,
    },
    /// Fetch a file, or all files of a folder
    Get {
        /// Its path in the run
        #[arg(value_parser = parse_path)]
        path: ArtifactPath,
        /// Where to save it; into an existing folder, under its own name
        #[arg(default_value = "-")]
        target: PathBuf,
        #[command(flatten)]
        place: Place,
    },
    /// List the files
    Ls {
        /// Only this file or folder
        #[arg(value_parser = parse_path)]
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
        #[arg(required_unless_present = "all")]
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
        self.run().await.map(|run| if self.state { run.state() } else { run.files() })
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
        Action::Put { source, path, executable, place } => put(&place, &source, path, executable).await,
        Action::Get { path, target, place } => get(&place.files().await?, &path, &target).await,
        Action::Ls { path, json, place } => {
            let artifacts = listed(&place.files().await?, path.as_ref()).await?;
            if json {
                print_json(&ArtifactList { artifacts, unhashed: Vec::new(), nodes: Vec::new(), skipped: Vec::new() })
            } else {
                print(table(&artifacts))
            }
        }
        Action::Rm { all: true, place, .. } => Ok(place.run().await?.delete().await?),
        Action::Rm { paths, recursive, place, .. } => {
            let files = place.files().await?;
            let mut failures = 0;
            for path in paths {
                let removed = remove(&files, &path, recursive).await.with_context(|| format!("cannot remove {path}"));
                failures += usize::from(removed.inspect_err(|error| note(format_args!("{error:#}"))).is_err());
            }
            ensure!(failures == 0, "{failures} path(s) were not removed");
            Ok(())
        }
    }
}

/// As a shell completes it: `./name`, or `folder/`.
fn parse_path(text: &str) -> Result<ArtifactPath, Invalid> {
    text.trim_start_matches("./").trim_end_matches('/').parse()
}

/// A folder of artifacts is only the files that are in it.
async fn remove(files: &Files, text: &str, recursive: bool) -> anyhow::Result<()> {
    const ADVICE: &str = "it is a folder; -r removes it with all its files";
    ensure!(recursive || !text.ends_with('/'), ADVICE);
    let path = parse_path(text)?;
    let absent = match files.delete(&path).await {
        Err(Error::Refused(refusal)) if refusal.code == ErrorCode::NotFound => Error::Refused(refusal),
        removed => return Ok(removed?),
    };
    let beneath = listed(files, Some(&path)).await.map_err(|_| absent)?;
    ensure!(recursive, ADVICE);
    for file in beneath {
        files.delete(&file.path).await?;
    }
    Ok(())
}

async fn put(place: &Place, source: &Path, path: Option<String>, executable: bool) -> anyhow::Result<()> {
    let text = match path.unwrap_or_else(|| "./".to_owned()) {
        folder if folder.ends_with('/') => {
            ensure!(source != "-", "standard input has no name to take into {folder}; give its whole path");
            folder + transfer::name_of(source)?.as_str()
        }
        whole => whole,
    };
    let path = parse_path(&text).with_context(|| format!("the path {text:?}"))?;
    let stored = if source == "-" {
        vec![transfer::upload_stream(&place.files().await?, &path, tokio::io::stdin(), executable).await?]
    } else {
        let mut uploads = transfer::plan(source, path)?;
        uploads.sort_by(|left, right| left.path.cmp(&right.path));
        uploads.iter_mut().for_each(|upload| upload.executable |= executable);
        transfer::upload(&place.files().await?, &uploads).await?
    };
    print(table(&stored))
}

async fn get(files: &Files, path: &ArtifactPath, target: &Path) -> anyhow::Result<()> {
    if target == "-" {
        return match pour(files, path, tokio::io::stdout(), !io::stdout().is_terminal()).await {
            Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => Ok(()),
            poured => poured,
        };
    }
    // A rename would replace /dev/null, or a pipe, with a file.
    if target.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir()) {
        return pour(files, path, tokio::fs::OpenOptions::new().write(true).open(target).await?, true).await;
    }
    let artifacts = listed(files, Some(path)).await?;
    let is_folder = target.is_dir() || target.as_os_str().as_encoded_bytes().ends_with(b"/");
    let name = path.as_str().rsplit('/').next().unwrap_or_default();
    let top = if is_folder { target.join(name) } else { target.to_owned() };
    let place = |artifact: &Artifact| match artifact.path.as_str().get(path.as_str().len() + 1..) {
        Some(beneath) => top.join(beneath),
        None => top.clone(),
    };
    transfer::download(files, &artifacts.iter().map(|artifact| (artifact, place(artifact))).collect::<Vec<_>>()).await
}

async fn pour(
    files: &Files,
    path: &ArtifactPath,
    mut writer: impl tokio::io::AsyncWrite + Unpin,
    with_progress: bool,
) -> anyhow::Result<()> {
    let download = files.download(path).await;
    let is_folder = download.is_err() && listed(files, Some(path)).await.is_ok_and(|found| found[0].path != *path);
    ensure!(!is_folder, "{path} is a folder; name a TARGET to save it as");
    let download = download.with_context(|| format!("cannot fetch {path}"))?;
    let (meter, total) = (Meter::default(), download.length());
    let copying = transfer::copy(download, &mut writer, &meter);
    if with_progress { meter.show_during("received", total, copying).await } else { copying.await }
}

async fn listed(files: &Files, beneath: Option<&ArtifactPath>) -> anyhow::Result<Vec<Artifact>> {
    let mut artifacts = files.list().await?;
    if let Some(path) = beneath {
        artifacts.retain(|artifact| artifact.path.is_within(path.as_str()));
        ensure!(!artifacts.is_empty(), "the run holds no {path}; --org and --run choose another");
    }
    Ok(artifacts)
}

fn table(artifacts: &[Artifact]) -> String {
    let row =
        |file: &Artifact| format!("{:>12} {} {}\n", file.bytes, if file.executable { 'x' } else { '-' }, file.path);
    artifacts.iter().map(row).collect()
}
