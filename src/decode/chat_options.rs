//! Settles the options that only a conversation can have, and gives the chat template its part of them.

use serde_json::Value;

use super::schema::check_size;
use super::tools::Tool;
use super::{Settings, Think, ToolChoice};
use crate::checkpoint::config::Json;
use crate::error::{Result, fail, fault};
use crate::text::{Message, TemplateInput};

/// The template's variables that come from the request itself.
const OWN_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

impl Settings {
    /// The first option that is given and that a plain text cannot have.
    pub(crate) fn chat_option(&self) -> Option<&'static str> {
        let asked = [
            ("tools", self.tools.is_some()),
            ("think", self.think.is_some()),
            ("template_arg", self.template_arg.is_some()),
            ("prefill", self.prefill.is_some()),
            ("continue_final_message", self.continue_final_message == Some(true)),
        ];
        asked.into_iter().find_map(|(option, is_asked)| is_asked.then_some(option))
    }

    /// Whether `think` is on, or has a budget above 0.
    pub(crate) fn asks_to_think(&self) -> bool {
        self.think.is_some_and(|think| think.budget() != Some(0))
    }

    pub(crate) fn without_chat_options(&self) -> Self {
        Self {
            tools: None,
            tool_choice: None,
            parallel_tool_calls: None,
            think: None,
            template_arg: None,
            prefill: None,
            continue_final_message: None,
            ..self.clone()
        }
    }

    /// Resolves only the options of a conversation. They are needed before the others, to make the prompt.
    pub(crate) fn for_chat(given: &[&Self]) -> Result<Self> {
        let all = Self::merge(given.iter().copied());
        let choice = all.tool_choice.unwrap_or_default();
        let tools = all.tools.as_deref().filter(|_| choice != ToolChoice::None).map(Tool::list).transpose()?;
        let names = Vec::from_iter(tools.iter().flatten().map(|tool| tool.name.as_str()));
        match &choice {
            ToolChoice::Required | ToolChoice::Named(_) if names.is_empty() => {
                fail!(Settings, "`tool_choice` asks for a call, but there are no `tools`; give some")
            }
            ToolChoice::Named(name) if !names.contains(&name.as_str()) => fail!(
                Settings,
                "`tool_choice` names no tool: {name:.80} is not auto, none, required or one of {:.300}",
                names.join(", ")
            ),
            _ => {}
        }
        let has_tools = !names.is_empty();
        let effective = Self {
            tools: all.tools.filter(|_| has_tools),
            tool_choice: Some(choice).filter(|choice| has_tools && *choice != ToolChoice::Auto),
            parallel_tool_calls: all.parallel_tool_calls.filter(|&allowed| has_tools && !allowed),
            think: all.think.map(|think| if think == Think::Budget(0) { Think::Off } else { think }),
            template_arg: all.template_arg.filter(|arguments| !arguments.is_empty()),
            prefill: all.prefill.filter(|text| !text.is_empty()),
            continue_final_message: all.continue_final_message.filter(|&on| on),
            ..Self::default()
        };
        if effective.prefill.is_some() && effective.continue_final_message.is_some() {
            fail!(Settings, "`prefill` and `continue_final_message` cannot go together; leave one out");
        }
        Ok(effective)
    }

    pub(crate) fn check_chat_options(&self) -> Result<()> {
        if let Some(tools) = &self.tools {
            check_size("tools", tools)?;
            Tool::list(tools)?;
        }
        self.template_arguments().map(drop)
    }

    fn template_arguments(&self) -> Result<Json> {
        let parse = |(name, value): &(String, String)| {
            if OWN_VARIABLES.contains(&name.as_str()) {
                fail!(Settings, "`template_arg` cannot set {name}, which the request itself gives; leave it out");
            }
            let value = serde_json::from_str(value)
                .map_err(|why| fault!(Settings, "`template_arg` has a value that is not JSON: {name:.60} ({why})"))?;
            Ok((name.clone(), value))
        };
        self.template_arg.iter().flatten().map(parse).collect()
    }

    /// What the template is given. These settings must be [effective](Self::for_chat) ones.
    pub(crate) fn template_input(&self, messages: &[Message]) -> Result<TemplateInput> {
        let mut arguments = Json::new();
        arguments.extend(self.think.map(|think| ("enable_thinking".into(), Value::from(think != Think::Off))));
        arguments.extend(self.tools.iter().filter_map(|tools| Some(("tools".into(), tools.parse().ok()?))));
        arguments.extend(self.template_arguments()?);
        Ok(TemplateInput {
            messages: messages.iter().cloned().chain(self.prefill.iter().map(Message::assistant)).collect(),
            arguments,
            variables: Json::new(),
            continues: self.prefill.is_some() || self.continue_final_message.is_some(),
        })
    }
}
