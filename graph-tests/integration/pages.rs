//! Attention over pages.

use vkgraph::DType::{F16, F32, I32, I64};
use vkgraph::{Attention, Graph, Limits, Options, Plan, Program, Tensor, Weights, f16};

use crate::devices::{both, cpu};

const PAGE: usize = 64;
const LEN: usize = 32;
const POOL: [usize; 4] = [5, PAGE, 1, LEN];
/// Pages 1 and 4 are unused.
const TABLE: [i32; 5] = [3, 0, -1, 2, 0];

fn waves(len: usize, pace: f32) -> Vec<f32> {
    (0..len).map(|at| (at as f32 * pace).sin()).collect()
}

fn queries(g: &Graph, tokens: usize) -> Tensor<'_> {
    g.constant(&waves(tokens * 2 * LEN, 0.7), [tokens, 2, LEN])
}

fn computed(program: &mut Program, name: &str) -> Vec<f32> {
    program.compute().unwrap();
    program.get(name).unwrap()
}

#[test]
fn paged_attention_is_attention_on_the_gathered_cache() {
    for tokens in [2, 70] {
        let g = Graph::new();
        let [keys, values] =
            [0.31, 0.13].map(|pace| g.constant(&waves(POOL.iter().product(), pace), POOL));
        let table = g.constant(&TABLE, [TABLE.len()]);
        let (query, options) = (queries(&g, tokens), Attention::new().window(230, 0));
        // The bound is too small, which must not matter.
        g.output("paged", query.attention(keys, values, options.pages(table).max_keys(1)));

        let cells = TABLE.len() * PAGE;
        let [keys, values] = [keys, values].map(|it| it.get_rows(table).reshape([cells, 1, LEN]));
        let is_shown = table.ge(0).unsqueeze(-1).broadcast_to([TABLE.len(), PAGE]).reshape([cells]);
        g.output("gathered", query.attention(keys, values, options.mask(is_shown)));

        let saved = g.to_json().unwrap();
        let loaded = Graph::from_json(&saved).unwrap();
        assert!(saved.contains("max_keys") && loaded.to_json().unwrap() == saved);
        let expected = computed(&mut cpu().compile(&g, &Weights::default()).unwrap(), "gathered");
        assert!(expected.iter().any(|x| x.abs() > 1e-2));
        for device in both() {
            let paged =
                computed(&mut device.compile(&loaded, &Weights::default()).unwrap(), "paged");
            let agree = paged.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5);
            assert!(agree && paged.len() == expected.len(), "{device:?}, {tokens} queries");
        }
    }
}

/// The first half of the queries see the first three entries, and the rest the last two.
#[test]
fn other_sequences_and_unused_pages_change_no_bit() {
    for (device, tokens) in both().iter().flat_map(|it| [(it, 2), (it, 70)]) {
        let g = Graph::new();
        let range = |t| if t < tokens / 2 { [70, 190] } else { [200, 250] };
        let ranges = g.constant(&Vec::from_iter((0..tokens).flat_map(range)), [tokens, 2]);
        let options = Attention::new().ranges(ranges).pages(g.constant(&TABLE, [TABLE.len()]));
        let pool = g.state("pool", F16, POOL);
        g.output("y", queries(&g, tokens).attention(pool, pool, options));
        let mut program = device.compile(&g, &Weights::default()).unwrap();

        let [clean, infinite, nan] = [0.5, f32::INFINITY, f32::NAN].map(|litter| {
            let cells = waves(POOL.iter().product(), 0.31).into_iter().enumerate();
            let is_seen = |at: usize| (6..PAGE).contains(&(at / LEN));
            let cells = cells.map(|(at, x)| f16::from_f32(if is_seen(at) { x } else { litter }));
            program.state().set("pool", &Vec::from_iter(cells)).unwrap();
            let y = computed(&mut program, "y");
            let (first, second) = y.split_at(y.len() / 2);
            assert!(second.iter().all(|x| x.is_finite() == litter.is_finite()));
            first.to_vec()
        });
        assert!(clean.iter().all(|x| x.is_normal()));
        assert!(clean == infinite && clean == nan, "{device:?}, {tokens} queries");
    }
}

