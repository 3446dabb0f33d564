//! A checked view of a torch tensor's memory.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::cell::Cell;

use packwise_gguf::TensorType;
use packwise_kernels::AlignedBuffer;
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::refusal;

/// Scratch buffers with more values than this, which only very long prompts need, are freed after a call.
pub const KEPT_VALUES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Float(TensorType),
    Byte,
    Bool,
    Long,
}

const DTYPES: [(&str, Dtype, usize); 6] = [
    ("float32", Dtype::Float(TensorType::F32), 4),
    ("uint8", Dtype::Byte, 1),
    ("int64", Dtype::Long, 8),
    ("bool", Dtype::Bool, 1),
    ("bfloat16", Dtype::Float(TensorType::BF16), 2),
    ("float16", Dtype::Float(TensorType::F16), 2),
];

/// What this module uses of torch, which is imported only once a tensor arrives.
pub struct Torch {
    tensor: Py<PyAny>,
    dtypes: Vec<Py<PyAny>>,
    pub get_num_threads: Py<PyAny>,
}

impl Torch {
    pub fn get(py: Python) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let item = |name: &str| torch.getattr(name).map(Bound::unbind);
            let dtypes = DTYPES.iter().map(|(name, ..)| item(name)).collect::<PyResult<_>>()?;
            Ok(Self { tensor: item("Tensor")?, dtypes, get_num_threads: item("get_num_threads")? })
        })
    }
}

/// A CPU tensor. As in torch's own operators, nobody may resize it or write to it while a kernel uses it.
pub struct Tensor {
    /// Keeps the memory alive.
    _owner: Py<PyAny>,
    address: usize,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// In bytes.
    pub strides: Vec<usize>,
    item_bytes: usize,
}

impl FromPyObject<'_, '_> for Tensor {
    type Error = PyErr;

    fn extract(tensor: Borrowed<PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let torch = Torch::get(py)?;
        if !tensor.is_instance(torch.tensor.bind(py))? {
            return Err(PyTypeError::new_err(format!("expected a torch.Tensor, not {}", tensor.get_type())));
        }
        ensure!(
            tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?,
            "packwise computes on the CPU, but this tensor is on {}. Keep the model and its inputs on the CPU, or \
             load it with GgufConfig(dequantize=True)",
            tensor.getattr("device")?
        );
        let dtype = tensor.getattr(intern!(py, "dtype"))?;
        let Some(index) = torch.dtypes.iter().position(|known| dtype.is(known)) else {
            return Err(refusal(format!("packwise takes no {dtype} tensors; use float32, bfloat16 or float16")));
        };
        let (_, dtype, item_bytes) = DTYPES[index];
        let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
        let mut strides: Vec<usize> = tensor.call_method0(intern!(py, "stride"))?.extract()?;
        strides.iter_mut().for_each(|stride| *stride *= item_bytes);
        let address: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        ensure!(address != 0 || shape.contains(&0), "this tensor has no memory of its own");
        ensure!(address.is_multiple_of(item_bytes), "this tensor is misaligned; pass a clone of it");
        Ok(Self { _owner: tensor.to_owned().unbind(), address, dtype, shape, strides, item_bytes })
    }
}

impl Tensor {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of the last axis.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn axes<const N: usize>(&self, what: &str) -> PyResult<[usize; N]> {
        self.shape[..].try_into().map_err(|_| refusal(format!("{what} must have {N} axes, not {:?}", self.shape)))
    }

    /// Whether the last `axes` axes lie in order, with no gaps.
    pub fn is_dense_in(&self, axes: usize) -> bool {
        let mut step = self.item_bytes;
        let mut inner = self.shape.iter().zip(&self.strides).rev().take(axes);
        self.len() == 0
            || inner.all(|(&length, &stride)| {
                let fits = length == 1 || stride == step;
                step *= length;
                fits
            })
    }

    fn check_contiguous(&self) -> PyResult<()> {
        ensure!(self.is_dense_in(self.shape.len()), "the tensor of shape {:?} must be contiguous", self.shape);
        Ok(())
    }

