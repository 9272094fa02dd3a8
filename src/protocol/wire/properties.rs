//! Seeded property tests of the names that become folders and files on the host.

use std::path::{Component, Path};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{ArtifactPath, OpId, OrgId, SandboxPath};

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() }
}

/// Text made of the pieces that paths go wrong with.
fn awkward() -> impl Strategy<Value = String> {
    let piece = prop_oneof![
        6 => "[a-b]{1,2}/?",
        3 => prop::sample::select(&["/", ".", "..", "../", "-", "_", " ", "\\", "%2e", "\0", "\n", "\u{85}", "é", "٣"]).prop_map(String::from),
        1 => (125..131_usize).prop_map(|length| "x".repeat(length)),
    ];
    prop::collection::vec(piece, 0..5).prop_map(|pieces| pieces.concat())
}

/// The names of a path, if the standard library reads nothing else in it and writes it back the same.
fn plain_names(text: &str) -> Option<Vec<&str>> {
    let name = |part| if let Component::Normal(name) = part { name.to_str() } else { None };
    let names: Vec<_> = Path::new(text).components().map(name).collect::<Option<_>>()?;
    (!names.is_empty() && names.join("/") == text).then_some(names)
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn an_id_is_what_the_schema_says_and_names_one_folder(text in awkward()) {
        static PATTERN: std::sync::LazyLock<regex_lite::Regex> = std::sync::LazyLock::new(|| {
            regex_lite::Regex::new(schemars::schema_for!(OpId).as_value()["pattern"].as_str().unwrap()).unwrap()
        });
        let accepted = text.parse::<OpId>().is_ok();
        prop_assert_eq!(accepted, PATTERN.is_match(&text));
        prop_assert_eq!(accepted, serde_json::from_value::<OrgId>(text.clone().into()).is_ok());
        prop_assert!(!accepted || plain_names(&text) == Some(vec![&text]));
    }

    #[test]
    fn a_path_is_accepted_exactly_if_it_is_normal(text in awkward()) {
        let fits = plain_names(&text).is_some_and(|names| names.iter().all(|name| name.len() <= 255));
        let is_normal = fits && !text.contains(char::is_control);
        prop_assert_eq!(text.parse::<ArtifactPath>().is_ok(), is_normal);
        prop_assert_eq!(format!("/{text}").parse::<SandboxPath>().is_ok(), is_normal);
        prop_assert!(text.starts_with('/') || text.parse::<SandboxPath>().is_err());
    }

    #[test]
    fn one_path_is_within_another_by_whole_names(path in "[ab]{1,2}(/[ab]{1,2}){0,2}", folder in "[ab]{1,2}(/[ab]{1,2})?") {
        let within = path.parse::<ArtifactPath>().unwrap().is_within(&folder);
        prop_assert_eq!(within, Path::new(&path).starts_with(&folder));
    }
}
