//! The tower of Gemma 4, and the patch embedder that takes its place in the unified model.

use super::{Class, Projector};
use crate::blueprint::{
    Activation, Attention, Block, Body, Clamp, ConnectorStep, ImageAttention, ImageMarkup, ImageProcessing, KvSource,
    Layer, Linear, Mlp, Norm, PatchEmbedding, PatchPositions, PositionKind, Resample, Sizing, Tower,
};
use crate::describer::{Describer, MAX_SIDE, TowerSizes, channels_first};
use crate::{Blueprint, Order, Result, Role, Transform};

pub(super) const GEMMA4: Projector = Projector {
    name: "gemma4v",
    classes: &[(
        "gemma4",
        Class::new(
            "gemma4",
            "Gemma4ForConditionalGeneration",
            r#"{"vision_config": {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16,
                "num_attention_heads": 12, "rms_norm_eps": 1e-6, "patch_size": 16, "position_embedding_size": 10240},
                "image_processor": {"do_normalize": false}}"#,
        ),
    )],
    describe,
};
pub(super) const UNIFIED: Projector = Projector {
    name: "gemma4uv",
    classes: &[(
        "gemma4",
        Class {
            renamed: &[
                ("vision_embedder.", "embed_vision."),
                ("embed_vision.embedding_projection.", "embed_vision.multimodal_embedder.embedding_projection."),
            ],
            ..Class::new(
                "gemma4_unified",
                "Gemma4UnifiedForConditionalGeneration",
                r#"{"vision_config": {"patch_size": 16, "mm_embed_dim": 3840, "mm_posemb_size": 1120,
                    "rms_norm_eps": 1e-6}, "image_processor": {"do_normalize": false}}"#,
            )
        },
    )],
    describe: describe_unified,
};

const MARKUP: ImageMarkup = ImageMarkup {
    placeholder: "<|image|>",
    fillers: &["<|image|>"],
    open: "<|image>",
    close: "<image|>",
    ..ImageMarkup::PLAIN
};
const POSITIONS: &str = "v.position_embd.weight";

/// What both models have.
struct Common {
    pooling: usize,
    output: usize,
    processing: ImageProcessing,
    image_attention: ImageAttention,
}

/// `both_ways` is the attention of a model whose image tokens see each other.
fn common(d: &mut Describer, patch_size: usize, both_ways: ImageAttention) -> Result<Common> {
    d.norm_epsilon("vision.attention.layer_norm_epsilon", "vision_config.rms_norm_eps")?;
    let pooling = d.merge("vision.projector.scale_factor", "vision_config.pooling_kernel_size", 3)?;
    // llama.cpp requires this key, and reads nothing from it.
    d.ignore_keys(&["vision.image_size"]);
    d.set_gguf_count("vision.image_size", 224);
    d.require_config("image_processor.patch_size", patch_size)?;
    d.require_config("image_processor.pooling_kernel_size", pooling)?;
    let tokens = d.bounded("vision.preproc_max_image_tokens", "image_processor.max_soft_tokens", 280, MAX_SIDE)?;
    let processing = d.processing(Sizing::Tokens(tokens), Resample::Bicubic)?;

    // llama.cpp's converter does not store this. Of the published models, those with per-layer embeddings are causal.
    const NAME: &str = "text_config.use_bidirectional_attention";
    let implied =
        if d.reads_gguf() { !d.model_has_per_layer_embeddings() } else { d.config_value(NAME).value == "vision" };
    let sees_ahead = d.gguf_value("vision.bidirectional_image_tokens").or_value(implied).flag()?;
    d.set_gguf("vision.bidirectional_image_tokens", sees_ahead);
    d.set_config(NAME, sees_ahead.then_some("vision"));
    let image_attention = if sees_ahead { both_ways } else { ImageAttention::Causal };
    Ok(Common { pooling, output: d.projection_width("mm.input_projection.weight", 0)?, processing, image_attention })
}

