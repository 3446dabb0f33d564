//! One value from a file's metadata or a config, which knows its name for the sake of error messages.

use packwise_gguf::Value;
use serde_json::Value as Json;

use crate::{Error, Result};

/// The most that any count may be. It keeps products of three counts within 64 bits.
const MAX_COUNT: usize = 1 << 20;
/// The most items that are read from a list.
const MAX_ITEMS: usize = 4096;

#[derive(Clone, Debug)]
pub(crate) struct Setting {
    pub name: String,
    /// Null when the setting is absent.
    pub value: Json,
}

impl Setting {
    pub fn from_gguf(name: String, value: Option<&Value>) -> Self {
        Self { name, value: value.map_or(Json::Null, to_json) }
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    /// This setting, or `other` if it is absent.
    pub fn or(self, other: Self) -> Self {
        if self.is_set() || !other.is_set() { self } else { other }
    }

    pub fn or_value(self, value: impl Into<Json>) -> Self {
        if self.is_set() { self } else { Self { value: value.into(), ..self } }
    }

    /// A member of an object.
    pub fn field(&self, name: &str) -> Self {
        Self { name: format!("{}.{name}", self.name), value: self.value[name].clone() }
    }

    /// Reads the setting with `read` if it is present.
    pub fn optional<T>(&self, read: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        self.is_set().then(|| read(self)).transpose()
    }

    pub fn within(&self, least: usize, most: usize) -> Result<usize> {
        let whole = self.value.as_u64().and_then(|number| usize::try_from(number).ok());
        let whole = whole.filter(|number| (least..=most).contains(number));
        whole.ok_or_else(|| self.bad(format!("a whole number from {least} to {most}")))
    }

    /// A size. A list stands for one size if its items agree, leaving out the zeros of layers it does not apply to.
    pub fn count(&self) -> Result<usize> {
        let Some(items) = self.value.as_array() else { return self.within(1, MAX_COUNT) };
        let mut sizes = items.iter().filter(|item| **item != 0);
        match sizes.next() {
            Some(first) if sizes.all(|size| size == first) => self.with(first).within(1, MAX_COUNT),
            _ => Err(self.bad("the same positive number in every layer")),
        }
    }

    pub fn count_or_zero(&self) -> Result<usize> {
        if self.is_set() { self.within(0, MAX_COUNT) } else { Ok(0) }
    }

    /// A number of positions.
    pub fn length(&self) -> Result<usize> {
        self.within(1, u32::MAX as usize)
    }

    pub fn positive(&self) -> Result<f64> {
        let number = self.value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal());
        number.ok_or_else(|| self.bad("a positive number"))
    }

    /// Zero if the setting is absent.
    pub fn positive_or_zero(&self) -> Result<f64> {
        if !self.is_set() || self.value.as_f64() == Some(0.0) { Ok(0.0) } else { self.positive() }
    }

    pub fn flag(&self) -> Result<bool> {
        let number = self.value.as_u64().filter(|&number| number <= 1).map(|number| number == 1);
        self.value.as_bool().or(number).ok_or_else(|| self.bad("true or false"))
    }

    pub fn text(&self) -> Result<&str> {
        self.value.as_str().ok_or_else(|| self.bad("a string"))
    }

    pub fn list<T>(&self, length: usize, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        let items = self.value.as_array().filter(|items| items.len() == length);
        items
            .ok_or_else(|| self.bad(format!("a list of {length}")))?
            .iter()
            .map(|item| read(&self.with(item)))
            .collect()
    }

    /// A list with an item for each layer, or one value for them all.
    pub fn per_layer<T: Clone>(&self, layers: usize, read: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        if self.value.is_array() { self.list(layers, read) } else { Ok(vec![read(self)?; layers]) }
    }

    /// Refuses any value but `expected`.
    pub fn require_absent_or(&self, expected: impl Into<Json>) -> Result<()> {
        let expected = expected.into();
        let same_number = self.value.as_f64().zip(expected.as_f64()).is_some_and(|(a, b)| a as f32 == b as f32);
        if !self.is_set() || self.value == expected || same_number { Ok(()) } else { Err(self.unsupported()) }
    }

    pub fn bad(&self, expected: impl Into<String>) -> Error {
        if !self.is_set() {
            return Error::MissingSetting(self.name.clone());
        }
        Error::BadSetting { name: self.name.clone(), value: self.display(), expected: expected.into() }
    }

    pub fn unsupported(&self) -> Error {
        Error::UnsupportedSetting {
            name: self.name.escape_debug().collect::<String>().replace("\\'", "'"),
            value: self.display(),
        }
    }

    fn with(&self, value: &Json) -> Self {
        Self { name: self.name.clone(), value: value.clone() }
    }

    fn display(&self) -> String {
        let text = self.value.to_string();
        text.char_indices().nth(100).map_or_else(|| text.clone(), |(cut, _)| format!("{}...", &text[..cut]))
    }
}

/// The shortest decimal that reads back as `number`, so that a stored 1e-5 is 1e-5 in a config too.
pub(crate) fn decimal(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(f64::NAN)
}

fn to_json(value: &Value) -> Json {
    let number = |number: f64| if number.is_finite() { number.into() } else { number.to_string().into() };
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().take(MAX_ITEMS).map(|item| to_json(&item)).collect(),
        Value::F32(float) => number(decimal(*float)),
        _ => match value.as_integer().and_then(|whole| i64::try_from(whole).ok()) {
            Some(whole) => whole.into(),
            None => number(value.as_float().unwrap_or(f64::NAN)),
        },
    }
}
