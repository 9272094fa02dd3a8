//! The pool of /30 networks. A lease has one holder at a time.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

/// Cloud metadata and DNS addresses lie in the default pool.
const NEVER_LEASED: [Ipv4Net; 2] = [
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 169, 0), 24),
    Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 170, 0), 24),
];
/// A link's name has four hex digits for the lease's number, so a larger pool is cut to this.
const WIDEST_PREFIX: u8 = 14;
pub const LEASE_PREFIX: u8 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub number: u16,
    pub network: Ipv4Net,
}

impl Lease {
    pub fn host(&self) -> Ipv4Addr {
        (self.network.addr().to_bits() + 1).into()
    }

    pub fn sandbox(&self) -> Ipv4Addr {
        (self.network.addr().to_bits() + 2).into()
    }
}

pub struct LeasePool {
    range: Ipv4Net,
    held: BTreeSet<u16>,
    /// Leases go round, so that the host's connection tracking has forgotten one by the time it returns.
    next: u32,
}

impl LeasePool {
    pub fn new(range: Ipv4Net) -> Self {
        let range = Ipv4Net::new_assert(range.network(), range.prefix_len().max(WIDEST_PREFIX));
        Self { range, held: BTreeSet::new(), next: 0 }
    }

    pub fn in_use(&self) -> usize {
        self.held.len()
    }

    /// The lease that `take` would give. `elsewhere` are networks that another supervisor holds.
    pub fn peek(&self, elsewhere: &[Ipv4Net]) -> Option<Lease> {
        let count = 1 << (LEASE_PREFIX - self.range.prefix_len());
        (0..count).map(|step| self.lease((self.next + step) % count)).find(|lease| {
            !self.held.contains(&lease.number)
                && !NEVER_LEASED.iter().chain(elsewhere).any(|network| overlap(*network, lease.network))
        })
    }

    pub fn take(&mut self, elsewhere: &[Ipv4Net]) -> Option<Lease> {
        let lease = self.peek(elsewhere)?;
        self.held.insert(lease.number);
        self.next = u32::from(lease.number) + 1;
        Some(lease)
    }

    pub fn give_back(&mut self, lease: Lease) {
        self.held.remove(&lease.number);
    }

    /// Whether `network` touches a part of the pool that could be leased now.
    pub fn is_disturbed_by(&self, network: Ipv4Net) -> bool {
        let inside_a_held_lease = || {
            let number = (network.addr().to_bits() - self.range.addr().to_bits()) / 4;
            self.held.contains(&(number as u16))
        };
        overlap(self.range, network)
            && !NEVER_LEASED.iter().any(|reserved| reserved.contains(&network))
            && !(network.prefix_len() >= LEASE_PREFIX && inside_a_held_lease())
    }

    fn lease(&self, number: u32) -> Lease {
        let first = self.range.addr().to_bits() + 4 * number;
        Lease { number: number as u16, network: Ipv4Net::new_assert(first.into(), LEASE_PREFIX) }
    }
}

fn overlap(one: Ipv4Net, other: Ipv4Net) -> bool {
    one.contains(&other) || other.contains(&one)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn net(text: &str) -> Ipv4Net {
        text.parse().unwrap()
    }

    #[test]
    fn the_default_pool_leaves_out_the_metadata_ranges() {
        let mut pool = LeasePool::new(net("169.254.128.0/17"));
        let leases: Vec<Lease> = std::iter::from_fn(|| pool.take(&[])).collect();
        assert_eq!(leases.len(), 8192 - 128);
        assert_eq!((leases[0].host(), leases[0].sandbox()), ([169, 254, 128, 1].into(), [169, 254, 128, 2].into()));
        assert!(leases.iter().all(|lease| ![169, 170].contains(&lease.host().octets()[2])));
    }

    #[test]
    fn a_wide_pool_has_a_distinct_number_for_each_lease() {
        let mut pool = LeasePool::new(net("10.0.0.0/8"));
        assert_eq!(std::iter::from_fn(|| pool.take(&[])).count(), 65_536);
    }

    #[test]
    fn only_what_could_be_leased_is_disturbed() {
        let mut pool = LeasePool::new(net("169.254.128.0/17"));
        pool.take(&[]);
        for harmless in ["10.0.0.0/8", "169.254.169.254/32", "169.254.170.0/24", "169.254.128.1/32", "169.254.128.0/30"]
        {
            assert!(!pool.is_disturbed_by(net(harmless)), "{harmless}");
        }
        for conflict in ["169.254.0.0/16", "169.254.128.0/29", "169.254.128.5/32", "169.254.255.0/24"] {
            assert!(pool.is_disturbed_by(net(conflict)), "{conflict}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn leases_never_overlap_and_none_is_lost(
            prefix in 26u8..=30,
            steps in prop::collection::vec(prop::option::weighted(0.4, any::<prop::sample::Index>()), 0..80),
        ) {
            let range = Ipv4Net::new_assert([169, 254, 200, 0].into(), prefix);
            let elsewhere = [net("169.254.200.4/30")];
            let capacity = (1 << (30 - prefix)) - usize::from(prefix < 30);
            let (mut pool, mut held) = (LeasePool::new(range), Vec::<Lease>::new());
            for step in steps {
                match step {
                    Some(index) if !held.is_empty() => pool.give_back(held.swap_remove(index.index(held.len()))),
                    _ => match pool.take(&elsewhere) {
                        Some(lease) => {
                            prop_assert!(range.contains(&lease.network) && lease.network != elsewhere[0]);
                            prop_assert!(held.iter().all(|other| !overlap(other.network, lease.network)));
                            held.push(lease);
                        }
                        None => prop_assert_eq!(held.len(), capacity),
                    },
                }
                prop_assert_eq!(pool.in_use(), held.len());
            }
        }
    }
}
