//! The flags that shape a conversation's prompt.

use std::path::{Path, PathBuf};

use serde_json::Value as Json;
use vkgraph::files::read_text;
use vkgraph::tokenizer::{ChatOptions, Message, Tokenizer};

use crate::console::{Failure, Outcome};

#[derive(clap::Args)]
#[group(id = "template")]
#[command(next_help_heading = "Chat")]
pub struct TemplateFlags {
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A Jinja template to use instead of the model's, or a template's name, such as chatml
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Whether the model thinks before it answers [default: the template's choice]
    #[arg(long, value_name = "on|off", value_parser = on_or_off)]
    reasoning: Option<bool>,
    /// How much it thinks: low, medium, high or another level that the template knows
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
    /// A JSON list of tools to offer; each call is printed as a line of JSON
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
}

impl TemplateFlags {
    /// Whether any of them makes sense only with a template.
    pub fn need_template(&self) -> bool {
        self.system.is_some() || self.tools.is_some() || self.reasoning_effort.is_some()
    }

    pub fn opening(&self) -> Vec<Message> {
        self.system.iter().map(Message::system).collect()
    }

    pub fn options(&self) -> Outcome<ChatOptions> {
        let mut options = ChatOptions::default();
        if let Some(thinks) = self.reasoning {
            options = options.thinking(thinks);
        }
        if let Some(level) = &self.reasoning_effort {
            options = options.reasoning_effort(level);
        }
        if let Some(path) = &self.tools {
            let tools: Vec<Json> = serde_json::from_str(&read_text(path)?).map_err(|cause| {
                Failure::Error(format!("{} is not a JSON list of tools: {cause}", path.display()))
            })?;
            options = options.tools(tools);
        }
        Ok(options)
    }

    pub fn apply(&self, tokenizer: &mut Tokenizer) -> Outcome {
        if let Some(path) = &self.chat_template {
            let is_name = !path.exists()
                && path.extension().is_none()
                && path.parent() == Some(Path::new(""));
            let template = if is_name { path.display().to_string() } else { read_text(path)? };
            tokenizer.set_chat_template(template);
        }
        Ok(())
    }
}

fn on_or_off(word: &str) -> Result<bool, &'static str> {
    match word {
        "on" => Ok(true),
        "off" => Ok(false),
        _ => Err("expected on or off"),
    }
}
