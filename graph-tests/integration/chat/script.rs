//! A one-layer model that says the same tokens after any prompt.

use std::path::Path;

use vkgraph::gguf::{Metadata, Value, Writer};
use vkgraph::llm::Model;
use vkgraph::tokenizer::Tokenizer;
use vkgraph::{DType, TensorInfo};

const WIDTH: usize = 32;
const TEMPLATE: &str = "{% for m in messages %}[{{ m.content }}]{% endfor %}";

pub struct Script {
    pub metadata: Metadata,
    tokens: Vec<String>,
    says: Vec<usize>,
}

impl Script {
    /// Each token of `says` is followed by the next, and any other by the first. A repeated one gets
    /// an id of its own. Beside them the vocabulary has the bytes, and `controls` as control tokens.
    pub fn new(controls: &[&str], says: &[&str]) -> Self {
        let mut tokens = vec![("<unk>".to_owned(), 2), ("<s>".into(), 3), ("</s>".into(), 3)];
        tokens.extend((0..256).map(|byte| (format!("<0x{byte:02X}>"), 6)));
        tokens.push(("▁".into(), 1));
        tokens.extend(controls.iter().map(|&text| (text.into(), 3)));
        let mut ids = Vec::new();
        for &text in says {
            let known = tokens.iter().position(|token| token.0 == text);
            ids.push(known.filter(|id| !ids.contains(id)).unwrap_or_else(|| {
                tokens.push((text.into(), known.map_or(1, |id| tokens[id].1)));
                tokens.len() - 1
            }));
        }
        let (tokens, types): (Vec<String>, Vec<i32>) = tokens.into_iter().unzip();

        let mut metadata = Metadata::new();
        metadata.insert("general.architecture", "llama");
        for (key, size) in [
            ("block_count", 1),
            ("context_length", 32768),
            ("embedding_length", WIDTH as u32),
            ("feed_forward_length", WIDTH as u32),
            ("attention.head_count", 2),
        ] {
            metadata.insert(format!("llama.{key}"), size);
        }
        metadata.insert("llama.attention.layer_norm_rms_epsilon", 1e-5_f32);
        metadata.insert("tokenizer.ggml.model", "llama");
        metadata.insert("tokenizer.ggml.tokens", tokens.clone());
        metadata.insert("tokenizer.ggml.scores", vec![0.0_f32; tokens.len()]);
        metadata.insert("tokenizer.ggml.token_type", types);
        metadata.insert("tokenizer.ggml.add_space_prefix", false);
        metadata.insert("tokenizer.ggml.add_bos_token", false);
        Self { metadata, tokens, says: ids }.template(TEMPLATE)
    }

    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.metadata.insert(key, value);
        self
    }

    pub fn template(self, source: &str) -> Self {
        self.set("tokenizer.chat_template", source)
    }

    pub fn write(&self, path: &Path) {
        let count = self.tokens.len();
        let (mut embeddings, mut head) = (vec![0.0; count * WIDTH], vec![0.0; count * WIDTH]);
        for id in 0..count {
            let place = self.says.iter().position(|&said| said == id);
            embeddings[id * WIDTH + place.map_or(0, |place| place + 1)] = 1.0;
            place.into_iter().for_each(|place| head[id * WIDTH + place] = 9.0);
        }
        let mut tensors = vec![
            ("token_embd".to_owned(), vec![count, WIDTH], embeddings),
            ("output".into(), vec![count, WIDTH], head),
        ];
        for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"] {
            tensors.push((name.into(), vec![WIDTH], vec![1.0; WIDTH]));
        }
        for name in "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split(' ') {
            tensors.push((format!("blk.0.{name}"), vec![WIDTH, WIDTH], vec![0.0; WIDTH * WIDTH]));
        }
        let infos: Vec<_> = (tensors.iter())
            .map(|(name, shape, _)| {
                TensorInfo::new(format!("{name}.weight"), DType::F32, &shape[..])
            })
            .collect();
        let mut writer = Writer::create(path, &self.metadata, &infos).unwrap();
        for (.., values) in &tensors {
            writer.write(&DType::F32.encode(values).unwrap()).unwrap();
        }
        writer.finish().unwrap();
    }

    pub fn open(&self) -> Model {
        let folder = tempfile::tempdir().unwrap();
        self.write(&folder.path().join("model"));
        Model::open(folder.path().join("model")).unwrap()
    }

    pub fn tokenizer(&self) -> Tokenizer {
        Tokenizer::from_gguf(self.open().file()).unwrap()
    }
}
