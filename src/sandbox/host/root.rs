//! The supervisor's own folder: its lock, its format and where things lie in it.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, bail, ensure};
use protocol::wire::Digest;
use sys::tree;

const FORMAT: &str = "sandbox-supervisor root 1\n";
/// An operation's uid must get through to its workspace, and learn nothing on the way.
const PASSAGE_MODE: u32 = 0o711;
/// Room on the data disk that is held back for the next start.
const RESERVE_MAX_BYTES: u64 = 32 << 20;

/// A root that this process alone serves from.
pub struct RootFolder {
    pub path: PathBuf,
    /// Tells this root's cgroups, links and tables from another's.
    pub instance: String,
    _lock: File,
}

impl RootFolder {
    pub fn lock(path: &Path) -> anyhow::Result<Self> {
        let shown = path.display();
        fs::create_dir_all(path).with_context(|| format!("cannot make the root {shown}"))?;
        let path = fs::canonicalize(path)?;
        let metadata = fs::metadata(&path)?;
        let is_shared = metadata.mode() & libc::S_ISVTX != 0;
        let is_ours = metadata.uid() == nix::unistd::geteuid().as_raw() && !is_shared;
        ensure!(is_ours, "the root {shown} must be a folder of its own that belongs to the daemon's user");

        // A start empties these, so they must not be somebody's own folders of the same names.
        let marker = path.join("format");
        let is_filled = |name: &&str| is_filled(&path.join(name));
        if let (false, Some(name)) =
            (marker.exists(), ["runs", "parked", "runtime-etc", "store", "state"].into_iter().find(is_filled))
        {
            bail!("{shown} is no supervisor's root, yet it holds {name}/; choose an empty folder");
        }
        let mut lock = File::options().read(true).append(true).create(true).mode(0o600).open(&marker)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another supervisor is serving from the root {shown}"),
            locked => locked.map_err(io::Error::from)?,
        }
        if lock.metadata()?.len() == 0 {
            lock.write_all(FORMAT.as_bytes()).and_then(|()| lock.sync_all())?;
        } else {
            check_format(&path)?;
        }
        fs::set_permissions(&path, Permissions::from_mode(PASSAGE_MODE))?;
        let instance = Digest::of(path.as_os_str().as_encoded_bytes()).as_str()["sha256:".len()..][..8].to_owned();
        let root = Self { path, instance, _lock: lock };
        passage(&root.runs())?;
        Ok(root)
    }

    pub fn runs(&self) -> PathBuf {
        self.path.join("runs")
    }

    pub fn image(&self) -> PathBuf {
        self.path.join("runs.img")
    }

    /// Where `parked`, `store` or `state` lies. Each shares a mount with the workspaces, and no org starts with a dot.
    pub fn data(&self, name: &str, in_image: bool) -> PathBuf {
        if in_image { self.runs().join(format!(".{name}")) } else { self.path.join(name) }
    }

    fn reserve(&self) -> PathBuf {
        self.runs().join(".reserve")
    }

    /// Gives a start its room, however full the disk is.
    pub fn spend_reserve(&self) {
        // Unlike removing, this frees the blocks at once.
        File::options().write(true).truncate(true).open(self.reserve()).ok();
    }

    /// Holds room back for the next start, and leaves at least as much free.
    pub fn keep_reserve(&self) -> io::Result<()> {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(self.reserve())?;
        let space = nix::sys::statvfs::fstatvfs(&file)?;
        let bytes = (space.blocks_available() * space.fragment_size() / 2).clamp(1, RESERVE_MAX_BYTES);
        Ok(nix::fcntl::posix_fallocate(&file, 0, bytes.cast_signed())?)
    }

    /// Whether artifacts or states lie where a daemon with an image would not look.
    pub fn holds_runs_outside_the_image(&self) -> bool {
        [self.data("store", false).join("blobs"), self.data("state", false)].iter().any(|folder| is_filled(folder))
    }

    /// An empty folder for the runtimes' `/etc`.
    pub fn fresh_etc_folder(&self) -> io::Result<PathBuf> {
        let path = self.path.join("runtime-etc");
        tree::empty(passage(&path)?.as_fd())?;
        Ok(path)
    }

    /// A folder in that one, which no earlier call has given.
    pub fn new_etc_folder(&self) -> io::Result<PathBuf> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let path = self.path.join("runtime-etc").join(MADE.fetch_add(1, Ordering::Relaxed).to_string());
        passage(&path).map(|_| path)
    }
}

/// Refuses a root that another release has laid out.
pub fn check_format(root: &Path) -> anyhow::Result<()> {
    let (shown, format) = (root.display(), fs::read_to_string(root.join("format")));
    let format = format.with_context(|| format!("cannot read the format of the root {shown}"))?;
    ensure!(format == FORMAT, "the root {shown} has the format {:?}, which this release does not know", format.trim());
    Ok(())
}

fn is_filled(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some())
}

/// Opens a folder that others may only pass through, making it if it is missing.
pub fn passage(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(PASSAGE_MODE).create(path)?;
    let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)?;
    folder.set_permissions(Permissions::from_mode(PASSAGE_MODE))?;
    Ok(folder)
}
