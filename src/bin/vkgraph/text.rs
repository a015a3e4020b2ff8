//! Text that is given on the command line, in a file or through a pipe.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use clap::Args;
use vkgraph::files::decode_text;

use crate::console::{Failure, Outcome, note};

/// How long a pipe may take before the user is told what is being waited for.
const PATIENCE: Duration = Duration::from_secs(2);
const STDIN_NAMES: [&str; 3] = ["-", "/dev/stdin", "/dev/fd/0"];

type Decode = for<'a> fn(&Path, &'a [u8]) -> vkgraph::Result<Cow<'a, str>>;

#[derive(Args)]
pub struct Text {
    /// The text; it follows any that is piped in or in a file
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file that holds the text, or - for stdin
    #[arg(short, long)]
    file: Option<PathBuf>,
}

impl Text {
    /// Whether a flag gives one.
    pub fn is_given(&self) -> bool {
        self.prompt.is_some() || self.file.is_some()
    }

    /// The text as it is, byte for byte.
    pub fn exact(&self) -> Outcome<String> {
        self.joined(|source, bytes| match str::from_utf8(bytes) {
            Ok(text) => Ok(text.into()),
            Err(_) => decode_text(source, bytes),
        })
    }

    /// The text without the byte order mark that some editors start a file with.
    pub fn content(&self) -> Outcome<String> {
        self.joined(|source, bytes| decode_text(source, bytes))
    }

    /// What is piped in, the file and the prompt, each starting on a new line.
    fn joined(&self, decode: Decode) -> Outcome<String> {
        let read = |source: &Path, bytes: io::Result<Vec<u8>>| match bytes {
            Ok(bytes) => Ok(decode(source, &bytes)?.into_owned()),
            Err(cause) => Err(Failure::Error(format!("{}: {cause}", source.display()))),
        };
        let is_stdin = |path: &Path| STDIN_NAMES.iter().any(|name| path == Path::new(name));
        let file = self.file.as_deref().filter(|path| !is_stdin(path));
        let file = file.map(|path| read(path, fs::read(path))).transpose()?;
        let reads_stdin = self.file.as_deref().is_some_and(is_stdin) || !io::stdin().is_terminal();
        let piped = reads_stdin.then(|| read("stdin".as_ref(), read_stdin())).transpose()?;

        let mut text = String::new();
        for part in [&piped, &file, &self.prompt].into_iter().flatten().filter(|it| !it.is_empty())
        {
            if !text.is_empty() && !text.ends_with('\n') {
                text.push('\n');
            }
            text += part;
        }
        if text.is_empty() && !self.is_given() {
            let advice = "give a text with -p TEXT (--prompt), with -f FILE or through a pipe";
            return Err(Failure::Usage(advice.into()));
        }
        Ok(text)
    }
}

fn read_stdin() -> io::Result<Vec<u8>> {
    let (done, waiting) = mpsc::channel::<()>();
    thread::spawn(move || {
        if waiting.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            note("notice: waiting for the end of stdin, which is a part of the text");
        }
    });
    let mut bytes = Vec::new();
    let outcome = io::stdin().read_to_end(&mut bytes);
    drop(done);
    outcome.map(|_| bytes)
}
