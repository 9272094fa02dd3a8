//! Follows one operation to its end: passes its output on, and cancels it when this command is told to stop.

use std::io::ErrorKind;
use std::pin::pin;
use std::time::Duration;

use anyhow::Context;
use client::{Client, Error, Event, Outcome};
use protocol::wire::{Dispatch, ErrorCode, OpKey};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::spool::Spool;
use crate::cli::console::RawMode;
use crate::cli::service::note;

/// How long a cancelled operation may take to answer.
pub const CANCEL_PATIENCE: Duration = Duration::from_secs(30);
/// How long a reader may hold this command up once it has been told to stop.
const READER_PATIENCE: Duration = Duration::from_secs(2);

/// The command ends as if this signal had killed it.
#[derive(Debug, thiserror::Error)]
#[error("signal {0}")]
pub struct Signalled(pub i32);

pub struct Signals {
    listeners: Vec<(i32, Signal)>,
    received: Option<i32>,
}

impl Signals {
    /// A signal that the parent had ignored, as `nohup` does, stays ignored.
    pub fn listen() -> anyhow::Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        let ignores_hangup = mask.is_some_and(|mask| mask & (1 << (libc::SIGHUP - 1)) != 0);
        let wanted =
            [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT].into_iter().chain((!ignores_hangup).then_some(libc::SIGHUP));
        let listeners = wanted.map(|number| Ok((number, signal(SignalKind::from_raw(number))?)));
        Ok(Self { listeners: listeners.collect::<std::io::Result<_>>()?, received: None })
    }

    pub fn received(&self) -> Option<i32> {
        self.received
    }

    async fn next(&mut self) -> i32 {
        let arrived = std::future::poll_fn(|context| {
            let mut listeners = self.listeners.iter_mut();
            let ready =
                listeners.find_map(|(number, listener)| listener.poll_recv(context).is_ready().then_some(*number));
            ready.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        });
        let number = arrived.await;
        *self.received.get_or_insert(number)
    }

    /// Gives the job up at a signal.
    pub async fn unless<T>(&mut self, job: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        tokio::select! {
            biased;
            number = self.next() => Err(Signalled(number).into()),
            outcome = job => outcome,
        }
    }
}

/// A result of any status. At a signal it cancels and waits for the result; at a second one it leaves.
pub async fn cancelling_at_signal(
    client: &Client,
    dispatch: &Dispatch,
    running: impl Future<Output = anyhow::Result<Outcome>>,
    signals: &mut Signals,
) -> anyhow::Result<Outcome> {
    let mut running = pin!(running);
    let number = tokio::select! {
        outcome = &mut running => return outcome,
        number = signals.next() => number,
    };
    let cancelled = async {
        let key = dispatch.key();
        let (outcome, ()) = tokio::join!(running, cancel(client, &key));
        let never_began =
            |error: &anyhow::Error| error.downcast_ref().and_then(Error::code) == Some(&ErrorCode::Cancelled);
        outcome.map_err(|error| if never_began(&error) { Signalled(number).into() } else { error })
    };
    signals
        .unless(async { tokio::time::timeout(CANCEL_PATIENCE, cancelled).await.map_err(|_| Signalled(number))? })
        .await
}

pub async fn cancel(client: &Client, op: &OpKey) {
    if let Err(error) = client.cancel(op).await {
        note(format_args!("cannot cancel {}, so it may run until its deadline: {error}", op.id));
    }
}

pub async fn relay(client: &Client, dispatch: &Dispatch, spool: &mut Spool) -> anyhow::Result<Outcome> {
    let broken = spool.broken.clone();
    let relaying = async {
        let mut events = client.stream(dispatch).await?;
        // Not before, so that Ctrl-C still ends a wait for a turn.
        if dispatch.operation.exec().is_some_and(|args| args.terminal.is_some()) {
            spool.raw_mode = Some(RawMode::enter()?);
        }
        loop {
            match events.next().await.transpose().context("the stream ended without a result")? {
                Ok(Event::Output(stream, bytes)) => spool.push(stream, bytes),
                Ok(Event::Finished(outcome)) => return Ok(*outcome),
                Ok(_) => {}
                Err(error) => return Ok(error.into_outcome()?),
            }
        }
    };
    // Nobody reads any more, which would have ended the program too.
    let cancelling = async {
        broken.cancelled().await;
        cancel(client, &dispatch.key()).await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = relaying => outcome,
        never = cancelling => never,
    }
}

/// Waits for the reader, however long it takes, unless there is a signal.
pub async fn drain(spool: Spool, signals: &mut Signals) -> anyhow::Result<()> {
    let drained = async {
        spool.drain().await.map_err(|error| match error.kind() {
            ErrorKind::BrokenPipe => Signalled(libc::SIGPIPE).into(),
            _ => anyhow::Error::new(error).context("cannot pass the output on"),
        })
    };
    match signals.received() {
        Some(number) => tokio::time::timeout(READER_PATIENCE, drained).await.map_err(|_| Signalled(number))?,
        None => signals.unless(drained).await,
    }
}
