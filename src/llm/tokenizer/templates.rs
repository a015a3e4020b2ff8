//! The chat templates of a file, and the choice among them.

use std::collections::BTreeMap;

use crate::Result;
use crate::gguf::Metadata;

const KEY: &str = "tokenizer.chat_template";
const FOR_TOOLS: &str = "tool_use";

pub(in crate::llm) struct Templates {
    default: Option<String>,
    named: BTreeMap<String, String>,
    /// The caller's choice, which holds with tools too.
    chosen: Option<String>,
}

impl Templates {
    pub fn read(metadata: &Metadata) -> Result<Self> {
        let (mut named, prefix) = (BTreeMap::new(), format!("{KEY}."));
        for (key, name) in metadata.iter().filter_map(|(k, _)| Some((k, k.strip_prefix(&prefix)?)))
        {
            named.insert(name.to_owned(), metadata.required::<String>(key)?);
        }
        let default = metadata.optional::<String>(KEY)?.filter(|source| !source.is_empty());
        let default = default.or_else(|| {
            let usual = ["default", FOR_TOOLS].iter().find_map(|&name| named.get(name).cloned());
            // With only special templates it is still a chat model, and the error lists them.
            usual.or_else(|| (!named.is_empty()).then(|| "default".to_owned()))
        });
        Ok(Self { default, named, chosen: None })
    }

    pub fn choose(&mut self, template: String) {
        let default = self.default.as_ref().filter(|_| template == "default");
        self.chosen = Some(self.named.get(&template).or(default).cloned().unwrap_or(template));
    }

    /// The template as the file or the caller gave it.
    pub fn get(&self, has_tools: bool) -> Option<&str> {
        let for_tools = self.named.get(FOR_TOOLS).filter(|_| has_tools);
        self.chosen.as_ref().or(for_tools).or(self.default.as_ref()).map(String::as_str)
    }

    pub fn named(&self, name: &str) -> Option<&str> {
        self.named.get(name).map(String::as_str)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.named.keys().map(String::as_str)
    }
}
