//! Collecting outputs and linking inputs.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use super::*;
use crate::wire::{Input, Skipped};

const ALL: Collect = Collect { prefix: None, only: None, max_bytes: 4 << 20 };

fn collect(it: &Fixture, dir: &File, what: Collect) -> (Vec<Artifact>, Vec<Skipped>) {
    let mut batch = it.store.batch(&run("r"));
    let skipped = batch.collect(dir.as_fd(), what).unwrap();
    (batch.commit().unwrap(), skipped)
}

fn placed(name: &str, run_id: &str, alias: &str) -> Input {
    Input::placed(path(name), Some(run_id.parse().unwrap()), Some(path(alias)))
}

#[test]
fn only_regular_files_with_good_names_are_collected() {
    let it = Fixture::new();
    let (folder, opened) = it.folder();
    let large = "x".repeat((1 << 20) + 1);
    write(folder.join("sub/größe 1.txt"), "text");
    write(folder.join("large"), &large);
    fs::set_permissions(folder.join("large"), fs::Permissions::from_mode(0o700)).unwrap();
    write(folder.join(".logs/op/forged"), "");
    write(folder.join("new\nline"), "");
    write(folder.join(OsStr::from_bytes(b"\xff")), "");
    write(folder.join("d/".repeat(200)).join("deep"), "");
    symlink("large", folder.join("link")).unwrap();
    nix::unistd::mkfifo(&folder.join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    File::create(folder.join("sparse")).unwrap().set_len(1 << 40).unwrap();

    let (stored, skipped) = collect(&it, &opened, ALL);
    assert_eq!(names(&stored), ["large", "sub/größe 1.txt"]);
    assert_eq!((stored[0].executable, stored[1].executable), (true, false));
    assert_eq!(it.get("r", "large").unwrap(), large);
    let reasons = ["reserved", "deep", "not a regular", "symlink", "control", "1099511627776 bytes", "UTF-8"];
    assert_eq!(skipped.len(), reasons.len(), "{skipped:?}");
    assert!(skipped.iter().zip(reasons).all(|(entry, reason)| entry.message.contains(reason)), "{skipped:?}");
    let codes: Vec<_> = skipped.iter().map(|entry| entry.reason.as_str()).collect();
    assert_eq!(codes, ["bad_path", "bad_path", "not_regular", "symlink", "bad_path", "too_large", "bad_path"]);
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
    it.put("r", &own.map(|name| (name, name))).unwrap();
    it.put("shared", &[("set/x/1", "shared")]).unwrap();
    let (folder, opened) = it.folder();
    let inputs = [path("z"), path("a"), path("a/e")].map(Input::Path);
    let inputs = [&inputs[..], &[placed("set", "shared", "a/new")]].concat();

    let linked = it.store.link_inputs(&run("r"), &inputs, opened.as_fd()).unwrap();
    let shown: Vec<_> = linked.iter().map(|(shown, _)| shown.as_str()).collect();
    assert_eq!(shown, ["a/b/c/1", "a/b/d/2", "a/b/z", "a/e", "a/new/x/1", "z"]);
    for (shown, hash) in &linked {
        assert_eq!(&crate::wire::Digest::of(fs::read(folder.join(shown.as_str())).unwrap()), hash);
    }
    assert_eq!((mode(folder.join("a/b")), mode(folder.join("z"))), (0o755, 0o444));
}

#[test]
fn missing_clashing_and_multiplied_inputs_are_refused() {
    let it = Fixture::with(StoreLimits { run_max_files: 3, ..StoreLimits::default() });
    it.put("r", &[("dir/a", "1"), ("dir/b", "2")]).unwrap();
    let link = |run: &RunKey, inputs: &[Input]| it.store.link_inputs(run, inputs, it.folder().1.as_fd()).unwrap_err();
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
    let linked = it.store.link_inputs(&run("r"), &[Input::Path(path("dir"))], it.folder().1.as_fd()).unwrap();
    assert_eq!([stored.len(), linked.len()], [PAGE_ROWS as usize + 1; 2]);
    it.store.remove_run(&run("r")).unwrap();
    assert_eq!((it.count("store/blobs"), it.store.usage()), (0, StoreUsage::default()));
}
