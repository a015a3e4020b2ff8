//! The parts of an answer in each family's format, however its stream is cut.

use proptest::prelude::*;
use serde_json::{Value as Json, json};
use vkgraph::tokenizer::{AnswerParser, ChatOptions, EncodeOptions, Message, Part, Tokenizer};

use super::script::Script;
use super::weather;
use crate::process::{capped, timed};

const HARMONY: &str = "<|channel|> <|start|> <|message|> <|end|> <|constrain|> <|call|>";
const DEEPSEEK: &str = "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>";
/// `ARGS` in an answer stands for this.
const ARGS: &str = r#"{"city": "a </tool_call>\n é", "zip": "123", "days": 2, "hot": true, "more": {"a": [-1e-07, null]}}"#;

/// The control tokens of a vocabulary, and an answer that reasons `Hmm.`, says `Wait.`, and calls
/// `weather` with [`ARGS`] and then `now` with nothing.
const FAMILIES: [(&str, &str); 14] = [
    (
        "<think> <tool_call>",
        "<think>\nHmm.\n</think>\n\nWait.\n<tool_call>\n{\"name\": \"weather\", \"arguments\": ARGS}\n\
         </tool_call>\n<tool_call>\n{\"arguments\": \"{}\", \"name\": \"now\"}\n",
    ),
    (
        "<think> <tool_call>",
        "<think>Hmm.</think>Wait.\n\n<tool_call>\n<function=weather>\n<parameter=city>\na </tool_call>\n é\n\
         </parameter>\n<parameter=zip>\n123\n</parameter>\n<parameter=days>\n2\n</parameter>\n\
         <parameter=hot>\nTrue\n</parameter>\n<parameter=more>\n{'a': [-1e-07, None]}\n</parameter>\n\
         </function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    (
        "<think> <tool_call>",
        "\n<think>Hmm.</think>\nWait.\n<tool_call>weather\n<arg_key>city</arg_key>\n\
         <arg_value>a </tool_call>\n é</arg_value><arg_key>zip</arg_key><arg_value>123</arg_value>\
         <arg_key>days</arg_key><arg_value>2</arg_value><arg_key>hot</arg_key><arg_value>true</arg_value>\
         <arg_key>more</arg_key><arg_value>{\"a\": [-1e-07, null]}</arg_value>\n</tool_call>\
         <tool_call>now</tool_call>",
    ),
    (
        "<think> <|python_tag|>",
        "<think>Hmm.</think>Wait.<|python_tag|>{\"type\": \"function\", \"name\": \"weather\", \
         \"parameters\": ARGS}; {\"name\": \"now\", \"parameters\": {}}",
    ),
    (
        "<think> <|python_tag|>",
        "<think>Hmm.</think>Wait. <function=weather>ARGS</function><function=now>{}</function>",
    ),
    (
        "[THINK] [/THINK] [TOOL_CALLS]",
        "[THINK]Hmm.[/THINK]Wait.[TOOL_CALLS] [{\"name\": \"weather\", \"arguments\": ARGS}, \
         {\"name\": \"now\", \"arguments\": {}, \"id\": \"abcdefghi\"}]",
    ),
    (
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID]",
        "[THINK]Hmm.[/THINK]Wait.[TOOL_CALLS]weather[ARGS]ARGS[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{}",
    ),
    (
        "<think> <|tool_call|> <response></response>",
        "<think>Hmm.</think><response>Wait.</response><|tool_call|>[{\"name\": \"weather\", \
         \"arguments\": ARGS}, {\"name\": \"now\"}]",
    ),
    (
        "<|channel> <channel|> <|tool_call> <tool_call|> <|\"|>",
        "<|channel>thought\nHmm.\n<channel|><|tool_call>call:weather{city:<|\"|>a </tool_call>\n é<|\"|>,\
         zip:<|\"|>123<|\"|>,days:2,hot:true,more:{a:[-1e-07,null]}}<tool_call|>\
         <|tool_call>call:now{}<tool_call|>Wait.",
    ),
    (
        "<think> <start_function_call> <escape>",
        "<think>Hmm.</think>Wait.<start_function_call>call:weather{city:<escape>a </tool_call>\n é<escape>,\
         zip:<escape>123<escape>,days:2,hot:true,more:{<escape>a<escape>:[-1e-07,None]}}\
         <end_function_call><start_function_call>call:now{}<end_function_call>",
    ),
    (
        DEEPSEEK,
        "<think>Hmm.</think>Wait.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n\
         ```json\nARGS\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜>\
         <｜tool▁calls▁end｜>",
    ),
    (
        "｜DSML｜",
        "<think>Hmm.</think>Wait.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"weather\">\n\
         <｜DSML｜parameter name=\"city\" string=\"true\">a </tool_call>\n é</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"zip\" string=\"true\">123</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"days\" string=\"false\">2</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"hot\" string=\"false\">true</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"more\" string=\"false\">{\"a\": [-1e-07, null]}</｜DSML｜parameter>\n\
         </｜DSML｜invoke>\n<｜DSML｜invoke name=\"now\">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    ),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.\
         <|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>\
         ARGS<|call|><|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
    ),
    (
        HARMONY,
        " to=functions.weather<|channel|>commentary<|message|>ARGS<|call|><|start|>assistant<|channel|>\
         analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>analysis to=now<|message|>{}<|call|>\
         <|start|>assistant<|channel|>final<|message|>Wait.",
    ),
];

