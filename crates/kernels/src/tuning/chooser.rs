//! Finds the fastest of several plans from the times of real work.
//!
//! The best plan so far meets one challenger at a time. They take turns on jobs of the same shape, and each such pair
//! gives a ratio of times, so a machine's drift cancels out and one disturbed job decides nothing. When every
//! challenger has been tried, the chooser rests for long enough that the trials cost a small share of the time, and
//! then tries again. That corrects a choice made while the machine was busy or the file was still being read.

use std::collections::VecDeque;

use super::Plan;

/// A challenger that is still undecided after this many pairs must have won most of them.
const MOST_PAIRS: usize = 15;
const WINS_NEEDED: usize = 11;
/// After `.0` pairs or more, a challenger whose median ratio is above `.1` has lost.
const HOPELESS: [(usize, f64); 3] = [(2, 1.4), (4, 1.1), (8, 1.0)];
/// One that is this fast in each of its first pairs has won.
const OBVIOUS: (usize, f64) = (5, 0.9);
/// A rest lasts this many times as long as the trials before it lost, and at least this many seconds of work.
const REST_FACTOR: f64 = 200.0;
const SHORTEST_REST: f64 = 0.5;
/// Each round that changes nothing doubles the rest, up to this factor.
const MOST_PATIENCE: f64 = 16.0;
/// The most shapes that wait for the second half of a pair.
const OPEN_PAIRS: usize = 16;

/// What makes two jobs comparable.
pub(super) type Shape = [usize; 2];

/// The first half of a pair.
struct Half {
    shape: Shape,
    by_challenger: bool,
    seconds_per_work: f64,
}

pub(super) struct Chooser {
    best: Plan,
    /// The first is on trial.
    challengers: VecDeque<Plan>,
    /// Every plan that this round has queued.
    seen: Vec<Plan>,
    /// Those that lost by far. Their code is not tried again in this round with another prefetch pattern.
    outclassed: Vec<Plan>,
    halves: Vec<Half>,
    /// The challenger's time over the best plan's, for each pair.
    ratios: Vec<f64>,
    /// This round's trials: the seconds that they lost, and the work and seconds of the best plan in them.
    lost: f64,
    best_work: f64,
    best_seconds: f64,
    patience: f64,
    /// The work left until the next round.
    rest: f64,
}

impl Chooser {
    pub fn new(best: Plan) -> Self {
        Self {
            best,
            challengers: VecDeque::new(),
            seen: Vec::new(),
            outclassed: Vec::new(),
            halves: Vec::new(),
            ratios: Vec::new(),
            lost: 0.0,
            best_work: 0.0,
            best_seconds: 0.0,
            patience: 1.0,
            rest: 0.0,
        }
    }

    pub fn best(&self) -> Plan {
        self.best
    }

    /// The plan for a job, and whether its time is to be [recorded](Self::record). `rivals` gives the plans that
    /// differ from one in a single respect.
    pub fn next(&mut self, shape: Shape, work: f64, rivals: impl Fn(Plan) -> Vec<Plan>) -> (Plan, bool) {
        if self.challengers.is_empty() {
            self.rest -= work;
            if self.rest > 0.0 {
                return (self.best, false);
            }
            (self.seen, self.outclassed) = (vec![self.best], Vec::new());
            self.queue(rivals(self.best));
        }
        let Some(&challenger) = self.challengers.front() else {
            self.rest = f64::INFINITY;
            return (self.best, false);
        };
        // They also take turns to go first, in case every other job of a shape is slower.
        let is_challengers_turn = match self.halves.iter().find(|half| half.shape == shape) {
            Some(half) => !half.by_challenger,
            None => self.ratios.len() % 2 == 1,
        };
        (if is_challengers_turn { challenger } else { self.best }, true)
    }

    pub fn record(&mut self, plan: Plan, shape: Shape, work: f64, seconds: f64, rivals: impl Fn(Plan) -> Vec<Plan>) {
        let half = Half { shape, by_challenger: plan != self.best, seconds_per_work: seconds.max(1e-9) / work };
        let Some(earlier) = self.halves.iter().position(|half| half.shape == shape) else {
            if self.halves.len() == OPEN_PAIRS {
                self.halves.remove(0);
            }
            self.halves.push(half);
            return;
        };
        let earlier = self.halves.remove(earlier);
        let (challenger, best) = if half.by_challenger { (half, earlier) } else { (earlier, half) };
        let ratio = challenger.seconds_per_work / best.seconds_per_work;
        self.ratios.push(ratio);
        self.best_work += work;
        self.best_seconds += best.seconds_per_work * work;
        // A job that was interrupted says nothing of what trials cost.
        self.lost += best.seconds_per_work * work * (ratio - 1.0).clamp(0.0, 3.0);
        if let Some(has_won) = self.verdict() {
            self.end_trial(has_won, rivals);
        }
    }

    fn verdict(&mut self) -> Option<bool> {
        self.ratios.sort_by(f64::total_cmp);
        let (pairs, ratios) = (self.ratios.len(), &self.ratios);
        let median = ratios[(pairs - 1) / 2];
        if HOPELESS.iter().any(|&(least_pairs, ratio)| pairs >= least_pairs && median > ratio) {
            let loser = self.challengers[0];
            if median > HOPELESS[0].1 && !loser.has_code_of(self.best) {
                self.outclassed.push(loser);
            }
            return Some(false);
        }
        if pairs >= OBVIOUS.0 && ratios[pairs - 1] < OBVIOUS.1 {
            return Some(true);
        }
        (pairs == MOST_PAIRS).then(|| ratios[WINS_NEEDED - 1] < 1.0)
    }

    fn end_trial(&mut self, has_won: bool, rivals: impl Fn(Plan) -> Vec<Plan>) {
        self.ratios.clear();
        self.halves.clear();
        if let Some(challenger) = self.challengers.pop_front().filter(|_| has_won) {
            (self.best, self.patience) = (challenger, 1.0);
            self.queue(rivals(challenger));
        }
        if self.challengers.is_empty() {
            let seconds = (REST_FACTOR * self.lost).max(SHORTEST_REST) * self.patience;
            self.rest = seconds * self.best_work / self.best_seconds;
            self.patience = (2.0 * self.patience).min(MOST_PATIENCE);
            (self.lost, self.best_work, self.best_seconds) = (0.0, 0.0, 0.0);
        }
    }

    fn queue(&mut self, plans: Vec<Plan>) {
        for plan in plans {
            if !self.seen.contains(&plan) && !self.outclassed.iter().any(|&loser| loser.has_code_of(plan)) {
                self.seen.push(plan);
                self.challengers.push_back(plan);
            }
        }
    }
}
