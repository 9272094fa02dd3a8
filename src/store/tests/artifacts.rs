use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn a_later_file_replaces_an_earlier_one_and_its_blob_goes() {
    let it = Fixture::new();
    assert_eq!(names(&it.put("r", &[("b", "33"), ("a", "2")]).artifacts), ["a", "b"]);
    let held_open = it.store.open_artifact(&run("r"), &path("a")).unwrap();
    it.upload("r", "a", "4444").unwrap();
    assert_eq!((text(held_open), it.get("r", "a").unwrap()), ("2".into(), "4444".into()));
    assert_eq!(it.store.usage().unwrap(), StoreUsage { runs: 1, files: 2, bytes: 6, ..StoreUsage::default() });
    assert_eq!((it.count("store/blobs"), it.count("store/staging")), (2, 0));
}

#[test]
fn a_refused_upload_changes_nothing() {
    let it = Fixture::with(StoreLimits { run_max_bytes: 10, run_max_files: 2, ..StoreLimits::default() });
    it.put("r", &[("a", "old"), ("dir/b", "old")]);
    for clash in ["dir", "dir/b/c", "a/b"] {
        assert!(matches!(it.upload("r", clash, ""), Err(StoreError::Clash(_))), "{clash}");
    }
    assert!(matches!(it.upload("r", "a", "12345678"), Err(StoreError::Full(_))));
    assert!(matches!(it.upload("r", "c", ""), Err(StoreError::Full(_))));
    assert_eq!(it.get("r", "a").unwrap(), "old");
    assert_eq!((it.count("store/blobs"), it.count("store/staging")), (2, 0));
    assert_eq!(it.store.room(&run("r"), &path("a")).unwrap(), 7);
    it.upload("r", "a", "1234567").unwrap();
}

#[test]
fn a_full_run_takes_all_that_fits_and_keeps_what_could_not_be_replaced() {
    let it = Fixture::with(StoreLimits { run_max_bytes: 10, ..StoreLimits::default() });
    it.put("r", &[("b", "1"), ("z/1", "1234"), ("z/2", "1234")]);
    let Committed { artifacts, skipped, .. } = it.put("r", &[("a", "12345"), ("b", "1234567"), ("c", "1"), ("z", "")]);
    assert_eq!(names(&artifacts), ["a", "c", "z"]);
    assert!(skipped.shortage().unwrap().contains("runMaxBytes"));
    assert_eq!(skipped.finish().iter().map(|entry| &entry.path).collect::<Vec<_>>(), ["b"]);
    assert_eq!(
        (it.get("r", "b").unwrap(), it.store.usage().unwrap().bytes, it.count("store/blobs")),
        ("1".into(), 7, 4)
    );
}

#[test]
fn nodes_count_as_files_and_give_way_to_an_upload() {
    let it = Fixture::with(StoreLimits { run_max_files: 2, ..StoreLimits::default() });
    let put = |name, content| it.store.put_artifact(&run("r"), Upload::new(path(name), content));
    put("dir", Content::Folder).unwrap();
    put("dir/link", Content::Symlink(b"target".into())).unwrap();
    assert!(matches!(put("third", Content::Folder), Err(StoreError::Full(_))));
    assert_eq!(it.store.usage().unwrap(), StoreUsage { runs: 1, files: 2, bytes: 6, ..StoreUsage::default() });
    assert!(matches!(it.get("r", "dir/link"), Err(StoreError::NotFound(_))));
    it.upload("r", "dir", "").unwrap();
    assert_eq!(it.names("r"), ["dir"]);
}

#[test]
fn a_listing_is_narrowed_to_one_entry_and_its_contents() {
    let it = Fixture::new();
    it.put("r", &["a.txt", "a/1", "a/b/2", "a0", "\u{10ffff}"].map(|name| (name, "")));
    let under = |name| it.listed(Cursor::new(&run("r"), Some(&path(name))));
    assert_eq!([under("a"), under("a0"), under("b")], [vec!["a/1", "a/b/2"], vec!["a0"], vec![]]);
    assert_eq!(it.names("r").len(), 5);
}

