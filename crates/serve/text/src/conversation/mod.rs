//! Turns a request's messages and tools into a prompt, with the model's chat template.
//!
//! A template is probed, not parsed: at start-up, `probe` renders small conversations of each shape. `turns` and
//! `tools` then change only those shapes in a request that the template would refuse or drop. Finally, `control` sees
//! to it that only the template writes control tokens.

mod content;
mod control;
mod deepseek_v32;
mod effort;
mod pair;
mod pictures;
mod probe;
mod tools;
mod turns;
mod typescript;

pub use content::{ContentFormat, text as message_text};
use control::ControlTokens;
pub use deepseek_v32::built_in_template;
pub use pair::{QWEN3_RERANKER_TEMPLATE, is_pair_template};
pub use pictures::picture_part;
use pictures::{PictureForm, is_picture};
use probe::{Accepts, Prober};
use serde_json::{Map, Value};

use crate::template::FUEL;
use crate::{ChatTemplate, PromptText, ReasoningFormat, TemplateError, Thought, Tokenizer, ToolFormat};

/// This sentinel marks the end of a message that is to be continued. Its space shows whether the template trims.
const CUT: &str = "\u{e000}flowrig-cut\u{e000} ";

/// A chat in the form that Transformers gives to templates. Each message is an object, whose `content` is a string or a
/// list of parts, each a text or a [`picture_part`]. Each tool call is an object, whose `arguments` are parsed JSON.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub variables: Map<String, Value>,
    /// Whether the reply continues the last message instead of following it (vLLM's `continue_final_message`).
    pub continues: bool,
}

impl Conversation {
    /// Counts the finished replies since the user's last message, which are the steps of a tool loop.
    pub fn replies_in_last_turn(&self) -> usize {
        let finished = self.messages.iter().rev().skip(self.continues.into());
        finished
            .take_while(|message| message["role"] != "user")
            .filter(|message| message["role"] == "assistant")
            .count()
    }

    fn picture_count(&self) -> usize {
        let parts = self.messages.iter().filter_map(|message| message["content"].as_array()).flatten();
        parts.filter(|part| is_picture(part)).count()
    }
}

/// A template and what it accepts. Both can depend on whether a conversation has tools.
struct Variant {
    source: String,
    template: ChatTemplate,
    accepts: Accepts,
    /// This is `None` if the model takes no pictures.
    pictures: Option<PictureForm>,
}

/// One model's chat conventions: its templates, what they accept, and how it writes tool calls and reasoning.
pub struct Dialect {
    without_tools: Variant,
    with_tools: Variant,
    control_tokens: ControlTokens,
    pub tool_format: ToolFormat,
    pub reasoning_format: Option<ReasoningFormat>,
    /// If this is set, every message gets this form, instead of the one that the template was found to read.
    pub content_format: Option<ContentFormat>,
    /// Whether the text of a request may write control tokens, as it may in Transformers.
    pub allows_control_tokens: bool,
    /// The format that the template has, even if `tool_format` has been set to something else.
    detected: ToolFormat,
    /// The special token that the template writes after a reply.
    turn_end: Option<u32>,
    /// The tokens that the template writes before each reply. They are empty if they could not be found.
    reply_header: Vec<u32>,
}

impl Dialect {
    /// Compiles and probes the template `source`, and `tool_source`, which replaces it when a request has tools.
    pub fn new(
        source: &str,
        tool_source: Option<&str>,
        tokens: &Map<String, Value>,
        tokenizer: &Tokenizer,
    ) -> Result<Self, TemplateError> {
        let tool_source = tool_source.unwrap_or(source);
        let (template, tool_template) = (ChatTemplate::new(source, tokens)?, ChatTemplate::new(tool_source, tokens)?);
        let prober = Prober::new(&template, false);
        let (answered, instructed) = (prober.render_shape("UAU"), prober.render_shape("SU"));
        let after_reply = answered.as_ref().and_then(|text| Some(text.split_once(&probe::text_at(1))?.1.trim_start()));
        let turn_end = after_reply.and_then(|text| tokenizer.encode(text, false).ok()?.first().copied());
        let reply_header = prober.reply_header(tokenizer).unwrap_or_default();
        let plain_chat = String::from_iter([answered, instructed].into_iter().flatten());
        let detected = ToolFormat::detect(tool_source);
        let knows_markers = match detected.protocol() {
            Some(protocol) => protocol.is_in_vocabulary(tokenizer),
            // Distilled models have DeepSeek's template, but another family's vocabulary.
            None => detected != ToolFormat::DeepSeekV3 || tokenizer.id(detected.layout().openers[0]).is_some(),
        };
        // A model without a format's tokens was not trained on them.
        let tool_format = if knows_markers { detected } else { ToolFormat::Hermes };
        let reasoning_format = tool_format.own_reasoning().or_else(|| ReasoningFormat::detect(source));
        Ok(Self {
            without_tools: Variant { source: source.into(), accepts: prober.accepts(source), template, pictures: None },
            with_tools: Variant {
                source: tool_source.into(),
                accepts: Prober::new(&tool_template, true).accepts(tool_source),
                template: tool_template,
                pictures: None,
            },
            control_tokens: ControlTokens::new(tokenizer, &[source, tool_source].concat(), &plain_chat),
            tool_format,
            reasoning_format,
            content_format: None,
            allows_control_tokens: false,
            detected,
            turn_end: turn_end.filter(|&id| tokenizer.is_special(id)),
            reply_header,
        })
    }

