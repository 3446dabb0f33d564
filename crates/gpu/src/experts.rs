//! Mixture-of-experts (MoE) routing. The router's scores never leave the device.

use crate::kernel::{Kernel, lanes, parameters};
use crate::memory::or_placeholder;
use crate::{Activations, Buffer, Error, Gpu, Result};

/// The routing kernel has a lane for each of a token's experts, and for each group.
const MAX_EXPERTS_PER_TOKEN: usize = 64;
/// With more routes than this for an average expert, the GEMM is used.
const MAX_GEMV_ROUTES: usize = 4;

/// What a router's scores are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scoring {
    /// Logits for a softmax.
    Logits,
    Weights,
    SquaredWeights,
}

#[derive(Clone, Copy)]
pub struct Router<'a> {
    pub used: usize,
    pub scoring: Scoring,
    /// A table of the experts for each token id, and the tokens' ids. With these, the scores give only the weights.
    pub by_token: Option<[&'a Buffer; 2]>,
    /// Added to the scores for the choice, but not for the weights.
    pub bias: Option<&'a Buffer>,
    /// The number of groups of experts, and among how many of the best a token chooses.
    pub groups: Option<[usize; 2]>,
    /// Whether the chosen experts' weights are scaled to sum to one.
    pub renormalize: bool,
    /// A factor for all weights.
    pub scale: f32,
    /// A factor for each expert.
    pub scales: Option<&'a Buffer>,
}

/// `used` routes for each token, each an expert and a weight.
#[derive(Default)]
pub struct Routes {
    pub(crate) tokens: usize,
    pub(crate) used: usize,
    pub(crate) experts: usize,
    pub(crate) chosen: Buffer,
    pub(crate) groups: Buffer,
    weights: Buffer,
}

impl Router<'_> {
    pub fn check(used: usize, groups: usize) -> Result<()> {
        if used.max(groups) > MAX_EXPERTS_PER_TOKEN {
            let wanted = format!(
                "at most {MAX_EXPERTS_PER_TOKEN} experts for a token and groups of them, not {used} and {groups}"
            );
            return Err(Error::UnsupportedShape(wanted));
        }
        Ok(())
    }
}

impl Routes {
    /// Whether experts have enough tokens each for the GEMM, which takes routes sorted by expert.
    pub(crate) fn are_grouped(&self) -> bool {
        self.tokens * self.used > MAX_GEMV_ROUTES * self.experts
    }
}

impl Gpu {
    pub fn route(&mut self, router: Router, scores: &Activations, routes: &mut Routes) {
        let Router { used, scoring, by_token, bias, groups, renormalize, scale, scales } = router;
        let (tokens, experts, [groups, groups_used]) = (scores.count, scores.width, groups.unwrap_or([1, 1]));
        (routes.tokens, routes.used, routes.experts) = (tokens, used, experts);
        self.reserve(&mut routes.chosen, 4 * tokens * used);
        self.reserve(&mut routes.weights, 4 * tokens * used);
        let [table, token_ids] = by_token.unwrap_or([or_placeholder(None); 2]);
        let inputs = [&scores.buffer, or_placeholder(scales), or_placeholder(bias), table, token_ids];
        let outputs = [&routes.chosen, &routes.weights];
        let parameters = parameters![
            tokens,
            experts,
            used,
            renormalize,
            scales.is_some(),
            scoring != Scoring::Logits,
            scoring == Scoring::SquaredWeights,
            by_token.is_some(),
            bias.is_some(),
            groups,
            groups_used,
            scale
        ];
        self.dispatch(Kernel::MoeRoute, &inputs, &outputs, parameters, [tokens, 1]);
        if routes.are_grouped() {
            self.reserve(&mut routes.groups, 4 * experts * (tokens + 1));
            let parameters = parameters![tokens, experts, used];
            self.dispatch(Kernel::MoeGroup, &[&routes.chosen], &[&routes.groups], parameters, lanes(experts));
        }
    }

    /// Sums each token's weighted rows of `results`, which has one for each route.
    pub fn combine_experts(&mut self, routes: &Routes, results: &Activations, output: &mut Activations) {
        self.shape(output, routes.tokens, results.width);
        let (inputs, parameters) =
            ([&results.buffer, &routes.weights], parameters![output.len(), output.width, routes.used]);
        self.dispatch(Kernel::MoeCombine, &inputs, &[&output.buffer], parameters, lanes(output.len()));
    }

    /// Each route's expert.
    pub fn read_routes(&mut self, routes: &Routes) -> Result<Vec<u32>> {
        let mut experts = Vec::new();
        self.read_words(&routes.chosen, routes.tokens * routes.used, &mut experts).map(|()| experts)
    }
}
