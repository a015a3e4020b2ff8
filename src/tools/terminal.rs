//! Keeps text from files and models from steering the terminal.

use std::borrow::Cow;

/// `text` with every control character but line ends and tabs spelled out.
pub fn harmless(text: &str) -> Cow<'_, str> {
    escape(text, |c| c.is_control() && !matches!(c, '\n' | '\t'))
}

/// For a name, which should neither start a line of its own nor reorder the one that it is in.
pub fn harmless_name(name: &str) -> Cow<'_, str> {
    escape(name, |c| {
        c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    })
}

fn escape(text: &str, is_harmful: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(&is_harmful) {
        return text.into();
    }
    let spell = |c: char| if is_harmful(c) { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(spell).collect::<String>().into()
}
