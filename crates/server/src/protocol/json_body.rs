//! A request's JSON body. Unknown fields are ignored, and a known one of the wrong type is refused.

use std::ops::{Deref, RangeInclusive};
use std::sync::Weak;

use serde::Deserialize;
use serde_json::Value;

use crate::error::ApiError;

/// A request's JSON object.
pub(super) struct JsonBody {
    value: Value,
    /// Is gone once the client has left.
    client: Weak<()>,
}

impl JsonBody {
    pub fn parse(bytes: &[u8], client: Weak<()>) -> Result<Self, ApiError> {
        client.upgrade().ok_or(ApiError::Abandoned)?;
        let without_bom = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
        let value: Value = serde_json::from_slice(without_bom).map_err(ApiError::InvalidJson)?;
        if value.is_object() { Ok(Self { value, client }) } else { Err(ApiError::BodyNotObject) }
    }

    /// Fails once the client has left, so that long work can stop.
    pub fn check_client(&self) -> Result<(), ApiError> {
        self.client.upgrade().map(drop).ok_or(ApiError::Abandoned)
    }
}

impl Deref for JsonBody {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.value
    }
}

/// Reads the fields of a JSON object. Null counts as absent.
pub(super) trait Fields {
    fn field<'a, T: Deserialize<'a>>(&'a self, name: &'static str) -> Result<Option<T>, ApiError>;

    /// A field that has fields of its own, or is null.
    fn object(&self, name: &'static str) -> Result<&Value, ApiError>;

    /// A boolean that is false by default.
    fn flag(&self, name: &'static str) -> Result<bool, ApiError> {
        Ok(self.field(name)? == Some(true))
    }

    fn integer_in(&self, name: &'static str, range: RangeInclusive<usize>) -> Result<Option<usize>, ApiError> {
        match self.field(name)? {
            Some(value) if !range.contains(&value) => {
                let (min, max) = range.into_inner();
                Err(ApiError::invalid(name, format!("{name} must be from {min} to {max}, not {value}")))
            }
            value => Ok(value),
        }
    }
}

impl Fields for Value {
    fn field<'a, T: Deserialize<'a>>(&'a self, name: &'static str) -> Result<Option<T>, ApiError> {
        Option::deserialize(&self[name]).map_err(|error| ApiError::invalid(name, format!("{name}: {error}")))
    }

    fn object(&self, name: &'static str) -> Result<&Value, ApiError> {
        match &self[name] {
            value @ (Value::Null | Value::Object(_)) => Ok(value),
            _ => Err(ApiError::invalid(name, format!("{name} must be an object"))),
        }
    }
}
