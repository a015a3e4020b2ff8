//! Converts the tiny checkpoints of `golden/checkpoints.py`. Its golden file describes the GGUF
//! files from which llama.cpp got the same ids and logits as transformers.

mod definitions;
pub mod encoders;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value as Json, json};
use tempfile::TempDir;
use vkgraph::convert::{FileType, check_config, convert};
use vkgraph::gguf::{Gguf, Metadata, Value};
use vkgraph::{DType, Result};

static GOLDEN: LazyLock<Json> =
    LazyLock::new(|| serde_json::from_str(include_str!("../golden/checkpoints.json")).unwrap());

fn splitmix(index: usize) -> u64 {
    let z = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

fn digest(words: impl Iterator<Item = u64>) -> String {
    let terms = words.enumerate().map(|(i, word)| word.wrapping_mul(splitmix(i) | 1));
    format!("{:016x}", terms.fold(0, u64::wrapping_add))
}

type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

fn seeded(shapes: BTreeMap<String, Vec<usize>>) -> Tensors {
    let mut stream = (0..).map(|i| f32::from(splitmix(i) as i8) / 512.0);
    let tensor = |(name, shape): (String, Vec<usize>)| {
        let is_gain = ["weight", "scale", "scalar"].iter().any(|end| name.ends_with(end));
        let centre = f32::from(shape.len() == 1 && is_gain);
        let values = stream.by_ref().take(shape.iter().product()).map(|value| value + centre);
        (name, (shape, values.collect()))
    };
    shapes.into_iter().map(tensor).collect()
}

/// A checkpoint that a test can change before it is saved and converted.
struct Checkpoint {
    name: &'static str,
    /// JSON files by their paths.
    files: Json,
    tensors: Tensors,
    shards: usize,
    root: TempDir,
}

impl Checkpoint {
    fn new(name: &'static str) -> Self {
        let case = &GOLDEN["cases"][name];
        let mut tokenizer = GOLDEN["tokenizers"][case["tokenizer"].as_str().unwrap()].clone();
        for (pointer, value) in case["tokenizer_changes"].as_object().unwrap() {
            *tokenizer.pointer_mut(pointer).unwrap() = value.clone();
        }
        let mut files = case["files"].clone();
        files["tokenizer.json"] = tokenizer;
        let tensors = seeded(serde_json::from_value(case["shapes"].clone()).unwrap());
        Self { name, files, tensors, shards: 1, root: tempfile::tempdir().unwrap() }
    }

    fn with(mut self, key: &str, value: Json) -> Self {
        self.files["config.json"][key] = value;
        self
    }

    fn without(mut self, key: &str) -> Self {
        self.files["config.json"].as_object_mut().unwrap().remove(key).unwrap();
        self
    }

    fn folder(&self) -> PathBuf {
        self.root.path().join(self.name)
    }

    fn out(&self) -> PathBuf {
        self.root.path().join("out.gguf")
    }

    fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        let path = self.folder().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn save(&self) {
        for (path, value) in self.files.as_object().unwrap() {
            self.write(path, value.to_string());
        }
        let mut index = json!({});
        for shard in 0..self.shards {
            let file = if self.shards == 1 { "model.safetensors" } else { &shard.to_string() };
            let tensors = self.tensors.iter().skip(shard).step_by(self.shards);
            let views = tensors.map(|(name, (shape, values))| {
                index["weight_map"][name] = file.into();
                let data = bytemuck::cast_slice(values);
                (name, TensorView::new(Dtype::F32, shape.clone(), data).unwrap())
            });
            self.write(file, safetensors::serialize(views, None).unwrap());
        }
        if self.shards > 1 {
            self.write("model.safetensors.index.json", index.to_string());
        }
    }

    fn convert(&self, file_type: FileType) -> Result<Gguf> {
        self.save();
        let mut last = (0, 0);
        convert(self.folder(), self.out(), file_type, |done, total| last = (done, total))?;
        let file = Gguf::open(self.out())?;
        let total = file.tensors().iter().map(|tensor| tensor.bytes() as u64).sum();
        assert_eq!(last, (total, total));
        Ok(file)
    }

    #[track_caller]
    fn assert_golden(&self) {
        let (file, name) = (self.convert(FileType::F32).unwrap(), self.name);
        let golden = &GOLDEN["cases"][name]["converted"];
        let keys = golden["keys"].as_object().unwrap();
        for (key, expected) in keys {
            assert!(
                agrees(file.metadata(), key, expected).unwrap(),
                "{name}: {key} is not {expected}"
            );
        }
        assert_eq!(file.metadata().iter().len(), keys.len(), "{name}");
        assert_eq!(digest_of_tensors(&file), golden["tensors"], "{name}");
    }

    #[track_caller]
    fn assert_refused(&self, expected: &str) {
        let message = self.convert(FileType::F16).expect_err(expected).to_string();
        assert!(message.contains(expected), "{message:?} lacks {expected:?}");
    }
}

fn agrees(metadata: &Metadata, key: &str, expected: &Json) -> Result<bool> {
    Ok(match metadata.get(key) {
        Some(Value::Array(_)) => {
            let items = metadata.required::<Vec<String>>(key).or_else(|_| {
                let flags = metadata.required::<Vec<bool>>(key);
                let numbers = flags.map(|flags| flags.into_iter().map(f64::from).collect());
                let numbers = numbers.or_else(|_| metadata.required::<Vec<f64>>(key));
                numbers.map(|numbers| numbers.iter().map(|&n| (n as i64).to_string()).collect())
            })?;
            *expected == digest(items.join("\n").bytes().map(u64::from))
        }
        Some(Value::String(text)) => expected == text,
        Some(Value::Bool(flag)) => expected == flag,
        _ => {
            let expected = expected.as_f64().unwrap();
            (metadata.required::<f64>(key)? - expected).abs() <= 1e-6 * expected
        }
    })
}

fn values(file: &Gguf, name: &str) -> Vec<f32> {
    file.info(name).unwrap().dtype.decode(file.data(name).unwrap()).unwrap()
}

fn digest_of_tensors(file: &Gguf) -> String {
    let mut tensors = file.tensors().to_vec();
    tensors.sort_by(|a, b| a.name.cmp(&b.name));
    digest(tensors.iter().flat_map(|tensor| {
        let name = tensor.name.bytes().map(u64::from);
        let bits = values(file, &tensor.name).into_iter().map(|value| value.to_bits() >> 8);
        name.chain(tensor.shape.iter().map(|&extent| extent as u64)).chain(bits.map(u64::from))
    }))
}

#[test]
fn every_architecture_gives_the_file_that_llama_cpp_ran() {
    let cases = GOLDEN["cases"].as_object().unwrap();
    assert_eq!(cases.len(), 22);
    cases.keys().for_each(|name| Checkpoint::new(name).assert_golden());
}

#[test]
fn a_converted_mtp_layer_is_kept() {
    for name in ["qwen35", "qwen35moe", "qwen3next"] {
        let file = Checkpoint::new(name).convert(FileType::F16).unwrap();
        file.info("blk.2.nextn.eh_proj.weight").unwrap();
        vkgraph::llm::Model::from_gguf(file).unwrap();
    }
}

#[test]
fn shards_give_the_same_file() {
    Checkpoint { shards: 3, ..Checkpoint::new("mixtral") }.assert_golden();
}

#[test]
fn counts_with_a_decimal_point_give_the_same_file() {
    Checkpoint::new("llama").with("max_position_embeddings", json!(256.0)).assert_golden();
}

#[test]
fn byte_order_marks_give_the_same_file() {
    let checkpoint = Checkpoint { shards: 2, ..Checkpoint::new("bert") };
    checkpoint.convert(FileType::F32).unwrap();
    let plain = fs::read(checkpoint.out()).unwrap();
    let settings = checkpoint.files.as_object().unwrap().keys().map(String::as_str);
    for path in settings.chain(["model.safetensors.index.json"]) {
        let text = fs::read_to_string(checkpoint.folder().join(path)).unwrap();
        checkpoint.write(path, format!("\u{feff}{text}"));
    }
    convert(checkpoint.folder(), checkpoint.out(), FileType::F32, |_, _| ()).unwrap();
    assert!(fs::read(checkpoint.out()).unwrap() == plain);
}

#[test]
fn settings_as_transformers_4_wrote_them_give_the_same_file() {
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    });
    let llama = Checkpoint::new("llama3").without("rope_parameters").without("head_dim");
    llama.with("rope_theta", json!(500)).with("rope_scaling", scaling).assert_golden();

    (Checkpoint::new("gemma3").without("rope_parameters").without("layer_types"))
        .with("rope_theta", json!(1e5))
        .with("rope_local_base_freq", json!(100))
        .with("rope_scaling", json!({"type": "linear", "factor": 8}))
        .with("sliding_window_pattern", json!(6))
        .assert_golden();

    let qwen = Checkpoint::new("qwen3moe").without("num_local_experts");
    qwen.with("num_experts", json!(4)).assert_golden();

    (Checkpoint::new("gemma4-moe").without("per_layer_config"))
        .with("global_head_dim", json!(32))
        .with("num_global_key_value_heads", json!(1))
        .assert_golden();
}

