//! Chooses a token's experts, and their weights. Of equal scores the earlier wins.

use std::borrow::Cow;

use packwise_arch::blueprint::{ExpertGroups, Routing};
use packwise_kernels::Route;

/// Fills `chosen`, best first. `scores` are one token's logits, or with sigmoid routing their sigmoids.
pub(super) fn route(routing: &Routing, bias: Option<&[f32]>, scores: &[f32], chosen: &mut [Route]) {
    let mut ranked = Cow::from(scores);
    if let Some(bias) = bias {
        ranked.to_mut().iter_mut().zip(bias).for_each(|(score, bias)| *score += bias);
    }
    if let Some(groups) = routing.groups {
        drop_other_groups(groups, if routing.sigmoid { 2 } else { 1 }, ranked.to_mut());
    }
    top(&ranked, chosen);

    let best = chosen[0].weight;
    let weight = |score: f32| if routing.sigmoid { score } else { libm::expf(score - best) };
    let total: f32 = match (routing.renormalize, routing.sigmoid) {
        // Every chosen sigmoid may have underflowed.
        (true, _) => chosen.iter().map(|route| weight(scores[route.expert])).sum::<f32>() + 1e-20,
        (false, false) => scores.iter().copied().map(weight).sum(),
        (false, true) => 1.0,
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
