//! Chooses the next token from a row of logits.
//!
//! The steps come in transformers' order: logit bias and penalties, temperature, top-k, top-p, min-p. Sorting a
//! quarter of a million logits would cost as much as a small model's forward pass, so one scan selects the top k and
//! the later steps work on those candidates.

use std::collections::{HashMap, VecDeque};

use packwise_gguf::{Metadata, Value};

/// The steps of sampling in their order, by llama.cpp's names.
const STEPS: [&str; 5] = ["penalties", "temperature", "top_k", "top_p", "min_p"];
/// Steps of llama.cpp that do nothing until another setting turns them on.
const IDLE_STEPS: [&str; 4] = ["dry", "top_n_sigma", "typ_p", "xtc"];
/// Candidates less than e^-30 times as likely as the best are dropped: a million of them add up to only 1e-7.
const MIN_LOG_WEIGHT: f32 = -30.0;

/// Sampling parameters.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 is greedy decoding.
    pub temperature: f32,
    /// Keeps only this many tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens that together have this probability.
    pub top_p: f32,
    /// Drops tokens whose probability is below this fraction of the highest.
    pub min_p: f32,
    /// Divides the logit of each recent token, or multiplies it if it is negative.
    pub repetition_penalty: f32,
    /// How many of the latest tokens the repetition penalty applies to. Prompt tokens count.
    pub repeat_last_n: usize,
    /// Subtracted from a token's logit for each time that it was generated.
    pub frequency_penalty: f32,
    /// Subtracted from the logit of each token that was generated.
    pub presence_penalty: f32,
    /// The logit bias: token ids, each with a value to add to its logit.
    pub bias: Vec<(u32, f32)>,
    /// `None` takes a random seed.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.6,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repetition_penalty: 1.0,
            repeat_last_n: 64,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            bias: Vec::new(),
            seed: None,
        }
    }
}

impl Sampling {
    /// The defaults, overridden by the file's `general.sampling.*` keys. A key that is out of range or asks for a
    /// method that is not implemented is left out, and named in a warning through `tracing`.
    pub fn recommended(metadata: &Metadata) -> Self {
        let mut sampling = Self::default();
        for (key, value) in metadata.iter() {
            let Some(name) = key.strip_prefix("general.sampling.") else { continue };
            match sampling.with_setting(name, value) {
                Ok(changed) => sampling = changed,
                Err(problem) => tracing::warn!(
                    "the file's {} = {value} is not applied: {problem}; to make up for it, set the temperature, top-k, \
                     top-p, min-p or the penalties yourself",
                    key.escape_debug()
                ),
            }
        }
        sampling
    }

    /// These parameters with one of a file's settings, or why that cannot be applied.
    fn with_setting(&self, name: &str, value: &Value) -> Result<Self, String> {
        let text = if let Value::String(text) = value { text.as_str() } else { "" };
        let number = value.as_float().or_else(|| text.parse().ok()).filter(|number| !number.is_nan());
        let number = number.ok_or("it is not a number");
        let mut changed = self.clone();
        match name {
            "temp" => changed.temperature = number? as f32,
            // llama.cpp's -1 becomes 0, which keeps all tokens too.
            "top_k" => changed.top_k = number? as usize,
            "top_p" => changed.top_p = number? as f32,
            "min_p" => changed.min_p = number? as f32,
            "penalty_repeat" => changed.repetition_penalty = number? as f32,
            "penalty_last_n" => changed.repeat_last_n = if number? < 0.0 { usize::MAX } else { number? as usize },
            "sequence" if text.split(';').filter(|step| !IDLE_STEPS.contains(step)).eq(STEPS) => {}
            "sequence" => return Err(format!("the order of the steps is always {}", STEPS.join(";"))),
            // These do nothing without `xtc_probability` or `mirostat`.
            "xtc_threshold" | "mirostat_tau" | "mirostat_eta" => {}
            _ if number == Ok(0.0) => {}
            _ => return Err("packwise does not implement it".into()),
        }
        changed.check().map(|()| changed)
    }

