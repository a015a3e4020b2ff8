//! `Graph::gradients` and `nn`, as users call them.

use std::fs;

use safetensors::SafeTensors;
use vkgraph::nn::{Init, Module, Optimizer, load_checkpoint, save_checkpoint};
use vkgraph::{Attention, Conv, DType, Device, Error, Graph, Program, State, Tensor};
use vkgraph::{TensorInfo, Weights};

use crate::devices::{cpu, vulkan};

const GOLDEN: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/graph-tests/golden/every_layer.safetensors");
const ACCUMULATE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/graph-tests/golden/accumulate.safetensors");

const SKIPS: &str = "optimizer_skips";

fn compile(graph: &Graph, device: &Device) -> Program {
    device.compile(graph, &Weights::default()).unwrap()
}

#[track_caller]
fn assert_close(what: &str, got: &[f32], want: &[f32], tolerance: f32) {
    let is_close = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= tolerance);
    assert!(is_close && got.len() == want.len(), "{what}: {got:?}, not {want:?}");
}

/// The `Model` of `golden/every_layer.py`.
fn every_layer<'g>(net: &Module<'g>) -> Tensor<'g> {
    let images = net.graph().input("images", DType::F32, [2, 2, 4, 3]);
    let words = net.graph().input("words", DType::I32, [2, 3]);
    let conv = Conv::new().stride([2]).padding([1]).groups(2);
    let features = net.at("conv").without_bias().conv(images, 4, [3, 2], &conv);
    let features = net.at("batch_norm").batch_norm(features, 0.1, 1e-5).relu().reshape([2, 4, 4]);
    let context = net.at("up").conv_transpose(features, 8, [3], &Conv::new().stride([2]));
    let context = net.at("group_norm").group_norm(context, 2, 1e-5).transpose(1, 2);
    let x = net.at("words").embedding(words, 6, 8);
    let queries = net.at("norms").at(0).layer_norm(x, 1e-5);
    let x = x + net.at("attention").attention(queries, context, 2, Attention::new());
    net.at("head").linear(net.at("norms").at(1).rms_norm(x, 1e-5), 5)
}

#[test]
fn every_layer_trains_as_in_pytorch() {
    let bytes = fs::read(GOLDEN).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let floats = |name: &str| DType::F32.decode(file.tensor(name).unwrap().data()).unwrap();
    let feed = |program: &mut Program, names: &[&str], run: usize| {
        for name in names {
            let data = file.tensor(name).unwrap().data();
            program.set_bytes(name, data.chunks(data.len() / 6).nth(run).unwrap()).unwrap();
        }
        program.compute().unwrap();
    };

    let graph = Graph::new();
    let net = Module::new(&graph);
    let loss = every_layer(&net).cross_entropy(graph.input("classes", DType::I32, [2, 3]));
    let optimizer = Optimizer::adamw_with([0.9, 0.999], 1e-3).weight_decay(0.1);
    let rate = graph.input("rate", DType::F32, []);
    graph.output("norm", optimizer.clip_norm(1.0).accumulate(2).minimize(&net, loss, rate));
    graph.output("loss", loss);
    let device = cpu();
    let mut program = compile(&graph, &device);
    let state = program.state().clone();
    net.initialize(&state, 0).unwrap();
    net.load_pretrained(&state, GOLDEN).unwrap();
    for run in 0..6 {
        program.set("rate", &[0.01 * run as f32]).unwrap();
        feed(&mut program, &["images", "words", "classes"], run);
        assert_close("loss", &program.get("loss").unwrap(), &[floats("losses")[run]], 1e-5);
        if run % 2 == 1 {
            assert_close("norm", &program.get("norm").unwrap(), &[floats("norms")[run / 2]], 1e-5);
        }
    }
    let trained: Vec<_> =
        file.names().into_iter().filter(|it| it.starts_with("trained.")).collect();
    assert_eq!(trained.len(), net.parameters().len() + 2);
    for name in trained {
        assert_close(name, &state.get(&name["trained.".len()..]).unwrap(), &floats(name), 1e-5);
    }

    // For inference, on the same state and then frozen from its checkpoint.
    let folder = tempfile::tempdir().unwrap();
    save_checkpoint(&state, folder.path().join("model.safetensors")).unwrap();
    let weights = device.load_safetensors(folder.path()).unwrap();
    for is_frozen in [false, true] {
        let graph = Graph::new();
        let net = if is_frozen {
            Module::new(&graph).frozen(&weights)
        } else {
            Module::new(&graph).eval()
        };
        graph.output("logits", every_layer(&net));
        assert_eq!(net.parameters().is_empty(), is_frozen);
        let mut program = device.compile_with(&graph, &[&weights], &state).unwrap();
        feed(&mut program, &["images", "words"], 0);
        assert_close("logits", &program.get("logits").unwrap(), &floats("logits"), 1e-4);
    }
}

