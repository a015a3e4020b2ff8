//! Which files of a repository make up the model that was asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::name::{ModelName, RepoFile};
use crate::error::{Error, Result};
use crate::files::read_json;

/// Tried in this order when the name has no `:QUANT`.
const DEFAULT_QUANTS: [&str; 8] =
    ["Q4_K_M", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16"];

/// Words in the names of GGUF files that accompany a model and are not one.
const NOT_A_MODEL: [&str; 2] = ["mmproj", "imatrix.gguf"];

/// What conversion reads beside the weights.
const CHECKPOINT_SETTINGS: [&str; 8] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "modules.json",
    "1_Pooling/config.json",
];

/// Calls `provide` for each file of the model, which must put it into `snapshot`, and returns the
/// model's path.
pub(super) fn gather(
    name: &ModelName,
    files: &[RepoFile],
    snapshot: &Path,
    mut provide: impl FnMut(&RepoFile) -> Result<()>,
) -> Result<PathBuf> {
    let find = |path: &str| files.iter().find(|file| file.path == path);
    let require = |path: &str| {
        find(path).ok_or_else(|| Error::Invalid(format!("{} lacks the file {path:?}", name.repo)))
    };

    if let Some(gguf) = choose_gguf(name, files)? {
        // All parts are looked up first, so that a missing one costs no download.
        let parts: Vec<_> = match split_name(&gguf.path) {
            Some((stem, _, count)) => (1..=count)
                .map(|part| require(&format!("{stem}-{part:05}-of-{count:05}.gguf")))
                .collect::<Result<_>>()?,
            None => vec![gguf],
        };
        parts.into_iter().try_for_each(provide)?;
        return Ok(gguf.path_in(snapshot));
    }

    let mut needed = match (find("model.safetensors"), find("model.safetensors.index.json")) {
        (Some(whole), _) => vec![whole],
        (None, Some(index)) => {
            provide(index)?;
            let shards = shard_names(&index.path_in(snapshot))?;
            shards.iter().map(|shard| require(shard)).collect::<Result<_>>()?
        }
        (None, None) => {
            return Err(Error::Unsupported(format!(
                "{} has neither a GGUF file nor a model.safetensors checkpoint",
                name.repo
            )));
        }
    };
    require("config.json")?;
    needed.extend(CHECKPOINT_SETTINGS.into_iter().filter_map(find));
    // The weights come last, so that a snapshot that has them is whole.
    needed.sort_by_key(|file| file.path.ends_with(".safetensors"));
    needed.into_iter().try_for_each(provide)?;
    Ok(snapshot.to_owned())
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    Ok(read_json::<Index>(index)?.weight_map.into_values().collect())
}

/// The whole GGUF file, or first part, that `name` means. `None` if it means a checkpoint.
fn choose_gguf<'a>(name: &ModelName, files: &'a [RepoFile]) -> Result<Option<&'a RepoFile>> {
    let is_model = |file: &&RepoFile| {
        let path = file.path.to_lowercase();
        path.ends_with(".gguf")
            && !NOT_A_MODEL.iter().any(|word| path.contains(word))
            && split_name(&file.path).is_none_or(|(_, part, _)| part == 1)
    };
    let models: Vec<_> = files.iter().filter(is_model).collect();
    let matching = |quant: &str| -> Vec<_> {
        models.iter().copied().filter(|file| has_word(&file.path, quant)).collect()
    };
    let repo = &name.repo;
    let candidates = match &name.quant {
        None if models.is_empty() => return Ok(None),
        None => (DEFAULT_QUANTS.into_iter().map(matching))
            .find(|found| !found.is_empty())
            .unwrap_or_else(|| models.clone()),
        Some(quant) if models.is_empty() => {
            return Err(Error::Invalid(format!("{repo} has no GGUF files; leave out :{quant}")));
        }
        Some(quant) => matching(quant),
    };

    // Variants add words to the plain name: `m-UD-Q4_K_M` and `m-Q4_K_M-00001-of-00002`.
    let words = |file: &'a RepoFile| file.path.split(['-', '.', '/']).collect::<BTreeSet<_>>();
    let plainest = candidates.iter().copied().min_by_key(|file| file.path.len());
    let list = |files: &[&RepoFile]| files.iter().map(|f| &*f.path).collect::<Vec<_>>().join(", ");
    match plainest {
        Some(file) if candidates.iter().all(|other| words(file).is_subset(&words(other))) => {
            Ok(Some(file))
        }
        Some(_) => Err(Error::Invalid(format!(
            "{name} could mean several files; name one as {repo}:FILE, out of {}",
            list(&candidates)
        ))),
        None => Err(Error::Invalid(format!("{name} matches none of {}", list(&models)))),
    }
}

/// Whether `word` is in `path` as a whole: `F16` is not in `m-BF16`, nor `Q6_K` in `m-Q6_K_L`.
fn has_word(path: &str, word: &str) -> bool {
    let path = path.to_lowercase();
    path.match_indices(&word.to_lowercase()).any(|(start, found)| {
        let (before, after) = (&path[..start], &path[start + found.len()..]);
        !before.ends_with(char::is_alphanumeric)
            && !after.starts_with(|c: char| c.is_alphanumeric() || c == '_')
    })
}

/// The stem, part and count of `stem-00001-of-00003.gguf`.
fn split_name(path: &str) -> Option<(&str, u32, u32)> {
    let (rest, count) = path.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let number = |digits: &str| digits.parse().ok().filter(|&n| n > 0 && digits.len() == 5);
    Some((stem, number(part)?, number(count)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(name: &str, paths: &[&str]) -> Result<String> {
        let file = |path: &&str| RepoFile { path: (*path).into(), size: 0, hash: String::new() };
        let files: Vec<_> = paths.iter().map(file).collect();
        Ok(choose_gguf(&name.parse()?, &files)?.map(|file| file.path.clone()).unwrap_or_default())
    }

    #[test]
    fn a_quant_is_matched_as_a_whole_word() {
        let paths = [
            "mmproj-F16.gguf",
            "m-BF16.gguf",
            "m.f16.gguf",
            "m-Q6_K_L.gguf",
            "m-Q6_K.gguf",
            "m-UD-Q4_K_M.gguf",
            "m-Q4_K_M.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
        ];
        for (name, path) in [
            ("a/b", "m-Q4_K_M.gguf"),
            ("a/b:F16", "m.f16.gguf"),
            ("a/b:q6_k", "m-Q6_K.gguf"),
            ("a/b:UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
            ("a/b:m-BF16.gguf", "m-BF16.gguf"),
            ("a/b:Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ] {
            assert_eq!(chosen(name, &paths).unwrap(), path);
        }
        assert!(chosen("a/b:Q4_K", &paths).unwrap_err().to_string().contains("m-Q6_K.gguf"));
    }

    #[test]
    fn different_models_in_one_repository_are_not_chosen_between() {
        let error = chosen("a/b", &["1b-Q4_0.gguf", "7b-Q4_0.gguf"]).unwrap_err().to_string();
        assert!(error.contains("1b-Q4_0.gguf, 7b-Q4_0.gguf"), "{error}");
        assert_eq!(chosen("a/b", &["only.gguf"]).unwrap(), "only.gguf");
    }
}
