//! Writing a model, or its adapter, as a GGUF file. Python decides what has changed and supplies the values.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;

use packwise_convert::{self as convert, Mix, PeftLayer};
use packwise_gguf::{Gguf, TensorType, Value};
use packwise_text::AddedToken;
use pyo3::prelude::*;
use serde_json::Value as Json;

use crate::packed::kind_named;
use crate::refusal;
use crate::tensor::Tensor;

#[pyclass]
pub struct Export(convert::Export);

#[derive(FromPyObject)]
enum Setting {
    Id(u32),
    Text(String),
    Texts(Vec<String>),
}

/// A tensor's name, the index of one of its matrices, and where to send that.
type Request = (String, usize, mpsc::Sender<(TensorType, Vec<u8>)>);

#[pymethods]
impl Export {
    #[staticmethod]
    fn from_gguf(path: PathBuf) -> PyResult<Self> {
        convert::Export::from_gguf(&Gguf::open(path).map_err(refusal)?).map(Self).map_err(refusal)
    }

    #[staticmethod]
    fn from_config(config: &str, name: &str) -> PyResult<Self> {
        convert::Export::from_config(&json(config)?, name).map(Self).map_err(refusal)
    }

    /// The tower in the file `path`, which goes with the language model in `model`.
    #[staticmethod]
    fn from_projector(path: PathBuf, model: PathBuf) -> PyResult<Self> {
        let [file, model] = [path, model].map(|path| Gguf::open(path).map_err(refusal));
        convert::Export::from_projector(&file?, &model?).map(Self).map_err(refusal)
    }

    #[staticmethod]
    fn projector_from_config(config: &str, name: &str) -> PyResult<Self> {
        convert::Export::projector_from_config(&json(config)?, name).map(Self).map_err(refusal)
    }

    fn accompany(&mut self, model: PathBuf) -> PyResult<()> {
        self.0.accompany(&Gguf::open(model).map_err(refusal)?).map_err(refusal)
    }

    fn reconfigure(&mut self, config: &str) -> PyResult<()> {
        self.0.reconfigure(&json(config)?).map_err(refusal)
    }

    /// Has changed tensors written in the types that they have in the base.
    fn keep_types(&mut self) {
        self.0.keeps_types = true;
    }

    /// Runs the base, so that these tensors' scales can be refitted to its activations. If it cannot be run, returns why.
    fn measure_directions(
        &mut self,
        py: Python,
        changed: Vec<String>,
        threads: NonZeroUsize,
    ) -> PyResult<Option<String>> {
        let Some((base, tensors)) = self.0.refittable(&changed) else { return Ok(None) };
        let mut signals = Ok(());
        let mut is_interrupted = || {
            signals = Python::attach(|py| py.check_signals());
            signals.is_err()
        };
        let measured = py.detach(|| packwise_measure::directions(base, &tensors, threads, &mut is_interrupted));
        signals?;
        match measured {
            Ok(directions) => self.0.directions = Arc::new(directions),
            Err(error) => return Ok(Some(error.to_string())),
        }
        Ok(None)
    }

    fn untie(&mut self) {
        self.0.untie();
    }

    /// The model's class, config and links as JSON.
    fn describe(&self) -> String {
        self.0.description().for_transformers().to_string()
    }

    fn linked_name(&self, parameter: &str) -> String {
        self.0.description().linked_name(parameter)
    }

    fn ignores(&self, parameter: &str) -> bool {
        self.0.description().ignores(parameter)
    }

    fn import_tokenizer(&mut self, folder: PathBuf) -> PyResult<()> {
        self.0.import_tokenizer(&folder).map_err(refusal)
    }

    fn amend_vocabulary(&mut self, added: Vec<AddedToken>) -> PyResult<()> {
        self.0.amend_vocabulary(&added).map_err(refusal)
    }

    /// Writes the settings of a generation config, and returns a warning if some are left out.
    fn amend_generation(&mut self, config: &str) -> PyResult<Option<String>> {
        packwise_text::amend_generation(&mut self.0.metadata, &json(config)?).map_err(refusal)
    }