/// A program with every kind of state that training has.
fn with_dropout(device: &Device, seed: u64) -> Program {
    let graph = Graph::new();
    let net = Module::new(&graph);
    let x = net.at("norm").batch_norm(graph.input("x", DType::F32, [8, 4]), 0.1, 1e-5);
    let y = net.at("linear").without_bias().linear(net.dropout(x, 0.25), 4);
    let loss = y.mse_loss(x.sin());
    let _norm = Optimizer::adamw().clip_norm(0.5).accumulate(2).minimize(&net, loss, 0.05);
    let program = compile(&graph, device);
    net.initialize(program.state(), seed).unwrap();
    program
}

fn contents(state: &State) -> Vec<Vec<u8>> {
    state.tensors().iter().map(|info| state.get_bytes(&info.name).unwrap()).collect()
}

#[test]
fn a_resumed_run_continues_bit_for_bit() {
    let train = |program: &mut Program, runs: std::ops::Range<usize>| {
        for run in runs {
            let x: Vec<f32> = (0..32).map(|i| ((i * i + run) as f32).cos()).collect();
            program.set("x", &x).unwrap();
            program.compute().unwrap();
        }
        contents(program.state())
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    for device in [cpu(), vulkan()] {
        let mut original = with_dropout(&device, 1);
        // An odd number, so that a gradient is half accumulated.
        let halfway = train(&mut original, 0..3);
        save_checkpoint(original.state(), &path).unwrap();
        let expected = train(&mut original, 3..8);
        let mut tensors = original.state().tensors().iter().zip(halfway.iter().zip(&expected));
        assert!(tensors.all(|(info, (before, after))| (before == after) == (info.name == SKIPS)));

        let mut resumed = with_dropout(&device, 2);
        load_checkpoint(resumed.state(), &path).unwrap();
        assert_eq!(train(&mut resumed, 3..8), expected);
    }
}

/// A line that is fitted by AdamW, with `accumulate(period)`.
fn line_fit(period: u32) -> Program {
    let graph = Graph::new();
    let net = Module::new(&graph);
    let x = graph.input("x", DType::F32, [2, 2]);
    let loss = net.at("line").linear(x, 2).mse_loss(x * 3.0 - 1.0);
    let _norm = Optimizer::adamw().accumulate(period).minimize(&net, loss, 0.1);
    let program = compile(&graph, &cpu());
    net.initialize(program.state(), 5).unwrap();
    program
}

/// Runs batches from `optimizer_runs` to `end`, and gives the weight.
fn fit_until(program: &mut Program, end: i32) -> Vec<f32> {
    for run in program.state().get::<i32>("optimizer_runs").unwrap()[0]..end {
        program.set("x", &[1, 2, 3, 5].map(|i| ((i * (run + 1)) as f32).cos())).unwrap();
        program.compute().unwrap();
    }
    program.state().get("line.weight").unwrap()
}

/// `golden/accumulate.py` wrote PyTorch's weights after updates on these groups of batches.
#[test]
fn a_checkpoint_loads_after_accumulate_changes() {
    let folder = tempfile::tempdir().unwrap();
    let (path, bytes) = (folder.path().join("checkpoint"), fs::read(ACCUMULATE).unwrap());
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let floats = |name: &str| DType::F32.decode(file.tensor(name).unwrap().data()).unwrap();
    for (before, saved_at, after, end, groups) in [
        (1, 3, 2, 7, "1 1 1 2 2"),
        (2, 4, 1, 6, "2 2 1 1"),
        (2, 5, 1, 6, "2 2 1 1"),
        (2, 3, 3, 8, "2 3 3"),
        (4, 7, 2, 10, "4 4 2"),
    ] {
        let mut first = line_fit(before);
        for name in ["line.weight", "line.bias"] {
            first.state().set(name, &floats(name)).unwrap();
        }
        fit_until(&mut first, saved_at);
        save_checkpoint(first.state(), &path).unwrap();
        let mut second = line_fit(after);
        load_checkpoint(second.state(), &path).unwrap();
        assert_close(groups, &fit_until(&mut second, end), &floats(groups), 1e-5);
    }
}

#[test]
fn checkpoints_without_the_newer_counts_load() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    for (version, period) in [("1", 1), ("1", 2), ("2", 1), ("2", 2)] {
        let mut original = line_fit(period);
        fit_until(&mut original, 3);
        // Those files have no count of waiting runs, and their sums are divided by the period.
        let lacks =
            ["optimizer_waits", "optimizer_pending", if version == "1" { SKIPS } else { "" }];
        let mut tensors = original.state().tensors().to_vec();
        tensors.retain(|info| !lacks.contains(&&*info.name));
        let old = cpu().state(&tensors).unwrap();
        for TensorInfo { name, .. } in &tensors {
            old.set_bytes(name, &original.state().get_bytes(name).unwrap()).unwrap();
            if name.ends_with(".accumulated") {
                let halves: Vec<f32> =
                    old.get::<f32>(name).unwrap().iter().map(|x| x / 2.0).collect();
                old.set(name, &halves).unwrap();
            }
        }
        save_checkpoint(&old, &path).unwrap();
        let mut bytes = fs::read(&path).unwrap();
        let at = bytes.windows(3).position(|it| it == b"\"2\"").unwrap();
        bytes[at + 1] = version.as_bytes()[0];
        fs::write(&path, bytes).unwrap();

        let mut resumed = line_fit(period);
        load_checkpoint(resumed.state(), &path).unwrap();
        assert_eq!(fit_until(&mut resumed, 8), fit_until(&mut original, 8));
        assert_eq!(contents(resumed.state()), contents(original.state()));
        match load_checkpoint(line_fit(3 - period).state(), &path) {
            Ok(()) => assert_eq!(period, 1),
            Err(error) => assert!(period == 2 && error.to_string().contains("same `accumulate`")),
        }
    }
}

