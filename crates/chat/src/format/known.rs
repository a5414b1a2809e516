//! The formats. To add one, describe it here and list it: a template is matched to it by what the template writes.

use super::pattern::Piece::{Ahead, Id, Index, Key, Maybe, Name, Skip, Text};
use super::{Arguments, Calls, Tags, Thinking, Typing};

pub(crate) static THINKING: [Thinking; 5] = [
    Thinking {
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        resume: "<|start|>assistant",
        answer: "<|channel|>final<|message|>",
        headers: &[
            (&[Text("<|channel|>analysis"), Skip, Text("<|message|>")], true),
            (&[Text("<|channel|>"), Skip, Text("<|message|>")], false),
            (&[Text("<|end|>")], false),
            // These lack one of their markers.
            (&[Text("<|channel|>analysis")], true),
            (&[Text("analysis<|message|>")], true),
            (&[Text("<|channel|>final")], false),
            (&[Text("final<|message|>")], false),
            (&[Text("assistant"), Ahead("<|channel|>")], false),
        ],
    },
    Thinking {
        open: " to=self<|message|>",
        close: "<|eom|>",
        resume: "<|start|>assistant",
        answer: " to=user<|message|>",
        headers: &[
            (&[Text(" to="), Name, Text("<|message|>")], false),
            (&[Text("<|message|>")], false),
            (&[Text("<|eom|>")], false),
        ],
    },
    Thinking { open: "<|channel>thought", close: "<channel|>", resume: "", answer: "", headers: &[] },
    Thinking { open: "[THINK]", close: "[/THINK]", resume: "", answer: "", headers: &[] },
    Thinking { open: "<think>", close: "</think>", resume: "", answer: "", headers: &[] },
];

/// Llama 3 is last, since its calls are bare JSON, which other formats hold too.
pub(crate) static CALLS: [&Calls; 25] = [
    &HERMES,
    &QWEN_XML,
    &GLM,
    &MISTRAL,
    &MISTRAL_LIST,
    &GEMMA_4,
    &DEEPSEEK_FENCED,
    &DEEPSEEK,
    &DEEPSEEK_3_2,
    &DEEPSEEK_4,
    &DEEPSEEK_4_1,
    &GPT_OSS,
    &MUSE,
    &KIMI,
    &MINIMAX,
    &LFM2,
    &OLMO_3,
    &NEMOTRON,
    &PHI_4,
    &GRANITE_3,
    &MINICPM_5,
    &APRIEL,
    &GIGACHAT,
    &FUNCTIONARY,
    &LLAMA_3,
];

/// A tag that has a parameter's name as one of any attributes.
macro_rules! among_attributes {
    ($tag:expr) => {
        &[Text($tag), Skip, Text("name=\""), Key, Text("\""), Skip, Text(">")]
    };
}

