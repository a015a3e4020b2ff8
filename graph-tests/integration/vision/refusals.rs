//! `mmproj` files that differ from the golden ones.

use vkgraph::gguf::{Gguf, Metadata, Value, Writer};
use vkgraph::llm::Projector;
use vkgraph::{DType, TensorInfo};

use super::{Case, golden};
use crate::chat::script::Script;
use crate::devices::cpu;

type Tensors = Vec<(TensorInfo, Vec<u8>)>;

fn changed(
    name: &'static str,
    change: impl FnOnce(&mut Metadata, &mut Tensors),
) -> Result<Case, String> {
    let file = Gguf::open(golden(name).join("mmproj.gguf")).unwrap();
    let tensors =
        file.tensors().iter().map(|it| (it.clone(), file.data(&it.name).unwrap().to_vec()));
    let (mut metadata, mut tensors) = (file.metadata().clone(), tensors.collect());
    change(&mut metadata, &mut tensors);

    let folder = tempfile::tempdir().unwrap();
    let (path, infos) =
        (folder.path().join("p"), Vec::from_iter(tensors.iter().map(|it| it.0.clone())));
    let mut writer = Writer::create(&path, &metadata, &infos).unwrap();
    tensors.iter().for_each(|(_, data)| writer.write(data).unwrap());
    writer.finish().unwrap();
    let case = Case::new(name);
    let projector = Projector::open(path, &case.model).map_err(|error| error.to_string())?;
    Ok(Case { projector, ..case })
}

fn extra(name: &str) -> (TensorInfo, Vec<u8>) {
    (TensorInfo::new(name, DType::F32, [1]), vec![0; 4])
}

#[test]
fn a_key_that_is_wrong_or_would_be_ignored_is_named() {
    let keys: [(_, _, Value); 8] = [
        ("gemma3", "clip.projector_type", "pixtral".into()),
        ("gemma3", "clip.use_gelu", false.into()),
        ("gemma3", "clip.vision.feature_layer", vec![1_i32].into()),
        ("gemma3", "clip.vision.image_std", vec![1.0_f32, 0.0, 1.0].into()),
        ("gemma3", "clip.vision.image_size", 20_u32.into()),
        ("idefics3", "clip.vision.preproc_image_size", 100_000_u32.into()),
        ("qwen35", "clip.vision.n_wa_pattern", 8_u32.into()),
        ("qwen35", "clip.vision.spatial_merge_size", 1000_u32.into()),
    ];
    for (name, key, value) in keys {
        let error = changed(name, |metadata, _| _ = metadata.insert(key, value)).err().unwrap();
        assert!(error.contains(key), "{error}");
    }
}

#[test]
fn no_size_makes_it_panic() {
    for name in ["idefics3", "qwen3vl", "gemma4-small"] {
        for key in "block_count embedding_length attention.head_count patch_size".split(' ') {
            for value in [0_u32, 7, 100, 1 << 20] {
                let set = |it: &mut Metadata, _: &mut _| {
                    _ = it.insert(format!("clip.vision.{key}"), value)
                };
                assert!(changed(name, set).is_err(), "{name}: {key} of {value}");
            }
        }
    }
}

#[test]
fn a_tensor_that_is_missing_or_would_be_ignored_is_named() {
    let error = changed("gemma3", |_, tensors| tensors.push(extra("v.class_embd"))).err().unwrap();
    assert!(error.contains("\"v.class_embd\" has no place"), "{error}");
    let without = |_: &mut _, all: &mut Tensors| all.retain(|it| it.0.name != "v.post_ln.weight");
    assert!(changed("gemma3", without).err().unwrap().contains("\"v.post_ln.weight\" is missing"));
}

#[test]
fn an_encoder_of_sound_is_passed_over() {
    let case = changed("gemma3", |metadata, tensors| {
        metadata.insert("clip.audio.block_count", 1_u32);
        tensors.extend(["a.blk.0.ln1.weight", "mm.a.input_projection.weight"].map(extra));
    });
    case.unwrap().assert_vectors(&cpu(), 2e-4);
}

#[test]
fn older_files_have_up_and_down_swapped() {
    let case = changed("idefics3", |_, tensors| {
        for (TensorInfo { name, .. }, _) in tensors {
            *name = name.replace("_up", "_*").replace("_down", "_up").replace("_*", "_down");
        }
    });
    case.unwrap().assert_vectors(&cpu(), 2e-4);
}

#[test]
fn the_projector_must_be_the_models() {
    let model = Script::new(&[], &["a"]).open();
    for (file, words) in [("mmproj", "for a model of width 16"), ("model", "and no projector")] {
        let error = Projector::open(golden(&format!("gemma3/{file}.gguf")), &model).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn more_tokens_than_the_projector_has_positions_for_are_refused() {
    let projector = Case::new("gemma4-small").projector.with_max_tokens(73).unwrap();
    let error = vkgraph::llm::ImageEncoder::new(&projector, &cpu()).unwrap_err().to_string();
    assert!(error.contains("at most 72 tokens"), "{error}");
}
