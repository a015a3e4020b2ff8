//! Files that must not load, each with what its message must say.

use std::time::{Duration, Instant};

use vkgraph::{Graph, Limits, Options, Plan};

/// Every file starts with these.
const SOURCES: [&str; 5] = [
    "{'input':'x'} => F32[2,32]",
    "{'input':'ids'} => I32[2,2]",
    "{'weight':'w'} => Q8_0[4,32]",
    "{'state':'s'} => F32[2,32]",
    "{'input':'cube'} => F32[2,2,32]",
];

/// Each node is `op; inputs => TYPE[shape]`, with single quotes.
fn file(nodes: &[&str], outputs: &str) -> String {
    let node = |(id, text): (usize, &&str)| {
        let (call, result) = text.split_once(" => ").unwrap();
        let (op, inputs) = call.split_once("; ").unwrap_or((call, ""));
        let (dtype, shape) = result.split_once('[').unwrap();
        let results = format!("[{{'type':'{dtype}','shape':[{shape}}}]");
        format!("{{'id':{id},'op':{op},'inputs':{{{inputs}}},'results':{results}}}")
    };
    let nodes = SOURCES.iter().chain(nodes).enumerate().map(node).collect::<Vec<_>>().join(",");
    format!("{{'format':'vkgraph','version':1,'nodes':[{nodes}],'outputs':[{outputs}]}}")
        .replace('\'', "\"")
}

#[track_caller]
fn refuses(json: &str, expected: &str) {
    let message = Graph::from_json(json).expect_err(expected).to_string();
    assert!(message.contains(expected), "{message}\nlacks: {expected}");
    assert!(message.len() < 2000 && !message.contains(char::is_control), "{message:?}");
}

/// Each line is a node, a `!`, and the complaint.
#[track_caller]
fn refuses_each(table: &str) {
    for line in table.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (node, expected) = line.split_once(" ! ").unwrap();
        refuses(&file(&[node], ""), expected);
    }
}

const WRITE: &str = "{'map':[{'arg':0}]}; 'arg0':{'node':0},'destination':{'node':3} => F32[2,32]";

