//! A sandbox's receipts follow one another without a gap, from its opening to its result.

use std::collections::BTreeMap;

use super::{Linked, Opening, Rejection, Rule};
use crate::wire::{Digest, OperationResult};

/// Another caller's commands leave gaps. Past this many, a receipt is let go, and must be added again in its turn.
const SPANS_MAX: usize = 1024;

/// Takes receipts in any order, and remembers only the ends of each unbroken span.
#[derive(Clone, Debug)]
pub struct Chain {
    opening: Opening,
    /// By their first `seq`. The opening counts as 0.
    spans: BTreeMap<u64, Span>,
    highest: u64,
}

#[derive(Clone, Debug)]
struct Span {
    /// What its first record names as the one before.
    previous: Digest,
    last: u64,
    link: Digest,
}

impl Chain {
    pub fn new(opening: &Opening) -> Self {
        let start = Span { previous: opening.link.clone(), last: 0, link: opening.link.clone() };
        Self { opening: opening.clone(), spans: [(0, start)].into(), highest: 0 }
    }

    /// The `seq` up to which no receipt is missing.
    pub fn verified(&self) -> u64 {
        self.spans[&0].last
    }

    /// A repeat changes nothing.
    pub fn add(&mut self, Linked { receipt, link }: &Linked) -> Result<(), Rejection> {
        Rule::Live.require(receipt.opening_link == self.opening.link, "openingLink", "is not this sandbox's")?;
        let seq = receipt.seq;
        let (&first, before) = self.spans.range(..=seq).next_back().expect("the opening comes before all");
        if seq <= before.last {
            let same =
                (seq != before.last || *link == before.link) && (seq != first || receipt.previous == before.previous);
            return Rule::Chain.require(same, "seq", format_args!("two receipts are number {seq}"));
        }
        let before = Some(before).filter(|before| before.last == seq - 1);
        let after = seq.checked_add(1).and_then(|next| self.spans.get_key_value(&next));
        let fits = before.is_none_or(|before| before.link == receipt.previous)
            && after.is_none_or(|(_, after)| after.previous == *link);
        Rule::Chain.require(fits, "previous", format_args!("receipt {seq} does not fit its neighbours"))?;
        self.highest = self.highest.max(seq);
        let (first, previous) = before.map_or((seq, &receipt.previous), |before| (first, &before.previous));
        let (last, link) = after.map_or((seq, link), |(_, after)| (after.last, &after.link));
        let (span, joined) =
            (Span { previous: previous.clone(), last, link: link.clone() }, after.map(|(&next, _)| next));
        if let Some(next) = joined {
            self.spans.remove(&next);
        }
        if first != seq || self.spans.len() < SPANS_MAX {
            self.spans.insert(first, span);
        }
        Ok(())
    }

    /// Whether a verified result binds receipts beyond [`Chain::verified`].
    pub fn lacks(&self, result: &OperationResult) -> bool {
        self.opening.check_result(result).is_ok_and(|bound| bound.is_some_and(|(count, _)| count > self.verified()))
    }

    /// Holds a verified result to bind exactly the receipts that were added. One that is not `ok` may bind none.
    pub fn close(&self, result: &OperationResult) -> Result<(), Rejection> {
        let Some((count, head)) = self.opening.check_result(result)? else { return Ok(()) };
        let (field, verified, highest) = ("extensions.live.receipts", self.verified(), self.highest);
        Rule::Chain.require(highest <= count, field, format_args!("is {count}, but there is a receipt {highest}"))?;
        Rule::Chain.require(
            verified == count,
            field,
            format_args!("is {count}, and receipt {} is missing", verified + 1),
        )?;
        Rule::Chain.require(self.spans[&0].link == head, "extensions.live.head", "is not the last record's link")
    }
}
