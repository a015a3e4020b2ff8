//! `vkgraph run`

use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use std::{process, thread};

use vkgraph::Result;
use vkgraph::llm::{Ending, GenerateOptions, Model, Sampler, Sampling, Session};
use vkgraph::tokenizer::{ChatOptions, EncodeOptions, Message, Tokenizer};
use vkgraph::tools::terminal::harmless;

use crate::console::{Failure, Outcome, note, print};
use crate::flags::{AdapterFlag, DeviceFlags, SessionFlags, join, load};
use crate::source::Source;
use crate::text::Text;

/// The room that is made for an answer when `-n` does not say.
const ANSWER_TOKENS: usize = 1024;

/// Set while an answer is being written. In a chat, Ctrl-C clears it.
static ANSWERING: AtomicBool = AtomicBool::new(false);

/// Answers a prompt or, without one, chats
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    text: Text,
    /// Continues the text, instead of answering it through the chat template
    #[arg(long, requires = "text", conflicts_with = "system")]
    raw: bool,
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens in an answer
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Ends an answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    adapter: AdapterFlag,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
struct SamplingFlags {
    /// The temperature; 0 always takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = Sampling::default().temperature)]
    temp: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "K", default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Keeps the likeliest tokens until they have this share of the probability
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// Drops tokens with less than this share of the likeliest's probability
    #[arg(long, value_name = "P", default_value_t = Sampling::default().min_p)]
    min_p: f32,
    /// Above 1, makes recent tokens less likely
    #[arg(long, value_name = "X", default_value_t = Sampling::default().repeat_penalty)]
    repeat_penalty: f32,
    /// How many tokens count as recent
    #[arg(long, value_name = "N", default_value_t = Sampling::default().repeat_window)]
    repeat_last_n: usize,
    /// Makes the answer repeatable [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl SamplingFlags {
    fn sampling(&self) -> Outcome<Sampling> {
        let mut sampling = Sampling::default();
        sampling.temperature = self.temp;
        sampling.top_k = self.top_k;
        sampling.top_p = self.top_p;
        sampling.min_p = self.min_p;
        sampling.repeat_penalty = self.repeat_penalty;
        sampling.repeat_window = self.repeat_last_n;
        sampling.seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Sampler::new(&sampling).map_err(|error| Failure::Usage(error.to_string()))?;
        Ok(sampling)
    }
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let mut options = GenerateOptions::default();
        options.sampling = self.sampling.sampling()?;
        options.max_tokens = self.max_tokens;
        options.stop = self.stop.clone();
        let text = self.text.content()?;
        let (mut session, tokenizer, prompt) = self.start(text.as_deref())?;
        options.continues_text = self.completes(&tokenizer);
        match text {
            Some(_) => answer(&mut session, &tokenizer, &prompt, &options).map(drop),
            None => chat(&mut session, &tokenizer, self.opening(), options),
        }
    }

    /// Everything before the first step. The device opens while the file is read and the
    /// tokenizer is built, and then the weights upload while the pipelines are built.
    fn start(&self, text: Option<&str>) -> Outcome<(Session, Tokenizer, Vec<u32>)> {
        let path = self.source.gguf_path()?;
        let (device, encoded) = thread::scope(|scope| {
            let opening = scope.spawn(|| self.device.open());
            let encoded = Model::open(&path).and_then(|model| {
                let model = self.adapter.apply(model)?;
                let tokenizer = Tokenizer::from_gguf(model.file())?;
                Ok((self.encode(&tokenizer, text)?, tokenizer, model))
            });
            (join(opening), encoded)
        });
        let (prompt, tokenizer, model) = encoded?;
        let mut options = self.session.options(None);
        options.expected_tokens =
            prompt.len().saturating_add(self.max_tokens.unwrap_or(ANSWER_TOKENS));
        Ok((load(&model, &device?, &options, prompt.len())?, tokenizer, prompt))
    }

    fn completes(&self, tokenizer: &Tokenizer) -> bool {
        self.raw || tokenizer.chat_template().is_none() && self.system.is_none()
    }

    fn opening(&self) -> Vec<Message> {
        self.system.iter().map(Message::system).collect()
    }

    /// For a chat this is a stand-in, which shows that the template works.
    fn encode(&self, tokenizer: &Tokenizer, text: Option<&str>) -> Result<Vec<u32>> {
        if let Some(text) = text.filter(|_| self.completes(tokenizer)) {
            if !self.raw {
                note("notice: the model has no chat template, so it continues the text");
            }
            return Ok(tokenizer.encode(text, EncodeOptions::default()));
        }
        let mut messages = self.opening();
        messages.push(Message::user(text.unwrap_or("Hello")));
        tokenizer.encode_chat(&messages, &ChatOptions::default())
    }
}

