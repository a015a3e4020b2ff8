//! `/v1/rerank`.

use serde_json::{Value as Json, json};

use super::harness::Served;
use crate::convert::encoders::{ANSWERS, TOLERANCE, parse, write};
use crate::llm::assert_close;
use crate::llm::tiny::Tiny;

const RERANK: &str = "/v1/rerank";

fn request(more: Json) -> Json {
    let mut request = json!({"query": ANSWERS["query"], "documents": ANSWERS["documents"]});
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

fn column<T: serde::de::DeserializeOwned>(reply: &Json, key: &str) -> Vec<T> {
    reply["results"].as_array().unwrap().iter().map(|result| parse(&result[key])).collect()
}

#[test]
fn documents_come_in_the_order_of_transformers_scores() {
    let server = Served::start(|path| write("bert-ranker", path), "--parallel 2 --max-queue 1");
    let case = &ANSWERS["cases"]["bert-ranker"];
    let mut expected = Vec::from_iter(parse::<Vec<f32>>(&case["scores"]).into_iter().enumerate());
    expected.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (order, logits): (Vec<_>, Vec<_>) = expected.into_iter().unzip();

    let reply = server.post(RERANK, &request(json!({"model": "any"}))).json();
    assert_eq!(column::<usize>(&reply, "index"), order);
    let chances = Vec::from_iter(logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())));
    assert_close(&column(&reply, "relevance_score"), &chances, TOLERANCE, "chances");
    assert_eq!(
        reply["usage"]["total_tokens"],
        parse::<Vec<Vec<u32>>>(&case["pairs"]).concat().len()
    );

    let texts = ANSWERS["documents"].as_array().unwrap().iter();
    let objects = Vec::from_iter(texts.map(|text| json!({"text": text})));
    let more =
        json!({"documents": objects, "top_n": 2, "raw_scores": true, "return_documents": true});
    let reply = server.post("/v2/rerank", &request(more)).json();
    assert_close(&column(&reply, "relevance_score"), &logits[..2], TOLERANCE, "logits");
    assert_eq!(reply["results"][1]["document"], objects[order[1]]);
    assert_eq!(
        server.post("/rerank", &request(json!({"documents": []}))).json()["results"],
        json!([])
    );
}

#[test]
fn a_long_document_is_named_or_cut() {
    let server = Served::start(|path| write("bert-ranker", path), "-c 16");
    let (long, fitting) = ("the ".repeat(20), "the ".repeat(12));
    let score = |document: &str, more: Json| {
        let mut request = request(more);
        (request["query"], request["documents"]) = (json!("rain"), json!([document]));
        column::<f32>(&server.post(RERANK, &request).json(), "relevance_score")
    };
    assert_eq!(score(&long, json!({"truncation": true})), score(&fitting, json!({})));
    assert_eq!(score(&long, json!({"max_tokens_per_doc": 4096})), score(&fitting, json!({})));
    assert_eq!(score(&long, json!({"max_tokens_per_doc": 1})), score("the", json!({})));
    for (more, expected) in [
        (json!({"documents": ["a", long]}), "`documents[1]`: "),
        (json!({"query": long, "truncation": true}), "`query`: "),
        (json!({"documents": ["a", 3]}), "`documents[1]` is neither"),
        (json!({"max_chunks_per_doc": 3}), "`max_chunks_per_doc`"),
    ] {
        let refusal = server.post(RERANK, &request(more)).error(400);
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[test]
fn a_bert_without_its_pooler_embeds_but_does_not_rank() {
    let model = Tiny::named("bert").tensor("cls.output.weight", &[1, 64], 0.0, 1.0);
    let server = Served::start(|path| model.write(path), "-c 16");
    let refusal = server.post(RERANK, &request(json!({}))).error(400);
    assert!(refusal.contains("lacks BERT's pooler"), "{refusal}");
    let refusal = server.post("/v1/embeddings", &json!({"input": ["a", "a ".repeat(20)]}));
    assert!(refusal.error(400).starts_with("`input[1]`: "), "{}", refusal.body);
}
