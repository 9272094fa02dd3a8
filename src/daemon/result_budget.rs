//! How much of the disk one org's kept results may take.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::statvfs::statvfs;

/// Up to this much, an org is not held to the free space, which spares most operations the question.
const ALWAYS_ALLOWED_BYTES: u64 = 64 << 20;

pub struct ResultBudget {
    pub folder: PathBuf,
    pub org_max_bytes: u64,
}

impl ResultBudget {
    /// An org may hold no more than is still free, so however many orgs there are, each leaves room for the next.
    pub fn allows(&self, bytes: u64) -> bool {
        let free = || statvfs(&self.folder).map_or(0, |disk| disk.blocks_available() * disk.fragment_size());
        bytes <= self.org_max_bytes && (bytes <= ALWAYS_ALLOWED_BYTES || bytes <= free())
    }

    /// Half of the budget is left to the operations that are already admitted.
    pub fn admits_more(&self, account: &Account) -> bool {
        self.allows(2 * account.bytes())
    }
}

/// The sum of some charges.
#[derive(Default)]
pub struct Account(AtomicU64);

impl Account {
    pub fn bytes(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Bytes that count in an account until this is dropped.
pub struct Charge {
    account: Arc<Account>,
    bytes: AtomicU64,
}

impl Charge {
    pub fn new(account: &Arc<Account>, bytes: u64) -> Self {
        let charge = Self { account: Arc::clone(account), bytes: AtomicU64::new(0) };
        charge.add(bytes);
        charge
    }

    pub fn add(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.account.0.fetch_add(bytes, Ordering::Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.0.fetch_sub(*self.bytes.get_mut(), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_org_is_held_to_its_limit_and_to_the_free_space() {
        let budget = |org_max_bytes| ResultBudget { folder: std::env::temp_dir(), org_max_bytes };
        assert!(budget(100).allows(100) && !budget(100).allows(101));
        assert!(!budget(u64::MAX).allows(1 << 60));

        let account = Arc::default();
        let (half, more) = (Charge::new(&account, 50), Charge::new(&account, 1));
        assert!(!budget(100).admits_more(&account));
        drop(more);
        assert!(budget(100).admits_more(&account));
        drop(half);
        assert_eq!(account.bytes(), 0);
    }
}
