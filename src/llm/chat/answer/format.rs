//! How each family of models marks its reasoning and its tool calls.

use super::grammar::Rule::{self, *};
use super::grammar::Typing;
use crate::llm::tokenizer::{Kind, Tokenizer};

/// What a model's answers may hold beside plain text.
#[derive(Clone, Debug)]
pub(in crate::llm::chat) struct Format {
    dialects: Vec<&'static Dialect>,
    /// The marks that start with a control token of this vocabulary.
    reserved: Vec<&'static str>,
}

#[derive(Debug)]
struct Dialect {
    /// A model uses it if one of these is in its template, or is one of its tokens.
    signs: &'static [&'static str],
    /// As a prompt would write them: what opens the reasoning, what closes it, and what skips it.
    reasoning: Option<[&'static str; 3]>,
    /// Of those that match at one place, the first counts.
    patterns: &'static [Pattern],
}

/// The marks of one kind of reasoning.
#[derive(Clone, Copy)]
pub(super) struct Reasoning {
    pub open: &'static str,
    /// The start of `close`. The rest is the header of content, which a call does not have.
    pub end: &'static str,
    pub close: &'static str,
    pub skip: &'static str,
}

#[derive(Debug)]
pub(super) struct Pattern {
    pub place: Place,
    pub opener: &'static str,
    pub rest: &'static [Rule],
    pub effect: Effect,
}

/// Where a pattern is looked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Place {
    /// Before the first text of the reasoning or of the content.
    Start,
    Reasoning,
    Content,
    Anywhere,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Effect {
    /// Reasoning follows.
    Think,
    /// Content follows.
    Say,
    /// It holds tool calls, and content follows.
    Call,
}

const fn pattern(
    place: Place,
    opener: &'static str,
    rest: &'static [Rule],
    effect: Effect,
) -> Pattern {
    Pattern { place, opener, rest, effect }
}

const fn call(opener: &'static str, rest: &'static [Rule]) -> Pattern {
    pattern(Place::Content, opener, rest, Effect::Call)
}

const fn calls(signs: &'static [&'static str], patterns: &'static [Pattern]) -> Dialect {
    Dialect { signs, reasoning: None, patterns }
}

/// Reasoning between two marks. The closing one comes first if a prompt says not to think.
macro_rules! reasoning {
    ($place:ident, $open:literal, $close:literal) => {
        Dialect {
            signs: &[$open, $close],
            reasoning: Some([$open, $close, concat!($open, $close)]),
            patterns: &[
                pattern(Place::$place, $open, &[], Effect::Think),
                pattern(Place::Reasoning, $close, &[], Effect::Say),
                pattern(Place::Start, $close, &[], Effect::Say),
            ],
        }
    };
}

/// DeepSeek's markup, whose tags each version spells a little differently.
macro_rules! dsml {
    ($tag:literal, $calls:literal) => {{
        const CLOSE: &str = concat!("</", $tag, "parameter>");
        const NEXT: [&str; 2] = [concat!("<", $tag, "parameter"), concat!("</", $tag, "invoke>")];
        call(
            concat!("<", $tag, $calls, ">"),
            &[
                Many(&[
                    Mark(concat!("<", $tag, "invoke name=\"")),
                    Name,
                    Mark("\">"),
                    Many(&[
                        Mark(NEXT[0]),
                        Mark("name=\""),
                        Key("\""),
                        Any(&[
                            &[Mark("string=\"true\">"), Value(Typing::Text, CLOSE, NEXT)],
                            &[Mark("string=\"false\">"), Value(Typing::Json, CLOSE, NEXT)],
                        ]),
                    ]),
                    Mark(NEXT[1]),
                ]),
                End(concat!("</", $tag, $calls, ">")),
            ],
        )
    }};
}

const XML_FUNCTION: &[Rule] = &[
    Name,
    Mark(">"),
    Many(&[
        Mark("<parameter="),
        Key(">"),
        Value(Typing::SchemaInLines, "</parameter>", ["<parameter=", "</function>"]),
    ]),
    Mark("</function>"),
];

const HARMONY_RECIPIENT: Rule = Any(&[&[Mark("to=functions."), Name], &[Mark("to="), Name]]);
const HARMONY_CHANNEL: Rule = Any(&[&[Mark("<|channel|>"), Word]]);
const HARMONY_TYPE: Rule = Maybe(&[Maybe(&[Mark("<|constrain|>")]), Word]);
#[rustfmt::skip]
const HARMONY_CALL: &[Rule] = &[
    Any(&[&[HARMONY_RECIPIENT, Maybe(&[HARMONY_CHANNEL])], &[HARMONY_CHANNEL, HARMONY_RECIPIENT]]),
    HARMONY_TYPE, Mark("<|message|>"), Arguments,
];
/// Models sometimes leave a marker of the header out, so the role and a known channel are enough.
const HARMONY_ROLE: Rule = Maybe(&[Mark("assistant")]);
const HARMONY_BODY: Rule = Maybe(&[HARMONY_TYPE, End("<|message|>")]);
const HARMONY_LOOSE_BODY: Rule = Maybe(&[HARMONY_TYPE, Mark("<|message|>")]);

