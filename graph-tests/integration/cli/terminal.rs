//! The program on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use nix::pty::openpty;
use nix::sys::termios::{LocalFlags, tcgetattr};
use serde_json::json;

use super::Folder;
use super::chat::{telltale, told, user};

/// What the editor writes when it starts to read: it asks for pastes to be marked, and prompts.
const PROMPT: &str = "\x1b[K> ";

struct Terminal {
    child: Child,
    keyboard: File,
    screen: Receiver<u8>,
}

impl Terminal {
    fn start(folder: &Folder, line: &str) -> Self {
        let pty = openpty(None, None).unwrap();
        let end = || pty.slave.try_clone().unwrap();
        let mut command = folder.command(line);
        let child = command.env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end()).spawn();
        let (keyboard, (sender, screen)) = (File::from(pty.master), mpsc::channel());
        let output = std::io::BufReader::new(keyboard.try_clone().unwrap());
        thread::spawn(move || {
            output.bytes().map_while(Result::ok).try_for_each(|byte| sender.send(byte))
        });
        Self { child: child.unwrap(), keyboard, screen }
    }

    /// All that is shown up to `text`.
    fn wait_for(&mut self, text: &str) -> String {
        let mut shown = Vec::new();
        while !shown.ends_with(text.as_bytes()) {
            let byte = self.screen.recv_timeout(Duration::from_secs(120));
            shown.push(byte.unwrap_or_else(|_| {
                panic!("no {text:?} in {:?}", String::from_utf8_lossy(&shown))
            }));
        }
        String::from_utf8(shown).unwrap()
    }

    /// Types at the next prompt, and waits for `reply`.
    fn ask(&mut self, keys: &str, reply: &str) -> String {
        self.wait_for(PROMPT);
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self.wait_for(reply)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.child.kill().ok();
    }
}

#[test]
fn the_editor_takes_a_paste_a_long_line_and_its_history_as_turns() {
    let folder = telltale(&[]);
    let mut terminal = Terminal::start(&folder, "run model --device cpu -c 8000");
    for keys in ["\x1b[200~a\rb\r\tc?\x1b[201~\r", "\x1b[A\r"] {
        assert_eq!(told(&terminal.ask(keys, "(in template:1)")), [json!([user("a\nb\n\tc?")])]);
    }
    terminal.ask(&format!("{}\r", "y".repeat(9000)), "9002 tokens are more than the context");
    terminal.ask("q\r", "prompt: 3 tokens");
    terminal.ask("/bye\r", "\n");
    assert!(terminal.child.wait().unwrap().success());
    let flags = tcgetattr(&terminal.keyboard).unwrap().local_flags;
    assert!(flags.contains(LocalFlags::ICANON | LocalFlags::ECHO));
}

#[test]
fn a_prompt_does_not_wait_for_an_idle_terminal() {
    let folder = telltale(&[]);
    Terminal::start(&folder, "run model --device cpu -p q").wait_for("Hi");
    Terminal::start(&folder, "tokenize model").wait_for("give a text");
}
