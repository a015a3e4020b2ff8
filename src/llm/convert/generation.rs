//! How the model wants to be prompted and sampled: its chat templates and `generation_config.json`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use super::config::Config;
use crate::files::read_text;
use crate::gguf::{Metadata, Strings};
use crate::{Error, Result};

/// The keys under `general.sampling`, each with the settings that it comes from.
const NUMBERS: [(&str, &[&str]); 8] = [
    ("temp", &["temperature"]),
    ("top_p", &["top_p"]),
    ("min_p", &["min_p"]),
    ("penalty_repeat", &["penalty_repeat", "repetition_penalty"]),
    ("xtc_probability", &["xtc_probability"]),
    ("xtc_threshold", &["xtc_threshold"]),
    ("mirostat_tau", &["mirostat_tau"]),
    ("mirostat_eta", &["mirostat_eta"]),
];
const INTEGERS: [&str; 3] = ["top_k", "penalty_last_n", "mirostat"];

const DEFAULT_TEMPLATE: &str = "default";

pub(super) fn describe_sampling(settings: &Config, metadata: &mut Metadata) -> Result<()> {
    let key = |name| format!("general.sampling.{name}");
    for (name, sources) in NUMBERS {
        if let Some(source) = sources.iter().find(|source| settings.get(source).is_some()) {
            metadata.insert(key(name), settings.required::<f32>(source)?);
        }
    }
    for name in INTEGERS {
        if let Some(integer) = settings.optional::<i32>(name)? {
            metadata.insert(key(name), integer);
        }
    }
    if let Some(sequence) = settings.optional::<String>("sequence")? {
        metadata.insert(key("sequence"), sequence);
    }
    // GGUF says "always the likeliest token" with a temperature of 0.
    if !settings.flag("do_sample", true)? {
        metadata.insert(key("temp"), 0.0_f32);
    }
    if let Some(ids) =
        settings.optional::<Vec<i32>>("suppress_tokens")?.filter(|ids| !ids.is_empty())
    {
        metadata.insert("tokenizer.ggml.suppress_tokens", ids);
    }
    Ok(())
}

/// `settings` is `tokenizer_config.json`. As in transformers, template files come before it.
pub(super) fn describe_templates(
    folder: &Path,
    settings: &Config,
    metadata: &mut Metadata,
) -> Result<()> {
    const KEY: &str = "tokenizer.chat_template";
    let mut templates = template_files(folder)?;
    if templates.is_empty() {
        templates = listed_templates(settings)?;
    }
    if templates.is_empty() {
        templates = listed_templates(&Config::open_optional(&folder.join("chat_template.json"))?)?;
    }
    if let Some(template) = templates.remove(DEFAULT_TEMPLATE) {
        metadata.insert(KEY, template);
    }
    let in_key = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let named = templates.into_iter().map(|(name, template)| (in_key(&name), template));
    let named: BTreeMap<_, _> = named.filter(|(name, _)| !name.is_empty()).collect();
    if !named.is_empty() {
        metadata.insert("tokenizer.chat_templates", Strings::from_iter(named.keys()));
    }
    for (name, template) in named {
        metadata.insert(format!("{KEY}.{name}"), template);
    }
    Ok(())
}

fn template_files(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut paths = vec![(DEFAULT_TEMPLATE.to_owned(), folder.join("chat_template.jinja"))];
    let more = folder.join("additional_chat_templates");
    if more.is_dir() {
        for entry in fs::read_dir(&more).map_err(Error::io(&more))? {
            let entry = entry.map_err(Error::io(&more))?;
            if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".jinja") {
                paths.push((name.to_owned(), entry.path()));
            }
        }
    }
    let files = paths.into_iter().filter(|(_, path)| path.is_file());
    files.map(|(name, path)| Ok((name, read_text(&path)?))).collect()
}

fn listed_templates(settings: &Config) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Named {
        name: String,
        template: String,
    }
    const KEY: &str = "chat_template";
    Ok(match settings.get(KEY) {
        None => BTreeMap::new(),
        Some(Json::String(template)) => [(DEFAULT_TEMPLATE.to_owned(), template.clone())].into(),
        Some(Json::Object(_)) => settings.required(KEY)?,
        Some(_) => {
            let list: Vec<Named> = settings.required(KEY)?;
            list.into_iter().map(|named| (named.name, named.template)).collect()
        }
    })
}
