//! The daemon's part on a live sandbox's own thread: it takes commands, and signs and keeps what became of them.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use controls::faults::{Step, checkpoint};
use policy::admission::Verdict;
use policy::manifest::Handler;
use protocol::wire::{
    ApiError, DEFAULT_IDLE_MS, Digest, EndedBy, ErrorCode, Landlock, LiveEvidence, OnOutputCap, OpId, Operation, Reason,
};
use sandbox::command::{Command, CommandEnded, CommandHandle, Desk, Interruption, LiveCommand, Order, Output, Stdin};
use sandbox::gate::Go;
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;

use super::archive::{Archive, Archived};
use super::lines::{self, Lines, PipeWriter};
use super::receipt::{self, Chain, Requested};
use super::{Asked, LiveSandbox, Message, Place, RunningCommand};
use crate::disk_rations::DiskRation;
use crate::evidence::{Launched, Outcome, Subject};
use crate::operation::Job;
use crate::registry::Live;
use crate::spool::{Spool, SpoolFile, Writer};
use crate::{Daemon, to_json};

const RUNNING_MAX: usize = 128;

pub struct Clerk<'a> {
    daemon: &'a Daemon,
    live: &'a Live,
    job: &'a Job,
    sandbox: &'a LiveSandbox,
    place: &'a Place,
    subject: Subject,
    idle: Duration,
    /// The opening, and then each receipt, as the lines of the operation's spool.
    log: Writer,
    archive: Option<Archive>,
    chain: Option<Chain>,
    /// What only a sandbox that is being opened takes from one-shot operations.
    slots: Option<Box<dyn FnOnce() + 'a>>,
    /// What the opening will say.
    read_back: Option<Outcome>,
    ration: Option<Arc<DiskRation>>,
}

pub struct Ticket {
    requested: Requested,
    running: RunningCommand,
    pipe: Option<PipeWriter>,
    _permit: OwnedSemaphorePermit,
}

fn at_capacity(why: &str) -> ApiError {
    ApiError::new(ErrorCode::AtCapacity, why)
}

fn internal(error: impl std::fmt::Display) -> ApiError {
    tracing::error!(%error, "cannot serve a command");
    ApiError::new(ErrorCode::Internal, "the supervisor cannot serve the command; its log says why")
}

impl<'a> Clerk<'a> {
    /// `slots` is called once the sandbox is open.
    pub(crate) fn new(
        daemon: &'a Daemon,
        live: &'a Live,
        job: &'a Job,
        sandbox: &'a LiveSandbox,
        place: &'a Place,
        slots: impl FnOnce() + 'a,
    ) -> Self {
        let idle_ms =
            if let Operation::OpenSandbox(args) = &job.submitted.dispatch.operation { args.idle_ms } else { None };
        Self {
            daemon,
            live,
            job,
            place,
            sandbox,
            subject: Subject::of(&job.submitted),
            idle: Duration::from_millis(idle_ms.unwrap_or(DEFAULT_IDLE_MS).min(job.admitted.limits.timeout_ms)),
            log: daemon.results.writer(live, Arc::clone(&live.spool), Arc::clone(&live.handle)),
            archive: None,
            chain: None,
            slots: Some(Box::new(slots)),
            read_back: None,
            ration: None,
        }
    }

    pub fn prepare(&mut self, read_back: Outcome, ration: Option<Arc<DiskRation>>) {
        (self.read_back, self.ration) = (Some(read_back), ration);
    }

    /// What binds the chain into the final result, if the sandbox has opened.
    pub fn finish(self, ended_by: EndedBy) -> Option<LiveEvidence> {
        self.sandbox.end();
        let Chain { opening_link, head, receipts } = self.chain?;
        Some(LiveEvidence::Closed { ended_by, receipts, head, opening_link })
    }

    fn find(&self, id: &OpId) -> Result<Option<Archived>, ApiError> {
        if let Some(RunningCommand { hash, spool, .. }) = self.sandbox.shared.lock().running.get(id) {
            return Ok(Some(Archived { hash: hash.to_string(), answer: spool.clone() }));
        }
        self.archive.as_ref().map_or(Ok(None), |archive| archive.find(id).map_err(internal))
    }

