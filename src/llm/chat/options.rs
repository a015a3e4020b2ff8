//! What a template is given beside the messages, and what is asked of the answer.

use std::collections::BTreeMap;

use minijinja::Value;
use serde::Serialize;
use serde_json::Value as Json;

/// The variables by which templates turn thinking on and off.
pub(super) const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
pub(super) const EFFORT: &str = "reasoning_effort";

/// The form of an answer's content.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum OutputFormat {
    /// JSON that this schema accepts. For any object, it is `{"type": "object"}`.
    JsonSchema(Json),
    /// Text that this regular expression matches as a whole.
    Regex(String),
}

/// Whether the model must call a tool.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// The answer is one call or more.
    Required,
    /// The answer is one call of the tool with this name.
    Function(String),
}

/// What a chat template is given beside the messages, and what is asked of the answer.
#[derive(Clone, Debug, Default)]
pub struct ChatOptions {
    pub(super) variables: BTreeMap<String, Value>,
    pub(super) tools: Vec<Json>,
    pub(super) thinking: Option<bool>,
    pub(super) effort: Option<String>,
    pub(super) prefill: String,
    pub(super) output: Option<OutputFormat>,
    pub(super) tool_choice: ToolChoice,
    pub(super) forbids_parallel_calls: bool,
    pub(super) reasoning_budget: Option<usize>,
}

impl ChatOptions {
    /// Whether the prompt ends by opening the assistant's turn, as it does by default.
    pub fn add_generation_prompt(self, add: bool) -> Self {
        self.variable("add_generation_prompt", add)
    }

    /// Offers tools, each as `{"type": "function", "function": {"name", "description",
    /// "parameters"}}`. Like a message's, their text never yields a control token. The calls of a
    /// function with `"strict": true` are held to its parameters.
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

    /// Closes the reasoning after this many tokens, so that the answer follows.
    pub fn reasoning_budget(self, tokens: usize) -> Self {
        Self { reasoning_budget: Some(tokens), ..self }
    }

    /// Holds the content to a format. The model is not told of it, so describe it in a message too.
    pub fn output_format(self, format: OutputFormat) -> Self {
        Self { output: Some(format), ..self }
    }

    /// Forces a call, whose arguments are held to the tool's parameters.
    pub fn tool_choice(self, tool_choice: ToolChoice) -> Self {
        Self { tool_choice, ..self }
    }

    /// Whether an answer that is held to a grammar may have several calls, as it may by default.
    pub fn parallel_calls(self, allowed: bool) -> Self {
        Self { forbids_parallel_calls: !allowed, ..self }
    }

    /// Starts the answer's content with this text, which the model continues. It turns thinking
    /// off, and never yields a control token.
    pub fn prefill(self, text: impl Into<String>) -> Self {
        Self { prefill: text.into(), ..self.thinking(false) }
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
