//! Learns what a chat template accepts, by rendering small conversations and looking for their texts in the result.
//!
//! A template that silently drops a message thus counts as one that refuses it. A conversation's *shape* is written
//! with a letter for each message (see [`messages`]), and a capital means that its text must show in the result.

use std::collections::VecDeque;

use serde_json::{Map, Value, json};

use super::content::ContentFormat;
use super::effort::EFFORTS;
use super::pictures::picture_part;
use super::tools::{complete_calls, stringify_arguments};
use crate::{ChatTemplate, Tokenizer};

pub(super) const ROLES: [&str; 5] = ["user", "assistant", "system", "developer", "tool"];
/// Each of [`ROLES`] has a shape here, and the index of that role's message in it.
const ROLE_SHAPES: [(&str, usize); ROLES.len()] = [("U", 0), ("UAU", 1), ("SU", 0), ("DU", 0), ("UcT", 2)];
/// This is far more than a few short messages need, and keeps a template that never ends from holding up the start.
const PROBE_FUEL: u64 = 200_000;
/// The text for a turn that is added only to keep the roles alternating. Some templates refuse an empty one.
const FILLERS: [&str; 3] = ["", " ", "..."];

/// The form that a template needs each message in, whatever the conversation.
#[derive(Clone, Copy)]
pub(super) struct MessageForm {
    /// This has an entry for each of [`ROLES`].
    content: [ContentFormat; ROLES.len()],
    /// Whether the template refuses an assistant's message without a thought.
    needs_thought: bool,
    /// Whether the template takes a call's arguments only as a string, as DeepSeek-V3's does.
    needs_string_arguments: bool,
}

/// Returns the place of a message's role in [`ROLES`]. An unknown role counts as the user's.
pub(super) fn role_index(message: &Value) -> usize {
    ROLES.iter().position(|role| message["role"] == *role).unwrap_or(0)
}

impl MessageForm {
    pub fn of(&self, message: &Value) -> ContentFormat {
        self.content[role_index(message)]
    }

    /// Gives a message its role's content format, or `format` if that is set.
    pub fn apply(&self, message: &mut Value, format: Option<ContentFormat>) {
        format.unwrap_or(self.of(message)).apply(message);
        if self.needs_string_arguments {
            stringify_arguments(message);
        }
        if self.needs_thought && message["role"] == "assistant" && message["reasoning_content"].is_null() {
            message["reasoning_content"] = "".into();
        }
    }
}

/// What probing found. Unless it says otherwise, a flag is true if the template renders all of such a conversation.
pub(super) struct Accepts {
    pub form: MessageForm,
    /// The first of [`FILLERS`] that the template takes as a turn's text.
    pub filler: &'static str,
    /// The values of `reasoning_effort` that the template does not refuse, from the least to the most.
    pub efforts: Vec<&'static str>,

    pub system: bool,
    /// Mistral Nemo's template shows the system message only if the last message is the user's.
    pub system_without_last_user: bool,
    pub second_system: bool,
    pub late_system: bool,
    pub developer: bool,
    pub later_developer: bool,

    pub no_user: bool,
    pub assistant_first: bool,
    pub two_users: bool,
    /// This is indexed by whether the earlier message has calls, and then by whether the later one has.
    pub two_assistants: [[bool; 2]; 2],
    pub user_after_result: bool,
    /// Whether the turns up to a result keep their tokens when a user turn follows. Qwen's lose their thoughts.
    pub keeps_prefix_after_result: bool,

    pub tools: bool,
    pub tool_without_details: bool,
    pub default_of_any_type: bool,
    pub calls: bool,
    /// Llama's template refuses a second call in a message, and gpt-oss's leaves it out.
    pub second_call: bool,
    pub text_beside_call: bool,
    /// Whether text beside a call is shown only after the results, but in its place if it is a message of its own.
    pub needs_text_apart: bool,
    pub any_call_id: bool,
    pub call_without_details: bool,
    pub string_arguments: bool,
    pub list_arguments: bool,
    pub results: bool,
    pub result_without_call: bool,

