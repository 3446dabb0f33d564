//! `embeddings-input MODEL EMBEDDINGS POSITIONS ID...` feeds a model raw float32 embeddings at raw `[tokens, 3]` uint32
//! positions, and then the token ids. It writes all their logits to stdout as raw float32.

use std::error::Error;
use std::io::Write;

use packwise_engine::{Feed, Model, Options, Want};
use packwise_gguf::Gguf;

fn read_words<T>(path: &str, from_bytes: fn([u8; 4]) -> T) -> std::io::Result<Vec<T>> {
    Ok(std::fs::read(path)?.as_chunks().0.iter().copied().map(from_bytes).collect())
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, embeddings, positions, ids @ ..] = &arguments[..] else { return Err("too few arguments".into()) };
    let embeddings = read_words(embeddings, f32::from_le_bytes)?;
    let positions = read_words(positions, u32::from_le_bytes)?;
    let positions = positions.as_chunks().0;
    let ids = ids.iter().map(|id| id.parse()).collect::<Result<Vec<u32>, _>>()?;

    let mut options = Options::default();
    options.exact = true;
    let mut model = Model::load(&Gguf::open(model)?, &options)?;
    let (mut sequence, placeholders) = (model.sequence(), vec![0; positions.len()]);
    let feed =
        Feed::new(&mut sequence, &placeholders, Want::All).with_embeddings(&embeddings).with_positions(positions);
    let mut logits = model.forward(&mut [feed])?.to_vec();
    logits.extend(model.forward(&mut [Feed::new(&mut sequence, &ids, Want::All)])?);

    let bytes: Vec<u8> = logits.iter().flat_map(|logit| logit.to_le_bytes()).collect();
    Ok(std::io::stdout().write_all(&bytes)?)
}
