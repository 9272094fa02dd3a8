//! `snapshot`: lists and removes an org's snapshots.

use std::process::ExitCode;

use protocol::wire::{Snapshot, SnapshotId};

use super::image::{Scope, remove_each};
use super::listings::{conclude, from_now, table};
use super::service::{Files, block_on, print, print_json};
use super::units::size;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List an org's snapshots, oldest first
    #[command(visible_alias = "list")]
    Ls(Scope),
    /// Remove snapshots; what is built on them keeps working
    #[command(visible_alias = "remove")]
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<SnapshotId>,
        #[command(flatten)]
        scope: Scope,
    },
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let (Action::Ls(scope) | Action::Rm { scope, .. }) = &args.action;
    block_on(async {
        let (client, org) = (scope.service.connect(Files::Lasting).await?, scope.org.as_str());
        if let Action::Rm { ids, .. } = &args.action {
            return Ok(remove_each(ids, async |id| client.remove_snapshot(org, id).await).await);
        }
        let list = client.snapshot_list(org).await?;
        if scope.json { print_json(&list) } else { print(snapshots_table(list.snapshots)) }?;
        conclude(&list.unreachable_hosts)
    })
}

fn snapshots_table(snapshots: Vec<Snapshot>) -> String {
    let rows = snapshots.into_iter().map(|snapshot| {
        [
            snapshot.id.to_string(),
            snapshot.image.map_or("-".to_owned(), |name| name.to_string()),
            snapshot.profile,
            size(snapshot.bytes),
            snapshot.files.to_string(),
            from_now(&snapshot.created_at),
            snapshot.host.unwrap_or_default(),
        ]
    });
    table(["ID", "IMAGE", "PROFILE", "SIZE", "FILES", "TAKEN", "HOST"], rows)
}
