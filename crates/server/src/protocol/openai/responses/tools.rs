//! Presents a Responses request's tools to the model as plain functions, which are all that chat templates know.
//!
//! A tool in a namespace is named `NAMESPACE__NAME`. A custom tool, whose input is free text, has the one parameter
//! `input`.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::error::ApiError;

/// A tool as the client knows it.
#[derive(Clone)]
pub(super) struct ClientTool {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

#[derive(Default)]
pub(super) struct Tools {
    /// As templates expect them.
    pub functions: Vec<Value>,
    /// The types of the others, such as web search. Agents offer those unasked, and no model here can call them.
    pub left_out: Vec<String>,
    /// By the name that the model knows.
    by_name: HashMap<String, ClientTool>,
}

impl Tools {
    pub fn add_all(&mut self, tools: &Value, namespace: &Value) -> Result<(), ApiError> {
        let tools = match tools {
            Value::Null => &[][..],
            Value::Array(tools) => tools,
            _ => return Err(ApiError::invalid("tools", "tools must be a list")),
        };
        for tool in tools {
            match tool["type"].as_str() {
                Some("function" | "custom") => self.add(tool, namespace)?,
                Some("namespace") if namespace.is_null() => self.add_all(&tool["tools"], tool)?,
                Some(kind) if namespace.is_null() => self.left_out.push(kind.to_owned()),
                _ => {
                    return Err(ApiError::invalid(
                        "tools",
                        "each tool needs a type, which in a namespace is function or custom",
                    ));
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, tool: &Value, namespace: &Value) -> Result<(), ApiError> {
        let name = tool["name"]
            .as_str()
            .ok_or_else(|| ApiError::invalid("messages", "each function in tools must have a name"))?;
        let client_tool = ClientTool {
            name: name.to_owned(),
            namespace: namespace["name"].as_str().map(str::to_owned),
            is_custom: tool["type"] == "custom",
        };
        let mut function: Map<_, _> = tool.as_object().cloned().unwrap_or_default();
        function.retain(|key, value| !matches!(key.as_str(), "type" | "format" | "defer_loading") && !value.is_null());
        let flat = flat_name(name, &namespace["name"]);
        function.insert("name".into(), flat.clone().into());
        if client_tool.is_custom {
            function.insert("parameters".into(), custom_parameters(&tool["format"]));
        }
        // A namespace's description is given once, with its first tool.
        if let Some(about) = namespace["description"].as_str().filter(|_| namespace["tools"][0] == *tool) {
            let description = format!("{about}\n\n{}", tool["description"].as_str().unwrap_or_default());
            function.insert("description".into(), description.trim().into());
        }
        if let Some(other) = self.by_name.insert(flat.clone(), client_tool)
            && other.name != name
        {
            return Err(ApiError::invalid("tools", format!("two tools would both be named {flat:?}; rename one")));
        }
        self.functions.push(json!({"type": "function", "function": function}));
        Ok(())
    }

    /// The tool that the model calls by this name. It may have made the name up.
    pub fn find(&self, name: &str) -> ClientTool {
        self.by_name.get(name).cloned().unwrap_or(ClientTool {
            name: name.to_owned(),
            namespace: None,
            is_custom: false,
        })
    }
}

/// The name by which the model knows a tool.
pub(super) fn flat_name(name: &str, namespace: &Value) -> String {
    namespace
        .as_str()
        .map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

/// A regular expression is enforced, as the parameter's pattern. A Lark grammar is only shown.
fn custom_parameters(format: &Value) -> Value {
    let mut input = json!({"type": "string", "description": "The tool's input, as plain text."});
    match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some("regex"), Some(regex)) => input["pattern"] = format!("^(?:{regex})$").into(),
        (_, Some(grammar)) => input["description"] = format!("Plain text that follows this grammar:\n{grammar}").into(),
        (_, None) => {}
    }
    json!({"type": "object", "properties": {"input": input}, "required": ["input"], "additionalProperties": false})
}
