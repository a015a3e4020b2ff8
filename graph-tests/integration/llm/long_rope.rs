//! LongRoPE's factors follow each sequence's length. The two golden files are of the same weights,
//! one with the short factors and one with the long.

use vkgraph::Device;
use vkgraph::llm::{Feed, Logits, Session};

use super::tiny::{Tiny, VOCABULARY};
use super::{PEER_TOLERANCE, assert_close, devices, golden, options, tokens};

const ORIGINAL: usize = 12;

fn session(device: &Device) -> Session {
    // llama.cpp goes by the size of its context, and so takes the long factors for this file.
    Tiny::named("phi3-long").keep_as("phi3-long");
    let tiny = Tiny::named("phi3").set("rope.scaling.original_context_length", ORIGINAL as u32);
    let options = options(|options| (options.sequences, options.batch) = (2, 16));
    Session::new(&tiny.open().unwrap(), device, &options).unwrap()
}

/// Checks the logits after the last token of a sequence of this length.
#[track_caller]
fn assert_last(logits: &[f32], len: usize) {
    let all = golden(if len > ORIGINAL { "phi3-long" } else { "phi3" });
    let expected = &all[(len - 1) * VOCABULARY..][..VOCABULARY];
    assert_close(logits, expected, PEER_TOLERANCE, &format!("at {len} tokens"));
}

#[test]
fn a_sequence_changes_its_factors_as_it_grows_and_as_it_is_rolled_back() {
    let tokens = tokens();
    for device in devices() {
        let mut session = session(&device);
        for len in 1..=tokens.len() {
            assert_last(session.feed(&tokens[len - 1..len], Logits::Last).unwrap(), len);
        }
        session.truncate(0, 7).unwrap();
        assert_last(session.feed(&tokens[7..8], Logits::Last).unwrap(), 8);
        let rest = session.feed(&tokens[8..], Logits::All).unwrap();
        assert_close(rest, &golden("phi3-long")[8 * VOCABULARY..], PEER_TOLERANCE, "the rest");
    }
}

#[test]
fn sequences_of_one_batch_have_their_own_factors() {
    let tokens = tokens();
    for device in devices() {
        let (mut session, mut held) = (session(&device), [0, 0]);
        for lens in [[3, 12], [4, 13], [12, 14], [13, 15]] {
            let feeds = [0, 1].map(|i| Feed::new(i, &tokens[held[i]..lens[i]], Logits::Last));
            let rows = session.feed_batch(&feeds).unwrap().chunks(VOCABULARY);
            rows.zip(lens).for_each(|(row, len)| assert_last(row, len));
            held = lens;
        }
    }
}

#[test]
fn parts_of_a_text_of_known_length_give_what_one_feed_would() {
    let (tokens, mut session) = (tokens(), session(&super::cpu()));
    session.expect_length(0, tokens.len()).unwrap();
    let parts = tokens.chunks(5).flat_map(|part| session.feed(part, Logits::All).unwrap().to_vec());
    assert_close(&parts.collect::<Vec<_>>(), &golden("phi3-long"), PEER_TOLERANCE, "in parts");
    session.truncate(0, 0).unwrap();
    assert_last(session.feed(&tokens[..5], Logits::Last).unwrap(), 5);
}
