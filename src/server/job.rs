//! The one request for text that every API is translated into, and the parameters that they share.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use axum::http::StatusCode;
use serde_json::Value as Json;
use tokio::sync::Semaphore;

use super::conversation::Conversation;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::options::ServedModel;
use crate::Error;
use crate::llm::{AnswerConstraint, ImageEncoder, ImageVectors, Prompt, Request, Sampling};
use crate::tokenizer::{ChatOptions, EncodeOptions, Image};

pub const MAX_CHOICES: usize = 16;
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
const MAX_BIASES: usize = 1024;

pub struct Job {
    pub prompts: Vec<Vec<u32>>,
    /// The choices for each prompt.
    pub n: usize,
    /// What the prompt was rendered with. Without it, the answer continues the prompt's text.
    pub chat: Option<ChatOptions>,
    pub constraint: Option<AnswerConstraint>,
    pub is_streamed: bool,
    pub max_tokens: Option<usize>,
    pub ends_after_call: bool,
    pub stop: Vec<String>,
    pub logprobs: Option<usize>,
    /// The prompt's images, as a [`Prompt`] has them, until they are encoded.
    images: Vec<(Image, Vec<usize>)>,
    vectors: Vec<(usize, Arc<ImageVectors>)>,
    sampling: Sampling,
    presence_penalty: f32,
    frequency_penalty: f32,
    logit_bias: Vec<(u32, f32)>,
    ignores_eos: bool,
}

impl Job {
    /// Reads the parameters that have one name in all APIs.
    pub fn read(model: &ServedModel, fields: &mut Fields) -> ApiResult<Self> {
        fields.skip(&["model", "user", "metadata", "service_tier", "safety_identifier", "store"]);
        fields.skip(&["prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"]);
        // Switches of other servers, whose defaults `sglang-router` writes into every request.
        for key in ["cache_prompt", "separate_reasoning", "stream_reasoning", "skip_special_tokens"]
        {
            fields.only(key, true)?;
        }
        for key in ["continue_final_message", "no_stop_trim", "return_hidden_states"] {
            fields.only(key, false)?;
        }
        fields.only("priority", 0)?;
        let biases: BTreeMap<u32, f32> = fields.or_default("logit_bias")?;
        if biases.len() > MAX_BIASES || biases.values().any(|bias| bias.abs() > 100.0) {
            let complaint = format!("may have {MAX_BIASES} entries, each from -100 to 100");
            return Err(fields.error("logit_bias", complaint));
        }
        Ok(Self {
            prompts: Vec::new(),
            n: 1,
            chat: None,
            constraint: None,
            is_streamed: fields.or_default("stream")?,
            max_tokens: None,
            ends_after_call: false,
            stop: Vec::new(),
            logprobs: None,
            images: Vec::new(),
            vectors: Vec::new(),
            sampling: read_sampling(model, fields)?,
            presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            logit_bias: biases.into_iter().collect(),
            ignores_eos: fields.or_default("ignore_eos")?,
        })
    }

    pub fn read_max_tokens(&mut self, fields: &mut Fields, key: &str) -> ApiResult<()> {
        // Other servers take -1 for no limit.
        if *fields.peek(key) == -1 {
            fields.skip(&[key]);
        }
        self.max_tokens = fields.within(key, 1..=u32::MAX as usize)?.or(self.max_tokens);
        Ok(())
    }

    pub fn read_stop(&mut self, fields: &mut Fields, key: &str) -> ApiResult<()> {
        self.stop = match fields.peek(key).is_string() {
            true => vec![fields.required(key)?],
            false => fields.or_default(key)?,
        };
        let fits = |stop: &String| (1..=MAX_STOP_BYTES).contains(&stop.len());
        if self.stop.len() > MAX_STOPS || !self.stop.iter().all(fits) {
            let complaint = format!("may have {MAX_STOPS} strings of 1 to {MAX_STOP_BYTES} bytes");
            return Err(fields.error(key, complaint));
        }
        Ok(())
    }

    /// Makes the conversation the prompt, and compiles its grammar.
    pub fn ask(&mut self, model: &ServedModel, conversation: Conversation) -> ApiResult<()> {
        let Prompt { tokens, images } = conversation.encode(model)?;
        (self.prompts, self.images) = (vec![tokens], images);
        self.constraint =
            model.tokenizer.answer_constraint(&self.prompts[0], &conversation.options)?;
        self.ends_after_call = !conversation.allows_parallel_calls;
        self.chat = Some(conversation.options);
        Ok(())
    }

