//! Tiny random models, one for each kind of layer.

use std::collections::BTreeMap;

use packwise_arch::{Conversion, Error, Recipe, Role};
use packwise_engine::{Feed, Model, Options, Sequence, Want};
use packwise_gguf::{Gguf, Metadata, Tensor, TensorInfo, TensorType, Writer};
use serde_json::{Value as Json, json};

pub const VOCABULARY: u32 = 48;
pub const WINDOW: usize = 40;

pub fn config(model_type: &str) -> Json {
    let mut config = json!({
        "model_type": model_type, "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64,
        "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
        "max_position_embeddings": 2048, "sliding_window": WINDOW, "query_pre_attn_scalar": 32,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
    });
    let own = match model_type {
        "qwen3_5_moe" => json!({
            "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
            "linear_key_head_dim": 16, "linear_value_head_dim": 8, "linear_conv_kernel_dim": 4,
        }),
        "gemma4" => json!({
            "num_hidden_layers": 4, "sliding_window_pattern": 2, "global_head_dim": 64, "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 32, "enable_moe_block": true, "top_k_experts": 2,
        }),
        "lfm2" => json!({"full_attn_idxs": [1], "block_multiple_of": 32}),
        "gpt2" => json!({"n_layer": 2, "n_embd": 32, "n_head": 1, "n_positions": 2048}),
        _ => json!({}),
    };
    merged(&mut config, own);
    config
}

pub fn merged(config: &mut Json, changes: Json) {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
}

pub const DECODERS: [&str; 9] =
    ["llama", "mistral", "qwen2_moe", "qwen3_5_moe", "gemma2", "gemma4", "gpt_oss", "lfm2", "gpt2"];

/// Plans a conversion, making up each tensor that it asks for.
pub fn conversion(config: &Json) -> Result<Conversion, Error> {
    let mut shapes = BTreeMap::<String, Vec<usize>>::new();
    loop {
        match Conversion::new(config, shapes.iter().map(|(name, shape)| (&name[..], &shape[..]))) {
            Err(Error::MissingTensor(name)) => shapes.insert(name, Vec::new()),
            Err(Error::Shape { name, expected, .. }) => shapes.insert(name, expected),
            outcome => return outcome,
        };
    }
}

/// A file with random Q8_0 matrices.
pub fn converted(conversion: &Conversion) -> Gguf {
    let mut random = fastrand::Rng::with_seed(0);
    let learned = conversion.recipes.iter().map(|Recipe { link, .. }| {
        let offset = if link.tensor.ends_with("ssm_a") { -0.3 } else { f32::from(link.tensor.contains("norm")) };
        let values = (0..link.shape.iter().product()).map(|_: usize| offset + 0.5 * (random.f32() - 0.5)).collect();
        let kind = if link.role == Role::Matrix { TensorType::Q8_0 } else { TensorType::F32 };
        (&link.tensor, kind, link.shape.iter().rev().copied().collect(), values)
    });
    let generated =
        conversion.generated.iter().map(|(name, values)| (name, TensorType::F32, vec![values.len()], values.clone()));
    let tensors = learned.chain(generated).map(|(name, kind, dims, values): (_, _, Vec<_>, Vec<_>)| {
        let info = TensorInfo::new(name, kind, &dims).unwrap();
        let mut bytes = vec![0; info.byte_len()];
        packwise_kernels::quantize(kind, &values, &mut bytes).unwrap();
        Tensor::from_bytes(info, bytes).unwrap()
    });
    written(&conversion.metadata, &tensors.collect::<Vec<_>>())
}

pub fn written(metadata: &Metadata, tensors: &[Tensor]) -> Gguf {
    // Thousands of files are written, and each is flushed to its disk.
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let infos: Vec<TensorInfo> = tensors.iter().map(|tensor| tensor.info().clone()).collect();
    let mut writer = Writer::create(folder.path().join("tiny.gguf"), metadata, &infos).unwrap();
    tensors.iter().for_each(|tensor| writer.write(tensor.data()).unwrap());
    Gguf::from_bytes(std::fs::read(&writer.finish().unwrap()[0]).unwrap()).unwrap()
}

pub fn file(model_type: &str) -> Gguf {
    converted(&conversion(&config(model_type)).unwrap())
}

pub fn load(file: &Gguf, threads: usize) -> packwise_engine::Result<Model> {
    let mut options = Options::default();
    options.threads = Some(threads);
    Model::load(file, &options)
}

pub fn tokens(random: &mut fastrand::Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| random.u32(..VOCABULARY)).collect()
}

pub fn all_logits(model: &mut Model, sequence: &mut Sequence, tokens: &[u32]) -> Vec<f32> {
    model.forward(&mut [Feed::new(sequence, tokens, Want::All)]).unwrap().to_vec()
}
