//! Who is using each run right now, and who must wait or is refused.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::StoreError;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// An operation that is queued or running.
    Operation,
    /// An operation's claim on the state.
    StateOperation,
    /// A request that reads or edits the state. They take turns.
    StateRequest,
    /// A deletion or an expiry, until the index has recorded it.
    Removal,
}

#[derive(Default)]
pub struct Users {
    roles: Mutex<HashMap<String, Vec<Role>>>,
    left: Condvar,
}

/// A role in one run, until it is dropped.
pub struct Hold {
    users: Arc<Users>,
    pub(super) name: String,
    role: Role,
}

fn has(roles: &HashMap<String, Vec<Role>>, name: &str, role: Role) -> bool {
    roles.get(name).is_some_and(|held| held.contains(&role))
}

impl Users {
    /// Only a `StateRequest` ever waits here.
    pub fn enter(self: &Arc<Self>, name: &str, role: Role) -> Result<Hold, StoreError> {
        let mut roles = self.roles.lock();
        if role == Role::StateRequest {
            self.left.wait_while(&mut roles, |roles| has(roles, name, role));
        }
        if role == Role::Removal && has(&roles, name, Role::Operation) {
            return Err(StoreError::Busy(
                "an operation of the run is queued or running; wait for it, or cancel it".into(),
            ));
        }
        if role != Role::Operation && has(&roles, name, Role::StateOperation) {
            return Err(StoreError::Busy("the run's state is in use; wait for the operation that holds it".into()));
        }
        roles.entry(name.to_owned()).or_default().push(role);
        Ok(Hold { users: self.clone(), name: name.to_owned(), role })
    }
}

impl Hold {
    /// Waits for those who had `role` before this hold shut it out.
    pub(super) fn outlast(&self, role: Role) {
        self.users.left.wait_while(&mut self.users.roles.lock(), |roles| has(roles, &self.name, role));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut roles = self.users.roles.lock();
        let Some(held) = roles.get_mut(&self.name) else { return };
        held.iter().position(|role| *role == self.role).map(|position| held.swap_remove(position));
        if held.is_empty() {
            roles.remove(&self.name);
        }
        self.users.left.notify_all();
    }
}
