//! Showing a template where the images are, and replacing its markers by their tokens.

use serde_json::{Value as Json, json};

use super::conversation::Conversation;
use super::message::Message;

/// The key under which a message lists its images until it is rendered, each as the number of
/// characters before it and its own number. A disguise changes neither that count nor an empty key.
const PLACES: &str = "";

/// How a model spells the images of one conversation.
pub(in crate::llm) struct ImageTokens<'a> {
    /// The control token that a template writes for each image.
    pub marker: u32,
    /// The marker with what a template writes round it.
    pub in_text: &'a str,
    /// The id at the places that take a projector's vectors.
    pub placeholder: u32,
    /// What replaces the marker of each image, in the order of the messages.
    pub expansions: Vec<Vec<Segment>>,
}

#[cfg_attr(not(feature = "vision"), expect(dead_code, reason = "only a projector makes them"))]
pub(in crate::llm) enum Segment {
    /// Text, in which control tokens count.
    Text(String),
    /// So many placeholders.
    Run(usize),
}

/// Which messages have their content as a list of texts and images. The others have the markers
/// in their text, since many templates take a list only from the user.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Listed {
    /// SmolVLM's first template leaves out any content that is a string.
    All,
    OfUser,
    WithImages,
    OfUserWithImages,
    None,
}

impl Conversation {
    /// Notes the images of `messages`, of which this conversation was made.
    pub fn note_images(&mut self, messages: &[Message]) {
        let mut numbers = 0..;
        for (json, message) in self.messages.iter_mut().zip(messages) {
            let mut characters = 0;
            let places = message.pieces().filter_map(|(text, image)| {
                characters += text.chars().count();
                image.map(|_| json!([characters, numbers.next()]))
            });
            json[PLACES] = places.collect();
        }
    }

    /// The numbers of the images. A form may have changed the order of the messages.
    pub fn image_order(&self) -> Vec<usize> {
        self.messages.iter().flat_map(places).map(|[_, number]| number).collect()
    }

    /// Writes the noted images into the content.
    pub fn with_images(mut self, listed: Listed, in_text: &str) -> Self {
        for message in &mut self.messages {
            let places = places(message);
            if let Some(message) = message.as_object_mut() {
                message.shift_remove(PLACES);
            }
            let (has_images, is_of_user) = (!places.is_empty(), message["role"] == "user");
            let is_listed = match listed {
                Listed::All => true,
                Listed::OfUser => is_of_user,
                Listed::WithImages => has_images,
                Listed::OfUserWithImages => is_of_user && has_images,
                Listed::None => false,
            };
            let content = message["content"].as_str();
            let Some(content) = content.filter(|_| is_listed || has_images) else {
                continue;
            };
            let (mut rest, mut done) = (content.chars(), 0);
            let mut texts = Vec::from_iter(places.iter().map(|&[place, _]| {
                String::from_iter(rest.by_ref().take(place - std::mem::replace(&mut done, place)))
            }));
            texts.push(rest.collect());
            message["content"] = if is_listed { list(texts) } else { texts.join(in_text).into() };
        }
        self
    }
}

fn places(message: &Json) -> Vec<[usize; 2]> {
    serde_json::from_value(message[PLACES].clone()).unwrap_or_default()
}

/// The texts, with an image between each two.
fn list(texts: Vec<String>) -> Json {
    let is_alone = texts.len() == 1;
    let parts = texts.into_iter().enumerate().flat_map(|(index, text)| {
        let text = (is_alone || !text.is_empty()).then(|| json!({"type": "text", "text": text}));
        [(index > 0).then(|| json!({"type": "image"})), text]
    });
    parts.flatten().collect()
}
