//! Whatever a constraint allows must parse to what was asked for, and what models write is allowed.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value as Json, json};
use vkgraph::Device;
use vkgraph::llm::{
    Constraint, GenerateOptions, OutputFormat, Session, SessionOptions, ToolChoice,
};
use vkgraph::tokenizer::{ChatOptions, EncodeOptions, Message, Tokenizer};

use super::formats::FORMATS;
use super::script::Script;
use super::weather;
use crate::process::{capped, timed};

const WALKS: u64 = 12;
const MAX_TOKENS: usize = 3000;
/// Marks that a walk would never spell by chance.
const PHRASES: [&str; 5] =
    ["\n</parameter>", "<parameter=", "</arg_value>", "</｜DSML｜parameter>", "</function>"];
/// The ids of a script's bytes end here.
const BYTES_END: u32 = 259;

fn schema() -> Json {
    json!({
        "type": "object",
        "properties": {
            "city": {"type": "string", "minLength": 1, "maxLength": 12},
            "unit": {"$ref": "#/$defs/unit"},
            "days": {"type": "integer", "minimum": 1, "maximum": 14},
            "zip": {"type": ["string", "null"]},
            "hours": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        },
        "required": ["city", "days"],
        "additionalProperties": false,
        "$defs": {"unit": {"enum": ["C", "7", "null"]}},
    })
}

fn fits_schema(value: &Json) -> bool {
    let fits = |(key, value): (&String, &Json)| match key.as_str() {
        "city" => value.as_str().is_some_and(|city| (1..=12).contains(&city.chars().count())),
        "unit" => ["C", "7", "null"].iter().any(|unit| value == unit),
        "days" => value.as_u64().is_some_and(|days| (1..=14).contains(&days)),
        "zip" => value.is_string() || value.is_null(),
        "hours" => {
            value.as_array().is_some_and(|all| all.len() <= 2 && all.iter().all(Json::is_boolean))
        }
        _ => false,
    };
    value.get("city").and(value.get("days")).is_some()
        && value.as_object().is_some_and(|all| all.iter().all(fits))
}

fn tool(name: &str, parameters: Json) -> Json {
    json!({"type": "function", "function": {"name": name, "strict": true, "parameters": parameters}})
}

fn with_tools() -> ChatOptions {
    ChatOptions::default().tools([tool("weather", schema()), tool("weather2", Json::Null)])
}

fn with_schema(schema: Json) -> ChatOptions {
    ChatOptions::default().output_format(OutputFormat::JsonSchema(schema))
}

fn allowed(constraint: &mut impl Constraint) -> Option<Vec<u32>> {
    let mask = constraint.allowed().unwrap()?;
    Some(
        (0..mask.len() as u32 * 32)
            .filter(|id| mask[*id as usize / 32] >> (id % 32) & 1 == 1)
            .collect(),
    )
}

/// Random answers that the constraint allows, each with its text. They favour marks and
/// punctuation, so they end soon and try to break out of strings.
fn walks(tokenizer: &Tokenizer, prompt: &str, options: &ChatOptions) -> Vec<(Message, String)> {
    let prompt = tokenizer.encode(prompt, EncodeOptions::default());
    let start = tokenizer.answer_constraint(&prompt, options).unwrap().unwrap();
    let is_mark = |&id: &u32| {
        !(3..BYTES_END).contains(&id) || b"\"}]<>\n".contains(&(id as u8).wrapping_sub(3))
    };
    let walk = |seed| {
        let (mut constraint, mut parser) =
            (start.clone(), tokenizer.answer_parser(&prompt, options));
        let (mut decoder, mut text) = (tokenizer.decoder().showing_control(), String::new());
        let mut phrase = Vec::new().into_iter();
        for step in 0..MAX_TOKENS {
            let mut hasher = DefaultHasher::new();
            (seed, step).hash(&mut hasher);
            let (random, mut ids) = (hasher.finish() as usize, allowed(&mut constraint).unwrap());
            let is_end = |id: &u32| tokenizer.end_tokens().contains(id);
            if step > 150 && ids.iter().any(is_end) {
                ids.retain(is_end);
            }
            if phrase.len() == 0 && random % 12 == 1 {
                let text = PHRASES[random / 12 % PHRASES.len()];
                phrase = tokenizer.encode(text, EncodeOptions::default()).into_iter();
            }
            let id = phrase.next().filter(|id| ids.contains(id)).unwrap_or_else(|| {
                phrase = Vec::new().into_iter();
                if !random.is_multiple_of(3) && ids.iter().any(is_mark) {
                    ids.retain(is_mark);
                }
                ids[random / 12 % ids.len()]
            });
            constraint.accept(id).unwrap();
            text += decoder.push(id).unwrap();
            if is_end(&id) {
                parser.finish();
                return (parser.message().clone(), text);
            }
            parser.push(id).unwrap();
        }
        panic!("it does not end: {text:?}");
    };
    (0..WALKS).map(walk).collect()
}

