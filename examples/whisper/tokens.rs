//! Which tokens Whisper may choose, and what they spell.

use std::collections::HashMap;

use crate::common::Outcome;

/// From `generation_config.json`.
#[derive(serde::Deserialize)]
pub struct Rules {
    pub decoder_start_token_id: usize,
    pub eos_token_id: usize,
    /// Timestamps follow it, one for every second frame.
    pub no_timestamps_token_id: usize,
    /// Both are empty in a model of English alone.
    #[serde(default)]
    pub lang_to_id: HashMap<String, usize>,
    #[serde(default)]
    pub task_to_id: HashMap<String, usize>,
    suppress_tokens: Vec<usize>,
    begin_suppress_tokens: Vec<usize>,
    max_initial_timestamp_index: usize,
}

pub fn best(logits: &[f32], among: impl Iterator<Item = usize>) -> Option<usize> {
    among.filter(|&id| id < logits.len()).min_by(|&a, &b| logits[b].total_cmp(&logits[a]))
}

impl Rules {
    fn is_time(&self, id: usize) -> bool {
        id > self.no_timestamps_token_id
    }

    /// The likeliest token that may follow `chosen`.
    pub fn choose(&self, logits: &[f32], chosen: &[usize], has_times: bool) -> Option<usize> {
        let allowed = (0..logits.len()).filter(|id| {
            !(self.suppress_tokens.contains(id)
                || chosen.is_empty() && self.begin_suppress_tokens.contains(id))
        });
        if !has_times {
            return best(logits, allowed);
        }
        // Times never go back. They open and close each segment, so between two they come in pairs.
        let first_time = self.no_timestamps_token_id + 1;
        let latest = chosen.iter().copied().rfind(|&id| self.is_time(id)).unwrap_or(first_time);
        let may_follow = |&id: &usize| match *chosen {
            [] => (first_time..=first_time + self.max_initial_timestamp_index).contains(&id),
            [.., word, time] if self.is_time(time) && !self.is_time(word) => {
                id >= latest || (self.eos_token_id..first_time - 1).contains(&id)
            }
            [.., time] if self.is_time(time) => id < first_time - 1,
            _ => id > latest || id < first_time - 1,
        };
        let (times, words): (Vec<_>, Vec<_>) =
            allowed.filter(may_follow).partition(|&id| self.is_time(id));
        let beats_all_times = |&word: &usize| {
            times.iter().map(|&time| (logits[time] - logits[word]).exp()).sum::<f32>() <= 1.0
        };
        best(logits, words.into_iter()).filter(beats_all_times).or(best(logits, times.into_iter()))
    }

    /// If a window ends inside a segment: the tokens before that, and the frame where it starts.
    pub fn unfinished(&self, tokens: &[usize]) -> Option<(usize, usize)> {
        if matches!(*tokens, [.., word, time] if self.is_time(time) && !self.is_time(word)) {
            return None;
        }
        let end = tokens.windows(2).rposition(|pair| pair.iter().all(|&id| self.is_time(id)))?;
        Some((end, 2 * (tokens[end] - self.no_timestamps_token_id - 1)))
    }
}

/// The bytes of each token in `tokenizer.json`, which writes a byte as a printable character.
pub fn spellings(tokenizer: &serde_json::Value) -> Outcome<HashMap<usize, Vec<u8>>> {
    let is_printable = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..);
    let others: Vec<u8> = (0..=255).filter(|byte| !is_printable(byte)).collect();
    let byte = |c: char| u8::try_from(c).ok().or_else(|| others.get(c as usize - 256).copied());
    let vocabulary = tokenizer["model"]["vocab"].as_object().ok_or("there is no vocabulary")?;
    let entry = |(text, id): (&String, &serde_json::Value)| {
        Some((id.as_u64()? as usize, text.chars().filter_map(byte).collect()))
    };
    Ok(vocabulary.iter().filter_map(entry).collect())
}
