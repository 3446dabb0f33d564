//! Attention and feed-forward parts under the names that most families give them.

use super::{Describer, Setting};
use crate::blueprint::{Activation, Attention, KvSource, Linear, Mlp};
use crate::{Order, Result, Transform};

#[derive(Clone, Copy)]
pub(crate) struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

/// The ways in which families' attention modules differ.
#[derive(Clone, Copy, Default)]
pub(crate) struct AttentionStyle {
    pub rope: Option<usize>,
    pub window: Option<usize>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Whether each head's query and key are normalized.
    pub qk_norm: bool,
    pub gated: bool,
    /// Whether a file interleaves the two halves of each query and key. By default it does if the RoPE is interleaved.
    pub permuted: Option<bool>,
    /// The module's name, if it is not `self_attn`.
    pub module: Option<&'static str>,
}

impl Heads {
    /// Causal attention over everything before, with the usual scale.
    pub fn attention(self, [query, key, value]: [Linear; 3], output: Linear) -> Attention {
        self.attention_to(query, KvSource::Own { key, value: Some(value), key_norm: None, value_norm: None }, output)
    }

    pub fn attention_to(self, query: Linear, kv: KvSource, output: Linear) -> Attention {
        Attention {
            heads: self.query,
            kv_heads: self.kv,
            head_dim: self.dim,
            value_dim: self.dim,
            query,
            gated: false,
            query_norm: None,
            norms_follow_rope: false,
            temperature: None,
            kv,
            softplus_gate: None,
            output,
            rope: None,
            scale: (self.dim as f64).sqrt().recip() as f32,
            soft_cap: None,
            window: None,
            indexer: None,
            sinks: None,
            causal: true,
        }
    }

    /// The numbers of outputs of the query, key and value projections.
    pub fn widths(self) -> [usize; 3] {
        [self.query * self.dim, self.kv * self.dim, self.kv * self.dim]
    }

    pub fn check_groups(self, setting: &Setting) -> Result<Self> {
        let divides = self.query.is_multiple_of(self.kv);
        if divides { Ok(self) } else { Err(setting.bad(format!("a divisor of the number of heads, {}", self.query))) }
    }
}

