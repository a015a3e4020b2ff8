//! Renders a conversation, and cuts the text into tokens.

use std::borrow::Cow;
use std::collections::BTreeMap;

use minijinja::Value;

use super::answer::Format;
use super::conversation::{Conversation, Form, TAG};
use super::disguise::Disguise;
use super::image_markers::{ImageTokens, Listed, Segment};
use super::jinja;
use super::message::{Message, REASONING_KEYS};
use super::options::{ChatOptions, EFFORT, THINKING_SWITCHES};
use crate::llm::tokenizer::{Piece, Tokenizer};
use crate::{Error, Result};

impl Tokenizer {
    /// The template for conversations without tools: its Jinja source, or only a name such as
    /// `chatml`. Base models have none.
    pub fn chat_template(&self) -> Option<&str> {
        self.templates.get(false)
    }

    /// Uses this template instead of the file's, with or without tools. It is Jinja source, the
    /// name of one of the file's templates, or a name such as `chatml`.
    pub fn set_chat_template(&mut self, source: impl Into<String>) {
        self.templates.choose(source.into());
    }

    /// Whether the template that these options choose has levels of reasoning effort.
    pub fn has_reasoning_effort(&self, options: &ChatOptions) -> bool {
        let source = self.template_source(!options.offered_tools().is_empty());
        source.is_ok_and(|source| source.contains(EFFORT))
    }

    /// The prompt as text, as transformers renders it, to be looked at. Encoding it would let a
    /// message forge control tokens; [`Self::encode_chat`] does not.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if there is no template, or it lacks an effort that is asked for.
    /// [`Error::Template`] if it fails.
    pub fn render_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        Ok(Prompter::new(self, options)?.text(messages)? + &options.prefill)
    }

    /// The prompt as tokens. Control tokens come from the template only: the text of one in a
    /// message stays text. If the model expects BOS and the template left it out, it is put first.
    ///
    /// Tool calls, results and listed content are put in a form that the template reads.
    ///
    /// # Errors
    /// Those of [`Self::render_chat`], and [`Error::Unsupported`] for content that is not text, or
    /// if the template would leave out tools, calls or results in every form. Images need
    /// `Projector::encode_chat`.
    pub fn encode_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        if messages.iter().flat_map(Message::images).next().is_some() {
            return Err(Error::Unsupported(
                "a message has an image, but the model has no projector, and takes only text"
                    .into(),
            ));
        }
        Ok(self.encode_with_images(messages, options, None)?.0)
    }

    /// The ids, and for each image the indices at which its runs of placeholders start.
    pub(in crate::llm) fn encode_with_images(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        images: Option<&ImageTokens>,
    ) -> Result<(Vec<u32>, Vec<Vec<usize>>)> {
        Prompter { images, ..Prompter::new(self, options)? }.tokens(messages)
    }
}

/// A template with its options.
struct Prompter<'a> {
    tokenizer: &'a Tokenizer,
    options: &'a ChatOptions,
    source: Cow<'a, str>,
    reasoning_key: &'static str,
    images: Option<&'a ImageTokens<'a>>,
}

impl<'a> Prompter<'a> {
    fn new(tokenizer: &'a Tokenizer, options: &'a ChatOptions) -> Result<Self> {
        let source = tokenizer.template_source(!options.offered_tools().is_empty())?;
        if options.effort.is_some() && !source.contains(EFFORT) {
            return Err(Error::Unsupported(format!(
                "the chat template has no `{EFFORT}`, so the effort cannot be set for this model"
            )));
        }
        let reasoning_key = REASONING_KEYS.into_iter().find(|key| reads_key(&source, key));
        let reasoning_key = reasoning_key.unwrap_or(REASONING_KEYS[0]);
        Ok(Self { tokenizer, options, source, reasoning_key, images: None })
    }

    fn text(&self, messages: &[Message]) -> Result<String> {
        let mut given = Conversation::new(messages, &self.options.tools, self.reasoning_key);
        given.note_images(messages);
        self.render(&given.with_images(self.listings(true)[0], ""))
    }

