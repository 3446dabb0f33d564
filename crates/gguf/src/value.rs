//! Metadata values.

use std::collections::BTreeMap;
use std::fmt;

pub(crate) const BOOL_ID: u32 = 7;
pub(crate) const STRING_ID: u32 = 8;
pub(crate) const ARRAY_ID: u32 = 9;

/// Calls `$then!` with each numeric value type: its variant, its Rust type and its type id.
macro_rules! with_numbers {
    ($then:ident) => {
        $then! {
            U8 u8 0, I8 i8 1, U16 u16 2, I16 i16 3, U32 u32 4, I32 i32 5, F32 f32 6, U64 u64 10, I64 i64 11, F64 f64 12
        }
    };
}
pub(crate) use with_numbers;

macro_rules! values {
    ($($variant:ident $number:ident $id:literal),*) => {
        /// The value of one metadata key.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value {
            $($variant($number),)*
            Bool(bool),
            String(String),
            Array(Array),
        }

        /// A list of values of one type.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Array {
            $($variant(Vec<$number>),)*
            Bool(Vec<bool>),
            String(Strings),
            Array(Vec<Array>),
        }

        impl Value {
            /// The name of this value's type, such as `u32`.
            pub fn type_name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => stringify!($number),)*
                    Self::Bool(_) => "bool",
                    Self::String(_) => "string",
                    Self::Array(_) => "array",
                }
            }
        }

        impl Array {
            /// The name of the items' type, such as `u32`.
            pub fn item_type_name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => stringify!($number),)*
                    Self::Bool(_) => "bool",
                    Self::String(_) => "string",
                    Self::Array(_) => "array",
                }
            }

            pub fn len(&self) -> usize {
                match self {
                    $(Self::$variant(items) => items.len(),)*
                    Self::Bool(items) => items.len(),
                    Self::String(items) => items.len(),
                    Self::Array(items) => items.len(),
                }
            }

            /// A copy of one item.
            pub fn get(&self, index: usize) -> Option<Value> {
                match self {
                    $(Self::$variant(items) => items.get(index).copied().map(Value::$variant),)*
                    Self::Bool(items) => items.get(index).copied().map(Value::Bool),
                    Self::String(items) => items.get(index).map(Value::from),
                    Self::Array(items) => items.get(index).cloned().map(Value::Array),
                }
            }
        }

        /// One readable line: long strings and arrays are shortened, and control characters escaped.
        impl fmt::Display for Value {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$variant(number) => write!(f, "{number:?}"),)*
                    Self::Bool(flag) => write!(f, "{flag}"),
                    Self::String(text) => match text.char_indices().nth(SHOWN_CHARACTERS) {
                        Some((cut, _)) => write!(f, "{:?}... ({} bytes)", &text[..cut], text.len()),
                        None => write!(f, "{text:?}"),
                    },
                    Self::Array(array) => write!(f, "{array}"),
                }
            }
        }

        conversions!($($variant $number,)* Bool bool);
    };
}

macro_rules! conversions {
    ($($variant:ident $item:ident),*) => {$(
        impl From<$item> for Value {
            fn from(item: $item) -> Self {
                Self::$variant(item)
            }
        }

        impl From<Vec<$item>> for Value {
            fn from(items: Vec<$item>) -> Self {
                Self::Array(Array::$variant(items))
            }
        }
    )*};
}

const SHOWN_CHARACTERS: usize = 60;
const SHOWN_ITEMS: usize = 6;

with_numbers!(values);

impl Value {
    /// The value of an integer of any width.
    pub fn as_integer(&self) -> Option<i128> {
        Some(match *self {
            Self::U8(n) => n.into(),
            Self::I8(n) => n.into(),
            Self::U16(n) => n.into(),
            Self::I16(n) => n.into(),
            Self::U32(n) => n.into(),
            Self::I32(n) => n.into(),
            Self::U64(n) => n.into(),
            Self::I64(n) => n.into(),
            _ => return None,
        })
    }

    /// The value of any number.
    pub fn as_float(&self) -> Option<f64> {
        match *self {
            Self::F32(x) => Some(x.into()),
            Self::F64(x) => Some(x),
            _ => self.as_integer().map(|n| n as f64),
        }
    }
}

impl Array {
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A copy of each item in turn.
    pub fn iter(&self) -> impl Iterator<Item = Value> {
        (0..self.len()).filter_map(|index| self.get(index))
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown: Vec<String> = self.iter().take(SHOWN_ITEMS).map(|item| item.to_string()).collect();
        match self.len() {
            0..=SHOWN_ITEMS => write!(f, "[{}]", shown.join(", ")),
            count => write!(f, "[{}, ...] ({count} items)", shown.join(", ")),
        }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::String(text.to_owned())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::String(text)
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Array(array)
    }
}

impl From<Strings> for Value {
    fn from(strings: Strings) -> Self {
        Self::Array(Array::String(strings))
    }
}

impl From<Vec<String>> for Value {
    fn from(strings: Vec<String>) -> Self {
        Strings::from_iter(strings).into()
    }
}

/// A list of strings in one buffer, so that a vocabulary costs two allocations and not one per token.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Strings {
    text: String,
    ends: Vec<usize>,
    /// The true bytes of the items that are not UTF-8. Some vocabularies hold a few.
    not_utf8: BTreeMap<usize, Box<[u8]>>,
}

impl Strings {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// One item. Bytes that are not UTF-8 read as U+FFFD; [`Self::bytes`] has them unchanged.
    pub fn get(&self, index: usize) -> Option<&str> {
        (index < self.len()).then(|| &self[index])
    }

    /// One item, exactly as it is stored in the file.
    pub fn bytes(&self, index: usize) -> Option<&[u8]> {
        self.not_utf8.get(&index).map(|bytes| &**bytes).or_else(|| self.get(index).map(str::as_bytes))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> + DoubleEndedIterator + Clone {
        (0..self.len()).map(|index| &self[index])
    }

    pub fn push(&mut self, item: &str) {
        self.text.push_str(item);
        self.ends.push(self.text.len());
    }

    pub(crate) fn push_bytes(&mut self, item: &[u8]) {
        match str::from_utf8(item) {
            Ok(text) => self.push(text),
            Err(_) => {
                self.not_utf8.insert(self.len(), item.into());
                self.push(&String::from_utf8_lossy(item));
            }
        }
    }
}

impl std::ops::Index<usize> for Strings {
    type Output = str;

    fn index(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.text[start..self.ends[index]]
    }
}

impl<S: AsRef<str>> FromIterator<S> for Strings {
    fn from_iter<I: IntoIterator<Item = S>>(items: I) -> Self {
        let mut strings = Self::new();
        items.into_iter().for_each(|item| strings.push(item.as_ref()));
        strings
    }
}

impl fmt::Debug for Strings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
