//! Text that is given on the command line or in a file.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;

use crate::console::{Failure, Outcome};

#[derive(Args)]
#[group(id = "text", multiple = false)]
pub struct Text {
    /// The text
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A UTF-8 file that holds the text
    #[arg(short, long)]
    file: Option<PathBuf>,
}

impl Text {
    /// The text as it is, byte for byte.
    pub fn exact(&self) -> Outcome<Option<String>> {
        self.file.as_deref().map_or_else(|| Ok(self.prompt.clone()), |path| read(path).map(Some))
    }

    /// The text without the byte order mark that some editors start a file with.
    pub fn content(&self) -> Outcome<Option<String>> {
        Ok(self.exact()?.map(|text| match text.strip_prefix('\u{feff}') {
            Some(rest) if self.file.is_some() => rest.to_owned(),
            _ => text,
        }))
    }
}

pub fn required(text: Option<String>) -> Outcome<String> {
    text.ok_or_else(|| Failure::Usage("give a text with -p TEXT or -f FILE".into()))
}

fn read(path: &Path) -> Outcome<String> {
    let failure = |cause: String| Failure::Error(format!("{}: {cause}", path.display()));
    let bytes = fs::read(path).map_err(|cause| failure(cause.to_string()))?;
    String::from_utf8(bytes).map_err(|cause| {
        let offset = cause.utf8_error().valid_up_to();
        failure(format!("byte {offset} is not UTF-8; save the file in that encoding"))
    })
}