    fn tokens(&self, messages: &[Message]) -> Result<(Vec<u32>, Vec<Vec<usize>>)> {
        let tokenizer = self.tokenizer;
        let mut given = Conversation::new(messages, &self.options.tools, self.reasoning_key);
        given.check_is_text()?;
        given.note_images(messages);
        // Reading arguments that are text can bring out a marker, so that comes before hiding.
        let plain = given.clone().in_form(Form::Plain, self.reasoning_key);
        let disguise = Disguise::new(tokenizer, [&given, &plain], &self.source)?;
        let in_form = |form, hide: &dyn Fn(&mut Conversation)| {
            let mut conversation = if form == Form::Given { &given } else { &plain }.clone();
            hide(&mut conversation);
            conversation.in_form(form, self.reasoning_key)
        };

        // Hiding only whole markers leaves the template free to look for, say, `</think>`.
        let (form, listed, mut prompt) =
            self.first_complete(|form| in_form(form, &|c| disguise.hide_markers(c)))?;
        // But a template that joins or edits messages might assemble a marker from harmless parts.
        // It cannot once every first character is hidden, so the two prompts must agree.
        if !disguise.is_empty() {
            let hidden = in_form(form, &|c| disguise.hide_all(c));
            let cautious = self.render(&self.with_images(hidden, listed))?;
            let ids = |text| tokenizer.control_tokens_in(text).map(|found| found.1);
            if !ids(&prompt).eq(ids(&cautious)) {
                self.check_has_images(&cautious)?;
                prompt = cautious;
            }
        }
        let order = self.images.map(|_| in_form(form, &|_| ()).image_order());
        Ok(self.cut(&prompt, &disguise, &order.unwrap_or_default()))
    }

    /// The ids of a rendered prompt, and where the runs of each image start. `order` has the number
    /// of the image that each marker stands for.
    fn cut(
        &self,
        prompt: &str,
        disguise: &Disguise,
        order: &[usize],
    ) -> (Vec<u32>, Vec<Vec<usize>>) {
        let tokenizer = self.tokenizer;
        let split = |text| tokenizer.markers.split(&tokenizer.vocab, text, true);
        let (mut ids, mut text) = (Vec::new(), String::new());
        // Takes a piece, and gives the number of ids so far.
        let mut push = |piece: &Piece| {
            match *piece {
                Piece::Text(more) => text += &disguise.reveal(more),
                Piece::Marker(id) => {
                    tokenizer.encode_into(&std::mem::take(&mut text), false, &mut ids);
                    ids.push(id);
                }
            }
            ids.len()
        };
        let (mut starts, mut order) = (vec![Vec::new(); order.len()], order.iter());
        for piece in split(prompt) {
            let is_marker =
                |it: &&ImageTokens| matches!(piece, Piece::Marker(id) if id == it.marker);
            let image = self.images.filter(is_marker).and_then(|it| Some((it, *order.next()?)));
            let Some((images, number)) = image else {
                push(&piece);
                continue;
            };
            for segment in &images.expansions[number] {
                match segment {
                    Segment::Text(text) => split(text).iter().for_each(|piece| _ = push(piece)),
                    Segment::Run(len) => {
                        let ends = (0..*len).map(|_| push(&Piece::Marker(images.placeholder)));
                        starts[number].extend(ends.max().map(|end| end - len));
                    }
                }
            }
        }
        tokenizer.encode_into(&(text + &self.options.prefill), false, &mut ids);
        let len = ids.len();
        tokenizer.add_bos(&mut ids);
        starts.iter_mut().flatten().for_each(|start| *start += ids.len() - len);
        (ids, starts)
    }

