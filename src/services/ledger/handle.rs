//! The gateway's way in: one thread that writes and one that reads. Writes that arrive together share a commit.

use std::sync::mpsc;

use protocol::wire::{ApiError, ErrorCode, OrgId};
use tokio::sync::oneshot;

use super::database::{Database, Location};

const BATCH_MAX: usize = 128;

/// Hands the answer over. It is called after the commit, and dropped if there is none.
type Reply = Box<dyn FnOnce()>;
type Work = Box<dyn FnOnce(&mut dyn Database) -> anyhow::Result<Reply> + Send>;
type Job = (Option<OrgId>, Work);

/// The ledger did not answer. The cause is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unavailable;

impl From<Unavailable> for ApiError {
    fn from(_: Unavailable) -> Self {
        Self::new(ErrorCode::LedgerUnavailable, "the ledger is unavailable, so nothing was dispatched; try again")
    }
}

pub struct Ledger {
    writer: mpsc::Sender<Job>,
    reader: mpsc::Sender<Job>,
}

impl Ledger {
    /// Makes the ledger if there is none. A PostgreSQL server that is away is tried again at each use.
    pub fn open(location: &Location) -> anyhow::Result<Self> {
        let is_made = match location.connect(true) {
            Ok(_) => true,
            Err(error) if matches!(location, Location::Postgres(_)) => {
                tracing::error!("{error:#}");
                false
            }
            Err(error) => return Err(error),
        };
        let start = |name: &str| {
            let (sender, jobs) = mpsc::channel();
            let location = location.clone();
            let serve = move || Session { location, is_made, database: None }.serve(&jobs);
            std::thread::Builder::new().name(name.to_owned()).spawn(serve).map(|_| sender)
        };
        Ok(Self { writer: start("ledger-writer")?, reader: start("ledger-reader")? })
    }

    /// Runs `work` in a transaction that holds `org`, and returns once that is on disk.
    pub async fn write<T: Send + 'static>(
        &self,
        org: OrgId,
        work: impl FnOnce(&mut dyn Database) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, Unavailable> {
        submit(&self.writer, Some(org), work).await
    }

    /// The same for what belongs to no org. An org of this name would only share the lock.
    pub async fn write_shared<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Database) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.write("gateways".parse().map_err(|_| Unavailable)?, work).await
    }

    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn Database) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, Unavailable> {
        submit(&self.reader, None, work).await
    }
}

async fn submit<T: Send + 'static>(
    thread: &mpsc::Sender<Job>,
    org: Option<OrgId>,
    work: impl FnOnce(&mut dyn Database) -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Unavailable> {
    let (sender, answer) = oneshot::channel();
    let work: Work = Box::new(move |database| {
        let value = work(database)?;
        Ok(Box::new(move || drop(sender.send(value))))
    });
    thread.send((org, work)).map_err(|_| Unavailable)?;
    answer.await.map_err(|_| Unavailable)
}

struct Session {
    location: Location,
    /// A ledger that vanishes is not made anew: an empty one would let every operation run again.
    is_made: bool,
    database: Option<Box<dyn Database>>,
}

impl Session {
    fn serve(mut self, jobs: &mpsc::Receiver<Job>) {
        while let Ok(first) = jobs.recv() {
            let batch: Vec<Job> = std::iter::once(first).chain(jobs.try_iter().take(BATCH_MAX - 1)).collect();
            if let Err(error) = self.run(batch) {
                tracing::error!("the ledger is unavailable: {error:#}");
            }
        }
    }

    /// After a failure the connection is dropped, which also rolls back.
    fn run(&mut self, batch: Vec<Job>) -> anyhow::Result<()> {
        let orgs: Vec<&OrgId> = batch.iter().filter_map(|(org, _)| org.as_ref()).collect();
        let writes = !orgs.is_empty();
        let start = |mut database: Box<dyn Database>| {
            if writes { database.begin(&orgs) } else { database.script("") }.map(|()| database)
        };
        // A server that restarted shows only now, before anything was asked of it.
        let mut database = match self.database.take().map(start) {
            Some(Ok(database)) => database,
            _ => start(self.location.connect(!self.is_made)?)?,
        };
        self.is_made = true;
        let replies: Vec<Reply> = batch.into_iter().map(|(_, work)| work(&mut *database)).collect::<Result<_, _>>()?;
        if writes {
            database.query("COMMIT", &[])?;
        }
        replies.into_iter().for_each(|reply| reply());
        self.database = Some(database);
        Ok(())
    }
}
