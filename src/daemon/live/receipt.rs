//! From how a command ended, and from the kernel's counters, to its receipt.

use nix::errno::Errno;
use policy::admission::{Admitted, Verdict};
use protocol::wire::{CommandRequest, Digest, LimitHit, RECEIPT_KIND, Reason, Receipt, SCHEMA_VERSION, Status, Usage};
use sandbox::command::{CommandEnded, End, Interruption, Overdue};
use sandbox::gate::{Exit, Stage};
use sandbox::host::cgroup::OutOfMemory;
use serde_json::{Map, json};

use crate::evidence::{Outcome, Subject, Witness};
use crate::operation::verdicts;

/// What a shell exits with after a child that was killed.
const KILLED_CHILD: i32 = 128 + libc::SIGKILL;
const NAME_MAX_CHARS: usize = 256;

/// The records of one sandbox so far.
pub struct Chain {
    pub opening_link: Digest,
    pub head: Digest,
    pub receipts: u64,
}

/// What a receipt repeats of its request.
pub struct Requested {
    pub request: CommandRequest,
    pub hash: Digest,
}

impl Chain {
    pub fn extend(
        &mut self,
        witness: &Witness,
        sandbox: &Subject,
        requested: &Requested,
        ended: CommandEnded,
        outcome: Outcome,
    ) -> Receipt {
        let Requested { request, hash } = requested;
        let CommandEnded { output, stdin: (stdin_bytes, stdin_hash), account, .. } = ended;
        let (reason, message) = outcome.verdict.map(|verdict| (verdict.reason, verdict.message)).unzip();
        let payload =
            Map::from_iter([("argv".to_owned(), json!(request.argv)), ("cwd".to_owned(), json!(request.cwd))]);
        let cuts = (output.cuts != [None, None]).then(|| json!({"stdout": output.cuts[0], "stderr": output.cuts[1]}));
        let [stdout, stderr] = output.delivered;
        self.receipts += 1;
        let mut receipt = Receipt {
            schema_version: SCHEMA_VERSION,
            kind: RECEIPT_KIND.to_owned(),
            org_id: sandbox.org_id.clone(),
            run_id: sandbox.run_id.clone(),
            sandbox_id: sandbox.id.clone(),
            id: request.id.clone(),
            seq: self.receipts,
            previous: self.head.clone(),
            opening_link: self.opening_link.clone(),
            request_hash: hash.clone(),
            status: reason.as_ref().map_or(Status::Ok, Reason::status),
            reason,
            exit_code: outcome.exit_code,
            signal: outcome.signal,
            started_at: humantime::format_rfc3339_millis(ended.started_at).to_string(),
            duration_ms: ended.duration.as_millis() as u64,
            usage: Usage {
                cpu_user_us: account.user.as_micros() as u64,
                cpu_system_us: account.system.as_micros() as u64,
                max_rss_bytes: Some(account.max_rss_bytes),
                ..Usage::default()
            },
            limits_hit: outcome.limits_hit.into_iter().collect(),
            truncated: output.is_over_cap,
            extensions: cuts.map(|cuts| ("cutAt".to_owned(), cuts)).into_iter().collect(),
            stdin_bytes,
            stdin_hash,
            stdout_bytes: stdout.written_bytes,
            stdout_hash: stdout.hash,
            stderr_bytes: stderr.written_bytes,
            stderr_hash: stderr.hash,
            details_hash: Digest::of_json(&json!({"message": message, "payload": payload})),
            message: None,
            payload: None,
            signature: witness.unsigned(),
        };
        (receipt.signature.value, self.head) = witness.seal(&receipt);
        Receipt { message, payload: Some(payload), ..receipt }
    }
}

