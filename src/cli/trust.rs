//! `trust`: the hosts' keys that the gateway believes.

use std::path::PathBuf;
use std::process::ExitCode;

use protocol::wire::Digest;
use services::control_dir::trust;

use super::service::print;
use super::settings::Settings;
use super::verify::read_keys;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Trust the keys in a host's evidence.pub
    Add {
        /// `-` is standard input [default: this host's own]
        files: Vec<PathBuf>,
    },
    /// List the trusted keys by their ids
    List,
    /// Stop trusting a key; what it signed no longer verifies
    Remove { id: Digest },
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.settings.load()?;
    let path = config.trusted_keys_file();
    match args.action {
        Action::Add { files } => {
            let files = if files.is_empty() { vec![config.root.join("evidence.pub")] } else { files };
            let keys = read_keys(&files)?;
            let added = trust::add(&path, &keys)?;
            for (id, _) in keys.iter() {
                print(format!("{id} is {} trusted\n", if added.contains(id) { "now" } else { "already" }))?;
            }
        }
        Action::List => trust::read_or_none(&path)?.iter().try_for_each(|(id, _)| print(format!("{id}\n")))?,
        Action::Remove { id } => trust::remove(&path, &id)?,
    }
    Ok(ExitCode::SUCCESS)
}
