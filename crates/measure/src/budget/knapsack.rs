//! Picks one choice for each tensor, so that the total harm is least and the total size fits.

use packwise_gguf::TensorType;

/// Sizes are counted in this many parts of the room to spare, and rounded up.
const PARTS: u64 = 1 << 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    pub kind: TensorType,
    pub bytes: u64,
    pub harm: f64,
}

/// Each tensor's choices are in order of size, and the first of each together fit in `budget`.
pub(super) fn solve(tensors: &[Vec<Choice>], budget: u64) -> Vec<Choice> {
    let total = |pick: fn(&[Choice]) -> &Choice| tensors.iter().map(|choices| pick(choices).bytes).sum::<u64>();
    let spare =
        budget.min(2 * total(|choices| &choices[choices.len() - 1])).saturating_sub(total(|choices| &choices[0]));
    let unit = spare.div_ceil(PARTS).max(1);
    let parts = |choices: &[Choice], index: usize| (choices[index].bytes - choices[0].bytes).div_ceil(unit) as usize;

    // `least[room]` is the least harm that the tensors so far can do with that many parts.
    let mut room = (spare / unit) as usize;
    let (mut least, mut picks) = (vec![0.0; room + 1], Vec::new());
    for choices in tensors {
        let (mut next, mut pick) = (vec![f64::INFINITY; room + 1], vec![0_u8; room + 1]);
        for (index, choice) in choices.iter().enumerate() {
            for (total, before) in (parts(choices, index)..=room).zip(&least) {
                if before + choice.harm < next[total] {
                    (next[total], pick[total]) = (before + choice.harm, index as u8);
                }
            }
        }
        least = next;
        picks.push(pick);
    }
    let backwards = tensors.iter().zip(&picks).rev().map(|(choices, pick)| {
        let index = usize::from(pick[room]);
        room -= parts(choices, index);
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
                |bytes| Choice { kind: TensorType::F32, bytes: bytes + random.u64(..50), harm: random.f64() };
            let tensors: Vec<Vec<Choice>> = (0..5).map(|_| [0, 50, 100].map(&mut choice).to_vec()).collect();
            let budget = random.u64(250..800);
            let totals =
                |chosen: Vec<Choice>| chosen.iter().fold((0, 0.0), |sum, one| (sum.0 + one.bytes, sum.1 + one.harm));
            let combination = |code: usize| (0..5).map(|at| tensors[at][code / 3_usize.pow(at as u32) % 3]).collect();
            let fitting = (0..243).map(combination).map(totals).filter(|total| total.0 <= budget);
            let best = fitting.map(|total| total.1).fold(f64::INFINITY, f64::min);
            let (bytes, harm) = totals(solve(&tensors, budget));
            assert!(bytes <= budget && harm == best, "{bytes} of {budget}, {harm} against {best}");
        }
    }
}
