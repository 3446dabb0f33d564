//! Runs a projector on one image at a time, in steps that are short enough to take turns with decoding.

use std::sync::Arc;
use std::time::{Duration, Instant};

use packwise_kernels::{Cpu, ThreadPool};

use super::encoding::Encoding;
use super::gpu_tower::GpuTower;
use super::patches::longest_side;
use super::{Image, Projector};
use crate::backend::relative_error;
use crate::{Error, Model, Options, Result};

/// The most memory for the embeddings of recent images.
const CACHE_BYTES: usize = 64 << 20;
/// A tower is used on the GPU only if its relative error is below this, on an image of noise with at least this many
/// patches along each side.
const MAX_GPU_ERROR: f32 = 0.03;
const TRIAL_SIDE: usize = 6;

/// An image's values: for each token, [`Tower::token_values`](packwise_arch::blueprint::Tower::token_values) of them.
pub(crate) type Embeddings = Arc<Vec<f32>>;

pub(crate) struct ImageEncoder {
    cpu: Cpu,
    /// The language model's options, for as long as the GPU is to be used.
    gpu_options: Option<Options>,
    /// With the identity of its projector.
    gpu: Option<(blake3::Hash, GpuTower)>,
    current: Option<Encoding>,
    /// Least recently used first.
    recent: Vec<(blake3::Hash, Embeddings)>,
    /// How many images it has encoded.
    pub count: u64,
}

impl ImageEncoder {
    /// It computes on the model's device.
    pub fn new(model: &Model) -> Result<Self> {
        let threads = model.options.threads.unwrap_or_else(ThreadPool::default_threads);
        let cpu = Cpu::new(ThreadPool::shared(if model.is_async() { threads } else { model.threads() })?)?;
        let gpu_options = model.is_async().then(|| model.options.clone());
        Ok(Self { cpu, gpu_options, gpu: None, current: None, recent: Vec::new(), count: 0 })
    }

    /// Frees the GPU's memory, and starts any image that is under way again on the CPU.
    pub fn leave_gpu(&mut self) {
        if self.gpu_options.take().is_some() {
            (self.gpu, self.current) = (None, None);
        }
    }

    /// The embeddings of an image that was encoded lately.
    pub fn cached(&mut self, image: &Image) -> Option<Embeddings> {
        let position = self.recent.iter().position(|(hash, _)| *hash == image.hash)?;
        self.recent[position..].rotate_left(1);
        self.recent.last().map(|(_, embeddings)| embeddings.clone())
    }

    pub fn is_encoding(&self, image: &Image) -> bool {
        self.current.as_ref().is_some_and(|current| current.image.hash == image.hash)
    }

    /// Drops any work that is under way.
    pub fn cancel(&mut self) {
        self.current = None;
    }

    /// Works on `image`, in place of any other, until it is done or `deadline` has passed.
    pub fn advance(&mut self, image: &Image, deadline: Instant) -> Result<Option<Embeddings>> {
        let mut encoding = match self.current.take().filter(|current| current.image.hash == image.hash) {
            Some(encoding) => encoding,
            None => Encoding::start(image)?,
        };
        if !encoding.receive_pixels(deadline)? {
            self.current = Some(encoding);
            return Ok(None);
        }
        let advanced = self.prepare_gpu(&image.projector).and_then(|()| {
            self.cpu.set_exact(image.projector.exact);
            encoding.advance(&mut self.cpu, self.gpu.as_mut().map(|(_, gpu)| gpu), Some(deadline))
        });
        match advanced {
            Ok(true) => {}
            Ok(false) => {
                self.current = Some(encoding);
                return Ok(None);
            }
            Err(error) => {
                tracing::warn!("images are encoded on the CPU from now on: {error}");
                self.leave_gpu();
                return Ok(None);
            }
        }
        image.projector.check_unchanged()?;
        if !encoding.embeddings.iter().all(|value| value.is_finite()) {
            return Err(Error::ImageNotFinite);
        }
        let embeddings = Arc::new(encoding.embeddings);
        self.count += 1;
        self.recent.push((image.hash, embeddings.clone()));
        while self.recent.iter().map(|(_, embeddings)| size_of_val(&embeddings[..])).sum::<usize>() > CACHE_BYTES {
            self.recent.remove(0);
        }
        Ok(Some(embeddings))
    }

    /// Puts the tower on the GPU, if that is to be used, and checks it against the CPU.
    fn prepare_gpu(&mut self, projector: &Arc<Projector>) -> Result<()> {
        let is_loaded = self.gpu.as_ref().is_some_and(|(identity, _)| *identity == projector.identity);
        let Some(options) = self.gpu_options.as_ref().filter(|_| !is_loaded) else { return Ok(()) };
        self.gpu = None;
        let (mut gpu, tower) = (GpuTower::open(projector, options)?, projector.tower());
        let patches = TRIAL_SIDE.next_multiple_of(tower.merge).min(longest_side(tower) / tower.merge * tower.merge);
        let side = patches * tower.patch_size;
        let noise = move || {
            let mut random = fastrand::Rng::with_seed(0);
            Ok(vec![(0..3 * side * side).map(|_| random.u8(..)).collect()])
        };
        let image = Image::new(projector, &[0; 32], &[[side, side]], Arc::new(noise))?;
        self.cpu.set_exact(true);
        let mut encode = |gpu| {
            let mut encoding = Encoding::start(&image)?;
            while !encoding.receive_pixels(Instant::now() + Duration::from_secs(1))? {}
            encoding.advance(&mut self.cpu, gpu, None).map(|_| encoding.embeddings)
        };
        let error = relative_error(&encode(None)?, &encode(Some(&mut gpu))?);
        if error > MAX_GPU_ERROR {
            return Err(Error::WrongTower(error));
        }
        self.gpu = Some((projector.identity, gpu));
        Ok(())
    }
}
