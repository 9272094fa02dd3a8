//! Collecting outputs and linking inputs.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::time::Duration;

use protocol::wire::{Attributes, Input, Nanoseconds, Skipped};

use super::*;

const ALL: Collect = Collect { prefix: None, only: None, max_bytes: 4 << 20, as_uploads: false };

fn collect(it: &Fixture, dir: &File, what: Collect) -> (Vec<Artifact>, Vec<Skipped>) {
    let mut batch = it.store.batch(&run("r"));
    batch.collect(dir.as_fd(), what).unwrap();
    let committed = batch.commit().unwrap();
    (committed.artifacts, committed.skipped.finish())
}

fn link(it: &Fixture, inputs: &[Input]) -> Result<(PathBuf, Vec<Shown>), StoreError> {
    let (folder, opened) = it.folder();
    it.store.link_inputs(&operation("op"), inputs, opened.as_fd(), None).map(|shown| (folder, shown))
}

fn placed(name: &str, run_id: &str, alias: &str) -> Input {
    Input::placed(path(name), Some(run_id.parse().unwrap()), Some(path(alias)))
}

#[test]
fn what_cannot_be_stored_is_left_out_with_its_reason() {
    let it = Fixture::new();
    let (folder, opened) = it.folder();
    let large = "x".repeat((1 << 20) + 1);
    write(folder.join("sub/größe 1.txt"), "text");
    write(folder.join("large"), &large);
    fs::set_permissions(folder.join("large"), fs::Permissions::from_mode(0o700)).unwrap();
    write(folder.join(".logs/op/forged"), "");
    write(folder.join("d/".repeat(200)).join("deep"), "");
    nix::unistd::mkfifo(&folder.join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    File::create(folder.join("sparse")).unwrap().set_len(1 << 40).unwrap();

    let (stored, skipped) = collect(&it, &opened, ALL);
    assert_eq!(names(&stored), ["large", "sub/größe 1.txt"]);
    assert_eq!((stored[0].executable, stored[1].executable), (true, false));
    assert_eq!(it.get("r", "large").unwrap(), large);
    let reasons = ["reserved", "deep", "not a regular", "1099511627776 bytes"];
    assert_eq!(skipped.len(), reasons.len(), "{skipped:?}");
    assert!(skipped.iter().zip(reasons).all(|(entry, reason)| entry.message.contains(reason)), "{skipped:?}");
    let codes: Vec<_> = skipped.iter().map(|entry| entry.reason.as_str()).collect();
    assert_eq!(codes, ["bad_path", "bad_path", "not_regular", "too_large"]);
}

#[test]
fn a_tree_goes_out_and_comes_in_as_it_is() {
    let it = Fixture::new();
    let (folder, opened) = it.folder();
    let (top, latin) = (folder.join("t"), OsStr::from_bytes(b"caf\xe9\n"));
    [top.join(latin).join(latin), top.join("a.txt"), top.join("a/tool")]
        .into_iter()
        .for_each(|file| write(file, "text"));
    fs::create_dir(top.join("empty")).unwrap();
    symlink(latin, top.join("link")).unwrap();
    for (name, mode) in [("a/tool", 0o6777), ("a.txt", 0o600), ("a", 0o3550)] {
        File::open(top.join(name)).unwrap().set_modified(SystemTime::UNIX_EPOCH - Duration::new(5, 7)).unwrap();
        // Nix's build sandbox refuses the setuid and setgid bits.
        let set = |mode| fs::set_permissions(top.join(name), fs::Permissions::from_mode(mode));
        set(mode).or_else(|_| set(mode & 0o1777)).unwrap();
    }
    let (stored, skipped) = collect(&it, &opened, ALL);
    let attributes = Attributes { mode: Some(0o600), modified_ns: Some(Nanoseconds(-5_000_000_007)) };
    assert_eq!((stored[0].attributes, stored[1].attributes.mode, skipped), (attributes, Some(0o777), vec![]));

    let (input, shown) = link(&it, &[placed("t", "r", "t")]).unwrap();
    let modified = |file: PathBuf| fs::symlink_metadata(file).map(|it| (it.mtime(), it.mtime_nsec())).unwrap();
    for name in ["", "a", "a/tool", "a.txt", "empty", "link"].map(OsStr::new).into_iter().chain([latin]) {
        assert_eq!(modified(input.join("t").join(name)), modified(top.join(name)), "{name:?}");
    }
    assert_eq!(["t/a/tool", "t/a.txt", "t/a"].map(|name| mode(input.join(name))), [0o775, 0o644, 0o550]);
    assert_eq!(fs::read(input.join("t/link").join(latin)).unwrap(), b"text");
    assert_eq!((shown.len(), shown[3].target.as_deref()), (4, Some("caf\u{10fee9}\u{10fe0a}")));
}

#[test]
fn a_link_that_leads_outside_replaces_no_file() {
    let it = Fixture::new();
    it.put("r", &[("data/a", ""), ("sub/file", ""), ("sub/inside", "")]);
    let (folder, opened) = it.folder();
    fs::create_dir(folder.join("sub")).unwrap();
    for (target, name) in [("../input/data", "data"), ("/etc", "sub/file"), ("../x", "sub/inside"), ("/etc", "new")] {
        symlink(target, folder.join(name)).unwrap();
    }
    let skipped: Vec<_> = collect(&it, &opened, ALL).1.into_iter().map(|entry| entry.path).collect();
    assert_eq!(skipped, ["data", "sub/file"]);
    assert_eq!(it.names("r"), ["data/a", "new", "sub", "sub/file", "sub/inside"]);
    assert_eq!(["data/a", "sub/file", "sub/inside"].map(|name| it.get("r", name).is_ok()), [true, true, false]);
}

#[test]
fn no_input_is_made_through_a_link_however_its_name_is_spelled() {
    let (it, escaped) = (Fixture::new(), "\u{10fec3}\u{10fea9}");
    let outside = it.folder().0;
    let target = Content::Symlink(outside.as_os_str().as_bytes().into());
    it.store.put_artifact(&run("r"), Upload::new(path("é"), target)).unwrap();
    it.store.put_artifact(&run("r"), Upload::new(path("folder"), Content::Folder)).unwrap();
    it.put("r", &[("file", "")]);
    for name in ["é".to_owned(), "é/planted".to_owned(), escaped.to_owned(), format!("{escaped}/planted")] {
        for kind in ["file", "folder"] {
            let linked = link(&it, &[Input::Path(path("é")), placed(kind, "r", &name)]);
            assert!(matches!(linked, Err(StoreError::Clash(_))), "{kind} as {name}");
        }
    }
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

#[test]
fn what_is_staged_is_one_operations_alone() {
    let it = Fixture::new();
    it.put("r", &[("in/kept", "")]);
    let stage =
        |name, id: &str| it.store.put_artifact(&run("r"), Upload { staged_for: id.parse().ok(), ..it.file(name, "") });
    [("in/mine", "op"), ("in/mine", "op"), ("in/theirs", "other")]
        .iter()
        .for_each(|(name, id)| drop(stage(name, id).unwrap()));
    assert!(matches!(stage("in/kept", "op"), Err(StoreError::Clash(_))));
    let shown = link(&it, &[Input::Path(path("in"))]).unwrap().1;
    assert_eq!(shown.iter().map(|entry| entry.path.as_str()).collect::<Vec<_>>(), ["in/kept", "in/mine"]);
    it.store.remove_staged(&operation("op"));
    assert_eq!((it.names("r"), it.count("store/blobs")), (vec!["in/kept".into()], 2));
    it.age(3500);
    assert!(it.store.expire().unwrap().as_secs() <= 160);
    assert_eq!(it.store.usage().unwrap().files, 2);
    it.age(200);
    it.store.expire().unwrap();
    assert_eq!((it.store.usage().unwrap().files, it.count("store/blobs")), (1, 1));
}

#[test]
fn hard_links_count_each_time_and_the_skipped_list_is_bounded() {
    let it = Fixture::new();
    let (folder, opened) = it.folder();
    write(folder.join("0"), "1234");
    (1..200).for_each(|n| fs::hard_link(folder.join("0"), folder.join(n.to_string())).unwrap());
    let (stored, skipped) = collect(&it, &opened, Collect { max_bytes: 10, ..ALL });
    assert_eq!((stored.len(), skipped.len(), skipped[100].message.as_str()), (2, 101, "and 98 more"));
}

#[test]
fn outputs_choose_files_and_folders_and_a_prefix_places_them() {
    let it = Fixture::new();
    let (folder, opened) = it.folder();
    ["a/b/1", "a/b/c/2", "a/bc", "a/3", "top", "other"].iter().for_each(|name| write(folder.join(name), ""));
    let only = ["a/b", "a/b/1", "top", "missing"].map(path);
    let (stored, skipped) = collect(&it, &opened, Collect { only: Some(&only), prefix: Some(".logs/op"), ..ALL });
    assert_eq!(names(&stored), [".logs/op/a/b/1", ".logs/op/a/b/c/2", ".logs/op/top"]);
    assert_eq!(skipped.iter().map(|entry| &entry.path).collect::<Vec<_>>(), ["missing"]);
    assert_eq!(collect(&it, &opened, Collect { only: Some(&[]), ..ALL }), (vec![], vec![]));
}

#[test]
fn inputs_appear_under_their_shown_names() {
    let it = Fixture::new();
    let own = ["a.txt", "a/b/c/1", "a/b/d/2", "a/b/z", "a/e", "a0", "z"];
    it.put("r", &own.map(|name| (name, name)));
    it.put("shared", &[("set/x/1", "shared")]);
    let inputs = [path("z"), path("a"), path("a/e")].map(Input::Path);
    let inputs = [&inputs[..], &[placed("set", "shared", "a/new")]].concat();

    let (folder, linked) = link(&it, &inputs).unwrap();
    let shown: Vec<_> = linked.iter().map(|shown| shown.path.as_str()).collect();
    assert_eq!(shown, ["a/b/c/1", "a/b/d/2", "a/b/z", "a/e", "a/new/x/1", "z"]);
    for Shown { path: shown, hash, .. } in linked {
        assert_eq!(Some(protocol::wire::Digest::of(fs::read(folder.join(shown.as_str())).unwrap())), hash);
    }
    assert_eq!((mode(folder.join("a/b")), mode(folder.join("z"))), (0o755, 0o644));
}

#[test]
fn missing_clashing_and_multiplied_inputs_are_refused() {
    let it = Fixture::with(StoreLimits { run_max_files: 3, ..StoreLimits::default() });
    it.put("r", &[("dir/a", "1"), ("dir/b", "2")]);
    let link = |run: &RunKey, inputs: &[Input]| {
        let operation = OpKey::new(run.clone(), "op".parse().unwrap());
        it.store.link_inputs(&operation, inputs, it.folder().1.as_fd(), None).unwrap_err()
    };
    let stranger = RunKey::new("other".parse().unwrap(), "r".parse().unwrap());
    assert!(matches!(link(&stranger, &[placed("dir", "r", "x")]), StoreError::NotFound(_)));
    assert!(matches!(link(&run("r"), &[placed("di", "r", "x")]), StoreError::NotFound(_)));
    for second in ["x", "x/y"] {
        let inputs = [placed("dir/a", "r", "x"), placed("dir/b", "r", second)];
        assert!(matches!(link(&run("r"), &inputs), StoreError::Clash(_)));
    }
    assert!(matches!(link(&run("r"), &[placed("dir", "r", "x"), placed("dir", "r", "y")]), StoreError::Full(_)));
}

#[test]
fn more_files_than_a_page_go_out_and_in_and_away() {
    let it = Fixture::new();
    let (folder, opened) = it.folder();
    (0..=PAGE_ROWS).for_each(|n| write(folder.join(format!("dir/{n}")), ""));
    let (stored, _) = collect(&it, &opened, ALL);
    let linked = link(&it, &[Input::Path(path("dir"))]).unwrap().1;
    assert_eq!([stored.len(), linked.len()], [PAGE_ROWS as usize + 1; 2]);
    it.store.remove_run(&run("r")).unwrap();
    assert_eq!((it.count("store/blobs"), it.store.usage().unwrap()), (0, StoreUsage::default()));
}
