mod artifacts;
mod lifetime;
mod state;
mod workspace;

use std::io::{Read, Write as _};
use std::path::PathBuf;

use protocol::wire::OpKey;
use tempfile::TempDir;

use super::index::Write;
use super::overview::StoreUsage;
use super::*;

struct Fixture {
    store: Store,
    home: TempDir,
}

impl Fixture {
    fn new() -> Self {
        Self::with(StoreLimits::default())
    }

    fn with(limits: StoreLimits) -> Self {
        Self::at(tempfile::tempdir().unwrap(), limits)
    }

    fn at(home: TempDir, limits: StoreLimits) -> Self {
        let disk = DataDisk { state_quota: state::QUOTA, ..DataDisk::default() };
        Self { store: Store::open(&home.path().join("store"), &home.path().join("state"), limits, disk).unwrap(), home }
    }

    fn reopen(self) -> Self {
        let limits = self.store.limits;
        drop(self.store);
        Self::at(self.home, limits)
    }

    fn staged(&self, content: &str) -> Staged {
        let mut staged = self.store.stage().unwrap();
        staged.write_all(content.as_bytes()).unwrap();
        staged
    }

    fn file(&self, name: &str, content: &str) -> Upload {
        Upload::new(path(name), Content::File(self.staged(content)))
    }

    fn upload(&self, run_id: &str, name: &str, content: &str) -> Result<Item, StoreError> {
        self.store.put_artifact(&run(run_id), self.file(name, content))
    }

    /// Stores files as an operation's outputs are stored.
    fn put(&self, run_id: &str, files: &[(&str, &str)]) -> Committed {
        let mut batch = self.store.batch(&run(run_id));
        files.iter().for_each(|(name, content)| batch.add(self.file(name, content), Replaces::AllInTheWay).unwrap());
        batch.commit().unwrap()
    }

    fn get(&self, run_id: &str, name: &str) -> Result<String, StoreError> {
        self.store.open_artifact(&run(run_id), &path(name)).map(text)
    }

    fn names(&self, run_id: &str) -> Vec<String> {
        self.listed(Cursor::new(&run(run_id), None))
    }

    fn listed(&self, mut cursor: Cursor) -> Vec<String> {
        let pages = std::iter::from_fn(|| Some(self.store.list(&mut cursor).unwrap()).filter(|page| !page.is_empty()));
        pages.flatten().map(|item| item.path().to_string()).collect()
    }

    /// How many entries a folder of the fixture has.
    fn count(&self, folder: &str) -> usize {
        fs::read_dir(self.home.path().join(folder)).unwrap().count()
    }

    fn folder(&self) -> (PathBuf, File) {
        let folder = tempfile::tempdir_in(self.home.path()).unwrap().keep();
        let opened = File::open(&folder).unwrap();
        (folder, opened)
    }

    /// Moves every last use back in time.
    fn age(&self, seconds: i64) {
        let sql = "UPDATE runs SET used_ms = used_ms - ?";
        self.store.index.write(Write::Upkeep, |index| Ok(index.run(sql, [seconds * 1000])?)).unwrap();
    }
}

fn run(id: &str) -> RunKey {
    RunKey::new("org".parse().unwrap(), id.parse().unwrap())
}

fn operation(id: &str) -> OpKey {
    OpKey::new(run("r"), id.parse().unwrap())
}

fn path(text: &str) -> ArtifactPath {
    text.parse().unwrap()
}

fn names(artifacts: &[Artifact]) -> Vec<String> {
    artifacts.iter().map(|artifact| artifact.path.to_string()).collect()
}

/// A file's content, which must be what its description says.
fn text((mut file, artifact): (File, Artifact)) -> String {
    let mut content = String::new();
    file.read_to_string(&mut content).unwrap();
    assert_eq!((artifact.bytes, artifact.hash), (content.len() as u64, protocol::wire::Digest::of(&content)));
    content
}

fn write(file: PathBuf, content: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, content).unwrap();
}

fn mode(file: PathBuf) -> u32 {
    fs::symlink_metadata(file).unwrap().permissions().mode() & 0o7777
}
