//! Which files of a repository make up the model that was asked for.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::name::{ModelName, RepoFile};
use crate::error::{Error, Result};
use crate::formats::safetensors::{INDEX_FILE, Index, SINGLE_FILE};
use crate::formats::text::read_json;

/// Tried in this order when the name has no `:QUANT`.
const DEFAULT_QUANTS: [&str; 8] =
    ["Q4_K_M", "Q4_0", "MXFP4", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16"];

/// Words for GGUF files that accompany a model: projectors and the drafters of speculative
/// decoding. A file or folder whose name starts with one is no model. Later in a name, one may also
/// mark a whole model that includes such a part.
const COMPANIONS: [&str; 5] = ["mmproj", "mtp", "eagle3", "dflash", "dspark"];
/// Words that companions have, and the names of some models too.
const DOUBTFUL: [&str; 4] = ["lora", "adapter", "draft", "vocoder"];

/// What conversion reads beside the weights.
const CHECKPOINT_SETTINGS: [&str; 10] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "embedding_config.json",
    "sentence_bert_config.json",
    MODULES,
];
/// What it also reads of a checkpoint that sees images.
const PROCESSOR_SETTINGS: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
/// The types of a projector, the best for its size first.
const PROJECTOR_TYPES: [&str; 4] = ["F16", "BF16", "Q8_0", "F32"];
const MODULES: &str = "modules.json";
const NAMED_TEMPLATES: &str = "additional_chat_templates/";

#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub name: &'a ModelName,
    pub format: Format,
}

#[derive(Clone, Copy)]
pub(super) enum Format {
    /// GGUF if there is a model in it, or else the checkpoint.
    Any,
    /// The same, or a model's companion if the name has its whole path.
    Drafter,
    Checkpoint,
    /// The `mmproj` file that goes with the GGUF model. Without one, the result is the snapshot.
    Projector,
    /// The file that is named, and those that this finds it to need, relative to its folder.
    File(fn(&Path) -> Result<Vec<String>>),
}

/// Calls `provide` for each file of the model, which must put it into `snapshot`, and returns the
/// model's path. `check` judges a checkpoint before its weights are provided.
pub(super) fn gather(
    Wanted { name, format }: Wanted,
    files: &[RepoFile],
    snapshot: &Path,
    check: impl FnOnce(&Path) -> Result<()>,
    mut provide: impl FnMut(&RepoFile) -> Result<()>,
) -> Result<PathBuf> {
    let find = |path: &str| files.iter().find(|file| file.path == path);
    let require = |path: &str| {
        find(path).ok_or_else(|| Error::Invalid(format!("{} lacks the file {path:?}", name.repo)))
    };

    if let Format::File(needs) = format {
        let path = name.quant.as_deref().unwrap_or_default();
        let (file, folder) = (require(path)?, &path[..path.rfind('/').map_or(0, |at| at + 1)]);
        provide(file)?;
        for other in needs(&file.path_in(snapshot))? {
            provide(require(&format!("{folder}{}", other.trim_start_matches("./")))?)?;
        }
        return Ok(file.path_in(snapshot));
    }
    if let Format::Projector = format {
        let projector = choose_gguf(name, files)?.and_then(|model| choose_projector(model, files));
        projector.map(provide).transpose()?;
        return Ok(projector.map_or(snapshot.to_owned(), |file| file.path_in(snapshot)));
    }
    let named = name.quant.as_deref().filter(|path| path.ends_with(".gguf")).and_then(find);
    let gguf = match format {
        Format::Drafter if named.is_some() => named,
        Format::Any | Format::Drafter => choose_gguf(name, files)?,
        Format::Checkpoint | Format::Projector | Format::File(_) => None,
    };
    if let Some(gguf) = gguf {
        // All parts are looked up first, so that a missing one costs no download.
        let parts: Vec<_> = match split_name(&gguf.path) {
            Some((stem, _, count)) => (1..=count)
                .map(|part| require(&format!("{stem}-{part:05}-of-{count:05}.gguf")))
                .collect::<Result<_>>()?,
            None => vec![gguf],
        };
        parts.iter().copied().try_for_each(provide)?;
        return Ok(parts[0].path_in(snapshot));
    }

    let Some(weights) = find(SINGLE_FILE).or(find(INDEX_FILE)) else {
        let lacks = match format {
            Format::Any | Format::Drafter => "neither a GGUF file of a model nor a",
            Format::Checkpoint | Format::Projector | Format::File(_) => "no",
        };
        return Err(Error::Unsupported(format!(
            "{} has {lacks} {SINGLE_FILE} checkpoint",
            name.repo
        )));
    };
    require("config.json")?;
    let templates = files.iter().filter(|file| file.path.starts_with(NAMED_TEMPLATES));
    CHECKPOINT_SETTINGS.into_iter().filter_map(find).chain(templates).try_for_each(&mut provide)?;
    let config = read_json::<serde_json::Value>(snapshot.join("config.json"));
    if config.is_ok_and(|config| config["vision_config"].is_object()) {
        PROCESSOR_SETTINGS.into_iter().filter_map(find).try_for_each(&mut provide)?;
    }
    let modules = match find(MODULES) {
        Some(list) => module_folders(&list.path_in(snapshot))?,
        None => Vec::new(),
    };
    let of_modules = |file| modules.iter().filter_map(move |it| find(&format!("{it}/{file}")));
    of_modules("config.json").try_for_each(&mut provide)?;
    check(snapshot)?;

    let mut shards = vec![weights];
    if weights.path == INDEX_FILE {
        provide(weights)?;
        let Index { weight_map } = read_json(weights.path_in(snapshot))?;
        let names: BTreeSet<_> = weight_map.into_values().collect();
        shards = names.iter().map(|shard| require(shard)).collect::<Result<_>>()?;
    }
    // The model's own weights come last, so that a snapshot that has them is whole.
    of_modules(SINGLE_FILE).chain(shards).try_for_each(provide)?;
    Ok(snapshot.to_owned())
}