#[test]
fn other_names_and_layouts_of_tensors_give_the_same_file() {
    let mut bert = Checkpoint::new("bert");
    let old_name = |name: &str| format!("bert.{}", name.replace("Norm.weight", "Norm.gamma"));
    bert.tensors = bert.tensors.into_iter().map(|(name, data)| (old_name(&name), data)).collect();
    bert.assert_golden();

    let mut tied = Checkpoint::new("llama-yarn");
    let table = tied.tensors["model.embed_tokens.weight"].clone();
    tied.tensors.insert("lm_head.weight".to_owned(), table);
    tied.assert_golden();

    let mut merged = Checkpoint::new("qwen3moe");
    for layer in 0..2 {
        let experts = format!("model.layers.{layer}.mlp.experts");
        let layouts =
            [("gate_up", &["gate", "up"][..], [4, 64, 64]), ("down", &["down"], [4, 64, 32])];
        for (name, parts, shape) in layouts {
            let parts = (0..4).flat_map(|n| parts.iter().map(move |part| format!("{n}.{part}")));
            let take = |part| merged.tensors.remove(&format!("{experts}.{part}_proj.weight"));
            let values = parts.map(take).flat_map(|tensor| tensor.unwrap().1).collect();
            merged.tensors.insert(format!("{experts}.{name}_proj"), (shape.to_vec(), values));
        }
    }
    merged.assert_golden();
}

