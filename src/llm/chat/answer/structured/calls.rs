//! The grammar of tool calls, from the rules that parse them.

use serde_json::Value as Json;

use super::lark::{Lark, SPACE, literal, without};
use super::schema::{self, Argument, Unenforced};
use crate::llm::chat::answer::grammar::{Rule, Typing, is_in_name};

/// What gpt-oss writes as a call's channel and type.
const WORDS: &str = "/analysis|commentary|json/";
/// Mistral's templates take no other ids.
const ID: &str = "/[a-zA-Z0-9]{9}/";
const ANY_KEY: &str = "/[a-zA-Z0-9_.-]{1,128}/";

pub struct Tool {
    pub name: String,
    /// The prepared schema of its arguments.
    pub schema: Json,
}

pub struct CallWriter<'a, 't> {
    pub lark: &'a mut Lark<'t>,
    pub tools: &'a [Tool],
    pub is_single: bool,
}

/// What the rules so far have settled.
#[derive(Clone, Copy, Default)]
struct Context<'a> {
    tool: Option<&'a Tool>,
    argument: Option<&'a Argument<'a>>,
    has_call: bool,
    /// A letter here would lengthen a name.
    follows_name: bool,
}

type Written = Result<String, Unenforced>;

impl CallWriter<'_, '_> {
    /// The grammar of the texts that `rules` parse as calls of the tools.
    pub fn write(&mut self, rules: &'static [Rule]) -> Written {
        self.sequence(&Vec::from_iter(rules), Context::default())
    }

