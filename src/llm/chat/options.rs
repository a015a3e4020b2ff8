//! What a template is given beside the messages.

use std::collections::BTreeMap;

use minijinja::Value;
use serde::Serialize;
use serde_json::Value as Json;

/// The variables by which templates turn thinking on and off.
pub(super) const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
pub(super) const EFFORT: &str = "reasoning_effort";

/// What a chat template is given beside the messages.
#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    pub(super) variables: BTreeMap<String, Value>,
    pub(super) tools: Vec<Json>,
    pub(super) thinking: Option<bool>,
    pub(super) effort: Option<String>,
}

impl ChatOptions {
    /// Whether the prompt ends by opening the assistant's turn, as it does by default.
    pub fn add_generation_prompt(self, add: bool) -> Self {
        self.variable("add_generation_prompt", add)
    }

    /// Offers tools, each as `{"type": "function", "function": {"name", "description",
    /// "parameters"}}`. Like a message's, their text never yields a control token.
    pub fn tools(self, tools: impl IntoIterator<Item = Json>) -> Self {
        Self { tools: tools.into_iter().collect(), ..self }
    }

    /// Turns thinking on or off. Where the template has no switch, a prompt without thinking ends
    /// by closing the reasoning.
    pub fn thinking(self, thinks: bool) -> Self {
        Self { thinking: Some(thinks), ..self }
    }

    /// How much the model should think: `low`, `medium`, `high` or another level that the template
    /// knows. Rendering fails if the template has no levels.
    pub fn reasoning_effort(self, level: impl Into<String>) -> Self {
        Self { effort: Some(level.into()), ..self }
    }

    /// Sets a variable of the template, such as `documents`, over any of the settings above. Like
    /// the template itself, and unlike a message, its text may yield control tokens.
    pub fn variable(mut self, name: impl Into<String>, value: impl Serialize) -> Self {
        self.variables.insert(name.into(), Value::from_serialize(value));
        self
    }

    /// The tools, whichever way they were given.
    pub(super) fn offered_tools(&self) -> Vec<Json> {
        match self.variables.get("tools").map(serde_json::to_value) {
            Some(Ok(Json::Array(tools))) => tools,
            Some(_) => Vec::new(),
            None => self.tools.clone(),
        }
    }
}
