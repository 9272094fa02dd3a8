//! One connection's run, and what each tool does in it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::pin::pin;

use anyhow::{Context, ensure};
use client::{Allow, Download, Error, Files, Outcome, Run, normal_path, overflow_of, staged_path};
use protocol::wire::{
    ArtifactList, ArtifactPath, BrowserArgs, BrowserStep, Dispatch, Encoding, ExecArgs, Input, ListOptions,
    Nanoseconds, Network, Operation, ProfileView, Status, UnhashedFile,
};
use rmcp::model::{CallToolResult, ContentBlock};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::content::{self, IMAGE_MAX_BYTES, IMAGES_MAX, TEXT_MAX_BYTES};
use super::language::{CODE_FILE, Language};
use super::output::{self, START_MAX_BYTES};

const STATE: &str = "/workspace/state";
const OUTPUT: &str = "/workspace/output";
const OUTPUT_PREFIX: &str = "/workspace/output/";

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
    /// A state serves one call at a time, so each holds this.
    turn: Mutex<Memory>,
    closing: CancellationToken,
}

#[derive(Default)]
struct Memory {
    /// The state's images that are not news, with their sizes and times.
    images: BTreeMap<ArtifactPath, (u64, Option<Nanoseconds>)>,
    /// The latest output that was cut. Earlier ones are removed, or they would fill the run.
    overflow: Vec<ArtifactPath>,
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
        let _ = session.new_images(&mut *session.turn.lock().await, "").await;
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
             saved there or in {OUTPUT} are shown to you. A hint may name a setting \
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
        language: Language,
        code: String,
        stdin: Option<String>,
        timeout_seconds: Option<u32>,
        cancel: CancellationToken,
    ) -> anyhow::Result<CallToolResult> {
        let argv = language.argv_with(&code);
        let is_long = argv.is_none();
        let args = ExecArgs {
            stdin,
            cwd: Some(STATE.parse()?),
            profile: Some(self.settings.profile.clone()),
            state: Some(true),
            ..ExecArgs::new(argv.unwrap_or_else(|| language.argv_for_file()))
        };
        let mut dispatch =
            Dispatch { network: self.settings.network, ..self.run.prepare(args, &self.settings.allow).await? };
        let mut memory = self.turn.lock().await;
        if let (Operation::ExecArgv(args), true) = (&mut dispatch.operation, is_long) {
            let path = staged_path(&dispatch.id, CODE_FILE)?;
            self.run.files().staged_for(dispatch.id.clone()).write(&path, code).await?;
            args.inputs = Some(vec![Input::placed(path, None, Some(CODE_FILE.parse()?))]);
        }
        let outcome = self.dispatch(dispatch, timeout_seconds, cancel).await?;
        let overflow: Vec<_> = overflow_of(&outcome).into_iter().map(|(_, file)| file.path).collect();
        if !overflow.is_empty() {
            for earlier in std::mem::replace(&mut memory.overflow, overflow) {
                let _ = self.run.files().delete(earlier).await;
            }
        }
        let saved = self.new_images(&mut memory, "").await;
        let mut answer = self.present(&outcome, saved.as_deref().unwrap_or_default()).await;
        answer
            .content
            .extend(saved.err().map(|error| ContentBlock::text(format!("cannot look for new images: {error:#}"))));
        Ok(answer)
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
        let dispatch = Dispatch { timeout_ms, stdio_max_bytes: Some(START_MAX_BYTES as u64), ..dispatch };
        let client = self.run.client();
        let body = client.body_of(&dispatch).await?;
        let mut running = pin!(async { Ok(client.dispatch_json(body).await.or_else(Error::into_outcome)?) });
        tokio::select! {
            biased;
            outcome = &mut running => return outcome,
            () = cancel.cancelled() => {}
            () = self.closing.cancelled() => {}
        }
        let key = dispatch.key();
        tokio::join!(running, client.cancel(&key)).0
    }

    /// Without hashes, so that a large state costs little.
    async fn in_state(&self, path: &str) -> anyhow::Result<Vec<UnhashedFile>> {
        let options = ListOptions { path: narrowed(path)?, hashes: Some(false) };
        Ok(self.run.state().entries_with(options).await?.unhashed)
    }

    /// Those nearest the top come first, and then the newest: a package that was just installed has images too.
    async fn new_images(&self, memory: &mut Memory, beneath: &str) -> anyhow::Result<Vec<ArtifactPath>> {
        let mut files = self.in_state(beneath).await?;
        files.retain(|file| {
            let version = (file.bytes, file.attributes.modified_ns);
            content::is_named_like_an_image(&file.path)
                && memory.images.insert(file.path.clone(), version) != Some(version)
        });
        files.sort_by_key(|file| (depth(&file.path), Reverse(file.attributes.modified_ns)));
        Ok(files.into_iter().map(|file| file.path).collect())
    }

    async fn present(&self, outcome: &Outcome, in_state: &[ArtifactPath]) -> CallToolResult {
        let streams = output::excerpts(&self.run.files(), outcome, OUTPUT_PREFIX).await;
        let mut blocks = vec![ContentBlock::text(content::report(outcome, streams, OUTPUT_PREFIX))];
        let outputs = outcome.artifacts.iter().filter(|file| content::is_named_like_an_image(&file.path));
        let images: Vec<_> =
            outputs.map(|file| (&file.path, Some(file))).chain(in_state.iter().map(|path| (path, None))).collect();
        for (path, output) in images.iter().take(IMAGES_MAX) {
            let (prefix, download) = match output {
                Some(file) => (OUTPUT_PREFIX, self.run.files().download_output(file).await),
                None => ("", self.run.state().download(path).await),
            };
            let image = async { fetch_image(download?).await }.await;
            let remark = image.as_ref().err().map(|error| format!(" is not shown: {error:#}"));
            blocks.push(ContentBlock::text(format!("{prefix}{path}{}", remark.unwrap_or_default())));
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
        let mut memory = self.turn.lock().await;
        let executable = self.in_state(&path).await?.iter().any(|file| file.path.as_str() == path && file.executable);
        let length = Some(bytes.len() as u64);
        let stored = files.upload(&path, std::io::Cursor::new(bytes), length, executable).await?;
        self.new_images(&mut memory, &path).await?;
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
        Ok(CallToolResult::success(vec![content::image(&bytes).context("the image is not shown")?]))
    }

    pub async fn list(&self, folder: &str) -> anyhow::Result<CallToolResult> {
        let (files, prefix, folder) = self.locate(folder)?;
        let _turn = self.turn.lock().await;
        let options = ListOptions { path: narrowed(&folder)?, hashes: prefix.is_empty().then_some(false) };
        let ArtifactList { artifacts, unhashed, .. } = files.entries_with(options).await?;
        let found = artifacts.iter().map(|file| (&file.path, file.bytes));
        let mut found: Vec<_> = found.chain(unhashed.iter().map(|file| (&file.path, file.bytes))).collect();
        // What is near the top matters most, and a .git or a virtual environment must not crowd it out.
        found.sort_by_key(|(path, _)| depth(path));
        Ok(text(if found.is_empty() { "no files".to_owned() } else { content::listing(&found, prefix) }))
    }
}

/// An empty path stands for all files.
fn narrowed(path: &str) -> anyhow::Result<Option<ArtifactPath>> {
    (!path.is_empty()).then(|| path.parse().context("the path")).transpose()
}

fn depth(path: &ArtifactPath) -> usize {
    path.as_str().matches('/').count()
}

async fn fetch_image(mut download: Download) -> anyhow::Result<ContentBlock> {
    let mut bytes = Vec::new();
    while bytes.len() <= IMAGE_MAX_BYTES
        && let Some(piece) = download.next().await?
    {
        bytes.extend_from_slice(&piece);
    }
    content::image(&bytes)
}