#[test]
fn a_parameter_that_the_loss_does_not_use_is_left_untouched() {
    let graph = Graph::new();
    let net = Module::new(&graph);
    let x = graph.full([2, 3], 1.0);
    let [used, _unused] = ["used", "unused"].map(|name| net.at(name).linear(x, 3));
    let _norm = Optimizer::adamw().weight_decay(0.5).minimize(&net, used.mse_loss(x), 0.1);
    let mut program = compile(&graph, &cpu());
    let state = program.state().clone();
    net.initialize(&state, 0).unwrap();
    let weights = || ["used.weight", "unused.weight"].map(|name| state.get::<f32>(name).unwrap());
    let before = weights();
    program.compute().unwrap();
    assert!(before[0] != weights()[0] && before[1] == weights()[1]);
    assert!(state.contains("used.weight.exp_avg") && !state.contains("unused.weight.exp_avg"));
}

#[test]
fn a_pretrained_model_takes_a_new_head() {
    let graph = Graph::new();
    let net = Module::new(&graph);
    let x = net.at("words").embedding(graph.arange(6), 6, 8);
    graph.output("y", net.at("head").linear(net.at("adapter").without_bias().linear(x, 8), 3));
    let mut program = compile(&graph, &cpu());
    let state = program.state().clone();
    let load = |new| net.load_pretrained_except(&state, GOLDEN, new, 1);

    let error = load(&[]).unwrap_err().to_string();
    assert!(error.contains("but the model has \"head.bias\" F32 (3)"), "{error}");
    assert!(matches!(load(&["hea"]), Err(Error::NotFound { .. })));
    let error = load(&["head", "words"]).unwrap_err().to_string();
    assert!(error.contains("no tensor named \"adapter.weight\" (nearest: "), "{error}");
    assert!(matches!(program.compute(), Err(Error::NoValues { .. })));

    let report = load(&["head"]).unwrap();
    assert_eq!(report.loaded, ["words.weight"]);
    assert_eq!(report.new, ["head.bias", "head.weight"]);
    assert_eq!(report.missing, ["adapter.weight"]);
    assert!(report.unused.contains(&"head.weight".to_owned()));
    let bytes = fs::read(GOLDEN).unwrap();
    let stored = SafeTensors::deserialize(&bytes).unwrap().tensor("words.weight").unwrap();
    assert_eq!(state.get_bytes("words.weight").unwrap(), stored.data());
    program.compute().unwrap();
}

