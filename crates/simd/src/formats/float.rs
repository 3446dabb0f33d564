//! The unquantized types.

use crate::isa::{Floats, Ints, Isa, MAX_LANES};

pub(crate) trait Element: 'static {
    const BYTES: usize;

    /// Widens one vector's worth of values.
    fn load<I: Isa>(isa: I, bytes: &[u8]) -> I::Floats;

    /// Widens the values in each lane's word. Of the two results, F32 has only the first.
    fn split<I: Isa>(words: I::Ints) -> [I::Floats; 2];

    /// Widens fewer values than a vector holds, and fills up with zeros.
    #[inline(always)]
    fn load_partial<I: Isa>(isa: I, bytes: &[u8]) -> I::Floats {
        let mut padded = [0; 4 * MAX_LANES];
        padded[..bytes.len()].copy_from_slice(bytes);
        Self::load(isa, &padded)
    }
}

macro_rules! element {
    ($name:ident, $bytes:literal, $load:ident, |$words:ident| $split:expr) => {
        pub(crate) struct $name;

        impl Element for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            fn load<I: Isa>(isa: I, bytes: &[u8]) -> I::Floats {
                isa.$load(bytes)
            }

            #[inline(always)]
            fn split<I: Isa>($words: I::Ints) -> [I::Floats; 2] {
                $split
            }
        }
    };
}

element!(F32, 4, load_f32, |words| [words.as_floats(); 2]);
element!(F16, 2, load_f16, |words| words.unpack_f16());
element!(Bf16, 2, load_bf16, |words| [(words << 16).as_floats(), words.mask(0xFFFF_0000).as_floats()]);

/// Evaluates `$body` with `$element` as the [`Element`] of `$kind`, which must be F32, F16 or BF16.
macro_rules! with_element {
    ($kind:expr, $element:ident => $body:expr) => {
        $crate::formats::float::with_element!($kind, $element, $body, F32 F32, F16 F16, BF16 Bf16)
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
