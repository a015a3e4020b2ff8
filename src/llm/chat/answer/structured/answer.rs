//! The grammar of a whole answer: any reasoning, and then the content or the calls.

use serde_json::{Value as Json, json};

use super::calls::{CallWriter, Tool};
use super::lark::{ANY, Lark, MAX_BYTES, SPACE, literal, without};
use super::schema::prepare;
use crate::llm::chat::answer::format::{Effect, Format, Pattern, Place};
use crate::llm::chat::answer::grammar::Rule;
use crate::llm::chat::options::{ChatOptions, OutputFormat, ToolChoice};
use crate::llm::tokenizer::Tokenizer;
use crate::{Error, Result};

const MAX_REGEX_BYTES: usize = 64 << 10;
const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// The grammar of text that goes on from its prompt.
pub fn of_completion(tokenizer: &Tokenizer, output: &OutputFormat) -> Result<String> {
    let mut lark = Lark::new(tokenizer);
    let start = match output {
        OutputFormat::JsonSchema(schema) => format!("{SPACE}? {}", content(&mut lark, schema)?),
        OutputFormat::Regex(regex) => self::regex(regex)?,
    };
    Ok(lark.finish(&start))
}

/// The grammar of the answer to a prompt that ends in `prompt_end`, if the options need one.
pub fn of_answer(
    tokenizer: &Tokenizer,
    format: &Format,
    prompt_end: &str,
    options: &ChatOptions,
) -> Result<Option<String>> {
    let offered = options.offered_tools();
    let functions = Vec::from_iter(offered.iter().map(|tool| tool.get("function").unwrap_or(tool)));
    let is_forced = options.tool_choice != ToolChoice::Auto;
    if !is_forced && options.output.is_none() && !functions.iter().any(|it| it["strict"] == true) {
        return Ok(None);
    } else if !options.prefill.is_empty() {
        let message = "a prefill cannot go with a format, a forced call or a strict tool";
        return Err(Error::Invalid(message.into()));
    }
    let mut lark = Lark::new(tokenizer);
    let tools = callable(&functions, &options.tool_choice)?;
    let is_single =
        options.forbids_parallel_calls || matches!(options.tool_choice, ToolChoice::Function(_));
    let calls = write_calls(CallWriter { lark: &mut lark, tools: &tools, is_single }, format)?;

    let (mut first, mut later) = (Vec::new(), Vec::new());
    for (pattern, rest) in &calls {
        let call = format!("{} {rest}", lark.mark(pattern.opener));
        later.extend((pattern.place != Place::Start && !is_single).then(|| call.clone()));
        first.push(call);
    }
    let more =
        if later.is_empty() { "".into() } else { format!("({SPACE}? {})*", lark.rule(&later)) };
    let calls_alone = (!first.is_empty()).then(|| format!("{SPACE}? {} {more}", lark.rule(&first)));

    // The content must not start with anything that the parser would take for a mark.
    let is_parsed = |pattern: &&Pattern| pattern.effect != Effect::Call || !tools.is_empty();
    let patterns = Vec::from_iter(format.patterns().filter(is_parsed));
    let openers = patterns.iter().map(|pattern| pattern.opener).filter(|mark| lark.is_text(mark));
    let mut starts = Vec::from_iter(openers.map(literal).chain([r"/\s/".into()]));
    let content = match &options.output {
        _ if is_forced => None,
        Some(OutputFormat::JsonSchema(schema)) => Some(content(&mut lark, schema)?),
        Some(OutputFormat::Regex(text)) => {
            Some(lark.terminal(format!("{} & ~(({}) {ANY})", regex(text)?, starts.join(" | "))))
        }
        None => {
            let of_calls = patterns.iter().filter(|pattern| pattern.effect == Effect::Call);
            let openers = Vec::from_iter(of_calls.map(|pattern| pattern.opener));
            // Llama 3's calls are bare JSON. Granite's tag around the content is harmless.
            starts.extend(openers.contains(&"").then(|| r"/[\[{]/".into()));
            starts.retain(|start| *start != literal("<response>"));
            let text = without(ANY, openers.into_iter().filter(|mark| lark.is_text(mark)));
            let text = format!("{text} & ~(({}) {ANY})", starts.join(" | "));
            let mut choices = vec![lark.terminal(text.clone())];
            for (pattern, rest) in calls.iter().filter(|call| call.0.place != Place::Start) {
                choices.push(format!("{} {rest} {more}", lark.up_to(&text, pattern.opener)));
            }
            Some(lark.rule(&choices))
        }
    };

    // What follows the reasoning, if `header` must come before content.
    let body = |lark: &mut Lark, header: &str| {
        let content = content.iter().map(|it| format!("{} {SPACE}? {it}", lark.mark(header)));
        let choices = Vec::from_iter(content.chain(calls_alone.clone()));
        lark.rule(&choices)
    };
    let reasonings = Vec::from_iter(format.reasonings());
    let ends = reasonings.iter().map(|reasoning| reasoning.end).filter(|end| lark.is_text(end));
    let thought = without(ANY, ends);
    let closed = Vec::from_iter(reasonings.iter().map(|reasoning| {
        let rest = body(&mut lark, &reasoning.close[reasoning.end.len()..]);
        format!("{} {rest}", lark.up_to(&thought, reasoning.end))
    }));
    let start = if format.pending_closer(prompt_end).is_some() {
        lark.rule(&closed)
    } else if format.has_just_closed_reasoning(prompt_end) {
        body(&mut lark, "")
    } else {
        let with_header = reasonings.iter().find(|reasoning| reasoning.end != reasoning.close);
        let mut choices = vec![body(&mut lark, with_header.map_or("", |reasoning| reasoning.skip))];
        for reasoning in reasonings.iter().filter(|_| options.thinking != Some(false)) {
            let closed = lark.rule(&closed);
            choices.push(format!("{SPACE}? {} {closed}", lark.mark(reasoning.open)));
        }
        lark.rule(&choices)
    };
    Ok(Some(lark.finish(&start)))
}

