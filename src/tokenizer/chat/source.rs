//! Readies the source of a template for MiniJinja, and refuses one that it would choke on.

/// The longest real templates have about 20 KiB.
const MAX_BYTES: usize = 128 << 10;
/// Compiling an expression takes time quadratic in its words and signs.
const MAX_TAG_PARTS: usize = 1000;

/// The source as MiniJinja should read it, or why it is refused.
pub(super) fn prepare(source: &str) -> Result<String, String> {
    if source.len() > MAX_BYTES {
        return Err(format!("it is longer than {MAX_BYTES} bytes"));
    }
    // Jinja2 reads every kind of line end as `\n`.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut prepared, mut rest) = (String::new(), source.as_str());
    while let Some(start) = rest.find('{') {
        prepared += &rest[..start];
        rest = &rest[start..];
        let length = match rest.get(..2) {
            Some("{{") => tag_length(rest, "}}")?,
            Some("{%") => tag_length(rest, "%}")?,
            Some("{#") => rest[2..].find("#}").map_or(rest.len(), |end| end + 4),
            _ => 1,
        };
        let tag = &rest[..length];
        let end = match keyword(tag) {
            Some("raw") => (rest.match_indices("{%").map(|(start, _)| start))
                .find(|&start| keyword(&rest[start..]) == Some("endraw"))
                .unwrap_or(rest.len()),
            _ => length,
        };
        match keyword(tag) {
            // It marks the assistant's text for training. Otherwise it is a scope, like `with`.
            Some("generation" | "endgeneration") => prepared += &tag.replace("generation", "with"),
            _ => prepared += &rest[..end],
        }
        rest = &rest[end..];
    }
    Ok(prepared + rest)
}

/// The word of a statement that has only one, at the start of `text`.
fn keyword(text: &str) -> Option<&str> {
    let is_padding = |c: char| c.is_ascii_whitespace() || c == '-' || c == '+';
    let inside = text.strip_prefix("{%")?.trim_start_matches(is_padding);
    let (word, after) = inside.split_at(inside.find(|c: char| !c.is_alphabetic())?);
    after.trim_start_matches(is_padding).starts_with("%}").then_some(word)
}

/// The length of the tag at the start of `text`. One that is never closed takes all of it.
fn tag_length(text: &str, close: &str) -> Result<usize, String> {
    let (mut parts, mut depth, mut previous) = (0, 0, ' ');
    let mut chars = text.char_indices().skip(2);
    while let Some((offset, c)) = chars.next() {
        if depth == 0 && text[offset..].starts_with(close) {
            return Ok(offset + close.len());
        }
        match c {
            '(' | '[' | '{' => depth += 1,
            ')' | ']' | '}' => depth -= 1,
            '\'' | '"' => {
                while let Some((_, inside)) = chars.next().filter(|&(_, inside)| inside != c) {
                    if inside == '\\' {
                        chars.next();
                    }
                }
            }
            _ => {}
        }
        let continues_word = c.is_alphabetic() && previous.is_alphabetic();
        parts += usize::from(!c.is_whitespace() && !continues_word);
        previous = c;
        if parts > MAX_TAG_PARTS {
            return Err(format!("a tag has more than {MAX_TAG_PARTS} words and signs"));
        }
    }
    Ok(text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_real_generation_tags_are_renamed() {
        let quoted = r"é{é{{ {'a': {}}['\'}} {% generation %}'] }}{# it's {% generation %} #}";
        let raw = "{% raw %}{{ ' {% generation %}{%- endraw %}";
        assert_eq!(
            prepare(&format!("{quoted}{raw}{{%- generation %}}x{{%endgeneration+%}}")).unwrap(),
            format!("{quoted}{raw}{{%- with %}}x{{%endwith+%}}")
        );
    }
}
