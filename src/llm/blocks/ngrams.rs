//! Embeddings of a token together with the few before it, looked up by hashes.

use super::scope::Scope;
use crate::{DType, Result, Tensor};

const TABLE: &str = "per_layer_token_embd.weight";
/// Within these, the hashes can be computed in 32-bit integers.
const MAX_VOCABULARY: usize = 1 << 22;
const MAX_MODULUS: usize = 1 << 25;

impl<'g> Scope<'g> {
    /// `(T, heads × length)`, with some heads for each n-gram that ends with the token. A head's
    /// row is the XOR of the tokens' multiples, modulo the head's number of rows.
    pub fn ngram_vectors(self) -> Result<Tensor<'g>> {
        let (settings, graph) = (self.settings(), self.builder.graph);
        let (longest, each) = (self.count("ple.ngram_size")?, self.count("ple.heads_per_ngram")?);
        let (heads, len) = ((longest - 1) * each, self.count("embedding_length_per_layer_input")?);
        let list = |key, count: usize| {
            let list =
                settings.optional::<Vec<u64>>(key)?.filter(|it| it.len() == count && count > 0);
            list.ok_or_else(|| settings.error(key, format!("must be a list of {count} numbers")))
        };
        let multipliers = list("ple.layer_multipliers", longest)?;
        let (starts, moduli) =
            (list("ple.head_offsets", heads)?, list("ple.head_vocab_sizes", heads)?);
        let table = self.rows(TABLE, len)?;
        let rows = table.extent(0).min(i32::MAX as usize) as u64;
        let fits = |(&start, &modulus): (&u64, &u64)| {
            (1..=MAX_MODULUS as u64).contains(&modulus) && start.saturating_add(modulus) <= rows
        };
        if !starts.iter().zip(&moduli).all(fits) || self.vocabulary() > MAX_VOCABULARY {
            let complaint = format!("must be at most {MAX_MODULUS} each, and lie within {TABLE}");
            return Err(settings.error("ple.head_vocab_sizes", complaint));
        }

        let bits = product_bits(self.latest_tokens(longest)?, &multipliers);
        let integers = |values: &[u64]| {
            graph.constant(&Vec::from_iter(values.iter().map(|&it| it as i32)), [values.len()])
        };
        let of_ngram = |(nth, moduli): (usize, &[u64])| {
            let hash = bits.slice(1, ..nth + 2).sum(1).remainder(2);
            let powers =
                moduli.iter().flat_map(|modulus| (0..64).map(move |bit| (1 << bit) % modulus));
            let powers = integers(&Vec::from_iter(powers)).reshape([each, 64]);
            (hash * powers).sum(-1).squeeze(-1).remainder(integers(moduli))
        };
        let ids = graph.concat(&Vec::from_iter(moduli.chunks(each).enumerate().map(of_ngram)), 1);
        Ok(table.get_rows(ids + integers(&starts)).reshape([ids.extent(0), heads * len]))
    }

    /// `(T, count)`: each token and those before it. From a text's end on back, all count as that.
    fn latest_tokens(self, count: usize) -> Result<Tensor<'g>> {
        let id = |key| -> Result<Option<i32>> {
            let id = self.settings().optional::<usize>(key)?;
            Ok(id.filter(|&id| id < self.vocabulary()).map(|id| id as i32))
        };
        let missing = || self.settings().error("ple.eos_token_id", "is missing or no token");
        let end = id("ple.eos_token_id")?.ok_or_else(missing)?;
        let (tokens, image) = (self.builder.inputs.tokens.unsqueeze(1), id("ple.image_token_id")?);
        let tokens = self.is_image().map_or(tokens, |it| it.select(image.unwrap_or(end), tokens));
        // The state starts as zeros, which must stand for the end of a text.
        let own = tokens.maximum(0) - end;
        let earlier = self.earlier_rows("token_state", own.cast(DType::F32), count - 1).squeeze(2);
        let back = |steps| earlier.slice(1, count - 1 - steps..count - steps).cast(DType::I32);
        let mut latest = vec![own, back(1)];
        for steps in 2..count {
            latest.push(latest[steps - 1].equals(0).select(0, back(steps)));
        }
        Ok(self.builder.graph.concat(&latest, 1) + end)
    }
}

/// `(T, n, 64)`: the bits of each of the `(T, n)` tokens times its multiplier, the lowest first.
fn product_bits<'g>(tokens: Tensor<'g>, multipliers: &[u64]) -> Tensor<'g> {
    let (graph, count) = (tokens.graph(), multipliers.len());
    let mut sums: Vec<Tensor<'g>> = Vec::new();
    for byte in 0..8 {
        let digits = multipliers.iter().map(|it| i32::from(it.to_le_bytes()[byte]));
        let product = tokens.unsqueeze(-1) * graph.constant(&Vec::from_iter(digits), [count, 1]);
        sums.push(sums.last().map_or(product, |lower| product + lower.floor_div(256)));
    }
    let powers = graph.constant(&[1, 2, 4, 8, 16, 32, 64, 128], [8]);
    let bits = graph.concat(&sums, 2).unsqueeze(-1).floor_div(powers).remainder(2);
    bits.reshape([tokens.extent(0), count, 64])
}
