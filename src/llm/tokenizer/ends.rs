//! Which tokens end generation. Files name only some, and often not the one that the model says.

use super::token::{Kind, named_token};
use crate::Result;
use crate::gguf::{Metadata, Strings};

/// These end a turn or a text, whatever type the file gives them.
const END_OF_TURN: &str = "<eos> <EOT> _<EOT> ▁<EOT> [EOS] [EOT] [e~[ <end_of_turn> \
    <end_of_utterance> <turn|> <|tool_response> <|call|> <|calls|> <|end|> <|end_of_text|> \
    <|end_of_turn|> <|endoftext|> <|eom_id|> <|eot|> <|EOT|> <|eot_id|> <|flush|> <|ifm|im_end|> \
    <|im_end|> <|return|> <｜end▁of▁sentence｜>";

/// This one is also a tag of HTML, and in many vocabularies no more than that.
const END_IF_CONTROL: &str = "</s>";

/// The roles that end an infill, each with the tokens that have it where the file names none.
const END_OF_INFILL: [(&str, &str); 3] = [
    ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    ("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    ("fim_sep", "<|file_sep|>"),
];

/// What a file's keys say.
pub(super) struct Ends {
    /// EOS, and the model's own list.
    of_text: Vec<u32>,
    /// EOT and EOM.
    of_turn: Vec<u32>,
    of_infill: Vec<u32>,
    usual: Vec<&'static str>,
}

impl Ends {
    pub fn read(metadata: &Metadata, count: usize, eos: Option<u32>) -> Result<Self> {
        let listed: Option<Vec<i64>> = metadata.optional("tokenizer.ggml.eos_token_ids")?;
        let listed = listed.into_iter().flatten().filter(|id| (0..count as i64).contains(id));
        let of_text = listed.map(|id| id as u32).chain(eos).collect();
        let named = |role| named_token(metadata, role, count);
        let of_turn = [named("eot")?, named("eom")?].into_iter().flatten().collect();
        let (mut of_infill, mut usual) = (Vec::new(), Vec::from_iter(END_OF_TURN.split(' ')));
        for (role, texts) in END_OF_INFILL {
            match named(role)? {
                Some(id) => of_infill.push(id),
                None => usual.extend(texts.split(' ')),
            }
        }
        Ok(Self { of_text, of_turn, of_infill, usual })
    }

    /// The ends of a text or a turn that the file names.
    pub fn named(&self) -> impl Iterator<Item = u32> {
        self.of_text.iter().chain(&self.of_turn).copied()
    }

    /// Every end, in ascending order.
    pub fn all(&self, texts: &Strings, kinds: &[Kind]) -> Vec<u32> {
        let is_usual = |text: &str, kind| match text {
            END_IF_CONTROL => kind == Kind::Control,
            _ => text.ends_with(['>', ']', '[']) && self.usual.contains(&text),
        };
        let tokens =
            (0..).zip(texts.iter()).filter(|&(id, text)| is_usual(text, kinds[id as usize]));
        let mut ends: Vec<u32> = tokens.map(|(id, _)| id).collect();
        ends.extend(self.of_turn.iter().chain(&self.of_infill));

        // Where one of these ends the answer, `<|end|>` only ends a part of it, such as reasoning.
        let text = |id: u32| texts.get(id as usize).unwrap_or_default();
        if ends.iter().any(|&id| matches!(text(id), "<|return|>" | "<|flush|>")) {
            ends.retain(|&id| text(id) != "<|end|>");
        }
        ends.extend(&self.of_text);
        ends.sort_unstable();
        ends.dedup();
        ends
    }
}
