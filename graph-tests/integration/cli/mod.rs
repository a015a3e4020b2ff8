//! The `vkgraph` program, as a user runs it.

mod chat;
mod exec;
mod images;
mod outputs;
#[cfg(unix)]
mod terminal;

use std::fs;
use std::io::Write;
use std::process::{Command, Output, Stdio};

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value as Json;
use tempfile::TempDir;
use vkgraph::convert::convert_cached;

use crate::llm::tiny::{Tiny, VOCABULARY};
use crate::llm::{PEER_TOLERANCE, assert_close, golden, read_npy, tokens};

/// A folder to run in, with a model in the file `model`.
struct Folder(TempDir);

impl Folder {
    fn with(model: &Tiny) -> Self {
        let folder = tempfile::tempdir().unwrap();
        model.write(&folder.path().join("model"));
        Self(folder)
    }

    /// Arguments are separated by spaces, and `+` stands for a space within one.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_vkgraph"));
        command.args(line.split(' ').map(|argument| argument.replace('+', " ")));
        command.current_dir(self.0.path()).env("VKGRAPH_CACHE_DIR", self.0.path().join("cache"));
        command.env("VKGRAPH_SELF_CHECK", "0");
        command.env("HF_HOME", self.0.path().join("hub")).env("HF_HUB_OFFLINE", "1");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn run(&self, line: &str, input: &str) -> (i32, String, String) {
        let mut child = self.command(line).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        (status.code().unwrap(), stdout, stderr)
    }

    #[track_caller]
    fn stdout(&self, line: &str) -> String {
        let (code, stdout, stderr) = self.run(line, "");
        assert_eq!(code, 0, "{line}: {stderr}");
        stdout
    }

    #[track_caller]
    fn json(&self, line: &str) -> Json {
        serde_json::from_str(&self.stdout(line)).unwrap()
    }
}

#[test]
fn logits_are_llama_cpps() {
    let folder = Folder::with(&Tiny::named("qwen3"));
    let ids = tokens().iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    folder.stdout(&format!("logits model --tokens {ids} --batch 6 -o out.npy --device cpu"));
    let path = folder.0.path().join("out.npy");
    assert_close(&read_npy(&path), &golden("qwen3"), PEER_TOLERANCE, "the file");
    assert!(String::from_utf8_lossy(&fs::read(path).unwrap()).contains("'shape': (21, 40)"));
}

#[test]
fn perplexity_follows_from_the_logits_of_a_chunks_second_half() {
    let folder = Folder::with(&Tiny::named("llama"));
    let ids = folder.json("tokenize model -p abcdef");
    let list = ids.to_string().replace(['[', ']'], "");
    folder.stdout(&format!("logits model --tokens {list} -o out.npy --device cpu"));
    let logits = read_npy(&folder.0.path().join("out.npy"));
    let loss = |position: usize| {
        let row = &logits[position * VOCABULARY..][..VOCABULARY];
        let next = ids[position + 1].as_u64().unwrap() as usize;
        row.iter().map(|logit| logit.exp()).sum::<f32>().ln() - row[next]
    };
    let expected = ((4..7).map(loss).sum::<f32>() / 3.0).exp();
    let printed = folder.stdout("perplexity model -p abcdefgh -c 8 -b 3 --device cpu");
    let value: f32 = printed.split(' ').nth(1).unwrap().parse().unwrap();
    assert!((value / expected - 1.0).abs() < 1e-3, "{printed} is not {expected}");
}

#[test]
fn embed_gives_llama_cpps_vector() {
    let vector =
        Folder::with(&Tiny::named("bert")).json("embed model -p t+h+e+3+q+u+i+c+k --device cpu");
    assert_close(&serde_json::from_value::<Vec<f32>>(vector).unwrap(), &golden("bert"), 5e-4, "it");
}

