//! Which of a request's tools the model is offered.
//!
//! A tool with `defer_loading` is offered only once the conversation has referred to it, and system messages may add
//! and remove tools.

use std::collections::HashMap;

use serde_json::Value;

use crate::error::ApiError;
use crate::protocol::fields::template_tool;
use crate::protocol::json_body::JsonBody;
use crate::request::ToolChoice;

#[derive(Default)]
pub(super) struct Tools {
    /// As templates expect them, each with whether it is offered.
    functions: Vec<(Value, bool)>,
    positions: HashMap<String, usize>,
}

impl Tools {
    pub fn define(&mut self, tool: &Value) -> Result<(), ApiError> {
        if let Some(kind) = tool["type"].as_str().filter(|&kind| kind != "custom") {
            let message = format!("the built-in tool {kind:?} is not supported; offer a tool with an input_schema");
            return Err(ApiError::invalid("tools", message));
        }
        let Some(name) = tool["name"].as_str().filter(|_| tool["input_schema"].is_object()) else {
            return Err(ApiError::invalid("tools", "each tool must have a name and an input_schema"));
        };
        let mut function = template_tool(name, &tool["description"], &tool["input_schema"], &tool["strict"]);
        if !tool["input_examples"].is_null() {
            let description = tool["description"].as_str().unwrap_or_default();
            function["function"]["description"] =
                format!("{description}\nExample inputs: {}", tool["input_examples"]).into();
        }
        self.set_offered(name, false);
        self.positions.insert(name.to_owned(), self.functions.len());
        self.functions.push((function, tool["defer_loading"] != true));
        Ok(())
    }

    pub fn set_offered(&mut self, name: &str, is_offered: bool) {
        if let Some(&position) = self.positions.get(name) {
            self.functions[position].1 = is_offered;
        }
    }

    pub fn into_offered(self) -> Vec<Value> {
        self.functions.into_iter().filter(|&(_, is_offered)| is_offered).map(|(function, _)| function).collect()
    }
}

pub(super) fn tool_choice(body: &JsonBody) -> Result<ToolChoice, ApiError> {
    let choice = &body["tool_choice"];
    match (choice["type"].as_str(), choice["name"].as_str()) {
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("any"), _) => Ok(ToolChoice::Required),
        (Some("tool"), Some(name)) => Ok(ToolChoice::Function(name.to_owned())),
        _ => {
            Err(ApiError::invalid("tool_choice", "tool_choice must have the type auto, none, any, or tool with a name"))
        }
    }
}