    /// Whether an earlier thought is read from `thinking`, and not from `reasoning` or `reasoning_content`.
    pub only_thinking_field: bool,
    pub thought_beside_text: bool,
    /// Whether thinking is turned on and off by the variable `thinking`, and not by `enable_thinking`.
    pub only_thinking_switch: bool,
}

/// Renders probe conversations with one template, either with tools or without.
pub(super) struct Prober<'a> {
    template: &'a ChatTemplate,
    /// This is null for a conversation without tools.
    tools: Value,
    form: MessageForm,
    /// Whether calls and results get the details that a request may leave out, such as a result's name.
    completes_calls: bool,
}

impl<'a> Prober<'a> {
    pub fn new(template: &'a ChatTemplate, has_tools: bool) -> Self {
        let tools = if has_tools { tools_with(json!({"type": "string", "description": "A key"})) } else { Value::Null };
        let form = MessageForm {
            content: [ContentFormat::String; ROLES.len()],
            needs_thought: false,
            needs_string_arguments: false,
        };
        let mut prober = Self { template, tools, form, completes_calls: true };
        // The user's format is found first, since it is the best default for the other roles until they are probed.
        let user = prober.content_format("U", 0).unwrap_or(ContentFormat::String);
        prober.form.content.fill(if user == ContentFormat::Either { ContentFormat::String } else { user });
        prober.form.content[0] = user;
        if prober.render_shape("UAU").is_none() {
            prober.form.needs_thought = true;
            prober.form.needs_thought = prober.render_shape("UAU").is_some();
        }
        if prober.render_shape("Uct").is_none() {
            prober.form.needs_string_arguments = true;
            prober.form.needs_string_arguments = prober.render_shape("Uct").is_some();
        }
        for (role, (shape, index)) in ROLE_SHAPES.into_iter().enumerate().skip(1) {
            prober.form.content[role] = prober.content_format(shape, index).unwrap_or(prober.form.content[role]);
        }
        prober.completes_calls = prober.shows_calls() && !prober.renders_call_without_details();
        prober
    }

    /// Finds the forms in which the message at `index` of `shape` is shown.
    fn content_format(&self, shape: &str, index: usize) -> Option<ContentFormat> {
        let shows = |content: Value, texts: &[&str]| {
            let mut messages = self.formatted(messages(shape));
            messages[index]["content"] = content;
            // A template that expects a string prints a list as it is, with the fields of its parts.
            let rendered = self.render_with(messages, &self.tools).filter(|text| !text.contains("probefield"));
            rendered.is_some_and(|rendered| texts.iter().all(|text| rendered.to_lowercase().contains(text)))
        };
        let texts = ["probefirst", "probesecond"];
        let parts = texts.map(|text| json!({"type": "text", "text": text, "probefield": true}));
        match (shows(texts[0].into(), &texts[..1]), shows(json!(parts), &texts)) {
            (true, true) => Some(ContentFormat::Either),
            (true, false) => Some(ContentFormat::String),
            (false, true) => Some(ContentFormat::Parts),
            (false, false) => shows(json!(parts[..1]), &texts[..1]).then_some(ContentFormat::OnePart),
        }
    }

    /// Renders a message with a picture between two texts, for each of [`ROLES`]. Both texts must be shown.
    pub fn pictures(&self, texts: [&str; 2]) -> [Option<String>; ROLES.len()] {
        ROLE_SHAPES.map(|(shape, index)| {
            let [first, second] = texts.map(|text| json!({"type": "text", "text": text}));
            let mut messages = self.formatted(messages(shape));
            messages[index]["content"] = json!([first, picture_part(), second]);
            self.render_with(messages, &self.tools).filter(|rendered| texts.iter().all(|text| rendered.contains(text)))
        })
    }

