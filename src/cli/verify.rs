//! `verify`: checks saved evidence.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use policy::manifest::Manifest;
use protocol::verify::{
    self, Chain, Expected, ExpectedCommand, Opening, Pin, Received, Rejection, TrustedKeys, Verifier,
};
use protocol::wire::json::without_bom;
use protocol::wire::{Chunk, Digest, Dispatch, OperationResult, Receipt, Submitted};
use serde_json::Value;

use super::service::print;

#[derive(clap::Args)]
pub struct Args {
    /// The trusted keys: one or more in PEM, such as evidence.pub in a host's root
    #[arg(long, value_name = "FILE", required = true)]
    public_key: Vec<PathBuf>,
    /// The dispatch that the result must answer
    #[arg(long, value_name = "FILE")]
    dispatch: Option<PathBuf>,
    /// The manifest whose hash and limits it must have
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
    /// A hash that a field must have, such as bwrapHash=sha256:…; repeat it to accept several
    #[arg(long, value_name = "FIELD=HASH", value_parser = parse_pin)]
    pin: Vec<(Pin, Digest)>,
    /// Accept results of development mode
    #[arg(long)]
    development: bool,
    /// RESULT is the signed part alone, as a ledger keeps it
    #[arg(long)]
    signed_part: bool,
    /// The opening of the sandbox that a receipt is from
    #[arg(long, value_name = "FILE")]
    opening: Option<PathBuf>,
    /// A result, an opening, a receipt, a streamed answer, or a sandbox's whole chain; `-` is standard input
    result: PathBuf,
}

fn parse_pin(text: &str) -> Result<(Pin, Digest), String> {
    let (field, hash) = text.split_once('=').ok_or("must be FIELD=HASH")?;
    let pin = field.parse().map_err(|rule| format!("the field {rule}"))?;
    Ok((pin, hash.parse().map_err(|rule| format!("the hash {rule}"))?))
}

pub fn main(args: &Args) -> anyhow::Result<ExitCode> {
    let mut verifier = Verifier::new(read_keys(&args.public_key)?).development(args.development);
    if let Some(path) = &args.manifest {
        let manifest = Manifest::parse(&read(path)?).with_context(|| path.display().to_string())?;
        verifier = verifier.manifest(&manifest.written)?;
    }
    let verifier = args.pin.iter().cloned().fold(verifier, |verifier, (pin, hash)| verifier.pin(pin, hash));
    let dispatch = match &args.dispatch {
        Some(path) => Some(Dispatch::parse(&read(path)?).with_context(|| path.display().to_string())?),
        None => None,
    };
    let check = Check { verifier, dispatch, signed_part: args.signed_part };
    let opening = args.opening.as_deref().map(read).transpose()?;
    let error = match check.document(without_bom(&read(&args.result)?), opening.as_deref().map(without_bom)) {
        Ok(verdict) => return print(format!("verified: {verdict}\n")).map(|()| ExitCode::SUCCESS),
        Err(error) => error,
    };
    let Some(rejection) = error.downcast_ref::<Rejection>() else { return Err(error) };
    eprintln!("not verified ({}): {error:#}", rejection.rule.as_str());
    Ok(ExitCode::FAILURE)
}

pub(super) fn read_keys(files: &[PathBuf]) -> anyhow::Result<TrustedKeys> {
    let mut keys = TrustedKeys::default();
    for path in files {
        keys.extend(TrustedKeys::from_pem(read(path)?).with_context(|| path.display().to_string())?);
    }
    Ok(keys)
}