    /// Lets conversations have pictures. The template writes a `marker` for each, which the model's processor
    /// replaces with a text that has a `placeholder` token for each crop.
    pub fn accept_pictures(&mut self, marker: &str, placeholder: &str) {
        for (variant, has_tools) in [(&mut self.without_tools, false), (&mut self.with_tools, true)] {
            variant.pictures = Some(PictureForm::probe(&Prober::new(&variant.template, has_tools), marker));
        }
        self.control_tokens.reserve_for_pictures(marker);
        self.control_tokens.reserve_for_pictures(placeholder);
    }

    /// Spells out the templates and every setting, so that two dialects of one tokenizer can be compared.
    pub fn settings(&self) -> String {
        let Self { tool_format, reasoning_format, content_format, allows_control_tokens, .. } = self;
        let templates = [&self.without_tools, &self.with_tools].map(|variant| &variant.source);
        format!("{:?}", (templates, tool_format, reasoning_format, content_format, allows_control_tokens))
    }

    pub fn shows_tools(&self) -> bool {
        self.with_tools.accepts.tools
    }

    /// Corrects the model's list of end tokens from its template. Gemma 2's, for example, lacks the end of a turn.
    pub fn fit_end_tokens(&self, tokenizer: &Tokenizer, end_tokens: &mut Vec<u32>) {
        if let Some(protocol) = self.tool_format.protocol() {
            protocol.fit_end_tokens(tokenizer, end_tokens);
        } else if self.detected != ToolFormat::Harmony {
            let hand_over = self.detected.layout().hand_over.and_then(|marker| tokenizer.id(marker));
            for end in [self.turn_end, hand_over] {
                end_tokens.extend(end.filter(|id| !end_tokens.contains(id)));
            }
        }
    }

    /// Renders a request's conversation, so that what the caller wrote is ordinary text. `defaults` are the operator's
    /// variables, which are trusted as the template is.
    pub fn prompt(&self, conversation: Conversation, defaults: &Map<String, Value>) -> Result<PromptText, String> {
        let mut fuel = FUEL;
        let count = conversation.picture_count();
        let prompt =
            self.guarded(conversation, defaults, |conversation| self.render_with_fuel(conversation, &mut fuel))?;
        let form = self.without_tools.pictures.as_ref().filter(|_| count > 0);
        let shown = form.map_or(0, |form| prompt.text.matches(&form.marker).count());
        if shown != count || prompt.pictures.len() != count {
            return Err(format!("it shows {shown} pictures where the conversation has {count}"));
        }
        Ok(prompt)
    }

    /// Calls `write` once or twice to render a conversation, so that only the template's control tokens count.
    fn guarded(
        &self,
        conversation: Conversation,
        defaults: &Map<String, Value>,
        mut write: impl FnMut(Conversation) -> Result<PromptText, String>,
    ) -> Result<PromptText, String> {
        let mut render = |mut conversation: Conversation| {
            for (name, value) in defaults {
                conversation.variables.entry(name).or_insert_with(|| value.clone());
            }
            write(conversation)
        };
        let masked = match self.allows_control_tokens {
            true if conversation.picture_count() == 0 => None,
            is_trusted => self.control_tokens.mask(&conversation, is_trusted).map_err(|error| error.to_string())?,
        };
        let Some(masked) = masked else { return render(conversation) };
        // A template's error may quote a message.
        let masked = render(masked).map_err(|text| PromptText { is_masked: true, ..text.into() })?;
        // A template can tell masks from brackets. So where the caller's text adds no control token, it is rendered as
        // it came, and gives exactly the ids that Transformers gives.
        Ok(match render(conversation) {
            Ok(PromptText { text, .. }) if self.control_tokens.are_same(&text, &masked.text) => {
                PromptText { text, ..masked }
            }
            _ => PromptText { is_masked: true, ..masked },
        })
    }

    /// Renders a conversation whose text is trusted.
    pub fn render(&self, conversation: Conversation) -> Result<String, String> {
        self.render_with_fuel(conversation, &mut { FUEL }).map(String::from)
    }

