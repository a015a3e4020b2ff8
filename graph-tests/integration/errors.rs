//! The variants by which callers tell errors apart, and weights that are rounded while they load.

use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use vkgraph::DType::{BF16, F16, F32, I32};
use vkgraph::{Error, Graph, TensorInfo, Weights};

use crate::devices::{cpu, vulkan};

#[test]
fn names_types_and_missing_values_have_their_own_variants() {
    let g = Graph::new();
    g.output("logits", g.input("tokens", F32, [2]) + g.state("cache", F32, [2]));
    let mut program = cpu().compile(&g, &Weights::default()).unwrap();
    let weights = cpu().load_slices([(TensorInfo::new("model.norm", F32, []), &[0; 4][..])]);
    for (error, wanted) in [
        (program.set("token", &[0.0_f32; 2]).unwrap_err(), ["input", "tokens"]),
        (program.get::<f32>("logit").unwrap_err(), ["output", "logits"]),
        (program.state().get::<f32>("cash").unwrap_err(), ["state tensor", "cache"]),
        (weights.unwrap().info("norm").unwrap_err(), ["weight", "model.norm"]),
    ] {
        let Error::NotFound { kind, nearest, .. } = error else { panic!("{error}") };
        assert_eq!([kind, &nearest[0]], wanted);
    }
    assert!(matches!(program.set("tokens", &[0; 2]), Err(Error::Mismatch { .. })));
    assert!(matches!(program.set("tokens", &[0.0_f32; 3]), Err(Error::Mismatch { .. })));
    assert!(matches!(program.compute(), Err(Error::NoValues { name, .. }) if name == "tokens"));
    assert!(matches!(program.get::<f32>("logits"), Err(Error::NoValues { .. })));
}

#[test]
fn safetensors_load_in_another_float_type() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let write = |matrix: [f32; 2]| {
        let bytes: &[u8] = bytemuck::cast_slice(&matrix);
        let tensors = [
            ("matrix", Dtype::F32, vec![1, 2]),
            ("bias", Dtype::F32, vec![2]),
            ("ids", Dtype::I32, vec![1, 2]),
        ];
        let views = tensors
            .map(|(name, dtype, shape)| (name, TensorView::new(dtype, shape, bytes).unwrap()));
        fs::write(&path, safetensors::serialize(views, None).unwrap()).unwrap();
    };
    write([2049.0, f32::NEG_INFINITY]);
    for device in [cpu(), vulkan()] {
        let weights = device.load_safetensors_as(folder.path(), F16).unwrap();
        let infos = ["matrix", "bias", "ids"].map(|name| weights.info(name).unwrap());
        assert_eq!(infos.map(|info| info.dtype), [F16, F32, I32]);
        let g = Graph::new();
        g.output("y", g.concat(&[g.weight(infos[0]).cast(F32).squeeze(0), g.weight(infos[1])], 0));
        let mut program = device.compile(&g, &weights).unwrap();
        program.compute().unwrap();
        let hidden = f32::NEG_INFINITY;
        assert_eq!(program.get::<f32>("y").unwrap(), [2048.0, hidden, 2049.0, hidden]);
    }
    write([1.0, 70_000.0]);
    assert!(matches!(cpu().load_safetensors_as(&path, F16), Err(Error::NotFinite(_))));
    assert!(matches!(cpu().load_safetensors_as(&path, I32), Err(Error::Invalid(_))));
    assert_eq!(cpu().load_safetensors_as(&path, BF16).unwrap().info("matrix").unwrap().dtype, BF16);
}
