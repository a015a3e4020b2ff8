//! A server on a free loopback port, and just enough of an HTTP client.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::chat::script::Script;

pub const CHAT: &str = "/v1/chat/completions";
const PATIENCE: Duration = Duration::from_secs(60);

/// It thinks, speaks, and calls `weather` twice. Its template shows all that it is given, and
/// fails with that text if the last message is `?`.
pub fn agent() -> Script {
    let calls = r#"{"name":"weather","arguments":{"days":2}}"#;
    let again = r#"<tool_call>{"name":"weather","arguments":{"days":3}}</tool_call>"#;
    let says =
        ["<think>", "Hmm.", "</think>", "Hi", "▁there", "<tool_call>", calls, "</tool_call>"];
    Script::new(&[], &[&says[..], &[again, "</s>"]].concat()).template(
        "{% set all %}{% for t in tools or [] %}({{ t | tojson }}){% endfor %}\
         {% for m in messages %}[{{ m.role }}|{{ m.reasoning_content }}|{{ m.content }}\
         {% for c in m.tool_calls or [] %}|{{ c.function | tojson }}{% endfor %}]{% endfor %}\
         {% endset %}{{ raise_exception(all) if messages[-1].content == '?' }}{{ all }}",
    )
}

pub fn greeter() -> Script {
    Script::new(&[], &["Hi", "▁there", "</s>"])
}

/// A chat request with these further parameters.
pub fn hello(more: Json) -> Json {
    let mut request = json!({"model": "any", "messages": [{"role": "user", "content": "q"}]});
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

pub struct Served {
    pub child: Child,
    pub address: String,
    pub log: BufReader<ChildStderr>,
    _folder: TempDir,
}

pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Served {
    pub fn script(script: &Script, flags: &str) -> Self {
        Self::start(|path| script.write(path), flags)
    }

    pub fn start(write_model: impl FnOnce(&Path), flags: &str) -> Self {
        Self::start_with(write_model, &format!("--device cpu {flags}"), |_| ())
    }

    pub fn start_with(
        write_model: impl FnOnce(&Path),
        flags: &str,
        configure: impl FnOnce(&mut Command),
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        write_model(&folder.path().join("model"));
        let mut command = Command::new(env!("CARGO_BIN_EXE_vkgraph"));
        command
            .args(format!("serve model --port 0 {flags}").split_whitespace())
            .current_dir(folder.path())
            .env("VKGRAPH_CACHE_DIR", folder.path())
            .env("VKGRAPH_SELF_CHECK", "0")
            .env_remove("VKGRAPH_API_KEY")
            .stderr(Stdio::piped());
        configure(&mut command);
        let mut child = command.spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap());
        let mut text = String::new();
        while !text.contains("ready: ") && log.read_line(&mut text).unwrap() > 0 {}
        let address = text.lines().find_map(|line| line.strip_prefix("listening on http://"));
        let served = Self { child, address: address.unwrap_or("").into(), log, _folder: folder };
        assert!(text.contains("ready: "), "{text}");
        wait_until(|| served.send("GET /health", "", "").status == 200);
        served
    }

    pub fn connect(&self) -> TcpStream {
        let socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    /// Each of `headers` ends in a line break. HTTP/1.0 spares the reader chunked bodies.
    pub fn open(&self, request: &str, headers: &str, body: &str) -> TcpStream {
        let mut head = format!("{request} HTTP/1.0\n{headers}");
        for (name, value) in [("Host", &self.address), ("Content-Length", &body.len().to_string())]
        {
            if !headers.contains(name) {
                head += &format!("{name}: {value}\n");
            }
        }
        let mut socket = self.connect();
        socket.write_all(format!("{}\r\n{body}", head.replace('\n', "\r\n")).as_bytes()).unwrap();
        socket
    }

    pub fn send(&self, request: &str, headers: &str, body: &str) -> Reply {
        Reply::read(self.open(request, headers, body))
    }

    pub fn post(&self, path: &str, body: &Json) -> Reply {
        self.send(&format!("POST {path}"), "", &body.to_string())
    }

    pub fn metric(&self, name: &str) -> u64 {
        let (metrics, name) = (self.send("GET /metrics", "", "").body, format!("vkgraph_{name} "));
        metrics.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Reply {
    pub fn read(mut socket: TcpStream) -> Self {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    #[track_caller]
    pub fn json(&self) -> Json {
        assert_eq!(self.status, 200, "{}", self.body);
        self.body.parse().unwrap()
    }

    #[track_caller]
    pub fn events(&self) -> Vec<Json> {
        assert!(self.head.contains("text/event-stream"), "{}", self.body);
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|&data| data != "[DONE]").map(|data| data.parse().unwrap()).collect()
    }

    /// The message of an error, which both APIs have in the same place.
    #[track_caller]
    pub fn error(&self, status: u16) -> String {
        assert_eq!(self.status, status, "{}", self.body);
        self.body.parse::<Json>().unwrap()["error"]["message"].as_str().unwrap().into()
    }
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The texts that the events of a stream have at one place.
pub fn joined(events: &[Json], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}
