//! The flags that choose a chat template and its thinking.

use std::path::{Path, PathBuf};

use vkgraph::files::read_text;
use vkgraph::tokenizer::{ChatOptions, Tokenizer};

use crate::console::Outcome;

#[derive(clap::Args)]
#[group(id = "template")]
#[command(next_help_heading = "Chat")]
pub struct TemplateFlags {
    /// A Jinja template to use instead of the model's, or a template's name, such as chatml
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Whether the model thinks before it answers [default: the template's choice]
    #[arg(long, value_name = "on|off", value_parser = on_or_off)]
    reasoning: Option<bool>,
    /// How much it thinks: low, medium, high or another level that the template knows
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
}

impl TemplateFlags {
    /// Whether any of them makes sense only with a template.
    pub fn need_template(&self) -> bool {
        self.reasoning_effort.is_some()
    }

    pub fn options(&self) -> ChatOptions {
        let mut options = ChatOptions::default();
        if let Some(thinks) = self.reasoning {
            options = options.thinking(thinks);
        }
        if let Some(level) = &self.reasoning_effort {
            options = options.reasoning_effort(level);
        }
        options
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
