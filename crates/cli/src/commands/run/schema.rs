//! The JSON schema that answers must fit.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use packwise_generation::check_schema;
use serde_json::Value;

use crate::input;

const MAX_BYTES: u64 = 1 << 20;

/// JSON Schema ignores keys that it does not know, so an object with none of these allows any JSON.
const CONSTRAINING_KEYS: [&str; 9] =
    ["type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"];

#[derive(Clone)]
pub(super) struct Schema {
    /// The file, or the JSON, that the user gave.
    pub name: String,
    pub json: Value,
}

impl Schema {
    /// `argument` is a file, or the schema itself.
    pub fn read(argument: &Path) -> Result<Self> {
        let name = argument.display().to_string();
        let json = match name.trim_start().starts_with('{') && !argument.exists() {
            true => serde_json::from_str(&name).context("the schema is not valid JSON")?,
            false => input::read_json(argument, MAX_BYTES)?,
        };
        // OpenAI's response_format has the schema inside.
        let wrapper = json.get("json_schema").unwrap_or(&json);
        let json = wrapper.get("schema").filter(|inner| inner.is_object()).unwrap_or(&json).clone();
        let is_schema = |keys: &serde_json::Map<_, _>| {
            keys.is_empty() || CONSTRAINING_KEYS.iter().any(|key| keys.contains_key(*key))
        };
        ensure!(
            json.as_object().is_some_and(is_schema),
            "{name} is not a JSON schema, which is an object with one of {}",
            CONSTRAINING_KEYS.join(", ")
        );
        let schema = Self { name, json };
        check_schema(&schema.json).with_context(|| schema.failure())?;
        Ok(schema)
    }

    pub fn failure(&self) -> String {
        format!("cannot enforce the schema {}", self.name)
    }
}
