//! Past a stated limit the refusal is quick, and below it costs grow linearly. Every test runs in
//! a process of its own with 4 GiB of memory, and measures it through Linux's `/proc`.

use std::fmt::Debug;
use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use vkgraph::gguf::{Gguf, Metadata};
use vkgraph::llm::{Model, SessionOptions};
use vkgraph::tokenizer::{ChatOptions, EncodeOptions, Message, Tokenizer};
use vkgraph::{DType, Limits, Options, Plan, Result, TensorInfo};

use crate::devices::cpu;
use crate::fuzz::draft::{Draft, Field, join};
use crate::llm::tiny::Tiny;
use crate::process::{capped, timed};
use crate::tokenizer::{GOLDEN, byte_level, load, sentencepiece, vocabulary};

#[track_caller]
fn assert_refused_quickly<T: Debug>(input: &str, cause: &str, work: impl FnOnce() -> Result<T>) {
    let (result, time) = timed(|| work().map(drop));
    let message = result.expect_err(cause).to_string();
    eprintln!("{time:>6?} {input:.90}");
    assert!(message.contains(cause), "{input:.90}: {message}");
    assert!(time < Duration::from_secs(1), "{input:.90}: {time:?}");
}

/// Writes `start`, and makes the file 1 GiB long with a hole, so that it is not just too short.
fn write_long(path: &Path, start: &[u8]) {
    fs::write(path, start).unwrap();
    File::options().write(true).open(path).unwrap().set_len(1 << 30).unwrap();
}

#[test]
fn a_header_past_a_limit_is_refused_quickly() {
    capped(|| {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("file");
        // After the counts of tensors and keys, a name of length 0.
        for (numbers, cause) in [
            (&[((1 << 18) + 1, 8)][..], "the tensor count"),
            (&[(0, 8), ((1 << 16) + 1, 8)], "the key count"),
            (&[(0, 8), (1, 8), (1025, 8)], "the name of key 1"),
            (&[(0, 8), (1, 8), (0, 8), (8, 4), (1 << 28, 8)], "the header passes"),
            (&[(0, 8), (1, 8), (0, 8), (9, 4), (8, 4), ((1 << 24) + 1, 8)], "over the limit"),
            (&[(0, 8), (1, 8), (0, 8), (9, 4), (9, 4)], "nested"),
            (&[(1, 8), (0, 8), (0, 8), (u32::MAX.into(), 4)], "axes"),
        ] {
            let fields = Vec::from_iter(numbers.iter().map(|&(n, size)| Field::Number(n, size)));
            write_long(path, &[b"GGUF\x03\0\0\0", &join(&fields)[..]].concat());
            assert_refused_quickly(cause, cause, || Gguf::open(path));
        }

        write_long(path, &((32_u64 << 20) + 1).to_le_bytes());
        assert_refused_quickly("safetensors", "over the limit", || cpu().load_safetensors(path));
        let nested = format!("{{\"a\":{}", "[".repeat(1 << 20));
        write_long(path, &[&(nested.len() as u64).to_le_bytes(), nested.as_bytes()].concat());
        assert_refused_quickly("nested JSON", "recursion", || cpu().load_safetensors(path));
        write_long(&folder.path().join("model.safetensors.index.json"), b"{");
        assert_refused_quickly("index", "over the limit", || cpu().load_safetensors(folder.path()));
    });
}

