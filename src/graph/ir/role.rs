//! The names of operands.

use std::fmt;

use crate::graph::checked::snake_case;

macro_rules! roles {
    ($($(#[$doc:meta])* $name:ident,)* ; $($others:tt)*) => {
        /// What an operand is to its node. Kernels and saved graphs know operands by the same names.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub(crate) enum Role {
            $($(#[$doc])* $name,)*
            $($others)*
        }

        /// The roles of primitives that have no number.
        const PLAIN: &[Role] = &[$(Role::$name,)* Role::Destination, Role::Rows];
    };
}

roles! {
    X,
    Weight,
    Ids,
    Query,
    Keys,
    Values,
    Ranges,
    Mask,
    Sinks,
    /// The pages of a pool that make up attention's keys and values, in order.
    Pages,
    /// The gradient of attention's output.
    Upstream,
    /// For each row of attention's output: its two statistics, and its dot product with `Upstream`.
    Statistics,
    Decay,
    FeedbackQuery,
    FeedbackKey,
    /// The state before the first token.
    Start,
    /// Added to the product of an `Rnn`'s hidden state and its weight.
    HiddenBias,
    Cosines,
    Sines,
    /// Positions in `X`, in the order of `Ids`.
    Order,
    ;
    /// An input of `Concat`, `Custom` or `JoinWords`.
    Part(u32),
    /// An input of the node's expression, with as many elements as output 0.
    Arg(u8),
    /// The view of a state tensor that receives output 0. The node's value is then the next
    /// version of that whole tensor.
    Destination,
    /// `(n)`: entry `i` of output 0's `n` equal parts goes to `Destination[Rows[i]]`, or nowhere
    /// if that is out of range. Without it, `Destination` has as many elements as output 0.
    Rows,

    // Only fused nodes have the rest.
    /// Multiplies the normalized `X`, whose shape it has.
    Gain,
    /// The same for the rows that are normalized and then rotated.
    HeadGain,
    /// A second matrix like `Weight`, whose product is the expression's `Result(1)`.
    SecondWeight,
    /// `(T, k)` factors by which a token's expert products are summed, giving `(T, M)`.
    Mix,
    /// Added to the scores that `TopK` ranks, but not to those that it returns.
    Bias,
    /// The `X` of a `Gather` that has become a step of the node's expression.
    Table(u8),
    /// An `Arg` of the node's prologue, with as many elements as `X`.
    PrologueArg(u8),
    /// A `Table` of the node's prologue.
    PrologueTable(u8),
    /// In lowering, where every node has a `Destination`: the same for output 1.
    SecondDestination,
    /// In lowering: the `Destination` of an earlier state write that shares this one's dispatch.
    EarlierDestination(u8),
}

impl Role {
    /// The role of a primitive that is displayed as `name`.
    pub fn named(name: &str) -> Option<Self> {
        let part = name.strip_prefix("part").and_then(|number| number.parse().ok()).map(Self::Part);
        let arg = name.strip_prefix("arg").and_then(|number| number.parse().ok()).map(Self::Arg);
        part.or(arg).into_iter().chain(PLAIN.iter().copied()).find(|role| role.to_string() == name)
    }

    /// Whether it is `X`, or what `X` is computed from.
    pub fn gives_x(self) -> bool {
        matches!(self, Self::X | Self::PrologueArg(_) | Self::PrologueTable(_))
    }
}

impl fmt::Display for Role {
    /// Saved graphs hold this, so a role that is not fused keeps its name for good.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&snake_case(self))
    }
}
