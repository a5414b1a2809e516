//! A small template for each format of tool calls.

pub struct Sample {
    pub format: &'static str,
    /// What the calls of a turn begin and end with.
    pub ends: [&'static str; 2],
    /// What a model of this format has tokens for.
    pub markers: &'static [&'static str],
    pub parallel: bool,
    /// Writes one call, `f`, of the loop over a turn's calls. `OPEN` and `CLOSE` stand for the ends.
    call: &'static str,
}

const FRAME: &str = r#"
{%- macro bare(v) -%}
    {%- if v is string %}<|"|>{{ v }}<|"|>
    {%- elif v is mapping %}{{ '{' }}{% for k, w in v | dictsort %}{{ k }}:{{ bare(w) }}{{ ',' if not loop.last }}{% endfor %}}
    {%- elif v is iterable %}[{% for w in v %}{{ bare(w) }}{{ ',' if not loop.last }}{% endfor %}]
    {%- else %}{{ v | tojson }}{% endif -%}
{%- endmacro -%}
{%- macro plain(v) %}{{ v if v is string else v | tojson }}{% endmacro -%}
{%- macro python(f) -%}
    {{ f.name }}({% for k, v in f.arguments | items %}{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %})
{%- endmacro -%}
{%- if tools %}<|turn|>tools {{ tools | tojson }}</s>{% endif -%}
{%- for m in messages -%}
    <|turn|>{{ m.role }}: {{ m.content }}
    {%- for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}</s>
{%- endfor -%}
{%- if add_generation_prompt %}<|turn|>assistant: {% endif -%}
"#;

const DEEPSEEK_ENDS: [&str; 2] = ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"];
const DEEPSEEK_MARKERS: &[&str] = &[
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
];
const PHI_ENDS: [&str; 2] = ["<|tool_call|>", "<|/tool_call|>"];
const LISTED: &str = "{{ 'OPEN[' if loop.first else ', ' }}{{ plain(f) }}{{ ']CLOSE' if loop.last }}";
const TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];

