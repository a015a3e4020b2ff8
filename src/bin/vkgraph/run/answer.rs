//! Streams one answer: content and calls to stdout, and reasoning to stderr.

use std::io::{self, IsTerminal, Write};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Instant;

use vkgraph::llm::{
    Ending, Engine, Event, GenerateOptions, ImageEncoder, OutputFormat, Projector, Prompt, Request,
    Ticket,
};
use vkgraph::tokenizer::{ChatOptions, Message, Part, Tokenizer};

use crate::console::{Outcome, escape_text, note, print};

/// The least room that is made for an answer when `-n` does not say.
pub const ANSWER_TOKENS: usize = 1024;

/// The ticket of the answer that is being written.
fn ticket() -> MutexGuard<'static, Option<Ticket>> {
    static TICKET: Mutex<Option<Ticket>> = Mutex::new(None);
    TICKET.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Stops the answer that is being written, and says whether there is one.
pub fn interrupt() -> bool {
    ticket().take().is_some()
}

pub fn encode_chat(
    tokenizer: &Tokenizer,
    projector: Option<&Projector>,
    messages: &[Message],
    chat: &ChatOptions,
) -> Outcome<Prompt> {
    Ok(match projector {
        Some(projector) => projector.encode_chat(tokenizer, messages, chat)?,
        None => tokenizer.encode_chat(messages, chat)?.into(),
    })
}

pub struct Answerer {
    pub engine: Engine,
    pub tokenizer: Tokenizer,
    pub images: Option<ImageEncoder>,
    pub chat: ChatOptions,
    pub options: GenerateOptions,
    /// What `chat` asks for too, but for a text that is continued.
    pub format: Option<OutputFormat>,
}

impl Answerer {
    pub fn answer(&self, prompt: &Prompt) -> Outcome<Message> {
        let (request, prompt) = (self.request(prompt)?, &prompt.tokens);
        let Self { tokenizer, chat, options, .. } = self;
        let parser = match options.continues_text {
            true => tokenizer.completion_parser(),
            false => tokenizer.answer_parser(prompt, chat),
        };
        let mut parser = parser.stop_at(&options.stop);
        let (mut timing, mut printer) = (Timing::start(prompt.len()), Printer::default());
        let (mut ending, before) = (None, self.engine.stats());
        // The engine runs ahead of a slow reader, so events may be left after an interrupt.
        for event in self.submit(request, prompt)?.into_iter().take_while(|_| ticket().is_some()) {
            match event {
                Event::Started { cached_tokens } => timing.cached_tokens = cached_tokens,
                Event::Token { id, .. } => {
                    timing.count_token();
                    if !tokenizer.end_tokens().contains(&id) {
                        printer.parts(&parser.push(id)?)?;
                    }
                    ending = parser.is_stopped().then_some(Ending::StopString);
                }
                Event::Finished(why) => ending = Some(why),
                Event::Failed(error) => return Err(error.into()),
                _ => {}
            }
            if ending.is_some() {
                printer.parts(&parser.finish())?;
                break;
            }
        }
        interrupt();
        printer.finish()?;

        let message = parser.message();
        match ending {
            Some(Ending::ContextFull) => {
                let remedy = match self.engine.context() < self.engine.model().trained_context() {
                    true => "; -c sets a larger one",
                    false => "",
                };
                note(format_args!(
                    "notice: the answer was cut short because the context is full{remedy}"
                ));
            }
            Some(Ending::MaxTokens)
                if message.content.is_empty() && !message.reasoning.is_empty() =>
            {
                note("notice: the reasoning took all of the tokens that -n allows");
            }
            Some(Ending::MaxTokens) if self.format.is_some() => {
                note("notice: -n ended the answer, so its JSON may be incomplete");
            }
            _ => {}
        }
        let after = self.engine.stats();
        let drafted = after.drafted_tokens - before.drafted_tokens;
        if drafted > 0 {
            let accepted = after.accepted_tokens - before.accepted_tokens;
            let share = 100.0 * accepted as f64 / drafted as f64;
            note(format_args!("drafts: {accepted} of {drafted} tokens accepted ({share:.0}%)"));
        }
        timing.report();
        Ok(message.clone())
    }

