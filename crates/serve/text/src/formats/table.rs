//! The table of formats for tool calls. Writing calls, parsing them and forcing them all follow from a format's row.

use super::ToolFormat;
use super::layout::*;

const NAMED: Layout = Layout {
    openers: &["<tool_call>"],
    bare_start: None,
    lead: "",
    start: "",
    before_name: "",
    namespace: "",
    head: Head::BeforeArguments,
    name_ends: " \t\r\n<>\"'{",
    id: None,
    after_name: "",
    arguments: ArgumentForm::Json,
    after_arguments: "",
    gap: "",
    end: "",
    skipped: &[],
    closer: CALL_END,
    hand_over: None,
};

const JSON_LIST: Layout = Layout {
    start: "[",
    before_name: r#"{"name": ""#,
    head: Head::InJson,
    name_ends: "",
    after_name: r#"", "arguments": "#,
    after_arguments: "}",
    gap: ", ",
    end: "]",
    ..NAMED
};

const MISTRAL_NAMED: Layout = Layout {
    openers: &["[TOOL_CALLS]"],
    head: Head::Mistral,
    name_ends: " \t\r\n[{",
    after_name: ARGS,
    gap: "[TOOL_CALLS]",
    ..NAMED
};

const DEEPSEEK_V31: Layout = Layout {
    openers: &["<｜tool▁calls▁begin｜>"],
    before_name: "<｜tool▁call▁begin｜>",
    after_name: "<｜tool▁sep｜>",
    after_arguments: "<｜tool▁call▁end｜>",
    end: "<｜tool▁calls▁end｜>",
    skipped: &["```", "<｜tool▁call▁end｜>"],
    closer: "<｜tool▁calls▁end｜>",
    ..NAMED
};

const PYTHONIC: Layout = Layout {
    openers: &["<|python_start|>", "<|python_tag|>"],
    bare_start: Some('['),
    start: "[",
    name_ends: " \t\r\n<>\"'{}[](),;",
    arguments: ArgumentForm::Python,
    gap: ", ",
    end: "]",
    closer: "<|python_end|>",
    ..NAMED
};

const GLM_TAGS: Tags = Tags {
    before_key: "<arg_key>",
    after_key: "</arg_key><arg_value>",
    after_json_key: None,
    after_value: "</arg_value>",
    value_ends: &["</arg_value>"],
};

const GLM47: Layout = Layout {
    arguments: ArgumentForm::Tags(&GLM_TAGS),
    after_arguments: CALL_END,
    gap: "<tool_call>",
    hand_over: Some("<|observation|>"),
    ..NAMED
};

const QWEN_TAGS: Tags = Tags {
    before_key: "<parameter=",
    after_key: ">\n",
    after_json_key: None,
    after_value: "\n</parameter>\n",
    // The first two close a value that the model has left open.
    value_ends: &[
        "\n<parameter=",
        "\n</function>",
        "\n</parameter>",
        "</parameter>\n",
        "</parameter><parameter=",
        "</parameter></function>",
    ],
};

/// Makes the row of a format with `invoke` and `parameter` tags, whose names begin with `prefix`, in a `wrapper` tag.
macro_rules! invoking {
    ($wrapper:literal, $prefix:literal, lead: $lead:literal, after_key: $after_key:literal, $after_json_key:expr) => {
        Layout {
            openers: &[concat!("<", $wrapper, ">")],
            lead: $lead,
            start: "\n",
            before_name: concat!("<", $prefix, "invoke name=\""),
            after_name: "\">\n",
            arguments: ArgumentForm::Tags(&Tags {
                before_key: concat!("<", $prefix, "parameter name=\""),
                after_key: $after_key,
                after_json_key: $after_json_key,
                after_value: concat!("</", $prefix, "parameter>\n"),
                value_ends: &[concat!("</", $prefix, "parameter>")],
            }),
            after_arguments: concat!("</", $prefix, "invoke>\n"),
            end: concat!("</", $wrapper, ">"),
            closer: concat!("</", $wrapper, ">"),
            ..NAMED
        }
    };
}

