//! Who is let in, the limits, and how requests and the server end.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use serde_json::json;
use vkgraph::server::{Server, ServerOptions};

use super::harness::{CHAT, Reply, Served, greeter, hello, wait_until};

const POST_CHAT: &str = "POST /v1/chat/completions";

#[test]
fn it_refuses_to_start_in_public_without_a_key_or_on_a_port_in_use() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for (flags, shown) in [
        (["--host", "0.0.0.0"], "needs an API key"),
        (["--api-key", ""], "not empty"),
        (["--host", "localhost"], "cannot listen on"),
    ] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vkgraph"));
        command.args(["serve", "./missing.gguf", "--port", &port]).args(flags);
        let output = command.env_remove("VKGRAPH_API_KEY").output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains(shown), "{message}");
    }
}

#[test]
fn it_is_not_healthy_before_it_has_a_model() {
    let mut options = ServerOptions::default();
    options.address.set_port(0);
    let server = Server::listen(options).unwrap();
    let mut socket = TcpStream::connect(server.address()).unwrap();
    socket.write_all(b"GET /health HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
    assert_eq!(Reply::read(socket).error(503), "the model is loading");
}

#[test]
fn foreign_hosts_and_origins_are_refused_unless_allowed() {
    let server =
        Served::script(&greeter(), "--allow-host box.test --allow-origin https://app.test");
    for (headers, status) in [
        ("Host: localhost:1\nOrigin: http://localhost:1\n", 200),
        ("Host: [::1]:1\n", 200),
        ("Host: box.test:1\n", 200),
        ("Host: other.test\n", 403),
        ("Host: localhost.other.test\nOrigin: http://localhost.other.test\n", 403),
        ("Host: localhost:1\nOrigin: http://localhost:2\n", 403),
        ("Origin: https://other.test\n", 403),
        ("Origin: null\n", 403),
    ] {
        let reply = server.send(POST_CHAT, headers, &hello(json!({})).to_string());
        assert_eq!(reply.status, status, "{headers}");
        assert!(!reply.head.contains("access-control"));
    }
    assert_eq!(server.send("GET /missing", "Host: other.test\n", "").status, 403);
    let headers = "Origin: https://app.test\nAccess-Control-Request-Headers: authorization\n";
    let reply = server.send(&format!("OPTIONS {CHAT}"), headers, "");
    assert_eq!(reply.status, 204);
    assert!(
        reply.head.contains("allow-origin: https://app.test")
            && reply.head.contains("allow-headers: authorization")
    );
    assert!(
        server.send("GET /", "", "").head.contains("content-security-policy: default-src 'none'")
    );
}

#[test]
fn keys_are_needed_and_share_no_prefix() {
    let server = Served::script(&greeter(), "--api-key one --api-key two");
    for headers in ["", "Authorization: Bearer on\n", "Authorization: one\n", "X-Api-Key: one1\n"] {
        for request in [POST_CHAT, "POST /tokenize", "GET /v1/models", "GET /metrics"] {
            server.send(request, headers, "{}").error(401);
        }
    }
    let request = json!({"messages": [{"role": "user", "content": "a".repeat(300)}]}).to_string();
    let cached = |headers| {
        let usage = server.send(POST_CHAT, headers, &request).json()["usage"].take();
        usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    assert_eq!(cached("Authorization: Bearer one\n"), 0);
    assert_eq!(cached("Authorization: Bearer two\n"), 0);
    assert!(cached("X-Api-Key: one\n") >= 256);
}

#[test]
fn bodies_and_slow_clients_have_limits() {
    let server = Served::script(&greeter(), "--client-timeout 1");
    let mut silent = server.connect();
    let slow = server.open(POST_CHAT, "Content-Length: 9\n", "{");
    assert!(server.send(POST_CHAT, "Content-Length: 8388609\n", "").error(413).contains("8 MiB"));
    for depth in [65, 100_000] {
        server.send(POST_CHAT, "", &("[".repeat(depth) + &"]".repeat(depth))).error(400);
    }
    assert!(server.send(POST_CHAT, "", "{").error(400).contains("not valid JSON"));
    let mut status = [0; 12];
    let long_header = format!("X: {}\n", "a".repeat(65536));
    server.open("GET /health", &long_header, "").read_exact(&mut status).unwrap();
    assert!(status.ends_with(b"431"));
    server.send("GET /v1/nothing", "", "").error(404);
    server.send(&format!("GET {CHAT}"), "", "").error(405);
    Reply::read(slow).error(408);
    silent.read_to_end(&mut Vec::new()).unwrap();
    server.post(CHAT, &hello(json!({}))).json();
}

#[test]
fn a_full_queue_gets_a_503_and_a_client_that_leaves_frees_its_place() {
    let server = Served::script(&greeter(), "--parallel 1 --max-queue 1");
    let endless = |stream| {
        server.open(
            POST_CHAT,
            "",
            &hello(json!({"ignore_eos": true, "stream": stream})).to_string(),
        )
    };
    let clients = [endless(true), endless(false)];
    let requests = || server.metric("requests_running") + server.metric("requests_waiting");
    wait_until(|| requests() == 2);
    let refused = server.post(CHAT, &hello(json!({"stream": true})));
    assert!(refused.status == 503 && refused.head.contains("retry-after"), "{}", refused.body);
    drop(clients);
    wait_until(|| requests() == 0);
    assert!(server.metric("generated_tokens_total") < 30_000);
    server.post(CHAT, &hello(json!({}))).json();
}

#[cfg(unix)]
#[test]
fn sigterm_lets_requests_finish_and_no_prompt_is_logged() {
    let mut server = Served::script(&greeter(), "");
    let _idle = server.connect();
    let request = json!({"prompt": "secret", "ignore_eos": true, "max_tokens": 300});
    let client = server.open("POST /v1/completions", "", &request.to_string());
    wait_until(|| server.metric("generated_tokens_total") > 0);
    // SAFETY: the process is this test's child, and has not been waited for.
    assert_eq!(unsafe { libc::kill(server.child.id().cast_signed(), libc::SIGTERM) }, 0);
    assert_eq!(Reply::read(client).json()["usage"]["completion_tokens"], 300);
    assert_eq!(server.child.wait().unwrap().code(), Some(0));
    let mut log = String::new();
    server.log.read_to_string(&mut log).unwrap();
    assert_eq!(log, "");
}
