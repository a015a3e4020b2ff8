//! The flags that a conversation starts with.

use std::path::PathBuf;

use serde_json::Value as Json;
use vkgraph::files::read_text;
use vkgraph::tokenizer::{ChatOptions, Image, Message};

use crate::console::{Failure, Outcome};

#[derive(clap::Args)]
#[group(id = "conversation")]
#[command(next_help_heading = "Chat")]
pub struct ConversationFlags {
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A JSON list of tools to offer; each call is printed as a line of JSON
    #[arg(long, value_name = "FILE")]
    tools: Option<PathBuf>,
    /// A PNG, JPEG, WebP or GIF that goes before the first message; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
}

pub fn question(text: &str, images: &[Image]) -> Message {
    images.iter().cloned().fold(Message::user(text), Message::with_image)
}

impl ConversationFlags {
    pub fn are_given(&self) -> bool {
        self.system.is_some() || self.tools.is_some() || !self.image.is_empty()
    }

    pub fn opening(&self) -> Vec<Message> {
        self.system.iter().map(Message::system).collect()
    }

    pub fn images(&self) -> Outcome<Vec<Image>> {
        Ok(self.image.iter().map(Image::open).collect::<Result<_, _>>()?)
    }

    pub fn offer_tools(&self, mut options: ChatOptions) -> Outcome<ChatOptions> {
        if let Some(path) = &self.tools {
            let tools: Vec<Json> = serde_json::from_str(&read_text(path)?).map_err(|cause| {
                Failure::Error(format!("{} is not a JSON list of tools: {cause}", path.display()))
            })?;
            options = options.tools(tools);
        }
        Ok(options)
    }
}
