//! Models that see images, against transformers' answers from `golden/vision.py`.

mod conversion;
mod pictures;
mod prompts;
mod refusals;

use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use image::{DynamicImage, ImageFormat};
use vkgraph::files::Safetensors;
use vkgraph::llm::{Engine, EngineOptions, Event, ImageEncoder, Model, Projector, Prompt};
use vkgraph::tokenizer::{ChatOptions, Image, Message, Tokenizer};
use vkgraph::{DType, Device, Options, Precision};

use crate::devices::{cpu, vulkan};
use crate::llm::assert_close;

const CASES: [&str; 7] =
    ["idefics3", "gemma3", "qwen3vl", "qwen3vlmoe", "qwen35", "gemma4-small", "gemma4-large"];

pub fn golden(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("graph-tests/golden/vision").join(path)
}

pub fn picture(name: &str) -> Image {
    Image::open(golden(&format!("{name}.png"))).unwrap()
}

fn encoded(picture: impl Into<DynamicImage>, format: ImageFormat) -> Image {
    let mut file = Cursor::new(Vec::new());
    picture.into().write_to(&mut file, format).unwrap();
    Image::new("it", file.into_inner())
}

/// Gemma 3's last matrix is always F16, and cooperative matrices would round its input to match.
fn exact_vulkan() -> Device {
    let mut options = Options::default();
    options.precision = Precision::Exact;
    vulkan().with_options(options)
}

struct Case {
    name: &'static str,
    model: Model,
    tokenizer: Tokenizer,
    projector: Projector,
    answers: Safetensors,
}

impl Case {
    fn new(name: &'static str) -> Self {
        Self::with(name, &golden(name).join("model.gguf"), &golden(name).join("mmproj.gguf"))
    }

    fn with(name: &'static str, model: &Path, projector: &Path) -> Self {
        let model = Model::open(model).unwrap();
        let mut projector = Projector::open(projector, &model).unwrap();
        if name.starts_with("gemma4") {
            projector = projector.with_max_tokens(70).unwrap();
        }
        let answers = Safetensors::open(golden(name).join("answers.safetensors")).unwrap();
        let tokenizer = Tokenizer::from_gguf(model.file()).unwrap();
        Self { name, tokenizer, model, projector, answers }
    }

    fn expected<T: bytemuck::Pod>(&self, name: &str) -> Vec<T> {
        bytemuck::pod_collect_to_vec(self.answers.data(name).unwrap())
    }

    fn encode(&self, messages: &[Message]) -> vkgraph::Result<Prompt> {
        self.projector.encode_chat(&self.tokenizer, messages, &ChatOptions::default())
    }

    /// The conversation of the golden answers.
    fn prompt(&self) -> Prompt {
        let mut last = Message::user("And ");
        last.push_image(picture("second"));
        let first = Message::user("What?").with_image(picture("first"));
        self.encode(&[first, Message::assistant("Noise."), last]).unwrap()
    }

    /// The largest image of Qwen's default would take most of a test's time.
    fn encoder(&self, device: &Device) -> ImageEncoder {
        let smaller = self.name.starts_with("qwen").then(|| self.projector.with_max_tokens(128));
        ImageEncoder::new(&smaller.map_or(self.projector.clone(), Result::unwrap), device).unwrap()
    }

    #[track_caller]
    fn assert_vectors(&self, device: &Device, tolerance: f32) -> ImageEncoder {
        let encoder = self.encoder(device);
        let views = encoder.request(&self.prompt()).unwrap().images;
        let values = Vec::from_iter(views.iter().flat_map(|(_, view)| view.values()).copied());
        assert_close(&values, &self.expected("vectors"), tolerance, self.name);
        encoder
    }

    #[track_caller]
    fn assert_answers(&self) {
        let mut request = self.assert_vectors(&cpu(), 2e-4).request(&self.prompt()).unwrap();
        let mut options = EngineOptions::default();
        (options.takes_images, options.parallel, options.cache_type) = (true, 1, DType::F32);
        request.sampling.temperature = 0.0;
        (request.max_tokens, request.logprobs) = (Some(3), Some(10));
        let engine = Engine::new(&self.model, &cpu(), &options).unwrap();
        let (sender, events) = mpsc::channel();
        let _ticket = engine.submit(request, move |event| drop(sender.send(event))).unwrap();

        let expected = self.expected::<f32>("logprobs");
        for row in expected.chunks(self.model.vocabulary()) {
            let event = events.iter().find(|event| !matches!(event, Event::Started { .. }));
            let Some(Event::Token { top, .. }) = event else { panic!("{}: {event:?}", self.name) };
            let (ours, theirs): (Vec<_>, Vec<_>) =
                top.iter().map(|&(id, logprob)| (logprob, row[id as usize])).unzip();
            assert_close(&ours, &theirs, 5e-4, self.name);
        }
    }
}

#[test]
fn the_vectors_and_the_answers_are_transformers() {
    CASES.into_iter().for_each(|name| Case::new(name).assert_answers());
}

#[test]
fn a_vulkan_device_gives_the_same_vectors() {
    Case::new("gemma3").assert_vectors(&exact_vulkan(), 2e-4);
}

#[test]
#[ignore = "lavapipe takes long to build their pipelines"]
fn a_vulkan_device_gives_the_same_vectors_in_every_family() {
    let device = exact_vulkan();
    CASES.into_iter().for_each(|name| drop(Case::new(name).assert_vectors(&device, 2e-4)));
}

#[test]
fn a_group_of_devices_runs_a_projector() {
    Case::new("gemma3").assert_vectors(&Device::group(&[cpu(), cpu()]).unwrap(), 2e-4);
}

#[test]
fn an_image_is_encoded_once_for_each_tenant() {
    let encoder = Case::new("gemma3").encoder(&cpu());
    let view = |name, tenant| encoder.encode(&picture(name), tenant).unwrap().remove(0);
    let (first, second) = (view("first", 0), view("second", 0));
    assert!(first != second && Arc::ptr_eq(&first, &view("first", 0)));
    assert!(encoder.cached(&picture("first"), 1).is_none());
    assert!(first == view("first", 1) && !Arc::ptr_eq(&first, &view("first", 1)));
}
