//! Readies the source of a template for MiniJinja, and refuses one that it would choke on.
//!
//! Every tag is written anew from its tokens, so MiniJinja cannot read as code anything that was
//! not metered here.

use super::metering;

/// The longest real templates have about 20 KiB.
const MAX_BYTES: usize = 128 << 10;
/// Compiling an expression takes time quadratic in its words and signs.
const MAX_TAG_TOKENS: usize = 1000;
const MAX_NAME_BYTES: usize = 128;
/// Text and some tags cost MiniJinja no steps, so a stretch of this length is paid for.
const FREE_STRETCH_BYTES: usize = 128;

/// The source as MiniJinja should read it, or why it is refused.
pub(super) fn prepare(source: &str) -> Result<String, String> {
    if source.len() > MAX_BYTES {
        return Err(format!("it is longer than {MAX_BYTES} bytes"));
    }
    // Jinja2 reads every kind of line end as `\n`.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut prepared, mut done, mut paid) = (String::new(), 0, 0);
    let opens_tag = |&at: &usize| matches!(source.get(at..at + 2), Some("{{" | "{%" | "{#"));
    while let Some(start) = (done..source.len()).find(opens_tag) {
        prepared += &source[done..start];
        let rest = &source[start..];
        if start - paid >= FREE_STRETCH_BYTES {
            // It treats the white space before it as the tag that it goes before would.
            let sign = match rest.as_bytes() {
                [_, _, b'-', ..] => "-",
                [_, b'{', ..] | [_, _, b'+', ..] => "+",
                _ => "",
            };
            prepared += &format!("{{%{sign} if {} | _spend %}}{{% endif %}}", start - paid);
            paid = start;
        }
        let length = rewrite_tag(rest, &mut prepared).map_err(|cause| {
            format!("{cause}, in line {}", source[..start].matches('\n').count() + 1)
        })?;
        done = start + length;
    }
    Ok(prepared + &source[done..])
}

/// Appends the tag at the start of `text`, or all of a raw block, and returns its length there.
fn rewrite_tag(text: &str, out: &mut String) -> Result<usize, String> {
    if let Some(comment) = text.strip_prefix("{#") {
        let length = comment.find("#}").ok_or("syntax error: a comment has no end")? + 4;
        *out += &text[..length];
        return Ok(length);
    }
    if let Some(opening) = bare_statement(text, "raw") {
        let mut ends = text.match_indices("{%").filter(|&(at, _)| at >= opening);
        let length = ends.find_map(|(at, _)| Some(at + bare_statement(&text[at..], "endraw")?));
        let length = length.ok_or("syntax error: a raw block has no end")?;
        *out += &text[..length];
        return Ok(length);
    }

    let is_statement = text.starts_with("{%");
    let (open, inside) = text.split_at(2 + usize::from(text[2..].starts_with(['-', '+'])));
    let (tokens, close, after) = tokenize(inside, if is_statement { "%}" } else { "}}" })?;
    let code = if is_statement { metering::statement(&tokens) } else { metering::output(&tokens) }?;
    let length = text.len() - after.len();
    // So that MiniJinja's errors name the right line.
    let lost_lines = text[..length].matches('\n').count() - code.matches('\n').count();
    *out += &format!("{open} {code} {}{close}", "\n".repeat(lost_lines));
    Ok(length)
}

/// The length of `{% word %}`, if `text` starts with that.
fn bare_statement(text: &str, word: &str) -> Option<usize> {
    let rest = without_sign(text.strip_prefix("{%")?).trim_ascii_start().strip_prefix(word)?;
    Some(text.len() - without_sign(rest.trim_ascii_start()).strip_prefix("%}")?.len())
}

fn without_sign(text: &str) -> &str {
    text.strip_prefix(['-', '+']).unwrap_or(text)
}

/// A tag's tokens, its closing mark with any sign, and what follows it.
fn tokenize<'t>(
    mut text: &'t str,
    close: &str,
) -> Result<(Vec<&'t str>, &'t str, &'t str), String> {
    let (mut tokens, mut depth) = (Vec::new(), 0);
    loop {
        text = text.trim_ascii_start();
        if let Some(after) = without_sign(text).strip_prefix(close).filter(|_| depth <= 0) {
            return Ok((tokens, &text[..text.len() - after.len()], after));
        } else if tokens.len() == MAX_TAG_TOKENS {
            return Err(format!("a tag has more than {MAX_TAG_TOKENS} words and signs"));
        }
        let (token, rest) = text.split_at(token_length(text)?);
        depth += metering::nesting(token);
        tokens.push(token);
        text = rest;
    }
}

fn token_length(text: &str) -> Result<usize, String> {
    let skip = |from: usize, accept: fn(char) -> bool| {
        text.len() - text[from..].trim_start_matches(|c| c == '_' || accept(c)).len()
    };
    let digits = |from| skip(from, |c| c.is_ascii_digit());
    Ok(match text.as_bytes() {
        [] => return Err("syntax error: a tag has no end".into()),
        &[quote @ (b'\'' | b'"'), ..] => {
            let mut is_escaped = true;
            let closes = |byte: u8| {
                let was_escaped = is_escaped;
                is_escaped = byte == b'\\' && !was_escaped;
                byte == quote && !was_escaped
            };
            text.bytes().position(closes).ok_or("syntax error: a string has no end")? + 1
        }
        [b'0', b'b' | b'B' | b'o' | b'O', ..] => digits(2),
        [b'0', b'x' | b'X', ..] => skip(2, |c| c.is_ascii_hexdigit()),
        [b'0'..=b'9', ..] => {
            let mut end = digits(0);
            if let [b'.', b'0'..=b'9', ..] = text.as_bytes()[end..] {
                end = digits(end + 1);
            }
            match text.as_bytes()[end..] {
                [b'e' | b'E', b'0'..=b'9', ..] => digits(end + 1),
                [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => digits(end + 2),
                _ => end,
            }
        }
        [b'*', b'*', ..] | [b'/', b'/', ..] | [b'=' | b'!' | b'<' | b'>', b'=', ..] => 2,
        _ => match skip(0, char::is_alphanumeric) {
            0 => text.ceil_char_boundary(1),
            length @ ..=MAX_NAME_BYTES => length,
            _ => return Err(format!("a name is longer than {MAX_NAME_BYTES} bytes")),
        },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_looks_like_a_tag_is_left_alone() {
        let quoted = r"é{é{{ '\'}} {% generation %}' }}{# it's {% generation %} #}";
        let raw = "{% raw %}{{ ' {% generation %}{%- endraw %}";
        assert_eq!(
            prepare(&format!("{quoted}{raw}{{%- generation %}}x{{%endgeneration+%}}")).unwrap(),
            format!("{quoted}{raw}{{%- with %}}x{{% endwith +%}}")
        );
    }

    #[test]
    fn operators_pay_for_their_operands() {
        for (source, metered) in [
            ("a.b + 1 if c", "( a . b ) | _add(1) if c"),
            ("2 * a | f ** b", "((2) | _times((a | f() ** b)))"),
            ("a[::2]", "( a | _slice(none, none, 2) )"),
        ] {
            let squeezed = |code: &str| code.replace(' ', "");
            let prepared = prepare(&format!("{{{{{source}}}}}")).unwrap();
            assert_eq!(squeezed(&prepared), squeezed(&format!("{{{{{metered}}}}}")));
        }
    }
}
