//! Saves an operation's files on this machine, or says where they still are.

use std::path::Path;

use crate::cli::transfer;
use crate::client::Run;
use crate::wire::Artifact;

/// `is_throwaway` says that the run ends with this command.
pub async fn save(run: &Run, outputs: &[Artifact], folder: &Path, is_throwaway: bool) -> anyhow::Result<()> {
    let Err(error) = download(run, outputs, folder).await else { return Ok(()) };
    let whereabouts = if is_throwaway {
        rescue(run, outputs).await.unwrap_or_else(|error| format!("outputs are lost ({error:#})"))
    } else {
        let key = run.key();
        format!("the outputs stay in the run; `artifact get --org {} --run {} PATH` fetches one", key.org, key.run)
    };
    Err(error.context(whereabouts))
}

async fn download(run: &Run, outputs: &[Artifact], folder: &Path) -> anyhow::Result<()> {
    let wanted: Vec<_> = outputs.iter().map(|artifact| (artifact, folder.join(artifact.path.as_str()))).collect();
    transfer::download(&run.files(), &wanted).await
}

async fn rescue(run: &Run, outputs: &[Artifact]) -> anyhow::Result<String> {
    let folder = tempfile::TempDir::with_prefix("sandbox-outputs-")?;
    download(run, outputs, folder.path()).await?;
    Ok(format!("all outputs are in {}", folder.keep().display()))
}
