//! Lowers a vision tower to graphs that each take any number of its rows, so that its activations need never all exist.

use packwise_arch::Description;
use packwise_arch::blueprint::{Body, ConnectorStep, KvSource, Layer, Tower};

use super::Lowering;
use crate::builder::Value;
use crate::{Graph, Input, Op};

/// Each graph is applied to all of an image's patches before the next.
pub struct TowerStage {
    pub graph: Graph,
    pub result: StageResult,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StageResult {
    /// The first hidden states. Only this stage takes patches, and not hidden states.
    Embedded,
    /// It only fills the one KV cache, which the next stage reads.
    Nothing,
    Hidden,
    /// A row for each token: 0 is the embedding, and the others are deepstack's. It takes whole tokens' patches, each
    /// token's together.
    Output(usize),
}

/// The stages of a [projector](Description::projector).
pub fn tower(description: &Description) -> Vec<TowerStage> {
    let (blueprint, tower) = (description.blueprint(), description.tower().expect("a projector has a tower"));
    let mut stages = Vec::new();
    let mut add = |result, width, lower: &dyn Fn(&mut Lowering, Value) -> Value| {
        let mut lowering = Lowering::new(description);
        let input = lowering.input(Input::Hidden, "hidden", width);
        let output = lower(&mut lowering, input);
        stages.push(TowerStage { graph: lowering.finish(output, 0), result });
    };

    add(StageResult::Embedded, tower.patches.projections[0].inputs, &|lowering, patches| {
        let hidden = lowering.patch_embedding(tower, patches);
        lowering.norm(&blueprint.embedding.norm, hidden)
    });
    for (index, layer) in blueprint.layers.iter().enumerate() {
        add(StageResult::Nothing, blueprint.hidden, &|lowering, hidden| {
            let attention = layer.attention().expect("a tower's layer starts with attention");
            let (x, cache) = (lowering.norm(&layer.blocks[0].pre_norm, hidden), lowering.kv_cache(attention));
            lowering.write_kv(attention, cache, x);
            x
        });
        add(StageResult::Hidden, blueprint.hidden, &|lowering, hidden| {
            without_own_kv(layer).blocks.iter().fold(hidden, |hidden, block| lowering.residual_block(block, hidden))
        });
        if let Some(output) = tower.deepstack.iter().position(|&(after, _)| after == index) {
            add(StageResult::Output(1 + output), blueprint.hidden, &|lowering, hidden| {
                lowering.connector(tower, &tower.deepstack[output].1, hidden)
            });
        }
    }
    add(StageResult::Output(0), blueprint.hidden, &|lowering, hidden| {
        let hidden = lowering.norm(&blueprint.final_norm, hidden);
        lowering.connector(tower, &tower.connector, hidden)
    });
    stages
}

fn without_own_kv(layer: &Layer) -> Layer {
    let mut layer = layer.clone();
    if let Body::Attention(attention) = &mut layer.blocks[0].body {
        attention.kv = KvSource::SharedWith(0);
    }
    layer
}

impl Lowering<'_> {
    fn patch_embedding(&mut self, tower: &Tower, patches: Value) -> Value {
        let x = self.norm(&tower.patches.pre_norm, patches);
        let mut hidden = self.linear("hidden", &tower.patches.projections[0], x);
        for projection in &tower.patches.projections[1..] {
            let frame = self.linear("frame", projection, x);
            hidden = self.graph.map(Op::Add, &[hidden, frame]);
        }
        hidden = self.norm(&tower.patches.post_norm, hidden);
        if tower.positions.is_none() {
            return hidden;
        }
        let positions = self.input(Input::PatchPositions, "positions", hidden.width);
        self.graph.map(Op::Add, &[hidden, positions])
    }

    fn connector(&mut self, tower: &Tower, steps: &[ConnectorStep], mut x: Value) -> Value {
        let count = tower.merge * tower.merge;
        for step in steps {
            let mut merge =
                |interleaved| self.graph.compute("merged", count * x.width, Op::MergeRows { count, interleaved }, &[x]);
            x = match *step {
                ConnectorStep::Concatenate => merge(false),
                ConnectorStep::Interleave => merge(true),
                ConnectorStep::Average => {
                    let merged = merge(false);
                    self.graph.compute("pooled", x.width, Op::MeanOfStreams(count), &[merged])
                }
                ConnectorStep::Norm(norm) => self.norm(&Some(norm), x),
                ConnectorStep::Scale(factor) => self.scale(factor, x),
                ConnectorStep::Standardize { bias, scale } => {
                    let centered = self.graph.map(Op::SubtractColumns(bias), &[x]);
                    self.graph.map(Op::ScaleColumns(scale), &[centered])
                }
                ConnectorStep::Linear(linear) => self.linear("projected", &linear, x),
                ConnectorStep::Transposed(product) => self.per_head("projected", product, x),
                ConnectorStep::Activation(activation) => self.graph.map(Op::Activation(activation), &[x]),
            };
        }
        x
    }
}
