//! Rewrites the code in a tag so that its operators pay for their work.
//!
//! MiniJinja counts steps, but one step may copy, compare or repeat a value of any size, and there
//! is no hook for operators. So their operands are passed through the filters that use `budget.rs`:
//!
//! - in `a == b`, `x[a]` and `x.method(a)`, `a` becomes `a | _read(passes)`;
//! - in `a[i]` and `for x in a`, it becomes `a | _touch`;
//! - in `[a]` and `set namespace.x = a`, it becomes `a | _store`.
//!
//! Operators that make values become filters, which also gives them Python's meaning:
//! `a + b` becomes `a | _add(b)`, and likewise `~`, `*`, `%`, slices and tuples.

type Code = Result<String, String>;

const COMPARISONS: [&str; 7] = ["==", "!=", "<", "<=", ">", ">=", "in"];
/// Operators and separators whose work does not depend on a value's size.
const OTHER_LINKS: [&str; 6] = ["and", "or", "if", "else", ",", "="];
/// Each character of `f(*text)` becomes a value.
const SPREAD_PASSES: usize = 32;

/// What becomes of the values in a list of expressions, whatever their operators do.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    /// They are passed on, or they are names being defined.
    Kept,
    /// They go into a list or a namespace.
    Stored,
    Iterated,
    /// They may be hashed or compared.
    Read,
}

/// The inside of `{{ }}`.
pub(super) fn output(tokens: &[&str]) -> Code {
    let code = Rewriter { tokens }.rest(Use::Kept)?;
    Ok(if is_tuple(tokens) { format!("({code}) | _tuple") } else { code })
}

/// The inside of `{% %}`.
pub(super) fn statement(tokens: &[&str]) -> Code {
    let mut rewriter = Rewriter { tokens };
    let keyword = rewriter.name()?;
    let mut code = keyword.to_owned();
    match keyword {
        // It marks the assistant's text for training. Otherwise it is a scope, like `with`.
        "generation" | "endgeneration" => code = keyword.replace("generation", "with"),
        "include" | "import" | "from" | "extends" => {
            return Err(format!("`{keyword}` needs another template, and there is none"));
        }
        "for" => {
            let targets = rewriter.targets("in");
            let (rest, end) = match rewriter.tokens {
                [before @ .., "recursive"] if !before.is_empty() => (before, " recursive"),
                rest => (rest, ""),
            };
            rewriter.tokens = rest;
            return Ok(format!("for {targets} {}{end}", rewriter.rest(Use::Iterated)?));
        }
        "set" => {
            let targets = rewriter.targets("=");
            let is_stored = targets.contains('.') || is_tuple(rewriter.tokens);
            let usage = if is_stored { Use::Stored } else { Use::Kept };
            let is_tuple = !targets.is_empty() && is_tuple(rewriter.tokens);
            let value = rewriter.rest(usage)?;
            let value = if is_tuple { format!("({value}) | _tuple") } else { value };
            return Ok(format!("set {targets} {value}"));
        }
        "macro" | "call" | "filter" => {
            if keyword != "call" {
                code += &format!(" {}", rewriter.name()?);
            }
            if rewriter.eat("(") {
                code += &format!("({})", rewriter.list_until(")", Use::Kept)?);
            }
            code += &rewriter.filters()?;
        }
        _ => {}
    }
    Ok(format!("{code} {}", rewriter.rest(Use::Kept)?).trim_end().to_owned())
}

struct Rewriter<'a> {
    tokens: &'a [&'a str],
}

