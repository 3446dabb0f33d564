//! The float types, which have no blocks and take their inputs as they are.

use crate::isa::{Floats, Ints, Isa, MAX_LANES};

pub(crate) trait Element: 'static {
    const BYTES: usize;

    /// Widens one vector's worth of values.
    fn load<I: Isa>(isa: I, bytes: &[u8]) -> I::Floats;

    /// Widens value `index` of each lane's word.
    fn extract<I: Isa>(words: I::Ints, index: usize) -> I::Floats;

    /// Widens fewer values than a vector holds, and fills up with zeros.
    #[inline(always)]
    fn load_partial<I: Isa>(isa: I, bytes: &[u8]) -> I::Floats {
        let mut padded = [0; 4 * MAX_LANES];
        padded[..bytes.len()].copy_from_slice(bytes);
        Self::load(isa, &padded)
    }
}

macro_rules! element {
    ($name:ident, $bytes:literal, $load:ident, |$words:ident, $index:ident| $extract:expr) => {
        pub(crate) struct $name;

        impl Element for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            fn load<I: Isa>(isa: I, bytes: &[u8]) -> I::Floats {
                isa.$load(bytes)
            }

            #[inline(always)]
            fn extract<I: Isa>($words: I::Ints, $index: usize) -> I::Floats {
                $extract
            }
        }
    };
}

element!(F32, 4, load_f32, |words, _index| words.as_floats());
element!(F16, 2, load_f16, |words, index| words.unpack_f16()[index]);
element!(Bf16, 2, load_bf16, |words, index| [words << 16, words.mask(0xFFFF_0000)][index].as_floats());
element!(F8, 1, load_f8, |words, index| (words >> (index % 2 * 8)).unpack_f8()[index / 2]);

/// Evaluates `$body` with `$element` as the [`Element`] of `$kind`, which must be F32, F16, BF16 or F8_E4M3.
macro_rules! with_element {
    ($kind:expr, $element:ident => $body:expr) => {
        $crate::formats::float::with_element!($kind, $element, $body, F32 F32, F16 F16, BF16 Bf16, F8_E4M3 F8)
    };
    ($kind:expr, $element:ident, $body:expr, $($name:ident $type:ident),*) => {
        match $kind {
            $(packwise_gguf::TensorType::$name => {
                type $element = $crate::formats::float::$type;
                $body
            })*
            other => unreachable!("{other} is not a float type"),
        }
    };
}
pub(crate) use with_element;

/// Converts `bytes` to as many floats as `out` holds.
#[inline(always)]
pub(crate) fn widen<E: Element, I: Isa>(isa: I, bytes: &[u8], out: &mut [f32]) {
    let mut inputs = bytes[..out.len() * E::BYTES].chunks_exact(I::LANES * E::BYTES);
    let mut outputs = out.chunks_exact_mut(I::LANES);
    for (input, output) in (&mut inputs).zip(&mut outputs) {
        E::load(isa, input).store(output);
    }
    let rest = outputs.into_remainder();
    if !rest.is_empty() {
        let mut padded = [0.0; MAX_LANES];
        E::load_partial(isa, inputs.remainder()).store(&mut padded);
        rest.copy_from_slice(&padded[..rest.len()]);
    }
}