#[test]
fn a_page_past_the_end_fails_the_run() {
    for device in both() {
        let g = Graph::new();
        let (pool, table) = (g.state("pool", F16, POOL), g.input("table", I64, [2]));
        g.output("y", queries(&g, 1).attention(pool, pool, Attention::new().pages(table)));
        let mut program = device.compile(&g, &Weights::default()).unwrap();
        let outcome = program.set("table", &[0_i64, 5]).and_then(|()| program.compute());
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("attention: the index 5 is past the end of 5 entries"), "{error}");
    }
}

#[test]
fn an_empty_table_or_pool_gives_zeros() {
    for (device, (pages, entries)) in both().iter().flat_map(|it| [(it, (2, 0)), (it, (0, 1))]) {
        let g = Graph::new();
        let (pool, table) = (g.full([pages, PAGE, 1, LEN], 1.0), g.arange(entries) - 1);
        g.output("y", queries(&g, 1).attention(pool, pool, Attention::new().pages(table)));
        let y = computed(&mut device.compile(&g, &Weights::default()).unwrap(), "y");
        assert_eq!(y, [0.0; 2 * LEN]);
    }
}

#[test]
fn pools_and_tables_are_checked() {
    type Axes<'a> = &'a [usize];
    let wrong: [(Axes<'_>, Axes<'_>, Axes<'_>, &str); 5] = [
        (&POOL[1..], &POOL[1..], &[2], "the keys must be a pool (P, L, G, D), not (64, 1, 32)"),
        (&[5, 48, 1, LEN], &[5, 48, 1, LEN], &[2], "a page has 48 cells"),
        (&POOL, &[4, PAGE, 1, LEN], &[2], "do not fit (..., T, H, D), (P, L, G, D)"),
        (&POOL, &POOL, &[1, 2], "the pages must have 1 axis"),
        (&POOL, &POOL, &[1 << 25], "too many for I32 ranges"),
    ];
    for (keys, values, table, part) in wrong {
        let g = Graph::new();
        let options = Attention::new().pages(g.input("table", I32, table));
        let _ = queries(&g, 1).attention(g.full(keys, 0.0), g.full(values, 0.0), options);
        let error = g.check().unwrap_err().to_string();
        assert!(error.starts_with("attention: ") && error.contains(part), "{error}");
    }
}

#[test]
fn pages_have_no_gradient() {
    let g = Graph::new();
    let (query, pool) = (g.input("query", F32, [1, 1, LEN]), g.input("pool", F32, POOL));
    let y = query.attention(pool, pool, Attention::new().pages(g.arange(2)));
    let _ = g.gradients(y.reshape([LEN]).sum(0), &[query]);
    let error = g.check().unwrap_err().to_string();
    assert!(error.contains("attention over pages") && error.contains("no gradient"), "{error}");
}

/// A step of 32 layers for 32 sequences of 8,192 cells.
#[test]
fn a_bound_on_the_ranges_saves_submissions() {
    let segments = |is_paged: bool, sequences: usize, max_keys: Option<usize>| {
        let (g, pages) = (Graph::new(), sequences * 32);
        let mut pool = g.state("pool", F16, [pages, 256, 8, 128]);
        let mut options = Attention::new().ranges(g.input("ranges", I32, [32, 2]));
        match is_paged {
            true => options = options.pages(g.input("table", I32, [pages])),
            false => pool = pool.reshape([pages * 256, 8, 128]),
        }
        let options = max_keys.map_or(options, |keys| options.max_keys(keys));
        let x = g.input("x", F32, [32, 32, 128]);
        g.output("y", (0..32).fold(x, |x, _| x.attention(pool, pool, options)));
        let mut limits = Limits::default();
        (limits.max_binding_bytes, limits.max_buffer_bytes) = (1 << 30, 1 << 30);
        Plan::new(&g, &limits, &Options::default()).unwrap().segments()
    };
    for is_paged in [false, true] {
        let bounded = segments(is_paged, 32, Some(8192));
        assert_eq!(bounded, segments(is_paged, 1, None));
        assert!(8 * bounded < segments(is_paged, 32, None));
    }
}