    /// Encodes the images off the I/O thread. Requests take `turns` image by image, and one whose
    /// client has left is dropped at the next.
    pub async fn encode_images(
        &mut self,
        model: &Arc<ServedModel>,
        tenant: u64,
        turns: &Arc<Semaphore>,
    ) -> ApiResult<()> {
        for (image, starts) in std::mem::take(&mut self.images) {
            let (tokens, context) = (self.prompts[0].len(), model.engine.context());
            if tokens > context {
                return Err(Error::ContextFull { tokens, context }.into());
            }
            let cached = image_task(model, &image, move |it, image| it.cached(image, tenant));
            let views = match cached.await? {
                Some(views) => views,
                None => {
                    let turn = turns.clone().acquire_owned().await;
                    let encoded = image_task(model, &image, move |encoder, image| {
                        let _turn = turn;
                        encoder.encode(image, tenant)
                    });
                    encoded.await??
                }
            };
            self.vectors.extend(starts.into_iter().zip(views));
        }
        Ok(())
    }

    /// What the engine is asked for one choice.
    pub fn request(&self, model: &ServedModel, choice: usize, tenant: u64) -> Request {
        let mut request = Request::generate(self.prompts[choice / self.n].clone());
        request.sampling = self.sampling.clone();
        request.sampling.seed = self.sampling.seed.wrapping_add((choice % self.n) as u64);
        request.max_tokens = self.max_tokens;
        request.end_tokens = self.end_tokens(model).to_vec();
        request.presence_penalty = self.presence_penalty;
        request.frequency_penalty = self.frequency_penalty;
        request.logit_bias.clone_from(&self.logit_bias);
        request.logprobs = self.logprobs;
        request.tenant = tenant;
        request.images.clone_from(&self.vectors);
        request
    }

    pub fn end_tokens<'a>(&self, model: &'a ServedModel) -> &'a [u32] {
        if self.ignores_eos { &[] } else { model.tokenizer.end_tokens() }
    }
}

async fn image_task<T: Send + 'static>(
    model: &Arc<ServedModel>,
    image: &Image,
    task: impl FnOnce(&ImageEncoder, &Image) -> T + Send + 'static,
) -> ApiResult<T> {
    let (model, image) = (model.clone(), image.clone());
    let done = tokio::task::spawn_blocking(move || Some(task(model.images.as_ref()?, &image)));
    done.await.ok().flatten().ok_or_else(|| {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "bug in vkgraph: encoding an image failed")
    })
}

fn read_sampling(model: &ServedModel, fields: &mut Fields) -> ApiResult<Sampling> {
    let mut to = model.sampling.clone();
    let seed = match fields.peek("seed").is_u64() {
        true => fields.optional("seed")?,
        false => fields.optional("seed")?.map(i64::cast_unsigned),
    };
    to.seed = seed.or(model.seed).unwrap_or_else(random);

    let has_alias = !fields.peek("repetition_penalty").is_null();
    let penalty = if has_alias { "repetition_penalty" } else { "repeat_penalty" };
    for (key, field, range) in [
        (penalty, &mut to.repeat_penalty, 0.01..=100.0),
        ("top_p", &mut to.top_p, 0.0..=1.0),
        ("min_p", &mut to.min_p, 0.0..=1.0),
        ("temperature", &mut to.temperature, 0.0..=100.0),
    ] {
        *field = fields.within(key, range)?.unwrap_or(*field);
    }
    // Other servers take -1 for no limit.
    if let Some(count) = fields.within("top_k", -1..=i32::MAX)? {
        to.top_k = count.try_into().unwrap_or(0);
    }
    Ok(to)
}

pub fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// The texts at `key`: a string, a list of token ids, or a list of either.
pub fn read_texts(
    model: &ServedModel,
    fields: &mut Fields,
    key: &str,
    options: EncodeOptions,
    most: usize,
) -> ApiResult<Vec<Vec<u32>>> {
    let texts = match fields.required(key)? {
        Json::Array(texts) if !texts.first().is_some_and(Json::is_number) => texts,
        text => vec![text],
    };
    if !(1..=most).contains(&texts.len()) {
        return Err(fields.error(key, format!("must have 1 to {most} texts")));
    }
    let encode = |text| match text {
        Json::String(text) => Ok(model.tokenizer.encode(&text, options)),
        ids => serde_json::from_value(ids)
            .map_err(|_| fields.error(key, "must hold strings or lists of token ids")),
    };
    texts.into_iter().map(encode).collect()
}
