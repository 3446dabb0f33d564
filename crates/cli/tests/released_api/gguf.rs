//! The public items of `packwise-gguf` 0.1.0.

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io;
use std::ops::{Deref, Index, Range};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};

use packwise_gguf::{
    Array, Error, FormatError, FromValue, Gguf, KeyError, MappedFile, Metadata, ShardName, StagedFile, Strings, Tensor,
    TensorInfo, TensorType, Value, Writer, huge_pages, limits,
};

type Name = ShardName<'static>;

implements!(Error => Send + Sync + Unpin);
implements!(Array, FormatError, Gguf, KeyError, MappedFile, Metadata, Name, StagedFile, Strings, Tensor, TensorInfo,
    TensorType, Value, Writer => Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
implements!(Error, FormatError, KeyError => std::error::Error);
implements!(FormatError => PartialEq + From<KeyError>);
implements!(Array, KeyError, Metadata, Name, Strings, TensorInfo, Value => Clone + Debug + PartialEq);
implements!(Name => Copy + Eq);
implements!(TensorInfo => Eq);
implements!(Gguf, Tensor => Clone + Debug);
implements!(MappedFile => Clone);
implements!(Tensor => Deref<Target = TensorInfo>);
implements!(TensorType => Copy + Debug + Display + Ord + Hash);
implements!(Writer => Debug);
implements!(StagedFile => Debug + io::Write);
implements!(Array, Value => Display);
implements!(Strings => Default + Eq + Index<usize, Output = str> + FromIterator<String> + FromIterator<&'static str>);
implements!(Metadata => Default + IntoIterator<Item = (String, Value), IntoIter = std::vec::IntoIter<(String, Value)>>);
implements!(Metadata => Extend<(String, Value)> + Extend<(&'static str, Value)>);
implements!(Metadata => FromIterator<(String, Value)> + FromIterator<(&'static str, Value)>);
implements!(u8, i8, u16, i16, u32, i32, u64, i64, usize, f32, f64, bool, String, &'static str, &'static Array,
    &'static Strings, Vec<u32>, Vec<String>, Vec<Vec<f32>> => FromValue<'static>);
implements!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64, bool, String, &'static str, Array, Strings, Vec<u8>, Vec<i8>,
    Vec<u16>, Vec<i16>, Vec<u32>, Vec<i32>, Vec<u64>, Vec<i64>, Vec<f32>, Vec<f64>, Vec<bool>, Vec<String>
    => Into<Value>);

signatures! {
    huge_pages::BYTES => usize;
    huge_pages::suit => fn(u64) -> bool;
    limits::ALIGNMENT => usize;
    limits::ARRAY_DEPTH => usize;
    limits::DIMENSIONS => usize;
    limits::HEADER_BYTES => usize;
    limits::KEYS => usize;
    limits::NAME_BYTES => usize;
    limits::NESTED_ARRAYS => usize;
    limits::TENSORS => usize;

    Gguf::open => fn(PathBuf) -> Result<Gguf, Error>;
    Gguf::from_bytes => fn(Vec<u8>) -> Result<Gguf, Error>;
    Gguf::with_tensors => fn(&Gguf, Vec<Tensor>) -> Gguf;
    Gguf::version => fn(&Gguf) -> u32;
    Gguf::metadata => fn(&Gguf) -> &Metadata;
    Gguf::get => for<'a> fn(&'a Gguf, &str) -> Option<&'a Value>;
    Gguf::tensors => fn(&Gguf) -> &[Tensor];
    Gguf::tensor => for<'a> fn(&'a Gguf, &str) -> Option<&'a Tensor>;
    Gguf::path => fn(&Gguf) -> &Path;
    Gguf::file_bytes => fn(&Gguf) -> u64;

    MappedFile::open => fn(PathBuf) -> Result<MappedFile, Error>;
    MappedFile::bytes => fn(&MappedFile) -> &[u8];
    MappedFile::tensor => fn(&MappedFile, TensorInfo, usize) -> Option<Tensor>;

    Metadata::new => fn() -> Metadata;
    Metadata::len => fn(&Metadata) -> usize;
    Metadata::is_empty => fn(&Metadata) -> bool;
    Metadata::get => for<'a> fn(&'a Metadata, &str) -> Option<&'a Value>;
    Metadata::optional::<Custom> => fn(&'static Metadata, &str) -> Result<Option<Custom>, KeyError>;
    Metadata::require::<Custom> => fn(&'static Metadata, &str) -> Result<Custom, KeyError>;
    Metadata::set => fn(&mut Metadata, &'static str, u32);
    Metadata::remove => fn(&mut Metadata, &str) -> Option<Value>;

    ShardName::parse => fn(&'static str) -> Option<Name>;
    ShardName::stem => fn(&Name) -> &'static str;
    ShardName::number => fn(&Name) -> usize;
    ShardName::count => fn(&Name) -> usize;
    ShardName::sibling => fn(&Name, usize) -> String;

    StagedFile::create => fn(PathBuf) -> Result<StagedFile, Error>;
    StagedFile::commit => fn(StagedFile) -> Result<(), Error>;

    TensorInfo::new => fn(&'static str, TensorType, &[usize]) -> Result<TensorInfo, FormatError>;
    TensorInfo::name => fn(&TensorInfo) -> &str;
    TensorInfo::kind => fn(&TensorInfo) -> TensorType;
    TensorInfo::dims => fn(&TensorInfo) -> &[usize];
    TensorInfo::row_len => fn(&TensorInfo) -> usize;
    TensorInfo::rows => fn(&TensorInfo) -> usize;
    TensorInfo::values => fn(&TensorInfo) -> usize;
    TensorInfo::row_bytes => fn(&TensorInfo) -> usize;
    TensorInfo::byte_len => fn(&TensorInfo) -> usize;

    Tensor::from_bytes => fn(TensorInfo, Vec<u8>) -> Result<Tensor, FormatError>;
    Tensor::info => fn(&Tensor) -> &TensorInfo;
    Tensor::data => fn(&Tensor) -> &[u8];
    Tensor::path => fn(&Tensor) -> &Path;
    Tensor::offset => fn(&Tensor) -> usize;
    Tensor::slice_rows => fn(&Tensor, Range<usize>) -> Tensor;
    Tensor::release => fn(&Tensor);

    // Calling these here also checks that they are `const`.
    TensorType::F32.name() => &str;
    TensorType::F32.block_values() => usize;
    TensorType::F32.block_bytes() => usize;
    TensorType::F32.id() => u32;
    TensorType::ALL => &[TensorType];
    TensorType::name => fn(TensorType) -> &'static str;
    TensorType::block_values => fn(TensorType) -> usize;
    TensorType::block_bytes => fn(TensorType) -> usize;
    TensorType::id => fn(TensorType) -> u32;
    TensorType::from_id => fn(u32) -> Option<TensorType>;
    TensorType::from_name => fn(&str) -> Option<TensorType>;
    TensorType::row_bytes => fn(TensorType, usize) -> Option<usize>;

    Value::type_name => fn(&Value) -> &'static str;
    Value::as_integer => fn(&Value) -> Option<i128>;
    Value::as_float => fn(&Value) -> Option<f64>;
    Array::item_type_name => fn(&Array) -> &'static str;
    Array::len => fn(&Array) -> usize;
    Array::is_empty => fn(&Array) -> bool;
    Array::get => fn(&Array, usize) -> Option<Value>;

    Strings::new => fn() -> Strings;
    Strings::len => fn(&Strings) -> usize;
    Strings::is_empty => fn(&Strings) -> bool;
    Strings::get => fn(&Strings, usize) -> Option<&str>;
    Strings::bytes => fn(&Strings, usize) -> Option<&[u8]>;
    Strings::push => fn(&mut Strings, &str);

    Writer::create => fn(PathBuf, &Metadata, &[TensorInfo]) -> Result<Writer, Error>;
    Writer::create_split => fn(PathBuf, &Metadata, &[TensorInfo], u64) -> Result<Writer, Error>;
    Writer::file_bytes => fn(&Metadata, &[TensorInfo], u64) -> Result<u64, FormatError>;
    Writer::write => fn(&mut Writer, &[u8]) -> Result<(), Error>;
    Writer::finish => fn(Writer) -> Result<Vec<PathBuf>, Error>;
}

struct Custom;

impl<'a> FromValue<'a> for Custom {
    fn expected() -> String {
        "anything".into()
    }

    fn from_value(_: &'a Value) -> Option<Self> {
        Some(Self)
    }
}

fn paths<'a>(file: &'a Gguf, writer: &'a Writer) -> impl ExactSizeIterator<Item = (&'a Path, &'a Path)> + Send {
    file.paths().zip(writer.paths())
}

fn entries(metadata: &Metadata) -> impl ExactSizeIterator<Item = (&str, &Value)> + Send {
    metadata.iter()
}

fn items(array: &Array) -> impl Iterator<Item = Value> + Send {
    array.iter()
}

fn strings(strings: &Strings) -> impl ExactSizeIterator<Item = &str> + DoubleEndedIterator + Clone + Send {
    strings.iter()
}

/// `Value` and `Array` can be matched exhaustively, so they may not gain a variant either.
macro_rules! variants {
    ($type:ident { $($variant:ident($payload:ty)),+ $(,)? }) => {
        const _: fn($type) = |value| match value {
            $($type::$variant(payload) => {
                let _: $payload = payload;
            })+
        };
    };
}

variants!(Value {
    U8(u8), I8(i8), U16(u16), I16(i16), U32(u32), I32(i32), F32(f32), U64(u64), I64(i64), F64(f64), Bool(bool),
    String(String), Array(Array),
});
variants!(Array {
    U8(Vec<u8>), I8(Vec<i8>), U16(Vec<u16>), I16(Vec<i16>), U32(Vec<u32>), I32(Vec<i32>), F32(Vec<f32>), U64(Vec<u64>),
    I64(Vec<i64>), F64(Vec<f64>), Bool(Vec<bool>), String(Strings), Array(Vec<Array>),
});

fn errors(text: &'static str, string: fn() -> String, path: fn() -> PathBuf, cause: io::Error, size: usize) {
    let (kind, pair) = (TensorType::F32, (size, size));
    let _ = [
        Error::Io { action: text, path: path(), cause },
        Error::Format { path: path(), problem: FormatError::Empty },
        Error::MissingShard { path: path(), count: size },
    ];
    let _ = [
        FormatError::Empty,
        FormatError::OtherFormat { what: text, remedy: text },
        FormatError::NotGguf,
        FormatError::BigEndian,
        FormatError::Version(0_u32),
        FormatError::TruncatedHeader { size, inside: string() },
        FormatError::TruncatedData { size, needed: size },
        FormatError::Limit { what: text, found: 0_u64, limit: size },
        FormatError::ValueType { key: string(), id: 0_u32 },
        FormatError::Duplicate { what: text, name: string() },
        FormatError::Alignment(size),
        FormatError::RemovedType { tensor: string(), kind: text, instead: kind },
        FormatError::UnknownType { tensor: string(), id: 0_u32 },
        FormatError::RaggedRow { tensor: string(), kind, row: size },
        FormatError::Overflow(string()),
        FormatError::Misaligned { tensor: string(), offset: size, alignment: size },
        FormatError::Overlap(string(), string()),
        FormatError::ShardRenamed { number: size, count: size },
        FormatError::WrongShard { expected: pair, found: pair },
        FormatError::ShardTensors { expected: size, found: size },
        FormatError::DataLength { expected: 0_u64, given: 0_u64 },
        FormatError::Key(KeyError::Missing { key: string() }),
        FormatError::Key(KeyError::Mismatch { key: string(), expected: string(), found: string() }),
    ];
}

#[test]
fn tensor_types_keep_their_names_and_ids() {
    macro_rules! check {
        ($($name:ident = $id:literal),+) => {$(
            assert_eq!((TensorType::$name.name(), TensorType::$name as u32), (stringify!($name), $id));
        )+};
    }
    check! {
        F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q8_1 = 9, Q2_K = 10, Q3_K = 11, Q4_K = 12,
        Q5_K = 13, Q6_K = 14, Q8_K = 15, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21,
        IQ2_S = 22, IQ4_XS = 23, I8 = 24, I16 = 25, I32 = 26, I64 = 27, F64 = 28, IQ1_M = 29, BF16 = 30, TQ1_0 = 34,
        TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41
    }
}
