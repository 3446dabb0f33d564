//! What a trial has found, and what follows from it.

use packwise_gpu::Tuning;
use serde::{Deserialize, Serialize};

use super::protocol::{Accuracy, Baseline, Times};

/// Decoding is taken to be this share of a reply's time on the CPU, and prefill the rest.
const DECODE_SHARE: f64 = 2.0 / 3.0;
/// The GPU is faster if it takes less than this share of the CPU's time.
const MAX_TIME_RATIO: f64 = 0.9;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub(super) cpu: Option<Baseline>,
    /// The first is that of the basic kernels. Each later one adds a variant to the last that was kept.
    pub(super) attempts: Vec<Attempt>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Attempt {
    tuning: String,
    pub times: Option<Times>,
    pub accuracy: Option<Accuracy>,
    pub failure: Option<String>,
    pub is_kept: bool,
}

impl Attempt {
    pub fn new(tuning: Tuning) -> Self {
        Self { tuning: tuning.to_string(), ..Self::default() }
    }

    pub fn is_right(&self) -> bool {
        self.accuracy.is_some_and(|accuracy| accuracy.is_right)
    }

    fn is_wrong(&self) -> bool {
        self.accuracy.is_some_and(|accuracy| !accuracy.is_right)
    }
}

impl Verdict {
    fn best(&self) -> Option<&Attempt> {
        self.attempts.iter().rfind(|attempt| attempt.is_kept)
    }

    /// The fastest kernels that are right, if any are.
    pub(super) fn tuning(&self) -> Option<Tuning> {
        self.best()?.tuning.parse().ok()
    }

    pub(super) fn times(&self) -> Option<Times> {
        self.best()?.times
    }

    /// The best kernels' times over the CPU's.
    fn time_ratios(&self) -> Option<Times> {
        let (gpu, cpu) = (self.times()?, self.cpu?.times);
        Some(Times { prefill: gpu.prefill / cpu.prefill, decode: gpu.decode / cpu.decode })
    }

    pub(super) fn is_faster(&self) -> bool {
        let reply = |Times { prefill, decode }| DECODE_SHARE * decode + (1.0 - DECODE_SHARE) * prefill;
        self.time_ratios().is_some_and(|ratios| reply(ratios) < MAX_TIME_RATIO)
    }

    /// Why this adapter is used, or is not.
    pub(super) fn reason(&self, adapter: &str) -> String {
        let Some(Times { prefill, decode }) = self.time_ratios() else {
            return match self.attempts.first().and_then(|basic| basic.failure.as_ref()) {
                Some(cause) => format!("{adapter} failed its trial: {cause}"),
                None => format!("{adapter} gave wrong results in its trial"),
            };
        };
        let speeds =
            format!("{:.2} times the CPU's speed at decoding and {:.2} at prefill", 1.0 / decode, 1.0 / prefill);
        match self.is_faster() {
            true => format!("in its trial it was right, with {speeds}"),
            false => format!("{adapter} was right in its trial but no faster, with {speeds}"),
        }
    }

    /// A table's lines, with a row for the CPU and one for each attempt.
    pub(crate) fn table(&self, with_times: bool) -> Vec<String> {
        let row = |times: Option<Times>, error: Option<f32>, result: &str, kernels: &str| {
            let times = times.filter(|_| with_times);
            let [prefill, decode] = [times.map(|times| times.prefill), times.map(|times| times.decode)]
                .map(|seconds| seconds.map_or("-".to_owned(), |seconds| format!("{:.3}", 1e3 * seconds)));
            let error = error.map_or("-".to_owned(), |error| format!("{error:.1e}"));
            format!("{prefill:>10} {decode:>10} {error:>8}  {result:<9} {kernels}")
        };
        let mut lines =
            vec![format!("{:>10} {:>10} {:>8}  {:<9} kernels", "prefill ms", "decode ms", "error", "result")];
        lines.extend(self.cpu.map(|cpu| row(Some(cpu.times), Some(cpu.error), "", "the CPU's")));
        for attempt in &self.attempts {
            let (result, cause) = match &attempt.failure {
                Some(cause) => ("FAILED", format!(": {}", cause.split_whitespace().collect::<Vec<_>>().join(" "))),
                None if attempt.is_wrong() => ("WRONG", String::new()),
                None if attempt.is_kept => ("kept", String::new()),
                None => ("no faster", String::new()),
            };
            let error = attempt.accuracy.map(|accuracy| accuracy.error);
            lines.push(row(attempt.times, error, result, &(attempt.tuning.clone() + &cause)));
        }
        lines
    }
}
