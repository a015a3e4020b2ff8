//! Images in each API.

use std::fs;

use serde_json::{Value as Json, json};
use vkgraph::tokenizer::Message;

use super::harness::{CHAT, Served, greeter, hello};
use crate::vision::{golden, picture};

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

/// A seeded SmolVLM, with a second template in `calls.jinja` that shows calls.
pub fn seeing(flags: &str) -> Served {
    let copy = |path: &std::path::Path| {
        fs::copy(golden("idefics3/model.gguf"), path).unwrap();
        fs::copy(golden("idefics3/mmproj.gguf"), path.with_file_name("mmproj")).unwrap();
        let calls = "{% for m in messages %}[{{ m.content }}\
                     {% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}]{% endfor %}";
        fs::write(path.with_file_name("calls.jinja"), calls).unwrap();
    };
    Served::start(copy, &format!("--mmproj mmproj --temp 0 {flags}"))
}

fn url(name: &str) -> String {
    let json = json!(Message::user("").with_image(picture(name)));
    json["content"][0]["image_url"]["url"].as_str().unwrap().into()
}

fn text(text: &str) -> Json {
    json!({"type": "text", "text": text})
}

/// An image as a part of each API: chat, messages and responses.
fn parts(url: &str) -> [Json; 3] {
    let data = url.split_once(',').map_or("", |it| it.1);
    [
        json!({"type": "image_url", "image_url": {"url": url, "detail": "auto"}}),
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}),
        json!({"type": "input_image", "image_url": url, "detail": "auto"}),
    ]
}

fn asking(content: Json) -> Json {
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1, "logprobs": true})
}

#[test]
fn each_api_gives_transformers_prompt_and_answer() {
    let server = seeing("--cache-type f32");
    let answers =
        vkgraph::files::Safetensors::open(golden("idefics3/answers.safetensors")).unwrap();
    let len = answers.info("ids").unwrap().shape[0] - 3;
    let [chat, anthropic, responses] = [0, 1, 2].map(|api| {
        let [first, second] = ["first", "second"].map(|name| parts(&url(name))[api].clone());
        json!([
            {"role": "user", "content": [first, text("What?")]},
            {"role": "assistant", "content": "Noise."},
            {"role": "user", "content": [text("And "), second]},
        ])
    });
    let answer =
        server.post(CHAT, &json!({"messages": chat, "max_tokens": 1, "logprobs": true})).json();
    let logprobs: Vec<f32> = bytemuck::pod_collect_to_vec(answers.data("logprobs").unwrap());
    let best = logprobs[..logprobs.len() / 3].iter().copied().fold(f32::MIN, f32::max);
    let logprob = answer["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap();
    assert!((logprob as f32 - best).abs() < 5e-4, "{logprob} is not {best}");
    assert_eq!(answer["usage"]["prompt_tokens"], len);

    // That the others find it cached shows that their images are the same.
    let usage =
        &server.post(MESSAGES, &json!({"messages": anthropic, "max_tokens": 1})).json()["usage"];
    let cached = usage["cache_read_input_tokens"].as_u64().unwrap() as usize;
    assert!(cached + 64 >= len && usage["input_tokens"] == len - cached, "{usage}");
    let usage = &server
        .post(RESPONSES, &json!({"input": responses, "max_output_tokens": 1}))
        .json()["usage"];
    assert!(
        usage["input_tokens"] == len && usage["input_tokens_details"]["cached_tokens"] == cached
    );
    let count = server.post("/v1/messages/count_tokens", &json!({"messages": anthropic})).json();
    assert_eq!(count["input_tokens"], len);
    assert_eq!(
        server.send("GET /v1/models", "", "").json()["data"][0]["input_modalities"][1],
        "image"
    );
}

#[test]
fn another_image_with_the_same_tokens_is_not_taken_from_the_cache() {
    let server = seeing("--image-tokens 4");
    let [first, second, again] = ["first", "second", "first"].map(|name| {
        let answer =
            server.post(CHAT, &asking(json!([parts(&url(name))[0], text(&"a".repeat(99))]))).json();
        answer["usage"].clone()
    });
    assert_eq!(first["prompt_tokens"], second["prompt_tokens"]);
    assert_eq!(second["prompt_tokens_details"]["cached_tokens"], 0);
    assert_ne!(again["prompt_tokens_details"]["cached_tokens"], 0);
}

#[test]
fn a_tools_result_may_have_an_image() {
    let server = seeing("--chat-template calls.jinja --image-tokens 4");
    let [chat, anthropic, responses] = parts(&url("first")).map(|image| json!([text("a"), image]));
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{}"}});
    let requests = [
        (
            CHAT,
            "prompt_tokens",
            json!({"max_tokens": 1, "messages": [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": chat},
            ]}),
        ),
        (
            MESSAGES,
            "input_tokens",
            json!({"max_tokens": 1, "messages": [
                {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": anthropic}]},
            ]}),
        ),
        (
            RESPONSES,
            "input_tokens",
            json!({"max_output_tokens": 1, "input": [
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": responses},
            ]}),
        ),
    ];
    for (path, key, request) in requests {
        // `[f][a`, three control tokens, four of the image, and `]`.
        assert_eq!(server.post(path, &request).json()["usage"][key], 13, "{path}");
    }
}

#[test]
fn an_image_is_data_and_must_be_whole() {
    let server = seeing("-c 64");
    let (whole, path) = (url("first"), golden("first.png").display().to_string());
    let own_page = format!("http://{}/", server.address);
    for (url, words) in [
        (&own_page[..], "`messages[0].content[0].image_url.url` is not of the form data:"),
        (&path, "no image is fetched from an address or read from a path"),
        ("data:image/png;base64,*", "is not valid base64"),
        ("data:image/png;base64,JVBERi0x", "is no PNG"),
        (&whole, "context"),
    ] {
        let error = server.post(CHAT, &asking(json!([parts(url)[0]]))).error(400);
        assert!(error.contains(words), "{error}");
    }
    let linked = json!([{"type": "image", "source": {"type": "url", "url": own_page}}]);
    let error = server.post(MESSAGES, &json!({"messages": [{"role": "user", "content": linked}]}));
    assert!(error.error(400).contains("source.type` is supported only as \"base64\""));
    assert_eq!(server.metric("requests_total"), 0);

    let cut = &whole[.."data:image/png;base64,".len() + 800];
    let error = seeing("").post(CHAT, &asking(json!([parts(cut)[0]]))).error(400);
    assert!(error.contains("image_url.url` is damaged or cut short"), "{error}");
    let request = hello(asking(json!([parts(&whole)[0]])));
    assert!(
        Served::script(&greeter(), "").post(CHAT, &request).error(400).contains("no projector")
    );
}

#[test]
fn only_images_may_make_a_body_large() {
    let server = seeing("--image-tokens 4");
    let padded = format!("{}{}", url("first").trim_end_matches('='), "A".repeat(9 << 20));
    server.post(CHAT, &asking(json!([parts(&padded)[0]]))).json();
    let error = server.post(CHAT, &asking(json!("a".repeat(9 << 20)))).error(413);
    assert!(error.contains("without its images is larger than 8 MiB"), "{error}");
    for (path, limit) in [(CHAT, "128 MiB"), ("/v1/completions", " 8 MiB")] {
        let reply = server.send(&format!("POST {path}"), "Content-Length: 134217729\n", "");
        assert!(reply.error(413).contains(limit));
    }
}
