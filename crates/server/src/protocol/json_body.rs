//! A request's JSON body. Unknown fields are ignored, and a known one of the wrong type is refused.

use std::ops::RangeInclusive;

use axum::body::Body;
use serde::Deserialize;
use serde_json::Value;

use crate::error::ApiError;

/// A JSON object.
pub(super) struct JsonBody(Value);

impl JsonBody {
    pub async fn read(body: Body, limit: usize) -> Result<Self, ApiError> {
        let bytes = axum::body::to_bytes(body, limit).await.map_err(|_| ApiError::BodyTooLarge { limit })?;
        let without_bom = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
        let value: Value = serde_json::from_slice(without_bom).map_err(ApiError::InvalidJson)?;
        if value.is_object() { Ok(Self(value)) } else { Err(ApiError::BodyNotObject) }
    }

    /// Null counts as absent.
    pub fn field<'a, T: Deserialize<'a>>(&'a self, name: &'static str) -> Result<Option<T>, ApiError> {
        Option::deserialize(&self[name]).map_err(|error| ApiError::invalid(name, format!("{name}: {error}")))
    }

    /// A boolean that is false by default.
    pub fn flag(&self, name: &'static str) -> Result<bool, ApiError> {
        Ok(self.field(name)? == Some(true))
    }

    pub fn integer_in(&self, name: &'static str, range: RangeInclusive<usize>) -> Result<Option<usize>, ApiError> {
        match self.field(name)? {
            Some(value) if !range.contains(&value) => {
                let (min, max) = range.into_inner();
                Err(ApiError::invalid(name, format!("{name} must be from {min} to {max}, not {value}")))
            }
            value => Ok(value),
        }
    }
}

impl std::ops::Deref for JsonBody {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}