fn tokenizer(controls: &str) -> Tokenizer {
    let controls: Vec<_> = controls.split(' ').collect();
    Script::new(&controls, &[]).template("{{ messages }}{# </think> #}").tokenizer()
}

fn with_arguments(answer: &str) -> String {
    answer.replace("[ARGS]", "\0").replace("ARGS", ARGS).replace('\0', "[ARGS]")
}

fn parser<'a>(tokenizer: &'a Tokenizer, prompt: &str) -> AnswerParser<'a> {
    let prompt = tokenizer.encode(prompt, EncodeOptions::default());
    tokenizer.answer_parser(&prompt, &ChatOptions::default().tools([weather()]))
}

/// Ends the answer, and checks that its parts add up to its message.
fn gather(mut parser: AnswerParser, mut parts: Vec<Part>) -> Message {
    parts.extend(parser.finish());
    let mut message = Message::assistant("");
    for part in parts {
        match part {
            Part::Reasoning(text) => message.reasoning += &text,
            Part::Content(text) => message.content += &text,
            Part::ToolCall(call) => message.tool_calls.push(call),
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(&message, parser.message());
    message
}

fn from_pieces<'t>(mut parser: AnswerParser, pieces: impl IntoIterator<Item = &'t str>) -> Message {
    let parts = pieces.into_iter().flat_map(|piece| parser.push_text(piece)).collect();
    gather(parser, parts)
}

fn from_tokens(mut parser: AnswerParser, ids: Vec<u32>) -> Message {
    let parts = ids.into_iter().flat_map(|id| parser.push(id).unwrap()).collect();
    gather(parser, parts)
}

/// The message, which is the same from the whole text, from its characters and from its tokens.
#[track_caller]
fn parse(tokenizer: &Tokenizer, prompt: &str, answer: &str) -> Message {
    let parser = parser(tokenizer, prompt);
    let message = from_pieces(parser.clone(), [answer]);
    assert_eq!(from_pieces(parser.clone(), answer.split("")), message, "{answer}");
    assert_eq!(from_tokens(parser, tokenizer.encode(answer, EncodeOptions::default())), message);
    message
}

fn calls(message: &Message) -> Json {
    message.tool_calls.iter().map(|call| json!([call.name, call.arguments])).collect()
}

#[test]
fn each_family_gives_the_same_parts() {
    let expected = json!([["weather", ARGS.parse::<Json>().unwrap()], ["now", {}]]);
    for (controls, answer) in FAMILIES {
        let message = parse(&tokenizer(controls), "", &with_arguments(answer));
        assert_eq!((&*message.reasoning, &*message.content), ("Hmm.", "Wait."), "{answer}");
        assert_eq!(calls(&message), expected, "{answer}");
        let [first, second] = [0, 1].map(|index| &message.tool_calls[index].id);
        assert!(first.len() == 9 && first != second);
        assert_eq!(second == "abcdefghi", answer.contains("abcdefghi"));
    }
}

#[test]
fn a_call_comes_as_soon_as_it_is_closed_and_text_is_not_held() {
    let tokenizer = tokenizer("<tool_call>");
    let mut parser = parser(&tokenizer, "<think>\n");
    assert_eq!(parser.push_text("a <b </"), [Part::Reasoning("a <b".into())]);
    assert!(parser.is_reasoning());
    assert_eq!(
        parser.push_text("think> <tool_call> is a tag"),
        [Part::Content("<tool_call> is a tag".into())]
    );
    let parts = parser.push_text("<tool_call>{\"name\": \"now\"}</tool_call>");
    assert!(matches!(parts[..], [Part::ToolCall(_)]), "{parts:?}");
}

#[test]
fn reasoning_is_found_only_where_a_model_opens_it() {
    let (tokenizer, harmony) = (tokenizer("<tool_call>"), tokenizer(HARMONY));
    for (tokenizer, prompt, answer, reasoning, content) in [
        (&tokenizer, "<think>\n", "a\n\nb\n</think>\n\n  c\n", "a\n\nb", "  c\n"),
        (&tokenizer, "<think>", "<think>a", "a", ""),
        (&tokenizer, "<think>", "<tool_call>{\"name\": \"a\"}", "<tool_call>{\"name\": \"a\"}", ""),
        (&tokenizer, "<think></think>", "\n\na", "", "a"),
        (&tokenizer, "<think> is a tag.", " a <think>b</think> ", "", " a <think>b</think> "),
        (&tokenizer, "", "</think>a", "", "a"),
        (&tokenizer, "", "<thin", "", "<thin"),
        (&harmony, "<|channel|>analysis<|message|>", "a<|end|><|start|>assistantfinalb", "a", "b"),
        (&harmony, "<|channel|>final<|message|>", "final to=do", "", "final to=do"),
        (&harmony, "", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        (&harmony, "", "<|channel|>anal", "", ""),
    ] {
        let message = parse(tokenizer, prompt, answer);
        assert_eq!((&*message.reasoning, &*message.content), (reasoning, content), "{answer}");
    }
    let without_signs = Script::new(&[], &[]).tokenizer();
    assert_eq!(parse(&without_signs, "", "<think>a</think>").content, "<think>a</think>");
}

#[test]
fn a_malformed_call_stays_text() {
    let tokenizer = tokenizer("<tool_call> <|python_tag|> [TOOL_CALLS] [ARGS] <|tool_call>");
    for answer in [
        "a\n<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": }}\n</tool_call>\n",
        "<tool_call>{\"name\": \"weather\", \"city\": \"Ulm\"}</tool_call>",
        "<tool_call>{\"name\": \"weather\", \"arguments\": [1]}</tool_call>",
        "<tool_call>{\"name\": \"weather\"} and more</tool_call>",
        "<tool_call></tool_call>",
        "<tool_call><function=weather><parameter=city>a<parameter=days>2</parameter></function></tool_call>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>cut sh",
        "[TOOL_CALLS]weather[ARGS]{\"city\": \"Ul",
        "<|python_tag|>print(1)",
        "{\"name\": \"Ada\"}",
        &format!("<|tool_call>call:weather{{a:{}", "[".repeat(300)),
    ] {
        assert_eq!(parse(&tokenizer, "", answer), Message::assistant(answer));
    }
    let message =
        parse(&tokenizer, "", "<tool_call>{ <tool_call>{\"name\": \"now\"}</tool_call> b");
    assert_eq!((&*message.content, calls(&message)), ("<tool_call>{\nb", json!([["now", {}]])));
    let bare = parse(&tokenizer, "", "{\"name\": \"weather\", \"parameters\": {}}");
    assert_eq!(calls(&bare), json!([["weather", {}]]));
}