#[rustfmt::skip]
static DIALECTS: [Dialect; 17] = [
    // Qwen, DeepSeek, GLM, Granite and many more.
    reasoning!(Start, "<think>", "</think>"),
    // Mistral.
    reasoning!(Start, "[THINK]", "[/THINK]"),
    // Gemma 4.
    reasoning!(Anywhere, "<|channel>thought", "<channel|>"),
    // Granite 3.2, and the tags around the content of 3.3.
    reasoning!(Start, "Here is my thought process:", "Here is my response:"),
    Dialect { signs: &["<response></response>"], reasoning: None, patterns: &[
        pattern(Place::Start, "<response>", &[], Effect::Say),
        pattern(Place::Content, "</response>", &[], Effect::Say),
    ] },
    // gpt-oss. The prompt has the `<|start|>assistant` of the first header.
    Dialect {
        signs: &["<|channel|>"],
        reasoning: Some([
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            "<|channel|>final<|message|>",
        ]),
        patterns: &[
            pattern(Place::Start, "", HARMONY_CALL, Effect::Call),
            pattern(Place::Anywhere, "<|start|>", &[HARMONY_ROLE, Any(&[HARMONY_CALL])], Effect::Call),
            pattern(Place::Anywhere, "<|channel|>", &[
                Word, HARMONY_RECIPIENT, HARMONY_TYPE, Mark("<|message|>"), Arguments,
            ], Effect::Call),
            pattern(Place::Anywhere, "<|channel|>", &[Mark("analysis"), HARMONY_LOOSE_BODY], Effect::Think),
            pattern(Place::Anywhere, "<|channel|>", &[Mark("final"), HARMONY_LOOSE_BODY], Effect::Say),
            pattern(Place::Anywhere, "<|channel|>", &[Maybe(&[Word]), HARMONY_BODY], Effect::Say),
            pattern(Place::Anywhere, "<|start|>", &[
                HARMONY_ROLE, Mark("analysis"), HARMONY_LOOSE_BODY,
            ], Effect::Think),
            pattern(Place::Anywhere, "<|start|>", &[
                HARMONY_ROLE, Maybe(&[Mark("final")]), HARMONY_LOOSE_BODY,
            ], Effect::Say),
            pattern(Place::Start, "<|message|>", &[], Effect::Say),
            pattern(Place::Anywhere, "<|end|>", &[], Effect::Say),
            pattern(Place::Anywhere, "<|call|>", &[], Effect::Say),
            pattern(Place::Anywhere, "<|return|>", &[], Effect::Say),
        ],
    },
    calls(&["<tool_call>"], &[
        // Qwen 2.5 and 3, Granite 4, Hermes.
        call("<tool_call>", &[Objects, End("</tool_call>")]),
        // Qwen3-Coder and Qwen 3.5.
        call("<tool_call>", &[Many(&[Mark("<function="), Any(&[XML_FUNCTION])]), End("</tool_call>")]),
        // GLM.
        call("<tool_call>", &[
            Name,
            Many(&[
                Mark("<arg_key>"), Key("</arg_key>"), Mark("<arg_value>"),
                Value(Typing::Schema, "</arg_value>", ["<arg_key>", "</tool_call>"]),
            ]),
            Mark("</tool_call>"),
        ]),
    ]),
    // Qwen3-Coder often forgets the outer tag.
    calls(&["<function="], &[
        call("<function=", &[Any(&[XML_FUNCTION]), Maybe(&[Mark("</tool_call>")])]),
    ]),
    // Llama 3. Without its tag, only the name tells a call from an answer in JSON.
    calls(&["<|python_tag|>", "ipython"], &[
        call("<|python_tag|>", &[Objects, Many(&[Maybe(&[Mark(";")]), Objects])]),
        call("<function=", &[Name, Mark(">"), Arguments, End("</function>")]),
        pattern(Place::Start, "", &[Objects, Many(&[Maybe(&[Mark(";")]), Objects]), Offered], Effect::Call),
    ]),
    // Mistral.
    calls(&["[TOOL_CALLS]"], &[
        call("[TOOL_CALLS]", &[Objects]),
        call("[TOOL_CALLS]", &[
            Name, Maybe(&[Mark("[CALL_ID]"), Id]), Maybe(&[Mark("[ARGS]")]), Arguments,
        ]),
    ]),
    // Granite 3, which writes either tag.
    calls(&[GRANITE_CALLS], &[
        call(GRANITE_CALLS, &[Objects, Maybe(&[Mark("<|/tool_call|>")])]),
        call("<tool_call>", &[Objects, End("</tool_call>")]),
    ]),
    // Gemma 4, and FunctionGemma.
    calls(&["<|tool_call>"], &[
        call("<|tool_call>", &[Mark("call:"), Name, Quoted("<|\"|>"), End("<tool_call|>")]),
    ]),
    calls(&["<start_function_call>"], &[
        call("<start_function_call>", &[
            Mark("call:"), Name, Quoted("<escape>"), End("<end_function_call>"),
        ]),
    ]),
    // DeepSeek V3 and R1, then V3.1.
    calls(&["<｜tool▁calls▁begin｜>"], &[
        call("<｜tool▁calls▁begin｜>", &[
            Many(&[
                Mark("<｜tool▁call▁begin｜>"),
                Any(&[
                    &[Mark("function"), Mark("<｜tool▁sep｜>"), Name, Mark("```json"), Arguments, Mark("```")],
                    &[Name, Mark("<｜tool▁sep｜>"), Arguments],
                ]),
                End("<｜tool▁call▁end｜>"),
            ]),
            End("<｜tool▁calls▁end｜>"),
        ]),
    ]),
    // DeepSeek V3.2, V4 and V4.1.
    calls(&["｜DSML｜"], &[
        dsml!("｜DSML｜", "function_calls"), dsml!("｜DSML｜", "tool_calls"), dsml!("｜DSML｜ ", "calls"),
    ]),
    // Nemotron.
    calls(&["<TOOLCALL>"], &[call("<TOOLCALL>", &[Objects, End("</TOOLCALL>")])]),
    // Seed-OSS.
    reasoning!(Start, "<seed:think>", "</seed:think>"),
];

