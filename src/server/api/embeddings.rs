//! OpenAI's `/v1/embeddings`.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value as Json, json};

use crate::llm::Request;
use crate::server::error::{ApiError, ApiResult};
use crate::server::fields::Fields;
use crate::server::job::read_texts;
use crate::server::options::ServedModel;
use crate::server::reply::Task;
use crate::tokenizer::EncodeOptions;

const MAX_TEXTS: usize = 2048;

pub fn read(model: &ServedModel, mut fields: Fields) -> ApiResult<Task> {
    fields.skip(&["model", "user"]);
    let is_base64 = match fields.optional::<String>("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(fields.error("encoding_format", "is not float or base64")),
    };
    let options = EncodeOptions::default().parse_special(false);
    let texts = read_texts(model, &mut fields, "input", options, MAX_TEXTS)?;
    let dimensions = fields.within("dimensions", 1..=u32::MAX as usize)?;
    fields.finish()?;

    let (name, tokens) = (model.name.clone(), texts.iter().map(Vec::len).sum::<usize>());
    let write = move |mut vectors: Vec<Vec<f32>>| {
        if let Some(dimensions) = dimensions {
            vectors.iter_mut().try_for_each(|vector| shorten(vector, dimensions))?;
        }
        let data = vectors.into_iter().enumerate().map(|(index, vector)| {
            let embedding: Json = if is_base64 {
                let bytes = Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes));
                BASE64_STANDARD.encode(bytes).into()
            } else {
                vector.into()
            };
            json!({"object": "embedding", "index": index, "embedding": embedding})
        });
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        Ok(json!({"object": "list", "data": data.collect::<Json>(), "model": name, "usage": usage}))
    };
    Ok(Task::Pool("input", texts.into_iter().map(Request::embed).collect(), Box::new(write)))
}

/// Keeps the start of a vector, scaled to unit length again.
fn shorten(vector: &mut Vec<f32>, dimensions: usize) -> ApiResult<()> {
    if dimensions > vector.len() {
        return Err(ApiError::of_parameter(
            "dimensions",
            format!("is above the model's {}", vector.len()),
        ));
    }
    vector.truncate(dimensions);
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    vector.iter_mut().for_each(|x| *x /= length);
    Ok(())
}