pub fn judge(
    admitted: &Admitted,
    request: &CommandRequest,
    ended: &CommandEnded,
    interruption: Option<Interruption>,
) -> Outcome {
    let mut outcome = Outcome::default();
    match ended.end {
        End::Exited(Exit::Code(code)) => outcome.exit_code = Some(code),
        End::Exited(Exit::Signal(signal)) => outcome.signal = Some(signal),
        End::Overdue(_) => outcome.signal = Some(libc::SIGKILL),
        _ => {}
    }
    outcome.verdict = match &ended.end {
        End::Failed { stage, errno, .. } => Some(of_failure(admitted, request, *stage, *errno)),
        End::Overdue(Overdue::Deadline) => Some(Verdict::new(
            Reason::Timeout,
            format!("it ran for {} ms; raise timeoutMs", request.timeout_ms.unwrap_or(0)),
        )),
        End::Overdue(_) => interruption.map(Verdict::from),
        End::Broken(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|cause| cause.raw_os_error() == Some(libc::ENOSPC)) =>
        {
            Some(Verdict::new(Reason::HandlerFailed, "the sandbox has no terminal left; end a command that has one"))
        }
        End::Broken(error) => Some(verdicts::of_error(error, Reason::HandlerFailed)),
        _ => None,
    };
    outcome.limits_hit.extend(ended.output.is_over_cap.then_some(LimitHit::Stdio));
    judge_limits(admitted, ended, &mut outcome);
    outcome
}

/// The counters are the whole sandbox's, so a limit is blamed only by a command that ended as it would make it end.
fn judge_limits(admitted: &Admitted, ended: &CommandEnded, outcome: &mut Outcome) {
    let has_failed = matches!(ended.end, End::Exited(exit) if exit != Exit::Code(0));
    let was_killed = matches!(ended.end, End::Exited(Exit::Signal(libc::SIGKILL) | Exit::Code(KILLED_CHILD)));
    let mut hit = |limit, is_cause: bool, verdict| {
        outcome.limits_hit.insert(limit);
        if is_cause {
            outcome.note(verdict);
        }
    };
    match ended.refusals.killed_for_memory() {
        Some(OutOfMemory::Own) => hit(LimitHit::Memory, was_killed, verdicts::of_memory(&admitted.limits)),
        Some(OutOfMemory::Shared) => hit(LimitHit::Memory, was_killed, verdicts::of_host_memory()),
        None => {}
    }
    if ended.refusals.forks > 0 {
        hit(LimitHit::Pids, has_failed, verdicts::of_pids(&admitted.limits));
    }
    for (root, exhausted) in &ended.full_roots {
        let (limit, verdict) = verdicts::of_quota(*root, *exhausted);
        hit(limit, has_failed, verdict);
    }
}

fn of_failure(admitted: &Admitted, request: &CommandRequest, stage: Stage, errno: Errno) -> Verdict {
    let program: String = request.argv[0].chars().take(NAME_MAX_CHARS).collect();
    let (reason, message) = match (stage, errno) {
        (Stage::Exec, Errno::ENOENT | Errno::ENOTDIR) => {
            (Reason::ExecutableNotFound, format!("the sandbox has no program {program:?}, or lacks its interpreter"))
        }
        (Stage::Exec, Errno::EACCES) if admitted.kind.open => {
            (Reason::ExecutableNotAllowed, format!("{program:?} is not executable; `chmod +x` it"))
        }
        (Stage::Exec, Errno::EACCES) => (
            Reason::ExecutableNotAllowed,
            format!("{program:?} or its interpreter is not among the sandbox's allowed executables"),
        ),
        (Stage::Spawn, Errno::EAGAIN) => return verdicts::of_pids(&admitted.limits),
        (Stage::Spawn, Errno::ENOMEM) => return verdicts::of_memory(&admitted.limits),
        (Stage::Cwd, _) => (Reason::HandlerFailed, format!("cannot enter cwd: {}", errno.desc())),
        _ => (Reason::HandlerFailed, format!("cannot start {program:?}: {}", errno.desc())),
    };
    Verdict::new(reason, message)
}
