//! Whatever is drafted, accepted or rejected, a client sees bit-identical logits.

use packwise_arch::{Conversion, Description};
use packwise_engine::{Client, DraftStats, Error, Job, Limits, Model, Options, Scheduler, Speculation};
use packwise_gguf::{Gguf, Tensor, TensorInfo, TensorType};

use crate::tiny;

/// A client that usually picks the token that a drafter would, and sometimes a random one.
struct MostlyPredictable {
    number: u64,
    random: fastrand::Rng,
    /// If set, it repeats the text this far back. If not, it takes the likeliest token.
    period: Option<usize>,
    text: Vec<u32>,
    length: usize,
    stop_checks: usize,
    seen: Vec<f32>,
}

impl Client for MostlyPredictable {
    fn next_token(&mut self, logits: &[f32]) -> Option<u32> {
        assert_eq!(
            self.stop_checks,
            self.text.len(),
            "`has_ended` is called for each token before the next is sampled"
        );
        self.seen.extend(logits);
        let likeliest = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32;
        let usual = self.period.map_or(likeliest, |period| self.text[self.text.len() - period]);
        let token = if self.random.f32() < 0.12 { self.random.u32(..tiny::VOCABULARY) } else { usual };
        // Half of the clients end in each of the two ways.
        let goes_on = self.number.is_multiple_of(2) || self.text.len() < self.length;
        goes_on.then_some(token).inspect(|&token| self.text.push(token))
    }

    fn has_ended(&mut self) -> bool {
        self.stop_checks += 1;
        self.text.len() >= self.length + usize::from(!self.number.is_multiple_of(2))
    }
}

/// A text, and the logits that its client saw.
type Transcript = (Vec<u32>, Vec<f32>);

/// Two rounds of jobs, of which the second goes on from the first's texts. Some run into the end of the context.
pub fn transcripts(
    file: &Gguf,
    options: &Options,
    how: &Speculation,
    copies: bool,
    limits: Limits,
) -> (Vec<Transcript>, DraftStats) {
    let mut options = options.clone();
    options.context = Some(200);
    let model = Model::load(file, &options).unwrap();
    let mut scheduler = Scheduler::new(model, limits).speculating(how, file, &options).unwrap();
    let step = if matches!(how, Speculation::Off) { Scheduler::step } else { Scheduler::step_in_parallel };
    let mut random = fastrand::Rng::with_seed(1);
    let mut prompts = Vec::from([9, 100, 31].map(|length| tiny::tokens(&mut random, length)));
    let (mut transcripts, mut stats) = (Vec::new(), DraftStats::default());
    for round in 0..2 {
        for (number, text) in (3 * round..).zip(prompts.drain(..)) {
            let (random, period, stop_checks) = (fastrand::Rng::with_seed(number), copies.then_some(7), text.len());
            let client = MostlyPredictable {
                number,
                random,
                period,
                length: text.len() + 60,
                stop_checks,
                seen: Vec::new(),
                text,
            };
            scheduler.submit(Job::new(client.text.clone(), client));
        }
        let mut clients = Vec::new();
        while !scheduler.is_idle() {
            for (job, outcome) in step(&mut scheduler).unwrap() {
                outcome.unwrap();
                stats.checked += job.draft_stats().checked;
                stats.accepted += job.draft_stats().accepted;
                clients.push(job.client);
            }
            assert!(scheduler.model().usage().bytes <= limits.memory);
        }
        clients.sort_by_key(|client| client.number);
        assert!(clients.iter().all(|client| client.stop_checks == client.text.len()));
        prompts.extend(clients.iter().map(|client| client.text.clone()));
        transcripts.extend(clients.into_iter().map(|client| (client.text, client.seen)));
    }
    (transcripts, stats)
}

/// Returns the draft counts from when jobs run one at a time.
fn assert_lossless(file: &Gguf, how: &Speculation, copies: bool) -> DraftStats {
    let mut options = Options::default();
    options.threads = Some(2);
    let (expected, none) = transcripts(file, &options, &Speculation::Off, copies, Limits::default());
    assert_eq!(none, DraftStats::default());
    let (mut alone, mut tight) = (Limits::default(), Limits::default());
    alone.batch = 1;
    tight.memory = Model::load(file, &options).unwrap().sequence().bytes_to_extend(200) * 3 / 2;
    let [.., stats] = [Limits::default(), tight, alone].map(|limits| {
        let (found, stats) = transcripts(file, &options, how, copies, limits);
        assert!(found == expected, "{how:?} changed the logits under {limits:?}");
        stats
    });
    stats
}

#[test]
fn ngram_and_draft_model_speculation_change_no_logit() {
    for model_type in tiny::DECODERS {
        let file = tiny::file(model_type);
        for (how, copies) in [(Speculation::Ngram, true), (Speculation::Draft(file.clone()), false)] {
            let DraftStats { checked, accepted, .. } = assert_lossless(&file, &how, copies);
            assert!(accepted > 30 && checked > accepted + 5, "{model_type}: {accepted} of {checked} by {how:?}");
        }
    }
}

#[test]
fn a_drafter_that_is_never_accepted_is_given_up() {
    let (file, unrelated) = (tiny::file("llama"), tiny::file("lfm2"));
    let DraftStats { checked, .. } = assert_lossless(&file, &Speculation::Draft(unrelated), false);
    assert!(checked < 36, "{checked} draft tokens for some 360 tokens");
}

/// A Qwen3.5 whose MTP block is shaped like its attention layer.
pub fn with_mtp_block() -> Gguf {
    let mut config = tiny::config("qwen3_5_moe");
    config["linear_value_head_dim"] = 16.into(); // The least that a GPU takes.
    let recipes = tiny::conversion(&config).unwrap().recipes;
    let mut shapes: Vec<_> =
        recipes.iter().map(|recipe| (recipe.sources[0].clone(), recipe.link.parameter_shape.clone())).collect();
    let layer = shapes.iter().filter_map(|(name, shape)| {
        Some((format!("mtp.layers.0.{}", name.strip_prefix("model.layers.1.")?), shape.clone()))
    });
    shapes.extend(layer.collect::<Vec<_>>());
    let norms = ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"];
    shapes.extend(norms.map(|name| (format!("mtp.{name}.weight"), vec![32])));
    shapes.push(("mtp.fc.weight".into(), vec![32, 64]));
    let conversion = Conversion::new(&config, shapes.iter().map(|(name, shape)| (&name[..], &shape[..]))).unwrap();
    // Only confident draft tokens are verified, so a large norm weight sharpens the MTP block's logits.
    let norm = TensorInfo::new("blk.2.nextn.shared_head_norm.weight", TensorType::F32, &[32]).unwrap();
    tiny::converted(&conversion).with_tensors([Tensor::from_bytes(norm, 50_f32.to_le_bytes().repeat(32)).unwrap()])
}

#[test]
fn mtp_changes_no_logit() {
    let file = with_mtp_block();
    assert_eq!(Description::from_gguf(&file).unwrap().blueprint().layers.len(), 2);
    assert!(assert_lossless(&file, &Speculation::Mtp, false).checked > 0);
}

#[test]
fn a_file_without_an_mtp_block_is_refused() {
    for file in ["qwen3_5_moe", "llama"].map(tiny::file) {
        let scheduler = Scheduler::<MostlyPredictable>::new(tiny::load(&file, 1).unwrap(), Limits::default());
        let outcome = scheduler.speculating(&Speculation::Mtp, &file, &Options::default());
        assert!(matches!(outcome, Err(Error::NoPredictor)));
    }
}
