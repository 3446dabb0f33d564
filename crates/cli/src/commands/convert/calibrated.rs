//! Conversions that run the model first: to measure an imatrix, to choose types for a size, or for error feedback.

use anyhow::ensure;
use packwise_convert::{ConversionPlan, Imatrix, Source};
use packwise_engine::{Model, Options};
use packwise_measure::{Budget, Calibration, Corpus, Journal, Sensitivities, gptq};

use super::{Args, Method, write};
use crate::measuring::{SAMPLED_TOKENS, read_text, sample_text};
use crate::progress::with_progress;
use crate::source::Original;

/// The chunks that an imatrix is measured on if it only fills in a given one, or only guides the choice of types.
const FEW_CHUNKS: usize = 8;

pub(super) fn convert(args: &Args, source: &Source, given: Option<Imatrix>) -> anyhow::Result<()> {
    let budget = args.bpw.map(Budget::BitsPerWeight).or(args.size.map(Budget::Bytes));
    let overhead = args.split(ConversionPlan::lossless(source, args.encoder(given.as_ref()))?).overhead()?;
    let tensor_bytes = budget.map(|budget| budget.tensor_bytes(source, overhead)).transpose()?;
    let uses_feedback = args.method == Method::Gptq;
    ensure!(
        !uses_feedback || budget.is_some() || args.mix.takes_feedback(),
        "--method gptq does nothing for {}; give a --type from IQ2_XXS to Q6_K, or a --size",
        args.mix
    );
    let text = args.file.as_deref().map(|path| read_text(Some(path))).transpose()?;

    let original = Original::of(source)?;
    let mut options = Options::default();
    options.threads = Some(args.encoder(None).threads().get());
    let mut model = Model::load(&original.file, &options)?;
    ensure!(model.has_logits(), "calibration measures logits, which an embedding model lacks; use --type alone");
    let folder = args.output.with_added_extension("resume");
    if folder.is_dir() {
        tracing::info!("resuming from {}, as far as the source and the options are the same", folder.display());
    }
    let journal = Journal::new(&folder, source)?;

    let tokens = args.tokens.unwrap_or(SAMPLED_TOKENS);
    let Calibration { corpus, imatrix } = match text {
        None => sample_text(source, &original.file, options.threads, tokens)?,
        Some(text) => {
            let length = Calibration::CHUNK_TOKENS.min(model.context());
            let corpus = Corpus::all(&original.file, &text, length)?;
            let measured_on = match (uses_feedback, budget) {
                // Every matrix that the text reaches gets a Hessian instead.
                (true, None) => corpus.spread(1),
                (false, _) if given.is_none() => corpus.clone(),
                _ => corpus.spread(FEW_CHUNKS),
            };
            tracing::info!("measuring importance on {} tokens", measured_on.tokens());
            let Calibration { imatrix, .. } = with_progress("measuring importance", |progress| {
                Calibration::measure(&mut model, &measured_on, &journal, progress)
            })?;
            Calibration { corpus: corpus.spread(tokens.div_ceil(length)), imatrix }
        }
    };
    drop(model);
    // A given matrix may lack some tensors: llama.cpp's leave out the head.
    let imatrix = given.unwrap_or_else(|| imatrix.clone()).fill_from(imatrix);
    let encoder = args.encoder(Some(&imatrix));

    let mut plan = match tensor_bytes {
        None => ConversionPlan::new(source, encoder, args.mix)?,
        Some(tensor_bytes) => {
            tracing::info!("measuring each tensor's sensitivity");
            let sensitivities = with_progress("measuring sensitivity", |progress| {
                Sensitivities::measure_resuming(&original.file, source, encoder, &corpus, Some(&journal), progress)
            })?;
            let (plan, divergence) = sensitivities.plan(source, encoder, tensor_bytes)?;
            let when = if uses_feedback { ", before error feedback" } else { "" };
            tracing::info!("the best mix that fits should have a mean KL of about {divergence:.4} on that text{when}");
            plan
        }
    };
    if uses_feedback {
        tracing::info!("quantizing with error feedback from {} tokens", corpus.tokens());
        plan =
            with_progress("quantizing", |progress| gptq((&original.file, source), plan, &corpus, &journal, progress))?;
    }
    write(args, source, plan)?;
    journal.remove();
    Ok(())
}
