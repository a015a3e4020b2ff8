//! What sentence-transformers does with the tokens' vectors, as `modules.json` lists it.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::config::Config;
use super::model::{Model, check_tensor};
use crate::files::{Safetensors, read_json};
use crate::{Error, Result};

/// GGUF's names for the dense layers, in order.
const DENSE_NAMES: [&str; 2] = ["dense_2", "dense_3"];

const LAST_TOKEN: u32 = 3;

#[derive(Deserialize)]
struct Step {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// The steps round the transformer. Readers always normalize at the end.
#[derive(Default)]
pub(super) struct Pipeline {
    pooling_type: Option<u32>,
    /// The folders of the dense layers.
    dense: Vec<PathBuf>,
    /// Whether a text loses its capitals before the tokenizer sees it.
    lowercases: bool,
}

impl Pipeline {
    pub(super) fn read(folder: &Path) -> Result<Self> {
        let list = folder.join("modules.json");
        if !list.exists() {
            // Some decoders say it here instead.
            let settings = Config::open_optional(&folder.join("embedding_config.json"))?;
            settings.assume("pooling", "last_token")?;
            let pooling_type = settings.get("pooling").map(|_| LAST_TOKEN);
            return Ok(Self { pooling_type, ..Self::default() });
        }
        let (mut pipeline, mut is_normalized) = (Self::default(), false);
        for Step { path, class } in read_json::<Vec<Step>>(&list)? {
            let may_follow = Path::new(&path).file_name() == Some(path.as_ref()) && !is_normalized;
            let has_room = pipeline.dense.len() < DENSE_NAMES.len();
            match (class.rsplit('.').next(), pipeline.pools()) {
                (Some("Transformer"), false) => {
                    let settings =
                        Config::open_optional(&folder.join("sentence_bert_config.json"))?;
                    pipeline.lowercases = settings.flag("do_lower_case", false)?;
                }
                (Some("Pooling"), false) if may_follow => {
                    let settings = Config::open(&folder.join(path).join("config.json"))?;
                    pipeline.pooling_type = Some(pooling_type(&settings)?);
                }
                (Some("Dense"), true) if may_follow && has_room => {
                    pipeline.dense.push(folder.join(path))
                }
                (Some("Normalize"), _) => is_normalized = true,
                _ => {
                    let message = format!(
                        "the step {class:?} in {path:?} cannot be converted; GGUF has a pooling, \
                         then up to two dense layers, and then the normalization"
                    );
                    return Err(Error::format(&list, message));
                }
            }
        }
        Ok(pipeline)
    }

    pub(super) fn pools(&self) -> bool {
        self.pooling_type.is_some()
    }

    /// The tokenizer must be described.
    pub(super) fn describe(&self, model: &mut Model) -> Result<()> {
        if self.lowercases {
            model.metadata.insert("tokenizer.ggml.normalizer.lowercase", true);
        }
        if let Some(id) = self.pooling_type {
            model.set("pooling_type", id);
        }
        let mut len = model.size("embedding_length");
        for (name, folder) in DENSE_NAMES.into_iter().zip(&self.dense) {
            len = dense(model, name, folder, len)?;
        }
        Ok(())
    }
}

/// Adds a dense layer, and returns the length of its result.
fn dense(model: &mut Model, name: &str, folder: &Path, inputs: usize) -> Result<usize> {
    let settings = Config::open(&folder.join("config.json"))?;
    settings.assume("in_features", inputs)?;
    settings.assume("module_input_name", "sentence_embedding")?;
    settings.assume("module_output_name", "sentence_embedding")?;
    settings.assume("use_residual", false)?;
    let outputs = settings.size("out_features", None)?;
    let has_bias = settings.flag("bias", true)?;
    let class = settings.optional("activation_function")?.unwrap_or_else(|| "Tanh".to_owned());
    let activation = match class.rsplit('.').next() {
        Some("Identity") => "identity",
        Some("Tanh") => "tanh",
        _ => {
            let found = format!("{class:?}");
            return Err(settings.unsupported("activation_function", found, "Identity or Tanh"));
        }
    };
    settings.check_all_read()?;
    model.set_size(&format!("{name}_feat_in"), inputs);
    model.set_size(&format!("{name}_feat_out"), outputs);
    model.set(&format!("{name}_activation"), activation);

    let weights = Safetensors::open(folder)?;
    let shape = [outputs, inputs];
    let parts =
        [("weight", &shape[..])].into_iter().chain(has_bias.then_some(("bias", &shape[..1])));
    for (part, shape) in parts {
        let source = format!("linear.{part}");
        check_tensor(&weights, &source, &shape.into())?;
        let values = weights.info(&source)?.dtype.decode(weights.data(&source)?)?;
        model.values(&format!("{name}.{part}"), shape, values);
    }
    Ok(outputs)
}

fn pooling_type(settings: &Config) -> Result<u32> {
    let named: Option<String> = settings.optional("pooling_mode")?;
    let mut chosen = Vec::new();
    for (id, name, flag) in [
        (1, "mean", "mean_tokens"),
        (2, "cls", "cls_token"),
        (LAST_TOKEN, "lasttoken", "lasttoken"),
    ] {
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
