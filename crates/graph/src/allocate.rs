//! Assigns values to buffers by their liveness.

use crate::builder::{Builder, Node, Value};
use crate::op::Aliasing;
use crate::{BufferId, HostOp, Op, Step};

pub(crate) struct Allocation {
    pub steps: Vec<Step>,
    pub output: BufferId,
    pub buffers: usize,
}

/// Leaves the buffers before `first_buffer` alone.
pub(crate) fn allocate(mut graph: Builder, output: Value, first_buffer: usize) -> Allocation {
    copy_before_overwriting(&mut graph, output);
    list_live_values_at_boundaries(&mut graph, output);
    let buffer_of = assign_buffers(&graph, output);
    check(&graph.nodes, output, &buffer_of);

    let id = |value: &Value| BufferId(first_buffer + buffer_of[value.id]);
    let steps = graph.nodes.into_iter().map(|Node { op, inputs, outputs }| Step {
        op,
        inputs: inputs.iter().map(id).collect(),
        outputs: outputs.iter().map(id).collect(),
    });
    let buffers = first_buffer + buffer_of.iter().max().map_or(0, |last| last + 1);
    Allocation { steps: steps.collect(), output: id(&output), buffers }
}

/// For each value, the index of the last node that uses it. The graph's output outlives them all.
fn last_uses(graph: &Builder, output: Value) -> Vec<usize> {
    let mut last_use = vec![0; graph.values];
    for (index, node) in graph.nodes.iter().enumerate() {
        node.inputs.iter().chain(&node.outputs).for_each(|value| last_use[value.id] = index);
    }
    last_use[output.id] = usize::MAX;
    last_use
}

/// How many of a node's first inputs it overwrites.
fn overwritten_inputs(node: &Node) -> usize {
    match node.op.aliasing() {
        Aliasing::None | Aliasing::OptionallyInPlace => 0,
        Aliasing::InPlace => 1,
        Aliasing::OverwritesInputs => node.inputs.len(),
    }
}

/// Gives an operation a copy of any input that it would overwrite while the value is still needed.
fn copy_before_overwriting(graph: &mut Builder, output: Value) {
    let last_use = last_uses(graph, output);
    for (index, mut node) in std::mem::take(&mut graph.nodes).into_iter().enumerate() {
        for position in 0..overwritten_inputs(&node) {
            let value = node.inputs[position];
            let is_repeated = node.inputs[position + 1..].contains(&value);
            if last_use[value.id] > index || is_repeated {
                let copy = Op::Columns { columns: 0..value.width, period: value.width };
                node.inputs[position] = graph.compute(value.name, value.width, copy, &[value]);
            }
        }
        graph.nodes.push(node);
    }
}

fn list_live_values_at_boundaries(graph: &mut Builder, output: Value) {
    let last_use = last_uses(graph, output);
    let mut live: Vec<Value> = Vec::new();
    for (index, node) in graph.nodes.iter_mut().enumerate() {
        live.extend(&node.outputs);
        live.retain(|value| last_use[value.id] > index);
        if matches!(node.op, Op::Host(HostOp::Boundary(_))) {
            let hidden = node.inputs[0];
            node.inputs.extend(live.iter().filter(|&&value| value != hidden));
        }
    }
}

/// Buffers, each with the widest value that it has held.
#[derive(Default)]
struct BufferPool {
    widths: Vec<usize>,
    free: Vec<usize>,
}

impl BufferPool {
    /// Takes the free buffer whose width is nearest, so that few buffers grow to the widest values' size.
    fn take(&mut self, width: usize) -> usize {
        let nearest = (0..self.free.len()).min_by_key(|&index| self.widths[self.free[index]].abs_diff(width));
        let Some(index) = nearest else {
            self.widths.push(width);
            return self.widths.len() - 1;
        };
        let buffer = self.free.remove(index);
        self.widths[buffer] = self.widths[buffer].max(width);
        buffer
    }
}

fn assign_buffers(graph: &Builder, output: Value) -> Vec<usize> {
    let last_use = last_uses(graph, output);
    let (mut buffer_of, mut pool) = (vec![0; graph.values], BufferPool::default());
    for (index, node) in graph.nodes.iter().enumerate() {
        let ends_here = |value: &Value| last_use[value.id] == index;
        let in_place = match node.op.aliasing() {
            Aliasing::InPlace => true,
            Aliasing::OptionallyInPlace => ends_here(&node.inputs[0]),
            Aliasing::None | Aliasing::OverwritesInputs => false,
        };
        for output in &node.outputs {
            buffer_of[output.id] = if in_place { buffer_of[node.inputs[0].id] } else { pool.take(output.width) };
        }
        let separate_inputs = &node.inputs[usize::from(in_place)..];
        for value in separate_inputs.iter().chain(&node.outputs).filter(|value| ends_here(value)) {
            if !pool.free.contains(&buffer_of[value.id]) {
                pool.free.push(buffer_of[value.id]);
            }
        }
    }
    buffer_of
}

