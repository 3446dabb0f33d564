//! The Mamba-2 module, which every hybrid that has it names alike.

use super::Describer;
use crate::blueprint::{Conv, Mamba};
use crate::{Result, Role, Transform, Values};

/// What a config calls the module's settings.
pub(crate) struct MambaNames {
    pub heads: &'static str,
    pub head_dim: &'static str,
    pub groups: &'static str,
    pub state_size: &'static str,
    pub kernel_size: &'static str,
    pub conv_bias: &'static str,
}

#[derive(Clone, Copy)]
pub(crate) struct MambaSizes {
    pub heads: usize,
    pub head_dim: usize,
    groups: usize,
    state_size: usize,
    kernel_size: usize,
    conv_bias: bool,
}

impl Describer<'_> {
    /// `is_mamba` says for each layer whether it has the module.
    pub fn mamba_sizes(&mut self, names: &MambaNames, is_mamba: &[bool]) -> Result<MambaSizes> {
        let heads = self.count("ssm.time_step_rank", names.heads)?;
        let groups = self.count("ssm.group_count", names.groups)?;
        if !heads.is_multiple_of(groups) {
            return Err(self.setting("ssm.group_count", names.groups).bad(format!("a divisor of the {heads} heads")));
        }
        let head_dim = self.ssm_head_dim(heads, names.head_dim)?;
        // The upper limit is infinity, for which JSON has no number.
        let limits = self.config_value("time_step_limit");
        if limits.is_set() && (limits.value[0].as_f64() != Some(0.0) || limits.value[1].is_number()) {
            return Err(limits.unsupported());
        }
        let first = is_mamba.iter().take_while(|&&is_mamba| !is_mamba).count();
        Ok(MambaSizes {
            heads,
            head_dim,
            groups,
            state_size: self.count("ssm.state_size", names.state_size)?,
            kernel_size: self.count("ssm.conv_kernel", names.kernel_size)?,
            conv_bias: self.flag_or_tensor(&format!("blk.{first}.ssm_conv1d.bias"), names.conv_bias)?,
        })
    }

    /// The width of a recurrent head. A file stores that of all the heads together.
    pub fn ssm_head_dim(&mut self, heads: usize, name: &str) -> Result<usize> {
        let head_dim = match self.gguf_value("ssm.inner_size") {
            _ if !self.reads_gguf() => self.config_value(name).count()?,
            total if total.count()?.is_multiple_of(heads) => total.count()? / heads,
            total => return Err(total.bad(format!("a multiple of the {heads} heads"))),
        };
        self.set_gguf_count("ssm.inner_size", heads * head_dim);
        self.set_config(name, head_dim);
        Ok(head_dim)
    }

    pub fn mamba(&mut self, module: &str, sizes: MambaSizes) -> Mamba {
        let MambaSizes { heads, head_dim, groups, state_size, kernel_size, conv_bias } = sizes;
        let (hidden, inner, name) = (self.hidden, heads * head_dim, |name: &str| format!("{module}.{name}"));
        let channels = inner + 2 * groups * state_size;
        let projection = self.linear("ssm_in", &name("in_proj"), [inner + channels + heads, hidden], false);
        let [gate, input, time_step] = projection.split([inner, channels, heads]);
        let conv = self.conv("ssm_conv1d", &name("conv1d"), [channels, kernel_size], Transform::NONE);
        let bias = conv_bias.then(|| self.vector("ssm_conv1d.bias", &name("conv1d.bias"), channels));
        // These are vectors in transformers, and matrices in a file.
        let mut folded = |tensor, parameter, [rows, columns]: [usize; 2], values| {
            let transform = Transform { values, ..Transform::NONE };
            let id = self.link(tensor, &name(parameter), &[rows, columns], Role::Vector, transform);
            self.reshape_parameter(id, &[rows * columns]);
            id
        };
        let decay_rate = folded("ssm_a", "A_log", [heads, 1], Values::NegativeExp);
        let skip = folded("ssm_d", "D", [heads, 1], Values::Same);
        let norm_weight = folded("ssm_norm.weight", "norm.weight", [groups, inner / groups], Values::Same);
        Mamba {
            heads,
            head_dim,
            groups,
            state_size,
            gate,
            input,
            conv: Conv { bias, ..conv },
            time_step,
            time_step_bias: self.vector("ssm_dt.bias", &name("dt_bias"), heads),
            decay_rate,
            skip,
            norm: self.unweighted_norm(inner / groups),
            norm_weight,
            output: self.linear("ssm_out", &name("out_proj"), [hidden, inner], false),
        }
    }
}