    /// [`validate`](Self::validate), with the error as text.
    pub fn check(&self) -> Result<(), String> {
        self.validate().map_err(|error| error.to_string())
    }

    /// Fails on the first parameter that is out of its range.
    pub fn validate(&self) -> Result<(), SamplingError> {
        let settings = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
            ("frequency_penalty", self.frequency_penalty, -2.0, 2.0),
            ("presence_penalty", self.presence_penalty, -2.0, 2.0),
        ];
        let biases = self.bias.iter().map(|&(_, bias)| ("logit_bias", bias, -100.0, 100.0));
        match settings.into_iter().chain(biases).find(|(_, value, min, max)| !(min..=max).contains(&value)) {
            Some((parameter, value, min, max)) => Err(SamplingError { parameter, value, min, max }),
            None => Ok(()),
        }
    }
}

/// A sampling parameter is out of its range.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{parameter} must be from {min} to {max}, not {value}")]
pub struct SamplingError {
    parameter: &'static str,
    value: f32,
    min: f32,
    max: f32,
}

impl SamplingError {
    /// The parameter's name in a request, such as `top_p` or `logit_bias`.
    pub fn parameter(&self) -> &'static str {
        self.parameter
    }
}

/// The sampling state of one sequence.
pub struct Sampler {
    settings: Sampling,
    rng: fastrand::Rng,
    recent: VecDeque<u32>,
    generated_counts: HashMap<u32, u32>,
    penalized: Vec<f32>,
    /// Token ids with their logits. `draw` turns the logits into unnormalized probabilities.
    candidates: Vec<(u32, f32)>,
}

impl Sampler {
    pub fn new(settings: Sampling, prompt: &[u32]) -> Self {
        Self {
            rng: settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            recent: prompt[prompt.len().saturating_sub(settings.repeat_last_n)..].iter().copied().collect(),
            generated_counts: HashMap::new(),
            penalized: Vec::new(),
            candidates: Vec::new(),
            settings,
        }
    }

    /// Samples the next token and records it for the penalties. Returns `None` if no logit is finite.
    pub fn sample(&mut self, logits: &[f32]) -> Option<u32> {
        let mut penalized = std::mem::take(&mut self.penalized);
        let logits = self.apply_penalties(logits, &mut penalized);
        let top_k = if self.settings.temperature == 0.0 { 1 } else { self.settings.top_k };
        likeliest(logits, if top_k == 0 { logits.len() } else { top_k }, &mut self.candidates);
        self.penalized = penalized;
        let token = self.draw()?;
        self.recent.push_back(token);
        if self.recent.len() > self.settings.repeat_last_n {
            self.recent.pop_front();
        }
        *self.generated_counts.entry(token).or_default() += 1;
        Some(token)
    }

    /// How many of the largest logits decide the next [`sample`](Self::sample), unless any of them might.
    pub fn candidates(&self) -> Option<usize> {
        let Sampling { temperature, top_k, repetition_penalty, frequency_penalty, presence_penalty, ref bias, .. } =
            self.settings;
        let raises = repetition_penalty < 1.0
            || frequency_penalty.min(presence_penalty) < 0.0
            || bias.iter().any(|&(_, bias)| bias > 0.0);
        let top_k = if temperature == 0.0 { 1 } else { top_k };
        let recent = if repetition_penalty == 1.0 { 0 } else { self.recent.len() };
        let generated = if frequency_penalty.max(presence_penalty) > 0.0 { self.generated_counts.len() } else { 0 };
        // Each token that is lowered may make way for another.
        (top_k > 0 && !raises).then(|| top_k.saturating_add(recent + generated + bias.len()))
    }

