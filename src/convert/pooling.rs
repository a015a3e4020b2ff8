//! What sentence-transformers does with the tokens' vectors, as `modules.json` lists it.

use std::path::Path;

use serde::Deserialize;

use super::config::Config;
use super::model::Model;
use crate::error::{Error, Result};
use crate::files::read_json;

/// A step of a sentence-transformers pipeline.
#[derive(Deserialize)]
struct Step {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// How sentence-transformers turns the tokens' vectors into one, if the checkpoint says.
pub(super) fn describe(folder: &Path, model: &mut Model) -> Result<()> {
    let list = folder.join("modules.json");
    let steps: Vec<Step> = if list.exists() { read_json(&list)? } else { Vec::new() };
    for Step { path, class } in steps {
        let is_subfolder = Path::new(&path).file_name() == Some(path.as_ref());
        match class.rsplit('.').next() {
            Some("Transformer" | "Normalize") => {}
            Some("Pooling") if is_subfolder => {
                let settings = Config::open(&folder.join(path).join("config.json"))?;
                model.set("pooling_type", pooling_type(&settings)?);
            }
            _ => {
                let message = format!("the step {class:?} in {path:?} cannot be converted");
                return Err(Error::format(&list, message));
            }
        }
    }
    Ok(())
}

fn pooling_type(settings: &Config) -> Result<u32> {
    let named: Option<String> = settings.optional("pooling_mode")?;
    let mut chosen = Vec::new();
    for (id, name, flag) in
        [(1, "mean", "mean_tokens"), (2, "cls", "cls_token"), (3, "lasttoken", "lasttoken")]
    {
        if settings.flag(&format!("pooling_mode_{flag}"), named.as_deref() == Some(name))? {
            chosen.push(id);
        }
    }
    for flag in ["max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"] {
        settings.assume(&format!("pooling_mode_{flag}"), false)?;
    }
    match chosen[..] {
        [id] => Ok(id),
        _ => Err(settings.error("pooling_mode", "must be just one of mean, cls and lasttoken")),
    }
}
