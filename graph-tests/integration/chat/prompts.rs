//! Prompts against Jinja2 and llama.cpp, from `golden/chat.py`, and what may not get lost in them.

use serde_json::{from_value, json};
use vkgraph::tokenizer::{ChatOptions, Message, Tokenizer, ToolCall};

use super::script::Script;
use super::{GOLDEN, weather};

fn tokenizer(controls: &[&str], template: &str) -> Tokenizer {
    Script::new(controls, &[]).template(template).tokenizer()
}

/// The text of the prompt's tokens, with each control token in `«»`.
fn encoded(
    tokenizer: &Tokenizer,
    messages: &[Message],
    options: &ChatOptions,
) -> Result<String, String> {
    let ids = tokenizer.encode_chat(messages, options).map_err(|error| error.to_string())?;
    let mut decoder = tokenizer.decoder();
    let spell = |id| match (decoder.push(id).unwrap(), tokenizer.token(id).unwrap()) {
        ("", token) if !token.starts_with("<0x") => format!("«{token}»"),
        (text, _) => text.to_owned(),
    };
    Ok(ids.into_iter().map(spell).collect())
}

fn call_and_result() -> [Message; 2] {
    let mut answer = Message::assistant("");
    answer.tool_calls.push(ToolCall::new("a", "weather", json!({"city": "Ulm"})));
    let result = Message::tool(&answer.tool_calls[0], "Wet");
    [answer, result]
}

#[test]
fn values_messages_and_tools_become_the_text_that_jinja2_gives() {
    let messages: Vec<Message> = from_value(GOLDEN["messages"].clone()).unwrap();
    let options = ChatOptions::default().tools(GOLDEN["tools"].as_array().unwrap().clone());
    let mut tokenizer = tokenizer(&[], "");
    for (template, text) in GOLDEN["texts"].as_object().unwrap() {
        tokenizer.set_chat_template(template);
        assert_eq!(
            &tokenizer.render_chat(&messages, &options).expect(template),
            text,
            "{template}"
        );
    }
}

