//! The hub client against a mock server.

#[cfg(feature = "cli")]
mod command;
mod hashes;
mod server;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::json;
use server::{COMMIT, Reply, Repo, Request, Server, content, hash};
use tempfile::{TempDir, tempdir};
use vkgraph::hub::Hub;

const GGUF: &str = "m-Q4_K_M.gguf";

fn hub(server: &Server, cache: &TempDir) -> Hub {
    Hub::new(cache.path()).endpoint(server.url())
}

fn fetch(hub: &Hub, name: &str) -> Result<PathBuf, String> {
    hub.fetch(&name.parse().unwrap(), |_| {}).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_fetches_gguf(hub: &Hub) {
    assert_eq!(fs::read(fetch(hub, "owner/repo").unwrap()).unwrap(), content(GGUF));
}

#[track_caller]
fn assert_fails(hub: &Hub, words: &str) {
    let error = fetch(hub, "owner/repo").unwrap_err();
    assert!(error.contains(words), "{error}");
}

/// A repository of one GGUF file, whose downloads pass through `change`.
fn server_with_downloads(
    change: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static,
) -> Server {
    let repo = Repo::of(&[GGUF]);
    Server::start(move |request| {
        let reply = repo.answer(request);
        if request.is_download() { change(request, reply) } else { reply }
    })
}

fn repo_folder(cache: &TempDir) -> PathBuf {
    cache.path().join("models--owner--repo")
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_download_lands_in_the_standard_layout_and_is_not_asked_for_again() {
    let (server, cache) = (Server::of(Repo::of(&[GGUF, "m-Q8_0.gguf"])), tempdir().unwrap());
    let mut reports = Vec::new();
    let path = hub(&server, &cache)
        .fetch(&"owner/repo".parse().unwrap(), |p| {
            reports.push((p.file.to_owned(), p.done, p.total))
        })
        .unwrap();

    let folder = repo_folder(&cache);
    assert_eq!(path, folder.join("snapshots").join(COMMIT).join(GGUF));
    assert_eq!(names(&folder.join("blobs")), [hash(&content(GGUF))]);
    assert_eq!(fs::read_to_string(folder.join("refs/main")).unwrap(), COMMIT);
    assert_eq!(reports.first().unwrap(), &(GGUF.into(), 0, 1000));
    assert_eq!(reports.pop().unwrap(), (GGUF.into(), 1000, 1000));
    assert!(reports.iter().all(|report| report.1 < 1000));

    let requests = server.requests().len();
    assert_fetches_gguf(&hub(&server, &cache));
    assert_fetches_gguf(&hub(&server, &cache).offline(true));
    let error = fetch(&hub(&server, &cache).offline(true), "owner/repo:Q8_0").unwrap_err();
    assert!(error.contains("HF_HUB_OFFLINE"), "{error}");
    assert_eq!(server.requests().len(), requests);
}

#[test]
fn a_split_file_comes_with_all_its_parts_or_not_at_all() {
    let parts = ["Q8_0/m x-00001-of-00002.gguf", "Q8_0/m x-00002-of-00002.gguf"];
    let (server, cache) = (Server::of(Repo::of(&[parts[1], GGUF, parts[0]])), tempdir().unwrap());
    let first = fetch(&hub(&server, &cache), "owner/repo:q8_0").unwrap();
    assert_eq!(fs::read(&first).unwrap(), content(parts[0]));
    let second = first.with_file_name("m x-00002-of-00002.gguf");
    assert_eq!(fs::read(second).unwrap(), content(parts[1]));
    assert_eq!(server.downloads().len(), 2);
    assert_eq!(fetch(&hub(&server, &cache), &format!("owner/repo:{}", parts[1])).unwrap(), first);

    let (server, cache) = (Server::of(Repo::of(&parts[..1])), tempdir().unwrap());
    assert_fails(&hub(&server, &cache), parts[1]);
    assert!(server.downloads().is_empty());
}

#[test]
fn a_checkpoint_comes_with_just_what_conversion_reads() {
    let index = "model.safetensors.index.json";
    let wanted = ["a.safetensors", "b.safetensors", "config.json", index, "tokenizer.json"];
    let unwanted = ["README.md", "consolidated.safetensors", "onnx/config.json", "vocab.json"];
    let mut repo = Repo::of(&[&wanted[..], &unwanted].concat());
    let shards = json!({"weight_map": {"x": wanted[0], "y": wanted[1], "z": wanted[0]}});
    repo.0[3].1 = shards.to_string().into();
    let (server, cache) = (Server::of(repo), tempdir().unwrap());
    assert_eq!(names(&fetch(&hub(&server, &cache), "owner/repo").unwrap()), wanted);
    let error = fetch(&hub(&server, &cache), "owner/repo:Q4_0").unwrap_err();
    assert!(error.contains("no GGUF files"), "{error}");
}

#[test]
fn a_checkpoint_comes_with_its_modules_and_named_templates() {
    let paths = [
        "modules.json",
        "1_Pool/config.json",
        "2_Dense/config.json",
        "2_Dense/model.safetensors",
        "additional_chat_templates/tool_use.jinja",
        "config.json",
        "model.safetensors",
    ];
    let mut repo = Repo::of(&paths);
    repo.0[0].1 = json!([{"path": ""}, {"path": "1_Pool"}, {"path": "2_Dense"}]).to_string().into();
    let (server, cache) = (Server::of(repo), tempdir().unwrap());
    let folder = fetch(&hub(&server, &cache), "owner/repo").unwrap();
    for path in &paths[1..] {
        assert_eq!(fs::read(folder.join(path)).unwrap(), content(path));
    }
}

#[test]
#[cfg(all(unix, feature = "cli"))]
fn a_full_disk_or_a_kill_leaves_the_old_revision_whole_and_the_new_one_resumable() {
    use crate::process::{Cut, cut_short};

    let new = content("new").repeat(100);
    for cut in [Cut::FullDisk, Cut::Kill] {
        let cache = tempdir().unwrap();
        let old = repo_folder(&cache).join("snapshots").join("f".repeat(40)).join(GGUF);
        fs::create_dir_all(old.parent().unwrap()).unwrap();
        fs::write(&old, content(GGUF)).unwrap();
        let server = Server::of(Repo(vec![(GGUF.into(), new.clone())]));
        cut_short(cut, |vkgraph| {
            vkgraph.args(["inspect", "owner/repo"]).env_clear().env("HF_ENDPOINT", server.url());
            vkgraph.env("HF_HOME", cache.path()).env("HF_HUB_CACHE", cache.path());
        });
        assert_eq!(names(&repo_folder(&cache).join("blobs")), [hash(&new) + ".incomplete"]);
        assert_fetches_gguf(&hub(&server, &cache).offline(true));

        assert_eq!(fs::read(fetch(&hub(&server, &cache), "owner/repo").unwrap()).unwrap(), new);
        assert!(server.downloads()[1].range_start().is_some());
    }
}

#[test]
fn what_another_program_cached_is_used_online_offline_and_when_the_hub_is_down() {
    let cache = tempdir().unwrap();
    let snapshot = repo_folder(&cache).join("snapshots").join(COMMIT);
    fs::create_dir_all(&snapshot).unwrap();
    fs::write(snapshot.join(GGUF), content(GGUF)).unwrap();

    let down = Server::start(|_| Reply::new(503, "").with("retry-after", "0"));
    assert_fetches_gguf(&hub(&down, &cache).offline(true));
    assert!(down.requests().is_empty());
    assert_fetches_gguf(&hub(&down, &cache));
    let up = Server::of(Repo::of(&[GGUF]));
    assert_fetches_gguf(&hub(&up, &cache));
    assert!(up.downloads().is_empty());
}

#[test]
fn a_broken_connection_resumes_for_as_long_as_it_gains_ground() {
    let (server, cache) = (server_with_downloads(|_, reply| reply.cut(150)), tempdir().unwrap());
    assert_fetches_gguf(&hub(&server, &cache));
    let starts: Vec<_> = server.downloads().iter().filter_map(Request::range_start).collect();
    assert_eq!(starts, [150, 300, 450, 600, 750, 900]);
}

#[test]
fn a_failed_download_leaves_no_final_name_and_a_later_run_resumes_it() {
    let cache = tempdir().unwrap();
    let failing = server_with_downloads(|request, reply| match request.range_start() {
        None => reply.cut(400),
        Some(_) => Reply::new(500, "").with("retry-after", "0"),
    });
    assert_fails(&hub(&failing, &cache), "500");
    assert_eq!(names(&repo_folder(&cache)), ["blobs"]);
    assert_eq!(names(&repo_folder(&cache).join("blobs")), [hash(&content(GGUF)) + ".incomplete"]);

    let server = Server::of(Repo::of(&[GGUF]));
    assert_fetches_gguf(&hub(&server, &cache));
    assert_eq!(server.downloads()[0].range_start(), Some(400));
}

#[test]
fn a_server_that_ignores_ranges_still_gives_the_right_file() {
    let server = server_with_downloads(|request, reply| match request.range_start() {
        None => reply.cut(400),
        Some(_) => Reply::new(200, content(GGUF)),
    });
    assert_fetches_gguf(&hub(&server, &tempdir().unwrap()));
}

#[test]
fn a_file_of_the_wrong_size_is_refused_and_does_not_spoil_the_next_download() {
    let replies: [fn() -> Reply; 3] = [
        || Reply::new(200, "<html>Sign in to this network</html>"),
        || Reply::unsized_body(vec![0; 999]),
        || Reply::unsized_body(vec![0; 1001]),
    ];
    for reply in replies {
        let cache = tempdir().unwrap();
        assert_fails(&hub(&server_with_downloads(move |_, _| reply()), &cache), "1000 bytes");
        assert_fetches_gguf(&hub(&Server::of(Repo::of(&[GGUF])), &cache));
    }
}

#[test]
fn a_damaged_cache_entry_is_downloaded_again() {
    let (server, cache) = (Server::of(Repo::of(&[GGUF])), tempdir().unwrap());
    fs::write(fetch(&hub(&server, &cache), "owner/repo").unwrap(), "cut").unwrap();
    assert_fetches_gguf(&hub(&server, &cache));
}

#[test]
fn a_silent_server_times_out_and_is_asked_again() {
    let server = server_with_downloads(|request, reply| match request.range_start() {
        None => reply.cut(400).stall(),
        Some(_) => reply,
    });
    assert_fetches_gguf(&hub(&server, &tempdir().unwrap()).timeout(Duration::from_secs(1)));
}

#[test]
fn simultaneous_fetches_download_once() {
    let server = server_with_downloads(|_, reply| {
        thread::sleep(Duration::from_millis(200));
        reply
    });
    let cache = tempdir().unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_fetches_gguf(&hub(&server, &cache)));
        }
    });
    assert_eq!(server.downloads().len(), 1);
}

