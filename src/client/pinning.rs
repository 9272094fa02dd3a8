//! The keys of a TCP service, kept from first use. The three clients share these files.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use protocol::verify::TrustedKeys;

use super::transport::Endpoint;
use super::{Error, fresh_name};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// `$XDG_STATE_HOME/sandbox-supervisor/keys/URL.pem`, with the URL percent-encoded.
pub fn default_file(endpoint: &Endpoint) -> Result<PathBuf, Error> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let state = folder("XDG_STATE_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let state = state.ok_or_else(|| Error::Setup("there is no home to pin keys in; give the trusted keys".into()))?;
    let name = format!("{}.pem", utf8_percent_encode(&endpoint.to_string(), ESCAPED));
    Ok(state.join("sandbox-supervisor/keys").join(name))
}

pub fn read(file: &Path) -> Result<Option<TrustedKeys>, Error> {
    let unusable = |why: String| Error::Setup(format!("the pinned keys in {}: {why}", file.display()));
    match fs::read(file) {
        Ok(pem) => TrustedKeys::from_pem(pem).map(Some).map_err(|error| unusable(error.to_string())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unusable(error.to_string())),
    }
}

/// Returns what is pinned afterwards, which is another process's set if that came first.
pub fn pin(file: &Path, keys: TrustedKeys) -> Result<TrustedKeys, Error> {
    let draft = file.with_file_name(fresh_name(".draft"));
    let written = (|| {
        file.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut pem = fs::File::create_new(&draft)?;
        pem.write_all(keys.to_pem().as_bytes())?;
        pem.sync_all()?;
        fs::hard_link(&draft, file)
    })();
    let _ = fs::remove_file(&draft);
    match (written, read(file)?) {
        (_, Some(pinned)) => Ok(pinned),
        (Ok(()), None) => Ok(keys),
        (Err(error), None) => {
            Err(Error::Setup(format!("cannot pin keys in {}: {error}; give the trusted keys", file.display())))
        }
    }
}
