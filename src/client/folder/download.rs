//! From a run onto this machine. A file replaces another only once it is whole, and one failure stops no other.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use protocol::wire::{ApiError, Artifact, ArtifactPath, ErrorCode, Node, NodeKind, SkipReason, is_within};

use super::target::{Target, stays_inside};
use super::{FILES_AT_ONCE, Transfer, about, blocking, local};
use crate::{Error, Files, Outcome, Step};

/// Where an entry goes.
struct Place {
    /// From the target folder.
    path: PathBuf,
    /// How many folders a link there may climb. `None` for the caller's target itself, which any link would leave.
    depth: Option<usize>,
}

#[derive(Default)]
struct Plan {
    files: Vec<(Artifact, Place)>,
    nodes: Vec<(Node, Place)>,
    remarks: Vec<String>,
}

impl Files {
    /// Saves a file, or a folder as it is, as `target`. If that is a folder, it goes in there under its own name.
    pub async fn download_path(&self, path: impl AsRef<str>, target: impl AsRef<Path>) -> Result<Transfer, Error> {
        let (path, target) = (path.as_ref(), target.as_ref());
        let listed = self.entries(Some(path)).await?;
        if listed.artifacts.is_empty() && listed.nodes.is_empty() && listed.skipped.is_empty() {
            return Err(Error::Refused(ApiError::new(ErrorCode::NotFound, format!("the run holds no {path}"))));
        }
        let is_folder = target.is_dir() || target.as_os_str().as_encoded_bytes().ends_with(b"/");
        let (folder, name) = match target.parent().zip(target.file_name()).filter(|_| !is_folder) {
            Some((folder, name)) => (folder, name.into()),
            None => (target, local(path.rsplit('/').next().unwrap_or(path))),
        };
        let place = |entry: &ArtifactPath| match entry.as_str().strip_prefix(path)? {
            "" => Some(Place { path: name.clone(), depth: is_folder.then_some(0) }),
            rest => rest.strip_prefix('/').map(|rest| Place::new(name.join(local(rest)), rest)),
        };
        let mut plan = Plan::default();
        plan.files.extend(listed.artifacts.into_iter().filter_map(|file| place(&file.path).map(|at| (file, at))));
        plan.nodes.extend(listed.nodes.into_iter().filter_map(|node| place(&node.path).map(|at| (node, at))));
        let (special, unlisted): (Vec<_>, Vec<_>) =
            listed.skipped.iter().partition(|entry| entry.reason == SkipReason::NotRegular);
        plan.remarks.extend(special.iter().map(|entry| format!("{} is left out: {}", entry.path, entry.message)));
        let transfer = self.save(open(folder).await?, plan).await?;
        match unlisted.first() {
            Some(first) => {
                Err(io::Error::other(format!("{path} is not whole: {} {}", first.path, first.message)).into())
            }
            None => Ok(transfer),
        }
    }

    /// Saves what an operation stored, checked against its signed result. A partial output gets the path that the
    /// program gave it, unless something is there already: then it keeps its path under `.partial`.
    pub async fn download_outputs(&self, outcome: &Outcome, folder: impl AsRef<Path>) -> Result<Transfer, Error> {
        let target = open(folder.as_ref()).await?;
        let (artifacts, nodes, partial) = (outcome.artifacts.clone(), outcome.nodes(), outcome.partial_folder());
        let found = target.clone();
        let plan = blocking(move || Ok(plan_outputs(artifacts, nodes, &partial, &found))).await?;
        self.save(target, plan).await
    }

    async fn save(&self, target: Arc<Target>, plan: Plan) -> Result<Transfer, Error> {
        let Plan { files, mut nodes, mut remarks } = plan;
        nodes.retain(|(node, place)| {
            let leads_to = node.target.as_deref().unwrap_or_default();
            let is_safe =
                node.kind == NodeKind::Folder || place.depth.is_some_and(|depth| stays_inside(&local(leads_to), depth));
            let remark =
                || format!("{} is left out: it is a link to {leads_to}, which may lead out of the folder", node.path);
            remarks.extend((!is_safe).then(remark));
            is_safe
        });
        nodes.sort_by(|(_, left), (_, right)| left.path.cmp(&right.path));
        let nodes = Arc::new(nodes);
        let (here, planned) = (target.clone(), nodes.clone());
        let mut failures = blocking(move || Ok(begin_folders(&here, &planned))).await?;
        self.report(Step::Planned(files.iter().map(|(file, _)| file.bytes).fold(0, u64::saturating_add)));
        let each: Vec<_> = files.iter().map(|(file, place)| self.save_file(&target, file, place)).collect();
        let saved: Vec<_> = stream::iter(each).buffer_unordered(FILES_AT_ONCE).collect().await;
        failures.extend(saved.into_iter().filter_map(Result::err));
        let planned = nodes.clone();
        failures.extend(blocking(move || Ok(finish_nodes(&target, &planned))).await?);
        match (failures.len(), failures.into_iter().next()) {
            (1, Some(only)) => Err(only),
            (count, Some(first)) => Err(about(format!("{count} entries were not saved"), first)),
            (_, None) => Ok(Transfer {
                artifacts: files.into_iter().map(|(file, _)| file).collect(),
                nodes: nodes.iter().map(|(node, _)| node.clone()).collect(),
                remarks,
            }),
        }
    }

