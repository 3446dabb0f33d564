//! Finds the modules of a transformers model that compute exactly one part of its blueprint.
//!
//! The description names the parameter behind every tensor. A layer, a block's body or a norm is a module if its
//! parameters are all those under one path. So no family is listed here, or in Python.

use std::collections::HashSet;
use std::sync::Arc;

use packwise_arch::blueprint::{Body, Layer, TensorId};
use packwise_arch::{Description, Order, Role};
use packwise_graph::{Graph, KvSpec, Op, lower};
use packwise_kernels::Pairing;
use pyo3::prelude::*;

use super::FusedModule;
use super::weights::TorchWeights;
use crate::refusal;

/// A module that can be fused.
#[pyclass(frozen)]
pub struct FusionSite {
    /// Within the base model.
    #[pyo3(get)]
    path: String,
    #[pyo3(get)]
    is_layer: bool,
    /// Whether it is an attention module, which returns its weights after its result.
    #[pyo3(get)]
    is_attention: bool,
    /// What [`Self::bind`] takes, in order.
    #[pyo3(get)]
    parameters: Vec<Parameter>,
    #[pyo3(get)]
    mixer: Option<Mixer>,
    #[pyo3(get)]
    per_layer_width: Option<usize>,
    width: usize,
    graphs: Vec<Graph>,
    tensors: Vec<TensorId>,
    description: Arc<Description>,
}

#[pyclass(frozen, get_all)]
#[derive(Clone)]
pub struct Parameter {
    /// Within the site's module.
    name: String,
    /// `matrix`, which must be packed; `router`, which may be dense, as may a matrix for each head; or `vector`.
    role: &'static str,
    /// For a stack of experts or its bias, whether this is the up projection's half of `gate_up_proj`.
    is_second_half: bool,
}

/// The one block of a site that mixes tokens, and the state that it keeps in transformers' cache.
#[pyclass(frozen)]
#[derive(Clone, Default)]
pub struct Mixer {
    /// Within the site's module.
    #[pyo3(get)]
    path: String,
    /// For attention: the KV heads, and the widths of a key and of a value.
    #[pyo3(get)]
    pub kv_shape: Option<[usize; 3]>,
    /// False for attention that reads an earlier layer's KV cache.
    #[pyo3(get)]
    pub writes_kv: bool,
    /// The pairs that RoPE rotates in each head, or 0 without RoPE.
    #[pyo3(get)]
    pub rope_pairs: usize,
    /// Whether the module takes its angles as one complex tensor.
    #[pyo3(get)]
    has_complex_angles: bool,
    /// Whether its queries depend on their positions in another way too.
    #[pyo3(get)]
    pub needs_positions: bool,
    pub pairing: Option<Pairing>,
    pub causal: bool,
    /// For a recurrent block, the shapes of one sequence's states: the convolution's, then any other.
    #[pyo3(get)]
    pub state_shapes: Vec<Vec<usize>>,
}

/// The fusable modules of the base model with this config, outermost first, or `None` if packwise does not describe it.
#[pyfunction]
pub fn fusion_sites(config: &str) -> PyResult<Option<Vec<FusionSite>>> {
    let config: serde_json::Value = serde_json::from_str(config).map_err(refusal)?;
    // A multimodal config finds its text model's family, but its modules have other paths.
    let description = match Description::of_live_model(&config) {
        Ok(description) if config["model_type"] == description.model_type() => Arc::new(description),
        _ => return Ok(None),
    };
    let (blueprint, mut finder) = (description.blueprint(), SiteFinder::new(&description));
    for layer in &blueprint.layers {
        finder.add_layer(layer);
    }
    for step in lower::model(&description, false).steps {
        if let Op::Norm(norm) = step.op {
            let site = finder.site(vec![lower::norm(&description, norm)], &[]);
            finder.add(site.map(|site| FusionSite { width: norm.width, ..site }));
        }
    }
    Ok(Some(finder.sites))
}

struct SiteFinder<'a> {
    description: &'a Arc<Description>,
    /// The name of every link's parameter within the base model, sorted.
    names: Vec<&'a str>,
    sites: Vec<FusionSite>,
    paths: HashSet<String>,
}

impl<'a> SiteFinder<'a> {
    fn new(description: &'a Arc<Description>) -> Self {
        let mut finder = Self { description, names: Vec::new(), sites: Vec::new(), paths: HashSet::new() };
        finder.names = (0..description.links().len()).map(|id| finder.name(TensorId(id))).collect();
        finder.names.sort_unstable();
        finder
    }

