mod artifacts;
mod state;
mod workspace;

use std::io::{Read, Write as _};
use std::path::PathBuf;

use tempfile::TempDir;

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
        Self { store: Store::open(&home.path().join("store"), &home.path().join("state"), limits).unwrap(), home }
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

    fn put(&self, run_id: &str, files: &[(&str, &str)]) -> Result<Vec<Artifact>, StoreError> {
        let mut batch = self.store.batch(&run(run_id));
        files.iter().for_each(|(name, content)| batch.add(path(name), self.staged(content), false));
        batch.commit()
    }

    fn get(&self, run_id: &str, name: &str) -> Result<String, StoreError> {
        self.store.open_artifact(&run(run_id), &path(name)).map(text)
    }

    fn names(&self, run_id: &str) -> Vec<String> {
        names(&self.store.list(&run(run_id), "").unwrap())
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
        let sql = ["UPDATE runs SET used_ms = used_ms - ?", "UPDATE states SET used_ms = used_ms - ?"];
        for sql in sql {
            self.store.index.write(Write::Upkeep, |index| Ok(index.run(sql, [seconds * 1000])?)).unwrap();
        }
    }
}

fn run(id: &str) -> RunKey {
    RunKey::new("org".parse().unwrap(), id.parse().unwrap())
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
    assert_eq!((artifact.bytes, artifact.hash), (content.len() as u64, crate::wire::Digest::of(&content)));
    content
}

fn write(file: PathBuf, content: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, content).unwrap();
}

fn mode(file: PathBuf) -> u32 {
    fs::symlink_metadata(file).unwrap().permissions().mode() & 0o7777
}
