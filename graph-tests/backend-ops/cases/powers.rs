//! Powers, remainders, the arc tangent, and the tests for NaN and infinity.

use vkgraph::DType::F16;
use vkgraph::Tensor;

use crate::case::Suite;
use crate::data::Fill;
use crate::golden::golden;

type Binary = for<'g> fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>;

const REMAINDERS: [(&str, Binary); 2] =
    [("remainder", |x, y| x.remainder(y)), ("fmod", |x, y| x.fmod(y))];

pub fn add(suite: &mut Suite) {
    let mut golden = golden!(suite, "powers");
    for name in ["", "of zero", "special values", "wide", "integers"] {
        golden.case("pow", name, |[x, y]| vec![x.pow(y)]);
    }
    golden.case("pow", "exact", |[x, y]| vec![x.pow(y)]).exact();
    golden.case("pow", "by numbers", |[x]| {
        let of_a_number = x.graph().full([], 10_000.0).pow(x / 4);
        vec![x.pow(0), x.pow(1), x.pow(2), x.pow(3.0), x.pow(-2), x.abs().pow(0.5), of_a_number]
    });
    for name in ["", "special values"] {
        golden.case("atan", name, |[x]| vec![x.atan()]);
    }
    golden.case("is_nan", "", |[x, n]| vec![x.is_nan(), n.is_nan()]);
    golden.case("is_inf", "", |[x, n]| vec![x.is_inf(), n.is_inf()]);
    for (op, function) in REMAINDERS {
        for name in ["", "special values", "large quotients", "integers"] {
            golden.case(op, name, move |[x, y]| vec![function(x, y)]).exact();
        }
    }

    for (op, function) in REMAINDERS {
        suite.case(op, "integers by zero", move |s| {
            s.output(function(s.ints([9], Fill::Typical), s.ints([], Fill::cycle(&[0.0]))));
        });
        suite
            .case(op, "before a sum", move |s| {
                let x = s.input(F16, [5, 333], Fill::bell(1000.0));
                s.output(function(x, s.input(F16, [333], Fill::uniform(0.5..9.0))).sum(-1));
            })
            .sums();
    }
}
