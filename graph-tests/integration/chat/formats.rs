//! A scripted model for each format of tool calls.

use super::script::Script;

pub struct Format {
    pub name: &'static str,
    controls: &'static str,
    /// With `¦` between its tokens. It reasons `Hmm.`, if the family reasons, and then calls
    /// `weather` with the `city` Ulm and 2 `days`, as the family's template writes that.
    answer: &'static str,
}

const fn format(name: &'static str, controls: &'static str, answer: &'static str) -> Format {
    Format { name, controls, answer }
}

pub const FORMATS: [Format; 11] = [
    format(
        "Qwen with JSON",
        "",
        "<think>¦\nHmm.\n¦</think>¦\n\n¦<tool_call>¦\n{\"name\": \"weather\", \"arguments\": ¦\
         {\"city\": \"Ulm\", \"days\": 2}}\n¦</tool_call>¦</s>",
    ),
    format(
        "Qwen with XML",
        "",
        "<think>¦\nHmm.\n¦</think>¦\n\n¦<tool_call>¦\n¦<function=¦weather>\n¦<parameter=¦city>\nUlm¦\
         \n</parameter>¦\n<parameter=days>\n2¦\n</parameter>¦\n</function>¦\n¦</tool_call>¦</s>",
    ),
    format(
        "GLM",
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "\n¦<think>¦Hmm.¦</think>¦\n¦<tool_call>¦weather\n¦<arg_key>¦city¦</arg_key>¦\n¦<arg_value>¦Ulm¦\
         </arg_value>¦<arg_key>¦days¦</arg_key>¦<arg_value>¦2¦</arg_value>¦\n¦</tool_call>¦</s>",
    ),
    format(
        "Llama 3",
        "<|python_tag|> <|eom_id|>",
        "{\"name\": \"weather\", ¦\"parameters\": {\"city\": \"Ulm\", \"days\": 2}}¦<|eom_id|>",
    ),
    format(
        "Mistral with a list",
        "[TOOL_CALLS]",
        "[TOOL_CALLS]¦ [{\"name\": \"weather\", ¦\"arguments\": {\"city\": \"Ulm\", \"days\": 2}}]¦</s>",
    ),
    format(
        "Mistral",
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID]",
        "[THINK]¦Hmm.¦[/THINK]¦[TOOL_CALLS]¦weather¦[ARGS]¦{\"city\": \"Ulm\", \"days\": 2}¦</s>",
    ),
    format(
        "Granite 3",
        "<|tool_call|>",
        "<think>¦Hmm.¦</think>¦<|tool_call|>¦[{\"name\": \"weather\", ¦\
         \"arguments\": {\"city\": \"Ulm\", \"days\": 2}}]¦</s>",
    ),
    format(
        "Gemma 4",
        "<|channel> <channel|> <|tool_call> <tool_call|> <|\"|> <|tool_response>",
        "<|channel>¦thought\nHmm.\n¦<channel|>¦<|tool_call>¦call:weather{city:¦<|\"|>¦Ulm¦<|\"|>¦\
         ,days:2}¦<tool_call|>¦<|tool_response>",
    ),
    format(
        "DeepSeek V3.1",
        "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>",
        "<think>¦Hmm.¦</think>¦<｜tool▁calls▁begin｜>¦<｜tool▁call▁begin｜>¦weather¦<｜tool▁sep｜>¦\
         {\"city\": \"Ulm\", \"days\": 2}¦<｜tool▁call▁end｜>¦<｜tool▁calls▁end｜>¦</s>",
    ),
    format(
        "DeepSeek V3.2",
        "｜DSML｜",
        "<think>¦Hmm.¦</think>¦\n\n<¦｜DSML｜¦function_calls>\n<¦｜DSML｜¦invoke name=\"weather\">\n<¦\
         ｜DSML｜¦parameter name=\"city\" string=\"true\">Ulm¦</¦｜DSML｜¦parameter>\n<¦｜DSML｜¦\
         parameter name=\"days\" string=\"false\">2</¦｜DSML｜¦parameter>\n</¦｜DSML｜¦invoke>\n</¦\
         ｜DSML｜¦function_calls>¦</s>",
    ),
    format(
        "gpt-oss",
        "<|channel|> <|start|> <|message|> <|end|> <|constrain|> <|call|> <|return|>",
        "<|channel|>¦analysis¦<|message|>¦Hmm.¦<|end|>¦<|start|>¦assistant¦<|channel|>¦\
         commentary to=functions.weather ¦<|constrain|>¦json¦<|message|>¦\
         {\"city\": \"Ulm\", \"days\": 2}¦<|call|>",
    ),
];

impl Format {
    pub fn script(&self) -> Script {
        let controls = Vec::from_iter(self.controls.split_whitespace());
        let template = "{{ (tools or []) | length }}{{ messages[0].content }}";
        Script::new(&controls, &Vec::from_iter(self.answer.split('¦')))
            .template(&format!("{template}{{# {} #}}", self.text()))
    }

    pub fn text(&self) -> String {
        self.answer.replace('¦', "")
    }

    pub fn reasoning(&self) -> &'static str {
        if self.answer.contains("Hmm.") { "Hmm." } else { "" }
    }
}
