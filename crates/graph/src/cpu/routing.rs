//! Chooses a token's experts, and their weights. Of equal scores the earlier wins.

use std::borrow::Cow;

use packwise_arch::blueprint::{ExpertGroups, Routing, Scoring};
use packwise_kernels::Route;

/// What decides a token's experts.
pub(super) enum Choice<'a> {
    /// Its scores, with any bias.
    Best(Option<&'a [f32]>),
    /// Its row of a table.
    Listed(&'a [f32]),
}

/// Fills `chosen`. `scores` are one token's logits, after any sigmoid or softplus.
pub(super) fn route(routing: &Routing, choice: Choice, scores: &[f32], chosen: &mut [Route]) {
    let is_softmax = routing.scoring == Scoring::Softmax;
    let scores: Cow<[f32]> = match routing.scoring {
        Scoring::SqrtSoftplus => scores.iter().map(|score| score.sqrt()).collect(),
        Scoring::Softmax | Scoring::Sigmoid => scores.into(),
    };
    match choice {
        Choice::Best(bias) => {
            let mut ranked = Cow::from(&*scores);
            if let Some(bias) = bias {
                ranked.to_mut().iter_mut().zip(bias).for_each(|(score, bias)| *score += bias);
            }
            if let Some(groups) = routing.groups {
                drop_other_groups(groups, if is_softmax { 1 } else { 2 }, ranked.to_mut());
            }
            top(&ranked, chosen);
        }
        Choice::Listed(experts) => {
            for (route, expert) in chosen.iter_mut().zip(experts.iter().map(|bits| bits.to_bits() as usize)) {
                *route = Route { expert, weight: scores[expert] };
            }
        }
    }

    let best = chosen[0].weight;
    let weight = |score: f32| if is_softmax { libm::expf(score - best) } else { score };
    let total: f32 = match (routing.renormalize, is_softmax) {
        // Every chosen sigmoid may have underflowed.
        (true, _) => chosen.iter().map(|route| weight(scores[route.expert])).sum::<f32>() + 1e-20,
        (false, true) => scores.iter().copied().map(weight).sum(),
        (false, false) => 1.0,
    };
    chosen.iter_mut().for_each(|route| route.weight = weight(scores[route.expert]) / total * routing.scale);
}

/// Fills `best` with the highest scores and their indices, in descending order.
fn top(scores: &[f32], best: &mut [Route]) {
    let last = best.len() - 1;
    for (expert, &score) in scores.iter().enumerate() {
        if expert > last && best[last].weight >= score {
            continue;
        }
        let kept = expert.min(last);
        let rank = best[..kept].partition_point(|route| route.weight >= score);
        best.copy_within(rank..kept, rank + 1);
        best[rank] = Route { expert, weight: score };
    }
}

/// Leaves the scores of the best groups, each of which is judged by the sum of its `judged_by` highest.
fn drop_other_groups(groups: ExpertGroups, judged_by: usize, scores: &mut [f32]) {
    let size = scores.len() / groups.count;
    let merit = |group: &[f32]| {
        let best = &mut [Route::default(); 2][..judged_by];
        top(group, best);
        best.iter().map(|route| route.weight).sum()
    };
    let mut kept = vec![Route::default(); groups.used];
    top(&scores.chunks_exact(size).map(merit).collect::<Vec<f32>>(), &mut kept);
    for (index, group) in scores.chunks_exact_mut(size).enumerate() {
        if kept.iter().all(|kept| kept.expert != index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
}
