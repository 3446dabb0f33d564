//! `stages MODEL ID...` takes the ids through one stage after another, each in a newly loaded model, as calibration may.
//! It writes their logits to stdout as raw float32.

use std::error::Error;
use std::io::Write;

use packwise_engine::{Model, Options, StageValues};
use packwise_gguf::Gguf;

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let file = Gguf::open(arguments.next().ok_or("too few arguments")?)?;
    let ids = arguments.map(|id| id.parse()).collect::<Result<Vec<u32>, _>>()?;

    let load = || Model::load(&file, &Options::default());
    let (mut values, mut bytes) = (StageValues::new(), Vec::new());
    for stage in 0..load()?.stages() {
        let mut receive = |logits: &[f32]| bytes.extend(logits.iter().flat_map(|logit| logit.to_le_bytes()));
        values = load()?.run_stage(stage, (&ids, &values), None, &mut receive)?;
    }
    Ok(std::io::stdout().write_all(&bytes)?)
}