    fn render_with_fuel(&self, mut conversation: Conversation, fuel: &mut u64) -> Result<PromptText, String> {
        let Variant { source, template, accepts, pictures } =
            if conversation.tools.is_empty() { &self.without_tools } else { &self.with_tools };
        let picture_form = pictures.as_ref().filter(|_| conversation.picture_count() > 0);
        picture_form.inspect(|form| form.write_stand_ins(&mut conversation.messages));
        let Conversation { mut messages, mut tools, mut variables, continues } = self.fit(conversation, accepts);
        let of_parts = picture_form.map(|form| form.restore(&mut messages, &accepts.form, self.content_format));
        match self.detected {
            ToolFormat::Harmony => effort::fit_always_thinking(&mut variables, &effort::OF_HARMONY),
            ToolFormat::Atem => effort::fit_muse(&mut variables),
            _ => effort::fit(&mut variables, &accepts.efforts),
        }
        if let Some(switch) = variables.get("enable_thinking").filter(|_| accepts.only_thinking_switch).cloned() {
            variables.entry("thinking").or_insert(switch);
        }
        if source.contains(typescript::VARIABLE) {
            typescript::declare(&mut tools, &mut variables);
        }
        if !tools.is_empty() {
            variables.insert("tools".into(), tools.into());
        }
        variables.entry("add_generation_prompt").or_insert((!continues).into());
        let mut text = template.render_with_fuel(messages, variables, fuel).map_err(|error| error.to_string())?;
        if continues {
            let cut = text.rsplit_once(CUT.trim_end());
            let (start, rest) = cut.ok_or("it leaves out the last message, which therefore cannot be continued")?;
            text.truncate(if rest.starts_with(' ') { start } else { start.trim_end() }.len());
        }
        let pictures = picture_form.zip(of_parts).map(|(form, of_parts)| form.take_numbers(&mut text, of_parts));
        Ok(PromptText { text, is_masked: false, pictures: pictures.unwrap_or_default() })
    }

    /// Rewrites a conversation for a template. Each stage changes only what the template would refuse or drop.
    fn fit(&self, conversation: Conversation, accepts: &Accepts) -> Conversation {
        let Conversation { mut messages, mut tools, variables, continues } = conversation;
        tools.iter_mut().for_each(|tool| tools::fit_definition(tool, accepts));
        messages.iter_mut().for_each(|message| tools::wrap_arguments(message, accepts));
        if !accepts.call_without_details {
            tools::complete_calls(&mut messages);
        }
        if self.detected == ToolFormat::KimiK2 {
            tools::number_ids(&mut messages);
        } else if !accepts.any_call_id || self.tool_format.is_mistral() {
            messages.iter_mut().for_each(tools::shorten_ids);
        }
        messages = turns::place_instructions(messages, accepts);
        messages = turns::join_replies(messages, accepts);
        if accepts.only_thinking_field {
            messages.iter_mut().for_each(|message| tools::fit_thought(message, accepts));
        }
        if !accepts.calls {
            messages.iter_mut().for_each(|message| tools::write_calls(message, self.tool_format));
        } else if !accepts.second_call {
            messages = tools::one_call_a_message(messages);
        }
        if accepts.needs_text_apart {
            messages = messages.into_iter().flat_map(tools::text_before_calls).collect();
        }
        messages = tools::results_as_user_turns(messages, accepts);
        messages = turns::alternate(messages, continues, accepts);
        if let Some(first) = messages.first_mut().filter(|_| !accepts.tools && !tools.is_empty()) {
            tools::describe(&tools, self.tool_format, first);
        }
        turns::keep_system_shown(&mut messages, accepts);
        if let Some(last) = messages.last_mut().filter(|_| continues) {
            content::append(last, "", CUT);
        }
        messages.iter_mut().for_each(|message| accepts.form.apply(message, self.content_format));
        Conversation { messages, tools, variables, continues }
    }

    /// Returns the position in `prompt` at which the first reply to the user's last message begins, or zero if it is
    /// not found. `replies` is [`Conversation::replies_in_last_turn`].
    pub fn turn_start(&self, prompt: &[u32], replies: usize) -> usize {
        let header = &self.reply_header;
        let mut ends = (header.len()..=prompt.len()).rev().filter(|&end| prompt[..end].ends_with(header));
        if header.is_empty() { 0 } else { ends.nth(replies).unwrap_or(0) }
    }

    /// Finds whether `prompt` has opened or closed the model's reasoning. `quoted` is the text of its last message, in
    /// which markers do not count, unless that message is being continued.
    pub fn thought(&self, tokenizer: &Tokenizer, prompt: &[u32], quoted: &str) -> Thought {
        if let Some(protocol) = self.tool_format.protocol() {
            return protocol.thought_after(tokenizer, prompt, self.reasoning_format);
        }
        let Some(format) = self.reasoning_format else { return Thought::None };
        let markers = [format.open, format.close];
        let is_boundary = |&id: &u32| {
            // Gemma's runs of white space are added tokens too.
            let word = tokenizer.bytes(id).trim_ascii();
            tokenizer.is_added(id) && !word.is_empty() && !format.has_token(word)
        };
        let boundary = prompt.iter().rposition(is_boundary);
        let tail = tokenizer.decode(&prompt[boundary.map_or(0, |index| index + 1)..]);
        // Without a token between the turns, what the user wrote is in the tail too.
        let quote = tail.rsplit_once(quoted.trim()).filter(|_| markers.iter().any(|marker| quoted.contains(marker)));
        format.after(quote.map_or(&tail, |(_, rest)| rest))
    }
}
