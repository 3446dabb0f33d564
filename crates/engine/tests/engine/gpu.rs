//! On a GPU, batches, forks and observers give what they give on the CPU. `scripts/test` provides an adapter.

use std::cell::RefCell;
use std::collections::BTreeMap;

use packwise_engine::{Device, Feed, Limits, Model, Observer, Options, Speculation, Want};
use packwise_gguf::Gguf;
use serde_json::json;

use crate::{speculation, tiny};

fn file(model_type: &str) -> Gguf {
    let mut config = tiny::config(model_type);
    tiny::merged(&mut config, json!({ "linear_value_head_dim": 16 }));
    tiny::converted(&tiny::conversion(&config).unwrap())
}

fn load(file: &Gguf, device: Device) -> Model {
    let mut options = Options::default();
    (options.device, options.exact, options.threads) = (device, true, Some(1));
    Model::load(file, &options).unwrap()
}

/// The sum of the squares of all that it is shown, for each place.
#[derive(Default)]
struct Squares(BTreeMap<(String, Option<usize>), f32>);

impl Observer for Squares {
    fn matmul_input(&mut self, tensor: &str, expert: Option<usize>, rows: &[f32]) {
        *self.0.entry((tensor.to_owned(), expert)).or_default() += rows.iter().map(|x| x * x).sum::<f32>();
    }

    fn stream(&mut self, layers: usize, rows: &[f32]) {
        self.matmul_input("stream", Some(layers), rows);
    }
}

/// Three sequences fork from each other within pages, and go on together past the window. The last step is observed.
fn history(model: &mut Model) -> (Vec<f32>, Squares) {
    let (mut random, mut logits, mut squares) = (fastrand::Rng::with_seed(3), Vec::new(), Squares::default());
    let mut sequences = vec![model.sequence(); 3];
    for (step, counts) in [[75, 1, 3], [2, 1, 33], [1, 1, 1], [3, 2, 1]].into_iter().enumerate() {
        let tokens = counts.map(|count| tiny::tokens(&mut random, count));
        let wants = [Want::Last, Want::All, if step == 1 { Want::Nothing } else { Want::Last }];
        let feeds = sequences.iter_mut().zip(&tokens).zip(wants);
        let mut feeds: Vec<Feed> = feeds.map(|((sequence, tokens), want)| Feed::new(sequence, tokens, want)).collect();
        let observer = (step == 3).then_some(&mut squares as &mut dyn Observer);
        model.forward_each(&mut feeds, observer, |_, _, row| logits.extend_from_slice(row)).unwrap();
        sequences[(step + 1) % 3] = sequences[step % 3].clone();
    }
    (logits, squares)
}

#[test]
fn any_history_gives_the_logits_and_observations_of_the_cpu() {
    for name in ["qwen3_5_moe", "gemma4", "gpt_oss", "lfm2"] {
        let file = file(name);
        let [(cpu, seen_on_cpu), (gpu, seen_on_gpu)] =
            [Device::Cpu, Device::Gpu].map(|device| history(&mut load(&file, device)));
        assert_eq!(gpu.len(), cpu.len(), "{name}");
        assert!(gpu.iter().zip(&cpu).all(|(gpu, cpu)| (gpu - cpu).abs() < 1e-3), "{name}");
        assert!(seen_on_gpu.0.keys().eq(seen_on_cpu.0.keys()), "{name}");
        let mut sums = seen_on_gpu.0.values().zip(seen_on_cpu.0.values());
        assert!(sums.all(|(gpu, cpu)| (gpu - cpu).abs() <= 1e-3 * cpu), "{name}");
    }
}

/// Keeps wgpu's own account of the calls that it gets, on a thread that asks for it.
struct Calls;

thread_local!(static CALLS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) });

impl log::Log for Calls {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        CALLS.with_borrow_mut(|calls| calls.iter_mut().for_each(|calls| calls.push(record.args().to_string())));
    }

    fn flush(&self) {}
}

/// The numbers of compute passes, of waits for the device and of new bind groups.
fn work_of(model: &mut Model, feed: Feed) -> [usize; 3] {
    CALLS.set(Some(Vec::new()));
    log::set_max_level(log::LevelFilter::Trace);
    model.forward(&mut [feed]).unwrap();
    log::set_max_level(log::LevelFilter::Off);
    let calls = CALLS.take().unwrap();
    ["Finished encoding compute pass", "Device::poll", "Device::create_bind_group ->"]
        .map(|name| calls.iter().filter(|call| call.starts_with(name)).count())
}

#[test]
fn a_step_is_one_pass_with_cached_bind_groups_and_only_its_logits_are_waited_for() {
    log::set_logger(&Calls).unwrap();
    let mut model = load(&file("qwen3_5_moe"), Device::Gpu);
    let mut sequence = model.sequence();
    let [_, waits, groups] = work_of(&mut model, Feed::new(&mut sequence, &[1; 40], Want::Nothing));
    assert!(waits == 0 && groups > 0, "{waits} waits and {groups} bind groups");
    // A fork's page and state are copied within the step's own pass, once there is room for them.
    let mut step = |want| work_of(&mut model, Feed::new(&mut sequence.clone(), &[2], want));
    assert_eq!([step(Want::Last), step(Want::Last)].map(|[_, waits, _]| waits), [1, 1]);
    assert_eq!(step(Want::Last), [1, 1, 0]);
    assert_eq!(step(Want::Nothing), [1, 0, 0]);
}

/// Here a client is asked about its last token only once the next step is queued.
#[test]
fn speculating_clients_see_what_they_see_on_the_cpu() {
    let (file, limits, mut options) = (speculation::with_mtp_block(), Limits::default(), Options::default());
    options.exact = true;
    let (expected, _) = speculation::transcripts(&file, &options, &Speculation::Off, true, limits);
    options.device = Device::Gpu;
    for how in [Speculation::Ngram, Speculation::Mtp] {
        let (found, stats) = speculation::transcripts(&file, &options, &how, true, limits);
        assert!(stats.checked > stats.accepted);
        for ((text, logits), (its_text, its_logits)) in expected.iter().zip(&found) {
            assert!(text == its_text && logits.len() == its_logits.len());
            assert!(logits.iter().zip(its_logits).all(|(a, b)| (a - b).abs() < 2e-3), "{how:?}");
        }
    }
}
