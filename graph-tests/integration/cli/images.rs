//! `run --image`, and `convert` for a model that sees.

use std::fs;

use super::Folder;
use crate::vision::golden;

const FLAGS: &str = "--device cpu --temp 0 -n 8";

/// It has the checkpoint `seeing`, and two images.
fn folder() -> Folder {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("seeing")).unwrap();
    for entry in fs::read_dir(golden("idefics3")).unwrap().flatten() {
        fs::copy(entry.path(), folder.path().join("seeing").join(entry.file_name())).unwrap();
    }
    for name in ["first.png", "second.png"] {
        fs::copy(golden(name), folder.path().join(name)).unwrap();
    }
    Folder(folder)
}

#[test]
fn a_checkpoint_brings_its_projector_and_convert_writes_it() {
    let folder = folder();
    let ask = |model: &str, images: &str| {
        folder.stdout(&format!("run {model} {images} -p What? {FLAGS}"))
    };
    let both = "--image first.png --image second.png";
    let answer = ask("seeing", both);
    assert_ne!(answer, ask("seeing", "--image first.png"));
    assert_eq!(answer, ask("seeing/model.gguf --mmproj seeing/mmproj.gguf", both));

    let (_, _, stderr) = folder.run("convert seeing -o out.gguf", "");
    assert!(stderr.contains("--mmproj mmproj-out.gguf"), "{stderr}");
    assert_eq!(answer, ask("out.gguf --mmproj mmproj-out.gguf", both));
    let (code, stdout, _) = folder.run(&format!("run seeing {both} {FLAGS}"), "What?\nMore.\n");
    assert!(code == 0 && stdout.starts_with(&answer), "{stdout}");
}

#[test]
fn what_is_wrong_with_an_image_is_said() {
    let folder = folder();
    for (line, words) in [
        ("seeing/model.gguf --image first.png", "name its mmproj file with --mmproj"),
        ("seeing --image third.png", "third.png"),
        ("seeing --image seeing/config.json", "seeing/config.json is no PNG"),
        ("seeing --image first.png -c 32", "context"),
        ("seeing --image first.png --raw", "cannot be used with"),
    ] {
        let (code, _, stderr) = folder.run(&format!("run {line} -p a {FLAGS}"), "");
        assert!(code != 0 && stderr.contains(words), "{line}: {stderr}");
    }
}
