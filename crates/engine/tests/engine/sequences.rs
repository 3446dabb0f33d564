//! Batching, forking and truncation never change a logit, and never lose a page.

use std::collections::BTreeMap;

use packwise_engine::{Error, Feed, Observer, PAGE_TOKENS, Sequence, Usage, Want};

use crate::tiny::{self, DECODERS, VOCABULARY, WINDOW, all_logits};

const ROW: usize = VOCABULARY as usize;

#[test]
fn any_history_gives_the_logits_of_one_fresh_pass() {
    for name in DECODERS {
        let file = tiny::file(name);
        let (mut model, mut fresh) = (tiny::load(&file, 2).unwrap(), tiny::load(&file, 1).unwrap());
        let mut random = fastrand::Rng::with_seed(7);
        let mut live: Vec<(Sequence, Vec<u32>)> = vec![(model.sequence(), Vec::new()); 4];
        for _ in 0..12 {
            let (source, target) = (random.usize(..live.len()), random.usize(..live.len()));
            live[target] = live[source].clone();
            let (sequence, history) = &mut live[random.usize(..4)];
            let length = history.len().saturating_sub(random.usize(..70));
            let possible = sequence.can_truncate(length);
            assert!(possible || !model.can_always_truncate());
            assert_eq!(sequence.truncate(length).is_ok(), possible);
            history.truncate(sequence.len());

            let steps = [(); 4].map(|()| {
                let count = random.choice([1, 1, 3, 32, 45, 130]).unwrap();
                (tiny::tokens(&mut random, count), random.choice([Want::Nothing, Want::Last, Want::All]).unwrap())
            });
            let (mut expected, mut most_bytes) = (Vec::<f32>::new(), model.usage().bytes);
            for ((sequence, history), (tokens, want)) in live.iter_mut().zip(&steps) {
                most_bytes += sequence.bytes_to_extend(tokens.len());
                history.extend(tokens);
                let rows = match want {
                    Want::All => tokens.len(),
                    Want::Last => 1,
                    _ => continue,
                };
                let mut alone = fresh.sequence();
                expected.extend(&all_logits(&mut fresh, &mut alone, history)[(history.len() - rows) * ROW..]);
            }
            let feeds =
                live.iter_mut().zip(&steps).map(|((sequence, _), (tokens, want))| Feed::new(sequence, tokens, *want));
            assert!(model.forward(&mut feeds.collect::<Vec<_>>()).unwrap() == expected, "{name}");
            assert!(expected.iter().all(|logit| logit.is_finite()), "{name}");
            assert!(model.usage().bytes <= most_bytes, "{name}");
        }
        drop(live);
        assert_eq!(model.usage(), Usage::default(), "{name}");
    }
}

#[test]
fn a_fork_copies_only_its_partly_filled_page() {
    let mut model = tiny::load(&tiny::file("qwen3_5_moe"), 1).unwrap();
    let mut first = model.sequence();
    all_logits(&mut model, &mut first, &[1; 3 * PAGE_TOKENS + 5]);
    let mut second = first.clone();
    assert_eq!((model.usage().pages, model.usage().states, model.usage().bytes), (4, 1, first.bytes()));
    all_logits(&mut model, &mut second, &[2]);
    all_logits(&mut model, &mut first, &[3]);
    assert_eq!((model.usage().pages, model.usage().states), (5, 2));
    assert!(matches!(first.truncate(100), Err(Error::Truncation { length: 102, target: 100 })));
}

#[test]
fn sliding_layers_keep_only_their_window() {
    let mut model = tiny::load(&tiny::file("gemma2"), 1).unwrap();
    let mut sequence = model.sequence();
    all_logits(&mut model, &mut sequence, &[1; 50 * PAGE_TOKENS - 4]);
    all_logits(&mut model, &mut sequence, &[2; 4]);
    assert_eq!(model.usage().pages, 50 + WINDOW.div_ceil(PAGE_TOKENS));
    assert!(sequence.can_truncate(sequence.len() - 4) && !sequence.can_truncate(sequence.len() - 100));
}

#[test]
fn a_refused_batch_changes_no_sequence() {
    let file = tiny::file("llama");
    let (mut model, other) = (tiny::load(&file, 1).unwrap(), tiny::load(&file, 1).unwrap());
    let (mut good, own) = (model.sequence(), model.sequence());
    let mut refusal = |mut bad: Sequence, tokens: &[u32]| {
        model.forward(&mut [Feed::last(&mut good, &[1]), Feed::last(&mut bad, tokens)]).unwrap_err()
    };
    assert!(matches!(refusal(own.clone(), &[1; 2049]), Error::Context { tokens: 2049, context: 2048 }));
    assert!(matches!(refusal(own.clone(), &[VOCABULARY]), Error::Token { .. }));
    assert!(matches!(refusal(own, &[]), Error::NoTokens));
    assert!(matches!(refusal(other.sequence(), &[1]), Error::ForeignSequence));
    assert!(good.is_empty() && model.usage() == Usage::default());
}

#[test]
fn embeddings_do_not_depend_on_the_batch() {
    let mut random = fastrand::Rng::with_seed(1);
    let texts = [5, 100, 300, 1, 200, 31].map(|count| tiny::tokens(&mut random, count));
    for name in ["bert", "gemma2"] {
        let mut model = tiny::load(&tiny::file(name), 2).unwrap();
        let alone = texts.each_ref().map(|text| model.embed(&[text]).unwrap().concat());
        assert_eq!(model.embed(&texts.each_ref().map(Vec::as_slice)).unwrap(), alone, "{name}");
        assert_eq!(model.usage(), Usage::default());
    }
}

#[derive(Default)]
struct Counts {
    values: BTreeMap<String, usize>,
    layers: Vec<usize>,
}

impl Observer for Counts {
    fn matmul_input(&mut self, tensor: &str, _: Option<usize>, rows: &[f32]) {
        *self.values.entry(tensor.into()).or_default() += rows.len();
    }

    fn stream(&mut self, layers: usize, _: &[f32]) {
        self.layers.push(layers);
    }
}

#[test]
fn an_observer_sees_every_matrix_once_and_changes_nothing() {
    let tokens = tiny::tokens(&mut fastrand::Rng::with_seed(2), 50);
    for name in DECODERS {
        let mut model = tiny::load(&tiny::file(name), 2).unwrap();
        let (mut sequence, mut watched) = (model.sequence(), model.sequence());
        let expected = all_logits(&mut model, &mut sequence, &tokens);
        let (mut counts, mut logits) = (Counts::default(), Vec::<f32>::new());
        let feeds = &mut [Feed::new(&mut watched, &tokens, Want::All)];
        model.forward_each(feeds, Some(&mut counts), |_, _, row| logits.extend(row)).unwrap();
        assert!(logits == expected, "{name}");
        assert!(counts.layers.into_iter().eq(0..=model.description().blueprint().layers.len()));
        for link in model.description().links().iter().filter(|link| link.role == packwise_arch::Role::Matrix) {
            let routes = if link.shape.len() == 3 { 2 } else { 1 };
            assert_eq!(
                counts.values[&link.tensor],
                routes * tokens.len() * link.shape.last().unwrap(),
                "{}",
                link.tensor
            );
        }
    }
}
