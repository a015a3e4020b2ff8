//! Downloads by the `vkgraph` program, which reads the environment.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;

use super::*;

/// What the command writes to stderr.
fn run(server: &Server, cache: &TempDir, line: &str, variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_vkgraph"));
    command.args(line.split(' ')).current_dir(cache.path()).env_clear();
    for name in ["HF_HOME", "HF_HUB_CACHE", "VKGRAPH_CACHE_DIR"] {
        command.env(name, cache.path());
    }
    command.env("HF_ENDPOINT", server.url()).envs(variables.iter().copied());
    String::from_utf8(command.output().unwrap().stderr).unwrap()
}

/// Plays a SOCKS5 proxy for one connection, which it leads to `server`.
fn relay(mut client: TcpStream, server: &str) -> io::Result<()> {
    let mut greeting = [0; 2];
    client.read_exact(&mut greeting)?;
    client.read_exact(&mut vec![0; greeting[1].into()])?;
    client.write_all(&[5, 0])?;
    // A request with an IPv4 address.
    client.read_exact(&mut [0; 10])?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    let server = TcpStream::connect(server)?;
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &client, &mut &server));
        io::copy(&mut &server, &mut &client)?;
        client.shutdown(Shutdown::Both)
    })
}

#[test]
fn a_socks_proxy_is_used_or_named_but_never_bypassed() {
    let (direct, behind) = (Server::of(Repo::of(&[GGUF])), Server::of(Repo::of(&[GGUF])));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("socks5://{}", listener.local_addr().unwrap());
    let target = behind.url().replace("http://", "");
    thread::spawn(move || {
        // The commit, the listing and the file. Then it hangs up on everyone.
        for (count, client) in listener.incoming().flatten().enumerate() {
            if count < 3 {
                relay(client, &target).ok();
            }
        }
    });
    let through =
        |url| run(&direct, &tempdir().unwrap(), "inspect owner/repo", &[("ALL_PROXY", url)]);
    let stderr = through(&url);
    assert_eq!(behind.downloads().len(), 1, "{stderr}");
    for (url, words) in [(&*url, "SOCKS5 proxy in ALL_PROXY"), ("socks6://a", "ALL_PROXY is not")] {
        let stderr = through(url);
        assert!(stderr.contains(words), "{stderr}");
    }
    assert!(direct.requests().is_empty());
}

#[test]
fn a_checkpoint_that_cannot_be_converted_is_refused_before_its_weights() {
    for (line, paths) in [
        ("inspect hf.co/owner/repo", &["config.json", "model.safetensors"][..]),
        ("convert owner/repo -o out", &["config.json", "model.safetensors", GGUF]),
    ] {
        let mut repo = Repo::of(paths);
        repo.0[0].1 = br#"{"model_type": "unheard_of"}"#.into();
        let server = Server::of(repo);
        let stderr = run(&server, &tempdir().unwrap(), line, &[]);
        assert!(stderr.contains("unheard_of"), "{stderr}");
        assert_eq!(server.downloads().len(), 1);
    }
}

#[test]
fn a_cache_that_takes_no_records_is_still_hashed_only_once() {
    let server = Server::of(Repo(vec![(GGUF.into(), vec![7; 16 << 20])]));
    let cache = tempdir().unwrap();
    // Permissions would not stop the superuser, but a file in the folder's place does.
    fs::create_dir_all(repo_folder(&cache)).unwrap();
    fs::write(repo_folder(&cache).join("vkgraph"), "").unwrap();
    let variables = [("HF_HUB_DISABLE_SYMLINKS", "1")];
    let hashes = || run(&server, &cache, "inspect owner/repo", &variables).contains("verifying");
    assert_eq!([hashes(), hashes()], [true, false]);
    let file = repo_folder(&cache).join("snapshots").join(COMMIT).join(GGUF);
    assert!(file.is_file() && !file.is_symlink());
}

#[test]
fn a_model_gets_its_projector_only_for_images() {
    let golden = |name: &str| fs::read(crate::vision::golden(name)).unwrap();
    let files = |names: &[&str]| {
        let file = |name: &&str| (name.to_string(), golden(&format!("idefics3/{name}")));
        Repo(names.iter().map(file).collect())
    };
    let settings =
        ["config.json", "tokenizer.json", "chat_template.jinja", "preprocessor_config.json"];
    let checkpoint = files(&[&settings[..], &["model.safetensors"]].concat());
    for (repo, downloads) in [(files(&["model.gguf", "mmproj.gguf"]), [1, 2]), (checkpoint, [5, 5])]
    {
        let (server, cache) = (Server::of(repo), tempdir().unwrap());
        fs::write(cache.path().join("a.png"), golden("first.png")).unwrap();
        let counts = ["", " --image a.png"].map(|more| {
            let line = format!("run owner/repo -p a -n 1 --device cpu{more}");
            let stderr = run(&server, &cache, &line, &[]);
            assert!(stderr.contains("answer: 1 tokens"), "{stderr}");
            server.downloads().len()
        });
        assert_eq!(counts, downloads);
    }
}
