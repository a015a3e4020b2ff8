//! Runs the scripts of `graph-tests/clients`, with the Python that `VKGRAPH_TEST_PYTHON` names.

use std::process::Command;

use super::harness::{Served, agent};
use crate::chat::script::Script;

fn check(script: &str, servers: &[Served]) {
    let python = std::env::var_os("VKGRAPH_TEST_PYTHON").unwrap_or("python3".into());
    let mut command = Command::new(python);
    command.arg(format!("{}/graph-tests/clients/{script}", env!("CARGO_MANIFEST_DIR")));
    command.args(servers.iter().map(|server| format!("http://{}", server.address)));
    assert!(command.env("no_proxy", "127.0.0.1").status().unwrap().success());
}

#[test]
#[ignore = "needs the Python packages of .ci/requirements.txt"]
fn the_official_packages_work() {
    check("packages.py", &[Served::script(&agent(), "--api-key key")]);
}

#[test]
#[ignore = "needs Chromium, and the Python packages of .ci/requirements.txt"]
fn the_chat_page_works() {
    let says = [
        "<think>",
        "Hmm.",
        "</think>",
        "# Title\n**bold** `code` <img src=x> <script>document.title = 1</script>\n\n",
        "[bad](javascript:void) ![picture](https://site.test/a.png)\n\n",
        "1. one\n   - inner\n2. two\n\n```rust\n<b>\n```\n| a | b |\n|---|---|\n| 1 | 2 |\n",
        "</s>",
    ];
    // After its script a model says `<unk>`, and then starts again.
    let endless = Script::new(&[], &["la"]);
    let scripted = Served::script(&Script::new(&[], &says), "--api-key key");
    check("page.py", &[scripted, Served::script(&endless, "--temp 0")]);
}
