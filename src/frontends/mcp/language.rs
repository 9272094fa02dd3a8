//! How a model's code is handed to its interpreter.

use schemars::JsonSchema;
use serde::Deserialize;

/// The name under `/workspace/input` of code that no argument can hold.
pub const CODE_FILE: &str = ".code";
const ARGUMENT_MAX_BYTES: usize = (128 << 10) - 1;
const AS_SCRIPT: &str = include_str!("as_script.py");

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Language {
    #[default]
    Python,
    Bash,
    Javascript,
}

impl Language {
    /// `None` if the code is too long for an argument.
    pub fn argv_with(self, code: &str) -> Option<Vec<String>> {
        (code.len() <= ARGUMENT_MAX_BYTES).then(|| match self {
            Self::Python => ["python3", "-c", AS_SCRIPT, code].map(String::from).into(),
            Self::Bash => ["bash", "-c", code].map(String::from).into(),
            Self::Javascript => ["node", "-e", code].map(String::from).into(),
        })
    }

    /// Runs `CODE_FILE` as if it were the argument, so that imports still start from the working folder.
    pub fn argv_for_file(self) -> Vec<String> {
        let path = format!("'/workspace/input/{CODE_FILE}'");
        let (program, flag, loader) = match self {
            Self::Python => {
                let read = format!("__import__('pathlib').Path({path}).read_bytes().decode()");
                ("python3", "-c", format!("__import__('sys').argv.append({read})\n{AS_SCRIPT}"))
            }
            Self::Bash => ("bash", "-c", format!("eval \"$(<{path})\"")),
            Self::Javascript => ("node", "-e", format!("eval(require('fs').readFileSync({path}, 'utf8'))")),
        };
        vec![program.to_owned(), flag.to_owned(), loader]
    }
}