#[test]
fn a_hostile_template_is_refused_quickly() {
    let again = |body: &str| format!("{{% for i in range(99999) %}}{body}{{% endfor %}}");
    let grow = |start: &str, step: &str| {
        format!("{{% set ns.x = {start} %}}{}", again(&format!("{{% set ns.x = {step} %}}")))
    };
    let kept = |body: &str| format!("{{% set kept %}}{}{{% endset %}}", again(body));
    let templates = [
        grow("'ab'", "ns.x ~ ns.x"),
        grow("'ab'", "ns.x + ns.x"),
        grow("'ab'", "ns.x * 2"),
        grow("'ab'", "[ns.x, ns.x] | join"),
        grow("'ab'", "ns.x.replace('', ns.x)"),
        grow("'\"'", "ns.x | tojson"),
        grow("'%s'", "'%s%s' | format(ns.x, ns.x)"),
        grow("[1]", "ns.x + ns.x"),
        "{% set ns.x = 1 %}{% for i in range(50) %}{% set ns.x = [ns.x, ns.x] %}{% endfor %}\
         {{ [ns.x] + [] == [] + [ns.x] }}"
            .into(),
        grow("[1]", "ns.x[::-1] + [1]"),
        kept("{{ long }}"),
        kept(&"text ".repeat(20_000)),
        again("{% if 'y' in long %}{% endif %}"),
        again("{% if long[999999] %}{% endif %}"),
        again("{% if long | length %}{% endif %}"),
        again("{% if {long: 1} %}{% endif %}"),
        again("{% if loop.changed(long) %}{% endif %}"),
        format!("{{{{ long{} }}}}", " + 'a'".repeat(400)),
        "{{ 'x' * 99999999 * 1 ~ 'x' * 99999999 }}".into(),
        "{{ [1] * 9999999999 }}".into(),
        "{{ range(99999) | join(long) }}".into(),
        "{{ long.join(range(99999)) }}".into(),
        "{{ long | trim(long) }}".into(),
        "{{ range(99999) | map('replace', '', long) | list }}".into(),
        "{{ 'a' | indent(width=9999999999) }}".into(),
        "{{ [1] | batch(9999999999, 0) }}".into(),
        "{{ '%9999999999s' | format(1) }}".into(),
        "{{ '{:9999999999}'.format(1) }}".into(),
    ];
    capped(|| {
        let mut tokenizer = load(&byte_level("gpt-2"));
        let mut check = |template: &str, cause| {
            let start = "{% set ns = namespace() %}{% set long = 'x' * 1000000 %}";
            tokenizer.set_chat_template(format!("{start}{template}"));
            let chat = || tokenizer.encode_chat(&[Message::user("Hi")], &ChatOptions::default());
            assert_refused_quickly(template, cause, chat);
        };
        templates.iter().for_each(|template| check(template, "bytes of values"));
        check(&again(&again("")), "steps");
        check(&again(&"{% with %}{% endwith %}".repeat(5000)), "steps");
        check(&(grow("[]", "[ns.x]") + "{{ ns.x }}"), "nest more than");
        check("{% macro f() %}{% set ns.x = ns %}{% endmacro %}{{ ns ~ f() }}", "as data");
        check("{% set pair = ns, 1 %}{% set ns.x = pair %}", "as data");
        check("{% for ns.x in [ns] %}{% endfor %}", "syntax error");
        check("{% with ns.x = ns %}{% endwith %}", "syntax error");
        check("{{ [1] | tojson(indent=long) }}", "longer than 16");
        check(&format!("{{{{ {} }}}}", "x".repeat(100_000)), "a name is longer");
    });
}

/// How far `work` raises the process's memory, at its peak.
fn memory_growth<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let peak = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let (_, rest) = status.split_once("VmHWM:").unwrap();
        rest.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
    };
    // Sets the peak to the present size.
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = peak();
    (work(), peak().saturating_sub(before))
}

/// Compares `usual` with ten times that. Quadratic growth would be a hundredfold.
fn assert_linear<I, T>(
    what: &str,
    usual: usize,
    input: impl Fn(usize) -> I,
    work: impl Fn(&I) -> T,
) {
    let [small, large] = [usual, 10 * usual].map(|size| {
        let input = input(size);
        let ((_, time), bytes) = memory_growth(|| timed(|| work(&input)));
        eprintln!("{size} {what}: {time:?}, {:.1} MiB", bytes as f64 / 1048576.0);
        (time, bytes)
    });
    // The clock ticks every 10 ms, and small allocations may find memory that is there already.
    assert!(large.0 < 30 * (small.0 + Duration::from_millis(10)), "{what}");
    assert!(large.1 < 30 * (small.1 + (4 << 20)), "{what}");
}

