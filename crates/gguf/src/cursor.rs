//! Reads metadata values from borrowed bytes. A declared length is never allocated before its bytes are seen.

use crate::value::{ARRAY_ID, BOOL_ID, STRING_ID, with_numbers};
use crate::{Array, FormatError, Strings, Value, limits};

type Result<T> = std::result::Result<T, FormatError>;

/// Refuses `found` if it is over `limit`.
pub(crate) fn check_limit(what: &'static str, found: u64, limit: usize) -> Result<usize> {
    usize::try_from(found).ok().filter(|&count| count <= limit).ok_or(FormatError::Limit { what, found, limit })
}

pub(crate) struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
    nested_arrays: u64,
    /// The part of the file being read, for error messages.
    pub(crate) inside: String,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0, nested_arrays: 0, inside: "the header".into() }
    }

    pub(crate) fn position(&self) -> usize {
        self.position
    }

    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        let end = (self.position as u64).saturating_add(count);
        if end > self.bytes.len() as u64 {
            return Err(FormatError::TruncatedHeader { size: self.bytes.len(), inside: self.inside.clone() });
        }
        let end = check_limit("the size of the header", end, limits::HEADER_BYTES)?;
        let taken = &self.bytes[self.position..end];
        self.position = end;
        Ok(taken)
    }

    fn items<const N: usize>(&mut self, count: u64) -> Result<&'a [[u8; N]]> {
        Ok(self.take(count.saturating_mul(N as u64))?.as_chunks().0)
    }

    pub(crate) fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.items(1)?[0])
    }

    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.u64()?;
        self.take(length)
    }

    /// A key or the name of a tensor.
    pub(crate) fn name(&mut self) -> Result<String> {
        let length = self.u64()?;
        check_limit("the length of a name", length, limits::NAME_BYTES)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn strings(&mut self, count: u64) -> Result<Strings> {
        let mut strings = Strings::new();
        for _ in 0..count {
            strings.push_bytes(self.string()?);
        }
        Ok(strings)
    }

    fn arrays(&mut self, key: &str, count: u64, depth: u64) -> Result<Vec<Array>> {
        check_limit("the nesting of arrays", depth, limits::ARRAY_DEPTH)?;
        self.nested_arrays = self.nested_arrays.saturating_add(count);
        check_limit("the count of nested arrays", self.nested_arrays, limits::NESTED_ARRAYS)?;
        (0..count).map(|_| self.array(key, depth)).collect()
    }
}

macro_rules! value_readers {
    ($($variant:ident $number:ident $id:literal),*) => {
        impl Cursor<'_> {
            /// A type id, then a value of that type.
            pub(crate) fn value(&mut self, key: &str) -> Result<Value> {
                Ok(match self.u32()? {
                    $($id => Value::$variant($number::from_le_bytes(self.fixed()?)),)*
                    BOOL_ID => Value::Bool(self.fixed()? != [0]),
                    STRING_ID => Value::String(String::from_utf8_lossy(self.string()?).into_owned()),
                    ARRAY_ID => Value::Array(self.array(key, 1)?),
                    id => return Err(FormatError::ValueType { key: key.to_owned(), id }),
                })
            }

            fn array(&mut self, key: &str, depth: u64) -> Result<Array> {
                let (id, count) = (self.u32()?, self.u64()?);
                Ok(match id {
                    $($id => Array::$variant(self.items(count)?.iter().copied().map($number::from_le_bytes).collect()),)*
                    BOOL_ID => Array::Bool(self.take(count)?.iter().map(|&byte| byte != 0).collect()),
                    STRING_ID => Array::String(self.strings(count)?),
                    ARRAY_ID => Array::Array(self.arrays(key, count, depth + 1)?),
                    id => return Err(FormatError::ValueType { key: key.to_owned(), id }),
                })
            }
        }
    };
}

with_numbers!(value_readers);
