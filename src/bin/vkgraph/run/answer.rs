//! Streams one answer: content and calls to stdout, and reasoning to stderr.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use vkgraph::llm::{Ending, GenerateOptions, Session};
use vkgraph::tokenizer::{ChatOptions, Message, Part, Tokenizer};

use crate::console::{Outcome, escape_text, note, print};

/// The room that is made for an answer when `-n` does not say.
pub const ANSWER_TOKENS: usize = 1024;

/// Set while an answer is being written.
static ANSWERING: AtomicBool = AtomicBool::new(false);

/// Stops the answer that is being written, and says whether there is one.
pub fn interrupt() -> bool {
    ANSWERING.swap(false, Ordering::Relaxed)
}

pub struct Answerer {
    pub session: Session,
    pub tokenizer: Tokenizer,
    pub chat: ChatOptions,
    pub options: GenerateOptions,
}

impl Answerer {
    pub fn answer(&mut self, prompt: &[u32]) -> Outcome<Message> {
        let (start, mut first_token, mut printer) = (Instant::now(), None, Printer::default());
        let mut generation =
            self.session.answer(&self.tokenizer, prompt, &self.chat, &self.options)?;
        ANSWERING.store(true, Ordering::Relaxed);
        while ANSWERING.load(Ordering::Relaxed)
            && let Some(parts) = generation.next_parts().transpose()?
        {
            first_token =
                first_token.or_else(|| generation.tokens().first().map(|_| start.elapsed()));
            parts.iter().try_for_each(|part| printer.part(part))?;
        }
        ANSWERING.store(false, Ordering::Relaxed);
        printer.finish()?;

        let message = generation.message();
        match generation.ending() {
            Some(Ending::ContextFull) => {
                note(
                    "notice: the answer was cut short because the context is full; -c sets a larger one",
                );
            }
            Some(Ending::MaxTokens)
                if message.content.is_empty() && !message.reasoning.is_empty() =>
            {
                note("notice: the reasoning took all of the tokens that -n allows");
            }
            _ => {}
        }
        if let Some(first_token) = first_token {
            let (count, seconds) = (generation.tokens().len(), first_token.as_secs_f64());
            let rate = (count - 1) as f64 / (start.elapsed() - first_token).as_secs_f64();
            let prompt = format!("prompt: {} tokens in {seconds:.3} s", prompt.len());
            note(format_args!("{prompt}; answer: {count} tokens at {rate:.1} tokens/s"));
        }
        Ok(message.clone())
    }
}

/// Starts a new line where one kind of part follows another.
#[derive(Default)]
struct Printer {
    is_in_reasoning: bool,
    last_printed: Option<char>,
}

impl Printer {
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
