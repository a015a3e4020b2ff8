//! Text that remembers which kind of token each byte came from.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// It was given as text.
    Unknown,
    Ordinary,
    /// A control token of the model's format.
    Marker,
    /// Any other control token.
    Control,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Text {
    text: String,
    /// For each byte, with whether it is the first of its token.
    origins: Vec<(Origin, bool)>,
}

impl Text {
    pub fn new(token: &str, origin: Origin) -> Self {
        let mut text = Self::default();
        text.push(token, origin);
        text
    }

    pub fn push(&mut self, token: &str, origin: Origin) {
        self.text += token;
        self.origins.extend((0..token.len()).map(|at| (origin, at == 0)));
    }

    pub fn append(&mut self, other: Self) {
        self.text += &other.text;
        self.origins.extend(other.origins);
    }

    /// Removes the first `len` bytes, and returns them.
    pub fn take(&mut self, len: usize) -> Self {
        Self {
            text: self.text.drain(..len).collect(),
            origins: self.origins.drain(..len).collect(),
        }
    }

    pub fn without(self, unwanted: Origin) -> Self {
        let kept = self.text.char_indices().filter(|&(at, _)| self.origin(at) != unwanted);
        let text = kept.map(|(_, c)| c).collect();
        Self { text, origins: self.origins.into_iter().filter(|one| one.0 != unwanted).collect() }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn origin(&self, at: usize) -> Origin {
        self.origins[at].0
    }

    pub fn is_inside_control_token(&self, at: usize) -> bool {
        matches!(self.origins[at], (Origin::Marker | Origin::Control, false))
    }
}
