//! The formats of tool calls and of thinking. They are only data: `translate.rs` reads a call in any of them.

pub struct ThinkingFormat {
    pub open: &'static str,
    /// A word that follows `open`, and is no part of the thinking.
    pub label: &'static str,
    pub close: &'static str,
}

pub static THINK_TAGS: ThinkingFormat = ThinkingFormat { open: "<think>", label: "", close: "</think>" };
static THOUGHT_CHANNEL: ThinkingFormat = ThinkingFormat { open: "<|channel>", label: "thought", close: "<channel|>" };
pub static THINKING_FORMATS: [&ThinkingFormat; 2] = [&THINK_TAGS, &THOUGHT_CHANNEL];

/// The punctuation of a call. Where a field is a list, the model may write any one of its texts.
///
/// ```text
/// <|tool_call_start|>[get_weather(city='Oslo', days=3)]<|tool_call_end|>
/// └──── opening ─────┘           │    │      └┬┘      └────── close ───┘
///                       after_name  assign  separator
/// ```
pub struct CallFormat {
    /// The models that it is known by.
    pub name: &'static str,
    /// How a template writes the call `called_probe(key="value")`. No two formats have the same.
    pub example: &'static str,
    /// Words of the prompt that identify a template which cannot write a call.
    pub in_prompt: Option<&'static str>,
    /// A call that is forced begins with the first.
    pub openings: &'static [Opening],
    pub after_name: &'static [&'static str],
    pub arguments: Notation,
    /// The lists and objects inside an argument.
    pub nested: Notation,
    pub close: &'static str,
    pub close_without_arguments: &'static str,
    /// What leads from one call's arguments to the next one's name, if several share an opening.
    pub next_call: Option<&'static str>,
    /// The markers that belong inside a call, and are dropped if the model writes one elsewhere.
    pub inner_markers: &'static [&'static str],
    /// A marker by which the model hands over to the tools, and so ends its reply.
    pub end_of_reply: Option<&'static str>,
    /// False if the template refuses a message with several calls.
    pub allows_several: bool,
}

pub struct Opening {
    /// Once the model has written this, it is in a call.
    pub marker: &'static str,
    pub before_name: &'static [&'static str],
    /// If set, the marker is ordinary text anywhere but at the start of the answer.
    pub is_only_at_start: bool,
}

/// How the members of an object, or the items of a list, are written.
pub struct Notation {
    pub keys: &'static [Quote],
    pub assign: &'static [&'static str],
    pub strings: &'static [Quote],
    pub separator: &'static [&'static str],
}

/// One way to write a string.
#[derive(PartialEq)]
pub struct Quote {
    pub open: &'static str,
    pub close: &'static str,
    /// Each escape, with the JSON that it stands for.
    pub escapes: &'static [(&'static str, &'static str)],
    /// What the string cannot hold as plain text. Whatever ends it must begin as one of these does.
    pub never: &'static [&'static str],
}

impl Quote {
    /// A string without marks of its own, which the punctuation after it ends.
    const fn bare(never: &'static [&'static str]) -> Self {
        Self { open: "", close: "", escapes: &[], never }
    }

    /// Whether the byte may be anything but itself in the translation: escaped, or the start of an escape or of the end.
    pub fn is_special(&self, byte: u8) -> bool {
        byte.is_ascii_control() || b"\"\\".contains(&byte) || self.never.iter().any(|never| never.as_bytes()[0] == byte)
    }

    pub fn can_hold(&self, text: &str) -> bool {
        !self.escapes.is_empty() || !self.never.iter().any(|never| text.contains(never))
    }
}

/// A tool's name, in any format.
pub static NAME: Quote = Quote::bare(&["\"", ">", "{", "("]);

/// The literals of JSON and of Python, each with its JSON. Some templates use both kinds.
pub const WORDS: [(&str, &str); 6] =
    [("true", "true"), ("false", "false"), ("null", "null"), ("True", "true"), ("False", "false"), ("None", "null")];

