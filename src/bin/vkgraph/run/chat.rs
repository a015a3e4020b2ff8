//! A conversation of many turns.

use vkgraph::llm::{ImageEncoder, Prompt};
use vkgraph::tokenizer::{Image, Message};

use super::answer::{self, ANSWER_TOKENS, Answerer, encode_chat};
use super::conversation::question;
use super::input::{Input, Line};
use crate::console::{Failure, Outcome, note};

/// Answers each turn. `opening` is what `/clear` and a full context leave of the conversation.
/// The `images` go with the first message.
pub fn run(mut answerer: Answerer, opening: Vec<Message>, mut images: Vec<Image>) -> Outcome {
    let mut input = Input::new()?;
    // The editor has a terminal to restore, so it reports Ctrl-C between answers itself.
    let exits = !input.is_edited();
    let interrupt = move || {
        if !answer::interrupt() && exits {
            std::process::exit(Failure::INTERRUPTED.into());
        }
    };
    ctrlc::set_handler(interrupt).map_err(|cause| Failure::Error(format!("Ctrl-C: {cause}")))?;

    let mut messages = opening.clone();
    loop {
        let text = match input.next()? {
            Line::Text(text) => text,
            Line::Unreadable(failure) => {
                failure.report();
                continue;
            }
            Line::End => return Ok(()),
        };
        match text.trim() {
            "" => {}
            "/bye" => return Ok(()),
            "/clear" => {
                messages.clone_from(&opening);
                note("notice: the conversation is forgotten");
            }
            _ => {
                let asked = [&messages[..], &[question(&text, &images)]].concat();
                match fit(&answerer, asked, opening.len()) {
                    Ok((kept, prompt)) => {
                        messages = kept;
                        images.clear();
                        messages.push(answerer.answer(&prompt)?);
                        let seed = &mut answerer.options.sampling.seed;
                        *seed = seed.wrapping_add(1);
                    }
                    // The conversation is as it was, so the user can try another message.
                    Err(failure) => drop(failure.report()),
                }
            }
        }
    }
}

/// Forgets the oldest turns after the first `kept` messages until there is room for an answer.
fn fit(
    answerer: &Answerer,
    mut messages: Vec<Message>,
    kept: usize,
) -> Outcome<(Vec<Message>, Prompt)> {
    let (context, count) = (answerer.engine.context(), messages.len());
    loop {
        let projector = answerer.images.as_ref().map(ImageEncoder::projector);
        let prompt = encode_chat(&answerer.tokenizer, projector, &messages, &answerer.chat)?;
        let len = prompt.tokens.len();
        if len + ANSWER_TOKENS.min(context / 4) > context && messages.len() > kept + 1 {
            messages.drain(kept..kept + 2);
        } else if len > context {
            return Err(Failure::Error(format!(
                "this message is skipped: {len} tokens are more than the context of {context}; \
                 shorten it, or ask for a larger context with -c"
            )));
        } else {
            for _ in 0..(count - messages.len()) / 2 {
                note("notice: the context is nearly full, so the oldest turn is forgotten");
            }
            return Ok((messages, prompt));
        }
    }
}