#[track_caller]
fn assert_allowed(tokenizer: &Tokenizer, options: &ChatOptions, text: &str) {
    let mut constraint = tokenizer.answer_constraint(&[], options).unwrap().unwrap();
    for (at, id) in tokenizer.encode(text, EncodeOptions::default()).into_iter().enumerate() {
        assert!(allowed(&mut constraint).unwrap().contains(&id), "token {at} of {text:?}");
        constraint.accept(id).unwrap();
    }
}

#[track_caller]
fn assert_valid_calls((message, text): &(Message, String)) {
    for call in &message.tool_calls {
        let is_valid = match call.name.as_str() {
            "weather" => fits_schema(&call.arguments),
            name => name == "weather2" && call.arguments == json!({}),
        };
        assert!(is_valid, "{call:?} from {text:?}");
    }
}

#[test]
fn forced_calls_parse_to_valid_arguments_in_each_format() {
    for format in FORMATS {
        let tokenizer = format.script().tokenizer();
        for (options, most) in [
            (with_tools().tool_choice(ToolChoice::Required), usize::MAX),
            (with_tools().tool_choice(ToolChoice::Required).parallel_calls(false), 1),
            (with_tools().tool_choice(ToolChoice::Function("weather".into())), 1),
        ] {
            for walk @ (message, text) in &walks(&tokenizer, "", &options) {
                assert_valid_calls(walk);
                let has_calls = (1..=most).contains(&message.tool_calls.len());
                assert!(has_calls && message.content.is_empty(), "{message:?} from {text:?}");
            }
        }
    }
}

#[test]
fn a_strict_tool_may_be_left_uncalled_but_not_called_wrongly() {
    for format in FORMATS {
        let tokenizer = format.script().tokenizer();
        walks(&tokenizer, "", &with_tools()).iter().for_each(assert_valid_calls);
        let header = if format.name == "gpt-oss" { "<|channel|>final<|message|>" } else { "" };
        assert_allowed(&tokenizer, &with_tools(), &format!("{header}Hi, <b>you</b> {{}}.\n</s>"));
    }
}

#[test]
fn each_familys_own_way_to_call_is_allowed() {
    for format in FORMATS {
        let tokenizer = format.script().tokenizer();
        let mut mixed = with_tools().tools([weather(), tool("other", schema())]);
        mixed = mixed.parallel_calls(false);
        for options in [with_tools(), with_tools().tool_choice(ToolChoice::Required), mixed] {
            assert_allowed(&tokenizer, &options, &format.text());
        }
    }
}

#[test]
fn a_call_cannot_stray_into_a_format_that_the_template_does_not_show() {
    let tokenizer = FORMATS[0].script().tokenizer();
    let options = with_tools().thinking(false).tool_choice(ToolChoice::Function("weather".into()));
    for (_, text) in walks(&tokenizer, "", &options) {
        let call = text.trim_start().strip_prefix("<tool_call>").unwrap();
        assert!(call.trim_start().starts_with(['{', '[']), "{text:?}");
    }
}

