use super::*;

const SAMPLE: &str = include_str!("../../policy/config.sample.toml");

#[test]
fn a_mistake_is_reported_with_its_line_and_key() {
    for (text, line, key) in [
        ("\nrot = \"/x\"\n", 2, "rot"),
        ("root = \"relative\"\n", 1, "root"),
        ("development = true\n", 1, "development"),
        ("landlock = true\nsocket = /no/quotes\n", 2, "socket"),
        ("[pool]\nmin = 1\nmax = \"many\"\n", 3, "pool.max"),
        ("[admission]\n\nmaxConcurrent = 0\n", 3, "admission.maxConcurrent"),
        ("[pins]\nbwrap = \"abc\"\n", 2, "pins.bwrap"),
        ("[uids]\nfirst = 0\n", 2, "uids.first"),
        ("[network]\nleasePool = \"10.0.0.1/8\"\n", 2, "network.leasePool"),
    ] {
        for saved in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
            let mistake = Config::parse(saved.as_bytes()).unwrap_err();
            assert_eq!((mistake.line, mistake.key.as_str()), (Some(line), key), "{mistake}");
        }
    }
}

#[test]
fn a_variable_overrides_the_file() {
    let mut config = Config::parse(b"root = \"/file\"\nsocket = \"/file.sock\"").unwrap();
    config.apply_variables(|name| Some(if name == ROOT_VARIABLE { "/variable" } else { "" }.into()));
    assert_eq!((config.root.to_str(), config.socket.to_str()), (Some("/variable"), Some("/file.sock")));
}

#[test]
fn the_default_manifest_yields_to_the_files() {
    for (text, expected) in [("", "/variable"), ("manifest = \"/file\"", "/file")] {
        let mut config = Config::parse(text.as_bytes()).unwrap();
        config.apply_variables(|name| (name == DEFAULT_MANIFEST_VARIABLE).then(|| "/variable".into()));
        assert_eq!(config.manifest, Some(expected.into()));
    }
}

#[test]
fn the_sample_gives_the_defaults() {
    assert_eq!(format!("{:?}", Config::parse(SAMPLE.as_bytes()).unwrap()), format!("{:?}", Config::default()));
}

#[test]
fn the_samples_examples_are_valid_too() {
    let is_example = |line: &str| line.split_once(" = ").is_some_and(|(key, _)| !key.contains(' '));
    let lines = SAMPLE.lines().map(|line| line.strip_prefix('#').filter(|rest| is_example(rest)).unwrap_or(line));
    let config = Config::parse(lines.collect::<Vec<_>>().join("\n").as_bytes()).unwrap();
    assert!(config.pins.bwrap.is_some() && config.uids.first.is_some());
}
