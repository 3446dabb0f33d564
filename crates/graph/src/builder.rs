//! Records operations on values, before any buffer is chosen.

use packwise_arch::blueprint::Linear;

use crate::op::Aliasing;
use crate::{HostOp, Op};

/// Activations with one row for each token. A value is written by one operation and never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Value {
    pub id: usize,
    pub name: &'static str,
    pub width: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
}

#[derive(Default)]
pub(crate) struct Builder {
    pub nodes: Vec<Node>,
    /// Every value's id is less than this.
    pub values: usize,
}

impl Builder {
    pub fn new_value(&mut self, name: &'static str, width: usize) -> Value {
        self.values += 1;
        Value { id: self.values - 1, name, width }
    }

    /// Adds an operation with one output.
    pub fn compute(&mut self, name: &'static str, width: usize, op: Op, inputs: &[Value]) -> Value {
        let output = self.new_value(name, width);
        self.nodes.push(Node { op, inputs: inputs.to_vec(), outputs: vec![output] });
        output
    }

    /// Adds an operation whose output has the name and the shape of its first input.
    pub fn map(&mut self, op: Op, inputs: &[Value]) -> Value {
        assert!(matches!(op.aliasing(), Aliasing::InPlace | Aliasing::OptionallyInPlace), "{op:?} is not a map");
        let x = inputs[0];
        let fits = |other: &Value| match op {
            Op::RowGate => other.width == 1,
            Op::Mul => x.width.is_multiple_of(other.width),
            _ => other.width == x.width,
        };
        assert!(inputs[1..].iter().all(fits), "{op:?} cannot combine {inputs:?}");
        self.compute(x.name, x.width, op, inputs)
    }

    /// Adds an operation with no output.
    pub fn effect(&mut self, op: Op, inputs: &[Value]) {
        self.nodes.push(Node { op, inputs: inputs.to_vec(), outputs: Vec::new() });
    }

    /// Products of one input become one job, which quantizes the input once and wakes the threads once.
    pub fn matmul(&mut self, name: &'static str, linear: &Linear, x: Value) -> Value {
        assert_eq!(x.width, linear.inputs, "{} does not fit the projection to {name}", x.name);
        let output = self.new_value(name, linear.outputs);
        for node in self.nodes.iter_mut().rev() {
            match &mut node.op {
                Op::Matmul(linears) if node.inputs == [x] => {
                    linears.push(*linear);
                    node.outputs.push(output);
                    return output;
                }
                // The device or the rows may change there.
                Op::Host(HostOp::Boundary(_)) => break,
                _ => {}
            }
        }
        self.nodes.push(Node { op: Op::Matmul(vec![*linear]), inputs: vec![x], outputs: vec![output] });
        output
    }
}
