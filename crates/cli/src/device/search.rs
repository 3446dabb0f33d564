//! The trial: checks the basic kernels, and then adds each variant that is faster and right.

use packwise_gpu::{Tuning, Variant};

use super::protocol::{Accuracy, Baseline, Failure, Times};
use super::verdict::{Attempt, Verdict};

/// A variant must take at most this share of the time without it, so that noise chooses nothing.
const MAX_TIME_RATIO: f64 = 0.97;
/// Mapped weights save memory, and are kept unless they cost more than this.
const MAX_MAPPED_TIME_RATIO: f64 = 1.05;
/// After this many variants have failed, no more are tried.
const MAX_FAILURES: usize = 3;

/// Runs a model's sample. After a failure it must be opened again.
pub(super) trait Examiner {
    /// The variants that the adapter can run, and the CPU's results.
    fn open(&mut self) -> Result<(Vec<Variant>, Baseline), Failure>;
    fn time(&mut self, tuning: Tuning) -> Result<Times, Failure>;
    fn check(&mut self, tuning: Tuning) -> Result<Accuracy, Failure>;
}

/// A variant that is no faster is checked only if `checks_all`. A failure that may pass gives no verdict.
pub(super) fn run(examiner: &mut impl Examiner, checks_all: bool) -> Result<Verdict, Failure> {
    let (mut verdict, mut basic) = (Verdict::default(), Attempt::new(Tuning::default()));
    let opened = examiner.open().and_then(|(variants, baseline)| {
        verdict.cpu = Some(baseline);
        measure(examiner, Tuning::default(), &mut basic, |_| true).map(|()| variants)
    });
    let variants = match opened {
        Ok(variants) => variants,
        Err(failure) if failure.is_lasting => {
            basic.failure = Some(failure.cause);
            Vec::new()
        }
        Err(failure) => return Err(failure),
    };
    basic.is_kept = basic.is_right();
    verdict.attempts.push(basic);

    let mut failures = 0;
    for variant in variants {
        let Some((best, best_times)) = verdict.tuning().zip(verdict.times()) else { break };
        let (tuning, is_better) = (best.with(variant), |times| is_better(variant, times, best_times));
        let mut attempt = Attempt::new(tuning);
        let outcome = measure(examiner, tuning, &mut attempt, |times| checks_all || is_better(times));
        attempt.is_kept = attempt.is_right() && attempt.times.is_some_and(is_better);
        attempt.failure = outcome.err().map(|failure| failure.cause);
        let has_failed = attempt.failure.is_some();
        verdict.attempts.push(attempt);
        failures += usize::from(has_failed);
        if has_failed && (failures == MAX_FAILURES || examiner.open().is_err()) {
            break;
        }
    }
    Ok(verdict)
}

fn measure(
    examiner: &mut impl Examiner,
    tuning: Tuning,
    attempt: &mut Attempt,
    is_worth_checking: impl Fn(Times) -> bool,
) -> Result<(), Failure> {
    if is_worth_checking(*attempt.times.insert(examiner.time(tuning)?)) {
        attempt.accuracy = Some(examiner.check(tuning)?);
    }
    Ok(())
}

fn is_better(variant: Variant, times: Times, best: Times) -> bool {
    let ratio = if variant.is_for_prefill() { times.prefill / best.prefill } else { times.decode / best.decode };
    ratio <= if variant == Variant::Mapped { MAX_MAPPED_TIME_RATIO } else { MAX_TIME_RATIO }
}

#[cfg(test)]
mod tests {
    use Variant::*;

    use super::*;

    /// A GPU whose variants each multiply the time of their phase by a factor.
    #[derive(Default)]
    struct Fake {
        basic: (f64, f64),
        factors: Vec<(Variant, f64)>,
        is_wrong: Option<fn(Tuning) -> bool>,
        fails: Option<fn(Tuning) -> Option<Failure>>,
        is_open: bool,
        openings: usize,
        checks: usize,
    }

    impl Examiner for Fake {
        fn open(&mut self) -> Result<(Vec<Variant>, Baseline), Failure> {
            (self.is_open, self.openings) = (true, self.openings + 1);
            let baseline = Baseline { error: 0.01, times: Times { prefill: 1.0, decode: 1.0 } };
            Ok((self.factors.iter().map(|&(variant, _)| variant).collect(), baseline))
        }