#[test]
fn lines_are_embedded_in_order_and_an_error_names_its_line() {
    let parse = |json: &str| serde_json::from_str::<Vec<f32>>(json).unwrap();
    let texts = ["a", "t+h+e+3+q+u+i+c+k", "b+c"];
    for (name, count) in [("bert", 260), ("qwen3", 7)] {
        let folder = Folder::with(&Tiny::named(name));
        let alone = texts.map(|text| folder.stdout(&format!("embed model --device cpu -p {text}")));
        let input = Vec::from_iter(texts.into_iter().cycle().take(count)).join("\n");
        let input = format!("{}\n{}\na", input.replace('+', " "), "a ".repeat(40));
        let (code, stdout, stderr) = folder.run("embed model --lines -c 32 --device cpu", &input);
        assert_eq!((code, stdout.lines().count()), (1, count), "{stderr}");
        assert!(stderr.contains(&format!("error: line {}: ", count + 1)), "{stderr}");
        for (line, expected) in stdout.lines().zip(alone.iter().cycle()) {
            assert_close(&parse(line), &parse(expected), 1e-4, name);
        }
    }
}

#[test]
fn a_truncated_line_keeps_its_separator() {
    let folder = Folder::with(&Tiny::named("bert"));
    let (line, input) = ("embed model -c 5 --device cpu", "a b c d e f\n");
    assert!(folder.run(line, input).2.contains("--truncate would cut"));
    let (code, stdout, stderr) = folder.run(&format!("{line} --lines --truncate"), input);
    assert_eq!((code, stdout), (0, folder.stdout(&format!("{line} -p a+b+c"))), "{stderr}");
}

#[test]
fn tokenize_takes_exactly_the_bytes_given() {
    let folder = Folder::with(&Tiny::named("llama"));
    assert_eq!(folder.stdout("tokenize model -p ab</s>"), "[1,3,4,5,2]\n");
    assert!(
        !folder.json("tokenize model -p </s> --no-special").as_array().unwrap().contains(&2.into())
    );
    fs::write(folder.0.path().join("text"), "a b ").unwrap();
    assert_eq!(folder.stdout("tokenize model -f text --no-special"), "[3,4,3,5,3]\n");
}

#[test]
fn a_prompt_a_file_a_raw_prompt_and_a_chat_agree() {
    let folder = Folder::with(&Tiny::named("llama"));
    let run = "run model --temp 0 -n 6 --device cpu";
    let answer = folder.stdout(&format!("{run} -p hello"));
    assert!(answer.len() > 1);
    fs::write(folder.0.path().join("text"), "\u{feff}hello").unwrap();
    assert_eq!(folder.stdout(&format!("{run} -f text")), answer);
    assert_eq!(folder.stdout(&format!("{run} --raw -p uhello</s>a")).trim(), answer.trim());

    let (code, chat, _) = folder.run(run, "hello\n\nagain\n");
    let history = format!("uhello</s>a{}</s>uagain</s>a", answer.trim_end_matches('\n'));
    let second = folder.stdout(&format!("{run} --raw -p {}", history.replace(' ', "+")));
    assert_eq!((code, chat.replace(' ', "")), (0, (answer + &second).replace(' ', "")));

    let (code, chat, notices) = folder.run(&format!("{run} -c 32"), &"hello\n".repeat(4));
    assert_eq!((code, chat.lines().count()), (0, 4));
    assert!(notices.contains("oldest turn is forgotten"), "{notices}");
}

