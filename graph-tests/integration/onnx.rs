//! ONNX models. `graph-tests/onnx/small_models.py` wrote them, with onnxruntime's answers.

use std::fs;
use std::path::{Path, PathBuf};

use vkgraph::onnx::{Model, Session, operators};
use vkgraph::{DType, Error, TensorInfo};

use crate::devices::{both, cpu};

pub fn golden(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("graph-tests/golden/onnx").join(name)
}

fn open(name: &str) -> vkgraph::Result<Model> {
    Model::open(golden(&format!("{name}.onnx")))
}

/// For the models from `x` to `y`.
fn run(session: &mut Session, x: &[f32]) -> vkgraph::Result<Vec<f32>> {
    session.set("x", [x.len()], x)?;
    session.compute()?;
    session.get("y")
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: vkgraph::Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[cfg(feature = "cli")]
#[test]
fn models_give_onnxruntimes_answers() {
    use crate::conformance::{backend_ops, vulkan_id};

    for device in ["cpu", &vulkan_id()] {
        let folder = golden("");
        let (_, stdout, stderr) =
            backend_ops(&["onnx", folder.to_str().unwrap(), "--device", device]);
        assert!(stdout.ends_with("13 right, 0 refused, 0 wrong\n"), "{stdout}{stderr}");
    }
}

fn set_tokens(session: &mut Session, tokens: usize) {
    session.set("x", [1, tokens, 32], &vec![0.5_f32; tokens * 32]).unwrap();
    session.set("mask", [1, 1, 1, tokens], &vec![0.0_f32; tokens]).unwrap();
}

#[test]
fn spelled_out_ops_are_fused_and_shapes_cost_no_dispatch() {
    let mut session = open("patterns").unwrap().load(&cpu()).unwrap();
    set_tokens(&mut session, 5);
    let [plan] = &session.plans().unwrap()[..] else { panic!("there are several stages") };
    let text = plan.to_string();
    for op in ["rms_norm", "rope", "attention", "rows/norm", "geluerf"] {
        assert!(text.contains(op), "{op} is not in {text}");
    }
    assert_eq!(plan.dispatches(), 5, "{text}");
}

#[test]
fn the_samples_of_a_deformable_attention_are_summed_as_they_lie() {
    let mut session = open("deformable").unwrap().load(&cpu()).unwrap();
    for (name, shape) in [
        ("fine", &[2, 3, 4, 5][..]),
        ("coarse", &[2, 3, 2, 3]),
        ("grids", &[2, 2, 6, 3, 2]),
        ("weights", &[2, 1, 6, 6]),
    ] {
        session.set(name, shape, &vec![0.5_f32; shape.iter().product()]).unwrap();
    }
    let text = session.plans().unwrap()[0].to_string();
    assert!(text.contains("deformable.rs"), "{text}");
}

#[test]
fn an_exported_atan2_is_pytorchs_on_the_real_axis() {
    let mut session = open("unanswered/atan2").unwrap().load(&cpu()).unwrap();
    assert_eq!(run(&mut session, &[-2.0, 0.0, 2.0]).unwrap(), [std::f32::consts::PI, 0.0, 0.0]);
}

#[test]
fn plans_are_kept_by_shape_up_to_a_limit() {
    let mut session = open("patterns").unwrap().load(&cpu()).unwrap();
    for (tokens, built) in [(3, 1), (4, 2), (3, 2), (4, 2)] {
        set_tokens(&mut session, tokens);
        session.compute().unwrap();
        assert_eq!(session.output("y").unwrap(), TensorInfo::new("y", DType::F32, [1, tokens, 32]));
        assert_eq!(session.stages_built(), built);
    }

    let mut session = open("unanswered/lookup").unwrap().load(&cpu()).unwrap();
    for len in (1..=300).chain([300, 1]) {
        assert_eq!(run(&mut session, &vec![2.0; len]).unwrap(), vec![3.0; len]);
    }
    assert_eq!(session.stages_built(), 301);
}

#[test]
fn new_data_of_the_same_sizes_needs_no_new_stage() {
    let mut session = open("sizes_from_data").unwrap().load(&cpu()).unwrap();
    session.set("bound", [], &[0.0_f32]).unwrap();
    for (first, rows) in [([1.0, -1.0], 0), ([-2.0, 2.0], 1)] {
        let x: [[f32; 4]; 2] = first.map(|it| [it; 4]);
        session.set("x", [2, 4], x.as_flattened()).unwrap();
        session.compute().unwrap();
        assert_eq!(session.get::<f32>("y").unwrap(), x[rows].map(f32::tanh));
        assert_eq!((session.stages_built(), session.read_backs()), (2, 1));
    }
}

#[test]
fn an_index_outside_its_axis_fails_one_run() {
    for device in both() {
        let mut session = open("unanswered/lookup").unwrap().load(&device).unwrap();
        for outside in [3.0, -4.0, 1e12] {
            assert_says(run(&mut session, &[0.0, outside]), "is past the end");
            assert!(matches!(session.get::<f32>("y"), Err(Error::NoValues { .. })));
            assert_eq!(run(&mut session, &[-1.0, -3.0]).unwrap(), [3.0, 1.0]);
        }
    }
}

#[test]
fn random_numbers_are_new_in_each_node_and_run_and_follow_the_seed() {
    let mut session = open("unanswered/noise").unwrap().load(&cpu()).unwrap();
    let [first, second] = [(); 2].map(|()| run(&mut session, &[0.0; 4000]).unwrap());
    // The difference of two independent normal numbers.
    let variance = first.iter().map(|x| x * x).sum::<f32>() / 4000.0;
    assert!((variance - 2.0).abs() < 0.2 && first != second, "{variance}");
    session.seed(0);
    assert_eq!(run(&mut session, &[0.0; 4000]).unwrap(), first);
}

#[test]
fn opening_lists_all_that_is_not_supported() {
    let outcome = open("unanswered/unsupported");
    assert!(matches!(outcome, Err(Error::Unsupported(_))));
    assert_says(outcome, "does not support: Det, own.Magic, the attribute slope of Relu");
}

#[test]
fn faulty_models_get_errors_that_name_the_cause() {
    assert_says(open("unanswered/cycle"), "depends on a cycle");
    assert_says(open("unanswered/recursive"), "nest more than 32 deep");
    for (name, words) in [("mismatch", "Add \"y\": "), ("endless", "more than 16384 iterations")] {
        let mut session = open(&format!("unanswered/{name}")).unwrap().load(&cpu()).unwrap();
        assert_says(run(&mut session, &[1.0; 2]), words);
    }

    let (file, whole) =
        (tempfile::NamedTempFile::new().unwrap(), fs::read(golden("qdq.onnx")).unwrap());
    let pointer = b"version https://git-lfs.github.com/spec/v1";
    for (bytes, words) in [(&whole[..300], "cut short"), (b"", "empty"), (pointer, "Git LFS")] {
        fs::write(&file, bytes).unwrap();
        assert_says(Model::open(&file), words);
    }
}

#[test]
fn inputs_and_outputs_have_the_files_types_and_shapes() {
    let mut session = open("types").unwrap().load(&cpu()).unwrap();
    assert_says(session.set("big", [2], &[1, 2]), "the input \"big\" I64 (2), not I32 (2)");
    assert_says(session.set("big", [3], &[1_i64; 3]), "not I64 (3)");
    assert_says(session.set("big", [2], &[1_i64]), "1 values do not fill");
    assert_says(session.set("bug", [2], &[1_i64; 2]), "nearest: \"big\"");
    assert_says(session.compute(), "\"big\" I64 (2) was never set");

    session.set("big", [2], &[3_i64, 1 << 20]).unwrap();
    session.set("flag", [], &[false]).unwrap();
    session.set("h", [2, 8], &[vkgraph::f16::ZERO; 16]).unwrap();
    session.set("small", [3], &[0_i8; 3]).unwrap();
    session.compute().unwrap();
    assert_eq!(session.get::<i64>("product").unwrap(), [9, 1 << 40]);
    assert_eq!(session.get::<bool>("opposite").unwrap(), [true]);
    assert_says(session.get::<f32>("y"), "is F16, not F32");
}

#[test]
fn external_data_stays_in_the_models_folder() {
    let (root, model) = (tempfile::tempdir().unwrap(), fs::read(golden("external.onnx")).unwrap());
    let (folder, data) = (root.path().join("model"), fs::read(golden("external.data")).unwrap());
    fs::create_dir(&folder).unwrap();
    fs::write(root.path().join("outer.data"), &data).unwrap();
    let at = model.windows(13).position(|bytes| bytes == b"external.data").unwrap();
    let open_naming = |location: &[u8; 13]| {
        fs::write(folder.join("m.onnx"), [&model[..at], location, &model[at + 13..]].concat())
            .unwrap();
        Model::open(folder.join("m.onnx"))
    };

    assert_says(open_naming(b"../outer.data"), "not in the model's folder");
    assert_says(open_naming(b"/a/outer.data"), "not in the model's folder");
    assert_says(open_naming(b"external.data"), "external.data");
    fs::write(folder.join("external.data"), &data[..100]).unwrap();
    assert_says(open_naming(b"external.data"), "cut short");
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("../outer.data", folder.join("a_linked.data")).unwrap();
        assert_says(open_naming(b"a_linked.data"), "leads out of the model's folder");
    }
}

#[test]
fn the_manual_has_the_table_of_operators() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/onnx.md");
    let page = fs::read_to_string(&path).unwrap();
    let (head, table) = page.split_at(page.find("| Family |").unwrap());
    if std::env::var_os("VKGRAPH_UPDATE_DOCS").is_some() {
        return fs::write(path, head.to_owned() + &operators()).unwrap();
    }
    assert!(table == operators(), "docs/onnx.md is stale; run this with VKGRAPH_UPDATE_DOCS=1");
}
