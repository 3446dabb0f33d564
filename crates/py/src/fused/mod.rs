//! A transformers module with all its submodules, as one call.
//!
//! Once a layer's weights have streamed through the processor's caches, every line of Python runs cold. So the
//! package describes a module once, as nested dicts, and each call then passes only activations and state. The
//! description points at the parameters' own memory, so changes made in place take effect at once.

mod attention;
mod delta_net;
mod feed_forward;

use packwise_kernels::Cpu;
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::experts::Activation;
use crate::linear::CHUNK_ROWS;
use crate::tensor::{Dtype, Tensor};
use crate::{refusal, worker};

/// An RMS norm.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Norm {
    weight: Tensor,
    epsilon: f32,
    /// Whether the factor is `1 + weight`.
    plus_one: bool,
}

impl Norm {
    fn check(&self, width: usize) -> PyResult<()> {
        ensure!(self.weight.shape == [width], "a norm of {:?} is given {width} values", self.weight.shape);
        Ok(())
    }

    /// Reads from `x`, or else from `out`.
    fn apply(&self, cpu: &Cpu, x: Option<&[f32]>, out: &mut [f32]) -> PyResult<()> {
        let mut weight = self.weight.floats()?;
        if self.plus_one {
            weight.to_mut().iter_mut().for_each(|weight| *weight += 1.0);
        }
        cpu.rms_norm(x, &weight, self.epsilon, out);
        Ok(())
    }
}

/// What a call brings besides its input.
struct Call {
    batches: usize,
    tokens: usize,
    /// The rotary embedding's cosines and sines.
    angles: Option<[Tensor; 2]>,
    mask: Option<Tensor>,
    /// Keys and values, or the convolution's and the recurrence's states.
    state: Option<[Tensor; 2]>,
    /// How many tokens the state has seen. Without it, a cache ends with room for this call's tokens.
    counter: Option<Tensor>,
}

impl Call {
    fn counter(&mut self) -> PyResult<Option<&mut i64>> {
        let Some(counter) = &mut self.counter else { return Ok(None) };
        counter.require(Dtype::Long, "the cache's length")?;
        ensure!(counter.len() == 1, "the cache's length must be one number");
        Ok(Some(bytemuck::from_bytes_mut(counter.memory_mut())))
    }
}

/// Each gives as many values as it takes.
enum Body {
    Norm(Norm),
    Activation(Activation),
    Mlp(Box<feed_forward::Mlp>),
    Mixture(Box<feed_forward::Mixture>),
    Attention(Box<attention::Attention>),
    DeltaNet(Box<delta_net::DeltaNet>),
}

impl FromPyObject<'_, '_> for Body {
    type Error = PyErr;

    fn extract(pair: Borrowed<PyAny>) -> PyResult<Self> {
        let (name, parts): (String, Bound<PyAny>) = pair.extract()?;
        Ok(match &name[..] {
            "norm" => Self::Norm(parts.extract()?),
            "activation" => Self::Activation(parts.extract()?),
            "mlp" => Self::Mlp(Box::new(parts.extract()?)),
            "mixture" => Self::Mixture(Box::new(parts.extract()?)),
            "attention" => Self::Attention(Box::new(parts.extract()?)),
            "delta_net" => Self::DeltaNet(Box::new(parts.extract()?)),
            _ => return Err(refusal(format!("there is no fused {name}"))),
        })
    }
}

/// `x = after(body(before(x)))`, added to `x` if `residual`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Step {
    before: Option<Norm>,
    body: Body,
    after: Option<Norm>,
    residual: bool,
}

impl Step {
    fn check(&self, width: usize) -> PyResult<()> {
        self.before.iter().chain(&self.after).try_for_each(|norm| norm.check(width))?;
        match &self.body {
            Body::Norm(norm) => norm.check(width),
            Body::Activation(_) => Ok(()),
            Body::Mlp(mlp) => mlp.check(width),
            Body::Mixture(mixture) => mixture.check(width),
            Body::Attention(attention) => attention.check(width),
            Body::DeltaNet(delta_net) => delta_net.check(width),
        }
    }

    fn apply(&self, cpu: &mut Cpu, stream: &mut [f32], width: usize, call: &mut Call) -> PyResult<()> {
        let mixes_tokens = matches!(self.body, Body::Attention(_) | Body::DeltaNet(_));
        let chunk = if mixes_tokens { stream.len() } else { CHUNK_ROWS * width };
        for stream in stream.chunks_mut(chunk) {
            let mut x = Buffer::new(stream.len());
            match &self.before {
                Some(norm) => norm.apply(cpu, Some(stream), &mut x)?,
                None => x.copy_from_slice(stream),
            }
            let mut result = match &self.body {
                Body::Norm(norm) => norm.apply(cpu, None, &mut x).map(|()| x)?,
                Body::Activation(activation) => {
                    cpu.activate(activation.0, &mut x);
                    x
                }
                Body::Mlp(mlp) => mlp.apply(cpu, &x)?,
                Body::Mixture(mixture) => mixture.apply(cpu, &x, width)?,
                Body::Attention(attention) => attention.apply(cpu, &x, call)?,
                Body::DeltaNet(delta_net) => delta_net.apply(cpu, &mut x, call)?,
            };
            if let Some(norm) = &self.after {
                norm.apply(cpu, None, &mut result)?;
            }
            if self.residual { cpu.add(stream, &result) } else { stream.copy_from_slice(&result) }
        }
        Ok(())
    }
}

#[pyclass(frozen)]
pub struct Fused {
    steps: Vec<Step>,
    /// The width of a row, if there are weights to say.
    width: Option<usize>,
    exact: bool,
}

#[pymethods]
impl Fused {
    /// Refuses parts that do not fit together.
    #[new]
    fn new(steps: Vec<Step>, width: Option<usize>, exact: bool) -> PyResult<Self> {
        steps.iter().try_for_each(|step| step.check(width.unwrap_or(1)))?;
        Ok(Self { steps, width, exact })
    }
}

/// A module with its angles, its mask, and its state: nothing, or two tensors and perhaps a counter.
type Item = (Py<Fused>, Option<[Tensor; 2]>, Option<Tensor>, Vec<Tensor>);

/// Passes `x` through one module after another. It is `[batch, tokens, width]` if any of them mixes tokens.
#[pyfunction]
pub fn run_fused(py: Python, x: Tensor, items: Vec<Item>, mut out: Tensor) -> PyResult<()> {
    ensure!(out.shape == x.shape, "the output must have the input's shape");
    let (width, batches) = (x.width(), if x.shape.len() > 1 { x.shape[0] } else { 1 });
    if x.len() == 0 {
        return Ok(());
    }
    let (tokens, mut calls) = (x.len() / width / batches, Vec::new());
    for (module, angles, mask, state) in items {
        let wanted = module.get().width.unwrap_or(width);
        ensure!(width == wanted, "the input is {:?}, but the module takes rows of {wanted}", x.shape);
        let mut parts = state.into_iter();
        let (state, counter) = (parts.next().zip(parts.next()).map(Into::into), parts.next());
        calls.push((module, Call { batches, tokens, angles, mask, state, counter }));
    }
    worker::run(py, false, |cpu| {
        out.update(|stream| {
            stream.copy_from_slice(&x.floats()?);
            for (module, call) in &mut calls {
                cpu.set_exact(module.get().exact);
                module.get().steps.iter().try_for_each(|step| step.apply(cpu, stream, width, call))?;
                if let Some(counter) = call.counter()? {
                    *counter += tokens as i64;
                }
            }
            Ok(())
        })
    })
}
