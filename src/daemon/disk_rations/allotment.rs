//! How much more one writable folder may take, and the arithmetic of sharing that out.

use std::io;

use disk::Quotas;
use policy::Root;
use policy::limits::Quota;
use store::Space;

/// A lowered limit allows one more file for this many bytes.
const FILE_BYTES: u64 = 4096;

pub struct Allotment {
    pub root: Root,
    project: u32,
    /// The profile's.
    quota: Quota,
    /// What the kernel enforces now.
    limit: Quota,
    used: Quota,
    /// The bytes that it may add: all that the quota allows after `measure`, and then less if there is no room.
    pub grant: u64,
    was_lowered: bool,
}

impl Allotment {
    pub fn new(root: Root, project: u32, quota: Quota) -> Self {
        Self { root, project, quota, limit: quota, used: Quota::default(), grant: quota.bytes, was_lowered: false }
    }

    pub fn quota_bytes(&self) -> u64 {
        self.quota.bytes
    }

    /// Empty files take room too.
    pub fn weight(&self, space: Space) -> u64 {
        self.used.bytes + self.used.files * space.file_bytes
    }

    /// Says whether it has grown.
    pub fn measure(&mut self, quotas: &Quotas) -> io::Result<bool> {
        let (record, before) = (quotas.read(self.project)?, self.used.bytes);
        self.used = Quota { bytes: record.used_bytes, files: record.used_files };
        self.grant = self.quota.bytes.saturating_sub(self.used.bytes);
        Ok(self.used.bytes > before)
    }

    fn granted_limit(&self) -> Quota {
        let bytes = self.used.bytes + self.grant;
        if bytes >= self.quota.bytes {
            return self.quota;
        }
        // To the kernel a limit of 0 is none.
        let files = (self.used.files + self.grant / FILE_BYTES).clamp(1, self.quota.files);
        Quota { bytes: bytes.max(FILE_BYTES), files }
    }

    pub fn is_raised(&self) -> bool {
        self.granted_limit().bytes > self.limit.bytes
    }

    pub fn is_lowered(&self) -> bool {
        self.limit != self.quota
    }

    pub fn apply(&mut self, quotas: &Quotas) -> io::Result<()> {
        let limit = self.granted_limit();
        if limit != self.limit {
            quotas.limit(self.project, limit)?;
            (self.limit, self.was_lowered) = (limit, true);
        }
        Ok(())
    }

    /// Gives it its whole quota back, and says whether what it was refused may have been within that.
    pub fn finish(&mut self, quotas: &Quotas) -> bool {
        let ended_lowered = self.is_lowered();
        if self.was_lowered
            && let Err(error) = self.measure(quotas).and_then(|_| self.apply(quotas))
        {
            tracing::warn!(%error, "cannot restore a quota");
        }
        let is_far = |used: u64, most: u64| used < most - most / 16;
        let ended_far = is_far(self.used.bytes, self.quota.bytes) && is_far(self.used.files, self.quota.files);
        ended_lowered || (self.was_lowered && ended_far)
    }
}

/// Gives each what it wants, up to one level for all.
pub fn divide_evenly(mut room: u64, mut wants: Vec<u64>) -> Vec<u64> {
    let mut smallest_first: Vec<_> = wants.iter_mut().collect();
    smallest_first.sort();
    let count = smallest_first.len();
    for (served, want) in smallest_first.into_iter().enumerate() {
        *want = (room / (count - served) as u64).min(*want);
        room -= *want;
    }
    wants
}

/// Lowers `wants` to fit. Half the room is divided evenly, and the rest fills the first ones, so that those can take
/// their whole quota in one call.
pub fn divide(room: u64, wants: Vec<&mut u64>) {
    let even = divide_evenly(room / 2, wants.iter().map(|want| **want).collect());
    let mut rest = room - even.iter().sum::<u64>();
    for (want, even) in wants.into_iter().zip(even) {
        let more = rest.min(*want - even);
        (*want, rest) = (even + more, rest - more);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_first_gets_its_whole_want_and_the_last_still_gets_some() {
        assert_eq!(divide_evenly(100, vec![90, 10, 90]), [45, 10, 45]);
        let mut wants = [100; 10];
        divide(200, wants.iter_mut().collect());
        assert_eq!(wants, [100, 20, 10, 10, 10, 10, 10, 10, 10, 10]);
    }

    proptest! {
        #[test]
        fn all_the_room_is_given_and_no_more(room in 0..5000u64, wants in prop::collection::vec(0..1000u64, 0..9)) {
            let mut grants = wants.clone();
            divide(room, grants.iter_mut().collect());
            prop_assert!(grants.iter().zip(&wants).all(|(grant, want)| grant <= want));
            prop_assert_eq!(grants.iter().sum::<u64>(), room.min(wants.iter().sum()));
        }
    }
}
