//! Attention over a pool of pages: shuffled, shared, hidden and unused ones.

use vkgraph::Attention;
use vkgraph::DType::{BF16, F16, F32, Q4_0, Q8_0};

use super::attention::{BASE, Problem, Sight};
use super::{INF, NAN};
use crate::case::{Case, Suite};
use crate::data::{Fill, Rng};

/// The table of most cases, for a pool of `POOL` pages. Pages 0, 3 and 8 are unused.
const TABLE: [i32; 8] = [5, -1, 2, 7, 5, i32::MIN, 1, 6];
const POOL: usize = 9;

/// `problem` on the cells of `table`. All cells of the pool that no query sees hold NaN or Inf.
fn case(suite: &mut Suite, problem: Problem, pool: usize, table: Vec<i32>) -> &mut Case {
    let Problem { groups, depths, types, .. } = problem;
    let len = problem.cells / table.len();
    let case = suite.case("flash_attn_ext", format!("paged {pool}x{len} {problem}"), move |s| {
        let mut is_live = vec![false; pool * len];
        for cell in (0..problem.cells).filter(|&cell| !problem.is_dead(cell)) {
            if let Ok(page) = usize::try_from(table[cell / len]) {
                is_live[page * len + cell % len] = true;
            }
        }
        let [keys, values] = [0, 1].map(|i| {
            let (is_live, cell_len) = (is_live.clone(), groups * depths[i]);
            let fill = Fill::each(move |at, rng| match is_live[at / cell_len] {
                true => rng.bell(),
                false => [NAN, INF, -INF][at / cell_len % 3],
            });
            s.weight_of(types[i], [pool, len, groups, depths[i]], fill)
        });
        let entries: Vec<f64> = table.iter().map(|&page| page.into()).collect();
        let options = problem.options(s).pages(s.ints([entries.len()], Fill::cycle(&entries)));
        s.output(s.floats(problem.query_shape()).attention(keys, values, options));
    });
    case.factors(types[0]).factors(types[1])
}

fn mixed(suite: &mut Suite, problem: Problem) -> &mut Case {
    case(suite, problem, POOL, TABLE.into())
}

/// Every page of `len` cells once, in a random order.
pub fn shuffled(suite: &mut Suite, problem: Problem, len: usize) -> &mut Case {
    let pages = problem.cells / len;
    let table = Rng::new("pages").shuffled(pages).into_iter().map(|page| page as i32);
    case(suite, problem, pages, table.collect())
}

pub fn add(suite: &mut Suite) {
    let base = Problem { cells: 512, group_size: 2, depths: [32; 2], ..BASE };
    let sights = [
        Sight::Window(150),
        Sight::Sieved,
        Sight::Causal(470),
        Sight::Packed,
        Sight::Stray,
        Sight::All,
        Sight::Masked,
        Sight::Biased,
    ];
    // Few queries take the vector kernel. Many take cooperative matrices, but for `F32`.
    for (i, (queries, dtype)) in [(3, F16), (70, F16), (70, F32)].into_iter().enumerate() {
        let base = Problem { queries, types: [dtype; 2], ..base };
        for (j, sight) in sights.into_iter().enumerate() {
            let (alibi, sinks) = (j == 7, j == 1 || j > 5);
            // The first ranges share a plan.
            mixed(suite, Problem { sight, alibi, sinks, soft_cap: j == 7, ..base })
                .quick_if(j < 5 && (j != 1 || i == 1));
        }
        let window = Problem { sight: Sight::Window(300), ..base };
        mixed(suite, Problem { cells: 8 * 192, ..window }).full();
        mixed(suite, Problem { cells: 8 * 128, depths: [128; 2], ..window }).full();
        mixed(suite, Problem { batches: 2, depths: [33, 7], ..window }).full();
        mixed(suite, Problem { batches: 3, sight: Sight::Sieved, ..base }).full();
        shuffled(suite, Problem { cells: 64, ..base }, 64).full();

        // Two pages fit in a binding, and with many queries those are cut too.
        let bytes = 2 * 64 * 2 * 32 * dtype.block_bytes();
        for (j, sight) in [Sight::Causal(500), Sight::Biased].into_iter().enumerate() {
            let problem = Problem { sight, sinks: j == 0, alibi: j == 1, group_size: 1, ..base };
            mixed(suite, problem)
                .limits(&format!("max_binding_bytes={bytes}"))
                .quick_if(i + j == 0);
        }
        let sharded = Problem { sight: Sight::Window(400), group_size: 1, ..base };
        mixed(suite, sharded).limits(&format!("max_buffer_bytes={}", 2 * bytes)).full();
    }
    for queries in [1, 66] {
        for types in [[Q8_0, Q4_0], [Q4_0, F16], [BF16, Q8_0]] {
            let problem = Problem { queries, types, sight: Sight::Causal(460), ..base };
            mixed(suite, problem).quick_if(queries == 1 && types[0] == Q8_0);
        }
    }
    let long = Problem { cells: 4096, groups: 1, sight: Sight::Causal(3000), ..BASE };
    shuffled(suite, long, 64).full();
    appended(suite);
}

/// A step of a model: new cells are written into the pools, and then read.
fn appended(suite: &mut Suite) {
    for (dtype, limits) in [(F16, ""), (Q8_0, ""), (F16, "max_buffer_bytes=40000")] {
        let name = format!("{dtype}, then paged attention {limits}");
        let case = suite.case("kv_cache_append", name.trim_end(), move |s| {
            let cells = s.ints([3], Fill::cycle(&[383.0, 64.0, 260.0]));
            let [keys, values] = [(); 2].map(|()| {
                let pool = s.state(dtype, [6, 64, 2, 64]);
                pool.reshape([6 * 64, 2, 64]).set_rows(cells, s.floats([3, 2, 64]));
                pool
            });
            let ranges = s.ints([3, 2], Fill::cycle(&[60.0, 64.0, 60.0, 65.0, 128.0, 133.0]));
            let table = s.ints([3], Fill::cycle(&[5.0, 1.0, 4.0]));
            let options = Attention::new().ranges(ranges).pages(table).max_keys(128);
            s.output(s.floats([3, 4, 64]).attention(keys, values, options));
        });
        case.factors(dtype).limits(limits).full();
    }
}
