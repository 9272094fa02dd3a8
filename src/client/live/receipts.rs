//! A sandbox's receipts, each verified and put in its place in the chain.

use http::Method;
use protocol::routes;
use protocol::verify::{self, ExpectedCommand};
use protocol::wire::Receipt;
use serde_json::Value;

use super::Sandbox;
use crate::retry::Repeat;
use crate::transport::Lines;
use crate::{ANSWER_MAX_BYTES, Error, parsed};

/// Made by [`Sandbox::receipts`]. It holds one receipt at a time.
pub struct Receipts {
    sandbox: Sandbox,
    lines: Lines,
    last: u64,
}

impl Sandbox {
    /// The receipts so far whose `seq` is above `after`, in order. 0 gives all.
    pub async fn receipts(&self, after: u64) -> Result<Receipts, Error> {
        let route = format!("{}?after={after}", self.route(routes::RECEIPTS));
        let answer = self.client().ask(Method::GET, &route, Vec::new(), Repeat::Safe).await?;
        Ok(Receipts { sandbox: self.clone(), lines: Lines::new(answer.into_body(), ANSWER_MAX_BYTES), last: after })
    }

    pub(super) fn accept(&self, raw: &Value, expected: ExpectedCommand<'_>) -> Result<Receipt, Error> {
        let Some(evidence) = &self.shared.evidence else { return parsed(raw) };
        let linked = evidence.opening.verify_receipt(raw, expected).map_err(Error::Evidence)?;
        evidence.chain.lock().add(&linked).map_err(Error::Evidence)?;
        Ok(linked.receipt)
    }
}

impl Receipts {
    /// The next receipt, and its form as it arrived, which is the evidence.
    pub async fn next(&mut self) -> Result<Option<(Receipt, Value)>, Error> {
        let Some(line) = self.lines.next().await? else { return Ok(None) };
        let raw = verify::parse(&line).map_err(Error::Evidence)?;
        if raw.get("signature").is_none() && raw.get("error").is_some() {
            return Err(Error::Refused(parsed(&raw["error"])?));
        }
        let receipt = self.sandbox.accept(&raw, ExpectedCommand::default())?;
        if receipt.seq.checked_sub(1) != Some(self.last) {
            return Err(Error::Protocol(format!("receipt {} came after receipt {}", receipt.seq, self.last)));
        }
        self.last = receipt.seq;
        Ok(Some((receipt, raw)))
    }
}
