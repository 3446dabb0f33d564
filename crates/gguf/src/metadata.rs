//! A file's keys and values, in their order.

use std::collections::HashMap;

use crate::{Array, KeyError, Strings, Value};

/// Ordered keys and values.
///
/// ```
/// # use packwise_gguf::Metadata;
/// let mut metadata = Metadata::new();
/// metadata.set("llama.block_count", 16_u32);
/// assert_eq!(metadata.require::<usize>("llama.block_count"), Ok(16));
/// assert_eq!(metadata.optional::<&str>("general.name"), Ok(None));
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    entries: Vec<(String, Value)>,
    positions: HashMap<String, usize>,
}

impl Metadata {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.positions.get(key).map(|&position| &self.entries[position].1)
    }

    /// The value of `key` as a `T`, or `None` if the key is absent. A value of another type is an error.
    pub fn optional<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>, KeyError> {
        let mismatch = |value: &Value| KeyError::Mismatch {
            key: key.to_owned(),
            expected: T::expected(),
            found: format!("the {} {value}", value.type_name()),
        };
        self.get(key).map(|value| T::from_value(value).ok_or_else(|| mismatch(value))).transpose()
    }

    /// The value of `key` as a `T`.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T, KeyError> {
        self.optional(key)?.ok_or_else(|| KeyError::Missing { key: key.to_owned() })
    }

    /// Adds a key at the end, or replaces its value in place.
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        let key = key.into();
        match self.positions.get(&key) {
            Some(&position) => self.entries[position].1 = value.into(),
            None => {
                self.positions.insert(key.clone(), self.entries.len());
                self.entries.push((key, value.into()));
            }
        }
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        let removed = self.positions.remove(key)?;
        self.positions.values_mut().filter(|position| **position > removed).for_each(|position| *position -= 1);
        Some(self.entries.remove(removed).1)
    }
}

impl IntoIterator for Metadata {
    type Item = (String, Value);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.entries.into_iter()
    }
}

impl<K: Into<String>> Extend<(K, Value)> for Metadata {
    fn extend<I: IntoIterator<Item = (K, Value)>>(&mut self, entries: I) {
        entries.into_iter().for_each(|(key, value)| self.set(key, value));
    }
}

impl<K: Into<String>> FromIterator<(K, Value)> for Metadata {
    fn from_iter<I: IntoIterator<Item = (K, Value)>>(entries: I) -> Self {
        let mut metadata = Self::new();
        metadata.extend(entries);
        metadata
    }
}

/// A type that a [`Value`] can be read as.
///
/// Writers disagree on widths, so an integer is read from any integer that fits, and a float from any number.
pub trait FromValue<'a>: Sized {
    /// What the value should have been, for error messages.
    fn expected() -> String;

    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($target:ty, $expected:expr, |$value:ident| $read:expr;)*) => {$(
        impl<'a> FromValue<'a> for $target {
            fn expected() -> String {
                $expected.into()
            }

            fn from_value($value: &'a Value) -> Option<Self> {
                $read
            }
        }
    )*};
}

macro_rules! integers_from_value {
    ($($integer:ty),*) => {
        from_value! {$(
            $integer, format!("an integer from {} to {}", Self::MIN, Self::MAX),
            |value| value.as_integer()?.try_into().ok();
        )*}
    };
}

integers_from_value!(u8, i8, u16, i16, u32, i32, u64, i64, usize);

from_value! {
    f64, "a number", |value| value.as_float();
    f32, "a number", |value| value.as_float().map(|x| x as f32);
    bool, "true or false", |value| match value {
        Value::Bool(flag) => Some(*flag),
        _ => value.as_integer().filter(|n| matches!(n, 0 | 1)).map(|n| n == 1),
    };
    &'a str, "a string", |value| if let Value::String(text) = value { Some(text) } else { None };
    String, "a string", |value| <&str>::from_value(value).map(str::to_owned);
    &'a Array, "a list", |value| if let Value::Array(array) = value { Some(array) } else { None };
    &'a Strings, "a list of strings", |value| match value {
        Value::Array(Array::String(strings)) => Some(strings),
        _ => None,
    };
}

impl<'a, T: for<'item> FromValue<'item>> FromValue<'a> for Vec<T> {
    fn expected() -> String {
        format!("a list in which each item is {}", T::expected())
    }

    fn from_value(value: &'a Value) -> Option<Self> {
        <&Array>::from_value(value)?.iter().map(|item| T::from_value(&item)).collect()
    }
}
