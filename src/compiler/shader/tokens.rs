//! Splits WGSL into tokens.

/// A word, a comment or any other character.
pub(super) struct Token<'a> {
    pub text: &'a str,
    /// The brackets that are open after it.
    pub depth: usize,
}

impl Token<'_> {
    pub fn is_comment(&self) -> bool {
        self.text.starts_with("//") || self.text.starts_with("/*")
    }

    pub fn is_blank(&self) -> bool {
        self.is_comment() || self.text.trim().is_empty()
    }
}

fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || !(c.is_ascii() || c.is_whitespace())
}

pub(super) fn tokens(mut rest: &str) -> Vec<Token<'_>> {
    let (mut tokens, mut depth) = (Vec::new(), 0_usize);
    while let Some(first) = rest.chars().next() {
        let len = match first {
            '/' if rest.starts_with("//") => rest.find(['\n', '\r']),
            '/' if rest.starts_with("/*") => block_comment_len(rest),
            _ if is_in_word(first) => rest.find(|c| !is_in_word(c)),
            _ => Some(first.len_utf8()),
        };
        let (text, after) = rest.split_at(len.unwrap_or(rest.len()));
        match text {
            "(" | "{" | "[" => depth += 1,
            ")" | "}" | "]" => depth = depth.saturating_sub(1),
            _ => {}
        }
        tokens.push(Token { text, depth });
        rest = after;
    }
    tokens
}

/// Block comments nest.
fn block_comment_len(text: &str) -> Option<usize> {
    let (mut at, mut open) = (2, 1);
    while open > 0 {
        match text.as_bytes().get(at..at + 2)? {
            b"/*" => (at, open) = (at + 2, open + 1),
            b"*/" => (at, open) = (at + 2, open - 1),
            _ => at += 1,
        }
    }
    Some(at)
}

/// The names that are declared outside all brackets.
pub(super) fn declared<'a>(tokens: &[Token<'a>]) -> impl Iterator<Item = &'a str> {
    let outermost = tokens.iter().filter(|token| token.depth == 0 && !token.is_blank());
    let mut texts = outermost.map(|token| token.text);
    std::iter::from_fn(move || {
        texts.find(|text| ["fn", "const", "var", "override", "struct", "alias"].contains(text))?;
        match texts.next()? {
            "<" => texts.find(|text| *text == ">").and_then(|_| texts.next()),
            name => Some(name),
        }
    })
}
