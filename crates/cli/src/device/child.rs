//! `packwise gpu-trial MODEL`, the hidden command that another one starts to try the GPU. It answers requests until its input
//! ends.

use std::io::{self, Write};
use std::path::Path;

use packwise_arch::{Description, LowRank};
use packwise_engine::trial::{self, Trial};
use packwise_engine::{Error, KvType, Options};
use packwise_gguf::Gguf;
use packwise_gpu::{self as gpu, AdapterInfo, Settings};
use serde_json::{Value, json};

use super::protocol::{ANSWER_PREFIX, Accuracy, Adapter, Baseline, Failure, Request, Setup, Times};

pub(crate) const COMMAND: &str = "gpu-trial";

pub(crate) fn run(model: &Path) -> anyhow::Result<()> {
    let mut trial = None;
    for line in io::stdin().lines() {
        let answer = answer(serde_json::from_str(&line?)?, model, &mut trial).map_err(|error| match error {
            Error::Gpu(gpu::Error::Lost(cause) | gpu::Error::Driver(cause) | gpu::Error::Open { cause, .. }) => {
                Failure::lasting(cause)
            }
            error => Failure::passing(error),
        });
        // A driver may have left a line unfinished.
        writeln!(io::stdout(), "\n{ANSWER_PREFIX}{}", json!(answer))?;
    }
    Ok(())
}

fn answer(request: Request, model: &Path, trial: &mut Option<Trial>) -> Result<Value, Error> {
    let times = |trial::Times { prefill, decode }| Times { prefill, decode };
    Ok(match (request, trial.as_mut()) {
        (Request::Adapter, _) => match AdapterInfo::find(&Settings::from_env()?) {
            Ok(AdapterInfo { name, driver, is_software, .. }) => json!(Adapter { name, driver, is_software }),
            Err(gpu::Error::NoAdapter) => Value::Null,
            Err(error) => return Err(error.into()),
        },
        (Request::Open(setup), _) => {
            let file = Gguf::open(model)?;
            let variants = trial.insert(Trial::new(&file, &options(setup, &file)?)?).variants();
            variants.into_iter().map(gpu::Variant::name).collect()
        }
        (Request::RunOnCpu, Some(trial)) => {
            let (error, measured) = trial.run_on_cpu()?;
            json!(Baseline { error, times: times(measured) })
        }
        (Request::Time(tuning), Some(trial)) => json!(times(trial.time(tuning.parse()?)?)),
        (Request::Check(tuning), Some(trial)) => {
            let trial::Accuracy { error, is_right } = trial.check(tuning.parse()?)?;
            json!(Accuracy { error, is_right })
        }
        (_, None) => return Err(gpu::Error::NoAdapter.into()),
    })
}

fn options(setup: Setup, file: &Gguf) -> Result<Options, Error> {
    let mut options = Options::default();
    (options.threads, options.exact) = (setup.threads, setup.exact);
    let kv_types = [KvType::F32, KvType::F16, KvType::Q8_0, KvType::Q4_0];
    options.kv_type = kv_types.into_iter().find(|kind| Some(format!("{kind:?}")) == setup.kv_type);
    if !setup.lora.is_empty() {
        options.adapter = Some(random_adapter(&Description::from_gguf(file)?, &setup.lora));
    }
    Ok(options)
}

/// It needs the same kernels as the real one, which may exist only in the other process's memory.
fn random_adapter(description: &Description, ranks: &[(String, usize)]) -> packwise_arch::Adapter {
    let mut random = fastrand::Rng::with_seed(0);
    let mut noise = |count: usize| (0..count).map(|_| 0.04 * (random.f32() - 0.5)).collect();
    let updates = description.targets().into_iter().filter_map(|target| {
        let (name, rank) = ranks.iter().find(|(name, _)| name == target.link.usual_name())?.clone();
        let [a, b] = [target.inputs, target.outputs].map(|size| noise(target.count * rank * size));
        Some((name, LowRank { rank, a, b }))
    });
    packwise_arch::Adapter::new(description, updates.collect())
}