/// Streams an answer to stdout, and returns it.
fn answer(
    session: &mut Session,
    tokenizer: &Tokenizer,
    prompt: &[u32],
    options: &GenerateOptions,
) -> Outcome<String> {
    let (start, is_terminal) = (Instant::now(), io::stdout().is_terminal());
    let (mut whole, mut first_token) = (String::new(), None);
    let mut generation = session.generate(tokenizer, prompt, options)?;
    ANSWERING.store(true, Ordering::Relaxed);
    while ANSWERING.load(Ordering::Relaxed)
        && let Some(piece) = generation.next().transpose()?
    {
        first_token = first_token.or_else(|| generation.tokens().first().map(|_| start.elapsed()));
        print(&if is_terminal { harmless(&piece) } else { piece.as_str().into() })?;
        whole += &piece;
    }
    ANSWERING.store(false, Ordering::Relaxed);
    print(if whole.ends_with('\n') { "" } else { "\n" })?;

    if generation.ending() == Some(Ending::ContextFull) {
        note("notice: the answer was cut short because the context is full; -c sets a larger one");
    }
    if let Some(first_token) = first_token {
        let (count, seconds) = (generation.tokens().len(), first_token.as_secs_f64());
        let rate = (count - 1) as f64 / (start.elapsed() - first_token).as_secs_f64();
        let prompt = format!("prompt: {} tokens in {seconds:.3} s", prompt.len());
        note(format_args!("{prompt}; answer: {count} tokens at {rate:.1} tokens/s"));
    }
    Ok(whole)
}

/// Answers each line of stdin.
fn chat(
    session: &mut Session,
    tokenizer: &Tokenizer,
    mut messages: Vec<Message>,
    mut options: GenerateOptions,
) -> Outcome {
    let interrupt = || {
        if !ANSWERING.swap(false, Ordering::Relaxed) {
            process::exit(130);
        }
    };
    ctrlc::set_handler(interrupt).map_err(|cause| Failure::Error(format!("Ctrl-C: {cause}")))?;
    if io::stdin().is_terminal() {
        note("Ctrl-C stops an answer, and Ctrl-D ends the chat.");
    }
    let kept = messages.len();
    while let Some(line) = read_message()? {
        messages.push(Message::user(line));
        let prompt = fitting_prompt(tokenizer, &mut messages, kept, session.context())?;
        messages.push(Message::assistant(answer(session, tokenizer, &prompt, &options)?));
        options.sampling.seed = options.sampling.seed.wrapping_add(1);
    }
    Ok(())
}

/// The next line that is not blank, or `None` at the end.
fn read_message() -> Outcome<Option<String>> {
    let stdin = io::stdin();
    loop {
        if stdin.is_terminal() {
            io::stderr().write_all(b"\n> ").ok();
        }
        match stdin.lock().lines().next() {
            Some(Ok(line)) if line.trim().is_empty() => {}
            line => {
                return line.transpose().map_err(|cause| Failure::Error(format!("stdin: {cause}")));
            }
        }
    }
}

/// Forgets the oldest turns after the first `kept` messages until there is room for an answer.
fn fitting_prompt(
    tokenizer: &Tokenizer,
    messages: &mut Vec<Message>,
    kept: usize,
    context: usize,
) -> Result<Vec<u32>> {
    loop {
        let prompt = tokenizer.encode_chat(messages, &ChatOptions::default())?;
        if prompt.len() + ANSWER_TOKENS.min(context / 4) <= context || messages.len() == kept + 1 {
            return Ok(prompt);
        }
        note("notice: the context is nearly full, so the oldest turn is forgotten");
        messages.drain(kept..kept + 2);
    }
}