#[test]
fn every_file_type_is_close_to_the_checkpoint_and_falls_back_on_short_rows() {
    use DType::*;

    let mut wide = Checkpoint::new("qwen2").with("intermediate_size", json!(256));
    let widen = |shape: &[usize]| shape.iter().map(|&n| if n == 96 { 256 } else { n }).collect();
    wide.tensors =
        seeded(wide.tensors.iter().map(|(name, t)| (name.clone(), widen(&t.0))).collect());
    let exact = wide.convert(FileType::F32).unwrap();
    let exact: Vec<_> =
        exact.tensors().iter().map(|t| (t.name.clone(), values(&exact, &t.name))).collect();

    let names = ["blk.0.ffn_down", "blk.1.ffn_down", "blk.0.ffn_up", "output"];
    for (file_type, bits, dtypes) in [
        ("f16", 11, [F16; 4]),
        ("bf16", 8, [BF16; 4]),
        ("q8_0", 8, [Q8_0; 4]),
        ("q6_k", 6, [Q6_K, Q6_K, Q8_0, Q8_0]),
        ("q5_k_m", 5, [Q5_K, Q6_K, Q5_1, Q8_0]),
        ("q4_k_m", 4, [Q4_K, Q6_K, Q5_0, Q8_0]),
        ("q4_0", 4, [Q4_0, Q4_0, Q4_0, Q8_0]),
    ] {
        let file = wide.convert(file_type.parse().unwrap()).unwrap();
        assert_eq!(names.map(|name| file.info(&format!("{name}.weight")).unwrap().dtype), dtypes);
        assert_eq!(file.info("blk.0.attn_q.bias").unwrap().dtype, F32);
        // The weights span half a unit, and none may be off by more than one step.
        let step = 0.5 / (1 << bits) as f32;
        for (name, exact) in &exact {
            let close = values(&file, name).iter().zip(exact).all(|(a, b)| (a - b).abs() <= step);
            assert!(close, "{name} as {file_type}");
        }
    }
}

#[test]
fn special_tokens_and_templates_come_from_the_files_beside_the_tokenizer() {
    let mut checkpoint = Checkpoint::new("llama3");
    checkpoint.files["generation_config.json"] = json!({"eos_token_id": [7, 2, 9, -1]});
    checkpoint.files["tokenizer_config.json"] = json!({
        "eos_token": {"content": "<eot>"},
        "add_bos_token": true,
        "chat_template": [{"name": "default", "template": "A"}, {"name": "tools", "template": "B"}],
    });
    let metadata = checkpoint.convert(FileType::F16).unwrap().metadata().clone();
    let id = |role| metadata.required::<u32>(&format!("tokenizer.ggml.{role}_token_id")).unwrap();
    assert_eq!(["eos", "eot", "eom"].map(id), [3, 2, 7]);
    assert_eq!(
        metadata.required::<Vec<u32>>("tokenizer.ggml.eos_token_ids").unwrap(),
        [3, 2, 7, 9]
    );
    assert_eq!(metadata.get("tokenizer.ggml.add_bos_token"), Some(&true.into()));
    assert_eq!(metadata.get("tokenizer.chat_template"), Some(&"A".into()));
    assert_eq!(metadata.get("tokenizer.chat_template.tools"), Some(&"B".into()));

    assert_eq!(metadata.get("tokenizer.chat_templates"), Some(&vec!["tools"].into()));

    checkpoint.write("chat_template.jinja", "\u{feff}C\n");
    checkpoint.write("additional_chat_templates/tool-use.jinja", "D");
    let metadata = checkpoint.convert(FileType::F16).unwrap().metadata().clone();
    assert_eq!(metadata.get("tokenizer.chat_template"), Some(&"C\n".into()));
    assert_eq!(metadata.get("tokenizer.chat_template.tool_use"), Some(&"D".into()));
    assert_eq!(metadata.get("tokenizer.chat_templates"), Some(&vec!["tool_use"].into()));
}

