//! `profiles`: what each profile allows.

use std::process::ExitCode;

use anyhow::ensure;
use protocol::wire::ProfileView;
use serde_json::Value;

use super::service::{Files, Service, block_on, print, print_json};
use super::units::size;

const PROGRAMS_SHOWN: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    /// Only this profile, with every program that it approves
    name: Option<String>,
    /// Print JSON, with every limit
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    service: Service,
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let mut profiles =
        block_on(async { Ok(args.service.connect(Files::Throwaway).await?.manifest().await?.profiles) })?;
    if let Some(wanted) = &args.name {
        ensure!(profiles.contains_key(wanted), "there is no profile {wanted}; there are {}", joined(profiles.keys()));
        profiles.retain(|name, _| name == wanted);
    }
    if args.json {
        print_json(&profiles)?;
    } else {
        let described = profiles.iter().map(|(name, profile)| describe(name, profile, args.name.is_some()));
        print(described.collect::<Vec<_>>().join("\n"))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn joined(words: impl IntoIterator<Item = impl ToString>) -> String {
    words.into_iter().map(|word| word.to_string()).collect::<Vec<_>>().join(", ")
}

fn describe(name: &str, profile: &ProfileView, every_program: bool) -> String {
    let limits = &profile.limits;
    let bytes = |key: &str| size(limits[key].as_u64().unwrap_or(0));
    let time = |key: &str| Some(humantime::format_duration(std::time::Duration::from_millis(limits[key].as_u64()?)));
    let programs = match profile.executables.len() {
        _ if every_program => joined(&profile.executables).replace(", ", &format!("\n{:14}", "")),
        0..=PROGRAMS_SHOWN => joined(profile.executables.iter().filter_map(|path| path.as_str().rsplit('/').next())),
        count => format!("{count}; `profiles {name}` lists them"),
    };
    let compute = [
        cpus(&limits["cpuMax"]).map(|cpus| format!("{cpus} CPU")),
        Some(format!("{} of memory", bytes("memoryMaxBytes"))),
        Some(format!("{} tasks", limits["pidsMax"])),
        time("timeoutMs").map(|time| format!("up to {time}")),
        time("cpuTimeMs").map(|time| format!("{time} of CPU time")),
    ];
    let disk = [("workspace", "workspaceMaxBytes"), ("output", "workspaceOutputMaxBytes"), ("state", "stateMaxBytes")];
    let rows = [
        ("programs", programs),
        ("also runs", joined(profile.executable_roots.iter().map(|root| format!("{root}/…")))),
        ("network", joined(profile.network.iter().map(|network| network.as_str()))),
        ("egress", joined(&profile.egress)),
        ("limits", joined(compute.into_iter().flatten())),
        ("disk", joined(disk.map(|(what, key)| format!("{what} {}", bytes(key))))),
    ];
    let rows =
        rows.into_iter().filter(|(_, text)| !text.is_empty()).map(|(label, text)| format!("  {label:<12}{text}\n"));
    format!("{name}: {}\n", profile.description) + &rows.collect::<String>()
}

fn cpus(cpu_max: &Value) -> Option<f64> {
    let (quota, period) = cpu_max.as_str()?.split_once(' ')?;
    Some((quota.parse::<f64>().ok()? / period.parse::<f64>().ok()? * 100.0).round() / 100.0)
}