/// Follows what each buffer holds, and panics if any value is gone by the time that it is read.
fn check(nodes: &[Node], output: Value, buffer_of: &[usize]) {
    let mut contents: Vec<Option<Value>> = vec![None; buffer_of.len()];
    let require = |contents: &[Option<Value>], value: &Value| {
        assert!(contents[buffer_of[value.id]] == Some(*value), "`{}` is overwritten before it is read", value.name);
    };
    for node in nodes {
        // What the operation writes must not be what it goes on reading.
        let (overwritten, read) = node.inputs.split_at(overwritten_inputs(node));
        for value in overwritten {
            require(&contents, value);
            contents[buffer_of[value.id]] = None;
        }
        read.iter().for_each(|value| require(&contents, value));
        node.outputs.iter().for_each(|value| contents[buffer_of[value.id]] = Some(*value));
        if node.op.aliasing() != Aliasing::OptionallyInPlace {
            read.iter().for_each(|value| require(&contents, value));
        }
    }
    require(&contents, &output);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Boundary, Input};

    const INPUT: Op = Op::Host(HostOp::Input(Input::Hidden));

    /// A stand-in for the arithmetic, whose result depends on every input and on their order.
    fn digest(op: &Op, inputs: impl Iterator<Item = u64>) -> u64 {
        match op {
            Op::Columns { .. } => inputs.sum(),
            _ => inputs.fold(1, |hash, input| (hash ^ input).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(17)),
        }
    }

    fn random_graph(random: &mut fastrand::Rng) -> (Builder, Value) {
        let mut graph = Builder::default();
        let mut values = vec![graph.compute("x", 4, INPUT, &[])];
        for _ in 0..random.usize(1..40) {
            let [a, b] = [(); 2].map(|()| values[random.usize(values.len().saturating_sub(5)..values.len())]);
            match random.u8(..4) {
                0 => values.push(graph.map(Op::Add, &[a, b])),
                1 => values.push(graph.map(Op::Scale(2.0), &[a])),
                2 => values.push(graph.compute("joined", 4, Op::Host(HostOp::Concat), &[a, b])),
                _ => graph.effect(Op::Host(HostOp::Boundary(Boundary::RowsIndependent)), &[a]),
            }
        }
        (graph, values[random.usize(..values.len())])
    }

    #[test]
    fn buffers_give_the_result_of_values_that_are_never_overwritten() {
        for seed in 0..500 {
            let (graph, output) = random_graph(&mut fastrand::Rng::with_seed(seed));
            let mut values = vec![0; graph.values];
            for node in &graph.nodes {
                let result = digest(&node.op, node.inputs.iter().map(|input| values[input.id]));
                node.outputs.iter().for_each(|output| values[output.id] = result);
            }

            let allocation = allocate(graph, output, 2);
            let mut buffers = vec![0; allocation.buffers];
            for step in &allocation.steps {
                let result = digest(&step.op, step.inputs.iter().map(|input| buffers[input.0]));
                step.outputs.iter().for_each(|output| buffers[output.0] = result);
                if matches!(step.op, Op::Host(HostOp::Boundary(_))) {
                    // As on a move to another device, only the listed buffers survive.
                    let lost = (0..buffers.len()).filter(|&buffer| !step.inputs.contains(&BufferId(buffer)));
                    lost.for_each(|buffer| buffers[buffer] = 0);
                }
            }
            assert_eq!(buffers[allocation.output.0], values[output.id], "seed {seed}");
            assert_eq!(buffers[..2], [0, 0], "seed {seed}");
        }
    }

    #[test]
    #[should_panic(expected = "`x` is overwritten before it is read")]
    fn a_clobbered_value_is_caught() {
        let mut graph = Builder::default();
        let x = graph.compute("x", 4, INPUT, &[]);
        let y = graph.compute("y", 4, INPUT, &[]);
        let sum = graph.map(Op::Add, &[y, x]);
        check(&graph.nodes, sum, &[0, 0, 0]);
    }
}
