//! How answers are generated. Flags, `/set` and an Ollama model's parameters all change these.

use std::fmt::{self, Display};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use packwise_engine::Sampling;
use packwise_generation::GenerationParams;

use super::schema::Schema;

#[derive(Clone)]
pub(super) struct Settings {
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    pub stop: Vec<String>,
    pub reasoning_effort: Option<String>,
    pub schema: Option<Schema>,
}

impl Settings {
    pub fn params(&self) -> GenerationParams {
        let mut params = GenerationParams::new(self.sampling.clone());
        params.max_tokens = self.max_tokens.unwrap_or(usize::MAX);
        params
    }

    /// Changes one setting, by its flag's name or Ollama's. After an error, nothing has changed.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let mut sampling = self.sampling.clone();
        // Ollama and llama.cpp write -1 for no limit and no seed.
        let is_off = ["off", "-1", "-2"].contains(&value);
        match name.trim_start_matches('-').replace('_', "-").as_str() {
            "temp" | "temperature" => sampling.temperature = number(name, value)?,
            "top-k" => sampling.top_k = if is_off { 0 } else { number(name, value)? },
            "top-p" => sampling.top_p = number(name, value)?,
            "min-p" => sampling.min_p = number(name, value)?,
            "repeat-penalty" => sampling.repetition_penalty = number(name, value)?,
            "repeat-last-n" => sampling.repeat_last_n = if value == "-1" { usize::MAX } else { number(name, value)? },
            "frequency-penalty" => sampling.frequency_penalty = number(name, value)?,
            "presence-penalty" => sampling.presence_penalty = number(name, value)?,
            "seed" => sampling.seed = if is_off { None } else { Some(number(name, value)?) },
            "max-tokens" | "num-predict" => {
                self.max_tokens =
                    if is_off { None } else { Some(number::<std::num::NonZeroUsize>(name, value)?.get()) };
            }
            "stop" if value == "off" => self.stop.clear(),
            "stop" => {
                let texts = shlex::split(value).filter(|texts| !texts.is_empty() && !texts.contains(&String::new()));
                self.stop = texts.context("stop takes texts, quoted as in a shell, or off")?;
            }
            "reasoning-effort" => {
                let levels = ["none", "minimal", "low", "medium", "high", "default"];
                ensure!(levels.contains(&value), "reasoning-effort takes none, low, medium, high or default");
                self.reasoning_effort = (value != "default").then(|| value.to_owned());
            }
            "schema" if value == "off" => self.schema = None,
            "schema" => {
                ensure!(!value.is_empty(), "schema takes a file, or off");
                let path =
                    if value.starts_with('{') { Path::new(value).into() } else { super::commands::typed_path(value) };
                self.schema = Some(Schema::read(&path)?);
            }
            "ctx" | "num-ctx" => {
                bail!("the context is set when the model loads: /save the chat, and start again with --ctx")
            }
            _ => bail!("there is no setting {name}; /set lists them"),
        }
        sampling.validate()?;
        self.sampling = sampling;
        Ok(())
    }
}

fn number<T: FromStr<Err: Display>>(name: &str, value: &str) -> Result<T> {
    value.parse().map_err(|cause| anyhow!("{name} takes a number, and not {value:?} ({cause})"))
}

/// A line for each setting, as `/set` takes it.
impl Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let sampling = &self.sampling;
        let or_off = |value: Option<String>| value.unwrap_or_else(|| "off".into());
        let stop = shlex::try_join(self.stop.iter().map(String::as_str)).ok().filter(|texts| !texts.is_empty());
        let lines = [
            ("temp", sampling.temperature.to_string()),
            ("top-k", sampling.top_k.to_string()),
            ("top-p", sampling.top_p.to_string()),
            ("min-p", sampling.min_p.to_string()),
            ("repeat-penalty", sampling.repetition_penalty.to_string()),
            ("repeat-last-n", i32::try_from(sampling.repeat_last_n).unwrap_or(-1).to_string()),
            ("frequency-penalty", sampling.frequency_penalty.to_string()),
            ("presence-penalty", sampling.presence_penalty.to_string()),
            ("seed", or_off(sampling.seed.map(|seed| seed.to_string()))),
            ("max-tokens", or_off(self.max_tokens.map(|count| count.to_string()))),
            ("stop", or_off(stop)),
            ("reasoning-effort", self.reasoning_effort.as_deref().unwrap_or("default").to_owned()),
            ("schema", or_off(self.schema.as_ref().map(|schema| schema.name.clone()))),
        ];
        f.write_str(&lines.map(|(name, value)| format!("  {name:18} {value}")).join("\n"))
    }
}
