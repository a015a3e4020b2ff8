//! What coding agents send, beyond plain conversations.

use serde_json::{Value as Json, json};

use super::harness::{CHAT, Served, agent, hello, joined};
use crate::chat::script::Script;

/// The prompt of a request whose last message is `?`.
#[track_caller]
fn prompt(server: &Served, path: &str, request: &Json) -> String {
    let error = server.post(path, request).error(400);
    error[error.find('[').unwrap()..=error.rfind("?]").unwrap() + 1].into()
}

#[test]
fn hidden_thinking_comes_back_in_its_signature_unless_it_is_cleared() {
    let server = Served::script(&agent(), "");
    let mut request = hello(json!({
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
            {"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
        "max_tokens": 5, "metadata": {"user_id": "u"}, "output_config": {"effort": "high"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }));
    let content = server.post("/v1/messages?beta=true", &request).json()["content"].take();
    assert_eq!([&content[0]["thinking"], &content[1]["text"]], ["", "Hi there"]);
    request["stream"] = true.into();
    let events = server.post("/v1/messages", &request).events();
    assert_eq!(joined(&events, "/delta/thinking"), "");
    assert_eq!(joined(&events, "/delta/signature"), content[0]["signature"]);

    let later =
        [json!({"role": "assistant", "content": content}), json!({"role": "user", "content": "?"})];
    request["messages"].as_array_mut().unwrap().extend(later);
    let shown = "[system||S][user||q][assistant|Hmm.|Hi there][user||?]";
    assert_eq!(prompt(&server, "/v1/messages", &request), shown);
    request["context_management"]["edits"][0]["keep"] =
        json!({"type": "thinking_turns", "value": 1});
    assert_eq!(prompt(&server, "/v1/messages", &request), shown.replace("Hmm.", ""));
}

#[test]
fn the_result_of_a_search_for_tools_is_text() {
    let found = json!([{"type": "tool_reference", "tool_name": "f"}]);
    let request = json!({"messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "s", "input": {}}]},
        {"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "c", "content": found},
            {"type": "text", "text": "?"}]}]});
    let shown = prompt(&Served::script(&agent(), ""), "/v1/messages", &request);
    assert!(shown.ends_with("[tool||The tool f is available.][user||?]"), "{shown}");
}

#[test]
fn a_function_in_a_namespace_is_called_in_it() {
    let call = r#"<tool_call>{"name":"mcp__sky__weather"}</tool_call>"#;
    let template = "{# <tool_call> #}{{ tools | tojson }}{{ messages | tojson }}";
    let server = Served::script(&Script::new(&[], &[call, "</s>"]).template(template), "");
    let functions = json!([{"type": "function", "name": "weather", "strict": false}]);
    let mut request = json!({
        "input": [{"role": "user", "content": "q"}], "store": false, "prompt_cache_key": "k",
        "include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"},
        "reasoning": {"effort": "medium", "summary": "auto"}, "truncation": "auto",
        "tools": [{"type": "namespace", "name": "mcp__sky", "description": "", "tools": functions}],
    });
    let call = server.post("/v1/responses", &request).json()["output"][0].take();
    assert_eq!([&call["namespace"], &call["name"]], ["mcp__sky", "weather"]);
    let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "T"});
    request["input"].as_array_mut().unwrap().extend([call, result]);
    assert_eq!(server.post("/v1/responses", &request).json()["status"], "completed");
}

#[test]
fn late_system_messages_reach_a_template_that_refuses_or_drops_them() {
    let messages = ["user U", "developer S", "user V"].map(|text| text.split_once(' ').unwrap());
    let request = json!({"messages": messages.map(|(role, content)| json!({"role": role, "content": content}))});
    for (on_system, expected) in [
        ("[S]", "[U][S][V]"),
        ("", "[U\n\nS\n\nV]"),
        ("{{ raise_exception('no') }}", "[U\n\nS\n\nV]"),
    ] {
        let template = "{% for m in messages %}{% if m.role == 'system' %}ON{% else %}[{{ m.content }}]{% endif %}{% endfor %}";
        let script = Script::new(&[], &["</s>"]).template(&template.replace("ON", on_system));
        let server = Served::script(&script, "");
        let tokens = server.post("/tokenize", &request).json();
        assert_eq!(tokens, server.post("/tokenize", &json!({"content": expected})).json());
    }
}

#[test]
fn a_last_message_of_the_assistant_is_continued() {
    // It says `there` only right after `i`.
    let server = Served::script(&Script::new(&[], &["No", "<0x69>", "▁there", "</s>"]), "");
    let messages =
        json!([{"role": "user", "content": "q"}, {"role": "assistant", "content": "Hi"}]);
    let answer = server.post("/v1/messages", &json!({"messages": messages})).json();
    assert_eq!(answer["content"], json!([{"type": "text", "text": " there"}]));
    assert_eq!(answer["usage"]["input_tokens"], "[q]Hi".len());
    for (continues, content) in [(true, " there"), (false, "Noi there")] {
        let request = json!({"messages": messages, "continue_final_message": continues});
        assert_eq!(server.post(CHAT, &request).json()["choices"][0]["message"]["content"], content);
    }
}