fn describe(d: &mut Describer) -> Result<Blueprint> {
    let sizes = d.tower_sizes(["num_hidden_layers", "num_attention_heads", "num_channels"])?;
    d.unset_config("vision_config.num_channels");
    let Common { pooling, output, mut processing, image_attention } =
        common(d, sizes.patch_size, ImageAttention::SlidingLayers)?;
    // The model itself goes on to `2 * (x - 0.5)`.
    for (mean, std) in processing.mean.iter_mut().zip(&mut processing.std) {
        *std *= 0.5;
        *mean += *std;
    }
    d.require_gelu("vision_config.hidden_activation", "gelu_pytorch_tanh")?;
    d.set_config("vision_config.num_key_value_heads", sizes.heads.query);
    d.set_config("vision_config.head_dim", sizes.heads.dim);
    let (hidden, dim) = (d.hidden, sizes.heads.dim);
    let rope = d.axial_rope((dim, false), 100.0, [1, 0], |_, pair| (4 * pair) as f32 / dim as f32)?;
    let clips = d.flag_or_tensor("v.blk.0.attn_q.input_max", "vision_config.use_clipped_linears")?;

    let patches = d.patch_projection("model.vision_tower.patch_embedder.input_proj", sizes.patch_size, false, false);
    let mut tower = Tower::new([sizes.patch_size, pooling, output], patches, processing, &MARKUP);
    let parameter = "model.vision_tower.patch_embedder.position_embedding_table";
    tower.positions = Some(positions(d, "vision_config.position_embedding_size", parameter, false)?);
    let layers = d.each_tower_layer("model.vision_tower.encoder.layers", |d, _| {
        layer(d, sizes, rope, clips.then_some(&mut tower.clamps))
    });
    tower.connector = vec![ConnectorStep::Average, ConnectorStep::Scale((hidden as f32).sqrt())];
    if d.flag_or_tensor("v.std_bias", "vision_config.standardize")? {
        let [bias, scale] = ["std_bias", "std_scale"]
            .map(|name| d.vector(&format!("v.{name}"), &format!("model.vision_tower.{name}"), hidden));
        tower.connector.push(ConnectorStep::Standardize { bias, scale });
    }
    tower.connector.extend(embedder(d, "model.embed_vision", output));
    Ok(d.tower(Tower { image_attention, ropes_halves_apart: true, ..tower }, layers, [None; 2]))
}

fn describe_unified(d: &mut Describer) -> Result<Blueprint> {
    const EPSILON: f32 = 1e-5;
    let small_patch = d.patch_size()?;
    let Common { pooling, output, processing, image_attention } = common(d, small_patch, ImageAttention::AllLayers)?;
    d.hidden = d.count("vision.embedding_length", "vision_config.mm_embed_dim")?;
    d.require_config("vision_config.output_proj_dims", d.hidden)?;
    for key in ["vision.block_count", "vision.feed_forward_length", "vision.attention.head_count"] {
        d.set_gguf_count(key, 0);
    }
    let (hidden, size) = (d.hidden, small_patch * pooling);
    let (inputs, order) = (3 * size * size, channels_first(size));

    let [weight, bias] = ["weight", "bias"].map(|part| {
        let (tensor, parameter) = (format!("v.patch_norm.1.{part}"), format!("model.embed_vision.patch_ln1.{part}"));
        Some(d.link(&tensor, &parameter, &[inputs], Role::Vector, Transform::rows(order)))
    });
    let pre_norm = Norm { centered: true, width: inputs, epsilon: EPSILON, weight, bias };
    let projection = d.linear_as(
        "v.patch_embd",
        "model.embed_vision.patch_dense",
        [hidden, inputs],
        true,
        Transform::columns(order),
    );
    let post_norm = Some(d.layer_norm_of("v.patch_norm.2", "model.embed_vision.patch_ln2", hidden, EPSILON));
    let patches = PatchEmbedding { frames: 1, pre_norm: Some(pre_norm), projections: vec![projection], post_norm };
    let mut tower = Tower::new([size, 1, output], patches, processing, &MARKUP);
    tower.positions = Some(positions(d, "vision_config.mm_posemb_size", "model.embed_vision.pos_embedding", true)?);
    let norm = d.layer_norm_of("v.patch_norm.3", "model.embed_vision.pos_norm", hidden, EPSILON);
    tower.connector.extend(embedder(d, "model.embed_vision.multimodal_embedder", output));
    Ok(d.tower(Tower { image_attention, ..tower }, Vec::new(), [Some(norm), None]))
}