    fn apply_penalties<'a>(&self, logits: &'a [f32], penalized: &'a mut Vec<f32>) -> &'a [f32] {
        let Sampling { repetition_penalty, frequency_penalty, presence_penalty, ref bias, .. } = self.settings;
        if (repetition_penalty, frequency_penalty, presence_penalty) == (1.0, 0.0, 0.0) && bias.is_empty() {
            return logits;
        }
        logits.clone_into(penalized);
        for &token in &self.recent {
            if let Some(&logit) = logits.get(token as usize) {
                penalized[token as usize] =
                    if logit > 0.0 { logit / repetition_penalty } else { logit * repetition_penalty };
            }
        }
        let penalty = |(&token, &count): (&u32, &u32)| (token, -(count as f32 * frequency_penalty + presence_penalty));
        for (token, change) in self.generated_counts.iter().map(penalty).chain(bias.iter().copied()) {
            if let Some(logit) = penalized.get_mut(token as usize) {
                *logit += change;
            }
        }
        penalized
    }

    fn draw(&mut self) -> Option<u32> {
        let Sampling { temperature, top_p, min_p, .. } = self.settings;
        let candidates = &mut self.candidates;
        let &(best, top) = candidates.iter().min_by(|a, b| by_descending_value(a, b))?;
        if candidates.len() == 1 || top == f32::INFINITY {
            return top.is_finite().then_some(best);
        }
        // A weight is a probability divided by the highest one.
        candidates.retain(|&(_, logit)| (logit - top) / temperature > MIN_LOG_WEIGHT);
        candidates.iter_mut().for_each(|(_, value)| *value = libm::expf((*value - top) / temperature));
        let sum = |candidates: &[(u32, f32)]| candidates.iter().map(|&(_, weight)| f64::from(weight)).sum::<f64>();
        let total = sum(candidates);
        // Tokens below this weight together hold less than 1 - top_p of the mass, so they can go before the sort.
        let outside_top_p = ((1.0 - f64::from(top_p)) * total / candidates.len() as f64).min(1.0) as f32;
        candidates.retain(|&(_, weight)| weight >= min_p.max(outside_top_p));
        if top_p < 1.0 {
            candidates.sort_unstable_by(by_descending_value);
            candidates.truncate(cumulative_index(candidates, f64::from(top_p) * total) + 1);
        }
        Some(candidates[cumulative_index(candidates, self.rng.f64() * sum(candidates))].0)
    }
}

/// The first index at which the cumulative weight reaches `mass`, or the last index if it never does.
fn cumulative_index(candidates: &[(u32, f32)], mut mass: f64) -> usize {
    let reaches = |&(_, weight): &(u32, f32)| {
        mass -= f64::from(weight);
        mass <= 0.0
    };
    candidates.iter().position(reaches).unwrap_or(candidates.len() - 1)
}