    pub fn accepts(&self, source: &str) -> Accepts {
        // A template that shows only some turns by design, as a classifier's may, gets the turns as they are.
        let is_chat = self.shows("UAU");
        let all = |shapes: &[&str]| !is_chat || shapes.iter().all(|shape| self.shows(shape));
        let (tools, calls) = (self.shows_tools(), self.shows_calls());
        // A template that merely prints any role has not taught its model this one.
        let knows_results = tools || calls || source.contains("\"tool\"") || source.contains("'tool'");
        let results = knows_results && self.shows(if calls { "ucT" } else { "uaT" });
        let developer = source.contains("developer") && all(&["DU"]);
        let with_results = |shapes: &[&str]| !(calls && results) || all(shapes);
        let second_call = self.shows_second_call();
        let filler = self.filler();
        let user_after_result = with_results(&["UctU", "UctUAU"]);
        let arguments = |arguments: Value| {
            self.shows_edited("Uct", "probecut", |call| call["tool_calls"][0]["function"]["arguments"] = arguments)
        };
        let thought =
            |field: &str| self.shows_edited("Uct", "probethought", |call| call[field] = "probethought".into());
        let tool = |tools: Value| self.render_with(self.formatted(messages("U")), &tools).is_some();
        let system_without_last_user = all(&["SUa"]);
        Accepts {
            form: self.form,
            filler,
            efforts: EFFORTS.into_iter().filter(|effort| self.renders_effort(effort)).collect(),
            system: all(&["SU", "SUAU"]),
            system_without_last_user,
            second_system: all(&["SSU"]),
            late_system: all(&["US", "SUS", "USU", "SUASU", "UASAU"]) && with_results(&["SUctS"]),
            developer,
            later_developer: developer && all(&["SDU", "DDU", "UD", "SUADU"]),
            no_user: all(&["S"]),
            assistant_first: all(&["AU"]) && (all(&["SAU"]) || !all(&["SU"])),
            two_users: all(&["UU", "UAUU"]),
            two_assistants: [
                [all(&["UAAU"]), if calls { with_results(&["UActAU"]) } else { all(&["UAAU"]) }],
                [
                    if calls { with_results(&["UcAT", "UcAtAU"]) } else { all(&["UAAU"]) },
                    if calls { second_call && with_results(&["UccTT"]) } else { all(&["UAAU"]) },
                ],
            ],
            user_after_result,
            keeps_prefix_after_result: (system_without_last_user || !all(&["SU"]))
                && self.keeps_prefix_after_result((!user_after_result).then_some(filler)),
            tools,
            tool_without_details: tool(json!([{"type": "function", "function": {"name": "f"}}])),
            default_of_any_type: tool(tools_with(
                json!({"type": "integer", "enum": [1], "default": 1, "description": "A"}),
            )) && tool(tools_with(
                json!({"type": "string", "enum": ["a"], "default": null, "description": "A"}),
            )),
            calls,
            second_call,
            text_beside_call: !calls
                || self.shows_edited("Uct", "probetext", |call| call["content"] = "probetext".into()),
            needs_text_apart: self.needs_text_apart().unwrap_or(false),
            any_call_id: !calls || self.renders_any_call_id(),
            call_without_details: !self.completes_calls,
            string_arguments: arguments("{\"key\": \"probecut".into()),
            list_arguments: arguments(json!(["probecut"])),
            results,
            result_without_call: all(&["UT", "UATAU"]),
            only_thinking_field: !thought("reasoning") && !thought("reasoning_content") && thought("thinking"),
            only_thinking_switch: self.is_switched_by("thinking") && !self.is_switched_by("enable_thinking"),
            thought_beside_text: self.shows_edited("Uct", "probethought", |call| {
                (call["thinking"], call["content"]) = ("probethought".into(), "Wait.".into());
            }),
        }
    }

