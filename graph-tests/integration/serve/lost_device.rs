//! The server on a Vulkan device that is lost while it answers.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::harness::{CHAT, Reply, Served, greeter, hello, wait_until};
use crate::devices::vulkan;

const LAYER: &str = "VK_LAYER_VKGRAPH_lose_device";
const CAUSE: &str = "the driver gave up";

fn build_layer(folder: &Path) {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/graph-tests/lose_device_layer.rs");
    let library = folder.join(format!("{DLL_PREFIX}layer{DLL_SUFFIX}"));
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "--crate-type=cdylib", source, "-o"]).arg(&library);
    assert!(rustc.status().unwrap().success());
    let manifest = json!({"file_format_version": "1.0.0", "layer": {
        "name": LAYER, "type": "GLOBAL", "library_path": library, "description": "",
        "api_version": "1.3.0", "implementation_version": "1",
        "functions": {
            "vkGetInstanceProcAddr": "instance_function", "vkGetDeviceProcAddr": "device_function",
        },
    }});
    fs::write(folder.join("layer.json"), manifest.to_string()).unwrap();
}

#[test]
fn after_a_lost_device_every_request_gets_an_error_and_it_exits_with_1() {
    let folder = tempfile::tempdir().unwrap();
    build_layer(folder.path());
    let trigger = folder.path().join("lost");
    let flags = format!("--device {} --parallel 2 --batch 2", vulkan().info().id);
    let mut server = Served::start_with(
        |path| greeter().write(path),
        &flags,
        |command| {
            command.env("VK_LAYER_PATH", folder.path()).env("VK_INSTANCE_LAYERS", LAYER);
            command.env("LOSE_DEVICE_IF_EXISTS", &trigger);
        },
    );
    let answer = server.post(CHAT, &hello(json!({}))).json();
    assert_eq!(answer["choices"][0]["message"]["content"], "Hi there");

    let post = format!("POST {CHAT}");
    let mut late = server.open(&post, "Content-Length: 2\n", "{");
    let mut open = 0;
    let [streamed, whole, waiting] = [true, false, false].map(|stream| {
        let request = hello(json!({"ignore_eos": true, "stream": stream}));
        let client = server.open(&post, "", &request.to_string());
        open += 1;
        wait_until(|| server.metric("requests_total") == 1 + open);
        client
    });
    fs::write(trigger, "").unwrap();

    let last = Reply::read(streamed).events().pop().unwrap();
    assert!(last["error"]["message"].as_str().unwrap().contains(CAUSE), "{last}");
    late.write_all(b"}").unwrap();
    for client in [whole, waiting, late] {
        assert!(Reply::read(client).error(503).contains(CAUSE));
    }
    wait_until(|| server.child.try_wait().unwrap().is_some());
    let mut log = String::new();
    server.log.read_to_string(&mut log).unwrap();
    assert_eq!(server.child.wait().unwrap().code(), Some(1), "{log}");
    assert!(log.contains("error: ") && log.contains(CAUSE), "{log}");
}
