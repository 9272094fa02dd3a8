//! `completions` and `man`, both made from the command line's own definition.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell to write a script for
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// Where to write a page for each command; it is made if need be
    folder: PathBuf,
}

pub fn completions(args: &CompletionsArgs, mut command: clap::Command) -> anyhow::Result<ExitCode> {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(args.shell, &mut command, name, &mut script);
    // clap_complete 4.6 spells a hyphen in the program's name in two ways, and bash then completes no option.
    let script = String::from_utf8(script)?.replace("sandbox__subcmd__supervisor", "sandbox__supervisor");
    super::service::print(script).map(|()| ExitCode::SUCCESS)
}

pub fn man(args: &ManArgs, command: clap::Command) -> anyhow::Result<ExitCode> {
    std::fs::create_dir_all(&args.folder)
        .and_then(|()| clap_mangen::generate_to(command, &args.folder))
        .with_context(|| format!("cannot write to {}", args.folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
