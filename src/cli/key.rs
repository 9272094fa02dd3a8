//! `key`: the host's signing key.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use config::Config;
use sandbox::host::keys::KeyFiles;
use sandbox::host::root;

use super::service::{note, print};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// The configuration file, which names the root
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// Act on the key of development mode
    #[arg(long, global = true)]
    development: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the public key, then the retired ones, as PEM
    Show,
    /// Make a new key and print its public key. The daemon signs with it from its next start
    Rotate,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let mut config = Config::load(args.config.as_deref())?;
    if args.development {
        config.prefer_own_root();
    }
    let files = KeyFiles::new(&config.root, args.development);
    let advice = "the daemon makes one when it first starts, and --development names a development daemon's";
    let none_yet = || format!("{} has no such key yet; {advice}", config.root.display());
    let current = files.current()?.with_context(none_yet)?;
    root::check_format(&config.root)?;
    let (key, shown) = match args.action {
        Action::Show => (current, usize::MAX),
        Action::Rotate => {
            let new = files.rotate()?;
            note("have each gateway trust this key (`trust add`), then restart the supervisor");
            (new, 1)
        }
    };
    files.list(&key.verifying_key())?.keys.iter().take(shown).try_for_each(|key| print(&key.public_key))?;
    Ok(ExitCode::SUCCESS)
}