/// The folders of a sentence-transformers model's steps, such as `1_Pooling` and `2_Dense`.
fn module_folders(list: &Path) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Module {
        path: String,
    }
    Ok(read_json::<Vec<Module>>(list)?.into_iter().map(|module| module.path).collect())
}

/// The GGUF file, or a part of it, that `name` means. `None` if it means a checkpoint.
fn choose_gguf<'a>(name: &ModelName, files: &'a [RepoFile]) -> Result<Option<&'a RepoFile>> {
    let ggufs = files.iter().filter(|file| file.path.to_lowercase().ends_with(".gguf"));
    if let Some(file) = ggufs.clone().find(|file| Some(&file.path) == name.quant.as_ref()) {
        if is_companion(&file.path) {
            return Err(Error::Invalid(format!("{name} is not a model, but accompanies one")));
        }
        return Ok(Some(file));
    }
    let is_first = |file: &&RepoFile| split_name(&file.path).is_none_or(|(_, part, _)| part == 1);
    let mut models: Vec<_> = ggufs.filter(is_first).filter(|it| !is_companion(&it.path)).collect();
    // A doubtful name is taken for a model's only if there is no plainer one.
    let least_doubt = models.iter().map(|file| doubt(&file.path)).min();
    models.retain(|file| Some(doubt(&file.path)) == least_doubt);
    let has_checkpoint = files.iter().any(|file| [SINGLE_FILE, INDEX_FILE].contains(&&*file.path));
    if name.quant.is_none() && has_checkpoint && least_doubt > Some(0) {
        return Ok(None);
    }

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
            return Err(Error::Invalid(format!(
                "{repo} has no GGUF files of a model; leave out :{quant}"
            )));
        }
        Some(quant) => matching(quant),
    };

    // Variants add words to the plain name: `m-UD-Q4_K_M` and `m-Q4_K_M-00001-of-00002`.
    let pieces = |file: &'a RepoFile| file.path.split(['-', '.', '/']).collect::<BTreeSet<_>>();
    let plainest = candidates.iter().copied().min_by_key(|file| file.path.len());
    let list = |files: &[&RepoFile]| files.iter().map(|f| &*f.path).collect::<Vec<_>>().join(", ");
    match plainest {
        Some(file) if candidates.iter().all(|other| pieces(file).is_subset(&pieces(other))) => {
            Ok(Some(file))
        }
        Some(_) => Err(Error::Invalid(format!(
            "{name} could mean several files; name one as {repo}:FILE, out of {}",
            list(&candidates)
        ))),
        None => Err(Error::Invalid(format!("{name} matches none of {}", list(&models)))),
    }
}