    /// `None` if no command has had this id.
    fn answer_again(&self, id: &OpId, hash: Option<&Digest>) -> Result<Option<Lines>, ApiError> {
        let Some(earlier) = self.find(id)? else { return Ok(None) };
        if hash.is_some_and(|hash| hash.as_str() != earlier.hash) {
            let error = ApiError::invalid("id", "a different command in this sandbox has it; choose a new one");
            return Err(ApiError { code: ErrorCode::DuplicateId, ..error });
        }
        let gone = "the command has been run, and its output is not kept; the sandbox's receipts say how it ended";
        earlier
            .answer
            .map(|spool| Some(Lines::Kept(spool)))
            .ok_or_else(|| ApiError::new(ErrorCode::ResultExpired, gone))
    }

    fn admit(&self, request_bytes: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        let shared = self.sandbox.shared.lock();
        if shared.is_draining {
            Err(ApiError::new(ErrorCode::HostNotReady, "the supervisor is stopping"))
        } else if let Some(check) = self.daemon.readiness.unsafe_setting() {
            Err(ApiError::new(ErrorCode::HostNotReady, format!("the host has become NO_GO ({check})")))
        } else if shared.running.len() >= RUNNING_MAX {
            Err(at_capacity("the sandbox is running 128 commands; try again when one has ended"))
        } else if !self.log.budget.admits_more(&self.log.account) {
            Err(at_capacity("the org's kept output fills its share of the disk (admission.resultDiskBytes)"))
        } else {
            self.place.admit_command(request_bytes).ok_or_else(|| {
                at_capacity("the org is running all the commands that it may; try again when one has ended")
            })
        }
    }

    /// The order is `None` for a repeat.
    fn accept(&self, Asked { mut request, hash, memory }: Asked) -> Result<(Lines, Option<Order<Ticket>>), ApiError> {
        if let Some(lines) = self.answer_again(&request.id, Some(&hash))? {
            return Ok((lines, None));
        }
        let request_bytes = memory.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let (permit, handle) = (self.admit(request_bytes)?, Arc::new(CommandHandle::new().map_err(internal)?));
        let (lines, output, spool, pipe) = if request.piped == Some(true) {
            let (writer, reader) = lines::pipe(Arc::clone(&handle));
            (Lines::Piped(reader), Output::piped(Box::new(writer.clone())), None, Some(writer))
        } else {
            let (spool, most) = (Arc::<Spool>::default(), self.job.admitted.limits.stream_max_bytes);
            let writer = Box::new(self.daemon.results.writer(self.live, Arc::clone(&spool), Arc::clone(&handle)));
            let output =
                Output::new(request.output_max_bytes.unwrap_or(most).min(most), OnOutputCap::Truncate, Some(writer));
            (Lines::Kept(Arc::clone(&spool)), output, Some(spool), None)
        };
        let inline = request.stdin.take().unwrap_or_default();
        let inline = request.stdin_encoding.unwrap_or_default().decode(&inline).unwrap_or_default().into_owned();
        handle.count_inline_stdin(inline.len() as u64);
        let has_open_stdin = request.open_stdin == Some(true) || request.terminal.is_some();
        let command = Command {
            go: Go { cwd: request.cwd.clone().unwrap_or_default(), ..Go::new(Handler::ExecArgv, request.argv.clone()) },
            stdin: if has_open_stdin { Stdin::Open } else { Stdin::Bytes }(Cow::Owned(inline)),
            output,
            merges_streams: request.merge_streams == Some(true),
            terminal: request.terminal,
        };
        let timeout =
            request.timeout_ms.map(|asked| Duration::from_millis(asked.min(self.job.admitted.limits.timeout_ms)));
        let running = RunningCommand { hash: hash.clone(), handle: Arc::clone(&handle), spool, has_open_stdin };
        self.sandbox.shared.lock().running.insert(request.id.clone(), running.clone());
        self.ration.iter().for_each(|ration| ration.set_resting(false));
        let ticket = Ticket { requested: Requested { request, hash }, running, pipe, _permit: permit };
        Ok((lines, Some(Order::Run(Box::new(LiveCommand { command, handle, timeout }), ticket))))
    }

