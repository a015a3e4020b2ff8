//! A damaged file is neither used nor left in the cache.

use std::sync::atomic::AtomicUsize;

use super::*;

fn damaged() -> Vec<u8> {
    let mut bytes = content(GGUF);
    bytes[500] ^= 1;
    bytes
}

fn blobs(cache: &TempDir) -> PathBuf {
    repo_folder(cache).join("blobs")
}

#[test]
fn a_damaged_download_is_fetched_again() {
    let count = AtomicUsize::new(0);
    let server =
        server_with_downloads(move |_, reply| match count.fetch_add(1, Ordering::SeqCst) {
            0 => Reply::new(200, damaged()),
            _ => reply,
        });
    assert_fetches_gguf(&hub(&server, &tempdir().unwrap()));
    assert_eq!(server.downloads().len(), 2);
}

#[test]
fn a_damaged_part_of_an_earlier_run_is_fetched_again() {
    for len in [600, 1000] {
        let (server, cache) = (Server::of(Repo::of(&[GGUF])), tempdir().unwrap());
        fs::create_dir_all(blobs(&cache)).unwrap();
        let part = blobs(&cache).join(hash(&content(GGUF)) + ".incomplete");
        fs::write(part, &damaged()[..len]).unwrap();
        assert_fetches_gguf(&hub(&server, &cache));
    }
}

#[test]
fn a_file_that_is_always_damaged_is_an_error_and_leaves_nothing() {
    let server = server_with_downloads(|_, _| Reply::new(200, damaged()));
    let cache = tempdir().unwrap();
    assert_fails(&hub(&server, &cache), "SHA-256");
    assert!(names(&blobs(&cache)).is_empty());
}

#[test]
fn a_small_file_is_checked_by_its_git_id() {
    // From `echo hello | git hash-object --stdin`.
    let oid = "ce013625030ba8dba906f756967f9e9ca394464a";
    let listing = json!([{"type": "file", "path": GGUF, "oid": oid, "size": 6}]).to_string();
    for (body, is_accepted) in [("hello\n", true), ("hullo\n", false)] {
        let listing = listing.clone();
        let server = Server::start(move |request| match &request.target {
            target if target.contains("/tree/") => Reply::new(200, listing.clone()),
            _ if request.is_download() => Reply::new(200, body),
            _ => Repo::of(&[]).answer(request),
        });
        assert_eq!(fetch(&hub(&server, &tempdir().unwrap()), "owner/repo").is_ok(), is_accepted);
    }
}

#[test]
fn damage_in_the_cache_is_found_with_or_without_an_earlier_verification() {
    for was_verified in [true, false] {
        let (server, cache) = (Server::of(Repo::of(&[GGUF])), tempdir().unwrap());
        let path = fetch(&hub(&server, &cache), "owner/repo").unwrap();
        if !was_verified {
            fs::remove_dir_all(repo_folder(&cache).join("vkgraph/verified")).unwrap();
        }
        // Longer than a tick of the file system's clock.
        thread::sleep(Duration::from_millis(20));
        fs::write(path, damaged()).unwrap();
        assert_fetches_gguf(&hub(&server, &cache));
    }
}

#[test]
#[cfg(unix)]
fn another_programs_damaged_blob_is_removed_even_offline() {
    use std::os::unix::fs::symlink;

    let (server, cache) = (Server::of(Repo::of(&[GGUF])), tempdir().unwrap());
    let (snapshot, hash) =
        (repo_folder(&cache).join("snapshots").join(COMMIT), hash(&content(GGUF)));
    let shared = cache.path().join("blobs");
    for folder in [&snapshot, &blobs(&cache), &shared] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(shared.join("x"), damaged()).unwrap();
    symlink("../../blobs/x", blobs(&cache).join(&hash)).unwrap();
    symlink(format!("../../blobs/{hash}"), snapshot.join(GGUF)).unwrap();

    assert_fails(&hub(&server, &cache).offline(true), "not complete");
    assert!(names(&shared).is_empty() && names(&blobs(&cache)).is_empty());
    assert_fetches_gguf(&hub(&server, &cache));
}

#[test]
#[cfg(unix)]
fn a_checkpoint_is_not_used_without_the_file_that_was_damaged() {
    let server = Server::of(Repo::of(&["config.json", "chat_template.jinja", "model.safetensors"]));
    let cache = tempdir().unwrap();
    let folder = fetch(&hub(&server, &cache), "owner/repo").unwrap();
    fs::remove_dir_all(repo_folder(&cache).join("vkgraph")).unwrap();
    fs::write(folder.join("chat_template.jinja"), "damaged").unwrap();
    for _ in 0..2 {
        assert_fails(&hub(&server, &cache).offline(true), "not complete");
    }
}

#[test]
fn a_file_is_hashed_only_once() {
    let server = Server::of(Repo(vec![(GGUF.into(), vec![7; 16 << 20])]));
    let cache = tempdir().unwrap();
    let hashes = || {
        let mut hashes = false;
        let name = "owner/repo".parse().unwrap();
        hub(&server, &cache).fetch(&name, |progress| hashes |= progress.verifying).unwrap();
        hashes
    };
    assert_eq!([hashes(), hashes()], [true, false]);
    fs::remove_dir_all(repo_folder(&cache).join("vkgraph")).unwrap();
    assert_eq!([hashes(), hashes()], [true, false]);
    assert_eq!(server.downloads().len(), 1);
}
