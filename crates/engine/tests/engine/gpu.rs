//! On a GPU, batches, forks and observers give what they give on the CPU. `scripts/test` provides an adapter.

use std::collections::BTreeMap;

use packwise_engine::{Device, Feed, Model, Observer, Options, Want};
use serde_json::json;

use crate::tiny;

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
        let mut config = tiny::config(name);
        tiny::merged(&mut config, json!({ "linear_value_head_dim": 16 }));
        let file = tiny::converted(&tiny::conversion(&config).unwrap());
        let [(cpu, seen_on_cpu), (gpu, seen_on_gpu)] = [Device::Cpu, Device::Gpu].map(|device| {
            let mut options = Options::default();
            (options.device, options.exact, options.threads) = (device, true, Some(1));
            history(&mut Model::load(&file, &options).unwrap())
        });
        assert_eq!(gpu.len(), cpu.len(), "{name}");
        assert!(gpu.iter().zip(&cpu).all(|(gpu, cpu)| (gpu - cpu).abs() < 1e-3), "{name}");
        assert!(seen_on_gpu.0.keys().eq(seen_on_cpu.0.keys()), "{name}");
        let mut sums = seen_on_gpu.0.values().zip(seen_on_cpu.0.values());
        assert!(sums.all(|(gpu, cpu)| (gpu - cpu).abs() <= 1e-3 * cpu), "{name}");
    }
}
