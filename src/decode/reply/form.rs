//! What one request lets its reply hold, and the markers to watch for.

use crate::decode::tools::Tool;
use crate::decode::{Settings, Think, ToolChoice};
use crate::error::{Result, fail};
use crate::text::Vocabulary;
use crate::text::markup::{CALL_FORMATS, CallFormat, Markup, Opening, THINK_TAGS, ThinkingFormat};

/// Enough of a prompt's last tokens to hold a marker and the white space after it, however they are split.
const TAIL_TOKENS: usize = 32;

pub struct ReplyForm {
    pub thinking: Option<&'static ThinkingFormat>,
    /// The most tokens of thinking.
    pub budget: Option<usize>,
    pub calls: Option<Calls>,
    /// How the prompt leaves the thinking. Some templates open it themselves, or write an empty one.
    pub(super) thought: Thought,
    /// The start of the reply, which is already in the prompt.
    pub prefill: String,
    pub(super) markers: Vec<(&'static str, Marker)>,
}

pub struct Calls {
    pub format: &'static CallFormat,
    /// The tools that may be called.
    pub tools: Vec<Tool>,
    pub is_forced: bool,
    pub is_single: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Thought {
    MayCome,
    Open,
    Closed,
}

#[derive(Clone, Copy)]
pub(super) enum Marker {
    OpenThinking,
    CloseThinking,
    OpenCall(&'static Opening),
    /// A marker that belongs inside a call, and is dropped anywhere else.
    Inner,
    EndOfReply,
}

/// The format of this model's calls, or why it can have no `tools`.
pub fn call_format(markup: Markup, model: &str) -> Result<&'static CallFormat> {
    let Some(format) = markup.calls else {
        let cause = if markup.shows_tools { "has a format of calls that we do not know" } else { "takes no tools" };
        let mut known = CALL_FORMATS.map(|format| format.name).to_vec();
        known.dedup();
        let known = known.join(", ");
        fail!(Settings, "`tools` cannot be used, since the chat template of {model} {cause}; use a model like {known}");
    };
    Ok(format)
}

impl ReplyForm {
    /// `None` if the reply is only text. The settings are effective ones, and `prompt` ends with `prefill`.
    pub fn new(
        settings: &Settings,
        markup: Markup,
        prompt: &[u32],
        prefill: &str,
        vocabulary: &Vocabulary,
    ) -> Result<Option<Self>> {
        let calls = settings.tools.as_deref().zip(markup.calls);
        let calls = calls.map(|(tools, format)| Calls::new(format, tools, settings)).transpose()?;
        // A model may think although its template does not show it.
        let thinking = markup.thinking.or(settings.asks_to_think().then_some(&THINK_TAGS));
        if calls.is_none() && thinking.and(settings.think).is_none() {
            return Ok(None);
        }
        let tail = vocabulary.text(&prompt[prompt.len().saturating_sub(TAIL_TOKENS)..]);
        let thought = match thinking.filter(|_| prefill.is_empty()) {
            Some(format) if tail.trim_end().ends_with(&[format.open, format.label].concat()) => Thought::Open,
            Some(format) if tail.trim_end().ends_with(format.close) => Thought::Closed,
            _ => Thought::MayCome,
        };
        // Some templates trim a message.
        let prefill = if tail.ends_with(char::is_whitespace) { prefill } else { prefill.trim_end() };

        let mut markers = Vec::new();
        if let Some(format) = thinking {
            markers.extend([(format.open, Marker::OpenThinking), (format.close, Marker::CloseThinking)]);
        }
        if let Some(Calls { format, .. }) = &calls {
            markers.extend(format.openings.iter().map(|opening| (opening.marker, Marker::OpenCall(opening))));
            markers.extend(format.inner_markers.iter().map(|&text| (text, Marker::Inner)));
            markers.extend(format.end_of_reply.map(|text| (text, Marker::EndOfReply)));
        }
        let budget = settings.think.and_then(Think::budget);
        Ok(Some(Self { thinking, budget, calls, thought, prefill: prefill.into(), markers }))
    }

    pub(super) fn forces_call(&self) -> bool {
        self.calls.as_ref().is_some_and(|calls| calls.is_forced)
    }
}

impl Calls {
    fn new(format: &'static CallFormat, tools: &str, settings: &Settings) -> Result<Self> {
        let mut tools = Tool::list(tools)?;
        let mut is_single = settings.parallel_tool_calls == Some(false) || !format.allows_several;
        if let Some(ToolChoice::Named(name)) = &settings.tool_choice {
            tools.retain(|tool| tool.name == *name);
            is_single = true;
        }
        Ok(Self { format, tools, is_forced: settings.tool_choice.is_some(), is_single })
    }
}