/// Of equal values, the lower id comes first.
fn by_descending_value(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// Top-k selection: fills `kept` with the ids and values of the `count` largest logits, except NaN and minus infinity.
pub(crate) fn likeliest(logits: &[f32], count: usize, kept: &mut Vec<(u32, f32)>) {
    const CHUNK: usize = 32;
    kept.clear();
    let mut threshold = f32::NEG_INFINITY;
    for (first, chunk) in (0..).step_by(CHUNK).zip(logits.chunks(CHUNK)) {
        // With no early exit, this test compiles to vector compares, and nearly every chunk fails it.
        if !chunk.iter().fold(false, |any, &logit| any | (logit > threshold)) {
            continue;
        }
        kept.extend((first..).zip(chunk.iter().copied()).filter(|&(_, logit)| logit > threshold));
        if kept.len() / 2 > count {
            let (_, &mut (_, smallest_kept), _) = kept.select_nth_unstable_by(count - 1, by_descending_value);
            threshold = smallest_kept;
            kept.truncate(count);
        }
    }
    if count < logits.len() {
        kept.sort_unstable_by(by_descending_value);
        kept.truncate(count);
    }
}

/// The logprob of `token`, and the `alternatives` highest logprobs in descending order. They come from the raw logits,
/// before any penalty or temperature.
pub fn log_probabilities(logits: &[f32], token: u32, alternatives: usize) -> (f32, Vec<(u32, f32)>) {
    let mut top = Vec::new();
    likeliest(logits, alternatives.max(1), &mut top);
    top.sort_unstable_by(by_descending_value);
    let largest = top.first().map_or(0.0, |&(_, logit)| logit);
    let log_sum = libm::log(logits.iter().map(|logit| f64::from(libm::expf(logit - largest))).sum()) as f32;
    top.truncate(alternatives);
    top.iter_mut().for_each(|(_, logit)| *logit = *logit - largest - log_sum);
    (logits[token as usize] - largest - log_sum, top)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unfiltered() -> Sampling {
        Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed: Some(1), ..Sampling::default() }
    }

    /// Each token's probability by the definitions, with a full sort.
    fn expected(logits: &[f32], settings: &Sampling) -> Vec<f64> {
        let mut order: Vec<usize> = (0..logits.len()).collect();
        order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        order.truncate(if settings.top_k == 0 { logits.len() } else { settings.top_k });
        let weight = |id: usize| f64::from((logits[id] - logits[order[0]]) / settings.temperature).exp();
        let total: f64 = order.iter().map(|&id| weight(id)).sum();
        let (mut weights, mut before) = (vec![0.0; logits.len()], 0.0);
        for &id in &order {
            if id == order[0] || (before < f64::from(settings.top_p) * total && weight(id) >= settings.min_p.into()) {
                weights[id] = weight(id);
            }
            before += weight(id);
        }
        let kept: f64 = weights.iter().sum();
        weights.iter().map(|weight| weight / kept).collect()
    }

    #[test]
    fn the_candidates_alone_give_the_same_tokens() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..200 {
            let mut penalty = |none: f32| rng.choice([none, none, none + 1.5, none - 0.5]).unwrap();
            let (repetition_penalty, frequency_penalty, presence_penalty) = (penalty(1.0), penalty(0.0), penalty(0.0));
            let settings = Sampling {
                repetition_penalty,
                frequency_penalty,
                presence_penalty,
                bias: vec![(rng.u32(..99), rng.choice([-6.0, 2.0]).unwrap()); rng.usize(..2)],
                temperature: rng.choice([0.0, 3.0]).unwrap(),
                top_k: rng.usize(..4),
                repeat_last_n: 5,
                ..unfiltered()
            };
            // With ties, and the same at each step so that the penalties matter.
            let logits: Vec<f32> = (0..99).map(|_| f32::from(rng.i8(-20..20)) / 8.0).collect();
            let [mut whole, mut cut] = [(); 2].map(|()| Sampler::new(settings.clone(), &[1, 2]));
            for _ in 0..12 {
                let (mut largest, mut few) = (Vec::new(), vec![f32::NEG_INFINITY; 99]);
                likeliest(&logits, cut.candidates().unwrap_or(99), &mut largest);
                largest.iter().for_each(|&(token, logit)| few[token as usize] = logit);
                assert_eq!(cut.sample(&few), whole.sample(&logits), "{settings:?}");
            }
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        const DRAWS: usize = 3000;
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..60 {
            let logits: Vec<f32> = (0..rng.usize(1..150)).map(|_| (rng.f32() * 6.0).powi(2) / 5.0).collect();
            let settings = Sampling {
                temperature: [0.3, 1.0, 2.0][rng.usize(..3)],
                top_k: [0, 1, 5, 1000][rng.usize(..4)],
                top_p: [0.0, 0.5, 0.9, 1.0][rng.usize(..4)],
                min_p: [0.0, 0.1, 1.0][rng.usize(..3)],
                ..unfiltered()
            };
            let (mut sampler, mut counts) = (Sampler::new(settings.clone(), &[]), vec![0.0; logits.len()]);
            (0..DRAWS).for_each(|_| counts[sampler.sample(&logits).unwrap() as usize] += 1.0);
            for (count, probability) in counts.into_iter().zip(expected(&logits, &settings)) {
                let mean = probability * DRAWS as f64;
                let tolerance = if probability == 0.0 { 0.0 } else { 5.0 * mean.sqrt() + 2.0 };
                assert!((count - mean).abs() <= tolerance, "{count} draws for {mean} under {settings:?}");
            }
        }
    }

    #[test]
    fn a_seed_repeats_and_another_differs() {
        let draws = |seed| {
            let mut sampler = Sampler::new(Sampling { seed: Some(seed), ..unfiltered() }, &[]);
            [(); 20].map(|()| sampler.sample(&[0.0; 100]))
        };
        assert_eq!(draws(7), draws(7));
        assert_ne!(draws(7), draws(8));
    }

    #[test]
    fn penalties_and_bias_move_the_greedy_choice() {
        let greedy = Sampling { temperature: 0.0, ..unfiltered() };
        let draws = |settings: Sampling, logits: [f32; 3]| {
            let mut sampler = Sampler::new(settings, &[0]);
            [(); 4].map(|()| sampler.sample(&logits).unwrap())
        };
        assert_eq!(draws(greedy.clone(), [1.0, 2.0, 2.0]), [1; 4]);
        assert_eq!(draws(Sampling { presence_penalty: 1.5, ..greedy.clone() }, [3.0, 2.0, 0.0]), [0, 1, 0, 0]);
        assert_eq!(draws(Sampling { frequency_penalty: 0.6, ..greedy.clone() }, [3.0, 2.0, 0.0]), [0, 0, 1, 0]);
        assert_eq!(draws(Sampling { repetition_penalty: 2.0, ..greedy.clone() }, [3.0, 2.0, 0.0]), [1, 0, 0, 0]);
        assert_eq!(draws(Sampling { repetition_penalty: 2.0, ..greedy.clone() }, [-2.0, -3.0, -9.0]), [1, 0, 0, 0]);
        assert_eq!(draws(Sampling { bias: vec![(2, 4.0), (9, 1.0)], ..greedy }, [3.0, 2.0, 0.0]), [2; 4]);
    }

    #[test]
    fn an_error_names_the_parameter_that_is_out_of_range() {
        let error = Sampling { bias: vec![(0, 101.0)], ..unfiltered() }.validate().unwrap_err();
        assert_eq!(error.parameter(), "logit_bias");
        let settings = Sampling { top_p: 7.0, ..unfiltered() };
        assert_eq!(settings.check(), Err("top_p must be from 0 to 1, not 7".into()));
    }

    #[test]
    fn a_files_defaults_are_taken_one_by_one() {
        let mut metadata = Metadata::new();
        metadata.set("general.sampling.temp", 0.0_f32);
        metadata.set("general.sampling.top_p", 7.0_f32);
        metadata.set("general.sampling.min_p", "0.25");
        metadata.set("general.sampling.top_k", -1);
        metadata.set("general.sampling.penalty_repeat", 2.0_f32);
        metadata.set("general.sampling.mirostat", 2);
        let Sampling { temperature, top_p, min_p, top_k, .. } = Sampling::recommended(&metadata);
        assert_eq!((temperature, top_p, min_p, top_k), (0.0, Sampling::default().top_p, 0.25, 0));

        for (last_n, expected) in [(0, [0, 0, 0, 0]), (1, [1, 0, 1, 0]), (2, [1, 2, 0, 1]), (-1, [1, 2, 0, 0])] {
            metadata.set("general.sampling.penalty_last_n", last_n);
            let mut sampler = Sampler::new(Sampling::recommended(&metadata), &[0]);
            assert_eq!([(); 4].map(|()| sampler.sample(&[5.0, 4.0, 3.0]).unwrap()), expected, "{last_n}");
        }
    }

    #[test]
    fn only_finite_logits_are_chosen() {
        let mut sampler = Sampler::new(unfiltered(), &[]);
        assert_eq!(sampler.sample(&[f32::NAN, -5.0, f32::NEG_INFINITY]), Some(1));
        assert_eq!(sampler.sample(&[f32::NAN, f32::NEG_INFINITY]), None);
    }

    #[test]
    fn log_probabilities_are_normalized() {
        let (own, top) = log_probabilities(&[1.0_f32, 5.0, 2.0].map(f32::ln), 0, 2);
        assert_eq!([top[0].0, top[1].0], [1, 2]);
        for (value, eighths) in [(own, 1.0), (top[0].1, 5.0), (top[1].1, 2.0)] {
            assert!((value.exp() - eighths / 8.0).abs() < 1e-6);
        }
    }
}