    /// Sets a key of the metadata, or with `None` removes it.
    fn set(&mut self, key: &str, value: Option<Setting>) {
        let value = match value {
            Some(Setting::Id(id)) => Value::from(id),
            Some(Setting::Text(text)) => text.into(),
            Some(Setting::Texts(texts)) => texts.into(),
            None => return drop(self.0.metadata.remove(key)),
        };
        self.0.metadata.set(key, value);
    }

    /// Writes the model, and returns each tensor's type. `supply(name, index)` gives the type and the blocks of one
    /// matrix of each tensor in `supplied`.
    fn write(
        &self,
        path: PathBuf,
        supplied: HashMap<String, String>,
        supply: Bound<PyAny>,
        mix: Option<&str>,
        threads: NonZeroUsize,
    ) -> PyResult<Vec<(String, &'static str)>> {
        let unknown =
            |choices| refusal(format!("kind cannot be {:?}: {choices}; or \"same\"", mix.unwrap_or_default()));
        let mix = mix.map(str::parse::<Mix>).transpose().map_err(unknown)?;
        let supplied = supplied.into_iter().map(|(name, kind)| Ok((name, kind_named(&kind)?)));
        let supplied = supplied.collect::<PyResult<HashMap<_, _>>>()?;
        // The converter's threads ask, and this one answers: it has torch's settings, and Ctrl-C arrives here.
        let (requests, asked) = mpsc::channel::<Request>();
        let supplier = move |name: &str, index| {
            let (reply, answer) = mpsc::channel();
            let answered = requests.send((name.to_owned(), index, reply)).ok().and_then(|()| answer.recv().ok());
            answered.ok_or_else(|| convert::Error::Tensor { name: name.into(), problem: "was not supplied".into() })
        };
        let (py, supply, export) = (supply.py(), supply.clone().unbind(), &self.0);
        let tensors = py.detach(|| {
            thread::scope(|scope| {
                let writing = scope.spawn(|| export.write(&path, (&supplied, Arc::new(supplier)), mix, threads));
                let answered =
                    asked.into_iter().try_for_each(|request| Python::attach(|py| answer(supply.bind(py), request)));
                let written = writing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                answered.and_then(|()| written.map_err(refusal))
            })
        })?;
        Ok(tensors.iter().map(|info| (info.name().to_owned(), info.kind().name())).collect())
    }

    /// Writes an adapter, and returns the names of the tensors that it adds to. Each layer is a parameter's name and
    /// peft's two matrices, with the scale in the second.
    fn write_adapter(
        &self,
        path: PathBuf,
        configs: Vec<String>,
        layers: Vec<(String, Tensor, Tensor)>,
    ) -> PyResult<Vec<String>> {
        let matrix = |factor: Tensor| PyResult::Ok((factor.axes("a LoRA matrix")?, factor.floats()?.into_owned()));
        let layer = |(parameter, a, b)| Ok(PeftLayer { parameter, a: matrix(a)?, b: matrix(b)? });
        let layers = layers.into_iter().map(layer).collect::<PyResult<Vec<_>>>()?;
        let configs = configs.iter().map(|config| json(config)).collect::<PyResult<Vec<_>>>()?;
        let adapter = convert::adapter_from_peft(self.0.description(), &configs, &layers).map_err(refusal)?;
        convert::write_adapter(&adapter, self.0.description(), &path).map_err(refusal)?;
        Ok(adapter.updates().keys().cloned().collect())
    }
}

fn answer(supply: &Bound<PyAny>, (name, index, reply): Request) -> PyResult<()> {
    let (kind, blocks): (String, Tensor) = supply.call1((name, index))?.extract()?;
    // If nobody waits for it, the writing has failed, and says why itself.
    let _ = reply.send((kind_named(&kind)?, blocks.blocks()?.to_vec()));
    Ok(())
}

fn json(text: &str) -> PyResult<Json> {
    serde_json::from_str(text).map_err(|error| refusal(format!("the config is not valid JSON: {error}")))
}