#[test]
fn a_message_keeps_its_json_but_for_the_fields_that_change() {
    let mut messages: Vec<Message> = from_value(GOLDEN["messages"].clone()).unwrap();
    assert_eq!(json!(messages).to_string(), GOLDEN["messages"].to_string());
    assert_eq!((&*messages[0].content, &*messages[1].reasoning), ("Rain\n?", "Ask."));
    assert_eq!(messages[1].tool_calls[1], ToolCall::new("b", "weather", json!({"city": "Ulm"})));
    assert_eq!(messages[2].tool_call_id.as_deref(), Some("a"));

    (messages[3].content, messages[3].reasoning) = ("Yes.".into(), String::new());
    let expected =
        json!({"role": "assistant", "tool_calls": [], "prefix": true, "content": "Yes."});
    assert_eq!(json!(messages[3]), expected);
    assert_eq!(
        from_value::<Message>(json!({"role": "user", "content": "a"})).unwrap(),
        Message::user("a")
    );
    for (bad, cause) in [
        (json!({"content": "a"}), "no `role`"),
        (json!({"role": "assistant", "tool_calls": [{"id": "a"}]}), "no `name`"),
        (json!({"role": "assistant", "thinking": 1}), "`thinking` is not a string"),
    ] {
        assert!(from_value::<Message>(bad).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn reasoning_goes_under_the_key_that_the_template_reads() {
    let mut built = Message::assistant("");
    built.reasoning = "Hmm.".into();
    let read = from_value(json!({"role": "assistant", "reasoning_content": "So."})).unwrap();
    let messages = [built, read];
    for key in ["m.reasoning_content", "m['thinking']", "m.get('reasoning')"] {
        let tokenizer =
            tokenizer(&[], &format!("{{% for m in messages %}}{{{{ {key} }}}}{{% endfor %}}"));
        assert_eq!(encoded(&tokenizer, &messages, &ChatOptions::default()).unwrap(), "Hmm.So.");
    }
}

#[test]
fn a_conversation_takes_the_form_that_its_template_reads() {
    let each = |body: &str| format!("{{% for m in messages %}}{body}{{% endfor %}}");
    let listed = json!([{"role": "user", "content": [{"type": "text", "text": "Q"}]}]);
    let call = json!({"function": {"name": "weather", "arguments": "{\"city\":\"Ulm\"}"}});
    let from_client = json!([{"role": "assistant", "content": null, "tool_calls": [call]}]);
    let mut talkative = call_and_result();
    (talkative[0].content, talkative[0].reasoning) = ("Wait.".into(), "Hmm.".into());
    let named = |id: &str| json!({"id": id, "function": {"name": id}});
    let result =
        |id: &str| json!({"role": "tool", "tool_call_id": id, "content": id.to_uppercase()});
    let parallel = json!([{"role": "assistant", "tool_calls": [named("a"), named("b")]}, result("b"), result("a")]);
    let data = json!([{"role": "tool", "content": [{"type": "file", "name": "a"}, "b"]}]);
    let calls = "{% for c in m.tool_calls %}{{ c.function.name }}";
    for (body, messages, expected) in [
        ("{{ m.content }}", listed.clone(), "Q"),
        ("{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}", parallel, "aAbB"),
        ("{{ m.content if m.content is string }}", data, "{\"type\":\"file\",\"name\":\"a\"}\nb"),
        ("{{ m.content if m.content is string }}", listed.clone(), "Q"),
        ("{{ '' + m.content }}", listed, "Q"),
        (
            &format!("{calls}{{{{ c.function.arguments | tojson }}}}{{% endfor %}}"),
            from_client,
            r#"weather{"city": "Ulm"}"#,
        ),
        (
            &format!(
                "{{% if m.content is none %}}{calls}{{{{ '' + c.function.arguments }}}}{{% endfor %}}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
            ),
            json!(call_and_result()),
            r#"weather{"city":"Ulm"}Wet"#,
        ),
        (
            &format!(
                "{{{{ raise_exception('both') if m.content and m.thinking }}}}{{{{ m.thinking or m.content }}}}{calls}{{% endfor %}}"
            ),
            json!(talkative),
            "Hmm.\nWait.weatherWet",
        ),
        (
            "{{ m.content }}{# <|tool_call|> #}",
            json!(call_and_result()),
            r#"<|tool_call|>[{"name":"weather","arguments":{"city":"Ulm"}}]Wet"#,
        ),
    ] {
        let messages: Vec<Message> = from_value(messages).unwrap();
        let text = encoded(&tokenizer(&[], &each(body)), &messages, &ChatOptions::default());
        assert_eq!(text.as_deref(), Ok(expected), "{body}");
    }
}

#[test]
fn what_a_template_would_leave_out_is_refused() {
    let tokenizer =
        tokenizer(&[], "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}");
    let ([call, result], plain) = (call_and_result(), ChatOptions::default());
    let picture = from_value(json!({"role": "user", "content": [{"type": "image_url"}]})).unwrap();
    for (message, options, cause) in [
        (call, &plain, "no place for tool calls"),
        (result, &plain, "no place for the results of tools"),
        (Message::user("Q"), &plain.clone().tools([weather()]), "no place for tools"),
        (Message::user("Q"), &plain.clone().reasoning_effort("low"), "no `reasoning_effort`"),
        (picture, &plain, "image_url"),
    ] {
        let error = encoded(&tokenizer, &[message], options).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn no_text_of_a_call_a_result_or_a_tool_becomes_a_control_token() {
    let marker = "<|end|>";
    let call =
        |arguments| json!({"id": marker, "function": {"name": marker, "arguments": arguments}});
    let calls = [call(json!({marker: [marker]})), call(json!(r#"{"a": "\u003c|end|>"}"#))];
    let messages = json!([
        {"role": "assistant", "thinking": marker, "tool_calls": calls, "other": marker},
        {"role": "tool", "name": marker, "content": [{"type": "text", "text": marker}]},
    ]);
    let messages: Vec<Message> = from_value(messages).unwrap();
    let tool = json!({"function": {"description": marker, "parameters": {"|end|": 1, "s": 2}}});
    let options = ChatOptions::default().tools([tool]);
    for filter in ["tojson", "tojson(ensure_ascii=true)", "string"] {
        let template = format!(
            "{{{{ [messages, tools] | {filter} }}}}\
             {{% for key in tools[0].function.parameters if tools %}}</{{{{ key }}}}><{{{{ key }}}}>{{% endfor %}}<|end|>"
        );
        let text = encoded(&tokenizer(&[marker], &template), &messages, &options).unwrap();
        let text = text.strip_suffix("</|end|><|end|></s><s>«<|end|>»").expect(&text);
        assert!(text.is_ascii() && text.matches(marker).count() >= 12, "{text}");
    }
}

#[test]
fn a_name_stands_for_the_layout_that_llama_cpp_gives_it() {
    let turns: Vec<(String, String)> = from_value(GOLDEN["turns"].clone()).unwrap();
    let messages: Vec<_> =
        turns.iter().map(|(role, content)| Message::new(role, content)).collect();
    for (name, texts) in GOLDEN["names"].as_object().unwrap() {
        let tokenizer = tokenizer(&[], name);
        for skip in 0..2 {
            let text = tokenizer.render_chat(&messages[skip..], &ChatOptions::default());
            assert_eq!(text.unwrap(), texts[skip], "{name}");
        }
    }
    let error = encoded(&tokenizer(&[], "vicuna"), &messages, &ChatOptions::default()).unwrap_err();
    assert!(error.contains("template \"vicuna\" has no Jinja tag"), "{error}");
}

#[test]
fn tools_choose_the_template_that_is_named_for_them() {
    let mut script = Script::new(&[], &[]).template("{{ 'plain' }}");
    script = script.set("tokenizer.chat_template.rag", "{{ 'rag' }}");
    let (plain, with_tools) = (ChatOptions::default(), ChatOptions::default().tools([weather()]));
    let mut only_special = Script::new(&[], &[]).set("tokenizer.chat_template.rag", "{{ 1 }}");
    only_special.metadata.remove("tokenizer.chat_template");
    assert!(
        encoded(&only_special.tokenizer(), &[], &plain).unwrap_err().contains("names rag, chatml")
    );

    let mut tokenizer =
        script.set("tokenizer.chat_template.tool_use", "{{ tools | length }}").tokenizer();
    assert_eq!(encoded(&tokenizer, &[], &plain).unwrap(), "plain");
    assert_eq!(encoded(&tokenizer, &[], &with_tools).unwrap(), "1");
    assert_eq!(encoded(&tokenizer, &[], &plain.variable("tools", [1, 2])).unwrap(), "2");
    tokenizer.set_chat_template("rag");
    assert_eq!(tokenizer.render_chat(&[], &with_tools).unwrap(), "rag");
}

#[test]
fn thinking_can_be_turned_off_with_or_without_a_switch() {
    for (template, expected) in [
        ("{{ 'a' if enable_thinking else 'b' }}{# </think> #}", "b"),
        ("{{ '<think>' if thinking else '</think>' }}", "</think>"),
        ("{{ '<think>\\n' }}", "<think>\n\n</think>\n\n"),
        ("{{ 'a' }}{# [THINK] #}", "a[THINK][/THINK]"),
        ("{{ 'a' }}{# <|channel|> #}", "a<|channel|>final<|message|>"),
        ("{{ 'a' }}", "a"),
    ] {
        let options = ChatOptions::default().thinking(false);
        assert_eq!(encoded(&tokenizer(&[], template), &[], &options).unwrap(), expected);
    }
}