#[test]
fn an_operation_without_files_writes_nothing() {
    let it = Fixture::new();
    it.put("r", &[("a", "")]);
    it.store.set_expiry(&run("r"), Some(86_400)).unwrap();
    let version = || it.store.index.read().one("PRAGMA data_version", [], integer).unwrap();
    let before = version();
    for (id, expiry) in [("r", Some(86_400)), ("unknown", None)] {
        it.store.begin(&it.store.hold_run(&run(id)).unwrap(), &run(id), expiry);
        it.store.remove_staged(&operation("op"));
        it.put(id, &[]);
    }
    assert_eq!(version(), before);
    it.age(120);
    let before = version();
    it.store.touch(&run("r"));
    assert_ne!(version(), before);
}

#[test]
fn what_a_crash_left_is_swept_and_what_was_committed_stays() {
    let it = Fixture::new();
    it.put("kept", &[("a", "kept"), ("replaced", "")]);
    it.put("deleted", &[("a", "")]);
    let blob = it.store.find(&run("kept"), &path("a")).unwrap().1.unwrap().blob.unwrap();
    let named = |folder: &str| it.home.path().join(format!("store/{folder}/{blob}"));
    fs::hard_link(named("blobs"), named("staging")).unwrap();
    std::mem::forget(it.staged("half written"));
    let (linked, ..) = it.staged("linked").seal(0o444, None).unwrap();
    it.store.blobs.persist(&[linked.id]).unwrap();
    std::mem::forget(linked);
    let unfinished = |index: &rusqlite::Connection| {
        let mut held = index::holding(index, "org/kept")?.unwrap();
        index::discard(index, &mut held, &Span::at("replaced"))?;
        Ok(index.run("UPDATE runs SET name = NULL WHERE name = 'org/deleted'", [])?)
    };
    it.store.index.write(Write::Removal, unfinished).unwrap();
    assert_eq!((it.count("store/blobs"), it.count("store/staging")), (4, 3));

    let it = it.reopen();
    assert_eq!((it.count("store/blobs"), it.count("store/staging")), (1, 0));
    assert_eq!(it.get("kept", "a").unwrap(), "kept");
}

#[test]
fn another_format_is_refused() {
    let Fixture { store, home } = Fixture::new();
    store.index.write(Write::Addition, |index| Ok(index.run("PRAGMA user_version = 3", [])?)).unwrap();
    drop(store);
    let opened = Store::open(
        &home.path().join("store"),
        &home.path().join("state"),
        StoreLimits::default(),
        DataDisk::default(),
    );
    assert!(format!("{:#}", opened.err().unwrap()).contains("its format is 3"));
}

#[test]
fn a_reader_always_gets_a_whole_file_while_writers_and_deleters_race() {
    let it = Fixture::new();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..30).for_each(|n| drop(it.upload("r", "a", &n.to_string()).unwrap())));
        scope.spawn(|| (0..10).for_each(|_| it.store.remove_run(&run("r")).unwrap()));
        while !writer.is_finished() {
            assert!(matches!(it.get("r", "a"), Ok(_) | Err(StoreError::NotFound(_))));
        }
    });
    assert_eq!(it.count("store/blobs") as u64, it.store.usage().unwrap().files);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_store_behaves_like_a_tree_of_files(
        steps in prop::collection::vec((0..3, "a[.0]?(/a[.0]?){0,2}"), 1..24),
    ) {
        let (it, mut model) = (Fixture::new(), BTreeMap::new());
        for (action, name) in steps {
            let clashes = |other: &String| path(other).is_within(&name) != path(&name).is_within(other);
            match action {
                0 => {
                    let removed = it.store.remove_artifact(&run("r"), &path(&name));
                    prop_assert_eq!(removed.is_ok(), model.remove(&name).is_some());
                    continue;
                }
                1 if model.keys().any(clashes) => {
                    prop_assert!(it.upload("r", &name, &name).is_err());
                    continue;
                }
                1 => prop_assert!(it.upload("r", &name, &name).is_ok()),
                _ => prop_assert_eq!(it.put("r", &[(&name, &name)]).artifacts.len(), 1),
            }
            model.retain(|other, _| !clashes(other));
            model.insert(name.clone(), name.len() as u64);
        }
        prop_assert_eq!(it.names("r"), model.keys().cloned().collect::<Vec<_>>());
        prop_assert_eq!((it.store.usage().unwrap().bytes, it.count("store/blobs")), (model.values().sum(), model.len()));
    }
}
