//! The chat templates that a name such as `chatml` stands for.

use std::borrow::Cow;

use serde_json::json;

use crate::llm::tokenizer::Tokenizer;
use crate::{Error, Result};

impl Tokenizer {
    /// The Jinja source. Text without a tag would be the whole prompt, so it is taken as a name.
    pub(super) fn template_source(&self, has_tools: bool) -> Result<Cow<'_, str>> {
        let template = self.templates.get(has_tools).ok_or_else(|| {
            Error::Unsupported("the model has no chat template; use it for plain completion".into())
        })?;
        if template.contains("{{") || template.contains("{%") {
            return Ok(template.into());
        }
        let layout = LAYOUTS.iter().find(|layout| layout.name == template.trim());
        layout.map(|layout| layout.source().into()).ok_or_else(|| {
            let built_in = LAYOUTS.iter().map(|layout| layout.name);
            let names: Vec<_> = self.templates.names().chain(built_in).collect();
            Error::Unsupported(format!(
                "the chat template {:?} has no Jinja tag, so it would drop the conversation, and \
                 it is not one of the names {}; give another with `--chat-template` or \
                 `set_chat_template`",
                format!("{template:.60}"),
                names.join(", ")
            ))
        })
    }
}

/// How llama.cpp lays out a conversation for a template that is only a name.
struct Layout {
    name: &'static str,
    /// A turn of each role, with `@` for its content and `#` for its role. `system` may open the
    /// user's turn, whose own opening is then left out.
    system: &'static str,
    user: &'static str,
    assistant: &'static str,
    generation_prompt: &'static str,
    /// The roles whose content loses the white space around it.
    trimmed: &'static [&'static str],
}

impl Layout {
    /// Every role has the same form.
    const fn uniform(name: &'static str, turn: &'static str, opening: &'static str) -> Self {
        Self::by_role(name, [turn; 3], opening)
    }

    const fn by_role(name: &'static str, turns: [&'static str; 3], opening: &'static str) -> Self {
        let [system, user, assistant] = turns;
        Self { name, system, user, assistant, generation_prompt: opening, trimmed: &[] }
    }

    const fn trimming(self, trimmed: &'static [&'static str]) -> Self {
        Self { trimmed, ..self }
    }

    fn source(&self) -> String {
        let halves = |turn: &'static str| turn.split_once('@').unwrap_or_default();
        let (system, user) = (halves(self.system), halves(self.user));
        let shares_turn = self.system != self.user && system.0.starts_with(user.0);
        format!(
            "{{% for m in messages %}}\
             {{% set turn = {{'system': {system}, 'assistant': {assistant}}}.get(m.role, {user}) %}}\
             {{% if not ({shares_turn} and not loop.first and loop.previtem.role == 'system') %}}\
             {{{{ turn[0].replace('#', m.role) }}}}{{% endif %}}\
             {{{{ (m.content | trim if m.role in {trimmed} else m.content) ~ turn[1] }}}}{{% endfor %}}\
             {{% if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}",
            system = json!(system),
            user = json!(user),
            assistant = json!(halves(self.assistant)),
            trimmed = json!(self.trimmed),
            opening = json!(self.generation_prompt),
        )
    }
}

const ALL: &[&str] = &["system", "user", "assistant", "tool"];

#[rustfmt::skip]
const LAYOUTS: [Layout; 16] = [
    Layout::uniform("chatml", "<|im_start|>#\n@<|im_end|>\n", "<|im_start|>assistant\n"),
    Layout::by_role("deepseek3",
        ["@\n\n", "<｜User｜>@", "<｜Assistant｜>@<｜end▁of▁sentence｜>"], "<｜Assistant｜>"),
    Layout::uniform("falcon3", "<|#|>\n@\n", "<|assistant|>\n"),
    Layout::by_role("gemma", ["<start_of_turn>user\n@\n\n", "<start_of_turn>user\n@<end_of_turn>\n",
        "<start_of_turn>model\n@<end_of_turn>\n"], "<start_of_turn>model\n").trimming(ALL),
    Layout::uniform("granite", "<|start_of_role|>#<|end_of_role|>@<|end_of_text|>\n",
        "<|start_of_role|>assistant<|end_of_role|>"),
    Layout::by_role("llama2", ["[INST] @\n", "[INST] @ [/INST]", "@</s>"], ""),
    Layout::by_role("llama2-sys",
        ["[INST] <<SYS>>\n@\n<</SYS>>\n\n", "[INST] @ [/INST]", "@</s>"], ""),
    Layout::uniform("llama3", "<|start_header_id|>#<|end_header_id|>\n\n@<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n").trimming(ALL),
    Layout::by_role("mistral-v1", [" [INST] @\n\n", " [INST] @ [/INST]", " @</s>"], ""),
    Layout::by_role("mistral-v3", ["[INST] @\n\n", "[INST] @[/INST]", " @</s>"], "")
        .trimming(&["assistant"]),
    Layout::by_role("mistral-v3-tekken", ["[INST]@\n\n", "[INST]@[/INST]", "@</s>"], ""),
    Layout::by_role("mistral-v7",
        ["[SYSTEM_PROMPT] @[/SYSTEM_PROMPT]", "[INST] @[/INST]", " @</s>"], ""),
    Layout::by_role("mistral-v7-tekken",
        ["[SYSTEM_PROMPT]@[/SYSTEM_PROMPT]", "[INST]@[/INST]", "@</s>"], ""),
    Layout::uniform("phi3", "<|#|>\n@<|end|>\n", "<|assistant|>\n"),
    Layout::uniform("phi4", "<|im_start|>#<|im_sep|>@<|im_end|>",
        "<|im_start|>assistant<|im_sep|>"),
    Layout::uniform("zephyr", "<|#|>\n@<|endoftext|>\n", "<|assistant|>\n"),
];
