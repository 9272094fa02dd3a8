//! Runs named checks against a service, and keeps the signed evidence of each.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use client::transport::{Endpoint, Transport};
use client::{Allow, Client, Outcome, Run};
use protocol::verify::{self, Verifier};
use protocol::wire::{Dispatch, ExecArgs, OperationResult, Reason, Status};
use serde::Serialize;
use serde_json::Value;

/// Generous, because the host may be busy or emulated.
const OPERATION_TIMEOUT_MS: u64 = 120_000;
const CHECK_TIMEOUT: Duration = Duration::from_secs(1800);

/// A worker or a gateway.
pub struct Service {
    pub url: String,
    pub token: String,
    pub authorities: Option<String>,
}

impl Service {
    /// Without a verifier the client believes what it is told, which is enough to ask for health or keys.
    pub async fn client(&self, verifier: Option<Verifier>, development: bool) -> Result<Client, client::Error> {
        let builder =
            Client::builder().url(&self.url).token(&self.token).development(development).max_wait(Duration::ZERO);
        let builder =
            self.authorities.iter().fold(builder, |builder, pem| builder.certificate_authorities(pem.as_str()));
        match verifier {
            Some(verifier) => builder.verifier(verifier).connect().await,
            None => builder.verify(false).connect().await,
        }
    }

    pub fn transport(&self) -> anyhow::Result<Transport> {
        let endpoint = Endpoint::from_url(&self.url).map_err(anyhow::Error::msg)?;
        Transport::new(endpoint, Some(&self.token), self.authorities.as_deref().map(str::as_bytes))
            .map_err(anyhow::Error::msg)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub name: &'static str,
    pub verdict: Verdict,
    pub detail: String,
    /// The signed part of each result that the check rests on.
    pub evidence: Vec<Value>,
}

impl Finding {
    pub fn new(name: &'static str, seen: anyhow::Result<String>, evidence: Vec<Value>) -> Self {
        let (verdict, detail) = match seen {
            Ok(detail) => (Verdict::Passed, detail),
            Err(error) if error.is::<Skip>() => (Verdict::Skipped, error.to_string()),
            Err(error) => (Verdict::Failed, format!("{error:#}")),
        };
        Self { name, verdict, detail, evidence }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let verdict = match self.verdict {
            Verdict::Passed => "passed",
            Verdict::Failed => "FAILED",
            Verdict::Skipped => "skipped",
        };
        write!(formatter, "{verdict:8}{:22}{}", self.name, self.detail.replace(char::is_control, " "))
    }
}

/// Why this host cannot run a check.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub &'static str);

pub struct Trial<'a> {
    pub run: Run,
    /// Every result so far.
    pub outcomes: Vec<Outcome>,
    pub findings: Vec<Finding>,
    progress: &'a mut dyn FnMut(&Finding),
}

impl<'a> Trial<'a> {
    pub fn new(run: Run, progress: &'a mut dyn FnMut(&Finding)) -> Self {
        Self { run, outcomes: Vec::new(), findings: Vec::new(), progress }
    }

    /// A check that passes says what it saw.
    pub async fn check(&mut self, name: &'static str, check: impl AsyncFnOnce(&mut Self) -> anyhow::Result<String>) {
        let before = self.outcomes.len();
        let seen = tokio::time::timeout(CHECK_TIMEOUT, check(self)).await.unwrap_or_else(|_| Err(anyhow!("no answer")));
        let evidence = self.outcomes[before..].iter().map(|outcome| verify::signed_part(&outcome.raw)).collect();
        let finding = Finding::new(name, seen, evidence);
        (self.progress)(&finding);
        self.findings.push(finding);
    }

    /// A dispatch of `args` that may also start the programs in `allowed`.
    pub async fn prepare(&self, args: ExecArgs, allowed: &[&str]) -> anyhow::Result<Dispatch> {
        // The release checks test the protocol's own default.
        let args = ExecArgs { on_output_cap: Some(args.on_output_cap.unwrap_or_default()), ..args };
        let allow = Allow::Programs(allowed.iter().map(|name| (*name).to_owned()).collect());
        Ok(Dispatch { timeout_ms: Some(OPERATION_TIMEOUT_MS), ..self.run.prepare(args, &allow).await? })
    }

    /// Keeps a verified result of any status.
    pub fn keep(&mut self, answer: Result<Outcome, client::Error>) -> Result<Outcome, client::Error> {
        answer.or_else(client::Error::into_outcome).inspect(|outcome| self.outcomes.push(outcome.clone()))
    }

    pub async fn send(&mut self, dispatch: &Dispatch) -> Result<Outcome, client::Error> {
        let answer = self.run.client().dispatch(dispatch).await;
        self.keep(answer)
    }

    /// Runs a program, which must end by itself.
    pub async fn exec(&mut self, args: ExecArgs, allowed: &[&str]) -> anyhow::Result<Outcome> {
        let outcome = self.send(&self.prepare(args, allowed).await?).await?;
        ensure!(outcome.status == Status::Ok, "it ended {outcome}");
        Ok(outcome)
    }

    /// Runs a program, which must fail and say one of `errors`.
    pub async fn is_stopped(&mut self, args: ExecArgs, allowed: &[&str], errors: &[&str]) -> anyhow::Result<String> {
        let outcome = self.exec(args, allowed).await?;
        let said = outcome.stderr_text();
        let error = errors.iter().find(|error| said.contains(**error)).filter(|_| outcome.exit_code != Some(0));
        error.map(|error| (*error).to_owned()).ok_or_else(|| anyhow!("it was not stopped: {outcome}; {said}"))
    }

    /// Sends a dispatch, which must end for this reason.
    pub async fn ends_with(&mut self, dispatch: &Dispatch, reason: Reason) -> anyhow::Result<String> {
        let outcome = self.send(dispatch).await?;
        ensure!(outcome.reason.as_ref() == Some(&reason), "it should end {reason}, and ended {outcome}");
        Ok(reason.to_string())
    }

    /// An allowed program cannot start one that is not listed.
    pub async fn unlisted_child(&mut self) -> anyhow::Result<String> {
        // Not two programs of coreutils, which may all be one file.
        let args = || ExecArgs::new(["env", "bash", "--version"]);
        let listed = self.exec(args(), &["bash"]).await?;
        ensure!(listed.exit_code == Some(0), "a listed child did not run: {}", listed.stderr_text());
        if !listed.landlock.as_ref().is_some_and(|landlock| landlock.ruleset_applied) {
            return Err(Skip("the kernel has no Landlock, so only argv[0] is checked").into());
        }
        self.is_stopped(args(), &[], &["Permission denied"]).await
    }

    /// The latest result of an operation that ran.
    pub fn sample(&self) -> Option<&OperationResult> {
        self.outcomes.iter().map(|outcome| &outcome.result).rfind(|result| result.status == Status::Ok)
    }
}
