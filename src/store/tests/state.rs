use std::os::unix::fs::symlink;

use parking_lot::Mutex;
use policy::limits::Quota;
use protocol::wire::ListOptions;

use super::*;

pub const QUOTA: Quota = Quota { bytes: 1 << 20, files: 100 };

pub fn state_folder(it: &Fixture, run_id: &str) -> PathBuf {
    let lease = it.store.lock_state(&run(run_id)).unwrap();
    lease.open(QUOTA).unwrap();
    it.home.path().join("state").join(lease.folder_name())
}

fn put(it: &Fixture, name: &str, content: &str) -> Result<Item, StoreError> {
    it.store.put_in_state(&run("r"), Upload { executable: true, ..it.file(name, content) })
}

fn list(it: &Fixture, name: Option<&str>, hashes: bool) -> state_list::StateList {
    it.store.list_state(&run("r"), &ListOptions { path: name.map(path), hashes: Some(hashes) }).unwrap()
}

#[test]
fn an_operation_waits_for_a_request_in_progress() {
    let it = Fixture::new();
    let (request, is_done) = (it.store.states.take_turn(&run("r")).unwrap(), Mutex::new(false));
    let lease = it.store.lock_state(&run("r")).unwrap();
    std::thread::scope(|scope| {
        let operation = scope.spawn(|| lease.open(QUOTA).map(|_| *is_done.lock()));
        // Far more work than the operation would need.
        (0..20).for_each(|_| drop(it.upload("other", "a", "").unwrap()));
        *is_done.lock() = true;
        drop(request);
        assert!(operation.join().unwrap().unwrap());
    });
}

#[test]
fn a_narrowed_or_unhashed_listing_reads_nothing_else() {
    let it = Fixture::new();
    let folder = state_folder(&it, "r");
    ["dir/sub/a", "dir/b", "dirt"].iter().for_each(|name| write(folder.join(name), "text"));
    File::create(folder.join("sparse")).unwrap().set_len(1 << 40).unwrap();
    let (one, sub, all) = (list(&it, Some("dir/b"), true), list(&it, Some("dir/sub"), true), list(&it, None, false));
    assert_eq!([names(&one.artifacts), names(&sub.artifacts)], [["dir/b"], ["dir/sub/a"]]);
    assert_eq!((one.nodes.len(), sub.nodes[0].path.as_str(), sub.skipped.len()), (0, "dir/sub", 0));
    assert_eq!(all.unhashed.iter().map(|file| file.bytes).collect::<Vec<_>>(), [4, 4, 4, 1 << 40]);
    assert_eq!((all.artifacts.len(), list(&it, Some("absent"), true).artifacts.len()), (0, 0));
}

#[test]
fn one_operation_holds_a_state_and_shuts_out_the_routes() {
    let it = Fixture::new();
    it.put("r", &[("kept", "")]);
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
fn a_state_is_private_bounded_and_goes_with_its_run() {
    let it = Fixture::new();
    put(&it, "dir/a", "text").unwrap();
    let folder = state_folder(&it, "r");
    assert_eq!([mode(folder.clone()), mode(folder.join("dir")), mode(folder.join("dir/a"))], [0o700, 0o755, 0o755]);
    assert!(matches!(put(&it, "large", &"x".repeat((1 << 20) + 1)), Err(StoreError::Full(_))));
    it.store.remove_run(&run("r")).unwrap();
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
    for name in [None, Some("dir"), Some("dir/canary")] {
        assert_eq!(list(&it, name, true).artifacts, []);
    }
    let as_folder = |name| it.store.put_in_state(&run("r"), Upload::new(path(name), Content::Folder));
    assert!(matches!(as_folder("dir/new"), Err(StoreError::Clash(_))));
    symlink(&outside, folder.join("second")).unwrap();
    as_folder("second").unwrap();
    assert_eq!((folder.join("second").is_symlink(), fs::read_dir(&outside).unwrap().count()), (false, 1));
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
    let state_list::StateList { artifacts: files, skipped, .. } = list(&it, None, true);
    assert_eq!((names(&files), skipped.len()), (vec!["dir/a".to_owned()], 2));
    assert!(it.store.open_state_file(&run("r"), &path("sparse")).is_err());
    assert!(it.store.open_state_file(&run("r"), &path("fifo")).is_err());
    assert!(matches!(put(&it, "dir", ""), Err(StoreError::Clash(_))));
    assert_eq!(fs::read_dir(folder).unwrap().count(), 3);
}

#[test]
fn a_removal_that_a_crash_cut_short_is_finished_before_the_next_use() {
    let it = Fixture::new();
    put(&it, "old", "").unwrap();
    it.store.index.write(Write::Removal, |index| Ok(index.run("UPDATE states SET is_deleted = 1", [])?)).unwrap();
    let it = it.reopen();
    it.store.touch(&run("r"));
    assert_eq!(fs::read_dir(state_folder(&it, "r")).unwrap().count(), 0);
}