    /// Renders the conversation of a shape, as [`messages`] spells it.
    pub fn render_shape(&self, shape: &str) -> Option<String> {
        self.render(messages(shape))
    }

    /// Returns the tokens that follow a user's text both before an earlier reply and before the one that is awaited.
    pub fn reply_header(&self, tokenizer: &Tokenizer) -> Option<Vec<u32>> {
        let after_user = |shape| tokenizer.encode(self.render_shape(shape)?.split_once(&text_at(0))?.1, false).ok();
        let (mut header, awaited) = (after_user("UAU")?, after_user("U")?);
        let shared = header.iter().zip(&awaited).take_while(|(a, b)| a == b).count();
        // The last of several tokens is usually white space, which may merge with the reply's text.
        header.truncate(if shared > 1 { shared - 1 } else { shared });
        Some(header)
    }

    fn formatted(&self, mut messages: Vec<Value>) -> Vec<Value> {
        if self.completes_calls {
            complete_calls(&mut messages);
        }
        messages.iter_mut().for_each(|message| self.form.apply(message, None));
        messages
    }

    fn render(&self, messages: Vec<Value>) -> Option<String> {
        self.render_with(self.formatted(messages), &self.tools)
    }

    fn render_with(&self, messages: Vec<Value>, tools: &Value) -> Option<String> {
        self.render_with_variables(messages, Map::from_iter([("tools".into(), tools.clone())]))
    }

    fn render_with_variables(&self, messages: Vec<Value>, mut variables: Map<String, Value>) -> Option<String> {
        variables.insert("add_generation_prompt".into(), true.into());
        self.template.render_with_fuel(messages, variables, &mut { PROBE_FUEL }).ok()
    }

    /// Whether the template renders a shape, and shows the text of each message whose letter is a capital.
    fn shows(&self, shape: &str) -> bool {
        let mut wanted = shape.char_indices().filter(|(_, letter)| letter.is_uppercase());
        let rendered = self.render_shape(shape).map(|text| text.to_lowercase());
        rendered.is_some_and(|rendered| wanted.all(|(index, _)| rendered.contains(&text_at(index))))
    }

    /// Whether `text` is shown after `edit` has changed the second message of a shape.
    fn shows_edited(&self, shape: &str, text: &str, edit: impl FnOnce(&mut Value)) -> bool {
        let mut messages = messages(shape);
        edit(&mut messages[1]);
        self.render(messages).is_some_and(|rendered| rendered.contains(text))
    }

    fn shows_tools(&self) -> bool {
        let render = |tools: &Value| self.render_with(self.formatted(messages("U")), tools);
        render(&tools_with(json!({"type": "string", "description": "A key"}))) != render(&Value::Null)
    }

    fn shows_calls(&self) -> bool {
        let mut other = messages("Uct");
        // The result stays the same, so that only the call can make a difference.
        complete_calls(&mut other);
        let same = self.render(other.clone());
        other[1]["tool_calls"][0] = call("otherid00", "g", "b");
        same.is_some() && same != self.render(other)
    }

    fn shows_second_call(&self) -> bool {
        let mut twice = messages("Uct");
        twice[1]["tool_calls"] = json!([twice[1]["tool_calls"][0], call("otherid00", "f", "b")]);
        self.render(twice).is_some_and(|rendered| Some(rendered) != self.render_shape("Uct"))
    }

    fn needs_text_apart(&self) -> Option<bool> {
        let (mut apart, text) = (messages("UAcT"), text_at(1));
        let split = self.render(apart.clone())?;
        apart.remove(1);
        let without = self.render(apart.clone())?;
        apart[1]["content"] = text.as_str().into();
        let joined = self.render(apart)?;
        Some(joined.find(&text)? > joined.find(&text_at(3))? && split.replace(&text, "") == without)
    }

