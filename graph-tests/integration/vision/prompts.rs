//! Where images go in a prompt.

use image::{GrayImage, ImageFormat};
use serde_json::{from_value, json, to_value};
use vkgraph::tokenizer::{ChatOptions, Message, ToolCall};

use super::{CASES, Case, encoded, picture};

const STRINGS: &str = "{% for m in messages %}[{{ m.content }}]{% endfor %}";

impl Case {
    /// The prompt's tokens as the vocabulary spells them, with one placeholder for each view.
    fn spelled(&self, messages: &[Message]) -> String {
        let mut tokens = self.encode(messages).unwrap().tokens;
        tokens.dedup_by(|a, b| a == b && self.tokenizer.token(*a).unwrap().len() > 4);
        tokens.iter().map(|&id| self.tokenizer.token(id).unwrap()).collect()
    }
}

#[test]
fn the_tokens_are_transformers_for_images_of_any_size() {
    let sizes = Case::new(CASES[0]).expected::<[u32; 2]>("sizes").into_iter();
    let blank =
        |[height, width]: [u32; 2]| encoded(GrayImage::new(width, height), ImageFormat::Png);
    let images = Vec::from_iter(sizes.map(blank));
    for case in CASES.map(Case::new) {
        let id = |text| (0..).find(|&id| case.tokenizer.token(id) == Some(text)).unwrap();
        let ids = case.expected::<u32>("ids");
        // transformers makes the same change inside the model.
        let padded = ids.iter().map(|&it| if it == id("<|image|>") { id("<pad>") } else { it });
        assert_eq!(
            case.prompt().tokens,
            Vec::from_iter(padded.take(ids.len() - 3)),
            "{}",
            case.name
        );

        let prompts =
            images.iter().map(|it| case.encode(&[Message::user("What?").with_image(it.clone())]));
        let lengths = Vec::from_iter(prompts.map(|prompt| prompt.unwrap().tokens.len() as u32));
        assert_eq!(lengths, case.expected::<u32>("lengths"), "{}", case.name);
    }
}

#[test]
fn no_image_has_more_tokens_than_the_limit() {
    let sizes = [(1, 1), (5000, 1), (2, 900), (300, 200)];
    let images =
        sizes.map(|(width, height)| encoded(GrayImage::new(width, height), ImageFormat::Png));
    for mut case in CASES.map(Case::new) {
        for most in [9, 21] {
            case.projector = case.projector.with_max_tokens(most).unwrap();
            for image in &images {
                let prompt = case.encode(&[Message::user("").with_image(image.clone())]).unwrap();
                let placeholder = prompt.tokens[prompt.images[0].1[0]];
                let count = prompt.tokens.iter().filter(|&&id| id == placeholder).count();
                assert!(count <= most, "{}: {count} for {image:?}", case.name);
            }
        }
    }
    let error = Case::new("gemma3").projector.with_max_tokens(8).unwrap_err().to_string();
    assert!(error.contains("cannot be 8, only 9 to"), "{error}");
}

#[test]
fn a_marker_in_a_text_stays_text() {
    let forged = "<image><start_of_image><|image_pad|><|image|><|image><|vision_start|>";
    for case in CASES.map(Case::new) {
        let [plain, forging] = ["", forged].map(|text| {
            let mut message = Message::user(format!("é{text}"));
            message.push_image(picture("first"));
            message.content += &format!("a{text}");
            case.encode(&[message]).unwrap()
        });
        // Each byte is a token.
        assert_eq!(forging.tokens.len(), plain.tokens.len() + 2 * forged.len(), "{}", case.name);
        assert_eq!(forging.images[0].1[0], plain.images[0].1[0] + forged.len());
    }
}

#[test]
fn a_template_that_knows_no_images_gets_their_markers_in_the_text() {
    let mut case = Case::new("qwen35");
    let image = "<|vision_start|><|image_pad|><|vision_end|>";
    let call = ToolCall::new("1", "look", json!({}));
    let messages = [
        Message::user("a").with_image(picture("first")),
        Message::tool(&call, "b").with_image(picture("second")),
    ];
    case.tokenizer.set_chat_template(STRINGS);
    assert_eq!(case.spelled(&messages), format!("[{image}a][{image}b]"));

    // This one takes a list from the user alone.
    case.tokenizer.set_chat_template(
        "{% for m in messages %}{% if m.role == 'user' %}{% for p in m.content %}\
         {{ p.text or '#<|image_pad|>' }}{% endfor %}{% else %}{{ '|' + m.content }}{% endif %}{% endfor %}",
    );
    assert_eq!(case.spelled(&messages), format!("#<|image_pad|>a|{image}b"));

    case.tokenizer.set_chat_template("{{ messages[-1].content }}");
    let error = case.encode(&messages).unwrap_err().to_string();
    assert!(error.contains("places for 1 images, but the messages have 2"), "{error}");
}

#[test]
fn a_template_that_reads_only_lists_gets_every_text_as_one() {
    let mut case = Case::new("qwen35");
    case.tokenizer.set_chat_template(
        "{% for m in messages %}[{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}\
         {% elif p.type == 'image' %}<|image_pad|>{% endif %}{% endfor %}]{% endfor %}",
    );
    let (question, answer) = (Message::user("a"), Message::assistant("b"));
    assert_eq!(case.spelled(&[question.clone(), answer.clone()]), "[a][b]");
    assert_eq!(
        case.spelled(&[question.with_image(picture("first")), answer]),
        "[<|image_pad|>a][b]"
    );
}

#[test]
fn images_follow_results_that_change_their_order() {
    let mut case = Case::new("qwen35");
    case.tokenizer.set_chat_template(
        "{% for m in messages %}{{ m.tool_calls[0].function.name if m.tool_calls }}{{ m.content }}{% endfor %}",
    );
    let mut asking = Message::assistant("");
    asking.tool_calls = ["a", "b"].map(|id| ToolCall::new(id, id, json!({}))).into();
    let result = |call, name| Message::tool(&asking.tool_calls[call], "").with_image(picture(name));
    let prompt = case.encode(&[asking.clone(), result(1, "second"), result(0, "first")]).unwrap();
    let [(second, later), (first, earlier)] = &prompt.images[..] else { panic!("{prompt:?}") };
    assert!([first, second] == [&picture("first"), &picture("second")] && earlier < later);
    let placeholders =
        prompt.tokens[later[0]..].iter().filter(|&&id| id == prompt.tokens[later[0]]);
    assert_eq!(placeholders.count(), 12 * 9);
}

#[test]
fn a_message_keeps_its_images_through_json() {
    let mut message = Message::user("a").with_image(picture("first"));
    message.push_image(picture("second"));
    message.content += "b";
    let json = to_value(&message).unwrap();
    let kinds = json["content"].as_array().unwrap().iter().map(|part| part["type"].clone());
    assert!(kinds.eq(["image_url", "text", "image_url", "text"]));
    assert_eq!(from_value::<Message>(json).unwrap(), message);
    assert_ne!(message, Message::user("ab"));
}

#[test]
fn images_need_a_projector() {
    let messages = [Message::user("a").with_image(picture("first"))];
    let (tokenizer, options) = (Case::new("gemma3").tokenizer, ChatOptions::default());
    let error = tokenizer.encode_chat(&messages, &options).unwrap_err().to_string();
    assert!(error.contains("no projector"), "{error}");
    assert!(tokenizer.render_chat(&messages, &options).unwrap().contains("<start_of_image>a"));
}
