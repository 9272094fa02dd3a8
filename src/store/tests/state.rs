use std::os::fd::BorrowedFd;
use std::os::unix::fs::symlink;

use parking_lot::Mutex;

use super::*;
use crate::policy::limits::Quota;

const QUOTA: Quota = Quota { bytes: 1 << 20, files: 100 };

/// Notes each call, and how many entries the folder had.
struct Recorder(Arc<Mutex<Vec<(&'static str, usize)>>>);

impl Recorder {
    fn note(&self, call: &'static str, dir: BorrowedFd) -> io::Result<()> {
        let entries = fs::read_dir(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&dir)))?.count();
        self.0.lock().push((call, entries));
        Ok(())
    }
}

impl StateHost for Recorder {
    fn owner(&self) -> Option<u32> {
        None
    }

    fn limit(&self, dir: BorrowedFd, _: Quota) -> io::Result<()> {
        self.note("limit", dir)
    }

    fn release(&self, dir: BorrowedFd) -> io::Result<()> {
        self.note("release", dir)
    }

    fn default_quota(&self) -> Quota {
        QUOTA
    }
}

fn state_folder(it: &Fixture, run_id: &str) -> PathBuf {
    let lease = it.store.lock_state(&run(run_id)).unwrap();
    lease.open(QUOTA).unwrap();
    lease.path()
}

fn put(it: &Fixture, name: &str, content: &str) -> Result<Artifact, StoreError> {
    it.store.put_state_file(&run("r"), &path(name), it.staged(content), true)
}

#[test]
fn one_operation_holds_a_state_and_shuts_out_the_routes() {
    let it = Fixture::new();
    it.put("r", &[("kept", "")]).unwrap();
    let lease = it.store.lock_state(&run("r")).unwrap();
    assert!(matches!(it.store.lock_state(&run("r")), Err(StoreError::Busy(_))));
    assert!(matches!(put(&it, "a", ""), Err(StoreError::Busy(_))));
    assert!(matches!(it.store.remove_run(&run("r")), Err(StoreError::Busy(_))));
    assert_eq!(it.store.run_usage(&run("r")).unwrap().files, 1);
    it.store.lock_state(&run("other")).unwrap();
    drop(lease);
    std::thread::scope(|scope| ["a", "b", "c"].map(|name| drop(scope.spawn(|| put(&it, name, "").unwrap()))));
    assert_eq!(it.store.run_usage(&run("r")).unwrap().files, 4);
    it.store.lock_state(&run("r")).unwrap();
}

#[test]
fn the_quota_is_set_before_the_first_file_and_released_after_the_last() {
    let (it, calls) = (Fixture::new(), Arc::default());
    it.store.set_state_host(Box::new(Recorder(Arc::clone(&calls))));
    put(&it, "dir/a", "text").unwrap();
    let folder = state_folder(&it, "r");
    assert_eq!([mode(folder.clone()), mode(folder.join("dir")), mode(folder.join("dir/a"))], [0o700, 0o755, 0o755]);
    assert!(matches!(put(&it, "large", &"x".repeat((1 << 20) + 1)), Err(StoreError::Full(_))));
    it.store.remove_run(&run("r")).unwrap();
    assert_eq!(*calls.lock(), [("limit", 0), ("limit", 1), ("limit", 1), ("release", 0)]);
    assert_eq!(it.count("state"), 0);
}

#[test]
fn no_route_follows_a_symlink() {
    let it = Fixture::new();
    let (folder, (outside, _)) = (state_folder(&it, "r"), it.folder());
    write(outside.join("canary"), "alive");
    symlink(&outside, folder.join("dir")).unwrap();
    symlink(outside.join("canary"), folder.join("file")).unwrap();
    for name in ["file", "dir/canary"] {
        assert!(matches!(it.store.open_state_file(&run("r"), &path(name)), Err(StoreError::NotFound(_))));
    }
    assert!(matches!(it.store.remove_state_entry(&run("r"), &path("dir/canary")), Err(StoreError::NotFound(_))));
    assert!(matches!(put(&it, "dir/canary", "dead"), Err(StoreError::Clash(_))));
    assert_eq!(it.store.list_state(&run("r")).unwrap().0, []);
    put(&it, "file", "replaced").unwrap();
    it.store.remove_state_entry(&run("r"), &path("dir")).unwrap();
    assert_eq!(text(it.store.open_state_file(&run("r"), &path("file")).unwrap()), "replaced");
    assert_eq!(fs::read(outside.join("canary")).unwrap(), b"alive");
}

#[test]
fn holes_and_fifos_are_not_read() {
    let it = Fixture::new();
    let folder = state_folder(&it, "r");
    write(folder.join("dir/a"), "text");
    File::create(folder.join("sparse")).unwrap().set_len(1 << 40).unwrap();
    nix::unistd::mkfifo(&folder.join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let (files, skipped) = it.store.list_state(&run("r")).unwrap();
    assert_eq!((names(&files), skipped.len()), (vec!["dir/a".to_owned()], 2));
    assert!(it.store.open_state_file(&run("r"), &path("sparse")).is_err());
    assert!(it.store.open_state_file(&run("r"), &path("fifo")).is_err());
    assert!(matches!(put(&it, "dir", ""), Err(StoreError::Clash(_))));
    assert_eq!(fs::read_dir(folder).unwrap().count(), 3);
}

#[test]
fn a_state_expires_by_its_own_clock_but_not_while_it_is_held() {
    let it = Fixture::with(StoreLimits { state_expire_seconds: 1000, ..StoreLimits::default() });
    it.put("idle", &[("a", "")]).unwrap();
    let (idle, held) = (state_folder(&it, "idle"), state_folder(&it, "held"));
    let _lease = it.store.lock_state(&run("held")).unwrap();
    it.age(2000);
    assert!(it.store.expire().unwrap().as_secs() > 500);
    assert_eq!((idle.exists(), held.exists(), it.names("idle").len()), (false, true, 1));
}

#[test]
fn a_removal_that_a_crash_cut_short_is_finished_before_the_next_use() {
    let it = Fixture::new();
    put(&it, "old", "").unwrap();
    it.store.index.write(Write::Removal, |index| Ok(index.run("UPDATE states SET used_ms = 0", [])?)).unwrap();
    let it = it.reopen();
    it.store.touch(&run("r"));
    assert_eq!(fs::read_dir(state_folder(&it, "r")).unwrap().count(), 0);
}
