//! ExLlamaV2 saves its own modules and not the checkpoint's. This turns them back into transformers' parameters.
//!
//! It adds Gemma's 1 to the norms while it runs, but subtracts it again when it saves them.

use packwise_arch::Description;

use crate::checkpoint::parameter::{Parameter, Parameters, Quantized};
use crate::{Error, Result};

/// ExLlamaV2's names for parts of GPT-2, and transformers'. They are replaced in this order.
const GPT2_NAMES: &[(&str, &str)] = &[
    ("model.embed_tokens.", "transformer.wte."),
    ("model.wpe.", "transformer.wpe."),
    ("model.norm.", "transformer.ln_f."),
    ("model.layers.", "transformer.h."),
    (".self_attn.o_proj.", ".attn.c_proj."),
    (".self_attn.", ".attn."),
];

/// The fused modules of Phi-3 and GPT-2, and the parts that ExLlamaV2 splits them into.
const FUSED: &[(&str, &[&str])] = &[
    (".qkv_proj.", &[".q_proj.", ".k_proj.", ".v_proj."]),
    (".c_attn.", &[".q_proj.", ".k_proj.", ".v_proj."]),
    (".gate_up_proj.", &[".gate_proj.", ".up_proj."]),
];

/// The outputs of several matrices or biases, one after another and cut to `shape`.
struct Joined {
    shape: Vec<usize>,
    parts: Vec<Parameter>,
}

pub(super) fn restore(mut parameters: Parameters, model: &Description) -> Result<Parameters> {
    if model.architecture() == "gpt2" {
        let rename = |name: String| GPT2_NAMES.iter().fold(name, |name, (theirs, ours)| name.replacen(theirs, ours, 1));
        parameters = parameters.into_iter().map(|(name, parameter)| (rename(name), parameter)).collect();
    }
    for link in model.links() {
        if let Some((fused, parts)) = FUSED.iter().find(|(fused, _)| link.parameter.contains(fused)) {
            let names: Vec<String> = parts.iter().map(|part| link.parameter.replace(fused, part)).collect();
            if names.iter().all(|name| parameters.contains_key(name)) {
                let parts = names.iter().filter_map(|name| parameters.remove(name)).collect();
                parameters.insert(link.parameter.clone(), join(&link.parameter, parts)?);
            }
        }
    }

    // A tied head is written out as a quantized copy of the embedding, which is there in full.
    let is_tied = model.links().iter().all(|link| link.parameter != "lm_head.weight");
    let is_head = |name: &str| model.linked_name(name) == "lm_head.weight";
    parameters.retain(|name, _| !(is_tied && is_head(name)));
    let vocabulary = model.blueprint().vocabulary;
    for (name, parameter) in &mut parameters {
        match (parameter.shape(), &*parameter) {
            (&[padded, inputs], _) if (vocabulary + 1..vocabulary + 32).contains(&padded) && is_head(name) => {
                *parameter =
                    Parameter::quantized(Joined { shape: vec![vocabulary, inputs], parts: vec![parameter.clone()] });
            }
            ([_, _], Parameter::Plain(norm))
                if name.ends_with(".q_norm.weight") || name.ends_with(".k_norm.weight") =>
            {
                let problem = "differs between heads, but this architecture has one norm for them all";
                *parameter = Parameter::Plain(norm.repeated_slice().ok_or_else(|| Error::tensor(name, problem))?);
            }
            _ => {}
        }
    }
    Ok(parameters)
}

fn join(name: &str, parts: Vec<Parameter>) -> Result<Parameter> {
    let mut shape = parts[0].shape().to_vec();
    if shape.is_empty() || parts.iter().any(|part| part.shape().get(1..) != shape.get(1..)) {
        return Err(Error::tensor(name, "is stored in parts whose shapes do not fit together"));
    }
    shape[0] = parts.iter().map(|part| part.shape()[0]).sum();
    Ok(Parameter::quantized(Joined { shape, parts }))
}

impl Quantized for Joined {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn matrix(&self, _: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for part in &self.parts {
            bytes.extend_from_slice(bytemuck::cast_slice(&part.values(0, 1)?));
        }
        bytes.truncate(4 * self.shape.iter().product::<usize>());
        Ok(bytes)
    }

    fn has_fixed_axes(&self) -> bool {
        true
    }
}