    fn extent(&self) -> usize {
        let last = self.shape.iter().zip(&self.strides).map(|(length, stride)| (length - 1) * stride);
        last.sum::<usize>() + self.item_bytes
    }

    /// The memory from the first element to the last.
    pub fn memory(&self) -> &[u8] {
        if self.len() == 0 {
            return bytemuck::cast_slice::<u64, _>(&[]);
        }
        // SAFETY: torch keeps a tensor's elements inside one allocation, which `_owner` keeps alive.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.extent()) }
    }

    pub fn memory_mut(&mut self) -> &mut [u8] {
        if self.len() == 0 {
            return bytemuck::cast_slice_mut::<u64, _>(&mut []);
        }
        // SAFETY: as in `memory`. The package passes as outputs only tensors that overlap no other argument.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.extent()) }
    }

    pub fn require(&self, dtype: Dtype, what: &str) -> PyResult<()> {
        let name = |dtype| DTYPES.iter().find(|entry| entry.1 == dtype).map_or("", |entry| entry.0);
        ensure!(self.dtype == dtype, "{what} must be {}, not {}", name(dtype), name(self.dtype));
        Ok(())
    }

    /// The contents of a contiguous tensor of packed blocks.
    pub fn blocks(&self) -> PyResult<&[u8]> {
        self.require(Dtype::Byte, "packed blocks")?;
        self.check_contiguous()?;
        Ok(self.memory())
    }

    pub fn indices(&self) -> PyResult<&[i64]> {
        self.require(Dtype::Long, "indices")?;
        self.check_contiguous()?;
        Ok(bytemuck::cast_slice(self.memory()))
    }

    pub fn float_kind(&self) -> PyResult<TensorType> {
        let Dtype::Float(kind) = self.dtype else {
            return Err(refusal("activations must be float32, bfloat16 or float16"));
        };
        Ok(kind)
    }

    /// A contiguous tensor's values, where they lie if they are float32.
    pub fn floats(&self) -> PyResult<Cow<'_, [f32]>> {
        self.check_contiguous()?;
        let kind = self.float_kind()?;
        if kind == TensorType::F32 {
            return Ok(bytemuck::cast_slice(self.memory()).into());
        }
        let mut values = vec![0.0; self.len()];
        packwise_kernels::dequantize(kind, self.memory(), &mut values).map_err(refusal)?;
        Ok(values.into())
    }

    /// Lets `work` change a contiguous tensor as float32, whatever its own type.
    pub fn update(&mut self, work: impl FnOnce(&mut [f32]) -> PyResult<()>) -> PyResult<()> {
        self.check_contiguous()?;
        let kind = self.float_kind()?;
        if kind == TensorType::F32 {
            return work(bytemuck::cast_slice_mut(self.memory_mut()));
        }
        // Fresh pages cost more than filling them does, so the float32 copy's memory is reused.
        thread_local!(static WIDENED: Cell<AlignedBuffer> = const { Cell::new(AlignedBuffer::new()) });
        let mut values = WIDENED.take();
        packwise_kernels::dequantize(kind, self.memory(), values.resize(self.len())).map_err(refusal)?;
        work(&mut values)?;
        self.set_floats(&values)?;
        if values.capacity() <= KEPT_VALUES {
            WIDENED.set(values);
        }
        Ok(())
    }

    /// Writes float32 values to a contiguous tensor, in its own type.
    pub fn set_floats(&mut self, values: &[f32]) -> PyResult<()> {
        self.check_contiguous()?;
        match self.float_kind()? {
            TensorType::F32 => self.memory_mut().copy_from_slice(bytemuck::cast_slice(values)),
            kind => packwise_kernels::quantize(kind, values, self.memory_mut()).map_err(refusal)?,
        }
        Ok(())
    }

    pub fn require_contiguous_floats(&self) -> PyResult<()> {
        self.float_kind().and(self.check_contiguous())
    }
}
