//! How versions of a model differ from a reference, and whether a difference is a fault.
//!
//! A fault is a difference that quantization does not explain: a setting, a tokenizer or a template that would change
//! the output, or a tensor that is further from the reference than its type accounts for. The KL divergence is
//! reported, but is no fault by itself: a sound two-bit file has a large one.

mod outputs;
mod projector;
mod settings;
mod tensors;

use std::collections::BTreeMap;

use packwise_arch::Description;
use packwise_engine::{Model, Options};
use packwise_gguf::Gguf;
use serde::Serialize;

use self::outputs::{Outputs, first_parting_layer};
pub(crate) use self::tensors::TensorError;
use crate::{Corpus, Progress, Result, Text};

/// The rating of a file that has no fault, but is of little use.
pub(crate) const SEVERE: &str = "severe loss";

/// One side of a comparison.
pub struct Subject {
    pub name: String,
    pub file: Gguf,
}

#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    pub(crate) reference: String,
    pub(crate) text: String,
    /// The tokens of KV cache that a candidate's memory counts.
    #[serde(skip)]
    pub(crate) context: usize,
    /// The budget to recommend a candidate for.
    #[serde(skip)]
    pub(crate) memory: Option<u64>,
    pub candidates: Vec<Candidate>,
}

/// The findings for one version.
#[derive(Debug, Serialize)]
pub struct Candidate {
    pub(crate) model: String,
    pub(crate) sound: bool,
    pub(crate) verdict: String,
    /// The verdict in a word or two.
    pub(crate) rating: &'static str,
    pub(crate) file_bytes: u64,
    /// The file and one sequence's KV cache.
    pub(crate) memory_bytes: u64,
    pub(crate) bits_per_weight: f64,
    #[serde(flatten)]
    pub(crate) outputs: Outputs,
    pub(crate) differences: Vec<Difference>,
    pub(crate) tensors: Vec<TensorError>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Difference {
    /// `config`, `tokenizer`, `template`, `tensor`, `projector` or `output`.
    pub kind: &'static str,
    pub name: String,
    pub fault: bool,
    pub detail: String,
}

impl Difference {
    fn fault(kind: &'static str, name: &str, detail: impl Into<String>) -> Self {
        Self { kind, name: name.to_owned(), fault: true, detail: detail.into() }
    }

