//! Runs the scripts of `graph-tests/clients`, with the Python that `VKGRAPH_TEST_PYTHON` names.

use std::process::Command;

use super::harness::{Served, agent};
use super::images::seeing;
use crate::chat::script::Script;

fn check(script: &str, arguments: impl IntoIterator<Item = String>) {
    let python = std::env::var_os("VKGRAPH_TEST_PYTHON").unwrap_or("python3".into());
    let mut command = Command::new(python);
    command.arg(format!("{}/graph-tests/clients/{script}", env!("CARGO_MANIFEST_DIR")));
    assert!(command.args(arguments).env("no_proxy", "127.0.0.1").status().unwrap().success());
}

fn url(server: &Served) -> String {
    format!("http://{}", server.address)
}

#[test]
#[ignore = "needs the Python packages of .ci/requirements.txt"]
fn the_official_packages_work() {
    let server = Served::script(&agent(), "--api-key key");
    check("packages.py", [url(&server)]);
}

#[test]
#[ignore = "needs Chromium, and the Python packages of .ci/requirements.txt"]
fn the_chat_page_works() {
    let endless = Served::script(&endless(), "--temp 0");
    let links = format!("[bad](javascript:void) ![picture]({}/a.png)\n\n", url(&endless));
    let says = [
        "<think>",
        "Hmm.",
        "</think>",
        "# Title\n**bold** `code` <img src=x> <script>document.title = 1</script>\n\n",
        &links,
        "1. one\n   - inner\n2. two\n\n```rust\n<b>\n```\n| a | b |\n|---|---|\n| 1 | 2 |\n",
        "</s>",
    ];
    let scripted = Served::script(&Script::new(&[], &says), "--api-key key");
    let seeing = seeing("-c 64 --image-tokens 4");
    check("page.py", [url(&scripted), url(&endless), url(&seeing)]);
}

#[test]
#[cfg(unix)]
#[ignore = "needs the Python packages of .ci/requirements.txt"]
fn replicas_work_behind_a_router() {
    let replicas = [(); 2].map(|()| Served::script(&endless(), "--api-key key"));
    let [first, second] = &replicas;
    check("router.py", [url(first), url(second), second.child.id().to_string()]);
}

/// After its script a model says `<unk>`, and then starts again.
fn endless() -> Script {
    Script::new(&[], &["la"])
}
