//! What a caller can tell a running program: its standard input, its terminal's size, a signal.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use http::Method;
use protocol::routes;
use protocol::wire::{Control, Digest, ErrorCode, Hasher, OpId, OpKey, StdinOptions, TerminalSize};
use serde::de::IgnoredAny;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;

use super::Sandbox;
use crate::files::query;
use crate::retry::Repeat;
use crate::{Client, Error, to_json, typed};

/// The most that one request carries of a stream, and that is read ahead meanwhile.
pub(super) const BATCH_BYTES: usize = 1 << 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(600);

/// The input and the controls of a command, or of a one-shot operation. Clones can be used from any task.
#[derive(Clone)]
pub struct Input {
    client: Client,
    op: OpKey,
    /// `None` for a one-shot operation.
    command: Option<OpId>,
    /// Writes reach the program in the order in which they were made.
    turn: Arc<Mutex<()>>,
}

impl Client {
    /// For an operation with `open_stdin` or `terminal`. Its calls wait for the dispatch to arrive.
    pub fn input_of(&self, op: OpKey) -> Input {
        Input { client: self.clone(), op, command: None, turn: Arc::default() }
    }
}

impl Sandbox {
    /// For a command whose output is read elsewhere, or not at all.
    pub fn input_of(&self, id: OpId) -> Input {
        Input { command: Some(id), ..self.client().input_of(self.key().clone()) }
    }
}

impl Input {
    /// Returns once the program's pipe has taken them. If it reads no more, the code is `command_ended`.
    pub async fn write(&self, bytes: impl Into<Bytes>) -> Result<(), Error> {
        let _turn = self.turn.lock().await;
        self.post(bytes.into(), None, false).await
    }

    /// Ends the input. On a terminal, that is Ctrl-D.
    pub async fn close_stdin(&self) -> Result<(), Error> {
        let _turn = self.turn.lock().await;
        unless_ended(self.post(Bytes::new(), None, true).await)
    }

    /// Passes on all that `reader` gives, as it comes, and then its end. A program that stops reading is no error.
    pub async fn copy_from(&self, reader: impl AsyncRead) -> Result<(), Error> {
        unless_ended(self.feed(reader, None).await.map(drop))
    }

    pub async fn resize(&self, rows: u16, columns: u16) -> Result<(), Error> {
        self.control(|control| control.resize = Some(TerminalSize { rows, columns }), Repeat::Safe).await
    }

    /// Signals a command's process group. A one-shot operation takes none.
    pub async fn signal(&self, signal: i32) -> Result<(), Error> {
        self.control(|control| control.signal = Some(signal.cast_unsigned()), Repeat::Never).await
    }

    /// Kills the program with all that it started.
    pub async fn cancel(&self) -> Result<(), Error> {
        match self.command {
            Some(_) => self.control(|control| control.cancel = Some(true), Repeat::Safe).await,
            None => self.client.cancel(&self.op).await.map(drop),
        }
    }

    /// Sends the start of the input meanwhile, because the program may not read it until its output is read.
    pub(super) async fn write_first(self, bytes: Bytes, close: bool) {
        let turn = self.turn.clone().lock_owned().await;
        tokio::spawn(async move {
            if unless_ended(self.post(bytes, Some(0), close).await).is_err() {
                let _ = self.cancel().await;
            }
            drop(turn);
        });
    }

    /// Gives the hash of what was sent. Only a program's one writer knows the `offset`, which makes a retry safe.
    /// If `reader` fails the input stays open, so that the program does not take a part for the whole.
    pub(super) async fn feed(&self, reader: impl AsyncRead, mut offset: Option<u64>) -> Result<Digest, Error> {
        let (mut batches, mut ahead) = tokio::io::duplex(BATCH_BYTES);
        let reading = async {
            let mut reader = std::pin::pin!(tokio::io::BufReader::with_capacity(BATCH_BYTES / 4, reader));
            tokio::io::copy_buf(&mut reader, &mut ahead).await?;
            Ok::<_, Error>(ahead.shutdown().await?)
        };
        let sending = async {
            let mut hasher = Hasher::default();
            loop {
                let mut batch = BytesMut::with_capacity(BATCH_BYTES);
                let length = batches.read_buf(&mut batch).await?;
                hasher.update(&batch);
                let _turn = self.turn.lock().await;
                self.post(batch.freeze(), offset, length == 0).await?;
                if length == 0 {
                    return Ok(hasher.finish());
                }
                offset = offset.map(|offset| offset + length as u64);
            }
        };
        Ok(tokio::try_join!(reading, sending)?.1)
    }

    async fn post(&self, bytes: Bytes, offset: Option<u64>, close: bool) -> Result<(), Error> {
        let mut options = StdinOptions::default();
        (options.offset, options.close) = (offset, close.then_some(true));
        let route = self.route(routes::COMMAND_STDIN, routes::OP_STDIN) + &query(options);
        self.deliver(&route, bytes, if offset.is_some() { Repeat::Safe } else { Repeat::Never }).await
    }

    async fn control(&self, fill: impl FnOnce(&mut Control), repeat: Repeat) -> Result<(), Error> {
        let mut control = Control::default();
        fill(&mut control);
        self.deliver(&self.route(routes::COMMAND_CONTROL, routes::OP_CONTROL), to_json(&control).into(), repeat).await
    }

    async fn deliver(&self, route: &str, body: Bytes, repeat: Repeat) -> Result<(), Error> {
        let began = Instant::now();
        loop {
            let may_arrive = self.command.is_none() && began.elapsed() < ARRIVAL_TIMEOUT;
            match self.client.ask(Method::POST, route, body.clone(), repeat).await {
                Err(error) if may_arrive && error.code() == Some(&ErrorCode::NotFound) => {}
                answer => return typed::<IgnoredAny>(answer?).await.map(drop),
            }
            tokio::time::sleep(began.elapsed().clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    fn route(&self, of_command: &str, of_op: &str) -> String {
        match &self.command {
            Some(command) => routes::of_command(of_command, &self.op, command),
            None => routes::of_op(of_op, &self.op),
        }
    }
}

pub(super) fn unless_ended(sent: Result<(), Error>) -> Result<(), Error> {
    sent.or_else(|error| if error.code() == Some(&ErrorCode::CommandEnded) { Ok(()) } else { Err(error) })
}