/// The string escapes of JSON and of Python.
#[rustfmt::skip]
const ESCAPES: &[(&str, &str)] = &[
    (r#"\""#, r#"\""#), (r"\\", r"\\"), (r"\n", r"\n"), (r"\r", r"\r"), (r"\t", r"\t"), (r"\b", r"\b"), (r"\f", r"\f"),
    (r"\u", r"\u"), (r"\/", "/"), (r"\'", "'"), (r"\x", r"\u00"),
];

const DOUBLE_QUOTES: Quote = Quote { open: "\"", close: "\"", escapes: ESCAPES, never: &["\"", "\\"] };
const SINGLE_QUOTES: Quote = Quote { open: "'", close: "'", escapes: ESCAPES, never: &["'", "\\"] };

const JSON: Notation =
    Notation { keys: &[DOUBLE_QUOTES], assign: &[": ", ":"], strings: &[DOUBLE_QUOTES], separator: &[", ", ","] };

pub static CALL_FORMATS: [&CallFormat; 6] = [&HERMES, &QWEN_XML, &LLAMA, &GEMMA, &PYTHONIC, &PYTHONIC_DOUBLE_QUOTES];

static HERMES: CallFormat = CallFormat {
    name: "Qwen2.5, Qwen3, Granite 4",
    example: "<tool_call>\n{\"name\": \"called_probe\", \"arguments\": {\"key\": \"value\"}}\n</tool_call>",
    in_prompt: Some("<tool_call>\n{\"name\": <function-name>, \"arguments\": <args-json-object>}\n</tool_call>"),
    openings: &[Opening { marker: "<tool_call>", before_name: &["\n{\"name\": \""], is_only_at_start: false }],
    after_name: &["\", \"arguments\": {"],
    arguments: JSON,
    nested: JSON,
    close: "}}\n</tool_call>",
    close_without_arguments: "}}\n</tool_call>",
    next_call: None,
    inner_markers: &["</tool_call>"],
    end_of_reply: None,
    allows_several: true,
};

static QWEN_XML: CallFormat = CallFormat {
    name: "Qwen3.5",
    example: "<tool_call>\n<function=called_probe>\n<parameter=key>\nvalue\n</parameter>\n</function>\n</tool_call>",
    in_prompt: None,
    openings: &[Opening { marker: "<tool_call>", before_name: &["\n<function="], is_only_at_start: false }],
    after_name: &[">\n"],
    arguments: Notation {
        keys: &[Quote { open: "<parameter=", ..Quote::bare(&[">", "\n"]) }],
        assign: &[">\n"],
        strings: &[Quote::bare(&["\n</parameter>"])],
        separator: &["\n</parameter>\n"],
    },
    nested: JSON,
    close: "\n</parameter>\n</function>\n</tool_call>",
    close_without_arguments: "</function>\n</tool_call>",
    next_call: None,
    inner_markers: &["</tool_call>"],
    end_of_reply: None,
    allows_several: true,
};

static LLAMA: CallFormat = CallFormat {
    name: "Llama 3.2",
    example: "\n\n{\"name\": \"called_probe\", \"parameters\": {\"key\": \"value\"}}",
    in_prompt: None,
    openings: &[
        Opening { marker: "{\"name\":", before_name: &[" \"", "\""], is_only_at_start: true },
        Opening { marker: "{\"type\": \"function\"", before_name: &[", \"name\": \""], is_only_at_start: true },
        Opening {
            marker: "<|python_tag|>",
            before_name: &["{\"name\": \"", "{\"type\": \"function\", \"name\": \""],
            is_only_at_start: false,
        },
    ],
    after_name: &["\", \"parameters\": {", "\",\"parameters\":{"],
    arguments: JSON,
    nested: JSON,
    close: "}}",
    close_without_arguments: "}}",
    next_call: None,
    inner_markers: &[],
    end_of_reply: None,
    allows_several: false,
};

const GEMMA_NOTATION: Notation = Notation {
    keys: &[Quote::bare(&[":", ",", "{", "}", "<"])],
    assign: &[":"],
    strings: &[Quote { open: "<|\"|>", close: "<|\"|>", escapes: &[], never: &["<|\"|>"] }],
    separator: &[", ", ","],
};

static GEMMA: CallFormat = CallFormat {
    name: "Gemma 4",
    example: "<|tool_call>call:called_probe{key:<|\"|>value<|\"|>}<tool_call|>",
    in_prompt: None,
    openings: &[Opening { marker: "<|tool_call>", before_name: &["call:"], is_only_at_start: false }],
    after_name: &["{"],
    arguments: GEMMA_NOTATION,
    nested: GEMMA_NOTATION,
    close: "}<tool_call|>",
    close_without_arguments: "}<tool_call|>",
    next_call: None,
    inner_markers: &["<tool_call|>", "<|\"|>"],
    end_of_reply: Some("<|tool_response>"),
    allows_several: true,
};

const PYTHONIC: CallFormat = CallFormat {
    name: "LFM2.5",
    example: "<|tool_call_start|>[called_probe(key='value')]<|tool_call_end|>",
    in_prompt: Some("List of tools: "),
    openings: &[Opening { marker: "<|tool_call_start|>", before_name: &["["], is_only_at_start: false }],
    after_name: &["("],
    arguments: Notation {
        keys: &[Quote::bare(&["=", ")", ","])],
        assign: &["="],
        // The template escapes nothing in an argument, so only what follows a quote shows whether it is the last.
        strings: &[Quote { open: "'", close: "'", escapes: &[], never: &["',", "')"] }, DOUBLE_QUOTES],
        separator: &[", "],
    },
    nested: Notation { keys: &[SINGLE_QUOTES, DOUBLE_QUOTES], strings: &[SINGLE_QUOTES, DOUBLE_QUOTES], ..JSON },
    close: ")]<|tool_call_end|>",
    close_without_arguments: ")]<|tool_call_end|>",
    next_call: Some("), "),
    inner_markers: &["<|tool_call_end|>"],
    end_of_reply: None,
    allows_several: true,
};

static PYTHONIC_DOUBLE_QUOTES: CallFormat = CallFormat {
    example: "<|tool_call_start|>[called_probe(key=\"value\")]<|tool_call_end|>",
    in_prompt: None,
    arguments: Notation {
        strings: &[Quote { open: "\"", close: "\"", escapes: &[], never: &["\",", "\")"] }, SINGLE_QUOTES],
        ..PYTHONIC.arguments
    },
    ..PYTHONIC
};

impl CallFormat {
    /// Every kind of string that a call may have. Some come more than once.
    pub fn quotes(&self) -> impl Iterator<Item = &'static Quote> + use<> {
        let lists = [self.arguments.keys, self.arguments.strings, self.nested.keys, self.nested.strings];
        lists.into_iter().flatten().chain([&NAME])
    }
}