#[test]
fn a_stalled_holder_of_the_lock_is_not_waited_for_forever() {
    let (server, cache) = (Server::of(Repo::of(&[GGUF])), tempdir().unwrap());
    let locks = cache.path().join(".locks/models--owner--repo");
    fs::create_dir_all(&locks).unwrap();
    let lock = fs::File::create(locks.join(hash(&content(GGUF)) + ".lock")).unwrap();
    lock.lock().unwrap();
    assert_fails(&hub(&server, &cache).timeout(Duration::from_millis(200)), "stalled");
}

#[test]
fn the_token_follows_redirects_within_the_hub_only() {
    let repo = Repo::of(&[GGUF]);
    let storage = server_with_downloads(|_, reply| reply.cut(600));
    let storage_url = storage.url();
    let server = Server::start(move |request| {
        if request.target.contains("/old/name/") {
            Reply::new(307, "").with("location", &request.target.replace("old/name", "owner/repo"))
        } else if request.is_download() {
            Reply::new(302, "").with("location", &format!("{storage_url}{}", request.target))
        } else {
            repo.answer(request)
        }
    });
    let cache = tempdir().unwrap();
    let path = fetch(&hub(&server, &cache).token("secret"), "old/name").unwrap();
    assert_eq!(fs::read(path).unwrap(), content(GGUF));
    assert!(server.requests().iter().all(|r| r.headers["authorization"] == "Bearer secret"));
    assert!(storage.requests().iter().all(|r| !r.headers.contains_key("authorization")));
    assert_eq!(storage.requests()[1].range_start(), Some(600));
}