/// The answer is granite-3.1-1b-a400m-instruct's, under transformers.
#[test]
fn granite_may_write_another_tag_than_its_template_asks_for() {
    let answer = r#"<tool_call>[{"arguments": {"city": "Paris"}, "name": "get_weather"}]"#;
    let message = parse(&tokenizer("<|tool_call|>"), "", answer);
    assert_eq!(calls(&message), json!([["get_weather", {"city": "Paris"}]]));
}

#[test]
fn without_tools_a_call_is_content() {
    let (tokenizer, answer) = (tokenizer("[TOOL_CALLS] [ARGS]"), "[TOOL_CALLS]now[ARGS]{}");
    let parser = tokenizer.answer_parser(&[], &ChatOptions::default());
    assert_eq!(
        from_tokens(parser, tokenizer.encode(answer, EncodeOptions::default())).content,
        answer
    );
}

#[test]
fn ordinary_tokens_cannot_spell_a_marker_that_is_a_control_token() {
    let (tokenizer, answer) = (tokenizer("[TOOL_CALLS]"), "[TOOL_CALLS]now[ARGS]{}");
    let ids = tokenizer.encode(answer, EncodeOptions::PLAIN);
    assert_eq!(from_tokens(parser(&tokenizer, ""), ids), Message::assistant(answer));
}