#[test]
fn a_checkpoint_is_converted_once_and_again_when_it_changes() {
    let folder = Folder::with(&Tiny::named("llama"));
    let checkpoint = folder.0.path().join("checkpoint");
    let golden: Json = serde_json::from_str(include_str!("../../golden/checkpoints.json")).unwrap();
    let case = &golden["cases"]["llama"];
    fs::create_dir(&checkpoint).unwrap();
    let tokenizer = &golden["tokenizers"][case["tokenizer"].as_str().unwrap()];
    fs::write(checkpoint.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    for (name, content) in case["files"].as_object().unwrap() {
        fs::write(checkpoint.join(name), content.to_string()).unwrap();
    }
    let fill_weights_with = |byte: u8| {
        let bytes = vec![byte; 1 << 22];
        let tensors = case["shapes"].as_object().unwrap().iter().map(|(name, shape)| {
            let shape: Vec<usize> = serde_json::from_value(shape.clone()).unwrap();
            let data = &bytes[..2 * shape.iter().product::<usize>()];
            (name, TensorView::new(Dtype::F16, shape, data).unwrap())
        });
        let file = safetensors::serialize(tensors, None).unwrap();
        fs::write(checkpoint.join("model.safetensors"), file).unwrap();
    };
    let converts = || {
        let (code, _, stderr) =
            folder.run("logits checkpoint --tokens 1 -o out.npy --device cpu", "");
        assert_eq!(code, 0, "{stderr}");
        (stderr.contains("converting"), read_npy(&folder.0.path().join("out.npy"))[0] == 0.0)
    };

    fill_weights_with(0);
    assert_eq!([converts(), converts()], [(true, true), (false, true)]);
    fill_weights_with(0x30);
    assert_eq!([converts(), converts()], [(true, false), (false, false)]);
    // Another program, this test, may have another converter.
    convert_cached(&checkpoint, folder.0.path().join("cache/converted"), |_, _| ()).unwrap();
    assert_eq!(converts(), (true, false));
    assert_eq!(fs::read_dir(folder.0.path().join("cache/converted")).unwrap().count(), 1);
    folder.stdout("convert checkpoint -o small --type q8_0");
    assert!(folder.stdout("inspect small").contains("Q8_0"));
}

#[test]
fn bench_runs_each_test_at_each_depth() {
    let folder = Folder::with(&Tiny::named("qwen3moe"));
    let results =
        folder.json("bench model -p 0,9 -n 2 --pg 3,2 -d 0,5 -s 2 -r 2 -o json --device cpu");
    let mut tests = Vec::new();
    for result in results.as_array().unwrap() {
        tests.push(["n_prompt", "n_gen", "n_depth"].map(|key| result[key].as_u64().unwrap()));
        assert!(result["avg_ts"].as_f64().unwrap() > 0.0);
        assert_eq!(result["samples_ts"].as_array().unwrap().len(), 2);
    }
    assert_eq!(tests, [[9, 0, 0], [0, 2, 0], [3, 2, 0], [9, 0, 5], [0, 2, 5], [3, 2, 5]]);
}

#[test]
fn plan_and_profile_describe_a_step() {
    let folder = Folder::with(&Tiny::named("qwen3moe"));
    let plan = |flags: &str| folder.json(&format!("plan model --json --device cpu {flags}"));
    let fused = plan("--tokens 1");
    assert!(fused["dispatches"].as_u64() < plan("--no-fusion")["dispatches"].as_u64());
    assert!(fused["fusions"].as_object().unwrap().keys().any(|rule| rule.starts_with("topk_moe")));
    let cut = plan("--tokens 16 --max-segment-dispatches 3");
    assert!(
        cut["segments"].as_array().unwrap().len() as u64 * 3 >= cut["dispatches"].as_u64().unwrap()
    );
    assert!(folder.stdout("plan model --dot --device cpu").starts_with("digraph"));

    let device = folder.stdout("devices").split(' ').next().unwrap().to_owned();
    let report = folder.stdout(&format!("profile model -d 3 --trace trace --device {device}"));
    let trace: Json =
        serde_json::from_slice(&fs::read(folder.0.path().join("trace")).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().len();
    assert!(events > 0 && report.contains(&format!("{events} dispatches")), "{report}");
}

#[test]
fn a_report_has_the_limits_the_self_check_and_times() {
    let folder = Folder::with(&Tiny::named("llama"));
    let device = folder.stdout("devices").split(' ').next().unwrap().to_owned();
    let report = folder.stdout(&format!("devices --report --device {device}"));
    for part in ["max_shared_bytes: ", "baseline             ok", "peaks: ", "queries=1: "] {
        assert!(report.contains(part), "{part}: {report}");
    }
    let (code, report, _) = folder.run("devices --report --device vulkan:99", "");
    assert!(code == 1 && report.contains("opening FAILED: "), "{report}");
}

#[test]
fn failures_give_1_and_bad_usage_2_with_the_cause() {
    let mut model = Tiny::named("llama");
    model.metadata.insert("tokenizer.ggml.add_bos_token", false);
    let folder = Folder::with(&model);
    fs::write(folder.0.path().join("latin1"), b"caf\xe9").unwrap();
    for (line, expected_code, cause) in [
        ("run model -p abcdefghij -c 8 --device cpu", 1, "more than the context of 8"),
        ("run model -p a --limits memory_bytes=1000 --device cpu", 1, "out of device memory"),
        ("run model -p a --cache-memory 1K --device cpu", 1, "at most 1024 bytes for the cache"),
        ("run model -f latin1", 1, "byte 3 is not UTF-8"),
        ("embed model --lines -p a\n\nb --device cpu", 1, "line 2 has no token"),
        ("run models/missing.gguf -p a --device cpu", 1, "models/missing.gguf"),
        ("run owner/repo -p a", 1, "HF_HUB_OFFLINE"),
        ("logits model --tokens 1,40 -o out.npy --device cpu", 1, "token id 40"),
        ("run model -p a --top-p 2", 2, "top-p is 2"),
        ("run model -p a --device gpu", 2, "cpu or vulkan:N"),
        ("run model --raw", 2, "--prompt"),
        ("bench model --limits fast", 2, "no_coopmat"),
        ("bench model -p 0 -n 0", 2, "no test"),
        ("tokenize model", 2, "-p TEXT"),
    ] {
        let (code, stdout, stderr) = folder.run(line, "");
        assert_eq!((code, &stdout[..]), (expected_code, ""), "{line}: {stderr}");
        assert!(stderr.contains(cause), "{line}: {stderr}");
    }
    assert!(!folder.0.path().join("out.npy").exists());
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let folder = Folder::with(&Tiny::named("llama"));
    for line in ["inspect model", "run model -p a --device cpu"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = folder.command(line).stdout(writer).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn names_from_a_file_cannot_steer_the_terminal() {
    let name = "\u{1b}]0;title\u{7}\nforged";
    let folder = Folder::with(&Tiny::named("llama").set(name, name).tensor(name, &[4], 0.0, 1.0));
    let (code, stdout, stderr) = folder.run("inspect model", "");
    assert!(code == 0 && stdout.contains("token_embd.weight") && stderr.contains("cannot be run"));
    let shown = stdout + &stderr;
    assert!(!shown.contains(['\u{1b}', '\u{7}']) && !shown.contains("\nforged"), "{shown}");
}

#[test]
#[cfg(unix)]
fn ctrl_c_stops_the_answer_and_not_the_chat() {
    use std::io::Read;

    // With no end token, only the signal can end the answer before the context does.
    let mut model = Tiny::named("llama");
    model.metadata.insert("tokenizer.ggml.eos_token_id", -1);
    model.metadata.insert("tokenizer.ggml.token_type", [vec![2, 3], vec![1; 38]].concat());
    let folder = Folder::with(&model);
    let mut chat = folder.command("run model --seed 1 -c 100000 --device cpu").spawn().unwrap();
    let (mut input, output) = (chat.stdin.take().unwrap(), chat.stdout.take().unwrap());
    let mut output = std::io::BufReader::new(output).bytes().map(Result::unwrap);
    for _ in 0..2 {
        input.write_all(b"hello\n").unwrap();
        assert_ne!(output.next().unwrap(), b'\n');
        let interrupt = format!("kill -INT {}", chat.id());
        assert!(Command::new("sh").args(["-c", &interrupt]).status().unwrap().success());
        assert!(output.any(|byte| byte == b'\n'));
    }
    drop(input);
    assert!(chat.wait().unwrap().success());
}

#[test]
fn a_model_that_does_not_fit_the_gpu_runs_anyway_and_says_where() {
    let folder = Folder::with(&Tiny::named("mixtral"));
    let run = "run model --raw -p a -n 3 --temp 0 -b 2 -c 16";
    let gpu =
        format!("--device {} --limits memory_bytes=600000", crate::devices::vulkan().info().id);
    let (code, stdout, stderr) = folder.run(&format!("{run} {gpu}"), "");
    assert_eq!((code, stdout), (0, folder.stdout(&format!("{run} --device cpu"))), "{stderr}");
    assert!(stderr.contains("a part runs on the CPU"), "{stderr}");
    assert!(stderr.contains("the experts of 2 layer(s) are on the CPU"), "{stderr}");
}

#[test]
fn run_says_how_many_drafts_were_accepted() {
    let folder = Folder::with(&Tiny::named("llama"));
    let run = "run model --raw -p abc -n 9 --seed 5 --device cpu";
    let flags = "--draft model --max-drafts 3 --always-draft --no-lookup";
    let (code, stdout, stderr) = folder.run(&format!("{run} {flags}"), "");
    assert_eq!((code, stdout), (0, folder.stdout(&format!("{run} --max-drafts 0"))), "{stderr}");
    assert!(stderr.contains("drafts: 6 of 6 tokens accepted (100%)"), "{stderr}");
}