#[test]
fn a_format_holds_for_the_content_after_any_reasoning() {
    let regex = OutputFormat::Regex(r"^(yes|no)/\d{2}$".into());
    for format in FORMATS {
        let tokenizer = format.script().tokenizer();
        let answers = walks(&tokenizer, "", &with_schema(schema()));
        for (message, text) in &answers {
            assert!(message.content.parse().is_ok_and(|json| fits_schema(&json)), "{text:?}");
        }
        for (message, text) in
            walks(&tokenizer, "", &ChatOptions::default().output_format(regex.clone()))
        {
            let (word, digits) = message.content.split_once('/').unwrap();
            let is_number = digits.len() == 2 && digits.parse::<u8>().is_ok();
            assert!(["yes", "no"].contains(&word) && is_number, "{text:?}");
        }
    }
    let tokenizer = FORMATS[0].script().tokenizer();
    let answers = walks(&tokenizer, "<think>\n", &with_schema(json!({"type": "object"})));
    assert!(answers.iter().any(|(message, _)| !message.reasoning.is_empty()));
    for (message, text) in answers {
        assert!(message.content.starts_with('{') && message.content.ends_with('}'), "{text:?}");
    }
}

#[test]
fn a_budget_closes_the_reasoning_in_each_format() {
    for format in FORMATS.iter().filter(|format| !format.reasoning().is_empty()) {
        let (tokenizer, text) = (format.script().tokenizer(), format.text());
        let opening = tokenizer
            .encode(text.split("Hmm.").next().unwrap().trim_end(), EncodeOptions::default());
        let options = with_schema(json!({"const": "x"})).reasoning_budget(5);
        let mut constraint = tokenizer.answer_constraint(&opening, &options).unwrap().unwrap();
        let mut parser = tokenizer.answer_parser(&opening, &options);
        // It writes `a` wherever it may, and no white space.
        for _ in 0..100 {
            let ids = allowed(&mut constraint).unwrap();
            let letter = ids.iter().find(|&&id| id == 3 + u32::from(b'a'));
            let id = *letter
                .or(ids.iter().find(|&&id| id > 3 + 32 && id != BYTES_END))
                .unwrap_or(&ids[0]);
            if tokenizer.end_tokens().contains(&id) {
                break;
            }
            constraint.accept(id).unwrap();
            parser.push(id).unwrap();
        }
        let Message { reasoning, content, .. } = parser.message();
        assert_eq!([reasoning, content], ["aaaaa", "\"x\""], "{}", format.name);
    }
}

#[test]
fn a_session_obeys_the_format_and_the_prefill() {
    let script = Script::new(
        &["<think>", "</think>"],
        &["<think>", "Hmm.", "</think>", "Hi", "▁there", "</s>"],
    );
    let tokenizer = script.tokenizer();
    let mut session = Session::new(
        &script.open(),
        &Device::open(vkgraph::DeviceId::Cpu).unwrap(),
        &SessionOptions::default(),
    )
    .unwrap();
    let mut ask = |chat: ChatOptions| {
        let messages = [Message::user("q")];
        let mut answer =
            session.chat(&tokenizer, &messages, &chat, &GenerateOptions::default()).unwrap();
        answer.by_ref().for_each(|text| drop(text.unwrap()));
        [answer.message().reasoning.clone(), answer.message().content.clone()]
    };
    assert_eq!(ask(with_schema(json!({"const": "x"}))), ["Hmm.", "\"x\""]);
    assert_eq!(ask(ChatOptions::default().reasoning_budget(0)), ["", "Hi there"]);
    let prompt = tokenizer.render_chat(&[Message::user("q")], &ChatOptions::default().prefill("A"));
    assert_eq!(prompt.unwrap(), "[q]<think></think>A");
}