/// The file has `[axes, positions, hidden]`. The parameter has its positions first if `is_swapped`.
fn positions(d: &mut Describer, name: &str, parameter: &str, is_swapped: bool) -> Result<PatchPositions> {
    let (side, hidden) = (d.size_or_stored(name, POSITIONS, 1)?, d.hidden);
    let rows = is_swapped.then_some(Order::Swapped { skip: 0, groups: 1, outer: side, inner: 2, run: 1 });
    let table = d.link(POSITIONS, parameter, &[2 * side, hidden], Role::Precise, Transform { rows, ..Transform::NONE });
    d.store_as(table, Role::Precise, &[2, side, hidden]);
    d.reshape_parameter(table, &if is_swapped { [side, 2, hidden] } else { [2, side, hidden] });
    Ok(PatchPositions { table, side, kind: PositionKind::PerAxis })
}

fn embedder(d: &mut Describer, module: &str, output: usize) -> [ConnectorStep; 2] {
    let module = format!("{module}.embedding_projection");
    let projection = d.linear("mm.input_projection", &module, [output, d.hidden], false);
    [ConnectorStep::Norm(d.unweighted_norm(d.hidden)), ConnectorStep::Linear(projection)]
}

fn layer(d: &mut Describer, sizes: TowerSizes, rope: Option<usize>, mut clamps: Option<&mut Vec<Clamp>>) -> Layer {
    let (hidden, TowerSizes { width, heads, .. }) = (d.hidden, sizes);
    let mut linear = |tensor: &str, module: &str, shape| -> Linear {
        let linear = d.linear(tensor, &format!("{module}.linear"), shape, false);
        if let Some(clamps) = &mut clamps {
            let [input, output] = ["input", "output"].map(|side| {
                ["min", "max"].map(|end| {
                    let bound = d.vector(&format!("{tensor}.{side}_{end}"), &format!("{module}.{side}_{end}"), 1);
                    d.reshape_parameter(bound, &[]);
                    bound
                })
            });
            clamps.push(Clamp { weight: linear.weight, input, output });
        }
        linear
    };
    let [query, key, value] =
        ["q", "k", "v"].map(|part| linear(&format!("attn_{part}"), &format!("self_attn.{part}_proj"), [hidden; 2]));
    let output = linear("attn_out", "self_attn.o_proj", [hidden; 2]);
    let gate = Some(linear("ffn_gate", "mlp.gate_proj", [width, hidden]));
    let (up, down) =
        (linear("ffn_up", "mlp.up_proj", [width, hidden]), linear("ffn_down", "mlp.down_proj", [hidden, width]));

    let query_norm = Some(d.norm_of("attn_q_norm", "self_attn.q_norm", heads.dim));
    let key_norm = Some(d.norm_of("attn_k_norm", "self_attn.k_norm", heads.dim));
    let kv = KvSource::Own { key, value: Some(value), key_norm, value_norm: Some(d.unweighted_norm(heads.dim)) };
    let attention = Attention { query_norm, kv, scale: 1.0, ..sizes.attention([query, key, value], output, rope) };
    Layer::new([
        Block::sandwiched(
            d.norm("ln1", "input_layernorm"),
            Body::Attention(attention),
            d.norm("attn_post_norm", "post_attention_layernorm"),
        ),
        Block::sandwiched(
            d.norm("ln2", "pre_feedforward_layernorm"),
            Body::Mlp(Mlp { gate, up, down, activation: Activation::GeluTanh }),
            d.norm("ffn_post_norm", "post_feedforward_layernorm"),
        ),
    ])
}
