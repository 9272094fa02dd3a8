use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn a_later_file_replaces_an_earlier_one_and_its_blob_goes() {
    let it = Fixture::new();
    assert_eq!(names(&it.put("r", &[("b", "1"), ("a", "2"), ("b", "33")]).unwrap()), ["a", "b"]);
    let held_open = it.store.open_artifact(&run("r"), &path("a")).unwrap();
    it.put("r", &[("a", "4444")]).unwrap();
    assert_eq!((text(held_open), it.get("r", "a").unwrap()), ("2".into(), "4444".into()));
    assert_eq!(it.store.usage(), StoreUsage { runs: 1, files: 2, bytes: 6 });
    assert_eq!((it.count("store/blobs"), it.count("store/staging")), (2, 0));
}

#[test]
fn a_refused_batch_changes_nothing() {
    let it = Fixture::with(StoreLimits { run_max_bytes: 10, run_max_files: 3, ..StoreLimits::default() });
    it.put("r", &[("a", "old"), ("dir/b", "old")]).unwrap();
    for clash in ["dir", "dir/b/c", "a/b"] {
        assert!(matches!(it.put("r", &[("a", "new"), (clash, "")]), Err(StoreError::Clash(_))), "{clash}");
    }
    assert!(matches!(it.put("r", &[("a", "new"), ("c", "12345")]), Err(StoreError::Full(_))));
    assert!(matches!(it.put("r", &[("a", "new"), ("c", ""), ("d", "")]), Err(StoreError::Full(_))));
    assert_eq!(it.get("r", "a").unwrap(), "old");
    assert_eq!((it.count("store/blobs"), it.count("store/staging")), (2, 0));
    assert_eq!(it.store.room(&run("r"), &path("a")).unwrap(), 7);
    it.put("r", &[("a", "1234567")]).unwrap();
}

#[test]
fn an_operation_without_files_writes_nothing() {
    let it = Fixture::new();
    it.put("held", &[("a", "")]).unwrap();
    let version = || it.store.index.read().one("PRAGMA data_version", [], integer).unwrap();
    let before = version();
    for id in ["held", "unknown"] {
        it.store.touch(&run(id));
        it.put(id, &[]).unwrap();
    }
    assert_eq!(version(), before);
    it.age(120);
    let before = version();
    it.store.touch(&run("held"));
    assert_ne!(version(), before);
}

#[test]
fn what_a_crash_left_is_swept_and_what_was_committed_stays() {
    let it = Fixture::new();
    it.put("kept", &[("a", "kept"), ("replaced", "")]).unwrap();
    it.put("deleted", &[("a", "")]).unwrap();
    let blob = it.store.find(&run("kept"), &path("a")).unwrap().1.unwrap().blob;
    let named = |folder: &str| it.home.path().join(format!("store/{folder}/{blob}"));
    fs::hard_link(named("blobs"), named("staging")).unwrap();
    std::mem::forget(it.staged("half written"));
    let (linked, ..) = it.staged("linked").seal(false).unwrap();
    it.store.blobs.persist(&[linked.id]).unwrap();
    std::mem::forget(linked);
    let unfinished = |index: &rusqlite::Connection| {
        let mut held = index::holding(index, &run("kept"))?.unwrap();
        batch::discard(index, &mut held, &path("replaced"))?;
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
    store.index.write(Write::Addition, |index| Ok(index.run("PRAGMA user_version = 2", [])?)).unwrap();
    drop(store);
    let opened = Store::open(&home.path().join("store"), &home.path().join("state"), StoreLimits::default());
    assert!(format!("{:#}", opened.err().unwrap()).contains("its format is 2"));
}

#[test]
fn a_run_expires_after_its_last_use() {
    let it = Fixture::with(StoreLimits { expire_seconds: 1000, ..StoreLimits::default() });
    it.put("idle", &[("a", "")]).unwrap();
    it.put("used", &[("a", "")]).unwrap();
    it.age(900);
    assert!(it.store.expire().unwrap().as_secs() <= 160);
    it.get("used", "a").unwrap();
    it.names("idle");
    it.age(900);
    it.store.expire().unwrap();
    assert_eq!((it.names("idle").len(), it.names("used").len(), it.count("store/blobs")), (0, 1, 1));
}

#[test]
fn a_reader_always_gets_a_whole_file_while_writers_and_deleters_race() {
    let it = Fixture::new();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..30).for_each(|n| drop(it.put("r", &[("a", &n.to_string())]).unwrap())));
        scope.spawn(|| (0..10).for_each(|_| it.store.remove_run(&run("r")).unwrap()));
        while !writer.is_finished() {
            assert!(matches!(it.get("r", "a"), Ok(_) | Err(StoreError::NotFound(_))));
        }
    });
    assert_eq!(it.count("store/blobs") as u64, it.store.usage().files);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn the_store_behaves_like_a_tree_of_files(
        steps in prop::collection::vec((any::<bool>(), prop::collection::vec("a[.0]?(/a[.0]?){0,2}", 1..4)), 1..12),
    ) {
        let (it, mut model) = (Fixture::new(), BTreeMap::new());
        for (is_removal, paths) in steps {
            if is_removal {
                let removed = it.store.remove_artifact(&run("r"), &path(&paths[0]));
                prop_assert_eq!(removed.is_ok(), model.remove(&paths[0]).is_some());
                continue;
            }
            let mut next = model.clone();
            next.extend(paths.iter().map(|name| (name.clone(), name.len() as u64)));
            let clashes = next.keys().any(|one| next.keys().any(|other| other.starts_with(&format!("{one}/"))));
            let files: Vec<_> = paths.iter().map(|name| (name.as_str(), name.as_str())).collect();
            prop_assert_eq!(it.put("r", &files).is_err(), clashes);
            if !clashes {
                model = next;
            }
        }
        prop_assert_eq!(it.names("r"), model.keys().cloned().collect::<Vec<_>>());
        prop_assert_eq!((it.store.usage().bytes, it.count("store/blobs")), (model.values().sum(), model.len()));
    }
}
