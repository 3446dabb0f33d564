//! Mixtures of experts: their sizes, their routing, and their modules under the names that most families give them.

use serde_json::Value as Json;

use super::{Describer, Setting};
use crate::blueprint::{Activation, Block, Body, ExpertGroups, Experts, Linear, Mlp, Routing, Scoring};
use crate::{Order, Result, Role, Transform};

/// The values of `expert_gating_func`.
const SOFTMAX: u32 = 1;
const SIGMOID: u32 = 2;
const SQRT_SOFTPLUS: u32 = 4;

#[derive(Clone, Copy)]
pub(crate) struct ExpertSizes {
    pub count: usize,
    pub used: usize,
    pub width: usize,
    /// Without its bias, which each layer has its own of.
    pub routing: Routing,
}

impl ExpertSizes {
    /// The experts of these gate, up and down projections.
    pub fn experts(self, router: Linear, [gate, up, down]: [Linear; 3], activation: Activation) -> Experts {
        let Self { count, used, routing, .. } = self;
        let (router_norm, router_scale, scales, latent) = (None, 1.0, None, None);
        Experts { count, used, router, router_norm, router_scale, routing, scales, latent, gate, up, down, activation }
    }
}

impl Experts {
    /// These experts, with a shared expert that every token goes through.
    pub(crate) fn beside(self, shared: Mlp) -> Body {
        Body::Parallel(vec![Block::plain(Body::Experts(self)), Block::plain(Body::Mlp(shared))])
    }
}