impl Describer<'_> {
    pub fn heads(&mut self) -> Result<Heads> {
        let query = self.count("attention.head_count", "num_attention_heads")?;
        let kv = self.count_or("attention.head_count_kv", "num_key_value_heads", query)?;
        let dim = self.count_or("attention.key_length", "head_dim", self.hidden / query)?;
        self.gguf_value("attention.value_length").require_absent_or(dim)?;
        self.set_gguf_count("attention.value_length", dim);
        Heads { query, kv, dim }.check_groups(&self.setting("attention.head_count_kv", "num_key_value_heads"))
    }

    /// Multi-head attention: as many KV heads as query heads, and `head_dim = hidden / heads`.
    pub fn multi_head(&mut self, name: &str) -> Result<Heads> {
        let query = self.count("attention.head_count", name)?;
        if !self.hidden.is_multiple_of(query) {
            return Err(self.setting("attention.head_count", name).bad("a divisor of the hidden size"));
        }
        let dim = self.hidden / query;
        for (key, size) in [("head_count_kv", query), ("key_length", dim), ("value_length", dim)] {
            self.gguf_value(&format!("attention.{key}")).require_absent_or(size)?;
        }
        Ok(Heads { query, kv: query, dim })
    }

    /// A sliding window, where zero or no value means none.
    pub fn window(&mut self) -> Result<Option<usize>> {
        let setting = self.setting("attention.sliding_window", "sliding_window");
        let window = if setting.value == 0 { None } else { setting.optional(Setting::length)? };
        if let Some(window) = window {
            self.set_gguf_count("attention.sliding_window", window);
        }
        self.set_config("sliding_window", window);
        Ok(window)
    }

    /// Each layer's window. Unless the source says otherwise, the last layer of each `period` has none.
    pub fn windows(&mut self, period: usize) -> Result<Vec<Option<usize>>> {
        const KEY: &str = "attention.sliding_window_pattern";
        let (window, pattern) = (self.window()?, self.setting(KEY, "sliding_window_pattern").or_value(period));
        let sliding = match self.config_layer_types("sliding_attention")? {
            _ if window.is_none() => vec![false; self.layers],
            Some(sliding) => sliding,
            None if pattern.value.is_array() => pattern.list(self.layers, Setting::flag)?,
            None => self.periodic(pattern.count()?),
        };
        match self.period_of(&sliding) {
            _ if sliding == self.periodic(period) => {}
            Some(period) => self.set_gguf_count(KEY, period),
            None => self.set_gguf(KEY, sliding.clone()),
        }
        self.set_config_layer_types("sliding_attention", &sliding);
        Ok(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect())
    }

    /// The `self_attn` module.
    pub fn attention(&mut self, heads: Heads, style: AttentionStyle) -> Attention {
        let (hidden, [queries, keys, values], bias) = (self.hidden, heads.widths(), style.qkv_bias);
        let interleaved = style.permuted.unwrap_or(style.rope.is_some_and(|rope| self.ropes[rope].interleaved));
        let module = |name: &str| format!("{}.{name}", style.module.unwrap_or("self_attn"));
        let pairs = |count| Transform {
            rows: interleaved.then(|| Order::interleaved_rope(count, heads.dim)),
            ..Transform::NONE
        };
        let query_rows = if style.gated { 2 * queries } else { queries };
        let query = self.linear_as("attn_q", &module("q_proj"), [query_rows, hidden], bias, pairs(heads.query));
        let key = self.linear_as("attn_k", &module("k_proj"), [keys, hidden], bias, pairs(heads.kv));
        let value = Some(self.linear("attn_v", &module("v_proj"), [values, hidden], bias));
        let output = self.linear("attn_output", &module("o_proj"), [hidden, queries], style.output_bias);
        let query_norm = style.qk_norm.then(|| self.norm_of("attn_q_norm", &module("q_norm"), heads.dim));
        let key_norm = style.qk_norm.then(|| self.norm_of("attn_k_norm", &module("k_norm"), heads.dim));
        let attention = heads.attention_to(query, KvSource::Own { key, value, key_norm, value_norm: None }, output);
        Attention { query_norm, gated: style.gated, rope: style.rope, window: style.window, ..attention }
    }

    /// The `self_attn` module, with one norm over the queries of all heads and another over their keys.
    pub fn attention_with_wide_norms(&mut self, heads: Heads, style: AttentionStyle) -> Attention {
        let ([queries, keys, _], mut attention) = (heads.widths(), self.attention(heads, style));
        attention.query_norm = Some(self.norm_of("attn_q_norm", "self_attn.q_norm", queries));
        if let KvSource::Own { key_norm, .. } = &mut attention.kv {
            *key_norm = Some(self.norm_of("attn_k_norm", "self_attn.k_norm", keys));
        }
        attention
    }

    /// The `mlp` module.
    pub fn mlp(&mut self, width: usize, activation: Activation, bias: bool) -> Mlp {
        self.gated_mlp("", ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], width, activation, bias)
    }

    /// Two projections with biases, and no gate.
    pub fn ungated_mlp(&mut self, [up, down]: [&str; 2], width: usize, activation: Activation) -> Mlp {
        let up = self.linear("ffn_up", up, [width, self.hidden], true);
        Mlp { gate: None, up, down: self.linear("ffn_down", down, [self.hidden, width], true), activation }
    }

    pub fn gated_mlp(
        &mut self,
        suffix: &str,
        modules: [&str; 3],
        width: usize,
        activation: Activation,
        bias: bool,
    ) -> Mlp {
        let [gate, up, down] = modules;
        Mlp {
            gate: Some(self.linear(&format!("ffn_gate{suffix}"), gate, [width, self.hidden], bias)),
            up: self.linear(&format!("ffn_up{suffix}"), up, [width, self.hidden], bias),
            down: self.linear(&format!("ffn_down{suffix}"), down, [self.hidden, width], bias),
            activation,
        }
    }
}
