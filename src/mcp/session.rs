//! One connection's run, and what each tool does in it.

use std::collections::BTreeSet;
use std::pin::pin;

use anyhow::{Context, ensure};
use rmcp::model::{CallToolResult, ContentBlock};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::content::{self, IMAGE_MAX_BYTES, IMAGES_MAX, TEXT_MAX_BYTES};
use crate::client::{Allow, Error, Files, Outcome, Run, normal_path};
use crate::wire::{
    Artifact, ArtifactPath, BrowserArgs, BrowserStep, Digest, Dispatch, Encoding, ExecArgs, Network, OnOutputCap,
    ProfileView, Status,
};

const STATE: &str = "/workspace/state";
const OUTPUT: &str = "/workspace/output";
const OUTPUT_PREFIX: &str = "/workspace/output/";
/// Listing a state hashes it, so a larger one is not searched for new images after every call.
const SEARCHED_MAX_FILES: u64 = 5000;
const SEARCHED_MAX_BYTES: u64 = 256 << 20;

/// What the operator chose.
pub struct Settings {
    pub profile: String,
    pub browser_profile: String,
    pub allow: Allow,
    pub network: Network,
}

pub struct Session {
    run: Run,
    settings: Settings,
    profile: ProfileView,
    can_browse: bool,
    /// A state serves one call at a time, so each holds this. It has the state's images that are not news.
    turn: Mutex<BTreeSet<(ArtifactPath, Digest)>>,
    closing: CancellationToken,
}

fn text(text: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text)])
}

impl Session {
    pub async fn open(run: Run, settings: Settings) -> anyhow::Result<Self> {
        let mut profiles = run.client().manifest().await?.profiles;
        let can_browse = profiles
            .get(&settings.browser_profile)
            .is_some_and(|profile| profile.browser.is_some() && !profile.egress.is_empty());
        let name = &settings.profile;
        let profile = profiles.remove(name).with_context(|| format!("there is no profile {name}; see `profiles`"))?;
        let network = settings.network.as_str();
        ensure!(profile.network.contains(&settings.network), "the profile {name} does not permit network {network}");
        let session = Self { run, settings, profile, can_browse, turn: Mutex::default(), closing: Default::default() };
        session.new_images(&mut *session.turn.lock().await).await;
        Ok(session)
    }

    pub fn can_browse(&self) -> bool {
        self.can_browse
    }

    pub fn instructions(&self) -> String {
        let network = match self.settings.network {
            Network::Off => "There is no network.".to_owned(),
            Network::ProxyOnly => format!("A proxy reaches only: {}.", self.profile.egress.join(", ")),
        };
        format!(
            "Code runs in a sandbox. {}. {network} The working folder, {STATE}, lasts for this connection. Images \
             saved there are shown while it is small; those saved in {OUTPUT} always are. A hint may name a setting \
             that only the operator can change.",
            self.profile.description.trim_end_matches('.'),
        )
    }

    /// Cancels what runs, and waits for it to end.
    pub async fn close(&self) {
        self.closing.cancel();
        drop(self.turn.lock().await);
    }

    pub async fn exec(
        &self,
        argv: &[&str],
        stdin: Option<String>,
        timeout_seconds: Option<u32>,
        cancel: CancellationToken,
    ) -> anyhow::Result<CallToolResult> {
        let args = ExecArgs {
            stdin,
            cwd: Some(STATE.parse()?),
            profile: Some(self.settings.profile.clone()),
            on_output_cap: Some(OnOutputCap::Truncate),
            state: Some(true),
            ..ExecArgs::new(argv.iter().copied())
        };
        let dispatch =
            Dispatch { network: self.settings.network, ..self.run.prepare(args, &self.settings.allow).await? };
        let mut seen = self.turn.lock().await;
        let outcome = self.dispatch(dispatch, timeout_seconds, cancel).await?;
        let saved = self.new_images(&mut seen).await;
        Ok(self.present(&outcome, &saved).await)
    }

    pub async fn browse(
        &self,
        steps: Vec<BrowserStep>,
        timeout_seconds: Option<u32>,
        cancel: CancellationToken,
    ) -> anyhow::Result<CallToolResult> {
        let args = BrowserArgs { steps, profile: Some(self.settings.browser_profile.clone()) };
        let _turn = self.turn.lock().await;
        let outcome = self.dispatch(self.run.prepare_browser(args).await?, timeout_seconds, cancel).await?;
        Ok(self.present(&outcome, &[]).await)
    }

    async fn dispatch(
        &self,
        dispatch: Dispatch,
        timeout_seconds: Option<u32>,
        cancel: CancellationToken,
    ) -> anyhow::Result<Outcome> {
        ensure!(!cancel.is_cancelled() && !self.closing.is_cancelled(), "cancelled before it began");
        let timeout_ms = timeout_seconds.map(|seconds| u64::from(seconds) * 1000);
        let dispatch = Dispatch { timeout_ms, stdio_max_bytes: Some(TEXT_MAX_BYTES as u64), ..dispatch };
        let client = self.run.client();
        let mut running = pin!(async { Ok(client.dispatch(&dispatch).await.or_else(Error::into_outcome)?) });
        tokio::select! {
            outcome = &mut running => return outcome,
            () = cancel.cancelled() => {}
            () = self.closing.cancelled() => {}
        }
        let key = dispatch.key();
        tokio::join!(running, client.cancel(&key)).0
    }