fn written(draft: Draft) -> tempfile::TempPath {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    draft.write(&path);
    path
}

#[test]
fn costs_grow_linearly_with_the_tensors() {
    capped(|| {
        let tensor = |index| TensorInfo::new(format!("tensor.{index}"), DType::F32, [8]);
        let file = |count| {
            written(Draft { tensors: (0..count).map(tensor).collect(), ..Draft::default() })
        };
        assert_linear("tensors loaded", 10_000, file, |path| cpu().load_gguf(path).unwrap());

        let tiny = Draft::of(Tiny::named("llama").open().unwrap().file());
        let model = |layers: usize| {
            let mut draft = tiny.clone();
            draft.metadata.insert("llama.block_count", layers as u32);
            for tensor in tiny.tensors.iter().filter(|tensor| tensor.name.starts_with("blk.0.")) {
                let name = |layer| tensor.name.replace("blk.0", &format!("blk.{layer}"));
                let copy = |layer| TensorInfo::new(name(layer), tensor.dtype, &tensor.shape);
                draft.tensors.extend((2..layers).map(copy));
            }
            written(draft)
        };
        assert_linear("layers planned", 32, model, |path| {
            let graph = Model::open(path).unwrap().graph(&SessionOptions::default(), 1).unwrap();
            Plan::new(&graph, &Limits::default(), &Options::default()).unwrap()
        });
    });
}

#[test]
fn costs_grow_linearly_with_the_vocabulary() {
    let file = |count: usize, kind: i32, token: fn(usize) -> String| {
        let mut metadata = Metadata::new();
        metadata.insert("tokenizer.ggml.model", "gpt2");
        metadata.insert("tokenizer.ggml.pre", "qwen2");
        metadata.insert("tokenizer.ggml.tokens", Vec::from_iter((0..count).map(token)));
        metadata.insert("tokenizer.ggml.token_type", vec![kind; count]);
        let merge = |id| format!("{} {}", id / 10, id % 10);
        metadata.insert("tokenizer.ggml.merges", Vec::from_iter((10..count).map(merge)));
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        vkgraph::gguf::Writer::create(&path, &metadata, &[]).unwrap().finish().unwrap();
        path
    };
    let build = |path: &tempfile::TempPath| Tokenizer::from_gguf(&Gguf::open(path)?);
    capped(|| {
        let path = file(1100, 3, |id| format!("{id:4000}"));
        assert_refused_quickly("long markers", "bytes in all", || build(&path));
        let build = |path: &_| build(path).unwrap();
        assert_linear("tokens", 128_000, |count| file(count, 1, |id| id.to_string()), build);
        assert_linear("markers", 6400, |count| file(count, 3, |id| format!("<{id}>")), build);
        assert_linear("equal markers", 10_000, |count| file(count, 3, |_| "<>".into()), build);
    });
}

#[test]
fn costs_grow_linearly_with_the_prompt() {
    capped(|| {
        let line = "It's 3333+777,  said <think> the 世界 of fóxes.\n";
        let prompt = |bytes: usize| line.repeat(bytes / line.len());
        for (what, metadata) in [
            ("bytes by byte-level BPE", byte_level("gpt-4o")),
            ("bytes by SentencePiece", sentencepiece(0)),
            ("bytes by WordPiece", vocabulary("bert", &GOLDEN["wordpiece"][0])),
        ] {
            let tokenizer = load(&metadata);
            assert_linear(what, 100_000, prompt, |text| {
                tokenizer.encode(text, EncodeOptions::PLAIN)
            });
        }

        let mut tokenizer = load(&byte_level("qwen2"));
        tokenizer.set_chat_template(GOLDEN["chat"]["cases"][0]["template"].as_str().unwrap());
        let turn = |index| Message::new(["user", "assistant"][index % 2], prompt(250));
        assert_linear(
            "messages",
            200,
            |count| Vec::from_iter((0..count).map(turn)),
            |messages| tokenizer.encode_chat(messages, &ChatOptions::default()).unwrap(),
        );
    });
}