/// Where a repository has several models, each projector repeats more of its own model's name.
fn choose_projector<'a>(model: &RepoFile, files: &'a [RepoFile]) -> Option<&'a RepoFile> {
    let of_types = BTreeSet::from_iter(PROJECTOR_TYPES.into_iter().flat_map(words));
    let of_model = &BTreeSet::from_iter(words(&model.path)) - &of_types;
    let is_projector = |path: String| path.contains("mmproj") && path.ends_with(".gguf");
    files.iter().filter(|file| is_projector(file.path.to_lowercase())).min_by_key(|file| {
        let shared = words(&file.path).filter(|word| of_model.contains(word)).count();
        let rank = PROJECTOR_TYPES.iter().take_while(|kind| !has_word(&file.path, kind)).count();
        (Reverse(shared), rank, file.path.len())
    })
}

fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(|c: char| !c.is_alphanumeric()).map(str::to_lowercase)
}

fn is_companion(path: &str) -> bool {
    let starts_with =
        |name, list: &[&str]| words(name).next().is_some_and(|it| list.contains(&&*it));
    let (lower, file) = (path.to_lowercase(), path.rsplit('/').next().unwrap_or(path));
    path.split('/').any(|name| starts_with(name, &COMPANIONS))
        || lower.contains("mmproj")
        // Elsewhere in a name, this says that a model was quantized with an importance matrix.
        || starts_with(file, &["imatrix"])
        || lower.ends_with("imatrix.gguf")
}

/// How many words in a path suggest a companion.
fn doubt(path: &str) -> usize {
    words(path).filter(|word| COMPANIONS.contains(&&**word) || DOUBTFUL.contains(&&**word)).count()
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
    fn a_companion_is_not_taken_for_the_model() {
        for companion in [
            "mtp-m-Q4_K_M.gguf",
            "mtp-Q4_K_M.gguf",
            "MTP/m-Q4_K_M.gguf",
            "m-Q4_K_M-MTP.gguf",
            "eagle3-m-Q4_K_M.gguf",
            "dflash_m.Q4_K_M.gguf",
            "m-LoRA-Q4_K_M.gguf",
            "m.mmproj-Q4_K_M.gguf",
            "imatrix_m-Q4_K_M.gguf",
        ] {
            let paths = [companion, "m-Q8_0.gguf"];
            assert_eq!(chosen("a/b", &paths).unwrap(), paths[1]);
            assert!(chosen("a/b:Q4_K_M", &paths).is_err(), "{companion}");
            assert_eq!(chosen("a/b", &[companion, SINGLE_FILE]).unwrap(), "");
        }
        assert!(chosen("a/b:mtp-m.gguf", &["mtp-m.gguf"]).is_err());
    }

    #[test]
    fn a_drafter_may_be_a_companion_that_is_named_in_full() {
        let file = |path: &str| RepoFile { path: path.into(), size: 0, hash: String::new() };
        let files = ["MTP/mtp-m-Q8_0.gguf", "m-Q8_0.gguf"].map(file);
        for (name, expected) in [("a/b:MTP/mtp-m-Q8_0.gguf", 0), ("a/b:Q8_0", 1), ("a/b", 1)] {
            let wanted = Wanted { name: &name.parse().unwrap(), format: Format::Drafter };
            let path = gather(wanted, &files, Path::new(""), |_| Ok(()), |_| Ok(())).unwrap();
            assert_eq!(path, Path::new(&files[expected].path));
        }
    }

    #[test]
    fn a_model_may_have_a_companions_word_in_its_name() {
        let paths = ["m-MTP-Q4_0.gguf", "mtp-m-Q4_K_M.gguf", "m-MTP-Q8_0.gguf"];
        assert_eq!(chosen("a/b", &paths).unwrap(), paths[0]);
        let paths = ["m-MTP-Q4_0.gguf", "m-imatrix-IQ2_M.gguf", "m-Q8_0.gguf"];
        assert_eq!(chosen("a/b:m-MTP-Q4_0.gguf", &paths).unwrap(), paths[0]);
        assert_eq!(chosen("a/b:IQ2_M", &paths).unwrap(), paths[1]);
    }

    #[test]
    fn different_models_in_one_repository_are_not_chosen_between() {
        let error = chosen("a/b", &["1b-Q4_0.gguf", "7b-Q4_0.gguf"]).unwrap_err().to_string();
        assert!(error.contains("1b-Q4_0.gguf, 7b-Q4_0.gguf"), "{error}");
        assert_eq!(chosen("a/b", &["only.gguf"]).unwrap(), "only.gguf");
    }
}
