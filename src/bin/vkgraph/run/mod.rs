//! `vkgraph run`

mod answer;
mod chat;
mod conversation;
mod input;
mod schema;

use std::thread;

use vkgraph::gguf::Metadata;
use vkgraph::llm::{GenerateOptions, ImageEncoder, Model, Projector, Prompt};
use vkgraph::tokenizer::{ChatOptions, EncodeOptions, Image, Tokenizer};

use crate::console::{Failure, Outcome, note};
use crate::engine::{self, DraftFlags, EngineFlags};
use crate::flags::{AdapterFlag, DeviceFlags, join};
use crate::images::ProjectorFlags;
use crate::sampling::SamplingFlags;
use crate::source::Source;
use crate::template::TemplateFlags;
use crate::text::Text;
use answer::{ANSWER_TOKENS, Answerer, encode_chat};
use conversation::{ConversationFlags, question};

/// Answers a prompt or, without one, chats
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    text: Text,
    /// Continues the text, instead of answering it through the chat template
    #[arg(long, conflicts_with_all = ["conversation", "template"])]
    raw: bool,
    /// The most tokens in an answer
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Ends an answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Holds each answer to a JSON schema, given inline or as a file
    #[arg(long, value_name = "JSON|FILE")]
    json_schema: Option<String>,
    #[command(flatten)]
    conversation: ConversationFlags,
    #[command(flatten)]
    projector: ProjectorFlags,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    drafts: DraftFlags,
    #[command(flatten)]
    adapter: AdapterFlag,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let mut options = GenerateOptions::default();
        // A bad flag should not wait for a download.
        self.sampling.sampling(&Metadata::new())?;
        options.max_tokens = self.max_tokens;
        options.stop = self.stop.clone();
        let text = (self.text.is_given() || self.raw).then(|| self.text.content()).transpose()?;
        let images = self.conversation.images()?;
        let (answerer, prompt) = self.start(text.as_deref(), &images, options)?;
        match text {
            Some(_) => answerer.answer(&prompt).map(drop),
            None => chat::run(answerer, self.conversation.opening(), images),
        }
    }

    /// Everything before the first step. The device opens while the file is read and the
    /// tokenizer is built.
    fn start(
        &self,
        text: Option<&str>,
        images: &[Image],
        mut options: GenerateOptions,
    ) -> Outcome<(Answerer, Prompt)> {
        let mut chat = self.conversation.offer_tools(self.template.options())?;
        let format = self.json_schema.as_deref().map(schema::read).transpose()?;
        if let Some(format) = &format {
            chat = chat.output_format(format.clone());
        }
        let path = self.source.gguf_path()?;
        let read = || -> Outcome<_> {
            let model = self.adapter.apply(Model::open(&path)?)?;
            let mut tokenizer = Tokenizer::from_gguf(model.file())?;
            self.template.apply(&mut tokenizer)?;
            if let Some(format) = &format {
                // A bad schema should not wait for the weights.
                tokenizer.completion_constraint(format)?;
            }
            let projector = (!images.is_empty()).then(|| self.projector(&model)).transpose()?;
            let prompt = self.encode(&tokenizer, projector.as_ref(), text, images, &chat)?;
            Ok((prompt, tokenizer, projector, model))
        };
        let (encoded, device) = thread::scope(|scope| {
            let opening = scope.spawn(|| self.device.open());
            (read(), join(opening))
        });
        let (prompt, tokenizer, projector, model) = encoded?;
        options.sampling = self.sampling.sampling(model.file().metadata())?;
        options.continues_text = self.completes(&tokenizer);

        let mut sizes = self.engine.options(1);
        sizes.compiles_ahead = false;
        sizes.first_prompt_len = prompt.tokens.len();
        sizes.expected_tokens =
            prompt.tokens.len().saturating_add(self.max_tokens.unwrap_or(ANSWER_TOKENS));
        self.drafts.apply(&mut sizes)?;
        let device = device?;
        let images = projector.map(|it| ImageEncoder::new(&it, &device)).transpose()?;
        sizes.takes_images = images.is_some();
        let engine = engine::start(&model, &device, &sizes)?;
        Ok((Answerer { engine, tokenizer, images, chat, options, format }, prompt))
    }

    fn projector(&self, model: &Model) -> Outcome<Projector> {
        self.projector.open(&self.source, model)?.ok_or_else(|| {
            let remedy = "if it has one, name its mmproj file with --mmproj";
            Failure::Error(format!("--image needs a model with a projector; {remedy}"))
        })
    }

    fn completes(&self, tokenizer: &Tokenizer) -> bool {
        let needs_template = self.conversation.are_given() || self.template.need_template();
        self.raw || tokenizer.chat_template().is_none() && !needs_template
    }

    /// For a chat this is a stand-in, which shows that the template works.
    fn encode(
        &self,
        tokenizer: &Tokenizer,
        projector: Option<&Projector>,
        text: Option<&str>,
        images: &[Image],
        chat: &ChatOptions,
    ) -> Outcome<Prompt> {
        if let Some(text) = text.filter(|_| self.completes(tokenizer)) {
            if !self.raw {
                note("notice: the model has no chat template, so it continues the text");
            }
            return Ok(tokenizer.encode(text, EncodeOptions::default()).into());
        }
        let mut messages = self.conversation.opening();
        messages.push(question(text.unwrap_or("Hello"), images));
        encode_chat(tokenizer, projector, &messages, chat)
    }
}