    fn request(&self, prompt: &Prompt) -> Outcome<Request> {
        // The engine refuses a prompt that is too long, so its images are not worth encoding.
        match self.images.as_ref().filter(|_| prompt.tokens.len() <= self.engine.context()) {
            Some(images) => Ok(images.request(prompt)?),
            None => Ok(Request::generate(prompt.tokens.clone())),
        }
    }

    fn submit(&self, mut request: Request, prompt: &[u32]) -> Outcome<mpsc::Receiver<Event>> {
        request.sampling = self.options.sampling.clone();
        request.max_tokens = self.options.max_tokens;
        request.end_tokens = self.tokenizer.end_tokens().to_vec();
        let constraint = match self.format.as_ref().filter(|_| self.options.continues_text) {
            Some(format) => Some(self.tokenizer.completion_constraint(format)?),
            None => self.tokenizer.answer_constraint(prompt, &self.chat)?,
        };
        let constraint = constraint.map(|constraint| Box::new(constraint) as _);
        let (sender, events) = mpsc::channel();
        let listener = move |event| drop(sender.send(event));
        *ticket() = Some(self.engine.submit_constrained(request, constraint, listener)?);
        Ok(events)
    }
}

struct Timing {
    start: Instant,
    prompt_tokens: usize,
    cached_tokens: usize,
    answer_tokens: usize,
    first_and_last: Option<(Instant, Instant)>,
}

impl Timing {
    fn start(prompt_tokens: usize) -> Self {
        let start = Instant::now();
        Self { start, prompt_tokens, cached_tokens: 0, answer_tokens: 0, first_and_last: None }
    }

    fn count_token(&mut self) {
        let now = Instant::now();
        self.first_and_last.get_or_insert((now, now)).1 = now;
        self.answer_tokens += 1;
    }

    fn report(&self) {
        let Self { start, prompt_tokens, cached_tokens, answer_tokens, .. } = *self;
        let Some((first, last)) = self.first_and_last else { return };
        let mut line = format!("prompt: {prompt_tokens} tokens");
        if cached_tokens > 0 {
            line += &format!(" ({cached_tokens} cached)");
        }
        line +=
            &format!(" in {:.3} s; answer: {answer_tokens} tokens", (first - start).as_secs_f64());
        if last > first {
            let rate = (answer_tokens - 1) as f64 / (last - first).as_secs_f64();
            line += &format!(" at {rate:.1} tokens/s");
        }
        note(line);
    }
}

/// Starts a new line where one kind of part follows another.
#[derive(Default)]
struct Printer {
    is_in_reasoning: bool,
    last_printed: Option<char>,
}

impl Printer {
    fn parts(&mut self, parts: &[Part]) -> Outcome {
        parts.iter().try_for_each(|part| self.part(part))
    }

    fn part(&mut self, part: &Part) -> Outcome {
        match part {
            Part::Reasoning(text) => {
                self.is_in_reasoning = true;
                let is_dim = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
                let (dim, normal) = if is_dim { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
                write!(io::stderr(), "{dim}{}{normal}", escape_text(text)).ok();
                Ok(())
            }
            Part::Content(text) => self.print(text),
            Part::ToolCall(call) => {
                let lead = if matches!(self.last_printed, None | Some('\n')) { "" } else { "\n" };
                self.print(&format!("{lead}{}\n", serde_json::json!(call)))
            }
            _ => Ok(()),
        }
    }

    fn print(&mut self, text: &str) -> Outcome {
        if std::mem::take(&mut self.is_in_reasoning) {
            note("");
        }
        self.last_printed = text.chars().last().or(self.last_printed);
        print(&if io::stdout().is_terminal() { escape_text(text) } else { text.into() })
    }

    fn finish(&mut self) -> Outcome {
        self.print(if self.last_printed == Some('\n') { "" } else { "\n" })
    }
}