    /// The first form of a conversation that the template renders without a loss, and its prompt.
    fn first_complete(
        &self,
        in_form: impl Fn(Form) -> Conversation,
    ) -> Result<(Form, Listed, String)> {
        let (mut tried, mut error) = (Vec::new(), None);
        let marker = Format::of(self.tokenizer, &self.source).marker_of_calls_in_content();
        let listings = self.listings(self.images.is_some());
        let forms = Form::COMMON.into_iter().chain(marker.map(Form::CallsInContent));
        for (form, &listed) in forms.flat_map(|form| listings.iter().map(move |it| (form, it))) {
            let conversation = self.with_images(in_form(form), listed);
            if tried.contains(&conversation) {
                continue;
            }
            let outcome = self.render(&conversation).and_then(|prompt| {
                conversation.check_is_in(&prompt, |changed| self.render(changed).ok())?;
                self.check_has_images(&prompt)?;
                Ok((form, listed, prompt))
            });
            match outcome {
                Ok(found) => return Ok(found),
                // The plain form's error is the one that no other form would have avoided.
                Err(cause) if matches!(form, Form::Given | Form::Plain) => error = Some(cause),
                Err(_) => {}
            }
            tried.push(conversation);
        }
        Err(error.expect("the given form was tried"))
    }

    /// The ways of listing content that are worth a try, the template's own first.
    fn listings(&self, has_images: bool) -> &'static [Listed] {
        let shows = |listed| {
            let probe = Conversation::new(&[Message::user(TAG)], &[], self.reasoning_key);
            self.render(&probe.with_images(listed, "")).is_ok_and(|prompt| prompt.contains(TAG))
        };
        if self.source.contains("image") && !shows(Listed::None) && shows(Listed::All) {
            &[Listed::All, Listed::OfUser]
        } else if has_images {
            &[Listed::WithImages, Listed::OfUserWithImages, Listed::None]
        } else {
            &[Listed::None]
        }
    }

    fn with_images(&self, conversation: Conversation, listed: Listed) -> Conversation {
        conversation.with_images(listed, self.images.map_or("", |images| images.in_text))
    }

    fn check_has_images(&self, prompt: &str) -> Result<()> {
        let Some(ImageTokens { marker, expansions, .. }) = self.images else { return Ok(()) };
        let markers = self.tokenizer.control_tokens_in(prompt).filter(|found| found.1 == *marker);
        match markers.count() {
            count if count == expansions.len() => Ok(()),
            count => Err(Error::Unsupported(format!(
                "the chat template has places for {count} images, but the messages have {}",
                expansions.len()
            ))),
        }
    }

    fn render(&self, conversation: &Conversation) -> Result<String> {
        let Self { tokenizer, options, source, .. } = self;
        let tools = Some(&conversation.tools).filter(|tools| !tools.is_empty());
        let mut variables = BTreeMap::from([
            ("add_generation_prompt", Value::from(true)),
            ("tools", Value::from_serialize(tools)),
            ("documents", Value::from(())),
        ]);
        let vocab = &tokenizer.vocab;
        for (name, id) in [
            ("bos_token", vocab.bos),
            ("eos_token", vocab.eos),
            ("unk_token", vocab.unknown),
            ("pad_token", vocab.padding),
        ] {
            variables.extend(id.map(|id| (name, vocab.text(id).into())));
        }
        for name in THINKING_SWITCHES {
            variables.extend(options.thinking.map(|thinks| (name, thinks.into())));
        }
        variables.extend(options.effort.as_deref().map(|level| (EFFORT, level.into())));
        variables.extend(options.variables.iter().map(|(name, value)| (&**name, value.clone())));
        variables.insert("messages", Value::from_serialize(&conversation.messages));

        let mut prompt = jinja::render(source, &variables, conversation.messages.len())?;
        if options.thinking == Some(false) && variables["add_generation_prompt"].is_true() {
            let has_switch = || {
                variables.extend(THINKING_SWITCHES.map(|name| (name, true.into())));
                let thinking = jinja::render(source, &variables, conversation.messages.len());
                thinking.is_ok_and(|thinking| thinking != prompt)
            };
            prompt += &Format::of(tokenizer, source).skip_reasoning(&prompt, has_switch);
        }
        Ok(prompt)
    }
}

/// Whether a template reads this key of some object, as `m.key`, `m['key']` or `m.get('key')`.
fn reads_key(source: &str, key: &str) -> bool {
    source.match_indices(key).any(|(at, _)| {
        let is_whole =
            !source[at + key.len()..].starts_with(|c: char| c == '_' || c.is_alphanumeric());
        is_whole && [".", "['", "[\"", "('", "(\""].iter().any(|lead| source[..at].ends_with(lead))
    })
}
