//! Adapters, and the forward pass that they are trained through.

use std::path::Path;

use vkgraph::gguf::{Metadata, Writer};
use vkgraph::llm::{Logits, Lora, Model, Session};
use vkgraph::nn::{Init, Module, Optimizer};
use vkgraph::{DType, Graph, TensorInfo};

use super::tiny::{Tiny, VOCABULARY, WIDTH};
use super::{PEER_TOLERANCE, assert_close, golden, options, tokens};
use crate::devices::cpu;

fn write_adapter(path: &Path, architecture: &str, tensors: &[(TensorInfo, Vec<u8>)]) {
    let mut metadata = Metadata::new();
    metadata.insert("general.architecture", architecture);
    metadata.insert("general.type", "adapter");
    metadata.insert("adapter.type", "lora");
    metadata.insert("adapter.lora.alpha", 6.0_f32);
    let infos: Vec<_> = tensors.iter().map(|(info, _)| info.clone()).collect();
    let mut writer = Writer::create(path, &metadata, &infos).unwrap();
    tensors.iter().for_each(|(_, bytes)| writer.write(bytes).unwrap());
    writer.finish().unwrap();
}

fn logits(model: &Model) -> Vec<f32> {
    let mut session = Session::new(model, &cpu(), &options(|it| it.context = Some(32))).unwrap();
    session.feed(&tokens(), Logits::All).unwrap().to_vec()
}

fn ids() -> Vec<i32> {
    tokens().into_iter().map(u32::cast_signed).collect()
}

#[test]
fn whole_texts_give_the_logits_of_llama_cpp() {
    for name in ["llama", "gemma2", "gpt2", "mixtral"] {
        let (model, graph, device) = (Tiny::named(name).open().unwrap(), Graph::new(), cpu());
        let texts = [vec![5; ids().len()], ids()].concat();
        let logits = model.forward(graph.constant(&texts, [2, ids().len()]), &Lora::default());
        graph.output("second", logits.unwrap().slice(0, 1..));
        let weights = device.load_from_gguf(model.file(), |_| true).unwrap();
        let mut program = device.compile(&graph, &weights).unwrap();
        program.compute().unwrap();
        assert_close(&program.get("second").unwrap(), &golden(name), PEER_TOLERANCE, name);
    }
}

#[test]
fn a_session_with_a_trained_adapter_gives_the_trained_logits() {
    for name in ["llama", "phi3", "mixtral"] {
        let (model, graph, device) = (Tiny::named(name).open().unwrap(), Graph::new(), cpu());
        let (net, mut lora) = (Module::new(&graph), Lora::new(6.0));
        for TensorInfo { name, shape, .. } in model.file().tensors() {
            if let (true, &[outputs, inputs]) = (name.starts_with("blk.0."), &shape[..]) {
                let a = net.at(name).parameter("lora_a", [2, inputs], Init::fan_in(inputs));
                let b = net.at(name).parameter("lora_b", [outputs, 2], Init::Constant(0.0));
                lora.insert(name, a, b);
            }
        }
        let ids = graph.constant(&ids(), [ids().len()]);
        let trained = model.forward(ids, &lora).unwrap();
        let (loss, rate) = (trained.cross_entropy(ids), graph.input("rate", DType::F32, []));
        let _norm = Optimizer::adamw().minimize(&net, loss, rate);
        graph.output("loss", loss);
        graph.output("logits", trained);
        let weights = device.load_from_gguf(model.file(), |_| true).unwrap();
        let mut program = device.compile(&graph, &weights).unwrap();
        net.initialize(program.state(), 0).unwrap();
        let losses = [0.01_f32, 0.01, 0.01, 0.0].map(|rate| {
            program.set("rate", &[rate]).unwrap();
            program.compute().unwrap();
            program.get::<f32>("loss").unwrap()[0]
        });
        assert!(losses[3] < losses[0] - 0.1, "{name}: {losses:?}");

        let stored = net.parameters().into_iter().map(|(name, tensor)| {
            let bytes = program.state().get_bytes(&name).unwrap();
            (TensorInfo::new(name, DType::F32, tensor.shape()), bytes)
        });
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("adapter.gguf");
        write_adapter(&path, model.file().architecture().unwrap(), &stored.collect::<Vec<_>>());
        let adapted = logits(&model.with_adapter(&path).unwrap());
        assert_close(&adapted, &program.get("logits").unwrap(), PEER_TOLERANCE, name);
    }
}

#[test]
fn an_adapter_that_does_not_fit_is_refused() {
    let model = Tiny::named("llama").open().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("adapter.gguf");
    let zeros = |name: String, shape: [usize; 2]| {
        (TensorInfo::new(name, DType::F32, shape), vec![0; 4 * shape[0] * shape[1]])
    };
    let pair = |weight: &str, outputs| {
        vec![
            zeros(format!("{weight}.lora_a"), [2, WIDTH]),
            zeros(format!("{weight}.lora_b"), [outputs, 2]),
        ]
    };
    let query = pair("blk.0.attn_q.weight", WIDTH);
    for (architecture, tensors, expected) in [
        ("qwen2", query.clone(), "is \"qwen2\", where a LoRA adapter of this model has \"llama\""),
        ("llama", query[..1].to_vec(), "blk.0.attn_q.weight.lora_b"),
        ("llama", pair("blk.0.attn_q.weight", 3), "do not fit \"blk.0.attn_q.weight\""),
        ("llama", pair("blk.9.attn_q.weight", WIDTH), "not a linear layer"),
        ("llama", pair("token_embd.weight", VOCABULARY), "not a linear layer"),
        ("llama", vec![zeros("output_norm.weight".into(), [1, WIDTH])], "not a LoRA matrix"),
    ] {
        write_adapter(&path, architecture, &tensors);
        let error = model.with_adapter(&path).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    Tiny::named("llama").write(&path);
    assert!(model.with_adapter(&path).unwrap_err().to_string().contains("general.type"));

    for (name, len, expected) in [("mamba2", 4, "recurrent"), ("gpt2", 9999, "positions")] {
        let graph = Graph::new();
        let refusal =
            Tiny::named(name).open().unwrap().forward(graph.arange(len), &Lora::default());
        assert!(refusal.unwrap_err().to_string().contains(expected));
    }
}
