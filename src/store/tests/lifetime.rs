//! How long runs last.

use super::state::state_folder;
use super::*;

const YEAR_SECONDS: i64 = 365 * 86_400;

/// Gives a run an artifact and a state, and returns a test of which of them it still has.
fn fill<'a>(it: &'a Fixture, id: &'a str) -> impl Fn() -> (bool, bool) + 'a {
    it.put(id, &[("a", "")]);
    let state = state_folder(it, id);
    move || (!it.names(id).is_empty(), state.exists())
}

fn runs(it: &Fixture) -> i64 {
    it.store.index.read().one("SELECT count(*) FROM runs", [], integer).unwrap().unwrap()
}

#[test]
fn nothing_expires_unless_it_was_asked_for() {
    let it = Fixture::new();
    let [plain, cleared, asked] = ["plain", "cleared", "asked"].map(|id| fill(&it, id));
    for (id, seconds) in [("cleared", Some(5)), ("cleared", None), ("asked", Some(5)), ("empty", Some(5))] {
        it.store.set_expiry(&run(id), seconds).unwrap();
    }
    it.upload("emptied", "a", "").unwrap();
    it.store.remove_artifact(&run("emptied"), &path("a")).unwrap();
    it.age(YEAR_SECONDS);
    it.store.expire().unwrap();
    assert_eq!([plain(), cleared(), asked()], [(true, true), (true, true), (false, false)]);
    assert_eq!((runs(&it), it.count("store/blobs")), (2, 2));
}

#[test]
fn an_expiry_counts_from_the_last_use_and_goes_with_its_run() {
    let it = Fixture::new();
    let [idle, used] = ["idle", "used"].map(|id| fill(&it, id));
    ["idle", "used", "deleted"].iter().for_each(|id| it.store.set_expiry(&run(id), Some(1000)).unwrap());
    it.store.remove_run(&run("deleted")).unwrap();
    let reborn = fill(&it, "deleted");
    it.age(900);
    assert!(it.store.expire().unwrap().as_secs() <= 160);
    it.get("used", "a").unwrap();
    assert_eq!(idle(), (true, true));
    it.age(900);
    it.store.expire().unwrap();
    assert_eq!([idle(), used(), reborn()], [(false, false), (true, true), (true, true)]);
}

#[test]
fn the_operator_bounds_artifacts_and_states_apart_and_no_caller_outlasts_that() {
    for (expire_seconds, state_expire_seconds) in [(Some(1000), None), (None, Some(1000))] {
        let it = Fixture::with(StoreLimits { expire_seconds, state_expire_seconds, ..StoreLimits::default() });
        let has = fill(&it, "r");
        it.store.set_expiry(&run("r"), Some(3000)).unwrap();
        it.age(2000);
        assert!(it.store.expire().unwrap().as_secs() > 500);
        assert_eq!(has(), (expire_seconds.is_none(), state_expire_seconds.is_none()));
        it.age(2000);
        it.store.expire().unwrap();
        assert_eq!((has(), runs(&it)), ((false, false), 0));
    }
}

#[test]
fn a_run_with_an_operation_neither_expires_nor_is_deleted() {
    let it = Fixture::new();
    let (has, hold) = (fill(&it, "r"), it.store.hold_run(&run("r")).unwrap());
    it.store.begin(&hold, &run("r"), Some(1000));
    it.age(YEAR_SECONDS);
    assert!(it.store.expire().unwrap().as_secs() > 500);
    assert!(matches!(it.store.remove_run(&run("r")), Err(StoreError::Busy(_))));
    assert_eq!(has(), (true, true));
    drop(hold);
    it.store.remove_run(&run("r")).unwrap();
    assert_eq!(has(), (false, false));
}

#[test]
fn a_run_that_stays_in_use_sheds_what_was_staged_a_day_ago() {
    let it = Fixture::new();
    it.put("r", &[("kept", "")]);
    for (id, hours) in [("old", 0), ("new", 23), ("last", 24)] {
        let upload = Upload { staged_for: id.parse().ok(), ..it.file(id, "") };
        it.store.put_artifact(&run("r"), upload).unwrap();
        it.store.delete_abandoned(hours * 3_600_000).unwrap();
    }
    it.store.purge();
    assert_eq!(["kept", "old", "new", "last"].map(|name| it.get("r", name).is_ok()), [true, false, true, true]);
    assert_eq!(it.count("store/blobs"), 3);
}

#[test]
fn format_1_keeps_its_runs_and_finishes_its_deletions() {
    let home = tempfile::tempdir().unwrap();
    write(home.path().join("store/blobs/7"), "replaced");
    write(home.path().join("store/blobs/8"), "of a deleted run");
    let index = rusqlite::Connection::open(home.path().join("store/index.sqlite")).unwrap();
    index.execute_batch(include_str!("../../../vm-tests/cases/released-root/index.sql")).unwrap();
    let unfinished = "INSERT INTO garbage VALUES (7); INSERT INTO runs VALUES (9, NULL, 1, 0, 0);
                      INSERT INTO artifacts VALUES (9, 'a', 8, 0, '', 0); INSERT INTO states VALUES ('org/r', 0, 1, 1);";
    index.execute_batch(unfinished).unwrap();
    drop(index);

    let it = Fixture::at(home, StoreLimits::default()).reopen();
    it.age(YEAR_SECONDS);
    it.store.expire().unwrap();
    let StoreUsage { bytes, state_bytes, .. } = it.store.usage().unwrap();
    assert_eq!((bytes - state_bytes, it.count("store/blobs")), (78, 0));
    let sql = "SELECT org FROM runs JOIN states USING (name)";
    assert_eq!(it.store.index.read().all(sql, [], |row| row.get::<_, String>(0)).unwrap(), ["org_test"; 2]);
    assert_eq!(runs(&it), 3);
}
