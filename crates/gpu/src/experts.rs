//! Routing tokens to experts, without the host ever seeing a score.

use crate::kernel::{Kernel, lanes, parameters};
use crate::matrix::MATVEC_ROWS;
use crate::memory::or_none;
use crate::{Buffer, Error, Gpu, Result, Rows};

/// The routing kernel has a lane for each of a token's experts.
const MOST_USED: usize = 64;

#[derive(Clone, Copy)]
pub struct Router<'a> {
    pub used: usize,
    /// Whether the chosen experts' weights are scaled to sum to one.
    pub renormalize: bool,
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
    pub(crate) queues: Buffer,
    weights: Buffer,
}

impl Router<'_> {
    pub fn check(used: usize) -> Result<()> {
        let too_many = || Error::UnsupportedShape(format!("at most {MOST_USED} experts for a token, not {used}"));
        (used <= MOST_USED).then_some(()).ok_or_else(too_many)
    }
}

impl Routes {
    /// Whether experts have enough tokens each for the tiled kernel, which takes routes sorted by expert.
    pub(crate) fn are_queued(&self) -> bool {
        self.tokens * self.used > MATVEC_ROWS * self.experts
    }
}

impl Gpu {
    pub fn route(&mut self, router: Router, scores: &Rows, routes: &mut Routes) {
        let (Router { used, renormalize, scales }, tokens, experts) = (router, scores.count, scores.width);
        (routes.tokens, routes.used, routes.experts) = (tokens, used, experts);
        self.reserve(&mut routes.chosen, 4 * tokens * used);
        self.reserve(&mut routes.weights, 4 * tokens * used);
        let (inputs, outputs) = ([&scores.buffer, or_none(scales)], [&routes.chosen, &routes.weights]);
        let parameters = parameters![tokens, experts, used, renormalize, scales.is_some()];
        self.dispatch(Kernel::Route, &inputs, &outputs, parameters, [tokens, 1]);
        if routes.are_queued() {
            self.reserve(&mut routes.queues, 4 * experts * (tokens + 1));
            let parameters = parameters![tokens, experts, used];
            self.dispatch(Kernel::Queue, &[&routes.chosen], &[&routes.queues], parameters, lanes(experts));
        }
    }

    /// Sums each token's weighted rows of `results`, which has one for each route.
    pub fn blend(&mut self, routes: &Routes, results: &Rows, output: &mut Rows) {
        self.shape(output, routes.tokens, results.width);
        let (inputs, parameters) =
            ([&results.buffer, &routes.weights], parameters![output.len(), output.width, routes.used]);
        self.dispatch(Kernel::Blend, &inputs, &[&output.buffer], parameters, lanes(output.len()));
    }

    /// Each route's expert.
    pub fn read_routes(&mut self, routes: &Routes) -> Result<Vec<u32>> {
        let mut experts = Vec::new();
        self.read_words(&routes.chosen, routes.tokens * routes.used, &mut experts).map(|()| experts)
    }
}