#[test]
fn a_checkpoint_that_does_not_fit_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint");
    let state_of = |tensors: &[(&str, DType, usize)]| {
        let infos = tensors.iter().map(|&(name, dtype, len)| TensorInfo::new(name, dtype, [len]));
        cpu().state(&infos.collect::<Vec<_>>()).unwrap()
    };
    let (a, b) = (("a", DType::F16, 1), ("b", DType::I32, 2));
    let state = state_of(&[a, b]);
    state.set("b", &[7, 8]).unwrap();
    let refusal = || load_checkpoint(&state, &path).unwrap_err().to_string();
    for (tensors, expected) in [
        (&[a][..], "\"b\""),
        (&[a, ("b", DType::I32, 3)], "but the state has \"b\" I32 (2)"),
        (&[a, b, ("c", DType::BF16, 1)], "it has \"c\""),
    ] {
        save_checkpoint(&state_of(tensors), &path).unwrap();
        assert!(refusal().contains(expected), "{}", refusal());
    }

    save_checkpoint(&state, &path).unwrap();
    let whole = fs::read(&path).unwrap();
    assert_eq!(SafeTensors::deserialize(&whole).unwrap().len(), 2);
    let error = save_checkpoint(&state_of(&[("q", DType::Q8_0, 32)]), &path).unwrap_err();
    assert!(error.to_string().contains("cannot hold") && fs::read(&path).unwrap() == whole);
    let mut newer = whole.clone();
    newer[whole.windows(3).position(|it| it == b"\"2\"").unwrap() + 1] = b'3';
    for (bytes, expected) in [
        (&whole[..whole.len() - 1], "cut short"),
        (&newer, "version \"3\""),
        (&fs::read(GOLDEN).unwrap(), "no checkpoint"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert!(refusal().contains(expected), "{}", refusal());
    }
    assert_eq!(state.get::<i32>("b").unwrap(), [7, 8]);
}

#[test]
fn parameters_start_as_in_pytorch_and_dropout_keeps_the_mean() {
    let graph = Graph::new();
    let net = Module::new(&graph);
    let x = net.at("words").embedding(graph.arange(50), 50, 100);
    let _y = net.at("attention").attention(net.at("linear").linear(x, 100), x, 1, Attention::new());
    graph.output("kept", net.dropout(graph.full([5000], 1.0), 0.2));
    let mut program = compile(&graph, &cpu());
    net.initialize(program.state(), 3).unwrap();
    let uniform = |bound: f32| bound / 3_f32.sqrt();
    for (name, deviation) in [
        ("words.weight", 1.0),
        ("linear.weight", uniform(0.1)),
        ("attention.in_proj_weight", uniform((6.0_f32 / 400.0).sqrt())),
        ("attention.out_proj.bias", 0.0),
    ] {
        let values: Vec<f32> = program.state().get(name).unwrap();
        let mean = |power| values.iter().map(|x| x.powi(power)).sum::<f32>() / values.len() as f32;
        assert_close(name, &[mean(1), mean(2).sqrt()], &[0.0, deviation], 0.04 * deviation);
    }
    let [first, second] = [(); 2].map(|()| {
        program.compute().unwrap();
        program.get::<f32>("kept").unwrap()
    });
    assert!(first != second && first.iter().all(|it| [0.0, 1.25].contains(it)));
    assert_close("mean", &[first.iter().sum::<f32>() / 5000.0], &[1.0], 0.03);
}

