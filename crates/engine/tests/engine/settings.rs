//! Settings survive the trip from a config to a file and back, or are refused by name.

use packwise_arch::Description;
use serde_json::{Value as Json, json};

use crate::tiny;

fn changed(name: &str, changes: Json) -> Json {
    let mut config = tiny::config(name);
    tiny::merged(&mut config, changes);
    config
}

#[test]
fn the_config_made_from_a_file_converts_to_that_file() {
    let factors: Vec<f64> = (0..16).map(|pair| 1.0 + f64::from(pair) / 4.0).collect();
    let scalings = [
        json!({"type": "linear", "factor": 2.5}),
        json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512, "beta_fast": 16}),
        json!({"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4,
               "original_max_position_embeddings": 512}),
        json!({"rope_type": "longrope", "short_factor": vec![1.5; 16], "long_factor": factors, "attention_factor": 1.25,
               "original_max_position_embeddings": 512}),
    ];
    let scaled = scalings.map(|scaling| changed("llama", json!({"rope_scaling": scaling})));
    let others = ["mixtral", "qwen2", "qwen3", "gemma3", "phi3", "bert"];
    for config in tiny::DECODERS.into_iter().chain(others).map(tiny::config).chain(scaled) {
        let first = tiny::conversion(&config).unwrap();
        let loaded = Description::from_gguf(&tiny::converted(&first)).unwrap().for_transformers();
        let second = tiny::conversion(&loaded["config"]).unwrap();
        assert_eq!(second.metadata, first.metadata);
        assert_eq!(second.generated, first.generated);
        assert_eq!(loaded["links"], first.description.for_transformers()["links"]);
    }
}

#[test]
fn settings_that_a_file_cannot_hold_are_refused_by_name() {
    let cases = [
        ("llama", "hidden_act", json!("relu")),
        ("llama", "rope_scaling", json!({"rope_type": "dynamic", "factor": 2})),
        ("llama", "partial_rotary_factor", json!(0.5)),
        ("llama", "num_key_value_heads", json!(3)),
        ("llama", "is_causal", json!(false)),
        ("llama", "per_layer_config", json!({"1": {"rms_norm_eps": 0.1}})),
        ("mistral", "layer_types", json!(["sliding_attention", "full_attention"])),
        ("gemma2", "attn_logit_softcapping", json!(0)),
        ("gemma4", "per_layer_config", json!({"0": {"sliding_window": 3}})),
        ("qwen2", "use_sliding_window", json!(true)),
        ("qwen2_moe", "norm_topk_prob", json!(true)),
        ("qwen2_moe", "mlp_only_layers", json!([0])),
        ("qwen2_moe", "num_experts_per_tok", json!(5)),
        ("gemma2", "query_pre_attn_scalar", json!(100)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma4", "use_bidirectional_attention", json!("all")),
        ("gpt_oss", "swiglu_limit", json!(5)),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true)),
        ("bert", "position_embedding_type", json!("relative_key")),
    ];
    for (name, setting, value) in cases {
        let refusal = tiny::conversion(&changed(name, json!({setting: value}))).unwrap_err().to_string();
        assert!(refusal.contains(setting), "{refusal}");
    }
}

#[test]
fn a_multimodal_config_gives_its_text_model() {
    let text = tiny::config("gemma3_text");
    let whole = json!({"model_type": "gemma3", "text_config": text, "vision_config": {"hidden_size": 7}});
    assert_eq!(tiny::conversion(&whole).unwrap().metadata, tiny::conversion(&text).unwrap().metadata);
}
