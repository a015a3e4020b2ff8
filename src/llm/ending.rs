//! Why an answer ended.

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// The model ended its text or its turn.
    EndToken,
    /// The model wrote a stop string.
    StopString,
    /// `max_tokens` was reached.
    MaxTokens,
    /// The context has no room for another token.
    ContextFull,
}
