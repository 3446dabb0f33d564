//! A hash of everything, other than the tokens, that the contents of a KV cache depend on.

use blake3::Hasher;
use packwise_arch::Adapter;
use packwise_gguf::Gguf;

use crate::{Feed, Model, Options, Result};

/// Change this when the layout of a page or a state changes.
const FORMAT: &str = "packwise disk cache 1";

pub(super) fn of(model: &mut Model, file: &Gguf, options: &Options) -> Result<Hasher> {
    let mut hasher = Hasher::new_derive_key(FORMAT);
    // LongRoPE's frequencies depend on the context.
    let is_long = |&(limit, _): &(usize, Vec<f32>)| model.context() > limit;
    let ropes = model.description().blueprint().ropes.iter();
    let long_ropes: Vec<_> = ropes.map(|rope| rope.long_context.as_ref().is_some_and(is_long)).collect();
    let settings = (env!("CARGO_PKG_VERSION"), options.cache_type(), options.exact, long_ropes);
    hasher.update(format!("{settings:?}").as_bytes());

    identify(file, options.adapter.as_ref(), &mut hasher);
    // The logits of two tokens tell apart builds whose arithmetic differs.
    let probe = &[0, model.vocabulary() as u32 - 1][..model.context().min(2)];
    let mut sequence = model.sequence();
    hasher.update(bytemuck::cast_slice(model.forward(&mut [Feed::last(&mut sequence, probe)])?));
    Ok(hasher)
}

/// Adds to a hash what tells these weights from any others.
pub(crate) fn identify(file: &Gguf, adapter: Option<&Adapter>, hasher: &mut Hasher) {
    // Hashing the weights would take as long as the prefill that the cache is to save.
    for path in file.paths() {
        hasher.update(file_identity(path).as_bytes());
    }
    for (name, update) in adapter.iter().flat_map(|adapter| adapter.updates()) {
        hasher.update(name.as_bytes()).update(bytemuck::cast_slice(&update.a)).update(bytemuck::cast_slice(&update.b));
    }
}

/// What changes whenever a file is rewritten or replaced, even by a program that restores its modification time.
fn file_identity(path: &std::path::Path) -> String {
    let Ok(status) = path.metadata() else { return format!("unknown {}", fastrand::u128(..)) };
    #[cfg(unix)]
    let change = {
        use std::os::unix::fs::MetadataExt;
        (status.ino(), status.ctime(), status.ctime_nsec())
    };
    #[cfg(not(unix))]
    let change = status.created().ok();
    format!("{:?}", (status.len(), status.modified().ok(), change))
}
