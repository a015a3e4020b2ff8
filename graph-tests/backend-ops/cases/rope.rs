//! The modes of rope beyond the plain ones in `rows`, and the embedding of time steps.

use vkgraph::DType::F32;
use vkgraph::Pairing::{Adjacent, Halves};
use vkgraph::{Rope, Yarn};

use super::FLOAT_TYPES;
use super::sweep::Sweep;
use crate::case::{Case, Suite};
use crate::data::Fill;
use crate::golden::golden;

pub fn add(suite: &mut Suite) {
    let plain = |pairing| Rope::new(pairing, 16, 100.0);
    let yarn = Yarn::new(100.0, 4.0, 200).turns(8.0, 1.5).extrapolation(0.75);
    let stretched = plain(Halves).factors(|pair| 1.0 + pair as f32 / 4.0).yarn(yarn);
    // Each with its streams of positions.
    let modes = [
        ("rope", "adjacent", None, plain(Adjacent)),
        ("rope", "halves", None, plain(Halves)),
        ("rope", "adjacent from an offset", None, plain(Adjacent).offset(3)),
        ("rope", "halves from an offset", None, plain(Halves).offset(3)),
        ("rope", "yarn and factors", None, stretched.magnitude(1.25)),
        ("rope", "linear", None, plain(Halves).yarn(yarn.extrapolation(0.0))),
        ("rope_multi", "sections", Some(4), plain(Halves).sections([2, 1, 2, 1])),
        ("rope_multi", "interleaved", Some(4), plain(Halves).interleaved_sections([4, 2, 1, 1])),
        ("rope_vision", "", Some(2), Rope::vision(6, 4, 100.0)),
    ];
    let sweep =
        Sweep { shapes: &[&[7, 3, 21], &[2, 33, 4, 128]], types: FLOAT_TYPES, finish: Case::sums };
    for (op, name, streams, rope) in modes {
        let same = rope.clone();
        golden!(suite, "rope").case(op, name, move |[x, at]| vec![x.rope(at, &same)]).sums();
        if streams.is_some() || name == "halves from an offset" {
            sweep.add(suite, op, name, move |s, x| {
                let tokens = &x.shape()[..x.shape().len() - 2];
                x.rope(s.ints([streams.as_slice(), tokens].concat(), Fill::ids(30_000)), &rope)
            });
        }
    }

    for len in [16, 17] {
        golden!(suite, "rope")
            .case("timestep_embedding", len, move |[times]| {
                vec![times.timestep_embedding(len, 100.0)]
            })
            .sums();
    }
    for (count, len) in [(3, 321), (130, 256), (1, 2)] {
        suite
            .case("timestep_embedding", format!("{count}x{len}"), move |s| {
                let times = s.input(F32, [count], Fill::uniform(0.0..1000.0));
                s.output(times.timestep_embedding(len, 1e4));
            })
            .sums()
            .quick_if(count == 3);
    }
}
