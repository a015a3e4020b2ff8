//! The files that `convert` makes of checkpoints with a vision tower.

use std::fs;

use serde_json::{Value as Json, json};
use vkgraph::convert::{FileType, check_config, convert, convert_projector};
use vkgraph::gguf::Gguf;

use super::{CASES, Case, golden};
use crate::devices::cpu;

#[test]
fn a_projector_has_the_tensors_and_the_keys_that_llama_cpp_writes() {
    let folder = tempfile::tempdir().unwrap();
    for name in CASES {
        let out = folder.path().join(name);
        convert_projector(golden(name), &out, FileType::F32, |_, _| ()).unwrap();
        let [ours, theirs] =
            [&out, &golden(name).join("mmproj.gguf")].map(|it| Gguf::open(it).unwrap());
        assert_eq!(ours.tensors().len(), theirs.tensors().len(), "{name}");
        for info in theirs.tensors() {
            let [a, b] = [&ours, &theirs].map(|file| {
                let found = file.info(&info.name).unwrap();
                (&found.shape, found.dtype.decode(file.data(&info.name).unwrap()).unwrap())
            });
            assert!(a == b, "{name}: {info}");
        }
        for (key, value) in theirs.metadata().iter().filter(|it| it.0.starts_with("clip.")) {
            assert_eq!(ours.metadata().get(key), Some(value), "{name}: {key}");
        }
        // llama.cpp leaves out the limits on pixels.
        let case = Case::with(name, &golden(name).join("model.gguf"), &out);
        assert_eq!(case.prompt(), Case::new(name).prompt());
    }
}

#[test]
fn a_whole_checkpoint_gives_transformers_answers() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["idefics3", "gemma3", "qwen3vl", "qwen3vlmoe"] {
        let [model, whole, halved] =
            ["m", "w", "h"].map(|it| folder.path().join(format!("{name}{it}")));
        check_config(golden(name).join("config.json")).unwrap();
        convert(golden(name), &model, FileType::F32, |_, _| ()).unwrap();
        convert_projector(golden(name), &whole, FileType::F32, |_, _| ()).unwrap();
        Case::with(name, &model, &whole).assert_answers();
        // This gives F16, and so keys and values are rounded too.
        convert_projector(golden(name), &halved, FileType::Q4_0, |_, _| ()).unwrap();
        Case::with(name, &model, &halved).assert_vectors(&cpu(), 0.02);
    }
}

#[test]
fn a_setting_that_the_file_cannot_hold_is_refused_by_name() {
    const PROCESSOR: &str = "preprocessor_config.json";
    for (name, file, section, key, value) in [
        ("gemma3", PROCESSOR, "", "do_pan_and_scan", json!(true)),
        ("gemma3", "config.json", "", "mm_tokens_per_image", json!(16)),
        ("idefics3", PROCESSOR, "", "resample", json!(3)),
        ("idefics3", "config.json", "/vision_config", "hidden_act", json!("relu")),
        ("qwen3vl", "config.json", "/vision_config", "window_size", json!(112)),
        ("gemma4-small", "config.json", "/vision_config/rope_parameters", "rope_theta", json!(9)),
        ("qwen35", "config.json", "", "model_type", json!("llava")),
    ] {
        let folder = tempfile::tempdir().unwrap();
        for file in ["config.json", PROCESSOR, "model.safetensors"] {
            fs::copy(golden(name).join(file), folder.path().join(file)).unwrap();
        }
        let (path, out) = (folder.path().join(file), folder.path().join("out"));
        let mut settings: Json = fs::read_to_string(&path).unwrap().parse().unwrap();
        settings.pointer_mut(section).unwrap()[key] = value;
        fs::write(path, settings.to_string()).unwrap();
        let error = convert_projector(folder.path(), &out, FileType::F16, |_, _| ()).unwrap_err();
        assert!(error.to_string().contains(key) && !out.exists(), "{error}");
    }
}
