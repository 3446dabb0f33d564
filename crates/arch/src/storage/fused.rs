//! Projections of one input that a file stores as one tensor, one below the other.

use packwise_gguf::Gguf;

use super::split_layer;
use crate::description::shape_of;
use crate::{Error, Link, Result, Role};

/// Each fused tensor and its parts, in order. A layer may fuse its weights and not its biases.
const FUSED: &[(&str, &[&str])] = &[
    ("attn_qkv", &["attn_q", "attn_k", "attn_v"]),
    ("attn_qkv_gate", &["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", &["ssm_beta", "ssm_alpha"]),
    ("hc_attn_down_inject", &["hc_attn_down", "hc_attn_inject"]),
    ("hc_ffn_down_inject", &["hc_ffn_down", "hc_ffn_inject"]),
];

/// The layer's prefix, the stem and the suffix of a name such as `blk.0.attn_q.weight`.
fn parse(name: &str) -> Option<(&str, &str, &str)> {
    let (layer, rest) = split_layer(name);
    let (stem, suffix) = rest.split_once('.')?;
    Some((layer, stem, suffix))
}

/// The tensor that this one is a part of, in files that fuse it.
pub fn fused_name(name: &str) -> Option<String> {
    let (layer, stem, suffix) = parse(name)?;
    let (fused, _) = FUSED.iter().find(|(_, parts)| parts.contains(&stem))?;
    Some(format!("{layer}{fused}.{suffix}"))
}

/// The tensors that a fused one of this name consists of, in order. It is empty for any other name.
pub fn fused_parts(name: &str) -> Vec<String> {
    let Some((layer, stem, suffix)) = parse(name) else { return Vec::new() };
    let parts = FUSED.iter().filter(|(fused, _)| *fused == stem).flat_map(|(_, parts)| *parts);
    parts.map(|part| format!("{layer}{part}.{suffix}")).collect()
}

/// Points the links whose tensors the file lacks at their rows of a fused one, if it has that.
pub(super) fn locate(links: &mut [Link], file: &Gguf, ignored: &[String]) -> Result<()> {
    for index in 0..links.len() {
        if file.tensor(&links[index].tensor).is_some() {
            continue;
        }
        let Some(tensor) = fused_name(&links[index].tensor).and_then(|name| file.tensor(&name)) else { continue };
        let (mut expected, role) = (links[index].shape.clone(), links[index].role);
        let (mut rows, mut has_unused_rows) = (0, false);
        for part in fused_parts(tensor.name()) {
            let Some(link) = links.iter_mut().find(|link| link.tensor == part) else {
                // A layer that shares another's KV cache may still have its own keys and values in the file.
                has_unused_rows = ignored.iter().any(|prefix| part.starts_with(prefix));
                break;
            };
            link.storage.usual_name = Some(std::mem::replace(&mut link.tensor, tensor.name().to_owned()));
            link.storage.first_row = Some(rows);
            rows += link.shape[0];
        }
        let (found_rows, has_right_rows) = match role {
            Role::Vector => (tensor.values(), tensor.kind().block_values() == 1),
            _ => (tensor.rows(), tensor.row_len() == expected[1]),
        };
        if !has_right_rows || found_rows < rows || (found_rows > rows && !has_unused_rows) {
            expected[0] = rows;
            return Err(Error::Shape { name: tensor.name().into(), found: shape_of(tensor), expected });
        }
    }
    Ok(())
}