#[test]
fn sampling_settings_have_the_keys_and_types_that_llama_cpp_reads() {
    let mut checkpoint = Checkpoint::new("llama3");
    checkpoint.files["generation_config.json"] = json!({
        "temperature": 0.6, "top_k": 20, "top_p": 1, "min_p": null, "repetition_penalty": 1.05,
        "suppress_tokens": [5, 6],
    });
    let metadata = checkpoint.convert(FileType::F16).unwrap().metadata().clone();
    let sampling = metadata.iter().filter(|(key, _)| key.starts_with("general.sampling."));
    let expected = [
        ("general.sampling.temp", &Value::F32(0.6)),
        ("general.sampling.top_p", &Value::F32(1.0)),
        ("general.sampling.penalty_repeat", &Value::F32(1.05)),
        ("general.sampling.top_k", &Value::I32(20)),
    ];
    assert_eq!(Vec::from_iter(sampling), expected);
    assert_eq!(metadata.get("tokenizer.ggml.suppress_tokens"), Some(&vec![5, 6].into()));

    checkpoint.files["generation_config.json"]["do_sample"] = json!(false);
    let file = checkpoint.convert(FileType::F16).unwrap();
    assert_eq!(file.metadata().get("general.sampling.temp"), Some(&Value::F32(0.0)));
    checkpoint.files["generation_config.json"]["top_k"] = json!("many");
    checkpoint.assert_refused(r#""top_k" is wrong"#);
}

#[test]
fn a_setting_that_would_be_ignored_or_contradicts_the_tensors_is_named() {
    let rope = "rope_parameters";
    for (name, key, value, expected) in [
        ("llama", "model_type", json!("t5"), r#""model_type" is "t5""#),
        ("llama", "clip_qkv", json!(8), r#""clip_qkv" is a setting"#),
        ("llama", "quantization_config", json!({}), "already quantized"),
        ("llama", "hidden_act", json!("relu"), r#""hidden_act" is "relu""#),
        ("llama", "hidden_size", json!("64"), r#""hidden_size" is wrong"#),
        ("llama", "num_attention_heads", json!(0), r#""num_attention_heads" is 0"#),
        ("llama", "num_key_value_heads", json!(4), "(32, 64), but config.json implies (64, 64)"),
        ("llama", "num_hidden_layers", json!(1 << 26), r#"no tensor named "layers.2.input"#),
        (
            "llama",
            "num_hidden_layers",
            json!(1),
            r#""model.layers.1.input_layernorm.weight" has no"#,
        ),
        ("llama", "mlp_bias", json!(false), r#"_proj.bias" has no place"#),
        ("llama", rope, json!({"rope_type": "dynamic"}), r#"rope_type" is "dynamic""#),
        ("llama", rope, json!({"rope_type": "yarn", "mscale": 2}), r#""rope_parameters.mscale""#),
        ("llama", rope, json!({"rope_type": "yarn", "beta_fast": 8}), r#"beta_fast" is 8"#),
        ("llama", "partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
        ("llama-yarn", "tie_word_embeddings", json!(false), "lm_head.weight"),
        ("mixtral", "num_experts_per_tok", json!(5), "num_experts_per_tok"),
        ("qwen2", "use_sliding_window", json!(true), "use_sliding_window"),
        ("qwen3moe", "norm_topk_prob", json!(false), "norm_topk_prob"),
        ("gemma2", "query_pre_attn_scalar", json!(144), "query_pre_attn_scalar"),
        ("gemma4", "use_bidirectional_attention", json!("all"), "use_bidirectional_attention"),
        ("qwen35", "attn_output_gate", json!(false), "attn_output_gate"),
        ("qwen3next", "linear_num_key_heads", json!(4), "linear_num_key_heads"),
        ("gemma3", "attn_logit_softcapping", json!(50), "attn_logit_softcapping"),
    ] {
        Checkpoint::new(name).with(key, value).assert_refused(expected);
    }
}

#[test]
fn settings_are_checked_without_any_other_file() {
    let check = |checkpoint: Checkpoint| {
        checkpoint.write("config.json", checkpoint.files["config.json"].to_string());
        check_config(checkpoint.folder().join("config.json"))
    };
    for name in GOLDEN["cases"].as_object().unwrap().keys() {
        check(Checkpoint::new(name)).unwrap();
    }
    for (key, value) in [
        ("model_type", json!("t5")),
        ("quantization_config", json!({})),
        ("clip_qkv", json!(8)),
        ("hidden_act", json!("relu")),
        ("rope_parameters", json!({"rope_type": "dynamic"})),
    ] {
        let refusal = check(Checkpoint::new("mixtral").with(key, value)).unwrap_err().to_string();
        assert!(refusal.contains(key), "{refusal}");
    }
}

#[test]
fn a_tokenizer_that_gguf_cannot_express_is_refused() {
    for (name, pointer, value, expected) in [
        ("llama3", "/pre_tokenizer/pretokenizers/0/pattern/Regex", json!("x+"), "split x+"),
        ("gpt2", "/pre_tokenizer/add_prefix_space", json!(true), "add_prefix_space"),
        ("bert", "/normalizer/clean_text", json!(false), "clean_text"),
        ("llama", "/model/vocab", json!(["a"]), "no map or list of tokens"),
        ("llama", "/model/vocab/<s>", json!(384), "vocab_size is 384"),
        ("llama", "/model/vocab/<s>", json!(0), "two tokens have the id 0"),
    ] {
        let mut checkpoint = Checkpoint::new(name);
        *checkpoint.files["tokenizer.json"].pointer_mut(pointer).unwrap() = value;
        checkpoint.assert_refused(expected);
    }
}

#[test]
fn a_bad_weight_stops_the_conversion_and_leaves_the_old_file() {
    let mut checkpoint = Checkpoint::new("llama");
    fs::write(checkpoint.out(), "old").unwrap();
    for (value, expected) in [(f32::NAN, "holds NaN"), (1e5, "too large for F16")] {
        checkpoint.tensors.get_mut("lm_head.weight").unwrap().1[100] = value;
        checkpoint.assert_refused(expected);
        assert_eq!(fs::read(checkpoint.out()).unwrap(), b"old");
        assert_eq!(fs::read_dir(checkpoint.root.path()).unwrap().count(), 2);
    }
    assert_eq!(values(&checkpoint.convert(FileType::BF16).unwrap(), "output.weight")[100], 99840.0);
}

#[test]
fn a_bad_weight_is_also_noticed_in_a_tensor_that_is_rearranged() {
    let mut checkpoint = Checkpoint::new("qwen35");
    let mut tensors = checkpoint.tensors.iter_mut();
    tensors.find(|(name, _)| name.ends_with("dt_bias")).unwrap().1.1[0] = f32::NAN;
    checkpoint.assert_refused(r#""blk.0.ssm_dt.bias" holds NaN"#);
}

#[test]
#[cfg(all(unix, feature = "cli"))]
fn a_full_disk_or_a_kill_leaves_the_old_file_whole() {
    use crate::process::{Cut, cut_short};

    let checkpoint = Checkpoint::new("llama");
    checkpoint.save();
    fs::write(checkpoint.out(), "old").unwrap();
    for cut in [Cut::Kill, Cut::FullDisk] {
        cut_short(cut, |vkgraph| {
            vkgraph.arg("convert").arg(checkpoint.folder()).arg("-o").arg(checkpoint.out());
        });
        assert_eq!(fs::read(checkpoint.out()).unwrap(), b"old");
    }
    assert_eq!(fs::read_dir(checkpoint.root.path()).unwrap().count(), 2);
}

#[test]
fn fuzzed_settings_are_converted_or_refused() {
    let names = Vec::from_iter(GOLDEN["cases"].as_object().unwrap().keys().map(String::as_str));
    crate::fuzz::fuzz(30, |random, _| {
        let mut checkpoint = Checkpoint::new(random.pick(&names));
        for _ in 0..=random.below(2) {
            let files = &mut checkpoint.files;
            let json = if random.one_in(2) { &mut files["config.json"] } else { files };
            crate::fuzz::readers::mutate_json(random, json);
        }
        // The mutations are for the files' contents, not for their names.
        let Some(files) = checkpoint.files.as_object_mut() else { return Ok(()) };
        files.retain(|name, _| name.ends_with(".json"));
        checkpoint.convert(FileType::F16).map(drop)
    });
}
