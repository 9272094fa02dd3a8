//! `token`: makes, lists and revokes bearer tokens.

use std::process::ExitCode;

use config::Config;
use config::files;
use protocol::wire::{Digest, OrgId};
use services::control_dir::tokens::{self, Holder, Tokens};

use super::service::{note, print};
use super::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a token for the gateway and print it; only its hash is kept
    New {
        /// The org whose operations, runs and events it reaches
        #[arg(long, required_unless_present = "operator")]
        org: Option<OrgId>,
        /// In place of an org's, it reaches /metrics and health's details
        #[arg(long, conflicts_with = "org")]
        operator: bool,
        /// A note for `token list`
        #[arg(long, default_value = "")]
        label: String,
    },
    /// List the gateway's tokens by their ids
    List,
    /// Withdraw a token, at once
    Revoke { id: String },
    /// Make the token that the gateway presents to the worker, unless there is one
    Worker,
}

pub fn main(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.settings.load()?;
    let path = config.tokens_file();
    match args.action {
        Action::New { org, label, .. } => {
            let (id, secret) = Tokens::issue(&path, org.map_or(Holder::Operator, Holder::Org), label)?;
            print(secret + "\n")?;
            note(format_args!("made the token {id}; it is not shown again"));
        }
        Action::List => {
            for token in Tokens::load(&path)?.all() {
                let holder = if let Holder::Org(org) = &token.holder { org.as_str() } else { "(operator)" };
                let label = token.label.replace(char::is_control, " ");
                print(format!("{}  {}  {holder}  {label}", token.id, token.created_at).trim_end().to_owned() + "\n")?;
            }
        }
        Action::Revoke { id } => Tokens::revoke(&path, &id)?,
        Action::Worker => worker_token(&config)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn worker_token(config: &Config) -> anyhow::Result<()> {
    let [secret_file, hash_file] = config.own_worker_token_files();
    let _lock = files::lock(&secret_file)?;
    if files::is_absent(&secret_file) {
        files::replace(&secret_file, (tokens::generate()? + "\n").as_bytes(), files::SECRET)?;
    }
    // The file may also list the hashes of other gateways' tokens.
    let hash = Digest::of(tokens::read_token(&secret_file)?);
    let accepted = if files::is_absent(&hash_file) { String::new() } else { files::read_text(&hash_file)? };
    if !accepted.contains(hash.as_str()) {
        files::replace(&hash_file, format!("{hash}\n{accepted}").as_bytes(), files::PUBLIC)?;
        note(format_args!("the worker's token is in {}", secret_file.display()));
    }
    Ok(())
}