fn read(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = match path.to_str() {
        Some("-") => std::io::stdin().read_to_end(&mut bytes),
        _ => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.map(|_| bytes).with_context(|| format!("cannot read {}", path.display()))
}

struct Check {
    verifier: Verifier,
    dispatch: Option<Submitted>,
    signed_part: bool,
}

impl Check {
    /// Says what the document proves. It is taken for what it says it is, and then held to that kind's rules.
    fn document(&self, document: &[u8], opening: Option<&[u8]>) -> anyhow::Result<String> {
        let (first, rest) = first_line(document);
        let first = verify::parse(first).unwrap_or_default();
        if is_opening(&first) && !rest.trim_ascii().is_empty() {
            return self.chain(&first, rest);
        }
        let has_started = first.get("started").is_some();
        let (received, last) = take_chunks(if has_started { rest } else { document });
        let received = received.or(has_started.then(Received::default)).map(Received::finish);
        let answer = verify::parse(last)?;
        let is_carrier = answer.get("schemaVersion").is_none();
        let raw = answer.get("result").or(answer.get("receipt")).filter(|_| is_carrier).unwrap_or(&answer);
        if is_opening(raw) {
            let Opening { result, .. } = self.opening(raw)?;
            return Ok(format!("{} was opened {}; this says nothing of its end", name_of(&result), origin_of(&result)));
        }
        let opening = opening.map(|opening| self.opening(&verify::parse(opening)?)).transpose().context("--opening")?;
        if raw["kind"] == "command" {
            let opening = opening.context("a receipt is checked against its sandbox's opening; pass --opening FILE")?;
            let expected = ExpectedCommand { received: received.as_ref(), ..Default::default() };
            let Receipt { id, seq, status, .. } = self.receipt(&opening, raw, expected)?.receipt;
            let (sandbox, origin) = (name_of(&opening.result), origin_of(&opening.result));
            return Ok(format!("command {id}, number {seq} of {sandbox}, ended {} {origin}", status.as_str()));
        }
        let expected = received.as_ref().map_or(self.expected(), |received| self.expected().received(received));
        let result = self.result(raw, expected)?;
        opening.map(|opening| opening.check_result(&result)).transpose()?;
        let caveat = if result.extensions.contains_key("live") { "; its receipts were not checked" } else { "" };
        Ok(ending_of(&result) + caveat)
    }

    /// `rest` has the receipts and then the result, one a line.
    fn chain(&self, opening: &Value, rest: &[u8]) -> anyhow::Result<String> {
        let opening = self.opening(opening).context("line 1")?;
        let mut chain = Chain::new(&opening);
        let mut lines = (2..).zip(rest.trim_ascii().split(|&byte| byte == b'\n')).peekable();
        loop {
            let (number, line) = lines.next().context("the chain has no result, so receipts may be missing")?;
            let place = || format!("line {number}");
            let raw = verify::parse(line).with_context(place)?;
            if raw["kind"] == "command" {
                let receipt = self.receipt(&opening, &raw, ExpectedCommand::default());
                receipt.and_then(|receipt| chain.add(&receipt)).with_context(place)?;
                continue;
            }
            let result = self.result(&raw, self.expected()).with_context(place)?;
            chain.close(&result).with_context(place)?;
            ensure!(lines.peek().is_none(), "the chain goes on after its result, on line {number}");
            let is_whole = opening.check_result(&result)?.is_some();
            ensure!(is_whole, "the result binds no receipts, as after a crash, so some may be missing");
            return Ok(format!("{}, with all of its {} command(s)", ending_of(&result), chain.verified()));
        }
    }

    fn expected(&self) -> Expected<'_> {
        self.dispatch.as_ref().map(Expected::dispatch).unwrap_or_default()
    }

    fn result(&self, raw: &Value, expected: Expected<'_>) -> Result<OperationResult, Rejection> {
        let verify = if self.signed_part { Verifier::verify_signed_part } else { Verifier::verify };
        verify(&self.verifier, raw, expected)
    }

    fn opening(&self, raw: &Value) -> Result<Opening, Rejection> {
        let verify = if self.signed_part { Verifier::verify_opening_signed_part } else { Verifier::verify_opening };
        verify(&self.verifier, raw, self.expected())
    }

    fn receipt(
        &self,
        opening: &Opening,
        raw: &Value,
        expected: ExpectedCommand<'_>,
    ) -> Result<verify::Linked, Rejection> {
        let verify = if self.signed_part { Opening::verify_receipt_signed_part } else { Opening::verify_receipt };
        verify(opening, raw, expected)
    }
}

fn is_opening(raw: &Value) -> bool {
    raw["extensions"]["live"]["state"] == "open"
}

fn name_of(result: &OperationResult) -> String {
    format!("{}/{}/{}", result.org_id, result.run_id, result.id)
}

fn origin_of(result: &OperationResult) -> String {
    format!("on {}, signed by {}", result.sandbox_backend, result.signature.key_id)
}

fn ending_of(result: &OperationResult) -> String {
    format!("{} ended {} {}", name_of(result), result.status.as_str(), origin_of(result))
}

fn first_line(document: &[u8]) -> (&[u8], &[u8]) {
    let document = document.trim_ascii_start();
    document.split_at(document.iter().position(|&byte| byte == b'\n').unwrap_or(document.len()))
}

/// Hashes the chunks that a streamed answer begins with, and returns what follows them.
fn take_chunks(mut document: &[u8]) -> (Option<Received>, &[u8]) {
    let mut received: Option<Received> = None;
    loop {
        let (line, rest) = first_line(document);
        let Ok(chunk) = serde_json::from_slice::<Chunk>(line) else { return (received, document) };
        let Some(bytes) = chunk.encoding.decode(&chunk.data) else { return (received, document) };
        received.get_or_insert_default().update(chunk.stream, &bytes);
        document = rest;
    }
}
