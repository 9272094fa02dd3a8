//! `verify`: checks a saved result.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use policy::manifest::Manifest;
use protocol::verify::{self, Expected, Pin, Received, Rejection, TrustedKeys, Verifier};
use protocol::wire::{Chunk, Digest, Dispatch, OperationResult, Submitted};
use serde_json::Value;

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
    /// A result, a gateway's refusal that carries one, or a whole streamed answer; `-` is standard input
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
    match check(&verifier, &read(&args.result)?, dispatch.as_ref(), args.signed_part) {
        Ok(result) => {
            let OperationResult { org_id, run_id, id, status, sandbox_backend, signature, .. } = result;
            let (status, key) = (status.as_str(), signature.key_id);
            println!("verified: {org_id}/{run_id}/{id} ended {status} on {sandbox_backend}, signed by {key}");
            Ok(ExitCode::SUCCESS)
        }
        Err(rejection) => {
            eprintln!("not verified ({}): {rejection}", rejection.rule.as_str());
            Ok(ExitCode::FAILURE)
        }
    }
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

fn check(
    verifier: &Verifier,
    document: &[u8],
    dispatch: Option<&Submitted>,
    signed_part: bool,
) -> Result<OperationResult, Rejection> {
    let (received, last) = take_chunks(protocol::wire::json::without_bom(document));
    let received = received.map(Received::finish);
    let expected = dispatch.map(Expected::dispatch).unwrap_or_default();
    let expected = received.as_ref().map_or(expected, |received| expected.received(received));
    let answer = verify::parse(last)?;
    let is_carrier = answer.get("schemaVersion").is_none();
    let raw: &Value = answer.get("result").filter(|_| is_carrier).unwrap_or(&answer);
    if signed_part { verifier.verify_signed_part(raw, expected) } else { verifier.verify(raw, expected) }
}

/// Hashes the chunks that a streamed answer begins with, and returns what follows them.
fn take_chunks(mut document: &[u8]) -> (Option<Received>, &[u8]) {
    let mut received: Option<Received> = None;
    loop {
        let line = document.trim_ascii_start().split(|&byte| byte == b'\n').next().unwrap_or_default();
        let Ok(chunk) = serde_json::from_slice::<Chunk>(line) else { return (received, document) };
        let Some(bytes) = chunk.encoding.decode(&chunk.data) else { return (received, document) };
        received.get_or_insert_default().update(chunk.stream, &bytes);
        document = &document.trim_ascii_start()[line.len()..];
    }
}
