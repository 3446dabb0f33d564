//! The tuner on simulated machines, whose jobs advance a fake clock.

use std::cell::Cell;

use fastrand::Rng;
use packwise_gguf::TensorType;
use packwise_simd::matmul::{Kernel, Prefetch};

use super::*;

thread_local!(static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) });

/// A layer's products: their columns, rows and seconds at the best speed. Small ones are slower for their size.
const LAYER: [(usize, usize, f64); 4] =
    [(2048, 3072, 2e-4), (2048, 2048, 1.6e-4), (2048, 16384, 8e-4), (8192, 2048, 4e-4)];

struct Machine {
    tuner: Tuner,
    rng: Rng,
    /// How much the speed wanders, and jobs are interrupted.
    noise: f64,
    drift: f64,
}

impl Machine {
    fn new(seed: u64, noise: f64) -> Self {
        let tuner = Tuner { clock: Some(|| NOW.get()), ..Tuner::new(&IsaLevel::available()[1..]) };
        Self { tuner, rng: Rng::with_seed(seed), noise, drift: 1.0 }
    }

    /// Runs steps of 16 layers, where a configuration takes `slowness` times the best time. Returns the mean slowness.
    fn run(&mut self, steps: usize, tokens: usize, slowness: impl Fn(KernelConfig) -> f64) -> f64 {
        let (mut spent, mut least) = (0.0, 0.0);
        for &(columns, rows, seconds) in LAYER.iter().cycle().take(16 * LAYER.len() * steps) {
            let trial = self.tuner.begin(class(tokens), [columns, rows], columns * rows * tokens);
            self.drift = (self.drift + self.noise * (self.rng.f64() - 0.5) / 5.0).clamp(0.7, 1.3);
            let interruption = if self.rng.f64() < self.noise / 4.0 { 4e-3 } else { 0.0 };
            let taken = seconds * slowness(trial.config) * self.drift * (1.0 + self.noise * self.rng.f64());
            trial.run(|| NOW.set(NOW.get() + Duration::from_secs_f64(taken + interruption)));
            (spent, least) = (spent + seconds * slowness(trial.config), least + seconds);
            self.tuner.end(trial);
        }
        spent / least
    }
}

fn class(tokens: usize) -> JobClass {
    JobClass::matmul(TensorType::Q4_K, 2048, tokens)
}

fn penalty_unless(is_right: bool, slowness: f64) -> f64 {
    if is_right { 1.0 } else { slowness }
}

/// A processor on which the newest instruction set and the first prefetch pattern are both the wrong choice.
fn contrary(config: KernelConfig) -> f64 {
    penalty_unless(config.level == &IsaLevel::available()[1], 1.3)
        * penalty_unless(config.prefetch == Prefetch::NextSet { streams: 2 }, 1.25)
}

#[test]
fn the_fastest_config_is_found_within_a_few_tokens_and_then_costs_little() {
    let mut machine = Machine::new(0, 0.0);
    machine.run(8, 1, contrary);
    assert_eq!(contrary(machine.tuner.best(class(1))), 1.0);
    assert!(machine.run(2000, 1, contrary) < 1.005);
}

#[test]
fn drift_and_interruptions_do_not_leave_it_on_a_slow_config() {
    for seed in 0..20 {
        let mut machine = Machine::new(seed, 0.1);
        machine.run(16, 1, contrary);
        assert!(machine.run(1000, 1, contrary) < 1.03, "seed {seed}");
    }
}

#[test]
fn a_choice_is_revised_when_the_machine_changes() {
    let (mut machine, far) = (Machine::new(0, 0.05), Prefetch::Bands { distance: 2048 });
    machine.run(20, 1, contrary);
    machine.run(2000, 1, |config| penalty_unless(config.prefetch == far, 1.3));
    assert_eq!(machine.tuner.best(class(1)).prefetch, far);
}

#[test]
fn kernels_change_at_the_measured_number_of_tokens() {
    for last_small_batch in [2, 12] {
        let mut machine = Machine::new(0, 0.05);
        for tokens in 2..=16 {
            let right = if tokens <= last_small_batch { Kernel::SmallBatch } else { Kernel::Gemm };
            machine.run(4, tokens, |config| penalty_unless(config.kernel == right, 1.2));
            assert_eq!(machine.tuner.best(class(tokens)).kernel, right, "{tokens} tokens");
        }
    }
}

#[test]
fn printed_choices_pin_the_same_configs_and_stop_timing() {
    let (mut machine, mut pinned) = (Machine::new(0, 0.0), Machine::new(0, 0.0));
    for tokens in [1, 5, 300] {
        machine.run(8, tokens, contrary);
    }
    for other in [JobClass::attention(3), JobClass::attention(99), JobClass::matmul(TensorType::F16, 64, 7)] {
        machine.tuner.best(other);
    }
    pinned.tuner.pin(&machine.tuner.choices().join(",")).unwrap();
    assert_eq!(pinned.run(50, 1, |config| penalty_unless(contrary(config) > 1.0, 2.0)), 2.0);
    assert_eq!(pinned.tuner.choices(), machine.tuner.choices());
}

#[test]
fn a_wrong_entry_is_refused_with_its_reason() {
    let isa = IsaLevel::available()[1].name;
    for (entry, reason) in [
        ("fast".to_owned(), "form"),
        ("Q4_K/1=mmx:gemv:bands:512".to_owned(), "lacks"),
        (format!("Q9/1={isa}:gemv:bands:512"), "format"),
        (format!("Q4_K/17+={isa}:small-batch:bands:512"), "kernel"),
        (format!("F16/2={isa}:small-batch:bands:512"), "kernel"),
        ("Q4_K/2=portable:gemm:streams:1".to_owned(), "kernel"),
        (format!("Q4_K/2={isa}:gemm:bands:512"), "takes streams"),
        (format!("Q4_K/1={isa}:gemv:streams:3"), "must end"),
    ] {
        let message = Machine::new(0, 0.0).tuner.pin(&format!("off {entry}")).unwrap_err().to_string();
        assert!(message.contains(&entry) && message.contains(reason), "{message}");
    }
}
