//! The user's turns: from a line editor on a terminal, or else one from each line of stdin.

use std::env;
use std::io::{self, BufRead, IsTerminal, Write};

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use vkgraph::files::decode_text;

use crate::console::{Failure, Outcome, note};

const PROMPT: &str = "> ";
/// The values of `TERM` with which the editor cannot move the cursor.
const PLAIN_TERMINALS: [&str; 3] = ["dumb", "cons25", "emacs"];

pub enum Line {
    Text(String),
    Unreadable(Failure),
    End,
}

pub struct Input {
    editor: Option<DefaultEditor>,
    #[cfg(unix)]
    type_ahead: Option<TypeAhead>,
}

impl Input {
    pub fn new() -> Outcome<Self> {
        let is_terminal = io::stdin().is_terminal();
        if is_terminal {
            note(
                "Ctrl-C stops an answer, /clear forgets the conversation, and /bye or Ctrl-D ends it.",
            );
        }
        let is_plain = env::var("TERM")
            .is_ok_and(|term| PLAIN_TERMINALS.contains(&term.to_lowercase().as_str()));
        // Where stdout is a file, it should get only the answers.
        let behavior =
            if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
        let config = Config::builder().behavior(behavior).auto_add_history(true).build();
        let editor = (is_terminal && !is_plain).then(|| DefaultEditor::with_config(config));
        let editor = editor.transpose().map_err(failure)?;
        Ok(Self {
            #[cfg(unix)]
            type_ahead: editor.as_ref().and_then(|_| TypeAhead::start()),
            editor,
        })
    }

    pub fn is_edited(&self) -> bool {
        self.editor.is_some()
    }

    pub fn next(&mut self) -> Outcome<Line> {
        let Some(editor) = &mut self.editor else { return plain_line() };
        note("");
        let line = editor.readline(PROMPT);
        #[cfg(unix)]
        self.type_ahead.iter().for_each(|terminal| terminal.bracket_pastes(true));
        match line {
            Ok(text) => Ok(Line::Text(text)),
            Err(ReadlineError::Eof) => Ok(Line::End),
            Err(ReadlineError::Interrupted) => Err(Failure::Interrupted),
            Err(ReadlineError::Io(cause)) if cause.kind() == io::ErrorKind::InvalidData => {
                Ok(Line::Unreadable(Failure::Error("the terminal's text is not UTF-8".into())))
            }
            Err(cause) => Err(failure(cause)),
        }
    }
}

fn plain_line() -> Outcome<Line> {
    if io::stdin().is_terminal() {
        write!(io::stderr(), "\n{PROMPT}").ok();
    }
    let line = io::stdin().lock().split(b'\n').next().transpose().map_err(failure)?;
    let Some(line) = line else { return Ok(Line::End) };
    Ok(match decode_text("a line of stdin is skipped", &line) {
        Ok(text) => Line::Text(text.strip_suffix('\r').unwrap_or(&text).into()),
        Err(error) => Line::Unreadable(error.into()),
    })
}

fn failure(cause: impl std::fmt::Display) -> Failure {
    Failure::Error(format!("stdin: {cause}"))
}

/// Keeps what is typed or pasted during an answer for the editor. Left in its usual mode, the
/// terminal would cut a line at 4,095 bytes, and would not mark a paste as one.
#[cfg(unix)]
struct TypeAhead(nix::sys::termios::Termios);

#[cfg(unix)]
impl TypeAhead {
    fn start() -> Option<Self> {
        use nix::sys::termios::{InputFlags, LocalFlags, SetArg, tcgetattr, tcsetattr};

        let original = tcgetattr(io::stdin()).ok()?;
        let mut mode = original.clone();
        mode.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO);
        mode.input_flags.remove(InputFlags::ICRNL);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &mode).ok().map(|()| Self(original))
    }

    fn bracket_pastes(&self, is_on: bool) {
        if io::stderr().is_terminal() {
            write!(io::stderr(), "\x1b[?2004{}", if is_on { 'h' } else { 'l' }).ok();
        }
    }
}

#[cfg(unix)]
impl Drop for TypeAhead {
    fn drop(&mut self) {
        use nix::sys::termios::{SetArg, tcsetattr};

        self.bracket_pastes(false);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0).ok();
    }
}