#[test]
fn what_cannot_be_enforced_is_named() {
    let (qwen, gemma) = (FORMATS[0].script().tokenizer(), FORMATS[7].script().tokenizer());
    let regex = |text: &str| ChatOptions::default().output_format(OutputFormat::Regex(text.into()));
    let forced = |parameters| {
        ChatOptions::default().tools([tool("f", parameters)]).tool_choice(ToolChoice::Required)
    };
    let nested = (0..70).fold(json!({}), |inner, _| json!({"items": inner}));
    let referring = (0..2000)
        .map(|key| (format!("a{key}"), json!({"$ref": "#/$defs/a", "title": key.to_string()})));
    let long = json!({"type": "integer", "title": "x".repeat(1 << 18)});
    let growing = json!({"properties": Json::from_iter(referring), "$defs": {"a": long}});
    for (tokenizer, options, shown) in [
        (&gemma, forced(growing), "grammar of the tools"),
        (&qwen, with_schema(json!({"uniqueItems": true})), "uniqueItems"),
        (&qwen, with_schema(json!({"properties": {"a": {"not": {}}}})), "not"),
        (&qwen, with_schema(json!({"if": {}, "then": {}})), "if"),
        (&qwen, with_schema(json!({"dependencies": {"a": ["b"]}})), "dependencies"),
        (&qwen, with_schema(json!({"oneOf": [{"type": "number"}, {"type": "integer"}]})), "oneOf"),
        (&qwen, with_schema(json!({"type": "string", "format": "isbn"})), "format"),
        (&qwen, with_schema(json!({"$ref": "other.json"})), "other.json"),
        (&qwen, with_schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        (&qwen, with_schema(json!({"maxItems": 1_000_000})), "maxItems"),
        (&qwen, with_schema(nested), "nested"),
        (&qwen, with_schema(json!({"const": "x".repeat(1 << 20)})), "bytes"),
        (&qwen, with_schema(json!([])), "must be an object"),
        (&qwen, regex("a(?=b)"), "look-around"),
        (&qwen, regex("a)(b"), "regex"),
        (&qwen, regex(&"a".repeat(1 << 17)), "bytes"),
        (&qwen, with_schema(json!({})).prefill("{"), "prefill"),
        (&qwen, with_tools().tool_choice(ToolChoice::Function("g".into())), "`g`"),
        (&qwen, ChatOptions::default().tool_choice(ToolChoice::Required), "no tools"),
        (&qwen, forced(json!({"type": "string"})), "not an object"),
        (&gemma, forced(json!({"minProperties": 1})), "`minProperties`"),
        (&Script::new(&[], &[]).tokenizer(), forced(schema()), "format of tool calls"),
    ] {
        let error = tokenizer.answer_constraint(&[], &options).expect_err(shown).to_string();
        assert!(error.contains(shown) && error.len() < 1000, "{shown}: {error}");
    }
}

#[test]
fn costly_schemas_are_compiled_or_refused_quickly() {
    let tokenizer = FORMATS[0].script().tokenizer();
    let chain = |count: usize, link: fn(Json) -> Json| {
        let next = |index| json!({"$ref": format!("#/$defs/d{}", index + 1)});
        let mut all =
            Json::from_iter((0..count).map(|index| (format!("d{index}"), link(next(index)))));
        all[format!("d{count}")] = json!({"type": "null"});
        json!({"$ref": "#/$defs/d0", "$defs": all})
    };
    let choices = |key: usize| json!({"anyOf": [{"required": [format!("a{key}")]}, {"required": [format!("b{key}")]}]});
    let formats = [
        chain(3000, |next| json!({"items": next})),
        chain(40, |next| json!({"allOf": [next, next], "minItems": 1})),
        json!({"allOf": Json::from_iter((0..40).map(choices))}),
        json!({"$ref": "#"}),
        json!({"type": "string", "minLength": 4_000_000_000_u64}),
        json!({"type": "number", "multipleOf": 1e-300, "maximum": 1e308}),
    ];
    let regexes =
        ["((a{1000}){1000}){1000}", "[ab]*a[ab]{200}"].map(|text| OutputFormat::Regex(text.into()));
    capped(|| {
        for (index, format) in
            formats.map(OutputFormat::JsonSchema).iter().chain(&regexes).enumerate()
        {
            let (outcome, time) = timed(|| tokenizer.completion_constraint(format));
            assert!(time.as_secs() < 10, "{index}: {time:?}, {outcome:?}");
        }
    });
}