    fn sequence(&mut self, rules: &[&'static Rule], context: Context) -> Written {
        let Some((&rule, rest)) = rules.split_first() else { return Ok(String::new()) };
        self.check_size()?;
        let mut next = Context { follows_name: false, ..context };
        let space = |is_letter: bool| {
            format!("{SPACE}{}", if is_letter && context.follows_name { "" } else { "?" })
        };
        let head = match *rule {
            Rule::Any(choices) => return self.any(choices, rest, context),
            Rule::Maybe(rules) => return self.any(&[rules, &[]], rest, context),
            Rule::Name => return self.names(rest, context),
            Rule::Offered => String::new(),
            Rule::End(mark) if self.ends_answer(mark) => String::new(),
            Rule::Mark(mark) | Rule::End(mark) => {
                format!("{} {}", space(mark.starts_with(is_in_name)), self.lark.mark(mark))
            }
            Rule::Word | Rule::Id => {
                next.follows_name = true;
                format!("{} {}", space(true), if matches!(rule, Rule::Id) { ID } else { WORDS })
            }
            Rule::Many(rules) => {
                next.has_call = true;
                self.many(rules, context)?
            }
            Rule::Key(close) => {
                let is_bad = |c| c == '\n' || close.starts_with(c);
                format!("{} {}", key(context.argument, is_bad)?, self.lark.mark(close))
            }
            Rule::Value(typing, close, [next_key, _]) => {
                let argument = context.argument.expect("a value is inside a list of arguments");
                self.value(argument, typing, close, next_key)?
            }
            Rule::Arguments => {
                let tool = context.tool.expect("a name comes before its arguments");
                format!("{SPACE}? {}", self.lark.json(&tool.schema))
            }
            Rule::Quoted(quote) => {
                self.quoted(context.tool.expect("a name comes before its arguments"), quote)?
            }
            Rule::Objects => {
                next.has_call = true;
                self.objects()
            }
        };
        Ok(format!("{head} {}", self.sequence(rest, next)?))
    }

    /// Each argument repeats the definitions that it refers to, so a small schema can grow large.
    fn check_size(&self) -> Result<(), Unenforced> {
        if self.lark.is_too_large() { Err("$ref".into()) } else { Ok(()) }
    }

    fn ends_answer(&self, mark: &str) -> bool {
        let tokenizer = self.lark.tokenizer;
        tokenizer.end_tokens().iter().any(|&id| tokenizer.token(id) == Some(mark))
    }

    /// The choices that can be written, each with the rules after it.
    fn any(
        &mut self,
        choices: &[&'static [Rule]],
        rest: &[&'static Rule],
        context: Context,
    ) -> Written {
        let (mut written, mut keyword) = (Vec::new(), Unenforced::new());
        for &choice in choices {
            match self.sequence(&[&Vec::from_iter(choice), rest].concat(), context) {
                Ok(one) => written.push(one),
                Err(cause) => keyword = cause,
            }
        }
        if written.is_empty() { Err(keyword) } else { Ok(self.lark.rule(&written)) }
    }

    fn names(&mut self, rest: &[&'static Rule], context: Context) -> Written {
        let mut calls = Vec::new();
        for tool in self.tools {
            if tool.name.is_empty() || !tool.name.chars().all(is_in_name) {
                return Err("name".into());
            }
            let next = Context { tool: Some(tool), has_call: true, follows_name: true, ..context };
            let rest = self.sequence(rest, next)?;
            calls.push(format!("{} {}", literal(&tool.name), self.lark.rule(&[rest])));
        }
        Ok(self.lark.rule(&calls))
    }

    /// After a tool's name, what repeats is an argument. Elsewhere it is a call.
    fn many(&mut self, rules: &'static [Rule], context: Context) -> Written {
        let rules = Vec::from_iter(rules);
        let Some(tool) = context.tool else {
            let call = self.sequence(&rules, Context::default())?;
            return Ok(match (self.is_single, context.has_call) {
                (true, true) => String::new(),
                (true, false) => call,
                (false, true) => format!("({call})*"),
                (false, false) => format!("({call})+"),
            });
        };
        let mut all = String::new();
        for argument in &schema::arguments(&tool.schema)? {
            let one = self.sequence(&rules, Context { argument: Some(argument), ..context })?;
            all += &format!(" {}{}", self.lark.rule(&[one]), repetition(argument));
        }
        Ok(all)
    }

    fn value(&mut self, argument: &Argument, typing: Typing, close: &str, next: &str) -> Written {
        let line = literal(if typing == Typing::SchemaInLines { "\n" } else { "" });
        let text = match typing {
            Typing::Json => None,
            Typing::Text => Some(argument.text(false)?.ok_or("type")?),
            Typing::Schema | Typing::SchemaInLines => argument.text(true)?,
        };
        Ok(match text {
            Some(text) => {
                let text = without(&text, [close, next]);
                self.lark.up_to(&format!("{line} ({text}) {line}"), close)
            }
            None => {
                let json = self.lark.json(&argument.json()?);
                format!("{line} {json} {line} {}", self.lark.mark(close))
            }
        })
    }

    /// An object with bare keys. Its own strings are between two of `quote`, and the rest is JSON.
    fn quoted(&mut self, tool: &Tool, quote: &str) -> Written {
        // The arguments from some one on: after an earlier argument, and after none.
        let (mut later, mut first) = (String::new(), String::new());
        for argument in schema::arguments(&tool.schema)?.iter().rev() {
            self.check_size()?;
            let mut values = vec![self.lark.json(&argument.json()?)];
            if let Ok(Some(text)) = argument.text(false) {
                let text = self.lark.up_to(&without(&text, [quote]), quote);
                values.push(format!("{} {text}", self.lark.mark(quote)));
            }
            let key = key(Some(argument), |c| ":,{}\n\"'<".contains(c))?;
            let one = format!("{key} \":\" {SPACE}? {}", self.lark.rule(&values));
            let with_comma = format!("(\",\" {SPACE}? {one}){} {later}", repetition(argument));
            let with_comma = self.lark.rule(&[with_comma]);
            let rest = if argument.key.is_some() { &later } else { &with_comma };
            let mut choices = vec![format!("{one} {rest}")];
            choices.extend((!argument.is_required).then_some(first));
            (later, first) = (with_comma, self.lark.rule(&choices));
        }
        Ok(format!("\"{{\" {first} \"}}\""))
    }

    fn objects(&mut self) -> String {
        let spaced = |marks: &[&str]| {
            String::from_iter(marks.iter().map(|mark| format!("{SPACE}? {} ", literal(mark))))
        };
        let key = [spaced(&[",", "\"arguments\"", ":"]), spaced(&[",", "\"parameters\"", ":"])];
        let key = self.lark.rule(&key);
        let calls = Vec::from_iter(self.tools.iter().map(|tool| {
            let name = literal(&Json::from(&*tool.name).to_string());
            format!("{name} {key} {SPACE}? {}", self.lark.json(&tool.schema))
        }));
        let object = format!(
            "{} ({})? {} {SPACE}? {} {}",
            spaced(&["{"]),
            spaced(&["\"type\"", ":", "\"function\"", ","]),
            spaced(&["\"name\"", ":"]),
            self.lark.rule(&calls),
            spaced(&["}"]),
        );
        let object = self.lark.rule(&[object]);
        let more =
            if self.is_single { "".into() } else { format!("({} {object})*", spaced(&[","])) };
        let list = format!("{} {object} {more} {}", spaced(&["["]), spaced(&["]"]));
        self.lark.rule(&[object, list])
    }
}

fn key(argument: Option<&Argument>, is_bad: impl Fn(char) -> bool) -> Written {
    match argument.and_then(|argument| argument.key) {
        None => Ok(ANY_KEY.into()),
        Some(key) if key.is_empty() || key.trim() != key || key.contains(is_bad) => {
            Err("properties".into())
        }
        Some(key) => Ok(literal(key)),
    }
}

fn repetition(argument: &Argument) -> &'static str {
    match argument {
        Argument { key: None, .. } => "*",
        Argument { is_required: false, .. } => "?",
        _ => "",
    }
}