        fn time(&mut self, tuning: Tuning) -> Result<Times, Failure> {
            assert!(self.is_open);
            if let Some(failure) = self.fails.and_then(|fails| fails(tuning)) {
                self.is_open = false;
                return Err(failure);
            }
            let factor = |is_for_prefill| -> f64 {
                let used = self.factors.iter().filter(|(variant, _)| tuning.has(*variant));
                used.filter(|(variant, _)| variant.is_for_prefill() == is_for_prefill).map(|pair| pair.1).product()
            };
            Ok(Times { prefill: self.basic.0 * factor(true), decode: self.basic.1 * factor(false) })
        }

        fn check(&mut self, tuning: Tuning) -> Result<Accuracy, Failure> {
            self.checks += 1;
            Ok(Accuracy { error: 0.01, is_right: !self.is_wrong.is_some_and(|is_wrong| is_wrong(tuning)) })
        }
    }

    fn fake(prefill: f64, decode: f64, factors: &[(Variant, f64)]) -> Fake {
        Fake { basic: (prefill, decode), factors: factors.to_vec(), ..Fake::default() }
    }

    fn verdict(fake: &mut Fake) -> Verdict {
        run(fake, false).ok().unwrap()
    }

    fn chosen(fake: &mut Fake) -> String {
        verdict(fake).tuning().unwrap().to_string()
    }

    #[test]
    fn the_gpu_must_be_clearly_faster_and_decoding_counts_most() {
        for (prefill, decode, is_faster) in [(0.1, 0.3, true), (0.95, 0.95, false), (0.1, 1.2, true), (0.1, 1.4, false)]
        {
            assert_eq!(verdict(&mut fake(prefill, decode, &[])).is_faster(), is_faster, "{prefill} {decode}");
        }
        assert!(verdict(&mut fake(1.0, 1.0, &[(Int8, 0.5)])).is_faster());
    }

    #[test]
    fn variants_that_are_faster_are_kept_and_only_those_are_checked() {
        let factors = [
            (Mapped, 1.02),
            (Subgroups, 0.8),
            (Int8, 0.99),
            (Lanes32, 0.9),
            (Lanes128, 0.7),
            (F16, 0.5),
            (Cooperative, 0.6),
        ];
        let mut gpu = fake(0.5, 0.5, &factors);
        assert_eq!(chosen(&mut gpu), "mapped,subgroups,lanes128,f16");
        assert_eq!(gpu.checks, 6);
        run(&mut gpu, true).ok().unwrap();
        assert_eq!(gpu.checks, 6 + 8);
    }

    #[test]
    fn a_wrong_variant_is_left_out_and_a_wrong_basic_kernel_rules_the_gpu_out() {
        let factors = [(Subgroups, 0.1), (Int8, 0.5)];
        assert_eq!(
            chosen(&mut Fake { is_wrong: Some(|tuning| tuning.has(Subgroups)), ..fake(0.5, 0.5, &factors) }),
            "int8"
        );
        let verdict = verdict(&mut Fake { is_wrong: Some(|tuning| !tuning.has(Int8)), ..fake(0.1, 0.1, &factors) });
        assert!(verdict.tuning().is_none() && !verdict.is_faster());
        assert_eq!(verdict.reason("X"), "X gave wrong results in its trial");
    }

    #[test]
    fn a_variant_that_crashes_is_left_out_and_the_others_are_tried_in_a_new_process() {
        let factors = [(Subgroups, 0.1), (Int8, 0.5), (Rows8, 0.5), (Lanes32, 0.5), (F16, 0.5)];
        let fails: fn(Tuning) -> _ = |tuning| tuning.has(Subgroups).then(|| Failure::lasting("crashed"));
        let mut gpu = Fake { fails: Some(fails), ..fake(0.5, 0.5, &factors) };
        assert_eq!((&chosen(&mut gpu)[..], gpu.openings), ("int8,rows8,lanes32,f16", 2));

        gpu.fails = Some(|tuning| (tuning != Tuning::default()).then(|| Failure::lasting("crashed")));
        assert_eq!(verdict(&mut gpu).attempts.len(), 1 + MAX_FAILURES);
    }

    #[test]
    fn only_a_lasting_failure_of_the_basic_kernels_is_a_verdict() {
        let mut gpu = Fake { fails: Some(|_| Some(Failure::lasting("it crashed"))), ..fake(0.1, 0.1, &[(Int8, 0.5)]) };
        assert_eq!(verdict(&mut gpu).reason("X"), "X failed its trial: it crashed");
        gpu.fails = Some(|_| Some(Failure::passing("out of memory")));
        assert!(run(&mut gpu, false).is_err());
    }
}
