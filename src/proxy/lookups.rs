//! A look-up holds a thread until the resolver gives up, even after its operation has ended. These bounds keep one
//! domain whose name servers hang from taking the threads of all others.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// Of the runtime's 512 threads for blocking work.
const PER_DOMAIN_MAX: usize = 32;

#[derive(Default)]
pub struct Domains(Mutex<HashMap<String, Weak<Semaphore>>>);

impl Domains {
    /// The places that `name` shares with all names that end in the same two labels.
    pub fn places_for(&self, name: &str) -> Arc<Semaphore> {
        let domain = name.rmatch_indices('.').nth(1).map_or(name, |(dot, _)| &name[dot + 1..]);
        let mut busy = self.0.lock();
        busy.get(domain).and_then(Weak::upgrade).unwrap_or_else(|| {
            busy.retain(|_, places| places.strong_count() > 0);
            let places = Arc::new(Semaphore::new(PER_DOMAIN_MAX));
            busy.insert(domain.to_owned(), Arc::downgrade(&places));
            places
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_that_hangs_holds_up_only_itself() {
        let domains = Domains::default();
        let take = |name: &str| domains.places_for(name).try_acquire_owned().ok();
        let hung: Vec<_> =
            (0..2 * PER_DOMAIN_MAX).filter_map(|number| take(&format!("a.{number}.slow.test"))).collect();
        assert_eq!(hung.len(), PER_DOMAIN_MAX);
        assert!(take("slow.test").is_none() && take("quick.test").is_some());
        drop(hung);
        assert!(take("slow.test").is_some());
        assert_eq!(domains.0.lock().len(), 1);
    }
}
