//! Code written against release 0.1.0 of the four library crates must keep compiling and working.
//!
//! Each module names every public item that one crate had in that release, with its exact signature, so most of the
//! checking is done by the compiler. Do not update these files after a rename: add an alias to the crate's `compat.rs`.

// Signatures are spelled out in full, and the functions that are never called exist to be type-checked.
#![allow(clippy::type_complexity, dead_code)]

/// Fails to compile unless each type has all of the traits.
macro_rules! implements {
    ($($type:ty),+ => $($bounds:tt)+) => {
        const _: () = {
            const fn check<T: $($bounds)+>() {}
            $(check::<$type>();)+
        };
    };
}

/// Fails to compile unless each constant, function or tuple variant coerces to the type that follows it.
macro_rules! signatures {
    ($($item:expr => $type:ty;)+) => {
        $(const _: $type = $item;)+
    };
}

/// Fails to compile unless the struct has these public fields, and they have exactly these types.
macro_rules! fields {
    ($type:ty { $($field:ident: $field_type:ty),+ $(,)? }) => {
        const _: fn(&mut $type) = |value| {
            $(let _: [*mut $field_type; 1] = [&raw mut value.$field];)+
        };
    };
}

mod engine;
mod gguf;
mod kernels;
mod program;
mod text;