    fn renders_effort(&self, effort: &str) -> bool {
        let variables = Map::from_iter([
            ("tools".into(), self.tools.clone()),
            ("reasoning_effort".into(), effort.into()),
            ("enable_thinking".into(), (effort != "none").into()),
        ]);
        self.render_with_variables(self.formatted(messages("U")), variables).is_some()
    }

    fn is_switched_by(&self, variable: &str) -> bool {
        let [on, off] = [true, false].map(|is_on| {
            let variables = Map::from_iter([("tools".into(), self.tools.clone()), (variable.into(), is_on.into())]);
            self.render_with_variables(self.formatted(messages("U")), variables)
        });
        on != off
    }

    fn renders_any_call_id(&self) -> bool {
        let (mut messages, id) = (messages("Uct"), "call_0123456789abcdef");
        (messages[1]["tool_calls"][0]["id"], messages[2]["tool_call_id"]) = (id.into(), id.into());
        self.render(messages).is_some()
    }

    fn renders_call_without_details(&self) -> bool {
        let call = json!({"function": {"name": "f", "arguments": {}}});
        let mut messages = messages("U");
        messages.push(json!({"role": "assistant", "content": "", "tool_calls": [call]}));
        messages.push(json!({"role": "tool", "content": "A result"}));
        messages.iter_mut().for_each(|message| self.form.apply(message, None));
        self.render_with(messages, &self.tools).is_some()
    }

    fn filler(&self) -> &'static str {
        let is_accepted = |filler: &&str| {
            let mut messages = messages("UAU");
            messages[..2].iter_mut().for_each(|message| message["content"] = (*filler).into());
            self.render(messages).is_some()
        };
        FILLERS.into_iter().find(is_accepted).unwrap_or_default()
    }

    /// `filler` is the text of a reply between the result and the user's turn, if the template needs one.
    fn keeps_prefix_after_result(&self, filler: Option<&str>) -> bool {
        let mut messages = messages("SUcTU");
        for field in ["reasoning", "reasoning_content", "thinking"] {
            messages[2][field] = "A thought".into();
        }
        let before = self.render(messages[..4].to_vec());
        messages.splice(4..4, filler.map(|text| json!({"role": "assistant", "content": text})));
        let prefix = |text: String| Some(text.split_once(&text_at(3))?.0.to_owned());
        before.and_then(prefix) == self.render(messages).and_then(prefix)
    }
}

/// Builds a conversation from one letter for each message: `s`ystem, `d`eveloper, `u`ser, `a`ssistant, an assistant's
/// `c`all, or a `t`ool's result for the oldest open call.
fn messages(shape: &str) -> Vec<Value> {
    let mut open_calls = VecDeque::new();
    let message = |(index, letter): (usize, char)| {
        let (id, text) = (format!("call{index:05}"), text_at(index));
        match letter.to_ascii_lowercase() {
            's' => json!({"role": "system", "content": text}),
            'd' => json!({"role": "developer", "content": text}),
            'u' => json!({"role": "user", "content": text}),
            'a' => json!({"role": "assistant", "content": text}),
            'c' => {
                open_calls.push_back(id.clone());
                json!({"role": "assistant", "content": "", "tool_calls": [call(&id, "f", "a")]})
            }
            _ => {
                json!({"role": "tool", "content": text, "tool_call_id": open_calls.pop_front().unwrap_or(id)})
            }
        }
    };
    shape.char_indices().map(message).collect()
}

/// Returns the text of the message at this index of a shape.
pub(super) fn text_at(index: usize) -> String {
    format!("probe{index}text")
}

fn call(id: &str, name: &str, value: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": {"key": value}}})
}

/// Returns a list of one tool, whose one parameter has this schema.
fn tools_with(schema: Value) -> Value {
    let parameters = json!({"type": "object", "properties": {"key": schema}, "required": ["key"]});
    json!([{"type": "function", "function": {"name": "f", "description": "A tool", "parameters": parameters}}])
}
