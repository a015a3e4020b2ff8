//! Streams a model's answer: `cargo run --release --example generate -- MODEL.gguf "A question"`.

use std::io::{self, Write};

use vkgraph::Device;
use vkgraph::llm::{GenerateOptions, Model, Session, SessionOptions};
use vkgraph::tokenizer::{ChatOptions, Message, Part, Tokenizer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let (path, question) =
        arguments.next().zip(arguments.next()).ok_or("give MODEL and QUESTION")?;

    let model = Model::open(path)?;
    let tokenizer = Tokenizer::from_gguf(model.file())?;
    let mut session = Session::new(&model, &Device::best()?, &SessionOptions::default())?;

    let (messages, mut options) = ([Message::user(question)], GenerateOptions::default());
    options.max_tokens = Some(1024);
    let mut answer = session.chat(&tokenizer, &messages, &ChatOptions::default(), &options)?;
    let mut stdout = io::stdout();
    while let Some(parts) = answer.next_parts() {
        for part in parts? {
            match part {
                Part::Reasoning(text) => eprint!("{text}"),
                Part::Content(text) => write!(stdout, "{text}")?,
                _ => {}
            }
        }
        stdout.flush()?;
    }
    Ok(writeln!(stdout)?)
}
