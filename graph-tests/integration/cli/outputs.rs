//! A command's output never replaces its input.

use std::fs;

use vkgraph::gguf::{Gguf, Metadata, Writer};

use super::Folder;
use crate::llm::tiny::Tiny;

impl Folder {
    #[track_caller]
    fn assert_spares(&self, line: &str, input: &str) {
        let before = fs::read(self.0.path().join(input)).unwrap();
        let (code, _, stderr) = self.run(line, "");
        assert!(code == 1 && stderr.contains("would replace the input"), "{line}: {stderr}");
        assert_eq!(fs::read(self.0.path().join(input)).unwrap(), before);
    }
}

#[test]
fn a_model_is_spared_by_any_name() {
    let folder = Folder::with(&Tiny::named("llama"));
    let path = |name: &str| folder.0.path().join(name);
    fs::create_dir(path("sub")).unwrap();
    fs::hard_link(path("model"), path("hard")).unwrap();
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("model", path("soft")).unwrap();
        std::os::unix::fs::symlink(".", path("here")).unwrap();
    }
    let linked = ["soft", "here/model"].into_iter().filter(|_| cfg!(unix));
    for name in ["model", "./sub/../model", "hard"].into_iter().chain(linked) {
        folder.assert_spares(&format!("logits model --tokens 1 -o {name}"), "model");
        folder.assert_spares(&format!("profile {name} --trace model"), "model");
    }
    fs::write(path("adapter"), "weeks of training").unwrap();
    folder.assert_spares("logits model --tokens 1 --lora adapter -o adapter", "adapter");
}

#[test]
fn every_part_of_a_split_model_is_spared() {
    let folder = Folder::with(&Tiny::named("llama"));
    let whole = Gguf::open(folder.0.path().join("model")).unwrap();
    let names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    let halves = whole.tensors().split_at(3);
    for (number, tensors) in [halves.0, halves.1].into_iter().enumerate() {
        let mut metadata = if number == 0 { whole.metadata().clone() } else { Metadata::new() };
        metadata.insert("split.no", number as u16);
        metadata.insert("split.count", 2_u16);
        metadata.insert("split.tensors.count", whole.tensors().len() as i32);
        let path = folder.0.path().join(names[number]);
        let mut writer = Writer::create(path, &metadata, tensors).unwrap();
        tensors.iter().for_each(|info| writer.write(whole.data(&info.name).unwrap()).unwrap());
        writer.finish().unwrap();
    }
    folder.assert_spares(&format!("logits {} --tokens 1 -o {}", names[0], names[1]), names[1]);
}

#[test]
fn a_checkpoints_files_are_spared_but_not_earlier_results_beside_them() {
    let folder = Folder::with(&Tiny::named("llama"));
    fs::create_dir_all(folder.0.path().join("m/1_Pooling")).unwrap();
    for file in ["m/model.safetensors", "m/tokenizer.json", "m/1_Pooling/config.json"] {
        fs::write(folder.0.path().join(file), "the only copy").unwrap();
        folder.assert_spares(&format!("convert m -o {file}"), file);
        folder.assert_spares(&format!("logits m --tokens 1 -o {file}"), file);
    }
    fs::copy(folder.0.path().join("model"), folder.0.path().join("m/earlier")).unwrap();
    let (_, _, stderr) = folder.run("convert m -o m/earlier", "");
    assert!(stderr.contains("config.json"), "{stderr}");
}

#[test]
fn exec_spares_all_that_it_reads() {
    let folder = Folder::with_graph();
    let exec = "exec graph.json -i in -w weights --device cpu";
    for input in ["graph.json", "in", "weights"] {
        folder.assert_spares(&format!("{exec} -o {input}"), input);
        folder.assert_spares(&format!("{exec} -o out --save-state {input}"), input);
    }
    let (code, _, stderr) = folder.run(&format!("{exec} -o out --save-state ./out"), "");
    assert!(code == 1 && stderr.contains("cannot both"), "{stderr}");
    assert!(!folder.0.path().join("out").exists());
}