    fn note(kind: &'static str, name: &str, detail: impl Into<String>) -> Self {
        Self { fault: false, ..Self::fault(kind, name, detail) }
    }
}

impl Comparison {
    pub fn found_a_fault(&self) -> bool {
        self.candidates.iter().any(|candidate| !candidate.sound)
    }
}

/// Compares each candidate with `reference`. The corpus is `text` in the reference's tokens.
pub fn compare(
    reference: &Subject,
    candidates: &[Subject],
    (text, corpus): (&Text, &Corpus),
    options: &Options,
    progress: Progress,
) -> Result<Comparison> {
    compare_with_projectors(reference, candidates, &[], (text, corpus), options, progress)
}

/// The same for models that may see. `projectors` has the file with the reference's tower, and then each candidate's.
pub fn compare_with_projectors(
    reference: &Subject,
    candidates: &[Subject],
    projectors: &[Option<Gguf>],
    (text, corpus): (&Text, &Corpus),
    options: &Options,
    progress: Progress,
) -> Result<Comparison> {
    let mut model = Model::load(&reference.file, options)?;
    let examine = |(index, subject): (usize, &Subject)| {
        let progress = |done, total| progress(index * total + done, candidates.len() * total);
        let projectors = [0, 1 + index].map(|side| projectors.get(side).and_then(Option::as_ref));
        examine((&reference.file, &mut model), subject, projectors, (text, corpus), options, &progress)
    };
    let candidates = candidates.iter().enumerate().map(examine).collect::<Result<_>>()?;
    Ok(Comparison {
        reference: reference.name.clone(),
        text: corpus.name.clone(),
        context: model.context(),
        memory: None,
        candidates,
    })
}

fn examine(
    (reference, reference_model): (&Gguf, &mut Model),
    Subject { name, file }: &Subject,
    projectors: [Option<&Gguf>; 2],
    (text, corpus): (&Text, &Corpus),
    options: &Options,
    progress: Progress,
) -> Result<Candidate> {
    let (mut differences, mut tensors, mut outputs) = (Vec::new(), Vec::new(), Outputs::default());
    match Description::from_gguf(file) {
        Err(error) => differences.push(Difference::fault("config", "model", format!("it cannot be run: {error}"))),
        Ok(description) => {
            let sides = [(reference, reference_model.description()), (file, &description)];
            differences.extend(settings::config(sides));
            tensors = tensors::compare(sides, &mut differences)?;
            if description.blueprint().vocabulary == reference_model.vocabulary() {
                let mut model = Model::load(file, options)?;
                outputs = Outputs::measure(reference_model, &mut model, corpus, progress)?;
                let is_faulty = differences.iter().any(|difference| difference.fault);
                if outputs.mean_kl.is_some()
                    && is_faulty
                    && let Some(control) = control(reference, file, &tensors)
                {
                    let mut control = Model::load(&control, options)?;
                    outputs.first_parting_layer = first_parting_layer(&mut control, &mut model, &corpus.chunks[0])?;
                }
                differences.extend(outputs.fault());
            }
            let sides = [(reference_model.description(), projectors[0]), (&description, projectors[1])];
            tensors.extend(projector::compare(sides, &mut differences)?);
        }
    }
    differences.extend(settings::tokenizer(reference.metadata(), file.metadata(), text)?);
    differences.extend(settings::templates(reference.metadata(), file.metadata()));
    differences.extend(calibrated_on(file, text));
    differences.sort_by_key(|difference| !difference.fault);

    let faults = differences.iter().filter(|difference| difference.fault).count();
    let total = |size: fn(&packwise_gguf::TensorInfo) -> usize| file.tensors().iter().map(|t| size(t)).sum::<usize>();
    let (rating, verdict) = verdict(faults, &outputs);
    let cache_bytes = reference_model.sequence().bytes_to_extend(reference_model.context());
    Ok(Candidate {
        model: name.clone(),
        sound: faults == 0,
        verdict,
        rating,
        memory_bytes: file.file_bytes() + cache_bytes as u64,
        file_bytes: file.file_bytes(),
        bits_per_weight: 8.0 * total(|info| info.byte_len()) as f64 / total(|info| info.values()).max(1) as f64,
        outputs,
        differences,
        tensors,
    })
}

/// Quantization makes two files differ from the first layer on. So the control is the reference with the candidate's
/// sound tensors: it matches the candidate bit for bit until a fault takes effect. That needs both to have one layout.
fn control(reference: &Gguf, candidate: &Gguf, tensors: &[TensorError]) -> Option<Gguf> {
    let mut sound = BTreeMap::<&str, bool>::new();
    for tensor in tensors {
        // A fused tensor is sound if all its parts are.
        *sound.entry(tensor.interchangeable.as_ref()?).or_insert(true) &= !tensor.fault;
    }
    let names = sound.into_iter().filter_map(|(name, is_sound)| is_sound.then_some(name));
    Some(reference.with_tensors(names.filter_map(|name| candidate.tensor(name)).cloned()))
}

/// A file scores too well on the text that it was calibrated on. It records only that text's name.
fn calibrated_on(file: &Gguf, text: &Text) -> Option<Difference> {
    let dataset: &str = file.metadata().require("quantize.imatrix.dataset").ok()?;
    let detail =
        format!("it was calibrated on {}, so its figures here are too good; give another text with --file", text.name);
    (dataset.rsplit(['/', '\\']).next() == Some(&text.name)).then(|| Difference::note("output", "text", detail))
}

/// A rating, and a sentence.
fn verdict(faults: usize, outputs: &Outputs) -> (&'static str, String) {
    let sound = |loss: &str| format!("Sound: it is the same model, and loses {loss} to quantization.");
    match (faults, outputs.mean_kl) {
        (1, _) => ("FAULTY", "Faulty: 1 difference that quantization does not explain.".into()),
        (2.., _) => ("FAULTY", format!("Faulty: {faults} differences that quantization does not explain.")),
        (0, None) => ("no fault", "Sound: it is the same model.".into()),
        (0, Some(..0.005)) => ("almost no loss", sound("next to nothing")),
        (0, Some(..0.05)) => ("small loss", sound("little")),
        (0, Some(..0.25)) => ("noticeable loss", sound("a noticeable amount")),
        (0, Some(_)) => (SEVERE, "Degraded: it has no fault, but loses a great deal to quantization.".into()),
    }
}
