//! Keeps the text of messages and tools from being read as a control token.
//!
//! A template's output does not tell which text came from a message. So, before rendering, the
//! first character of a marker in a message is swapped for a private-use character. It is swapped
//! back after the output has been cut at the template's own markers.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use serde_json::Value as Json;

use super::conversation::Conversation;
use super::jinja::escapes;
use crate::llm::tokenizer::{Kind, Tokenizer};
use crate::{Error, Result};

const PRIVATE_USE: RangeInclusive<char> = '\u{F0000}'..='\u{10FFFD}';

pub(super) struct Disguise<'a> {
    tokenizer: &'a Tokenizer,
    /// For each character of the conversation that starts some control token.
    stand_ins: HashMap<char, char>,
    /// Names in tools and calls that are a control token once a template has put them in `<>`.
    tags: HashSet<String>,
    /// Each way in which a stand-in may be written, with its original written in that way.
    originals: Vec<(String, String)>,
}

impl<'a> Disguise<'a> {
    /// For these forms of one conversation.
    pub fn new(
        tokenizer: &'a Tokenizer,
        forms: [&Conversation; 2],
        template: &str,
    ) -> Result<Self> {
        let vocab = &tokenizer.vocab;
        let (mut all, mut tags) = (String::new(), HashSet::new());
        let mut note = |text: &str, is_name| {
            let is_marker = |tag: String| {
                (tokenizer.control_tokens_in(&tag))
                    .any(|(at, id)| at == 0 && vocab.text(id).len() == tag.len())
            };
            if is_name && (is_marker(format!("<{text}>")) || is_marker(format!("</{text}>"))) {
                tags.insert(text.to_owned());
            }
            all += text;
            text.to_owned()
        };
        forms.into_iter().for_each(|form| edit_texts(&mut form.clone(), &mut note));
        let present: HashSet<_> = all.chars().collect();
        let reserved: HashSet<_> = template.chars().filter(|c| PRIVATE_USE.contains(c)).collect();
        let after_backslashes = all.match_indices('\\').map(|(at, _)| &all[at..]);
        let spelled: HashSet<_> =
            after_backslashes.flat_map(|text| [10, 12].map(|len| text.get(..len))).collect();
        let mut free = PRIVATE_USE.rev().filter(|&c| {
            let is_spelled = escapes(c).iter().any(|escape| spelled.contains(&Some(escape)));
            !present.contains(&c) && !reserved.contains(&c) && !is_spelled
        });

        let mut stand_ins = HashMap::new();
        let markers = vocab.ids_of(Kind::Control).map(|id| vocab.text(id));
        for first in markers.chain(tags.iter().map(String::as_str)).flat_map(|t| t.chars().next()) {
            if present.contains(&first) && !stand_ins.contains_key(&first) {
                let stand_in = free.next().ok_or_else(|| {
                    Error::Invalid("the messages use every private-use character".into())
                })?;
                stand_ins.insert(first, stand_in);
            }
        }
        let spellings = |c: char| escapes(c).into_iter().chain([c.to_string()]);
        let originals =
            stand_ins.iter().flat_map(|(&c, &stand_in)| spellings(stand_in).zip(spellings(c)));
        Ok(Self { tokenizer, originals: originals.collect(), stand_ins, tags })
    }

    /// Whether no character of any message could start a control token.
    pub fn is_empty(&self) -> bool {
        self.stand_ins.is_empty()
    }

    pub fn hide_markers(&self, conversation: &mut Conversation) {
        self.hide(conversation, |text| {
            self.tokenizer.control_tokens_in(text).map(|t| t.0).collect()
        });
    }

    /// Hides every character that starts some control token.
    pub fn hide_all(&self, conversation: &mut Conversation) {
        let vocab = &self.tokenizer.vocab;
        let firsts = vocab.ids_of(Kind::Control).flat_map(|id| vocab.text(id).chars().next());
        let firsts: HashSet<_> = firsts.collect();
        self.hide(conversation, |text| {
            text.match_indices(|c| firsts.contains(&c)).map(|found| found.0).collect()
        });
    }

    fn hide(&self, conversation: &mut Conversation, offsets: impl Fn(&str) -> HashSet<usize>) {
        if self.is_empty() {
            return;
        }
        edit_texts(conversation, &mut |text, is_name| {
            let mut offsets = offsets(text);
            offsets.extend((is_name && self.tags.contains(text)).then_some(0));
            let hide = |(at, c)| {
                self.stand_ins.get(&c).filter(|_| offsets.contains(&at)).map_or(c, |&s| s)
            };
            text.char_indices().map(hide).collect()
        });
    }

    pub fn reveal(&self, text: &str) -> String {
        let reveal =
            |text: String, (hidden, original): &(String, String)| text.replace(hidden, original);
        self.originals.iter().fold(text.to_owned(), reveal)
    }
}

/// Replaces every string and key. `edit` is told whether it is a key within a schema or arguments.
fn edit_texts(conversation: &mut Conversation, edit: &mut impl FnMut(&str, bool) -> String) {
    fn walk(json: &mut Json, has_names: bool, edit: &mut impl FnMut(&str, bool) -> String) {
        match json {
            Json::String(text) => *text = edit(text, false),
            Json::Array(items) => items.iter_mut().for_each(|item| walk(item, has_names, edit)),
            Json::Object(object) => {
                for (key, mut value) in std::mem::take(object) {
                    walk(&mut value, has_names || key == "arguments" || key == "function", edit);
                    object.insert(edit(&key, has_names), value);
                }
            }
            _ => {}
        }
    }
    for json in conversation.messages.iter_mut().chain(&mut conversation.tools) {
        walk(json, false, edit);
    }
}

impl Tokenizer {
    /// The control token that is spelled `text`.
    #[cfg(feature = "vision")]
    pub(in crate::llm) fn control_token(&self, text: &str) -> Option<u32> {
        self.control_tokens_in(text).map(|found| found.1).find(|&id| self.vocab.text(id) == text)
    }

    /// The offset and the id of each control token in `text`.
    pub(super) fn control_tokens_in(&self, text: &str) -> impl Iterator<Item = (usize, u32)> {
        self.markers.find(text).filter(|&(_, id)| self.vocab.kind(id) == Kind::Control)
    }
}