#[test]
fn the_backward_pass_reads_what_the_forward_pass_read() {
    for device in [cpu(), vulkan()] {
        let graph = Graph::new();
        let w = graph.state("w", DType::F32, [2]);
        let first = (w * w * w).sum(0);
        w.assign(w + 1.0);
        let second = (w * w).sum(0);
        w.assign(graph.full([], 0.0));
        graph.output("first", graph.gradients(first, &[w])[0]);
        graph.output("second", graph.gradients(second, &[w.slice(0, 1..)])[0]);
        let mut program = compile(&graph, &device);
        program.state().set("w", &[2.0_f32, 3.0]).unwrap();
        program.compute().unwrap();
        assert_eq!(program.get::<f32>("first").unwrap(), [12.0, 27.0]);
        assert_eq!(program.get::<f32>("second").unwrap(), [8.0]);
    }
}

#[test]
fn gradients_flow_through_quantized_weights_to_an_intermediate() {
    let values: Vec<f32> = (0..96).map(|i| (i as f32).sin()).collect();
    let bytes = DType::Q4_0.encode(&values).unwrap();
    let (info, device) = (TensorInfo::new("weight", DType::Q4_0, [3, 32]), cpu());
    let weights = device.load_slices([(info, &bytes[..])]).unwrap();

    let graph = Graph::new();
    let hidden = graph.full([32], 1.0).exp();
    let y = Module::new(&graph).frozen(&weights).without_bias().linear(hidden, 3);
    graph.output("gradient", graph.gradients(y.sum(0), &[hidden])[0]);
    let mut program = device.compile(&graph, &weights).unwrap();
    program.compute().unwrap();
    let decoded = DType::Q4_0.decode(&bytes).unwrap();
    let sums: Vec<f32> = (0..32).map(|k| decoded[k..].iter().step_by(32).sum()).collect();
    assert_close("gradient", &program.get("gradient").unwrap(), &sums, 2e-3);
}

#[test]
fn what_cannot_be_trained_is_a_building_error() {
    type Attempt = for<'g> fn(&Module<'g>, Tensor<'g>);
    fn gradient<'g>(loss: Tensor<'g>, x: Tensor<'g>) {
        assert_eq!(x.graph().gradients(loss, &[x]).len(), 1);
    }
    fn loss<'g>(net: &Module<'g>, x: Tensor<'g>) -> Tensor<'g> {
        (x * net.parameter("w", [32], Init::Normal(1.0))).sum(0)
    }
    let attempts: [(Attempt, &str); 16] = [
        (|_, x| gradient(x.cast(DType::Q4_0).cast(DType::F32).sum(0), x), "quantizing at"),
        (|_, x| gradient(x, x), "the loss must be one float, not F32 (32)"),
        (|_, x| gradient(x.graph().full([], 1.0), x), "path to variable 0 (\"x\", F32 (32))"),
        (|_, x| gradient(x.detach().sum(0), x), "no differentiable path"),
        (|_, x| gradient(x.argmax() * 1.0, x), "no differentiable path"),
        (|_, x| gradient(x.sum(0), x.argmax()), "not of a float type"),
        (|_, x| gradient(x.sum(0), x.broadcast_to([2, 32])), "shows some elements twice"),
        (
            |_, x| {
                let cache = x.graph().state("cache", DType::Q8_0, [32]);
                cache.assign(x);
                gradient(cache.cast(DType::F32).sum(0), x);
            },
            "quantizing at",
        ),
        (|net, x| _ = Optimizer::sgd(0.0).minimize(net, x.sum(0), 0.1), "no trainable parameter"),
        (|net, x| _ = Optimizer::sgd(0.0).minimize(net, loss(net, x).detach(), 1), "none of the"),
        (|net, x| _ = Optimizer::sgd(0.0).minimize(net, loss(net, x), x), "rate is (32)"),
        (|net, x| _ = Optimizer::adamw().accumulate(0).minimize(net, loss(net, x), 1), "0 runs"),
        (|net, x| _ = net.frozen(&Weights::default()).at("a").linear(x, 2), "\"a.weight\""),
        (|net, x| _ = net.linear(net.linear(x, 2), 2), "declared before"),
        (
            |net, x| _ = net.attention(x.unsqueeze(0), x.unsqueeze(0), 0, Attention::new()),
            "0 heads",
        ),
        (|_, x| _ = x.mse_loss(x.unsqueeze(1)), "the targets are (32, 1)"),
    ];
    for (attempt, expected) in attempts {
        let graph = Graph::new();
        attempt(&Module::new(&graph), graph.input("x", DType::F32, [32]));
        let error = graph.check().unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains("training.rs"), "{error}");
    }
}
