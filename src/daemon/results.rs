//! Keeps each operation's answer for ten minutes, also across a crash, so that a repeat gets it and runs nothing.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use config::Admission;
use policy::admission::Verdict;
use protocol::wire::{Reason, RunKey};
use sandbox::command::CommandHandle;

use super::journal::{self, End, Journal, Place};
use super::registry::{Beside, Known, Live, Registry};
use super::result_budget::{Account, Charge, ResultBudget};
use super::spool::{SPOOL_EXTENSION, Spool, SpoolFile, Writer, Written};
use super::to_json;
use crate::evidence::{Outcome, Subject, Witness};

pub struct Results {
    pub registry: Arc<Registry>,
    journal: Journal,
    budget: Arc<ResultBudget>,
    /// The answers that the disk refused.
    in_memory: Arc<Account>,
    memory_max_bytes: u64,
}

impl Results {
    /// Takes up what earlier daemons left in `folder`, and gives each operation that they did not end its result.
    pub fn open(folder: PathBuf, admission: &Admission, witness: &Witness) -> anyhow::Result<Self> {
        let budget = Arc::new(ResultBudget { folder, org_max_bytes: admission.result_disk_bytes });
        let (registry, folder) = (Arc::new(Registry::new(Arc::clone(&budget))), &budget.folder);
        let mut in_use = HashSet::new();
        let opened = Journal::open(folder, |subject, end, place, bytes| {
            let key = subject.key();
            let charge = || Charge::new(&registry.account(&key), end.filed_bytes);
            let file = end.spool.map(|number| SpoolFile::new(folder, number, charge()));
            in_use.extend(end.spool);
            let beside = Beside { file: file.filter(|file| file.path.exists()), unwritten: None };
            registry.finish(&key, &subject.dispatch_hash, (place, bytes), beside);
        });
        let (journal, cut_off) = opened.with_context(|| format!("cannot read {}", folder.display()))?;
        for number in journal::numbered::<u64>(folder, SPOOL_EXTENSION)? {
            if !in_use.contains(&number) {
                journal::remove(&SpoolFile::path_in(folder, number))?;
            }
        }
        let memory_max_bytes = admission.result_cache_bytes as u64;
        let results = Self { registry, journal, budget, in_memory: Arc::default(), memory_max_bytes };
        for subject in cut_off {
            tracing::warn!(org = %subject.org_id, run = %subject.run_id, id = %subject.id, "a crash cut an operation off");
            results.finish(&subject, &Arc::default(), to_json(&witness.sign(&subject, after_crash()).0));
        }
        results.expire();
        Ok(results)
    }

    /// Where the lines of an operation, or of a command in it, go. If the disk refuses them, `handle` is interrupted.
    pub fn writer(&self, live: &Live, spool: Arc<Spool>, handle: Arc<CommandHandle>) -> Writer {
        Writer { spool, handle, budget: Arc::clone(&self.budget), account: Arc::clone(&live.account) }
    }

    /// An operation may run only once this has succeeded.
    pub fn start(&self, subject: &Subject) -> Result<(), Verdict> {
        self.journal.start(subject, Instant::now()).map_err(|error| {
            Verdict::new(Reason::StoreFull, format!("nothing ran, since its start could not be recorded: {error}"))
        })
    }

    /// No caller sees a result before it is written, so no crash can put another in its place.
    pub fn finish(&self, subject: &Subject, spool: &Arc<Spool>, result: Bytes) {
        let (file, written) = (spool.file().cloned(), spool.written());
        let end = End {
            spool: file.as_ref().map(|file| file.number),
            filed_bytes: written.filed_bytes,
            tail_bytes: written.tail.len() as u64,
            result_bytes: result.len() as u64,
        };
        let (place, bytes) = self.journal.end(subject, end, [&written.tail, &result], Instant::now());
        drop(written);
        let charge = (!place.is_written()).then(|| Arc::new(Charge::new(&self.in_memory, end.body_bytes())));
        let charge = charge.filter(|_| self.in_memory.bytes() <= self.memory_max_bytes);
        let beside = Beside { file, unwritten: charge.map(|charge| (Arc::clone(spool), charge)) };
        self.registry.finish(&subject.key(), &subject.dispatch_hash, (place, bytes), beside);
        spool.end(result);
    }

    /// Reads a finished operation's answer back, if it is still whole. Its result passes through `count`.
    pub fn recall(
        &self,
        place: Place,
        beside: Beside,
        count: impl FnOnce(Bytes) -> Bytes,
    ) -> io::Result<Option<Arc<Spool>>> {
        if let Some((spool, _)) = beside.unwritten {
            return Ok(Some(spool));
        }
        let Some((End { filed_bytes, .. }, [tail, result])) = self.journal.read(place)? else { return Ok(None) };
        let file = match beside.file.map(|named| File::open(&named.path).map(|file| (file, named))).transpose() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            file => file?,
        };
        if file.as_ref().map_or(Ok(0), |(file, _)| file.metadata().map(|file| file.len()))? < filed_bytes {
            return Ok(None);
        }
        Ok(Some(Arc::new(Spool::finished(Written { filed_bytes, tail, result: Some(count(result.into())) }, file))))
    }

    /// Removes the results and the output of a run's finished operations. Their ids stay taken.
    pub fn erase(&self, run: &RunKey) -> io::Result<()> {
        for (print, known) in self.registry.results_of(run) {
            let Known::Finished(place, beside) = known else { continue };
            beside.file.iter().try_for_each(|file| journal::remove(&file.path))?;
            self.journal.erase(place)?;
            self.registry.note_erased(print);
        }
        Ok(())
    }

    /// Removes what is ten minutes old, and says how long it is until more will be.
    pub fn expire(&self) -> Duration {
        loop {
            let segment = match self.journal.drop_oldest(Instant::now()) {
                Ok(segment) => segment,
                Err(pause) => return pause,
            };
            for file in self.registry.forget(segment) {
                if let Err(error) = journal::remove(&file.path) {
                    tracing::error!(%error, "cannot remove {}", file.path.display());
                }
            }
        }
    }
}

/// All that is known of it is that it was about to start.
fn after_crash() -> Outcome {
    let message = "the supervisor died before it recorded this operation's end, so the program may have run in part \
                   or in full, and its output is lost; look at the run's files, and send the work again under a new id";
    let mut outcome = Outcome::unobserved(Verdict::new(Reason::SupervisorStopped, message));
    outcome.extensions.insert("endUnknown".to_owned(), true.into());
    outcome
}
