//! Checks the evidence in a ledger's events, which it is shown in order.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, ensure};
use protocol::verify::{Chain, Expected, ExpectedCommand, Linked, Opening, TrustedKeys, Verifier};
use protocol::wire::{OpKey, OperationResult};

use super::event::{Event, EventType, Subject};

pub struct EvidenceCheck {
    /// For production and for development.
    verifiers: [Verifier; 2],
    /// Each with the receipts that were recorded before their turn.
    open: HashMap<OpKey, (Opening, Chain, BTreeMap<u64, Linked>)>,
    pub signatures: u64,
}

impl EvidenceCheck {
    pub fn new(keys: &TrustedKeys) -> Self {
        let verifiers = [false, true].map(|development| Verifier::new(keys.clone()).development(development));
        Self { verifiers, open: HashMap::new(), signatures: 0 }
    }

    pub fn check(&mut self, Event { subject, outcome, .. }: &Event) -> anyhow::Result<()> {
        let Some(evidence) = &outcome.evidence else { return Ok(()) };
        let (verifier, key) = (&self.verifiers[usize::from(subject.development)], subject.key());
        let unverified = "its evidence does not verify";
        self.signatures += 1;
        match outcome.kind {
            EventType::Opened => {
                let opening = verifier.verify_opening_signed_part(evidence, Expected::default()).context(unverified)?;
                check_own(&opening.result, subject, true)?;
                let chain = Chain::new(&opening);
                ensure!(
                    self.open.insert(key, (opening, chain, BTreeMap::new())).is_none(),
                    "its sandbox was opened before"
                );
            }
            EventType::Receipt => {
                let (opening, chain, early) = self.open.get_mut(&key).context("its sandbox is not open")?;
                let linked = opening.verify_receipt_signed_part(evidence, ExpectedCommand::default());
                let linked = linked.context(unverified)?;
                let seq = linked.receipt.seq;
                ensure!(
                    seq > chain.verified() && early.insert(seq, linked).is_none(),
                    "its sandbox has a receipt {seq}"
                );
                while let Some(next) = early.remove(&(chain.verified() + 1)) {
                    chain.add(&next).context("it does not fit its sandbox's receipts")?;
                }
            }
            kind => {
                let result = verifier.verify_signed_part(evidence, Expected::default()).context(unverified)?;
                check_own(&result, subject, EventType::of(result.status) == kind)?;
                match self.open.remove(&key) {
                    Some((_, mut chain, early)) => early
                        .values()
                        .try_for_each(|receipt| chain.add(receipt))
                        .and_then(|()| chain.close(&result))
                        .context("it binds other receipts than the ledger has")?,
                    None => ensure!(!result.extensions.contains_key("live"), "its sandbox's opening is missing"),
                }
            }
        }
        Ok(())
    }
}

fn check_own(result: &OperationResult, subject: &Subject, has_its_type: bool) -> anyhow::Result<()> {
    ensure!(result.dispatch_hash == subject.dispatch_hash && has_its_type, "its evidence says something else");
    Ok(())
}
