//! How the pool's room is shared between kinds of sandbox.

/// One kind's stock.
#[derive(Clone, Copy, Debug)]
pub struct Level {
    pub parked: usize,
    pub wanted: usize,
}

/// What to do to the kind with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Build(usize),
    Discard(usize),
}

/// `levels` has the most recently used kind first.
pub fn next_step(room: usize, levels: &[Level]) -> Option<Step> {
    if let Some(index) = levels.iter().position(|level| level.parked > level.wanted) {
        return Some(Step::Discard(index));
    }
    let (shares, parked) = (share_out(room, levels), |index: &usize| levels[*index].parked);
    let emptiest = (0..levels.len()).filter(|index| parked(index) < shares[*index]).min_by_key(parked);
    let fullest = (0..levels.len()).filter(|index| parked(index) > shares[*index]).max_by_key(parked);
    let total: usize = levels.iter().map(|level| level.parked).sum();
    if total < room {
        return emptiest.map(Step::Build);
    }
    // Each use changes who gets the remainder. To follow that would cost a second build for each operation.
    let is_unfair =
        |full: &usize| emptiest.is_some_and(|empty| parked(&empty) == 0 || parked(full) > parked(&empty) + 1);
    fullest.filter(|full| total > room || is_unfair(full)).map(Step::Discard)
}

/// Deals `room` out one at a time, in order, to those that want more.
fn share_out(room: usize, levels: &[Level]) -> Vec<usize> {
    let mut shares = vec![0; levels.len()];
    let rounds = (0..room).flat_map(|round| (0..levels.len()).filter(move |index| levels[*index].wanted > round));
    rounds.take(room).for_each(|index| shares[index] += 1);
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    fn levels(pairs: &[(usize, usize)]) -> Vec<Level> {
        pairs.iter().map(|&(parked, wanted)| Level { parked, wanted }).collect()
    }

    /// Takes every step, and returns how many were builds.
    fn settle(room: usize, levels: &mut [Level]) -> usize {
        let mut builds = 0;
        for _ in 0..100 {
            match next_step(room, levels) {
                Some(Step::Build(index)) => (levels[index].parked, builds) = (levels[index].parked + 1, builds + 1),
                Some(Step::Discard(index)) => levels[index].parked -= 1,
                None => return builds,
            }
        }
        panic!("{levels:?} never settle");
    }

    #[test]
    fn room_is_shared_evenly_and_the_most_recent_kind_comes_first() {
        for (room, before, after) in [
            (8, &[(0, 8), (0, 1), (0, 8)][..], &[4, 1, 3][..]),
            (8, &[(0, 2), (3, 0), (0, 1)], &[2, 0, 1]),
            (8, &[(0, 8), (8, 8)], &[4, 4]),
            (1, &[(0, 1), (1, 8)], &[1, 0]),
            (0, &[(8, 8)], &[0]),
        ] {
            let mut levels = levels(before);
            settle(room, &mut levels);
            assert_eq!(levels.iter().map(|level| level.parked).collect::<Vec<_>>(), after);
        }
    }

    #[test]
    fn kinds_that_take_turns_cost_one_build_for_each_operation() {
        for kinds in 1..=8 {
            let mut levels = levels(&vec![(0, 8); kinds]);
            settle(8, &mut levels);
            for _ in 0..30 {
                levels.rotate_right(1);
                levels[0].parked -= 1;
                assert_eq!(settle(8, &mut levels), 1, "{levels:?}");
            }
        }
    }
}
