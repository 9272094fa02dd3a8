//! How a model's code is handed to its interpreter.

use schemars::JsonSchema;
use serde::Deserialize;

pub const INTERPRETERS: [&str; 3] = ["python3", "bash", "node"];
/// The name that `AS_SCRIPT` gives the code.
pub const MAIN_SCRIPT: &str = "/tmp/main.py";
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
    /// `None` if the code is too long for an argument. Python code is saved as `script`.
    pub fn argv_with(self, code: &str, script: &str) -> Option<Vec<String>> {
        (code.len() <= ARGUMENT_MAX_BYTES).then(|| match self {
            Self::Python => ["python3", "-c", &AS_SCRIPT.replace(MAIN_SCRIPT, script), code].map(String::from).into(),
            Self::Bash => ["bash", "-c", code].map(String::from).into(),
            Self::Javascript => ["node", "-e", code].map(String::from).into(),
        })
    }

    /// Runs the file as if it were the argument, so that imports still start from the working folder.
    pub fn argv_for_file(self, path: &str, script: &str) -> Vec<String> {
        let path = format!("'{path}'");
        let (program, flag, loader) = match self {
            Self::Python => {
                let read = format!("__import__('pathlib').Path({path}).read_bytes().decode()");
                (
                    "python3",
                    "-c",
                    format!("__import__('sys').argv.append({read})\n{}", AS_SCRIPT.replace(MAIN_SCRIPT, script)),
                )
            }
            Self::Bash => ("bash", "-c", format!("eval \"$(<{path})\"")),
            Self::Javascript => ("node", "-e", format!("eval(require('fs').readFileSync({path}, 'utf8'))")),
        };
        vec![program.to_owned(), flag.to_owned(), loader]
    }
}
