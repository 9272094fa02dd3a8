//! The tools that run code.

use std::mem::take;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use client::{Code, Command, Error, Sandbox, fresh_name};
use protocol::wire::{BrowserArgs, Dispatch, Status};
use rmcp::model::{CallToolResult, ContentBlock};
use tokio_util::sync::CancellationToken;

use super::content::{self, IMAGES_MAX};
use super::files::{live_image, stored_image};
use super::language::{Language, MAIN_SCRIPT};
use super::tree::short;
use super::workplace::{OUTPUT, Workplace};

/// One call of a tool that runs code.
pub struct Call<'a> {
    pub place: &'a Workplace,
    pub sandbox: Sandbox,
    pub timeout: Duration,
    pub cancel: &'a CancellationToken,
}

pub enum Job {
    Script { language: Language, code: String, stdin: Option<String> },
    Shell(String),
    Python { code: String, interpreter: Option<String> },
}

struct Ending {
    succeeded: bool,
    heading: String,
    parts: Vec<(&'static str, Vec<u8>)>,
    figures: Vec<Vec<u8>>,
}

/// Waits for the job. If the call is cancelled first, it has the job stopped, and waits on.
async fn stoppable<T>(job: impl Future<Output = T>, stop: impl Future, cancel: &CancellationToken) -> T {
    let mut job = pin!(job);
    tokio::select! {
        biased;
        done = &mut job => done,
        () = cancel.cancelled() => tokio::join!(job, stop).0,
    }
}

impl Call<'_> {
    pub async fn run(&self, job: Job) -> anyhow::Result<CallToolResult> {
        match job {
            Job::Script { language, code, stdin } => self.script(language, code, stdin).await,
            Job::Shell(script) => self.command(Command::shell(&script).stdin(Vec::new())).await,
            Job::Python { code, interpreter } => self.python(&code, interpreter.as_deref()).await,
        }
    }

    async fn script(&self, language: Language, code: String, stdin: Option<String>) -> anyhow::Result<CallToolResult> {
        // A script's workers import its file, which a script beside it must not replace.
        let usual_name = matches!(language, Language::Python).then(|| self.place.main_script.try_lock().ok()).flatten();
        let script =
            if usual_name.is_some() { MAIN_SCRIPT.to_owned() } else { format!("/tmp/{}.py", fresh_name("main")) };
        let argv = match language.argv_with(&code, &script) {
            Some(argv) => argv,
            None => {
                let path = format!("/tmp/{}", fresh_name(".code"));
                self.sandbox.files().write(&path, code).await?;
                language.argv_for_file(&path, &script)
            }
        };
        self.command(Command::new(argv).stdin(stdin.unwrap_or_default().into_bytes())).await
    }

    async fn command(&self, command: Command) -> anyhow::Result<CallToolResult> {
        self.begin().await?;
        let job = self.sandbox.start(command.timeout(self.timeout)).await?;
        let input = job.input();
        let mut completed = stoppable(job.wait(), input.cancel(), self.cancel).await.or_else(Error::into_completed)?;
        let parts = vec![("stdout", take(&mut completed.stdout)), ("stderr", take(&mut completed.stderr))];
        let (succeeded, heading) = (completed.success(), completed.to_string());
        Ok(self.present(Ending { succeeded, heading, parts, figures: Vec::new() }).await)
    }