impl ToolFormat {
    pub(crate) fn layout(self) -> &'static Layout {
        match self {
            Self::Hermes => &Layout {
                start: "\n",
                after_arguments: "}\n</tool_call>",
                gap: "\n<tool_call>\n",
                end: "",
                ..JSON_LIST
            },
            Self::Llama3Json => &Layout {
                openers: &["<|python_tag|>"],
                bare_start: Some('{'),
                start: "",
                after_name: r#"", "parameters": "#,
                gap: "; ",
                end: "",
                ..JSON_LIST
            },
            Self::MistralList => &Layout { openers: &["[TOOL_CALLS]"], head: Head::Mistral, ..JSON_LIST },
            Self::MistralNamed => &MISTRAL_NAMED,
            Self::MistralWithId => &Layout {
                id: Some(Id { marker: CALL_ID, pattern: "[a-zA-Z0-9]{9}", min_digits: MISTRAL_ID_CHARACTERS }),
                ..MISTRAL_NAMED
            },
            // Granite 3.1 writes the second opener, although its template asks for the first.
            Self::Granite => &Layout { openers: &["<|tool_call|>", "<tool_call>"], ..JSON_LIST },
            // The bracket is part of the opener, since `functools` alone is a word of many answers about Python.
            Self::Phi4Mini => {
                &Layout { openers: &["functools[", "<|tool_call|>["], start: "", closer: "<|/tool_call|>", ..JSON_LIST }
            }
            Self::NemotronJson => {
                &Layout { openers: &["<TOOLCALL>"], end: "]</TOOLCALL>", closer: "</TOOLCALL>", ..JSON_LIST }
            }
            Self::DeepSeekV3 => &Layout {
                before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                after_name: "\n```json\n",
                after_arguments: "\n```<｜tool▁call▁end｜>",
                gap: "\n",
                ..DEEPSEEK_V31
            },
            Self::DeepSeekV31 => &DEEPSEEK_V31,
            Self::KimiK2 => &Layout {
                openers: &["<|tool_calls_section_begin|>"],
                before_name: "<|tool_call_begin|>",
                namespace: "functions.",
                id: Some(Id { marker: ":", pattern: "[0-9]{1,6}", min_digits: 1 }),
                after_name: "<|tool_call_argument_begin|>",
                after_arguments: "<|tool_call_end|>",
                end: "<|tool_calls_section_end|>",
                skipped: &["<|tool_call_end|>"],
                closer: "<|tool_calls_section_end|>",
                ..NAMED
            },
            Self::Qwen3Coder => &Layout {
                start: "\n",
                before_name: "<function=",
                name_ends: "\n>",
                after_name: ">\n",
                arguments: ArgumentForm::Tags(&QWEN_TAGS),
                after_arguments: "</function>\n</tool_call>",
                gap: "\n<tool_call>\n",
                ..NAMED
            },
            Self::Glm45 => &Layout {
                lead: "\n",
                after_name: "\n",
                arguments: ArgumentForm::Tags(&Tags {
                    after_key: "</arg_key>\n<arg_value>",
                    after_value: "</arg_value>\n",
                    ..GLM_TAGS
                }),
                gap: "\n<tool_call>",
                ..GLM47
            },
            Self::Glm47 => &GLM47,
            Self::MiniMaxM2 => &invoking!("minimax:tool_call", "", lead: "\n", after_key: "\">", None),
            Self::Dsml => &invoking!(
                "｜DSML｜function_calls",
                "｜DSML｜",
                lead: "\n\n",
                after_key: "\" string=\"true\">",
                Some("\" string=\"false\">")
            ),
            Self::Atem => &invoking!("atem:function_calls", "atem:", lead: "", after_key: "\">", None),
            Self::Gemma4 => &Layout {
                openers: &["<|tool_call>"],
                namespace: "call:",
                name_ends: " \t\r\n<>\"'{(",
                arguments: ArgumentForm::Gemma,
                after_arguments: GEMMA_CALL_END,
                gap: "<|tool_call>",
                closer: GEMMA_CALL_END,
                hand_over: Some("<|tool_response>"),
                ..NAMED
            },
            Self::Pythonic => &PYTHONIC,
            Self::Lfm2 => &Layout {
                openers: &["<|tool_call_start|>"],
                bare_start: None,
                end: "]<|tool_call_end|>",
                closer: "<|tool_call_end|>",
                ..PYTHONIC
            },
            // Its calls are parsed and forced as messages, so this row only writes them.
            Self::Harmony => &Layout {
                openers: &["<|channel|>"],
                before_name: "commentary to=functions.",
                name_ends: " \t\r\n<>",
                after_name: " <|constrain|>json<|message|>",
                gap: "<|call|><|start|>assistant<|channel|>",
                ..NAMED
            },
        }
    }
}