impl Describer<'_> {
    /// Reads the number of experts, how many a token uses, and their width, from settings of these names. Their scores
    /// are a softmax.
    pub fn expert_sizes(&mut self, names: [&str; 3], renormalize: bool) -> Result<ExpertSizes> {
        self.gguf_value("expert_gating_func").require_absent_or(SOFTMAX)?;
        self.scored_experts(names, Scoring::Softmax, renormalize)
    }

    /// The same for sigmoid scores.
    pub fn sigmoid_expert_sizes(&mut self, names: [&str; 3], renormalize: bool) -> Result<ExpertSizes> {
        self.gguf_value("expert_gating_func").require_absent_or(SIGMOID)?;
        self.config_value("scoring_func").require_absent_or("sigmoid")?;
        self.set_gguf("expert_gating_func", SIGMOID);
        self.set_gguf("expert_weights_norm", renormalize);
        self.scored_experts(names, Scoring::Sigmoid, renormalize)
    }

    /// The same for scores that are the square root of a softplus.
    pub fn softplus_expert_sizes(&mut self, names: [&str; 3]) -> Result<ExpertSizes> {
        self.gguf_value("expert_gating_func").require_absent_or(SQRT_SOFTPLUS)?;
        self.require_config("scoring_func", "sqrtsoftplus")?;
        self.set_gguf("expert_gating_func", SQRT_SOFTPLUS);
        self.set_gguf("expert_weights_norm", true);
        self.scored_experts(names, Scoring::SqrtSoftplus, true)
    }

    fn scored_experts(
        &mut self,
        [count, used, width]: [&str; 3],
        scoring: Scoring,
        renormalize: bool,
    ) -> Result<ExpertSizes> {
        // transformers takes two names for the number of experts, and checkpoints use both.
        let alias =
            self.config_value("num_experts").or(self.config_value("num_local_experts")).optional(Setting::count)?;
        let count = self.count_or("expert_count", count, alias)?;
        self.setting("expert_used_count", used).within(1, count)?;
        let used = self.count("expert_used_count", used)?;
        let width =
            self.count_or("expert_feed_forward_length", width, self.file_columns("blk.0.ffn_down_exps.weight"))?;
        self.gguf_value("expert_weights_norm").require_absent_or(renormalize)?;
        let routing = Routing { scoring, bias: None, by_token: None, groups: None, renormalize, scale: 1.0 };
        Ok(ExpertSizes { count, used, width, routing })
    }

    /// Experts with the settings of DeepSeek V3: sigmoid scores, groups and a scale.
    pub fn deepseek_expert_sizes(&mut self) -> Result<ExpertSizes> {
        let renormalize = self.setting("expert_weights_norm", "norm_topk_prob").or_value(false).flag()?;
        self.set_config("norm_topk_prob", renormalize);
        let names = ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"];
        let mut sizes = self.sigmoid_expert_sizes(names, renormalize)?;
        sizes.routing.groups = self.expert_groups(sizes)?;
        sizes.routing.scale = self.routed_scale("routed_scaling_factor")?;
        Ok(sizes)
    }

    /// The factor of the routed experts' weights.
    pub fn routed_scale(&mut self, name: &str) -> Result<f32> {
        self.factor("expert_weights_scale", name, 1.0)
    }

    pub fn expert_groups(&mut self, sizes: ExpertSizes) -> Result<Option<ExpertGroups>> {
        let (count_setting, used_setting) =
            (self.setting("expert_group_count", "n_group"), self.setting("expert_group_used_count", "topk_group"));
        let count = count_setting.count_or_zero()?.max(1);
        if !sizes.count.is_multiple_of(count) || (count > 1 && sizes.count / count < 2) {
            return Err(
                count_setting.bad(format!("a number of equal groups, of two or more of the {} experts", sizes.count))
            );
        }
        let used = if count > 1 { used_setting.within(sizes.used.div_ceil(sizes.count / count), count)? } else { 1 };
        for (key, name, value) in
            [("expert_group_count", "n_group", count), ("expert_group_used_count", "topk_group", used)]
        {
            self.set_gguf_count(key, value);
            self.set_config(name, value);
        }
        Ok((used < count).then_some(ExpertGroups { count, used }))
    }

    /// How many layers at the start have an MLP and no experts. A config has their number, or a list of all layers'
    /// types as `mlp_layer_types`.
    pub fn dense_layers(&mut self, name: &str) -> Result<usize> {
        let mut setting = self.setting("leading_dense_block_count", name);
        let types_of = |dense: usize, layers| (0..layers).map(move |at| if at < dense { "dense" } else { "sparse" });
        let is_list = name == "mlp_layer_types";
        if is_list && !self.reads_gguf() {
            let is_dense = setting.optional(|types| types.list(self.layers, |item| Ok(item.value == "dense")))?;
            let dense = is_dense.map_or(1, |flags| flags.iter().take_while(|&&dense| dense).count());
            setting.require_absent_or(Json::from_iter(types_of(dense, self.layers)))?;
            setting.value = dense.into();
        }
        let dense = setting.count_or_zero()?.min(self.layers);
        self.set_gguf_count("leading_dense_block_count", dense);
        self.set_config(name, if is_list { Json::from_iter(types_of(dense, self.layers)) } else { dense.into() });
        Ok(dense)
    }

    /// The length of a tensor's rows, for sizes that older files do not store.
    pub fn file_columns(&self, tensor: &str) -> Option<usize> {
        self.file_shape(tensor)?.pop()
    }

    /// One projection of every expert, of the shape `[count, outputs, inputs]`.
    pub fn stack(&mut self, tensor: &str, parameter: &str, shape: [usize; 3], transform: Transform) -> Linear {
        let weight = self.link(&format!("{tensor}.weight"), parameter, &shape, Role::Matrix, transform);
        Linear { weight, bias: None, first_row: 0, outputs: shape[1], inputs: shape[2] }
    }

    /// A stack of experts whose parameters are `gate_up_proj` and `down_proj` in `module`.
    pub fn experts(&mut self, module: &str, sizes: ExpertSizes, router: Linear, activation: Activation) -> Experts {
        let (ExpertSizes { count, width, .. }, hidden) = (sizes, self.hidden);
        let (gate_up, down) = (format!("{module}.gate_up_proj"), format!("{module}.down_proj"));
        let [gate, up] = if self.file_has("ffn_gate_up_exps.weight") {
            self.stack("ffn_gate_up_exps", &gate_up, [count, 2 * width, hidden], Transform::NONE).split([width; 2])
        } else {
            [("ffn_gate_exps", false), ("ffn_up_exps", true)].map(|(tensor, second)| {
                let half = Transform::rows(Order::Half { second, length: width });
                self.stack(tensor, &gate_up, [count, width, hidden], half)
            })
        };
        let down = self.stack("ffn_down_exps", &down, [count, hidden, width], Transform::NONE);
        sizes.experts(router, [gate, up, down], activation)
    }

    /// The `gate` and the `experts` of `module`, which holds any bias of the scores as the parameter `bias`.
    pub fn routed_experts(&mut self, module: &str, mut sizes: ExpertSizes, bias: Option<&str>) -> Experts {
        let router = self.router("ffn_gate_inp", &format!("{module}.gate"), sizes.count, false);
        sizes.routing.bias = bias.map(|bias| self.vector("exp_probs_b.bias", &format!("{module}.{bias}"), sizes.count));
        self.experts(&format!("{module}.experts"), sizes, router, Activation::Silu)
    }

    /// The `mlp` module of an MoE layer, with a gated shared expert if `shared_width` is given.
    pub fn moe(&mut self, sizes: ExpertSizes, shared_width: Option<usize>) -> Body {
        let routed = Body::Experts(self.routed_experts("mlp", sizes, None));
        let Some(width) = shared_width else { return routed };
        let modules = ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj"];
        let gate = self.router("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, false);
        let body = Box::new(Body::Mlp(self.gated_mlp("_shexp", modules, width, Activation::Silu, false)));
        Body::Parallel(vec![Block::plain(routed), Block::plain(Body::Gated { gate, body })])
    }

    /// The `mlp` module as DeepSeek has it: with a shared expert that has no gate, and a bias of sigmoid scores.
    pub fn deepseek_moe(&mut self, sizes: ExpertSizes, shared_width: usize) -> Body {
        let bias = (sizes.routing.scoring == Scoring::Sigmoid).then_some("gate.e_score_correction_bias");
        let routed = self.routed_experts("mlp", sizes, bias);
        let modules = ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj", "mlp.shared_experts.down_proj"];
        routed.beside(self.gated_mlp("_shexp", modules, shared_width, Activation::Silu, false))
    }

    /// The width of the shared expert.
    pub fn shared_width(&mut self) -> Result<usize> {
        let in_file = self.file_columns("blk.0.ffn_down_shexp.weight");
        self.count_or("expert_shared_feed_forward_length", "shared_expert_intermediate_size", in_file)
    }
}
