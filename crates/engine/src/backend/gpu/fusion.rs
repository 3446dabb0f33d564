//! Runs several consecutive steps as one dispatch.
//!
//! A fused dispatch does not store the values that pass between its steps, so each function here checks that no later
//! step reads them. It takes the rest of a graph's steps, and returns how many it has run.

use packwise_gpu::{Fusion, Projection, Stack};
use packwise_graph::{BufferId, Graph, Op, Step};

use super::GpuBackend;
use super::steps::function;

/// Whether nothing reads what a buffer holds before the `later` steps.
fn is_dead(graph: &Graph, buffer: BufferId, later: &[Step]) -> bool {
    match later.iter().find(|step| step.inputs.contains(&buffer) || step.outputs.contains(&buffer)) {
        Some(step) => !step.inputs.contains(&buffer),
        None => buffer != graph.output,
    }
}

impl GpuBackend {
    pub(super) fn fuse(&mut self, graph: &Graph, steps: &[Step]) -> Option<usize> {
        match steps[0].op {
            Op::Norm(_) | Op::Matmul(_) => self.products(graph, steps),
            Op::Add => self.add_and_norm(steps),
            Op::Rope { .. } => self.rope_and_write_kv(graph, steps),
            _ => None,
        }
    }

    /// Any RMS norm, all the products of its result, and then either a gate or the residual connection.
    fn products(&mut self, graph: &Graph, steps: &[Step]) -> Option<usize> {
        let (input, mut fusion, mut count) = (steps[0].inputs[0], Fusion::default(), 1);
        if let Op::Norm(norm) = steps[0].op {
            let is_plain = !norm.centered && norm.bias.is_none() && norm.width == self.buffers[input].width();
            let is_passed_on = steps.get(1)?.inputs == steps[0].outputs;
            if !(is_plain && is_passed_on && is_dead(graph, steps[0].outputs[0], &steps[2..])) {
                return None;
            }
            fusion.norm = Some((self.weights.vector(norm.weight?), norm.epsilon));
            count += 1;
        }
        let Step { op: Op::Matmul(linears), outputs, .. } = &steps[count - 1] else { return None };
        let projections = linears.iter().map(|linear| {
            let (projection, encoding) = self.weights.projection(linear);
            encoding.is_plain().then_some(projection)
        });
        let projections: Vec<Projection> = projections.collect::<Option<_>>()?;
        let is_one_product = projections.len() == 1 && fusion.norm.is_none();
        if !is_one_product && !self.gpu.can_fuse(&projections, &self.buffers[input], Stack::Single) {
            return None;
        }

        let mut written = &outputs[..];
        if let Some(next) = steps.get(count)
            && let [kept, used] = next.inputs[..]
            && kept != input
            && is_dead(graph, used, &steps[count + 1..])
        {
            match next.op {
                Op::Glu(activation) if *outputs == [kept, used] => fusion.gate = Some(function(activation)),
                Op::Add if *outputs == [used] => fusion.adds = true,
                _ => {}
            }
            if fusion.gate.is_some() || fusion.adds {
                written = &next.outputs;
                count += 1;
            }
        }
        self.buffers.writing(written, |buffers, written| {
            self.gpu.project_fused(&projections, &buffers[input], Stack::Single, fusion, written);
        });
        Some(count)
    }

    fn add_and_norm(&mut self, steps: &[Step]) -> Option<usize> {
        let [add, Step { op: Op::Norm(norm), inputs, outputs }, ..] = steps else { return None };
        if *inputs != add.outputs {
            return None;
        }
        self.norm(norm, inputs[0], Some(add.inputs[1]), outputs[0]);
        Some(2)
    }

    /// The keys' RoPE, the write to the KV cache, and the queries' RoPE if that is next.
    fn rope_and_write_kv(&mut self, graph: &Graph, steps: &[Step]) -> Option<usize> {
        let [first, Step { op: Op::WriteKv(cache), inputs, .. }, later @ ..] = steps else { return None };
        let rope_of =
            |step: &Step| if let Op::Rope { rope, head_dim } = step.op { Some((rope, head_dim)) } else { None };
        let ((rope, head_dim), keys, values) = (rope_of(first)?, inputs[0], inputs[inputs.len() - 1]);
        let rotates_only_keys = first.outputs == [keys] && !inputs[1..].contains(&keys);
        if !(rotates_only_keys && head_dim == graph.kv_caches[cache.0].key_dim && is_dead(graph, keys, later)) {
            return None;
        }
        let next = later.first().filter(|next| rope_of(next) == rope_of(first) && !inputs.contains(&next.inputs[0]));
        let (table, pages) = self.cache.kv_mut(*cache);
        self.buffers.writing(next.map_or(&[], |next| &next.outputs), |buffers, queries| {
            let rope = (self.ropes.get(rope), queries.first_mut().map(|queries| &mut **queries));
            self.gpu.write_kv(table, [&buffers[keys], &buffers[values]], Some(rope), pages);
        });
        Some(2 + usize::from(next.is_some()))
    }
}
