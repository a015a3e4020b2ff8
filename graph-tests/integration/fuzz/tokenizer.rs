//! The tokenizer builder, as far as encoding, decoding and a chat.

use vkgraph::gguf::Gguf;
use vkgraph::tokenizer::{ChatOptions, EncodeOptions, Message, Tokenizer};

use super::draft::Draft;
use super::fuzz;
use crate::tokenizer::{GOLDEN, byte_level, sentencepiece, vocabulary};

/// What the golden vocabularies leave out.
const OTHER_KEYS: &str = "bos_token_id eos_token_id eot_token_id unknown_token_id cls_token_id \
    seperator_token_id padding_token_id eos_token_ids add_bos_token add_eos_token tokens \
    token_type tokens token_type";

#[test]
fn builder() {
    let samples = [
        byte_level("llama-bpe"),
        byte_level("qwen35"),
        sentencepiece(0),
        sentencepiece(1),
        vocabulary("bert", &GOLDEN["wordpiece"][0]),
    ];
    fuzz(150, |random, path| {
        let mut draft = Draft { metadata: random.pick(&samples), tensors: Vec::new() };
        let template = &GOLDEN["chat"]["cases"][random.below(2)]["template"];
        draft.metadata.insert("tokenizer.chat_template", template.as_str().unwrap());
        draft.metadata.insert("general.architecture", random.pick(&["llama", "phi3"]));
        for _ in 0..=random.below(3) {
            draft.mutate_key(random, "tokenizer.ggml.", OTHER_KEYS);
        }
        draft.write(path);
        let tokenizer = Tokenizer::from_gguf(&Gguf::open(path)?)?;

        let size = tokenizer.vocab_size();
        let ids: Vec<_> = (0..30).map(|_| random.below(size) as u32).collect();
        let spelled: String = ids.iter().filter_map(|&id| tokenizer.token(id)).collect();
        let texts = [tokenizer.decode(&ids).unwrap(), spelled, random.text() + &random.text()];
        // Decoding fails on an id outside the vocabulary.
        for text in &texts {
            for options in [EncodeOptions::PLAIN, EncodeOptions::default()] {
                tokenizer.decode(&tokenizer.encode(text, options)).unwrap();
            }
        }
        let messages = texts.map(|text| Message::new(random.pick(&["user", "assistant"]), text));
        tokenizer.decode(&tokenizer.encode_chat(&messages, &ChatOptions::default())?).unwrap();
        Ok(())
    });
}
