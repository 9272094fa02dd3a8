//! A sandbox's `env`, which every client keeps in a file there for those that attach.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use super::{Command, Sandbox, tool};
use crate::{Error, to_json};

const FILE: &str = "/dev/shm/.environment";
/// The sandbox's programs can put anything in its place, such as a FIFO or a link to /dev/zero.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 8 << 20;

impl Sandbox {
    /// The variables that it was opened with. After `attach` they are read from the sandbox, when first needed.
    pub async fn env(&self) -> Result<&BTreeMap<String, String>, Error> {
        match &self.shared.origin {
            Some((_, options)) => Ok(&options.env),
            None => self.shared.found_env.get_or_try_init(|| self.read_env()).await,
        }
    }

    pub(super) async fn write_env(&self) -> Result<(), Error> {
        let env = self.env().await?;
        if env.is_empty() { Ok(()) } else { self.files().write(FILE, to_json(env)).await }
    }

    async fn read_env(&self) -> Result<BTreeMap<String, String>, Error> {
        let unusable = |why: &dyn std::fmt::Display| Error::Protocol(format!("the variables in {FILE}: {why}"));
        let read = Command::new(tool::argv(["read", FILE])).cwd("/").timeout(READ_TIMEOUT);
        let (mut verb, mut content) = (self.verb(read).await?, Vec::new());
        while content.len() <= MAX_BYTES {
            match verb.next().await {
                Ok(Some(piece)) => content.extend(piece),
                Ok(None) => return serde_json::from_slice(&content).map_err(|error| unusable(&error)),
                Err(Error::Io(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
                Err(error @ (Error::Io(_) | Error::Command(_))) => return Err(unusable(&error)),
                Err(other) => return Err(other),
            }
        }
        Err(unusable(&"the file is larger than 8 MiB"))
    }
}