impl<'a> Rewriter<'a> {
    /// The next token, or "" at the end.
    fn peek(&self) -> &'a str {
        self.tokens.first().copied().unwrap_or_default()
    }

    fn next(&mut self) -> &'a str {
        self.tokens.split_off_first().copied().unwrap_or_default()
    }

    fn eat(&mut self, token: &str) -> bool {
        let is_next = self.peek() == token;
        if is_next {
            self.next();
        }
        is_next
    }

    fn unexpected(&self) -> String {
        match self.peek() {
            "" => "syntax error: a tag ends too soon".into(),
            token => format!("syntax error: unexpected `{token:.40}`"),
        }
    }

    fn name(&mut self) -> Result<&'a str, String> {
        if is_word(self.peek()) { Ok(self.next()) } else { Err(self.unexpected()) }
    }

    /// The names that a statement assigns to, with the `end` after them, if they come next.
    fn targets(&mut self, end: &str) -> String {
        let is_part = |token: &str| is_word(token) || matches!(token, "," | "." | "(" | ")");
        match self.tokens.iter().position(|&token| token == end || !is_part(token)) {
            Some(at) if self.tokens[at] == end => self.take(at + 1),
            _ => String::new(),
        }
    }

    fn take(&mut self, count: usize) -> String {
        self.tokens.split_off(..count).unwrap_or_default().join(" ")
    }

    fn rest(&mut self, usage: Use) -> Code {
        self.list_until("", usage)
    }

    fn list_until(&mut self, end: &str, usage: Use) -> Code {
        let mut code = self.list(usage)?;
        while end == "}" && self.eat(":") {
            code += &format!(": {}", self.list(usage)?);
        }
        if self.eat(end) { Ok(code) } else { Err(self.unexpected()) }
    }

    /// Terms, and the operators and commas between them, up to whatever is none of those.
    fn list(&mut self, usage: Use) -> Code {
        let (mut code, mut before) = (String::new(), "");
        while !matches!(self.peek(), "" | ")" | "]" | "}" | ":") {
            let is_spread = matches!(before, "" | ",") && matches!(self.peek(), "*" | "**");
            if is_spread {
                code += self.next();
            }
            while self.eat("not") {
                code += "not ";
            }
            let term = self.sum()?;
            let is_constant = term.parse::<u64>().is_ok();
            let is_negated = self.tokens.starts_with(&["not", "in"]) && self.eat("not");
            let after = self.peek();

            let is_compared = COMPARISONS.contains(&before) || COMPARISONS.contains(&after);
            let read = |passes| format!("({term} | _read({passes}))");
            code += &match usage {
                _ if is_constant || after == "=" => term,
                _ if is_spread => read(SPREAD_PASSES),
                _ if is_compared => read(1),
                Use::Read => read(1),
                Use::Iterated => format!("({term} | _touch)"),
                Use::Stored => format!("({term} | _store)"),
                Use::Kept => term,
            };
            if !COMPARISONS.contains(&after) && !OTHER_LINKS.contains(&after) {
                break;
            }
            before = self.next();
            code += &format!("{} {before} ", if is_negated { " not" } else { "" });
        }
        Ok(code)
    }

    fn sum(&mut self) -> Code {
        let mut code = self.concatenation()?;
        for count in 0.. {
            // A chain of filters needs no brackets, of which MiniJinja allows only so many.
            if self.eat("+") {
                let left = if count == 0 { format!("({code})") } else { code };
                code = format!("{left} | _add({})", self.concatenation()?);
            } else if self.eat("-") {
                code = format!("({code} - {})", self.concatenation()?);
            } else {
                break;
            }
        }
        Ok(code)
    }

    fn concatenation(&mut self) -> Code {
        let (first, mut rest) = (self.product()?, Vec::new());
        while self.eat("~") {
            rest.push(self.product()?);
        }
        Ok(if rest.is_empty() {
            first
        } else {
            format!("({first}) | _concat({})", rest.join(", "))
        })
    }

    fn product(&mut self) -> Code {
        let mut code = self.power()?;
        while let operator @ ("*" | "/" | "//" | "%") = self.peek() {
            self.next();
            code = match (operator, self.power()?) {
                ("*", factor) => format!("(({code}) | _times({factor}))"),
                ("%", divisor) => format!("(({code}) | _modulo({divisor}))"),
                // In brackets, so that a filter after it takes the whole.
                (_, divisor) => format!("({code} {operator} {divisor})"),
            };
        }
        Ok(code)
    }

    fn power(&mut self) -> Code {
        let mut code = self.signed()? + &self.filters()?;
        while self.eat("**") {
            code = format!("({code} ** {}{})", self.signed()?, self.filters()?);
        }
        Ok(code)
    }

    fn signed(&mut self) -> Code {
        if self.eat("-") { Ok(format!("(-({}))", self.signed()?)) } else { self.path() }
    }

    /// A name, a literal or a bracket, with its attributes, subscripts and calls.
    fn path(&mut self) -> Code {
        let mut code = match self.peek() {
            open @ ("(" | "[" | "{") => {
                let (close, usage) = match self.next() {
                    "(" => (")", Use::Stored),
                    "[" => ("]", Use::Stored),
                    _ => ("}", Use::Read),
                };
                let before = self.tokens;
                let code = format!("{open}{} {close}", self.list_until(close, usage)?);
                let inside = &before[..before.len() - self.tokens.len() - 1];
                let is_tuple = open == "(" && (inside.is_empty() || is_tuple(inside));
                if is_tuple { format!("({code} | _tuple)") } else { code }
            }
            token if is_string(token) => {
                let count = self.tokens.iter().take_while(|token| is_string(token)).count();
                self.take(count)
            }
            _ => self.name()?.to_owned(),
        };
        loop {
            if self.eat(".") {
                code = match self.name()? {
                    index if is_number(index) => format!("({code} | _touch) . {index}"),
                    // MiniJinja divides by their number.
                    "cycle" if matches!(self.tokens, ["(", ")" | "*" | "**", ..]) => {
                        return Err("`cycle` needs its values listed".into());
                    }
                    attribute => format!("{code} . {attribute}"),
                };
            } else if self.eat("(") {
                // Functions and macros pay for themselves, but `loop` and its methods do not.
                let usage = if code.contains(' ') { Use::Read } else { Use::Iterated };
                code += &format!("({})", self.list_until(")", usage)?);
            } else if self.eat("[") {
                code = self.subscript(&code)?;
            } else {
                return Ok(code);
            }
        }
    }

    fn subscript(&mut self, of: &str) -> Code {
        let mut parts = vec![self.list(Use::Read)?];
        while parts.len() < 3 && self.eat(":") {
            parts.push(self.list(Use::Read)?);
        }
        if !self.eat("]") {
            return Err(self.unexpected());
        } else if let [index] = &parts[..] {
            return Ok(format!("({of} | _touch)[{index}]"));
        }
        let part = |at| parts.get(at).map(String::as_str).filter(|part| !part.is_empty());
        Ok(format!(
            "({of} | _slice({}))",
            [0, 1, 2].map(|at| part(at).unwrap_or("none")).join(", ")
        ))
    }

    /// Any filters and tests. They pay for themselves.
    fn filters(&mut self) -> Code {
        let mut code = String::new();
        while let link @ ("|" | "is") = self.peek() {
            self.next();
            let negation = if link == "is" && self.eat("not") { " not" } else { "" };
            let (name, next) = (self.name()?, self.peek());
            let starts_value = is_string(next) || is_word(next) || matches!(next, "[" | "{");
            let is_keyword = matches!(next, "and" | "or" | "if" | "else" | "is" | "in" | "not");
            let arguments = if self.eat("(") {
                self.list_until(")", Use::Kept)?
            } else if link == "is" && starts_value && !is_keyword {
                self.path()?
            } else {
                String::new()
            };
            code += &format!(" {link}{negation} {name}({arguments})");
        }
        Ok(code)
    }
}

/// How a token changes the number of open brackets.
pub(super) fn nesting(token: &str) -> i32 {
    i32::from(matches!(token, "(" | "[" | "{")) - i32::from(matches!(token, ")" | "]" | "}"))
}

fn is_tuple(tokens: &[&str]) -> bool {
    let mut depth = 0;
    tokens.iter().any(|&token| {
        depth += nesting(token);
        depth == 0 && token == ","
    })
}

/// A name or a number.
fn is_word(token: &str) -> bool {
    token.starts_with(|c: char| c.is_alphanumeric() || c == '_')
}

fn is_number(token: &str) -> bool {
    token.starts_with(|c: char| c.is_ascii_digit())
}

fn is_string(token: &str) -> bool {
    token.starts_with(['\'', '"'])
}