pub(crate) static HERMES: Calls = Calls {
    name: "hermes",
    section: ["", ""],
    separator: Some("\n"),
    heads: &[&[Text("<tool_call>\n"), Text(r#"{"name": ""#), Name, Text(r#"", "arguments": "#)]],
    loose_heads: &[
        &[Text("<tool_call>\n"), Text(r#"[ {"name": ""#), Name, Text(r#"", "arguments": "#)],
        &[Text("<tool_call>\n"), Text(r#"{"name": ""#), Name, Text(r#"", "parameters": "#)],
    ],
    arguments: Arguments::Json,
    tails: &[&[Text("}\n"), Text("</tool_call>")]],
};

static QWEN_XML: Calls = Calls {
    name: "qwen-xml",
    section: ["", ""],
    separator: Some("\n\n"),
    heads: &[&[Text("<tool_call>\n"), Text("<function="), Name, Text(">\n")]],
    // Qwen3-Coder often leaves out the outer tag.
    loose_heads: &[
        &[Text("<function="), Name, Text(">\n"), Ahead("<parameter=")],
        &[Text("<tool_call>\n"), Text("<function name=\""), Name, Text("\">\n")],
    ],
    arguments: Arguments::Tagged(Tags {
        keys: &[(&[Text("<parameter="), Key, Text(">")], Typing::Schema)],
        loose_keys: &[among_attributes!("<parameter")],
        pad: "\n",
        cdata: None,
        close: "</parameter>\n",
        end: "</function>\n",
    }),
    tails: &[&[Text("</tool_call>")]],
};

static GLM: Calls = Calls {
    name: "glm",
    section: ["", ""],
    separator: Some("\n"),
    heads: &[
        &[Text("<tool_call>"), Name, Text("\n"), Ahead("<arg_key>")],
        &[Text("<tool_call>"), Name, Text("\n"), Ahead("</tool_call>")],
    ],
    loose_heads: &[],
    arguments: Arguments::Tagged(Tags {
        keys: &[(&[Text("<arg_key>"), Key, Text("</arg_key>\n<arg_value>")], Typing::Schema)],
        loose_keys: &[],
        pad: "",
        cdata: None,
        close: "</arg_value>\n",
        end: "</tool_call>",
    }),
    tails: &[&[]],
};

static MISTRAL: Calls = Calls {
    name: "mistral",
    section: ["", ""],
    separator: Some(""),
    heads: &[
        &[Text("[TOOL_CALLS]"), Name, Text("[ARGS]")],
        &[Text("[TOOL_CALLS]"), Name, Text("[CALL_ID]"), Id, Text("[ARGS]")],
    ],
    loose_heads: &[],
    arguments: Arguments::Json,
    tails: &[&[]],
};

/// A JSON list of calls.
const fn json_list(name: &'static str, section: [&'static str; 2]) -> Calls {
    Calls {
        name,
        section,
        separator: Some(", "),
        heads: &[&[Text(r#"{"name": ""#), Name, Text(r#"", "arguments": "#)]],
        loose_heads: &[],
        arguments: Arguments::Json,
        tails: &[&[Text("}")], &[Text(r#", "id": ""#), Id, Text(r#""}"#)]],
    }
}

static MISTRAL_LIST: Calls = json_list("mistral-list", ["[TOOL_CALLS] [", "]"]);
static NEMOTRON: Calls = json_list("nemotron", ["<TOOLCALL>[", "]</TOOLCALL>"]);
static PHI_4: Calls = json_list("phi-4", ["<|tool_call|>[", "]<|/tool_call|>"]);
static GRANITE_3: Calls = json_list("granite-3", ["<|tool_call|>[", "]"]);
static APRIEL: Calls = json_list("apriel", ["<tool_calls>[", "]</tool_calls>"]);

static GIGACHAT: Calls = Calls {
    name: "gigachat-3.1",
    section: ["", ""],
    separator: None,
    heads: &[&[Text("<|function_call|>"), Text(r#"{"name": ""#), Name, Text(r#"", "arguments": "#)]],
    loose_heads: &[],
    arguments: Arguments::Json,
    tails: &[&[Text("}")]],
};

static FUNCTIONARY: Calls = Calls {
    name: "functionary-3.1",
    section: ["", ""],
    separator: Some(""),
    heads: &[&[Text("<function="), Name, Text(">")]],
    loose_heads: &[],
    arguments: Arguments::Json,
    tails: &[&[Text("</function>")]],
};

/// Calls as Python writes them.
const fn pythonic(name: &'static str, section: [&'static str; 2], separator: &'static str) -> Calls {
    Calls {
        name,
        section,
        separator: Some(separator),
        heads: &[&[Name, Ahead("(")]],
        loose_heads: &[],
        arguments: Arguments::Python,
        tails: &[&[]],
    }
}

static LFM2: Calls = pythonic("lfm2", ["<|tool_call_start|>[", "]<|tool_call_end|>"], ", ");
static OLMO_3: Calls = pythonic("olmo-3", ["<function_calls>", "</function_calls>"], "\n");

static KIMI: Calls = Calls {
    name: "kimi-k2",
    section: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
    separator: Some(""),
    heads: &[&[Text("<|tool_call_begin|>functions."), Name, Text(":"), Index, Text(KIMI_ARGUMENTS)]],
    loose_heads: &[
        &[Text("<|tool_call_begin|> "), Maybe("functions."), Name, Text(":"), Index, Text(" "), Text(KIMI_ARGUMENTS)],
        &[Text("<|tool_call_begin|> "), Maybe("functions."), Name, Text(" "), Text(KIMI_ARGUMENTS)],
    ],
    arguments: Arguments::Json,
    tails: &[&[Text("<|tool_call_end|>")]],
};

const KIMI_ARGUMENTS: &str = "<|tool_call_argument_begin|>";

static MINIMAX: Calls = Calls {
    name: "minimax-m2",
    section: ["<minimax:tool_call>\n", "\n</minimax:tool_call>"],
    separator: Some("\n"),
    heads: &[&[Text("<invoke name=\""), Name, Text("\">\n")]],
    loose_heads: &[],
    arguments: Arguments::Tagged(Tags {
        keys: &[(&[Text("<parameter name=\""), Key, Text("\">")], Typing::Schema)],
        loose_keys: &[among_attributes!("<parameter"), &[Text("<parameter="), Key, Text(">")]],
        pad: "",
        cdata: None,
        close: "</parameter>\n",
        end: "</invoke>",
    }),
    tails: &[&[]],
};

static MINICPM_5: Calls = Calls {
    name: "minicpm-5",
    section: ["", ""],
    separator: Some("\n"),
    heads: &[&[Text("<function name=\""), Name, Text("\">")]],
    loose_heads: &[],
    arguments: Arguments::Tagged(Tags {
        keys: &[(&[Text("<param name=\""), Key, Text("\">")], Typing::Schema)],
        loose_keys: &[among_attributes!("<param")],
        pad: "",
        cdata: Some(["<![CDATA[", "]]>"]),
        close: "</param>",
        end: "</function>",
    }),
    tails: &[&[]],
};

/// Each call is a message to its tool, and names the tool once more within.
static MUSE: Calls = Calls {
    name: "muse",
    section: ["", ""],
    separator: Some("<|eom|><|start|>assistant"),
    heads: &[&[Text(" to="), Name, Text("<|message|><atem:function_calls>\n"), Text(MUSE_INVOKE), Name, Text("\">\n")]],
    loose_heads: &[
        &[Text("<atem:function_calls>\n"), Text(MUSE_INVOKE), Name, Text("\">\n")],
        &[Text(MUSE_INVOKE), Name, Text("\">\n"), Ahead("<atem:parameter")],
    ],
    arguments: Arguments::Tagged(Tags {
        keys: &[(&[Text("<atem:parameter name=\""), Key, Text("\">")], Typing::Schema)],
        loose_keys: &[among_attributes!("<atem:parameter")],
        pad: "",
        cdata: None,
        close: "</atem:parameter>\n",
        end: "</atem:invoke>\n",
    }),
    tails: &[&[Text("</atem:function_calls>")]],
};

const MUSE_INVOKE: &str = "<atem:invoke name=\"";

static GEMMA_4: Calls = Calls {
    name: "gemma-4",
    section: ["", ""],
    separator: Some(""),
    heads: &[&[Text("<|tool_call>call:"), Name, Ahead("{")]],
    loose_heads: &[],
    arguments: Arguments::Quoted(r#"<|"|>"#),
    tails: &[&[Text("<tool_call|>")]],
};

static DEEPSEEK_FENCED: Calls = Calls {
    name: "deepseek-fenced",
    section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
    separator: Some("\n"),
    heads: &[&[Text("<｜tool▁call▁begin｜>function<｜tool▁sep｜>"), Name, Text("\n```json\n")]],
    loose_heads: &[],
    arguments: Arguments::Json,
    tails: &[&[Text("\n```"), Text("<｜tool▁call▁end｜>")]],
};

static DEEPSEEK: Calls = Calls {
    name: "deepseek",
    section: ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"],
    separator: Some(""),
    heads: &[&[Text("<｜tool▁call▁begin｜>"), Name, Text("<｜tool▁sep｜>")]],
    loose_heads: &[],
    arguments: Arguments::Json,
    tails: &[&[Text("<｜tool▁call▁end｜>")]],
};

/// DeepSeek's markup language. Its releases differ in the outer tag, and in what stands before each tag's name.
macro_rules! dsml {
    ($name:literal, $prefix:literal, $section:literal) => {
        Calls {
            name: $name,
            section: [concat!("<", $prefix, $section, ">\n"), concat!("\n</", $prefix, $section, ">")],
            separator: Some("\n"),
            heads: &[&[Text(concat!("<", $prefix, "invoke name=\"")), Name, Text("\">\n")]],
            loose_heads: &[],
            arguments: Arguments::Tagged(Tags {
                keys: &[
                    (&[Text(concat!("<", $prefix, "parameter name=\"")), Key, Text(DSML_STRING)], Typing::String),
                    (&[Text(concat!("<", $prefix, "parameter name=\"")), Key, Text(DSML_JSON)], Typing::Json),
                ],
                loose_keys: &[among_attributes!(concat!("<", $prefix, "parameter")), among_attributes!("<parameter")],
                pad: "",
                cdata: None,
                close: concat!("</", $prefix, "parameter>\n"),
                end: concat!("\n</", $prefix, "invoke>"),
            }),
            tails: &[&[]],
        }
    };
}

const DSML_STRING: &str = r#"" string="true">"#;
const DSML_JSON: &str = r#"" string="false">"#;

static DEEPSEEK_3_2: Calls = dsml!("deepseek-3.2", "｜DSML｜", "function_calls");
static DEEPSEEK_4: Calls = dsml!("deepseek-4", "｜DSML｜", "tool_calls");
static DEEPSEEK_4_1: Calls = dsml!("deepseek-4.1", "｜DSML｜ ", "calls");

/// The model names the tool after the channel, and its template before. The turn ends at `<|call|>`, a stop token.
static GPT_OSS: Calls = Calls {
    name: "gpt-oss",
    section: ["", ""],
    separator: None,
    heads: &[
        &[Text("<|channel|>commentary to=functions."), Name, Text(" <|constrain|>json<|message|>")],
        &[Text(" to=functions."), Name, Text("<|channel|>commentary json<|message|>")],
        &[Text(" to=functions."), Name, Text("<|channel|>commentary <|constrain|> json<|message|>")],
    ],
    loose_heads: &[
        &[Text("<|channel|>"), Skip, Text("to="), Maybe("functions."), Name, Skip, Text("<|message|>")],
        &[Text("<|channel|>"), Skip, Text("functions."), Name, Skip, Text("<|message|>")],
        &[Text(" to="), Maybe("functions."), Name, Text(" "), Ahead("<|"), Skip, Text("<|message|>")],
        &[Text(" to=functions."), Name, Text(" json<|message|>")],
    ],
    arguments: Arguments::Json,
    tails: &[&[]],
};

static LLAMA_3: Calls = Calls {
    name: "llama-3",
    section: ["", ""],
    separator: None,
    heads: &[&[Text(r#"{"name": ""#), Name, Text(r#"", "parameters": "#)]],
    loose_heads: &[
        &[Text(r#"{"name": ""#), Name, Text(r#"", "arguments": "#)],
        &[Text(r#"{"type": "function", "name": ""#), Name, Text(r#"", "parameters": "#)],
        &[Text(r#"{"type": "function", "name": ""#), Name, Text(r#"", "arguments": "#)],
        &[Text(r#"{"name": ""#), Name, Text(r#"", "type": "function", "parameters": "#)],
        &[Text(r#"{"type": "function", "function": {"name": ""#), Name, Text(r#"", "parameters": "#)],
        &[Text(r#"{"type": "function", "function": {"name": ""#), Name, Text(r#"", "arguments": "#)],
        &[Text(r#"{"function": ""#), Name, Text(r#"", "parameters": "#)],
    ],
    arguments: Arguments::Json,
    tails: &[&[Text("}")]],
};