/// The tools that may be called. One that is neither strict nor forced takes any arguments.
fn callable(functions: &[&Json], choice: &ToolChoice) -> Result<Vec<Tool>> {
    let (mut tools, mut bytes) = (Vec::new(), 0);
    for function in functions {
        let name = function["name"].as_str().unwrap_or_default().to_owned();
        if matches!(choice, ToolChoice::Function(wanted) if *wanted != name) {
            continue;
        }
        let is_enforced = *choice != ToolChoice::Auto || function["strict"] == true;
        let mut schema = match function.get("parameters") {
            _ if !is_enforced => prepare(&json!({}))?,
            None | Some(Json::Null) => prepare(&json!({"additionalProperties": false}))?,
            Some(schema) => prepare(schema)?,
        };
        if schema.get("type").is_some_and(|kind| kind != "object") {
            return Err(Error::Invalid(format!("the parameters of `{name}` are not an object")));
        }
        schema["type"] = "object".into();
        bytes += schema.to_string().len();
        tools.push(Tool { name, schema });
    }
    check_size("the schemas of the tools", bytes, MAX_SCHEMA_BYTES)?;
    match choice {
        ToolChoice::Function(name) if tools.is_empty() => {
            Err(Error::Invalid(format!("a call of `{name}` is forced, but no tool has that name")))
        }
        ToolChoice::Required if tools.is_empty() => {
            Err(Error::Invalid("a call is required, but there are no tools".into()))
        }
        _ => Ok(tools),
    }
}

/// Each pattern that can hold the calls, with the grammar of what follows its opener.
fn write_calls(mut writer: CallWriter, format: &Format) -> Result<Vec<(&'static Pattern, String)>> {
    let (mut calls, mut keyword) = (Vec::new(), None);
    if writer.tools.is_empty() {
        return Ok(calls);
    }
    let template = writer.lark.tokenizer.template_source(true).unwrap_or_default();
    for pattern in format.patterns().filter(|pattern| pattern.effect == Effect::Call) {
        // Several formats share an opener. A model that strays into one which its template does not
        // show would not know how to end a value there.
        let end = pattern.rest.iter().find_map(Rule::end_of_value);
        if end.is_some_and(|end| !template.contains(end))
            && calls.iter().any(|(other, _): &(&Pattern, _)| other.opener == pattern.opener)
        {
            continue;
        }
        match writer.write(pattern.rest) {
            Ok(rest) => calls.push((pattern, writer.lark.rule(&[rest]))),
            Err(cause) => keyword = Some(cause),
        }
    }
    match keyword {
        _ if writer.lark.is_too_large() => Err(Error::Invalid(format!(
            "the grammar of the tools is larger than {} MiB",
            MAX_BYTES >> 20
        ))),
        _ if !calls.is_empty() => Ok(calls),
        Some(keyword) => Err(Error::Unsupported(format!(
            "a tool's `{keyword}` cannot be enforced in this model's format of calls"
        ))),
        None => Err(Error::Unsupported("this model's format of tool calls is not known".into())),
    }
}

fn content(lark: &mut Lark, schema: &Json) -> Result<String> {
    let schema = prepare(schema)?;
    check_size("the JSON schema", schema.to_string().len(), MAX_SCHEMA_BYTES)?;
    Ok(lark.json(&schema))
}

fn regex(regex: &str) -> Result<String> {
    check_size("the regex", regex.len(), MAX_REGEX_BYTES)?;
    let regex = if regex.is_empty() { "(?:)" } else { regex };
    // `\d` and `\w` are ASCII, as in JSON schemas.
    Ok(format!("/{}/", llguidance::regex_to_lark(regex, "dw")))
}

fn check_size(what: &str, bytes: usize, most: usize) -> Result<()> {
    let complain = || Error::Invalid(format!("{what} may have {most} bytes, not {bytes}"));
    (bytes <= most).then_some(()).ok_or_else(complain)
}
