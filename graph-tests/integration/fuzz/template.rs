//! Chat templates: real ones with damage, and new ones from a grammar that likes large values.

use std::cell::RefCell;
use std::fs;

use vkgraph::tokenizer::{ChatOptions, Message};

use super::{Random, fuzz};
use crate::tokenizer::{GOLDEN, byte_level, load};

/// Alternatives are separated by `;`. `B` stands for statements, `E` for an expression, `A` for an
/// atom, `N` for a number, `V` for a variable, `F` for a filter and `M` for a method.
const GRAMMAR: [(char, &str); 7] = [
    (
        'B',
        "text;{{ E }};{{- E -}};BB;BB;{% set V = E %};{% set ns.x = E %};{% set ns.x = E %};\
         {% set V %}B{% endset %};{% if E %}B{% else %}B{% endif %};{% with V = E %}B{% endwith %};\
         {% for V in E %}B{% endfor %};{% for i in range(40) %}B{% endfor %};{# B #};\
         {% for V in E recursive %}B{{ loop(E) }}{% endfor %};{% filter F %}B{% endfilter %};\
         {% macro f(a=E) %}B{% endmacro %};{% raw %}B{% endraw %};{% set a, b = E %};\
         {% for V in E %}{{ loop.changed(E) }}{{ loop.cycle(A, *A) }}B{% break %}{% endfor %}",
    ),
    (
        'E',
        "A;A;A;E ~ E;A + A;E * N;N * A;A == A;A in E;A < A;A if E else A;not E;A or A;N ** N;\
         N // N;N % N;A % E;(E, E);N - N;A | F;A | F;(E) | F | F;A.M;(E).M;A[N];A[E];(E)[N:N:N];A[::-1];\
         A is eq A;A is divisibleby N;A is iterable;f(E)",
    ),
    (
        'A',
        "V;V;ns.x;ns.x;ns;messages;messages[0].content;'';'é %s {}';'%999999999d{:999999999}';N;\
         none;[];[E, E];{E: E};(E);range(N);range(N, N, N);namespace(x=E);dict(E);loop",
    ),
    ('N', "0;1;2;-1;3;64;100000;9999999999;9223372036854775807;-9223372036854775808;1e308;0.5"),
    ('V', "a;b"),
    (
        'F',
        "length;list;string;tojson;tojson(indent=A);trim(A);join(A);replace(A, A);indent(N);\
         batch(N, A);slice(N, A);format(A);sort;unique;reverse;first;last;sum;max;items;dictsort;\
         map('string');map(attribute=A);select('in', A);selectattr(A);groupby(A);title;upper;\
         escape;int;float;round(N);abs;default(A);pprint;lines;split(A, N)",
    ),
    (
        'M',
        "split();split(A, N);rsplit(A, N);strip(A);replace(A, A);count(A);find(A);format(A);\
         join(A);startswith(A);splitlines();items();values();get(A, A);title();0",
    ),
];

#[test]
fn chat() {
    let tokenizer = RefCell::new(load(&byte_level("gpt-2")));
    let messages = [Message::system("Be\nbrief."), Message::user("Hi <|im_end|> 世界")];
    fuzz(400, |random, path| {
        let mut source = if random.one_in(4) {
            GOLDEN["chat"]["cases"][random.below(4)]["template"].as_str().unwrap().into()
        } else {
            expand(random, "{% set ns = namespace(x='ab') %}{% set a, b = [1], 'b' %}BB", 0)
        }
        .into_bytes();
        if random.one_in(3) {
            random.damage(&mut source);
        }
        fs::write(path, &source).unwrap();
        let mut tokenizer = tokenizer.borrow_mut();
        tokenizer.set_chat_template(String::from_utf8_lossy(&source));
        // Encoding megabytes would only slow the search down.
        if tokenizer.render_chat(&messages, &ChatOptions::default())?.len() < 10_000 {
            tokenizer.encode_chat(&messages, &ChatOptions::default())?;
        }
        Ok(())
    });
}

fn expand(random: &mut Random, pattern: &str, depth: usize) -> String {
    let mut symbol = |c: char| match GRAMMAR.iter().find(|rule| rule.0 == c) {
        Some((_, alternatives)) => {
            let is_allowed = depth < 3 + random.below(4);
            let alternatives =
                alternatives.split(';').take(if is_allowed { usize::MAX } else { 3 });
            let choice = random.pick(&Vec::from_iter(alternatives));
            expand(random, choice, depth + 1)
        }
        None => c.into(),
    };
    pattern.chars().map(&mut symbol).collect()
}
