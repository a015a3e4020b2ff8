//! The content of a message: texts, and images as data in the form of any of the three APIs.

use super::error::ApiResult;
use super::fields::Fields;
use crate::tokenizer::{Image, Message};

/// A message with the content at `key`, which is a string or a list of parts.
pub fn read(role: &str, fields: &mut Fields, key: &str) -> ApiResult<Message> {
    if !fields.peek(key).is_array() {
        return Ok(Message::new(role, fields.or_default::<String>(key)?));
    }
    let mut message = Message::new(role, "");
    fields.objects(key)?.into_iter().try_for_each(|part| push_part(&mut message, part))?;
    Ok(message)
}

/// `detail` is a hint, as it is for OpenAI's own models, and is not read.
pub fn push_part(message: &mut Message, mut part: Fields) -> ApiResult<()> {
    match part.peek("type").as_str() {
        Some("image_url") if part.peek("image_url").is_object() => {
            message.push_image(image(&mut part.object("image_url")?, "url", Image::from_data_url)?);
        }
        Some("image_url" | "input_image") => {
            part.only("file_id", serde_json::Value::Null)?;
            message.push_image(image(&mut part, "image_url", Image::from_data_url)?);
        }
        Some("image") => {
            let mut source = part.object("source")?;
            source.only("type", "base64")?;
            message.push_image(image(&mut source, "data", Image::from_base64)?);
        }
        _ => message.append("\n", Message::user(part.text_part()?)),
    }
    Ok(())
}

fn image(
    fields: &mut Fields,
    key: &str,
    read: fn(&str, &str) -> crate::Result<Image>,
) -> ApiResult<Image> {
    Ok(read(&format!("`{}`", fields.path_of(key)), &fields.required::<String>(key)?)?)
}
