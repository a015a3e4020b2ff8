//! Text that is given on the command line, in a file or through a pipe.

use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use clap::Args;

use crate::console::{Failure, Outcome, note};

/// How long a pipe may take before the user is told what is being waited for.
const PATIENCE: Duration = Duration::from_secs(2);
const STDIN_NAMES: [&str; 3] = ["-", "/dev/stdin", "/dev/fd/0"];

#[derive(Args)]
pub struct Text {
    /// The text; it follows any that is piped in or in a file
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A UTF-8 file that holds the text, or - for stdin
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
        self.joined(|text| text)
    }

    /// The text without the byte order mark that some editors start a file with.
    pub fn content(&self) -> Outcome<String> {
        self.joined(without_bom)
    }

    /// What is piped in, the file and the prompt, each starting on a new line.
    fn joined(&self, clean: fn(&str) -> &str) -> Outcome<String> {
        let is_stdin = |path: &&Path| STDIN_NAMES.iter().any(|name| *path == Path::new(name));
        let named_stdin = self.file.as_deref().filter(is_stdin);
        let file = self.file.as_deref().filter(|path| !is_stdin(path)).map(read).transpose()?;
        let reads_stdin = named_stdin.is_some() || !io::stdin().is_terminal();
        let piped = reads_stdin.then(read_stdin).transpose()?;

        let mut text = String::new();
        let parts = [&piped, &file].into_iter().flatten().map(|part| clean(part));
        for part in parts.chain(self.prompt.as_deref()).filter(|part| !part.is_empty()) {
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

pub fn without_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

pub fn read(path: &Path) -> Outcome<String> {
    decode(&path.display().to_string(), fs::read(path))
}

fn read_stdin() -> Outcome<String> {
    let (done, waiting) = mpsc::channel::<()>();
    thread::spawn(move || {
        if waiting.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            note("notice: waiting for the end of stdin, which is a part of the text");
        }
    });
    let mut bytes = Vec::new();
    let outcome = io::stdin().read_to_end(&mut bytes);
    drop(done);
    decode("stdin", outcome.map(|_| bytes))
}

pub fn decode(name: &str, bytes: io::Result<Vec<u8>>) -> Outcome<String> {
    let failure = |cause: String| Failure::Error(format!("{name}: {cause}"));
    String::from_utf8(bytes.map_err(|cause| failure(cause.to_string()))?).map_err(|cause| {
        let offset = cause.utf8_error().valid_up_to();
        failure(format!("byte {offset} is not UTF-8; save the text in that encoding"))
    })
}
