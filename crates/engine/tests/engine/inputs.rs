//! Embeddings and positions that the caller gives. Python compares them with transformers.

use packwise_engine::{Error, Feed, Model, Position, Want};
use packwise_kernels::dequantize;

use crate::tiny::{self, DECODERS, all_logits};

const HIDDEN: usize = 32;

fn counting(positions: std::ops::Range<u32>) -> Vec<Position> {
    positions.map(|position| [position; 3]).collect()
}

#[test]
fn a_tokens_own_embedding_and_position_give_its_logits() {
    for name in DECODERS {
        let file = tiny::file(name);
        let mut model = tiny::load(&file, 2).unwrap();
        let table = file.tensor("token_embd.weight").unwrap();
        let mut rows = vec![0.0; table.values()];
        dequantize(table.kind(), table.data(), &mut rows).unwrap();
        let scale = model.description().blueprint().embedding.scale;

        // More than one batch, after another sequence's tokens.
        let tokens = tiny::tokens(&mut fastrand::Rng::with_seed(1), 300);
        let embeddings =
            tokens.iter().flat_map(|&id| &rows[id as usize * HIDDEN..][..HIDDEN]).map(|value| value * scale);
        let (embeddings, positions) = (embeddings.collect::<Vec<_>>(), counting(0..300));
        // Only Gemma 4 still reads the ids, for its per-layer embeddings.
        let ids = if name == "gemma4" { tokens.clone() } else { vec![0; tokens.len()] };
        let (mut plain, mut other, mut given) = (model.sequence(), model.sequence(), model.sequence());
        let feed = Feed::new(&mut given, &ids, Want::All).with_embeddings(&embeddings).with_positions(&positions);
        let logits = model.forward(&mut [Feed::new(&mut other, &[1; 7], Want::Nothing), feed]).unwrap().to_vec();
        assert!(logits == all_logits(&mut model, &mut plain, &tokens), "{name}");
        assert!(all_logits(&mut model, &mut given, &[3, 4]) == all_logits(&mut model, &mut plain, &[3, 4]), "{name}");
    }
}

#[test]
fn tokens_count_on_from_given_positions_also_after_truncation() {
    let mut model = tiny::load(&tiny::file("llama"), 1).unwrap();
    let feed_at = |model: &mut Model, sequence: &mut _, positions: &[Position]| {
        let tokens = vec![5; positions.len()];
        model.forward(&mut [Feed::new(sequence, &tokens, Want::All).with_positions(positions)]).unwrap().to_vec()
    };
    let mut sequence = model.sequence();
    all_logits(&mut model, &mut sequence, &[1, 2]);
    let start = sequence.clone();
    // Four slots, but only the positions 2 and 3.
    feed_at(&mut model, &mut sequence, &[[2, 2, 2], [2, 2, 3], [2, 3, 2], [2, 3, 3]]);
    let expected = feed_at(&mut model, &mut sequence.clone(), &counting(4..6));
    assert!(expected != feed_at(&mut model, &mut sequence.clone(), &counting(6..8)));
    assert!(all_logits(&mut model, &mut sequence, &[5, 5]) == expected);

    sequence.truncate(6).unwrap();
    assert!(all_logits(&mut model, &mut sequence, &[5, 5]) == expected);
    assert!(matches!(sequence.truncate(4), Err(Error::Truncation { .. })));
    sequence.truncate(2).unwrap();
    assert!(all_logits(&mut model, &mut sequence, &[5]) == all_logits(&mut model, &mut start.clone(), &[5]));
}

#[test]
fn inputs_that_do_not_fit_are_refused_and_change_nothing() {
    let mut model = tiny::load(&tiny::file("gpt2"), 1).unwrap();
    let mut sequence = model.sequence();
    let outcome = model.forward(&mut [Feed::last(&mut sequence, &[1, 2]).with_embeddings(&[0.0; HIDDEN])]);
    assert!(matches!(outcome, Err(Error::EmbeddingsLength { .. })));
    let outcome = model.forward(&mut [Feed::last(&mut sequence, &[1, 2]).with_positions(&[[0; 3]])]);
    assert!(matches!(outcome, Err(Error::PositionsLength { .. })));
    let outcome = model.forward(&mut [Feed::last(&mut sequence, &[1]).with_positions(&[[2048; 3]])]);
    assert!(matches!(outcome, Err(Error::Position { position: 2048, .. })));
    assert!(sequence.is_empty());

    model.forward(&mut [Feed::last(&mut sequence, &[1]).with_positions(&[[2047; 3]])]).unwrap();
    let outcome = model.forward(&mut [Feed::last(&mut sequence, &[1])]);
    assert!(matches!(outcome, Err(Error::Position { position: 2048, .. })));
}
