//! Files that tests generate and the repository keeps. `UPDATE_GOLDEN=1 cargo test` writes them anew.

use std::fs;
use std::path::Path;

pub fn assert_matches(path: &str, generated: &str) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(&file, generated).unwrap();
    }
    let kept = fs::read_to_string(file).unwrap_or_default();
    let difference = kept.lines().zip(generated.lines()).find(|(kept, generated)| kept != generated);
    assert!(kept == generated, "{path} is out of date, at {difference:?}; if that is meant, set UPDATE_GOLDEN=1");
}
