//! Streams a model's answer: `cargo run --release --example generate -- MODEL.gguf "A question"`.

use std::io::{self, Write};

use vkgraph::Device;
use vkgraph::llm::{GenerateOptions, Model, Session, SessionOptions};
use vkgraph::tokenizer::{ChatOptions, Message, Tokenizer};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let (path, question) =
        arguments.next().zip(arguments.next()).ok_or("give MODEL and QUESTION")?;

    let model = Model::open(path)?;
    let tokenizer = Tokenizer::from_gguf(model.file())?;
    let mut session = Session::new(&model, &Device::best()?, &SessionOptions::default())?;

    let prompt = tokenizer.encode_chat(&[Message::user(question)], &ChatOptions::default())?;
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(256);
    let mut stdout = io::stdout();
    for piece in session.generate(&tokenizer, &prompt, &options)? {
        write!(stdout, "{}", piece?)?;
        stdout.flush()?;
    }
    Ok(writeln!(stdout)?)
}