    fn archive(&mut self, Ticket { requested, running, .. }: &Ticket, seq: u64) -> anyhow::Result<()> {
        let archive = match &mut self.archive {
            Some(archive) => archive,
            none => none.insert(Archive::new(
                SpoolFile::fresh(&self.log.budget.folder, &self.log.account)?,
                &self.log.account,
            )?),
        };
        archive.add(&requested.request.id, &requested.hash, seq, running.spool.as_deref())
    }
}

impl Desk for Clerk<'_> {
    type Ticket = Ticket;

    fn opened(&mut self, landlock: &Landlock, at: SystemTime) -> anyhow::Result<()> {
        let mut outcome = self.read_back.take().context("nothing was read back")?;
        outcome.launched = outcome.launched.map(|launched| Launched { landlock: landlock.clone(), at, ..launched });
        outcome
            .extensions
            .insert("live".to_owned(), json!(LiveEvidence::Open { idle_ms: self.idle.as_millis() as u64 }));
        let (opening, link) = self.job.generation.witness.sign(&self.subject, outcome);
        let opening = to_json(&opening);
        self.log.write([&opening[..], b"\n"].concat());
        self.chain = Some(Chain { opening_link: link.clone(), head: link, receipts: 0 });
        self.ration.iter().for_each(|ration| ration.set_resting(true));
        self.sandbox.touch();
        self.sandbox.opening.send_replace(Some(opening));
        self.slots.take().into_iter().for_each(|give_back| give_back());
        Ok(())
    }

    fn next_order(&mut self) -> Option<Order<Ticket>> {
        let mut shared = self.sandbox.shared.lock();
        if shared.is_closing {
            return Some(Order::Close);
        } else if shared.is_draining && shared.running.is_empty() {
            self.live.interrupt(Interruption::Shutdown);
        }
        let (_, message) = shared.messages.pop_first()?;
        if !shared.messages.is_empty() {
            self.sandbox.handle.ring();
        }
        drop(shared);
        match message {
            Message::Run(asked, reply) => {
                let mut order = None;
                let _ = reply.send(self.accept(*asked).map(|(lines, new)| (lines, order = new).0));
                return order;
            }
            Message::Follow(id, reply) => {
                let unknown = || ApiError::new(ErrorCode::NotFound, "this sandbox has had no such command");
                let _ = reply.send(self.answer_again(&id, None).and_then(|lines| lines.ok_or_else(unknown)));
            }
            Message::Knows(id, reply) => drop(reply.send(self.find(&id).map(|found| found.is_some()))),
            Message::Freeze(work) => return Some(Order::Freeze(work)),
        }
        None
    }

    fn ended(&mut self, ticket: Ticket, ended: CommandEnded) -> anyhow::Result<()> {
        let Ticket { requested, running, pipe, .. } = &ticket;
        let mut outcome = receipt::judge(&self.job.admitted, &requested.request, &ended, running.handle.seal());
        if let Some(cause) = running.spool.as_ref().and_then(|spool| spool.refusal()) {
            outcome.note(Verdict::new(Reason::StoreFull, format!("its output could not be kept: {cause}")));
        }
        let chain = self.chain.as_mut().context("the sandbox is not open")?;
        let receipt = chain.extend(&self.job.generation.witness, &self.subject, requested, ended, outcome);
        let json = to_json(&receipt);
        self.log.write([&json[..], b"\n"].concat());
        {
            // Before its caller hears, whose next request may depend on it.
            let mut shared = self.sandbox.shared.lock();
            shared.running.remove(&requested.request.id);
            shared.used_at = Instant::now();
            if shared.running.is_empty() && shared.is_draining {
                self.sandbox.handle.ring();
            }
        }
        pipe.iter().for_each(|pipe| pipe.write(lines::receipt_line(&json)));
        running.spool.iter().for_each(|spool| spool.end(json.clone()));
        self.daemon.metrics.count_command(&receipt);
        let is_resting = self.sandbox.shared.lock().running.is_empty();
        self.ration.iter().for_each(|ration| ration.set_resting(is_resting));
        // An id that is not on record could run again, so the sandbox cannot go on without it.
        self.archive(&ticket, receipt.seq).and_then(|()| checkpoint(Step::Receipt)).context("cannot keep a command")
    }

    fn idle_at(&self) -> Instant {
        self.sandbox.shared.lock().used_at + self.idle
    }
}