    fn name(&self, tensor: TensorId) -> &'a str {
        let name = &self.description.links()[tensor.0].parameter;
        name.strip_prefix(self.description.base_model_prefix()).unwrap_or(name)
    }

    fn add(&mut self, site: Option<FusionSite>) {
        self.sites.extend(site.filter(|site| self.paths.insert(site.path.clone())));
    }

    fn add_layer(&mut self, layer: &Layer) {
        let graphs = lower::layer(self.description, layer);
        let layer_path = self.common_module(graphs.iter().flat_map(Graph::tensors));
        // With hyper-connections, each family's layers take their streams in a shape of their own.
        if self.description.blueprint().streams == 1 {
            let site = self.site(graphs, &layer.bodies());
            self.add(site.map(|site| FusionSite { is_layer: true, ..site }));
        }

        for body in layer.bodies().into_iter().filter(|body| !body.with_nested().into_iter().any(needs_paged_cache)) {
            let site = self.site(vec![lower::body(self.description, body)], &body.with_nested());
            let site = site.filter(|site| !self.description.returns_tuple(within(&site.path, layer_path)));
            self.add(site.map(|site| FusionSite {
                is_attention: matches!(body, Body::Attention(_) | Body::LatentAttention(_)),
                ..site
            }));
        }
    }

    /// The site that runs these graphs, which are made of these bodies, if one module holds their tensors and no others.
    fn site(&self, graphs: Vec<Graph>, bodies: &[&Body]) -> Option<FusionSite> {
        let mut tensors: Vec<TensorId> = graphs.iter().flat_map(Graph::tensors).collect();
        tensors.sort_unstable();
        tensors.dedup();
        let path = self.common_module(tensors.iter().copied());
        let prefix = format!("{path}.");
        let under_path = self.names[self.names.partition_point(|name| **name < *prefix)..].iter();
        if path.is_empty() || under_path.take_while(|name| name.starts_with(&prefix)).count() != tensors.len() {
            return None;
        }

        // transformers' cache holds one kind of state for each layer.
        let mut mixers = bodies.iter().filter_map(|body| self.mixer(body, path));
        let mixer = mixers.next();
        if mixers.next().is_some() {
            return None;
        }
        let per_layer_width = bodies.iter().find_map(|body| match body {
            Body::PerLayerGate(block) => Some(block.gate.outputs),
            _ => None,
        });
        Some(FusionSite {
            path: path.to_owned(),
            is_layer: false,
            is_attention: false,
            parameters: tensors.iter().map(|&tensor| self.parameter(tensor, path)).collect(),
            mixer,
            per_layer_width,
            width: self.description.blueprint().hidden,
            graphs,
            tensors,
            description: self.description.clone(),
        })
    }

    fn parameter(&self, tensor: TensorId, site_path: &str) -> Parameter {
        let link = &self.description.links()[tensor.0];
        let role = match link.role {
            Role::Vector => "vector",
            Role::Precise => "router",
            _ if self.description.is_per_head(tensor) => "router",
            _ => "matrix",
        };
        let is_second_half = [link.transform.rows, link.transform.columns]
            .iter()
            .any(|order| matches!(order, Some(Order::Half { second: true, .. } | Order::Alternate { odd: true, .. })));
        Parameter { name: within(self.name(tensor), site_path).to_owned(), role, is_second_half }
    }

    fn mixer(&self, body: &Body, site_path: &str) -> Option<Mixer> {
        if !matches!(
            body,
            Body::Attention(_) | Body::LatentAttention(_) | Body::DeltaNet(_) | Body::Mamba(_) | Body::ShortConv(_)
        ) {
            return None;
        }
        let graph = lower::body(self.description, body);
        let path = within(self.common_module(graph.tensors()), site_path).to_owned();
        let mut mixer = Mixer { path, has_complex_angles: self.description.has_complex_angles(), ..Mixer::default() };
        for step in &graph.steps {
            match step.op {
                Op::Attention(attention) => {
                    let KvSpec { heads, key_dim, value_dim, .. } = graph.kv_caches[attention.cache.0];
                    mixer.kv_shape = Some([heads, key_dim, value_dim]);
                    mixer.causal = attention.causal;
                }
                Op::WriteKv(_) => mixer.writes_kv = true,
                Op::Rope { rope, .. } => {
                    let rope = &self.description.blueprint().ropes[rope];
                    mixer.rope_pairs = rope.frequencies.len();
                    mixer.pairing = Some(if rope.interleaved { Pairing::Adjacent } else { Pairing::Halves });
                }
                Op::Temperature(_) => mixer.needs_positions = true,
                Op::Scan(scan) => {
                    mixer.state_shapes.push(vec![scan.shape.heads, scan.shape.head_dim, scan.shape.state_size])
                }
                Op::Conv { conv, .. } => mixer.state_shapes.push(vec![conv.channels, conv.kernel_size]),
                Op::DeltaRule(rule) => {
                    mixer.state_shapes.push(vec![rule.shape.value_heads, rule.shape.key_dim, rule.shape.value_dim]);
                }
                _ => {}
            }
        }
        Some(mixer)
    }

    /// The path of the innermost module that holds all these tensors' parameters.
    fn common_module(&self, tensors: impl Iterator<Item = TensorId>) -> &'a str {
        let parent = |path: &'a str| path.rsplit_once('.').map_or("", |(parent, _)| parent);
        let mut names = tensors.map(|tensor| self.name(tensor));
        let mut module = names.next().map_or("", parent);
        for name in names {
            while !module.is_empty() && !name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.')) {
                module = parent(module);
            }
        }
        module
    }
}

/// Whether a body reads token ids or single rows of its cache, which a fused module is not given.
fn needs_paged_cache(body: &Body) -> bool {
    match body {
        Body::CompressedAttention(_) | Body::NgramEmbedding(_) => true,
        Body::Attention(attention) => attention.indexer.is_some(),
        Body::Experts(experts) => experts.routing.by_token.is_some(),
        _ => false,
    }
}

/// The part of `path` below `module`, which holds it or is it.
fn within<'a>(path: &'a str, module: &str) -> &'a str {
    path[module.len()..].trim_start_matches('.')
}

#[pymethods]
impl FusionSite {
    /// Takes one weight for each of `parameters`. Raises `ValueError` if one does not fit, or is not on the CPU.
    fn bind(&self, weights: Vec<Bound<PyAny>>, exact: bool) -> PyResult<FusedModule> {
        ensure!(weights.len() == self.tensors.len(), "the module has {} parameters", self.tensors.len());
        let weights = TorchWeights::new(&self.description, &self.graphs, self.tensors.iter().copied().zip(weights))?;
        Ok(FusedModule {
            graphs: self.graphs.clone(),
            weights,
            width: Some(self.width),
            mixer: self.mixer.clone(),
            per_layer_width: self.per_layer_width,
            exact,
        })
    }
}