const GRANITE_CALLS: &str = "<|tool_call|>";

impl Format {
    pub fn of(tokenizer: &Tokenizer, template: &str) -> Self {
        let vocab = &tokenizer.vocab;
        let first_token = |text: &str| tokenizer.markers.find(text).next().filter(|t| t.0 == 0);
        let is_token = |text: &str| {
            let is_plain_token =
                !text.starts_with(char::is_alphabetic) && vocab.find(text).is_some();
            is_plain_token || first_token(text).is_some_and(|(_, id)| vocab.text(id) == text)
        };
        let is_used = |dialect: &&Dialect| {
            dialect.signs.iter().any(|sign| template.contains(sign) || is_token(sign))
        };
        let mut format =
            Self { dialects: DIALECTS.iter().filter(is_used).collect(), reserved: vec![] };
        format.reserved = format.marks();
        format
            .reserved
            .retain(|mark| first_token(mark).is_some_and(|t| vocab.kind(t.1) == Kind::Control));
        format
    }

    pub(super) fn patterns(&self) -> impl Iterator<Item = &'static Pattern> {
        self.dialects.iter().flat_map(|dialect| dialect.patterns)
    }

    pub(super) fn reserved(&self) -> &[&'static str] {
        &self.reserved
    }

    /// Whether a control token is, or is a part of, one of its marks.
    pub(super) fn has_token(&self, token: &str) -> bool {
        self.marks().iter().any(|mark| mark.contains(token))
    }

    fn marks(&self) -> Vec<&'static str> {
        let mut marks = Vec::new();
        for pattern in self.patterns() {
            marks.push(pattern.opener);
            pattern.rest.iter().for_each(|rule| rule.add_marks(&mut marks));
        }
        marks
    }

    pub(super) fn reasonings(&self) -> impl Iterator<Item = Reasoning> {
        self.dialects.iter().filter_map(|dialect| {
            let [open, close, skip] = dialect.reasoning?;
            let ends = dialect.patterns.iter().filter(|pattern| pattern.effect == Effect::Say);
            let end = ends.map(|pattern| pattern.opener).find(|end| close.starts_with(end))?;
            Some(Reasoning { open, end, close, skip })
        })
    }

    /// If a prompt ends by opening the reasoning, the mark that closes it.
    pub(super) fn pending_closer(&self, prompt: &str) -> Option<&'static str> {
        let open = self.reasonings().find(|marks| prompt.trim_end().ends_with(marks.open));
        open.map(|marks| marks.close)
    }

    pub(super) fn has_just_closed_reasoning(&self, prompt: &str) -> bool {
        let mut marks = self.reasonings().flat_map(|marks| [marks.close, marks.skip]);
        marks.any(|mark| prompt.trim_end().ends_with(mark))
    }

    /// What to add to a prompt so that the model answers without reasoning.
    pub fn skip_reasoning(&self, prompt: &str, has_switch: impl FnOnce() -> bool) -> String {
        if let Some(close) = self.pending_closer(prompt) {
            // Models that start their reasoning on a new line expect a blank one after it.
            let space = &prompt[prompt.trim_end().len()..];
            return format!("{space}{close}{space}{space}");
        }
        let marks = self.reasonings().next();
        let marks = marks.filter(|_| !self.has_just_closed_reasoning(prompt) && !has_switch());
        marks.map_or("", |marks| marks.skip).to_owned()
    }

    /// What goes before the calls, if the template expects to find them in the content.
    pub fn marker_of_calls_in_content(&self) -> Option<&'static str> {
        self.dialects
            .iter()
            .any(|dialect| dialect.signs == [GRANITE_CALLS])
            .then_some(GRANITE_CALLS)
    }
}