#[test]
fn a_listing_is_read_to_its_last_page() {
    let repo = Repo::of(&["m-Q8_0.gguf", "README.md", GGUF]);
    let server = Server::start(move |request| {
        if !request.target.contains("/tree/") {
            return repo.answer(request);
        }
        let page = request.target.split_once("cursor=").map_or(0, |(_, n)| n.parse().unwrap());
        let folder = json!({"type": "directory", "path": "x.gguf", "oid": COMMIT, "size": 0});
        let reply = Reply::new(200, json!([folder, repo.listing()[page]]).to_string());
        let host = &request.headers["host"];
        let link = format!("<http://{host}/tree/x?cursor={}>; rel=\"next\"", page + 1);
        if page < 2 { reply.with("link", &link) } else { reply }
    });
    assert_fetches_gguf(&hub(&server, &tempdir().unwrap()));
}

#[test]
fn refusals_name_the_cause_and_the_remedy() {
    type Refusal = fn() -> Reply;
    let cases: [(Refusal, &str); 8] = [
        (|| Reply::new(401, "").with("x-error-code", "RepoNotFound"), "check the name, or set HF_"),
        (|| Reply::new(403, "").with("x-error-code", "GatedRepo"), "accept its terms"),
        (
            || Reply::new(403, "").with("x-error-message", "Access is disabled"),
            "Access is disabled",
        ),
        (|| Reply::new(429, "").with("ratelimit", "\"api\";r=0;t=250"), "try again in 250 s"),
        (|| Reply::new(502, "").with("retry-after", "0"), "502 Bad Gateway; tried 4 times"),
        (|| Reply::new(200, "<html>"), "does not answer like a hub"),
        (|| Reply::new(302, "").with("location", "/again"), "too many redirects"),
        (|| Reply::new(200, r#"{"sha": "../.."}"#), "invalid commit"),
    ];
    for (reply, words) in cases {
        assert_fails(&hub(&Server::start(move |_| reply()), &tempdir().unwrap()), words);
    }
}

#[test]
fn a_rate_limit_is_waited_out() {
    let limited = AtomicBool::new(true);
    let server = server_with_downloads(move |_, reply| {
        if limited.swap(false, Ordering::SeqCst) { Reply::new(429, "") } else { reply }
    });
    assert_fetches_gguf(&hub(&server, &tempdir().unwrap()));
}

#[test]
fn names_from_the_server_stay_inside_the_cache() {
    let good_hash = hash(b"");
    for (path, oid, words) in [
        ("../../../../out.gguf", good_hash.as_str(), "neither a GGUF file"),
        (GGUF, "../../../out", "invalid hash"),
        (GGUF, "****", "gated"),
    ] {
        let listing = json!([{"type": "file", "path": path, "oid": oid, "size": 3}]).to_string();
        let server = Server::start(move |request| match &request.target {
            target if target.contains("/tree/") => Reply::new(200, listing.clone()),
            _ if request.is_download() => Reply::new(200, "abc"),
            _ => Repo::of(&[]).answer(request),
        });
        let outer = tempdir().unwrap();
        assert_fails(&Hub::new(outer.path().join("cache")).endpoint(server.url()), words);
        assert!(names(outer.path()).is_empty());
    }
}

#[test]
fn the_projector_is_the_best_type_of_the_models_own() {
    for (name, paths, expected) in [
        (
            "owner/repo",
            &[GGUF, "mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"][..],
            Some(3),
        ),
        ("owner/repo", &["m-Q8_0.gguf", "mmproj-m-Q8_0.gguf", "mmproj-m-f16.gguf"], Some(2)),
        (
            "owner/repo:m-7b.gguf",
            &["m-7b.gguf", "mmproj-m-2b-F16.gguf", "m-7b.mmproj.gguf"],
            Some(2),
        ),
        ("owner/repo", &[GGUF, "mmproj.md"], None),
    ] {
        let (server, cache) = (Server::of(Repo::of(paths)), tempdir().unwrap());
        for offline in [false, true] {
            let hub = hub(&server, &cache).offline(offline);
            let path = hub.fetch_projector(&name.parse().unwrap(), |_| {}).unwrap();
            assert_eq!(path.map(|it| fs::read(it).unwrap()), expected.map(|it| content(paths[it])));
        }
        assert_eq!(server.downloads().len(), expected.iter().len());
    }
}

#[cfg(feature = "onnx")]
#[test]
fn an_onnx_model_comes_with_its_external_data() {
    use vkgraph::onnx::Model;

    let file = |name| (format!("onnx/{name}"), fs::read(crate::onnx::golden(name)).unwrap());
    let server = Server::of(Repo(["external.onnx", "external.data", "qdq.onnx"].map(file).into()));
    let (cache, name) = (tempdir().unwrap(), "owner/repo:onnx/external.onnx".parse().unwrap());
    for hub in [hub(&server, &cache), hub(&server, &cache).offline(true)] {
        let path = hub.fetch_file(&name, |path| Model::external_files(path), |_| {}).unwrap();
        assert_eq!(Model::open(path).unwrap().paths().len(), 2);
    }
    assert_eq!(server.downloads().len(), 2);
}