    async fn new_images(&self, seen: &mut BTreeSet<(ArtifactPath, Digest)>) -> Vec<Artifact> {
        let usage = self.run.usage().await;
        if !usage.is_ok_and(|usage| usage.files <= SEARCHED_MAX_FILES && usage.bytes <= SEARCHED_MAX_BYTES) {
            return Vec::new();
        }
        let mut files = self.run.state().list().await.unwrap_or_default();
        files.retain(|file| {
            content::is_named_like_an_image(file) && seen.insert((file.path.clone(), file.hash.clone()))
        });
        files
    }

    async fn present(&self, outcome: &Outcome, in_state: &[Artifact]) -> CallToolResult {
        let mut blocks = vec![ContentBlock::text(content::report(outcome, OUTPUT_PREFIX))];
        let outputs = outcome.artifacts.iter().filter(|file| content::is_named_like_an_image(file));
        let outputs = outputs.map(|file| (self.run.files(), OUTPUT_PREFIX, file));
        let images: Vec<_> = outputs.chain(in_state.iter().map(|file| (self.run.state(), "", file))).collect();
        for (files, prefix, file) in images.iter().take(IMAGES_MAX) {
            let image = fetch_image(files, file).await;
            let remark = image.as_ref().err().map(|error| format!(" is not shown: {error:#}"));
            blocks.push(ContentBlock::text(format!("{prefix}{}{}", file.path, remark.unwrap_or_default())));
            blocks.extend(image.ok());
        }
        if images.len() > IMAGES_MAX {
            blocks.push(ContentBlock::text(format!("{} more images; read_file shows one", images.len() - IMAGES_MAX)));
        }
        let succeeded = outcome.status == Status::Ok && outcome.exit_code.unwrap_or(0) == 0 && outcome.signal.is_none();
        if succeeded { CallToolResult::success(blocks) } else { CallToolResult::error(blocks) }
    }

    /// Which files a path is among, the prefix to show for them, and the rest of the path, which may be empty.
    fn locate(&self, path: &str) -> anyhow::Result<(Files, &'static str, String)> {
        let path = normal_path(STATE, path) + "/";
        let beneath = |root| Some(path.strip_prefix(root)?.strip_prefix('/')?.trim_end_matches('/').to_owned());
        let found = beneath(STATE).map(|rest| (self.run.state(), "", rest));
        let found = found.or_else(|| beneath(OUTPUT).map(|rest| (self.run.files(), OUTPUT_PREFIX, rest)));
        found.with_context(|| format!("only files in {STATE} and {OUTPUT} last; reach others with run_code"))
    }

    pub async fn write(&self, path: &str, content: &str, base64: bool) -> anyhow::Result<CallToolResult> {
        let (files, prefix, path) = self.locate(path)?;
        ensure!(prefix.is_empty(), "each call begins with an empty {OUTPUT}; write to the working folder");
        let bytes = if base64 { Encoding::Base64 } else { Encoding::Utf8 }.decode(content);
        let bytes = bytes.context("content must be padded, standard base64")?.into_owned();
        let mut seen = self.turn.lock().await;
        // Listing a state hashes it, so only what looks like a program is worth that.
        let is_program = bytes.starts_with(b"#!") || bytes.starts_with(b"\x7fELF");
        let before = if is_program { files.list().await? } else { Vec::new() };
        let executable = before.iter().any(|file| file.path.as_str() == path && file.executable);
        let length = Some(bytes.len() as u64);
        let stored = files.upload(&path, std::io::Cursor::new(bytes), length, executable).await?;
        seen.extend(content::is_named_like_an_image(&stored).then(|| (stored.path.clone(), stored.hash.clone())));
        Ok(text(format!("wrote {} bytes to {path}", stored.bytes)))
    }

    pub async fn read(&self, path: &str, offset: u64) -> anyhow::Result<CallToolResult> {
        let (files, _, path) = self.locate(path)?;
        let _turn = self.turn.lock().await;
        let (mut download, mut bytes, mut to_skip) = (files.download(&path).await?, Vec::new(), offset);
        let is_image = |bytes: &[u8]| offset == 0 && content::image_type(bytes).is_some();
        while bytes.len() <= if is_image(&bytes) { IMAGE_MAX_BYTES } else { TEXT_MAX_BYTES } {
            let Some(piece) = download.next().await? else { break };
            let skipped = to_skip.min(piece.len() as u64);
            to_skip -= skipped;
            bytes.extend_from_slice(&piece[skipped as usize..]);
        }
        if !is_image(&bytes) {
            return Ok(text(content::page(&bytes, offset)));
        }
        ensure!(bytes.len() <= IMAGE_MAX_BYTES, "the image is over {IMAGE_MAX_BYTES} bytes; scale it down");
        Ok(CallToolResult::success(content::image(&bytes).into_iter().collect()))
    }

    pub async fn list(&self, folder: &str) -> anyhow::Result<CallToolResult> {
        let (files, prefix, folder) = self.locate(folder)?;
        let _turn = self.turn.lock().await;
        let mut found = files.list().await?;
        found.retain(|file| folder.is_empty() || file.path.is_within(&folder));
        // What is near the top matters most, and a .git or a virtual environment must not crowd it out.
        found.sort_by_key(|file| file.path.as_str().matches('/').count());
        Ok(text(if found.is_empty() { "no files".to_owned() } else { content::listing(&found, prefix) }))
    }
}

async fn fetch_image(files: &Files, file: &Artifact) -> anyhow::Result<ContentBlock> {
    let (mut download, mut bytes) = (files.download_output(file).await?, Vec::new());
    while let Some(piece) = download.next().await? {
        bytes.extend_from_slice(&piece);
        ensure!(bytes.len() <= IMAGE_MAX_BYTES, "it is over {IMAGE_MAX_BYTES} bytes");
    }
    content::image(&bytes).context("it is no PNG, JPEG, GIF or WebP")
}
