//! What an engine asks of a grammar.

use crate::Result;

/// Decides which tokens may come next in one answer. An error fails only that answer's request.
pub trait Constraint: Send {
    /// The tokens that may come next, or `None` if any may. Token `t` is bit `t % 32` of word
    /// `t / 32`, and tokens past the last word are banned. It is called once before each token,
    /// while the device is at work on the step.
    ///
    /// # Errors
    /// If the answer cannot go on.
    fn allowed(&mut self) -> Result<Option<&[u32]>>;

    /// Takes the token that was chosen.
    ///
    /// # Errors
    /// If the answer cannot go on.
    fn accept(&mut self, token: u32) -> Result<()>;
}
