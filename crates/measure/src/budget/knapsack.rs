//! Picks one choice for each tensor, to minimize the total KL divergence within a size: a multiple-choice knapsack.

use packwise_gguf::TensorType;

/// The spare bytes are divided into this many units, and sizes are rounded up to whole units.
const SIZE_UNITS: u64 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub kind: TensorType,
    pub bytes: u64,
    pub kl: f64,
}

/// Each tensor's choices are in order of size, and the first of each together fit in `budget`.
pub(super) fn solve(tensors: &[Vec<Choice>], budget: u64) -> Vec<Choice> {
    let total = |pick: fn(&[Choice]) -> &Choice| tensors.iter().map(|choices| pick(choices).bytes).sum::<u64>();
    let spare =
        budget.min(2 * total(|choices| &choices[choices.len() - 1])).saturating_sub(total(|choices| &choices[0]));
    let unit = spare.div_ceil(SIZE_UNITS).max(1);
    let units = |choices: &[Choice], index: usize| (choices[index].bytes - choices[0].bytes).div_ceil(unit) as usize;

    // `min_kl[capacity]` is the least total divergence of the tensors so far within that many units.
    let mut capacity = (spare / unit) as usize;
    let (mut min_kl, mut picks) = (vec![0.0; capacity + 1], Vec::new());
    for choices in tensors {
        let (mut next, mut pick) = (vec![f64::INFINITY; capacity + 1], vec![0_u8; capacity + 1]);
        for (index, choice) in choices.iter().enumerate() {
            for (total, before) in (units(choices, index)..=capacity).zip(&min_kl) {
                if before + choice.kl < next[total] {
                    (next[total], pick[total]) = (before + choice.kl, index as u8);
                }
            }
        }
        min_kl = next;
        picks.push(pick);
    }
    let backwards = tensors.iter().zip(&picks).rev().map(|(choices, pick)| {
        let index = usize::from(pick[capacity]);
        capacity -= units(choices, index);
        choices[index]
    });
    let mut chosen: Vec<Choice> = backwards.collect();
    chosen.reverse();
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_matches_trying_every_combination() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let mut choice =
                |bytes| Choice { kind: TensorType::F32, bytes: bytes + random.u64(..50), kl: random.f64() };
            let tensors: Vec<Vec<Choice>> = (0..5).map(|_| [0, 50, 100].map(&mut choice).to_vec()).collect();
            let budget = random.u64(250..800);
            let totals =
                |chosen: Vec<Choice>| chosen.iter().fold((0, 0.0), |sum, one| (sum.0 + one.bytes, sum.1 + one.kl));
            let combination = |code: usize| (0..5).map(|at| tensors[at][code / 3_usize.pow(at as u32) % 3]).collect();
            let fitting = (0..243).map(combination).map(totals).filter(|total| total.0 <= budget);
            let best = fitting.map(|total| total.1).fold(f64::INFINITY, f64::min);
            let (bytes, kl) = totals(solve(&tensors, budget));
            assert!(bytes <= budget && kl == best, "{bytes} of {budget}, {kl} against {best}");
        }
    }
}
