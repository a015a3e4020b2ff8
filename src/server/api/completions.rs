//! OpenAI's `/v1/completions`.

use serde_json::{Value as Json, json};

use super::choices::{Envelope, finish_reason, finite};
use crate::server::answer::{Answer, Finish, Logprobs, Update};
use crate::server::conversation::read_format;
use crate::server::error::ApiResult;
use crate::server::fields::Fields;
use crate::server::job::{Job, MAX_CHOICES, MAX_TOP_LOGPROBS, read_texts};
use crate::server::options::ServedModel;
use crate::server::reply::{Events, Reply, Task};
use crate::tokenizer::{EncodeOptions, Part};

pub fn read(model: &ServedModel, mut fields: Fields) -> ApiResult<Task> {
    let mut job = Job::read(model, &mut fields)?;
    let envelope = Envelope::read(model, &mut fields, &mut job, "cmpl-", "text_completion")?;
    job.logprobs = fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?;
    fields.only("echo", false)?;
    fields.only("suffix", "")?;
    fields.only("best_of", job.n)?;
    let most = MAX_CHOICES / job.n;
    job.prompts = read_texts(model, &mut fields, "prompt", EncodeOptions::default(), most)?;
    let format = read_format(&mut fields, "response_format")?;
    fields.finish()?;
    job.constraint = format.map(|it| model.tokenizer.completion_constraint(&it)).transpose()?;
    let offsets = job.logprobs.map(|_| vec![0; job.prompts.len() * job.n]);
    Ok(Task::Generate(Box::new(job), Box::new(CompletionReply { envelope, offsets })))
}

struct CompletionReply {
    envelope: Envelope,
    /// With logprobs, the characters that each choice has had.
    offsets: Option<Vec<usize>>,
}

impl CompletionReply {
    fn choice(
        &mut self,
        index: usize,
        parts: &[Part],
        tokens: &[Logprobs],
        finish: Option<&Finish>,
    ) -> Json {
        let text = parts.iter().filter_map(|part| match part {
            Part::Content(text) => Some(text.as_str()),
            _ => None,
        });
        json!({
            "index": index,
            "text": text.collect::<String>(),
            "logprobs": self.offsets.as_mut().map(|offsets| logprobs(tokens, &mut offsets[index])),
            "finish_reason": finish_reason(finish),
        })
    }
}

impl Reply for CompletionReply {
    fn whole(&mut self, answer: &Answer) -> Json {
        let choices = answer.choices.iter().enumerate().map(|(index, choice)| {
            self.choice(index, &choice.parts, &choice.logprobs, choice.finish.as_ref())
        });
        let choices = choices.collect();
        self.envelope.whole(choices, answer)
    }

    fn stream(&mut self, update: &Update, answer: &Answer, events: &mut Events) {
        let Update { choice, parts, logprobs, finish, .. } = update;
        if !parts.is_empty() || logprobs.is_some() || finish.is_some() {
            let choice = self.choice(*choice, parts, logprobs.as_slice(), finish.as_ref());
            self.envelope.stream(choice, answer, events);
        }
    }
}

fn logprobs(tokens: &[Logprobs], offset: &mut usize) -> Json {
    // Parts of characters are spelled out, so that two of them are two keys.
    let spell = |bytes: &[u8]| match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", bytes.escape_ascii()),
    };
    let top = |token: &Logprobs| -> Json {
        token.top.iter().map(|(bytes, logprob)| (spell(bytes), finite(*logprob))).collect()
    };
    let offsets = tokens.iter().map(|token| {
        let characters = token.chosen.0.iter().filter(|&byte| byte & 0xC0 != 0x80).count();
        std::mem::replace(offset, *offset + characters)
    });
    json!({
        "tokens": tokens.iter().map(|token| spell(&token.chosen.0)).collect::<Json>(),
        "token_logprobs": tokens.iter().map(|token| finite(token.chosen.1)).collect::<Json>(),
        "top_logprobs": tokens.iter().map(top).collect::<Json>(),
        "text_offset": offsets.collect::<Json>(),
    })
}