pub const FORMATS: [Sample; 26] = [
    Sample {
        format: "hermes",
        ends: TAGS,
        markers: &TAGS,
        parallel: true,
        call: r#"{{ '\n<tool_call>\n{"name": "' ~ f.name ~ '", "arguments": ' ~ plain(f.arguments) }}}
            {{- '\n</tool_call>' }}{# <think></think> #}"#,
    },
    Sample {
        format: "qwen-xml",
        ends: TAGS,
        markers: &TAGS,
        parallel: true,
        call: r"{{ '\n<tool_call>\n<function=' ~ f.name ~ '>\n' }}
            {%- for k, v in f.arguments | items %}<parameter={{ k }}>{{ '\n' ~ plain(v) ~ '\n</parameter>\n' }}
            {%- endfor %}</function>{{ '\n' }}</tool_call>",
    },
    Sample {
        format: "glm",
        ends: TAGS,
        markers: &["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        parallel: true,
        call: "<tool_call>{{ f.name }}{% for k, v in f.arguments | items -%}
            <arg_key>{{ k }}</arg_key><arg_value>{{ plain(v) }}</arg_value>{% endfor %}</tool_call>",
    },
    Sample {
        format: "mistral",
        ends: ["[TOOL_CALLS]", "}"],
        markers: &["[TOOL_CALLS]", "[ARGS]"],
        parallel: true,
        call: "[TOOL_CALLS]{{ f.name }}[ARGS]{{ plain(f.arguments) }}{# [THINK][/THINK] #}",
    },
    Sample {
        format: "mistral-list",
        ends: ["[TOOL_CALLS]", "}]"],
        markers: &["[TOOL_CALLS]"],
        parallel: true,
        call: r#"{{ raise_exception('ids have nine characters') if c.id | length != 9 }}
            {{- '[TOOL_CALLS] [' if loop.first else ', ' }}{{ plain(f)[:-1] }}, "id": "{{ c.id }}"}
            {{- ']' if loop.last }}"#,
    },
    Sample {
        format: "gemma-4",
        ends: ["<|tool_call>", "<tool_call|>"],
        markers: &["<|tool_call>", "<tool_call|>", r#"<|"|>"#],
        parallel: true,
        call: "<|tool_call>call:{{ f.name }}{{ bare(f.arguments) }}<tool_call|>{# <|channel>thought<channel|> #}",
    },
    Sample {
        format: "deepseek-fenced",
        ends: DEEPSEEK_ENDS,
        markers: DEEPSEEK_MARKERS,
        parallel: true,
        call: r"{{ '<｜tool▁calls▁begin｜>' if loop.first else '\n' }}<｜tool▁call▁begin｜>function<｜tool▁sep｜>
            {{- f.name + '\n```json\n' + f.arguments + '\n```' }}<｜tool▁call▁end｜>
            {{- '<｜tool▁calls▁end｜>' if loop.last }}",
    },
    Sample {
        format: "deepseek",
        ends: DEEPSEEK_ENDS,
        markers: DEEPSEEK_MARKERS,
        parallel: true,
        call: "{{ '<｜tool▁calls▁begin｜>' if loop.first }}<｜tool▁call▁begin｜>
            {{- f.name + '<｜tool▁sep｜>' + f.arguments }}<｜tool▁call▁end｜>{{ '<｜tool▁calls▁end｜>' if loop.last }}",
    },
    dsml("deepseek-3.2", ["<｜DSML｜function_calls>", "</｜DSML｜function_calls>"]),
    dsml("deepseek-4", ["<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"]),
    dsml("deepseek-4.1", ["<｜DSML｜ calls>", "</｜DSML｜ calls>"]),
    Sample {
        format: "gpt-oss",
        ends: [" to=functions.", "}"],
        markers: &["<|channel|>", "<|message|>", "<|constrain|>", "<|start|>"],
        parallel: false,
        call: "{% if loop.first %}{{ ' ' }}to=functions.{{ f.name }}<|channel|>commentary json<|message|>
            {{- plain(f.arguments) }}{% endif %}{# <|channel|>analysis<|message|><|end|> #}",
    },
    Sample {
        format: "llama-3",
        ends: [r#"{"name""#, "}"],
        markers: &[],
        parallel: false,
        call: r#"{{ raise_exception('one call a turn') if not loop.first -}}
            {"name": "{{ f.name }}", "parameters": {{ plain(f.arguments) }}}"#,
    },
    Sample {
        format: "muse",
        ends: [" to=", "</atem:function_calls>"],
        markers: &["<|message|>", "<|start|>", "<|eom|>"],
        parallel: true,
        call: r#"{{ '<|eom|><|start|>assistant' if not loop.first }} to={{ f.name }}<|message|><atem:function_calls>
            {{- '\n' }}<atem:invoke name="{{ f.name }}">{{ '\n' }}
            {%- for k, v in f.arguments | items %}<atem:parameter name="{{ k }}">{{ plain(v) }}</atem:parameter>
            {{- '\n' }}{% endfor %}</atem:invoke>{{ '\n' }}CLOSE{# to=self<|message|><|eom|> #}"#,
    },
    Sample {
        format: "kimi-k2",
        ends: ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"],
        markers: &[
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
            "<|tool_call_begin|>",
            "<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
        ],
        parallel: true,
        call: "{{ 'OPEN' if loop.first }}<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>
            {{- plain(f.arguments) }}<|tool_call_end|>{{ 'CLOSE' if loop.last }}",
    },
    Sample {
        format: "minimax-m2",
        ends: ["<minimax:tool_call>", "</minimax:tool_call>"],
        markers: &["<minimax:tool_call>", "</minimax:tool_call>"],
        parallel: true,
        call: r#"{{ 'OPEN\n' if loop.first }}<invoke name="{{ f.name }}">{{ '\n' }}
            {%- for k, v in f.arguments | items %}<parameter name="{{ k }}">{{ plain(v) }}</parameter>{{ '\n' }}
            {%- endfor %}</invoke>{{ '\n' }}{{ 'CLOSE' if loop.last }}"#,
    },
    Sample {
        format: "lfm2",
        ends: ["<|tool_call_start|>", "<|tool_call_end|>"],
        markers: &["<|tool_call_start|>", "<|tool_call_end|>"],
        parallel: true,
        call: "{{ 'OPEN[' if loop.first else ', ' }}{{ python(f) }}{{ ']CLOSE' if loop.last }}",
    },
    Sample {
        format: "olmo-3",
        ends: ["<function_calls>", "</function_calls>"],
        markers: &["<function_calls>", "</function_calls>"],
        parallel: true,
        call: r"{{ 'OPEN' if loop.first else '\n' }}{{ python(f) }}{{ 'CLOSE' if loop.last }}",
    },
    Sample { format: "nemotron", ends: ["<TOOLCALL>", "</TOOLCALL>"], markers: &[], parallel: true, call: LISTED },
    Sample { format: "phi-4", ends: PHI_ENDS, markers: &PHI_ENDS, parallel: true, call: LISTED },
    Sample {
        format: "granite-3",
        ends: ["<|tool_call|>", "}]"],
        markers: &["<|tool_call|>"],
        parallel: true,
        call: "{{ 'OPEN[' if loop.first else ', ' }}{{ plain(f) }}{{ ']' if loop.last }}",
    },
    Sample {
        format: "minicpm-5",
        ends: ["<function", "</function>"],
        markers: &["<function", "</function>", "<param", "</param>"],
        parallel: true,
        call: r#"{{ '\n' if not loop.first }}<function name="{{ f.name }}">
            {%- for k, v in f.arguments | items %}<param name="{{ k }}">
            {%- if v is string and ('<' in v or '\n' in v) %}<![CDATA[{{ v }}]]>{% else %}{{ plain(v) }}{% endif -%}
            </param>{% endfor %}CLOSE"#,
    },
    Sample { format: "apriel", ends: ["<tool_calls>", "</tool_calls>"], markers: &[], parallel: true, call: LISTED },
    Sample {
        format: "gigachat-3.1",
        ends: ["<|function_call|>", "}"],
        markers: &["<|function_call|>"],
        parallel: false,
        call: "{{ 'OPEN' ~ plain(f) if loop.first }}",
    },
    Sample {
        format: "functionary-3.1",
        ends: ["<function=", "</function>"],
        markers: &[],
        parallel: true,
        call: "OPEN{{ f.name }}>{{ plain(f.arguments) }}CLOSE",
    },
    Sample { format: "generic", ends: TAGS, markers: &[], parallel: true, call: "" },
];

const fn dsml(format: &'static str, ends: [&'static str; 2]) -> Sample {
    let call = r#"{% set tag = '｜DSML｜ ' if ' ' in 'OPEN' else '｜DSML｜' %}
        {{- 'OPEN\n' if loop.first }}<{{ tag }}invoke name="{{ f.name }}">{{ '\n' }}
        {%- for k, v in f.arguments | items %}<{{ tag }}parameter name="{{ k }}" string="{{ plain(v is string) }}">
        {{- plain(v) }}</{{ tag }}parameter>{{ '\n' }}{% endfor %}</{{ tag }}invoke>{{ '\n' }}
        {{- 'CLOSE' if loop.last }}"#;
    Sample { format, ends, markers: &["｜DSML｜"], parallel: true, call }
}

pub fn sample(format: &str) -> &'static Sample {
    FORMATS.iter().find(|sample| sample.format == format).unwrap()
}

impl Sample {
    pub fn template(&self) -> String {
        let frame = if self.call.is_empty() { &FRAME.replace("if tools", "if false") } else { FRAME };
        frame.replace("CALL", &self.call.replace("OPEN", self.ends[0]).replace("CLOSE", self.ends[1]))
    }
}
