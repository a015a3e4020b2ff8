//! `vkgraph embed`

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver};

use vkgraph::llm::{Engine, EngineOptions, Event, Request, Ticket};
use vkgraph::tokenizer::{EncodeOptions, Tokenizer};

use crate::console::{Failure, Outcome, print_line};
use crate::engine::{self, EngineFlags};
use crate::flags::DeviceFlags;
use crate::source::Source;
use crate::text::Text;

/// How many lines are submitted ahead of the one that is printed next.
const LINES_AHEAD: usize = 256;

/// Prints a text's embedding, a unit vector, as a JSON array
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    text: Text,
    /// Embeds each line by itself, and prints one array a line
    #[arg(long)]
    lines: bool,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let (text, model) = (self.text.content()?, self.source.open()?);
        let tokenizer = Tokenizer::from_gguf(model.file())?;
        let encode = |text| tokenizer.encode(text, EncodeOptions::default().parse_special(false));
        let texts: Vec<_> =
            if self.lines { text.lines().map(encode).collect() } else { vec![encode(&text)] };
        if self.lines
            && let Some(index) = texts.iter().position(Vec::is_empty)
        {
            return Err(Failure::Error(format!("line {} has no token to embed", index + 1)));
        }

        let parallel = texts.len().clamp(1, EngineOptions::default().parallel);
        let mut options = self.engine.options(parallel);
        options.compiles_ahead = false;
        // An encoder's step is as long as its context, so short lines need more to share one.
        let lengths = texts.iter().map(Vec::len);
        let step = lengths.clone().sum::<usize>().min(options.batch);
        let context = lengths.fold(step, usize::max).clamp(1, model.trained_context());
        options.context.get_or_insert(context);
        options.max_drafts = 0;
        let engine = engine::start(&model, &self.device.open()?, &options)?;

        let mut unsent = texts.into_iter().map(|tokens| Embedding::submit(&engine, tokens));
        let mut pending: VecDeque<_> = unsent.by_ref().take(LINES_AHEAD).collect();
        let mut line = 0;
        while let Some(embedding) = pending.pop_front() {
            line += 1;
            let vector = embedding.and_then(Embedding::wait).map_err(|error| match self.lines {
                true => Failure::Error(format!("line {line}: {error}")),
                false => error.into(),
            })?;
            pending.extend(unsent.next());
            print_line(serde_json::to_string(&vector).expect("numbers serialize"))?;
        }
        Ok(())
    }
}

struct Embedding {
    events: Receiver<Event>,
    _ticket: Ticket,
}

impl Embedding {
    fn submit(engine: &Engine, tokens: Vec<u32>) -> vkgraph::Result<Self> {
        let (sender, events) = mpsc::channel();
        let _ticket =
            engine.submit(Request::embed(tokens), move |event| drop(sender.send(event)))?;
        Ok(Self { events, _ticket })
    }

    fn wait(self) -> vkgraph::Result<Vec<f32>> {
        let outcome = self.events.iter().find_map(|event| match event {
            Event::Embedding(vector) => Some(Ok(vector)),
            Event::Failed(error) => Some(Err(error)),
            _ => None,
        });
        outcome.unwrap_or(Err(vkgraph::Error::Cancelled))
    }
}