    async fn python(&self, code: &str, interpreter: Option<&str>) -> anyhow::Result<CallToolResult> {
        self.begin().await?;
        let code = interpreter.into_iter().fold(Code::new(code).timeout(self.timeout), Code::interpreter);
        let job = self.sandbox.start_python(code).await?;
        let input = job.input();
        let done = stoppable(job.wait(), input.cancel(), self.cancel).await?;
        let (mut figures, mut shown) = (Vec::new(), Vec::new());
        for bundle in &done.displays {
            let image = ["image/png", "image/jpeg"].iter().find_map(|kind| bundle.get(*kind)?.as_str());
            match image.and_then(|data| BASE64.decode(data.trim()).ok()) {
                Some(image) => figures.push(image),
                None => shown.extend(bundle.get("text/plain").and_then(|text| text.as_str())),
            }
        }
        let heading = match (done.receipt.status, &done.error) {
            (Status::Ok, None) => "ok".to_owned(),
            (Status::Ok, Some(error)) => format!("raised {:.200}", error.name),
            (Status::Timeout, _) => "timeout: it was interrupted; raise timeout_seconds if it needs longer".to_owned(),
            (status, _) => format!("{}: {}", status.as_str(), done.receipt.message.as_deref().unwrap_or_default()),
        };
        let succeeded = done.receipt.status == Status::Ok && done.error.is_none();
        let error = done.error.map(|error| if error.traceback.is_empty() { error.message } else { error.traceback });
        let parts = [("stdout", done.stdout), ("stderr", done.stderr), ("value", shown.join("\n"))];
        let parts = parts.into_iter().chain(error.map(|error| ("error", error)));
        let parts = parts.map(|(title, text)| (title, text.into_bytes())).collect();
        Ok(self.present(Ending { succeeded, heading, parts, figures }).await)
    }

    /// Code comes after the writes that were asked for before it.
    async fn begin(&self) -> anyhow::Result<()> {
        self.place.files_turn.lock().await.catch_up(&self.sandbox.files()).await;
        anyhow::ensure!(!self.cancel.is_cancelled(), "cancelled before it began");
        Ok(())
    }

    async fn present(&self, Ending { succeeded, heading, parts, figures }: Ending) -> CallToolResult {
        let parts = self.place.cut_output.excerpts(&self.place.run.files(), parts).await;
        let mut blocks = vec![ContentBlock::text(content::report(&heading, &parts))];
        for (number, figure) in (1..).zip(figures.iter().take(IMAGES_MAX)) {
            content::add_image(&mut blocks, &format!("figure {number}"), content::image(figure));
        }
        let files = self.sandbox.files();
        let saved = self.place.files_turn.lock().await.new_images(&files).await.unwrap_or_else(|error| {
            blocks.push(ContentBlock::text(format!("cannot look for new images: {error}")));
            Vec::new()
        });
        for path in saved.iter().take(IMAGES_MAX.saturating_sub(figures.len())) {
            content::add_image(&mut blocks, short(path), live_image(&files, path).await);
        }
        content::conclude(blocks, figures.len() + saved.len(), succeeded)
    }
}

/// The browser has a profile of its own, so it runs in a sandbox of its own.
pub async fn browse(
    place: &Workplace,
    args: BrowserArgs,
    timeout: Duration,
    cancel: &CancellationToken,
) -> anyhow::Result<CallToolResult> {
    let (run, timeout_ms) = (&place.run, Some(timeout.as_millis() as u64));
    let dispatch = Dispatch { timeout_ms, ..run.prepare_browser(args).await? };
    let (client, key) = (run.client(), dispatch.key());
    let outcome =
        stoppable(client.dispatch(&dispatch), client.cancel(&key), cancel).await.or_else(Error::into_outcome)?;
    let steps = outcome.payload.as_ref().and_then(|payload| payload.get("steps")).map(ToString::to_string);
    let parts = vec![("steps", steps.unwrap_or_default().into_bytes()), ("stderr", outcome.stderr_text().into_bytes())];
    let mut parts = place.cut_output.excerpts(&run.files(), parts).await;
    parts.push(("outputs", content::listing(content::output_lines(&outcome.artifacts))));
    let mut blocks = vec![ContentBlock::text(content::report(&outcome.to_string(), &parts))];
    let images: Vec<_> =
        outcome.artifacts.iter().filter(|file| content::is_named_like_an_image(file.path.as_str())).collect();
    for file in images.iter().take(IMAGES_MAX) {
        let image = async { stored_image(run.files().download_output(file).await.context("it is gone")?).await };
        content::add_image(&mut blocks, &format!("{OUTPUT}/{}", file.path), image.await);
    }
    let succeeded = outcome.status == Status::Ok && outcome.exit_code.unwrap_or(0) == 0 && outcome.signal.is_none();
    Ok(content::conclude(blocks, images.len(), succeeded))
}