#[test]
fn another_kind_of_file() {
    let good = file(&[WRITE], "");
    Graph::from_json(&good).unwrap();
    refuses("", "EOF");
    refuses("{}", "\"format\"");
    refuses(&good[..good.len() - 9], "EOF");
    refuses(r#"{"nodes":[{"op":"new"}],"format":"vkgraph","version":3}"#, "version 3");
    refuses(&good.replace("\"outputs\"", "\"\\u001b[2J\":1,\"outputs\""), "unknown field");
    refuses(&good.replace("\"id\":3", "\"id\":4"), "ids count from 0");
}

#[test]
fn code_and_fused_forms() {
    refuses_each(
        "{'custom':{'wgsl':'fn run() {}'}} => F32[1] ! unknown variant `custom`
        {'map':[{'arg':0},{'apply':['x),evil(',[0]]}]}; 'arg0':{'node':0} => F32[2,32] ! no function
        {'map':[{'result':0}]} => F32[1] ! unknown variant `result`
        {'rope':{'pairing':'halves','norm':1}} => F32[1] ! unknown field `norm`
        'matmul'; 'x':{'node':0},'weight':{'node':2},'gain':{'node':0} => F32[2,4] ! no op has
        'softmax'; 'x':{'node':0},'destination':{'node':3} => F32[2,32] ! no input destination",
    );
}

#[test]
fn views_that_leave_their_value() {
    for (node, view, expected) in [
        (0, "'shape':[2,32],'strides':[32,1],'offset':1", "reaches element 64"),
        (0, "'shape':[2,32],'strides':[18446744073709551615,1]", "reaches element"),
        (0, "'shape':[2,32],'strides':[-1,1]", "invalid value"),
        (0, "'shape':[2,32],'strides':[1]", "one stride for each axis"),
        (0, "'shape':[0,32],'strides':[32,1]", "arg0 must be (2, 32), not (0, 32)"),
        (0, "'shape':[4294967296,4294967296],'strides':[0,0]", "too many elements"),
        (2, "'shape':[2,32],'strides':[16,1]", "rows whole"),
        (2, "'shape':[2,32],'strides':[32,1],'offset':16", "rows whole"),
        (2, "'shape':[2,64],'strides':[64,1]", "rows whole"),
    ] {
        let input = format!("'arg0':{{'node':{node},'view':{{{view}}}}}");
        refuses(&file(&[&format!("{{'map':[{{'arg':0}}]}}; {input} => F32[2,32]")], ""), expected);
    }
}

#[test]
fn nodes_that_break_their_rule() {
    refuses_each(
        "'softmax'; 'x':{'node':5} => F32[2,32] ! no node 5 before it
        'softmax'; 'x':{'node':0,'result':1} => F32[2,32] ! no result 1
        'softmax'; 'x':{'node':0},'x':{'node':3} => F32[2,32] ! two inputs have one name
        'fwht'; 'x':{'node':0,'view':{'shape':[2,3],'strides':[3,1]}} => F32[2,3] ! power of two
        'softmax' => F32[2,32] ! node 5 (softmax): it has no input x
        'softmax'; 'x':{'node':1} => F32[2,2] ! the input must be a float type
        'softmax'; 'x':{'node':0} => F32[2,33] ! gives F32 (2, 32), not F32 (2, 33)
        {'input':'x'} => F32[1] ! another input has its name
        {'input':'wide'} => F64[1] ! do not compute on F64
        {'weight':'ragged'} => Q8_0[33] ! whole blocks
        {'constant':[1,2]} => F32[3] ! 2 values for (3)
        {'constant':[1.5]} => I32[1] ! 1.5 does not fit in I32
        {'constant':[256]} => U8[1] ! 256 does not fit in U8
        {'constant':[9223372036854775808]} => I64[1] ! does not fit in I64
        'join_words'; 'part0':{'node':1},'part1':{'node':0} => I64[2,2] ! part1 must be I32
        'sum'; 'x':{'node':0,'view':{'shape':[2],'strides':[1],'words':true}} => I32[1] ! has words
        {'constant':[1e39]} => F32[1] ! range of F32
        'arange' => I32[2147483648] ! does not fit in I32
        {'top_k':{'k':33}}; 'x':{'node':0} => F32[2,33] ! cannot take 33
        {'top_k':{'k':1}}; 'x':{'node':0} => F32[2,1] ! and I32 (2, 1)
        {'rms_norm':{'eps':'nan'}}; 'x':{'node':0} => F32[2,32] ! eps is NaN
        {'philox':{'word':4}}; 'x':{'node':1} => F32[1] ! no word 4
        {'concat':{'axis':2}}; 'part0':{'node':0} => F32[2,32] ! no axis 2
        {'concat':{'axis':0}}; 'part1':{'node':0} => F32[2,32] ! no input part0
        {'concat':{'axis':0}}; 'part0':{'node':0},'part1':{'node':4} => F32[4,32] ! cannot join
        'gather'; 'x':{'node':2},'ids':{'node':1} => F32[2,2] ! not a batch of 2 tables
        'matmul'; 'x':{'node':0},'weight':{'node':4} => F32[2,2] ! the batches of
        'matmul'; 'x':{'node':4},'weight':{'node':2},'ids':{'node':1} => F32[2,2,4] ! must have 3 axes
        {'attention':{'scale':1}}; 'query':{'node':4},'values':{'node':4},'keys':{'node':0} => F32[1] ! do not fit (..., T",
    );
}

#[test]
fn expressions_that_are_ill_formed() {
    for (steps, expected) in [
        ("", "it has no steps"),
        ("{'float':1}", "arg0 is not used"),
        ("{'arg':1}", "arg1 is missing"),
        ("{'arg':0},{'arg':0}", "read before"),
        ("{'arg':0},{'float':1}", "step 0 is not used"),
        ("{'arg':0},{'apply':['exp',[1]]}", "no step 1 before"),
        ("{'arg':0},{'apply':['add',[0]]}", "add takes 2"),
        ("{'arg':0},{'int':1},{'apply':['add',[0,1]]}", "mixes"),
        ("{'arg':0},{'cast':['I32',0]},{'apply':['exp',[1]]}", "exp takes floats"),
        ("{'arg':0},{'cast':['Q8_0',0]}", "casts to Q8_0"),
        ("{'arg':0},{'cast':['I32',0]}", "must be cast"),
    ] {
        let node = format!("{{'map':[{steps}]}}; 'arg0':{{'node':0}} => F32[2,32]");
        refuses(&file(&[&node], ""), expected);
    }
}

#[test]
fn writes_that_would_race() {
    let overlapping = "'node':3,'view':{'shape':[2,32],'strides':[31,1]}";
    let stale_read = "'softmax'; 'x':{'node':3} => F32[2,32]";
    refuses(&file(&[WRITE, stale_read], ""), "node 5 has overwritten the state of node 3");
    refuses(&file(&[WRITE, WRITE], ""), "node 5 has overwritten");
    refuses(&file(&[&WRITE.replace("'node':0", "'node':3")], ""), "reads the state that it writes");
    refuses(
        &file(
            &[&WRITE.replace("'node':3", "'node':4,'view':{'shape':[2,32],'strides':[32,1]}")],
            "",
        ),
        "only state can be written",
    );
    refuses(&file(&[&WRITE.replace("'node':3", overlapping)], ""), "overlapping view");
}

#[test]
fn outputs_that_are_not_computed_values() {
    let nodes = [WRITE, "'softmax'; 'x':{'node':5} => F32[2,32]"];
    refuses(&file(&nodes, "{'name':'y','node':0}"), "not computed");
    refuses(&file(&nodes, "{'name':'y','node':5}"), "not computed");
    refuses(&file(&nodes, "{'name':'y','node':7}"), "no node 7");
    refuses(&file(&nodes, "{'name':'y','node':6},{'name':'y','node':6}"), "two outputs");
    refuses(&file(&nodes, "{'name':'\\u00006.0','node':6}"), "NUL");
}

#[test]
fn files_past_the_limits() {
    let list = |item: &str, count| vec![item; count].join(",");
    let node = |text: String| file(&[&text], "");
    refuses(&" ".repeat((64 << 20) + 1), "over the limit");
    refuses(&node(format!("'arange' => I32[{}]", list("1", 9))), "limit of 8");
    refuses(&node(format!("{{'input':'{}'}} => I32[1]", "x".repeat(1025))), "limit of 1024");
    refuses(&node(format!("'{}' => I32[1]", "x".repeat(100_000))), "unknown variant");
    refuses(&node(format!("{{'map':[{}]}} => I32[1]", list("{'int':1}", 65))), "limit of 64");
    refuses(&node(format!("'sum'; {} => I32[1]", list("'x':{'node':0}", 8193))), "8192 inputs");
    refuses(&file(&[], &list("{'name':'','node':0}", 65_537)), "limit of 65536");
    refuses(&file(&[], &("[".repeat(100_000) + &"]".repeat(100_000))), "invalid type");
}

#[test]
fn a_small_file_cannot_ask_for_an_endless_plan() {
    for side in [1 << 15, 1 << 19, 1 << 24] {
        let depth = (1_u64 << 48) / side;
        let all = format!("{{'node':0,'view':{{'shape':[{side},{depth}],'strides':[0,0]}}}}");
        let product = format!("'matmul'; 'x':{all},'weight':{all} => F32[{side},{side}]");
        let graph = Graph::from_json(&file(&[&product], "{'name':'y','node':5}")).unwrap();
        let started = Instant::now();
        let error = Plan::new(&graph, &Limits::default(), &Options::default()).unwrap_err();
        assert!(error.to_string().contains("node 5"), "{error}");
        assert!(started.elapsed() < Duration::from_secs(10));
    }
}
