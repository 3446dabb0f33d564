//! peft's `adapter_config.json`. Ranks and targets show in the tensors, so it is read for the scales, and for
//! settings that make an adapter more than a sum of low-rank products.

use regex_automata::meta::Regex;
use serde_json::{Map, Value as Json};

use crate::{Error, Result};

/// Settings that are read here, or that act only on which matrices there are and how they are trained.
const UNDERSTOOD: &[&str] = &[
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "target_modules_to_tie",
    "target_parameters",
    "task_type",
    "use_rslora",
];
/// Ways to initialize that leave the base weights alone. Others, such as PiSSA, subtract the initial update from them.
const PLAIN_INITS: &[&str] = &["gaussian", "eva", "orthogonal"];

pub(super) struct PeftConfig {
    alpha: f64,
    alphas: Vec<(Regex, f64)>,
    rank_stabilized: bool,
    target_parameters: Vec<String>,
}

impl PeftConfig {
    pub fn new(config: &Json) -> Result<Self> {
        check(config)?;
        let bad = |name: &str, what: &str| Error::Adapter(format!("has a config whose {name} is not {what}"));
        let number = |name, value: &Json| value.as_f64().ok_or_else(|| bad(name, "a number"));
        let alpha_for = |(pattern, alpha): (&String, &Json)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            let regex = regex.map_err(|_| bad(&format!("alpha_pattern {pattern:?}"), "a plain regular expression"))?;
            Ok((regex, number("alpha_pattern", alpha)?))
        };
        let (none, patterns) = (Map::new(), &config["alpha_pattern"]);
        let patterns = patterns.as_object().or(patterns.is_null().then_some(&none));
        let stabilized = &config["use_rslora"];
        let parameters = config["target_parameters"].as_array().into_iter().flatten();
        Ok(Self {
            alpha: number("lora_alpha", &config["lora_alpha"])?,
            alphas: patterns
                .ok_or_else(|| bad("alpha_pattern", "an object"))?
                .iter()
                .map(alpha_for)
                .collect::<Result<_>>()?,
            rank_stabilized: !stabilized.is_null()
                && stabilized.as_bool().ok_or_else(|| bad("use_rslora", "true or false"))?,
            target_parameters: parameters.filter_map(|name| name.as_str().map(str::to_owned)).collect(),
        })
    }

    /// The LoRA scale for a module, or for a parameter that is targeted by its own name.
    pub fn scale(&self, name: &str, rank: usize) -> f32 {
        let alpha = self.alphas.iter().find(|(pattern, _)| pattern.is_match(name)).map_or(self.alpha, |found| found.1);
        (alpha / if self.rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }) as f32
    }

    pub fn targets_parameter(&self, name: &str) -> bool {
        self.target_parameters.iter().any(|target| name == target || name.ends_with(&format!(".{target}")))
    }
}

/// Refuses the config of anything but plain LoRA. A setting that is not known must be off.
pub(super) fn check(config: &Json) -> Result<()> {
    if config["peft_type"] != "LORA" {
        return Err(beyond_lora("peft_type", &config["peft_type"]));
    }
    let is_plain = |(name, value): &(&String, &Json)| match (name.as_str(), value) {
        (_, Json::Null | Json::Bool(false)) | ("peft_type", _) | ("init_lora_weights", Json::Bool(true)) => true,
        ("init_lora_weights", Json::String(init)) => PLAIN_INITS.contains(&&*init.to_lowercase()),
        ("bias", bias) => *bias == "none",
        (_, Json::Array(items)) if items.is_empty() => true,
        (_, Json::Object(fields)) if fields.is_empty() => true,
        (name, _) => UNDERSTOOD.contains(&name),
    };
    let other = config.as_object().into_iter().flatten().find(|setting| !is_plain(setting));
    other.map_or(Ok(()), |(name, value)| Err(beyond_lora(name, value)))
}

fn beyond_lora(name: &str, value: &Json) -> Error {
    Error::Adapter(format!(
        "has {name} = {value}, which plain LoRA cannot express; merge it into its model with packwise.save_gguf \
         (without adapter=True), and run that"
    ))
}
