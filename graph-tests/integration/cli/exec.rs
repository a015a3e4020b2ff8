//! `exec` and `plan` on a saved graph.

use std::fs;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use vkgraph::DType::{F32, I64, U8};
use vkgraph::{Graph, TensorInfo};

use super::Folder;
use crate::devices::vulkan;

impl Folder {
    /// `y = sqrt(x × w)`, which is added to the state `total`.
    pub(super) fn with_graph() -> Self {
        let graph = Graph::new();
        let w = graph.weight(&TensorInfo::new("w", F32, [2]));
        let (y, total) = ((graph.input("x", F32, [2]) * w).sqrt(), graph.state("total", F32, [2]));
        total.assign(total + y);
        graph.output("y", y);
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.0.path().join("graph.json"), graph.to_json().unwrap()).unwrap();
        folder.write("in", &[("x", &[2.0, 3.0])]);
        folder.write("weights", &[("w", &[8.0, 27.0]), ("x", &[0.0, 0.0])]);
        folder
    }

    fn write(&self, file: &str, tensors: &[(&str, &[f32])]) {
        let views = tensors.iter().map(|&(name, x)| {
            (name, TensorView::new(Dtype::F32, vec![x.len()], bytemuck::cast_slice(x)).unwrap())
        });
        fs::write(self.0.path().join(file), safetensors::serialize(views, None).unwrap()).unwrap();
    }

    /// The file's only tensor.
    fn read<T: bytemuck::Pod>(&self, file: &str, name: &str) -> Vec<T> {
        let bytes = fs::read(self.0.path().join(file)).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(tensors.names(), [name]);
        bytemuck::pod_collect_to_vec(tensors.tensor(name).unwrap().data())
    }
}

#[test]
fn runs_follow_one_another_through_their_state() {
    let folder = Folder::with_graph();
    let run = "exec graph.json -i in --weights weights -o out --save-state state";
    folder.stdout(&format!("{run} --device cpu"));
    assert_eq!(folder.read::<f32>("out", "y"), [4.0, 9.0]);
    folder.stdout(&format!("{run} --weights state --compare --device {}", vulkan().info().id));
    assert_eq!(folder.read::<f32>("state", "total"), [8.0, 18.0]);
}

#[test]
fn files_hold_u8_and_i64() {
    let (graph, folder) = (Graph::new(), Folder::with_graph());
    let (x, w) = (graph.input("x", I64, [2]), graph.weight(&TensorInfo::new("w", U8, [2])));
    graph.state("total", I64, [2]).assign(x * w);
    graph.output("y", (x + w).cast(U8));
    fs::write(folder.0.path().join("graph.json"), graph.to_json().unwrap()).unwrap();
    let x = [-1, (1_i64 << 53) + 1];
    let tensors = [("x", Dtype::I64, bytemuck::cast_slice(&x)), ("w", Dtype::U8, &[200, 3][..])];
    let views =
        tensors.map(|(name, of, bytes)| (name, TensorView::new(of, vec![2], bytes).unwrap()));
    fs::write(folder.0.path().join("in"), safetensors::serialize(views, None).unwrap()).unwrap();
    let run = "exec graph.json -i in -o out --save-state state --compare";
    folder.stdout(&format!("{run} --device {}", vulkan().info().id));
    assert_eq!(folder.read::<u8>("out", "y"), [199, 255]);
    assert_eq!(folder.read::<i64>("state", "total"), [-200, 3 * x[1]]);
}

#[test]
fn a_failure_names_its_cause_and_leaves_the_old_output() {
    let folder = Folder::with_graph();
    folder.write("out", &[("old", &[1.0])]);
    folder.write("long", &[("x", &[1.0; 3])]);
    folder.write("negative", &[("x", &[1.0, -1.0])]);
    fs::write(folder.0.path().join("cut.json"), "{\"format\": ").unwrap();
    for (arguments, expected) in [
        ("graph.json -i in", "no file holds weight \"w\" F32 (2)"),
        ("graph.json -i long -w weights", "long: the graph has input \"x\" F32 (2), not F32 (3)"),
        ("graph.json -i negative -w weights --compare", "map sqrt at node 3: element 1"),
        ("graph.json -i weights --save-state no/folder", "no/folder"),
        ("graph.json -i graph.json", "not a safetensors file"),
        ("cut.json -i in", "cut.json: the saved graph is refused: EOF"),
    ] {
        let (code, _, stderr) = folder.run(&format!("exec {arguments} -o out --device cpu"), "");
        assert!(code == 1 && stderr.contains(expected), "{arguments}: {stderr}");
    }
    assert_eq!(folder.read::<f32>("out", "old"), [1.0]);
    assert_eq!(folder.run("exec graph.json -i in", "").0, 2);
}

#[test]
fn a_saved_graph_has_a_plan_and_a_drawing() {
    let folder = Folder::with_graph();
    let json = fs::read_to_string(folder.0.path().join("graph.json")).unwrap();
    fs::write(folder.0.path().join("nameless"), format!("\u{feff}{json}")).unwrap();
    let plan = folder.json("plan nameless --json --device cpu");
    assert_eq!((&plan["nodes"], &plan["dispatches"]), (&4.into(), &2.into()));
    let dot = folder.stdout("plan graph.json --dot --max-segment-dispatches 1 --device cpu");
    let parts = ["cluster_1", "node 2\\nfused: elementwise_chain", "input0 -> d0", "d0 -> d1"];
    for part in parts.into_iter().chain(["weight0 -> d0", "d1 -> state0", "d0 -> output0"]) {
        assert!(dot.contains(part), "{part}: {dot}");
    }
}

#[test]
fn an_onnx_model_is_run_inspected_planned_and_profiled() {
    use vkgraph::files::{Safetensors, write_safetensors};

    let folder = Folder(tempfile::tempdir().unwrap());
    let path = |name: &str| folder.0.path().join(name);
    for name in ["external.onnx", "external.data", "patterns.onnx"] {
        fs::copy(crate::onnx::golden(name), path(name)).unwrap();
    }
    let case = Safetensors::open(crate::onnx::golden("external.safetensors")).unwrap();
    let input = [vkgraph::TensorInfo::new("x", vkgraph::DType::F32, [2, 20])];
    write_safetensors(path("in"), &[], &input, |_| Ok(case.data("0/in/x")?.to_vec())).unwrap();

    folder.stdout("exec external.onnx -i in -o out --device cpu");
    let out = Safetensors::open(path("out")).unwrap();
    let [got, wanted] =
        [out.data("y"), case.data("0/out/y")].map(|it| input[0].dtype.decode(it.unwrap()).unwrap());
    assert!(got.len() == 40 && got.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-5));
    assert!(folder.stdout("inspect patterns.onnx").contains("\"x\" F32 (B, T, 32)"));
    assert!(folder.stdout("plan patterns.onnx --dim T=7 --device cpu").contains("attention"));
    assert!(folder.stdout("profile patterns.onnx --device cpu").contains("with 0 read-backs"));

    for (line, words) in [
        ("exec external.onnx -o out", "no file holds input \"x\""),
        ("exec external.onnx -i in -o external.data", "external.data"),
        ("exec patterns.onnx -i in -o out", "not F32 (2, 20)"),
        ("plan patterns.onnx --dim S=7", "no input has a dimension \"S\""),
    ] {
        let (code, _, stderr) = folder.run(&format!("{line} --device cpu"), "");
        assert!(code == 1 && stderr.contains(words), "{line}: {stderr}");
    }
}
