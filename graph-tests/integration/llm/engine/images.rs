//! Images whose vectors are the embeddings of other tokens, so that text shows what to expect.

use std::sync::Arc;

use vkgraph::llm::ImageVectors;

use super::super::tiny::WIDTH;
use super::*;

/// Asks about `text`, with the tokens from `start` on given as an image of this grid.
fn with_image(
    engine: &Engine,
    text: &[u32],
    start: usize,
    grid: [usize; 2],
    scale: f32,
) -> Request {
    let table =
        DType::F32.decode(engine.model().file().data("token_embd.weight").unwrap()).unwrap();
    let (mut prompt, span) = (text.to_vec(), start..start + grid[0] * grid[1]);
    let rows = text[span.clone()].iter().flat_map(|&id| &table[id as usize * WIDTH..][..WIDTH]);
    let image = ImageVectors::new(rows.map(|value| value * scale).collect(), grid);
    prompt[span].fill(0);
    let mut request = scored(&prompt);
    request.images = vec![(start, Arc::new(image))];
    request
}

fn scored(prompt: &[u32]) -> Request {
    let mut request = greedy(prompt, 4);
    request.logprobs = Some(0);
    request
}

fn seeing(name: &str, batch: usize) -> Engine {
    engine(name, |it| (it.takes_images, it.batch, it.cache_type) = (true, batch, DType::F32))
}

#[track_caller]
fn assert_differ(a: &Answer, b: &Answer) {
    assert!(a.logprobs.iter().zip(&b.logprobs).any(|(a, b)| (a - b).abs() > 0.005));
}

#[test]
fn an_image_is_cached_by_its_content() {
    let (engine, mut text) = (seeing("llama", 32), Random(1).text(140));
    for cached in [0, 64] {
        let expected = ask(&engine, scored(&text));
        let mut request = with_image(&engine, &text, 70, [5, 8], 1.0);
        request.tenant = 1;
        let [first, again] = [(); 2].map(|()| ask(&engine, request.clone()));
        assert_eq!((first.cached, again.cached), (Some(cached), Some(128)));
        assert_close(&first.logprobs, &expected.logprobs, 1e-4, "an image");
        text[100] = (text[100] + 1) % 40;
    }
}

#[test]
fn gemma_sees_an_image_whole_wherever_steps_and_pages_end() {
    let (text, scale) = (Random(2).text(82), (WIDTH as f32).sqrt());
    let engines = [256, 32].map(|batch| seeing("gemma3", batch));
    let request = with_image(&engines[0], &text, 50, [5, 6], scale);
    let whole = ask(&engines[0], request.clone());
    for cached in [0, 64] {
        let answer = ask(&engines[1], request.clone());
        assert_eq!(answer.cached, Some(cached));
        assert_close(&answer.logprobs, &whole.logprobs, 1e-4, "in several steps");
    }
    let as_text = ask(&engines[0], scored(&text));
    assert_differ(&whole, &as_text);
    let single = ask(&engines[0], with_image(&engines[0], &text, 79, [1, 1], scale));
    assert_close(&single.logprobs, &as_text.logprobs, 1e-4, "an image of one token");
    let large = with_image(&engines[1], &text, 1, [6, 6], scale);
    assert_refused(engines[1].submit(large, drop), "raise the batch size");
}

#[test]
fn qwen_rotates_an_image_by_its_grid() {
    let (text, engines) = (Random(3).text(70), [256, 8].map(|batch| seeing("qwen35", batch)));
    let [wide, tall] = [[3, 8], [8, 3]].map(|grid| with_image(&engines[0], &text, 44, grid, 1.0));
    let [whole, in_steps] = engines.each_ref().map(|engine| ask(engine, wide.clone()));
    assert_close(&in_steps.logprobs, &whole.logprobs, 1e-4, "in several steps");
    assert_differ(&whole, &ask(&engines[0], tall));
}

#[test]
fn an_image_that_does_not_fit_is_refused() {
    let (llama, text) = (seeing("llama", 32), Random(4).text(20));
    let good = with_image(&llama, &text, 10, [2, 3], 1.0);
    assert_refused(engine("llama", |_| ()).submit(good.clone(), drop), "takes_images");
    let refuse = |change: fn(&mut Request), cause| {
        let mut request = good.clone();
        change(&mut request);
        assert_refused(llama.submit(request, drop), cause);
    };
    refuse(|it| it.images[0].0 = 15, "only 0..20 are free");
    refuse(|it| it.images.push(it.images[0].clone()), "image 2 has 6 tokens from 10 on");
    refuse(|it| it.images[0].1 = ImageVectors::new(vec![0.0; 65], [1, 1]).into(), "takes 64 each");
    refuse(
        |it| it.images[0].1 = ImageVectors::new(vec![f32::NAN; 64], [1, 1]).into(),
        "not finite",
    );
}