    async fn save_file(&self, target: &Arc<Target>, file: &Artifact, place: &Place) -> Result<(), Error> {
        let saving = async {
            let download = self.download_output(file).await?;
            let (target, path, attributes) = (target.clone(), place.path.clone(), file.attributes);
            let bits = attributes.mode.unwrap_or(if file.executable { 0o777 } else { 0o666 });
            let (draft, file) = blocking(move || target.begin_file(&path, bits)).await?;
            let mut file = tokio::fs::File::from_std(file);
            download.copy_to(&mut file).await?;
            let file = file.into_std().await;
            Ok::<_, Error>(blocking(move || draft.finish_file(&file, attributes)).await?)
        };
        saving.await.map_err(|error| place.failed(error))
    }
}

impl Place {
    /// For an entry whose path in its own tree is `relative`.
    fn new(path: PathBuf, relative: &str) -> Self {
        Self { path, depth: Some(relative.matches('/').count()) }
    }

    fn failed(&self, error: impl Into<Error>) -> Error {
        about(format!("cannot save {}", self.path.display()), error)
    }
}

async fn open(folder: &Path) -> Result<Arc<Target>, Error> {
    let path = folder.to_owned();
    let opened = blocking(move || Target::open(&path)).await;
    opened.map(Arc::new).map_err(|error| about(format!("cannot make {}", folder.display()), error))
}

fn plan_outputs(artifacts: Vec<Artifact>, mut nodes: Vec<Node>, partial: &str, target: &Target) -> Plan {
    let given = |path: &ArtifactPath| Some(path.as_str().strip_prefix(partial)?.strip_prefix('/')?.to_owned());
    // A whole output, such as `stdoutTo`'s file, has the first claim to its path.
    let paths = artifacts
        .iter()
        .map(|file| &file.path)
        .chain(nodes.iter().filter(|node| node.target.is_some()).map(|node| &node.path));
    let whole: Vec<_> = paths.filter(|path| !path.is_within(partial) && !path.is_reserved()).cloned().collect();
    // A partial folder does not change one that is there, or will be.
    let is_there = |given: String| target.has_folder(&local(&given)) || whole.iter().any(|path| path.is_within(&given));
    nodes.retain(|node| node.kind != NodeKind::Folder || !given(&node.path).is_some_and(is_there));
    let mut displaced = 0;
    let mut place = |path: &ArtifactPath| {
        let Some(given) = given(path) else {
            return Place::new(local(path.as_str()), path.as_str());
        };
        let clashes = |other: &ArtifactPath| other.is_within(&given) || is_within(&given, other.as_str());
        let is_taken = target.is_taken(&local(&given)) || whole.iter().any(clashes);
        displaced += usize::from(is_taken);
        Place::new(local(if is_taken { path.as_str() } else { &given }), &given)
    };
    let mut plan = Plan::default();
    plan.files.extend(artifacts.iter().map(|file| (file.clone(), place(&file.path))));
    plan.nodes.extend(nodes.iter().map(|node| (node.clone(), place(&node.path))));
    let remark =
        format!("{displaced} partial output(s) are saved under {partial}, so as not to replace what was there");
    plan.remarks.extend((displaced > 0).then_some(remark));
    plan
}

fn begin_folders(target: &Target, nodes: &[(Node, Place)]) -> Vec<Error> {
    let folders = nodes.iter().filter(|(node, _)| node.kind == NodeKind::Folder);
    folders.filter_map(|(node, at)| Some(at.failed(target.begin_folder(&at.path, node.attributes).err()?))).collect()
}

/// From the inside out, because a new entry changes its folder's time and needs it writable.
fn finish_nodes(target: &Target, nodes: &[(Node, Place)]) -> Vec<Error> {
    let finish = |(node, place): &(Node, Place)| {
        let finished = match node.kind {
            NodeKind::Folder => target.finish_folder(&place.path, node.attributes),
            _ => target.link(&place.path, &local(node.target.as_deref()?), node.attributes),
        };
        Some(place.failed(finished.err()?))
    };
    nodes.iter().rev().filter_map(finish).collect()
}
