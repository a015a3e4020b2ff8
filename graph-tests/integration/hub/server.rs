//! A small HTTP server on the loopback interface that plays the hub.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Debug)]
pub struct Request {
    pub target: String,
    pub headers: HashMap<String, String>,
}

impl Request {
    pub fn is_download(&self) -> bool {
        self.target.contains("/resolve/")
    }

    pub fn range_start(&self) -> Option<usize> {
        self.headers.get("range")?.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()
    }
}

pub struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    stall: bool,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        let length = body.len().to_string();
        Self { status, headers: String::new(), body, stall: false }.with("content-length", &length)
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    /// Sends only so much of the body that the headers promise.
    pub fn cut(mut self, length: usize) -> Self {
        self.body.truncate(length);
        self
    }

    /// Keeps the connection open and silent afterwards.
    pub fn stall(self) -> Self {
        Self { stall: true, ..self }
    }

    /// Replaces the body by one that only the end of the connection delimits.
    pub fn unsized_body(body: Vec<u8>) -> Self {
        Self { status: 200, headers: String::new(), body, stall: false }
    }
}

/// The repository `owner/repo`, served as the hub documents it.
#[derive(Clone)]
pub struct Repo(pub Vec<(String, Vec<u8>)>);

impl Repo {
    /// Files of 1,000 bytes, each with [`content`] of its own.
    pub fn of(paths: &[&str]) -> Self {
        Self(paths.iter().map(|path| (path.to_string(), content(path))).collect())
    }

    pub fn listing(&self) -> Vec<Value> {
        let entry = |(path, bytes): &(String, Vec<u8>)| {
            let lfs = json!({"oid": hash(bytes), "size": bytes.len()});
            json!({"type": "file", "path": path, "oid": COMMIT, "size": bytes.len(), "lfs": lfs})
        };
        self.0.iter().map(entry).collect()
    }

    pub fn answer(&self, request: &Request) -> Reply {
        let target = request.target.replace("%20", " ");
        if target == "/api/models/owner/repo/revision/main" {
            return Reply::new(200, json!({"sha": COMMIT}).to_string());
        } else if target == format!("/api/models/owner/repo/tree/{COMMIT}?recursive=true") {
            return Reply::new(200, json!(self.listing()).to_string());
        }
        let path = target.strip_prefix(&format!("/owner/repo/resolve/{COMMIT}/"));
        match (self.0.iter().find(|file| Some(&*file.0) == path), request.range_start()) {
            (None, _) => Reply::new(404, "").with("x-error-code", "EntryNotFound"),
            (Some((_, bytes)), None) => Reply::new(200, &bytes[..]),
            (Some((_, bytes)), Some(start)) => {
                let range = format!("bytes {start}-{}/{}", bytes.len() - 1, bytes.len());
                Reply::new(206, &bytes[start..]).with("content-range", &range)
            }
        }
    }
}

pub fn content(path: &str) -> Vec<u8> {
    (0..).flat_map(|line| format!("{path} {line}\n").into_bytes()).take(1000).collect()
}

pub fn hash(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub struct Server {
    address: SocketAddr,
    requests: Arc<Mutex<Vec<Request>>>,
    stopped: Arc<AtomicBool>,
}

impl Server {
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = Self { address, requests: Arc::default(), stopped: Arc::default() };
        let (requests, stopped) = (server.requests.clone(), server.stopped.clone());
        thread::spawn(move || {
            thread::scope(|scope| {
                for stream in listener.incoming().take_while(|_| !stopped.load(Ordering::SeqCst)) {
                    scope.spawn(|| serve(stream.ok()?, &requests, &answer));
                }
            });
        });
        server
    }

    pub fn of(repo: Repo) -> Self {
        Self::start(move |request| repo.answer(request))
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn downloads(&self) -> Vec<Request> {
        self.requests().into_iter().filter(Request::is_download).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        // Wakes the listener.
        drop(TcpStream::connect(self.address));
    }
}

fn serve(
    mut stream: TcpStream,
    log: &Mutex<Vec<Request>>,
    answer: &impl Fn(&Request) -> Reply,
) -> Option<()> {
    let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let target = lines.next()?.split(' ').nth(1)?.to_owned();
    let headers = lines
        .map_while(|line| line.split_once(": ").map(|(k, v)| (k.to_lowercase(), v.to_owned())))
        .collect();
    let request = Request { target, headers };
    log.lock().unwrap().push(request.clone());

    let Reply { status, headers, body, stall } = answer(&request);
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}\r\n");
    stream.write_all(&[head.into_bytes(), body].concat()).ok()?;
    if stall {
        stream.read_to_end(&mut Vec::new()).ok()?;
    }
    Some(())
}