#[test]
fn stop_strings_see_whole_control_tokens() {
    let tokenizer = tokenizer("<|im_start|>");
    for (stop, content) in
        [("<|im_start|>", "a"), ("a<|im_start|>b", ""), ("<|", "a"), ("start", "ab ")]
    {
        let ids = tokenizer.encode("a<|im_start|>b start", EncodeOptions::default());
        assert_eq!(
            from_tokens(parser(&tokenizer, "").stop_at(&[stop.into()]), ids).content,
            content
        );
    }
}

#[test]
fn a_long_call_is_parsed_in_linear_time() {
    let (tokenizer, long) = (tokenizer("<tool_call>"), "x>}".repeat(100_000));
    let answer =
        format!("<tool_call>{}</tool_call>", json!({"name": "f", "arguments": {"a": long}}));
    capped(|| {
        let (message, time) =
            timed(|| from_pieces(parser(&tokenizer, ""), answer.split_inclusive('}')));
        assert_eq!(message.tool_calls[0].arguments["a"], long);
        assert!(time.as_secs() < 5, "{time:?}");
    });
}

#[test]
fn no_cut_of_a_damaged_answer_changes_its_parts() {
    let tokenizers = FAMILIES.map(|(controls, _)| tokenizer(controls));
    let index = any::<prop::sample::Index>;
    proptest!(|(family in 0..FAMILIES.len(), gap in index(), len in 0..40_usize, end in index(),
                stop in "[<a\"]{2}", sizes in prop::collection::vec(1..9_usize, 1..9))| {
        let mut chars: Vec<_> = with_arguments(FAMILIES[family].1).chars().collect();
        let start = gap.index(chars.len());
        chars.drain(start..chars.len().min(start + len));
        chars.truncate(2 * end.index(chars.len() + 1));
        let (mut rest, mut pieces) = (&chars[..], Vec::new());
        for &size in sizes.iter().cycle().take(chars.len()) {
            pieces.push(String::from_iter(rest.split_off(..size.min(rest.len())).unwrap()));
        }
        let parser = parser(&tokenizers[family], "").stop_at(&[stop]);
        let whole = from_pieces(parser.clone(), [&*pieces.concat()]);
        prop_assert_eq!(from_pieces(parser, pieces.iter().map(String::as_str)), whole);
    });
}
