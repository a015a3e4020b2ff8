//! The cases, by family.
//!
//! Every distinct plan costs a shader compile, so the quick set takes a diagonal through each
//! family's choices, and `--full` takes their product.

mod attention;
mod axes;
mod conv;
mod elementwise;
mod extremes;
mod formats;
mod fusion;
mod ggml_fusions;
mod gradients;
mod images;
mod index;
mod integers;
mod isolation;
mod layers;
mod limits;
mod matmul;
mod moe;
mod networks;
mod noise;
mod norm;
mod paged_attention;
mod perf;
mod powers;
mod products;
mod raced;
mod random;
mod recurrent;
mod rope;
mod row_fusion;
mod rows;
mod selection;
mod shape;
mod sort;
mod sources;
mod spatial;
mod spectral;
mod sweep;
mod training;
mod view;
mod writes;

use vkgraph::DType::{self, BF16, F16, F32, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0};

use crate::case::{Case, Suite};

/// The types that the quick set takes through the kernels' many paths. `formats` tests the decoders
/// of the others.
const COMMON_TYPES: &[DType] = &[F32, F16, BF16, Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K];
/// The types that state is written in, and that attention reads.
const CACHE_TYPES: &[DType] = &[F16, F32, BF16, Q8_0, Q4_0];
const FLOAT_TYPES: &[DType] = &[F32, F16, BF16];

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

pub fn all() -> Vec<Case> {
    let families = [
        elementwise::add,
        powers::add,
        view::add,
        shape::add,
        index::add,
        integers::add,
        rows::add,
        norm::add,
        rope::add,
        sort::add,
        matmul::add,
        moe::add,
        products::add,
        spatial::add,
        formats::add,
        attention::add,
        paged_attention::add,
        recurrent::add,
        conv::add,
        networks::add,
        spectral::add,
        gradients::add,
        training::add,
        selection::add,
        axes::add,
        layers::add,
        images::add,
        noise::add,
        fusion::add,
        row_fusion::add,
        writes::add,
        ggml_fusions::add,
        limits::add,
        random::add,
        isolation::add,
        extremes::add,
        perf::add,
        raced::add,
    ];
    let mut suite = Suite::default();
    families.iter().for_each(|add| add(&mut suite));
    suite.cases
}

/// The types that matrices and tables can have, the common ones first.
fn weight_types() -> impl Iterator<Item = DType> {
    COMMON_TYPES.iter().copied().chain(rare_types())
}

fn rare_types() -> impl Iterator<Item = DType> {
    DType::ALL.iter().copied().filter(|dtype| dtype.is_quantized() && !COMMON_TYPES.contains(dtype))
}

/// A shape, for a name.
fn dims(extents: &[usize]) -> String {
    extents.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

/// A row length of at least `len` in whole blocks.
fn whole_blocks(dtype: DType, len: usize) -> usize {
    len.next_multiple_of(dtype.block_len())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use vkgraph::{Options, Plan};

    use crate::case::Set;
    use crate::support::ample_limits;

    #[test]
    fn every_case_builds_under_a_name_of_its_own() {
        let mut names = HashSet::new();
        for case in super::all() {
            assert_eq!(crate::ops::parse(case.op), Ok(case.op));
            assert!(names.insert((case.name.clone(), case.set == Set::Perf)), "{}", case.name);
            case.scene().graph.check().unwrap_or_else(|error| panic!("{}: {error}", case.name));
        }
    }

    /// Loading verifies, so a primitive that the format or the verifier lacks fails here.
    #[test]
    fn every_case_survives_being_saved() {
        for case in super::all() {
            let save = |graph: &vkgraph::Graph| {
                graph.to_json().unwrap_or_else(|error| panic!("{}: {error}", case.name))
            };
            let json = save(&case.scene().graph);
            assert!(json == save(&vkgraph::Graph::from_json(&json).unwrap()), "{}", case.name);
        }
    }

    #[test]
    fn plans_are_fused_as_their_cases_say() {
        for case in super::all().iter().filter(|case| case.name.contains("ggml fusion")) {
            let plan = Plan::new(&case.scene().graph, &ample_limits(), &Options::default());
            let outcome = case.check_fusions(&plan.unwrap(), &ample_limits(), 0);
            outcome.unwrap_or_else(|error| panic!("{}: {error}", case.name));
        }
    }

    #[test]
    fn every_op_with_cases_has_a_quick_one() {
        let cases = super::all();
        for case in &cases {
            assert!(cases.iter().any(|it| it.op == case.op && it.set == Set::Quick), "{}", case.op);
        }
    }
}
