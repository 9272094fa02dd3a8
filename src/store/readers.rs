//! Keeps a blob on disk from its look-up until it is opened or linked, without ever making a reader wait.

use std::collections::BTreeSet;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub struct Readers {
    tickets: Mutex<Tickets>,
    returned: Condvar,
}

#[derive(Default)]
struct Tickets {
    last: u64,
    out: BTreeSet<u64>,
}

pub struct Reading<'a>(&'a Readers, u64);

impl Readers {
    pub fn enter(&self) -> Reading<'_> {
        let mut tickets = self.tickets.lock();
        let ticket = tickets.last + 1;
        tickets.last = ticket;
        tickets.out.insert(ticket);
        Reading(self, ticket)
    }

    /// Returns once all who might have seen the index as it was before now are done.
    pub fn outlast(&self) {
        let mut tickets = self.tickets.lock();
        let last = tickets.last;
        self.returned.wait_while(&mut tickets, |tickets| tickets.out.first().is_some_and(|oldest| *oldest <= last));
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        self.0.tickets.lock().out.remove(&self.1);
        self.0.returned.notify_all();
    }
}
