//! From messages and tools to a prompt. What a template cannot show of tools is written into the messages for it.

mod harmony;

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value, json};

use crate::harmony::{fit_end_tokens, is_in_vocabulary, thought};
use crate::tojson::dumps;
use crate::{ChatTemplate, ReasoningFormat, TemplateError, Thought, Tokenizer, ToolFormat};

/// Mistral's templates refuse any other length.
const MISTRAL_ID_CHARACTERS: usize = 9;
/// Marks the end of a message that is to be continued. Its space shows whether the template trims.
const CUT: &str = "\u{e000}flowrig-cut\u{e000} ";

/// In the form that Transformers gives to templates: `content` is a string, and a call's `arguments` are parsed.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub variables: Map<String, Value>,
    /// The reply goes on from the last message, instead of following it.
    pub continues: bool,
}

/// How one model talks.
pub struct Dialect {
    template: ChatTemplate,
    /// Takes over when there are tools.
    tool_template: Option<ChatTemplate>,
    pub tool_format: ToolFormat,
    pub reasoning_format: Option<ReasoningFormat>,
    /// Of the template, whichever format replies are read in.
    is_harmony: bool,
    /// The special token that the template writes after a reply.
    turn_end: Option<u32>,
    shows_tools: bool,
    shows_calls: bool,
    /// Llama's template refuses a second call in a message, and gpt-oss's leaves it out.
    shows_second_call: bool,
    shows_results: bool,
}

impl Dialect {
    pub fn new(
        source: &str,
        tool_source: Option<&str>,
        tokens: &Map<String, Value>,
        tokenizer: &Tokenizer,
    ) -> Result<Self, TemplateError> {
        let template = ChatTemplate::new(source, tokens)?;
        let tool_template = tool_source.map(|source| ChatTemplate::new(source, tokens)).transpose()?;

        let string = json!({"type": "string", "description": "A key"});
        let parameters = json!({"type": "object", "properties": {"key": string}, "required": ["key"]});
        let tool =
            json!({"type": "function", "function": {"name": "f", "description": "A tool", "parameters": parameters}});
        let call = json!({"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"key": "a"}}});
        let render = |messages: &[&Value], tools: Value| {
            let variables = Map::from_iter([("tools".into(), tools), ("add_generation_prompt".into(), true.into())]);
            tool_template.as_ref().unwrap_or(&template).render(messages.iter().copied().cloned().collect(), variables)
        };
        let question = json!({"role": "user", "content": "Hi"});
        let silent = json!({"role": "assistant", "content": ""});
        let calling = json!({"role": "assistant", "content": "", "tool_calls": [call]});
        let calling_twice = json!({"role": "assistant", "content": "", "tool_calls": [call, call]});
        let result = json!({"role": "tool", "content": "a result", "tool_call_id": "123456789", "name": "f"});
        let shows_tools = render(&[&question], json!([tool])).ok() != render(&[&question], Value::Null).ok();
        let [called, called_twice, uncalled] =
            [calling, calling_twice, silent].map(|turn| render(&[&question, &turn, &result], json!([tool])).ok());
        let shows_calls = called.is_some() && called != uncalled;
        let shows_second_call = called_twice.is_some() && called_twice != called;
        // A template that merely prints any role has not taught its model this one.
        let knows_role = shows_tools || shows_calls || source.contains("\"tool\"") || source.contains("'tool'");
        let shows_results = knows_role && called.or(uncalled).is_some_and(|text| text.contains("a result"));
        let answered = render(&[&question, &json!({"role": "assistant", "content": CUT}), &question], Value::Null);
        let after_reply = answered.as_ref().ok().and_then(|text| Some(text.split_once(CUT.trim_end())?.1.trim_start()));
        let turn_end = after_reply.and_then(|text| tokenizer.encode(text, false).ok()?.first().copied());
        let detected = ToolFormat::detect(tool_source.unwrap_or(source));
        let (tool_format, reasoning_format) = match detected {
            ToolFormat::Harmony if is_in_vocabulary(tokenizer) => (detected, Some(ReasoningFormat::HARMONY)),
            // A model without those tokens was not trained on them.
            ToolFormat::Harmony => (ToolFormat::Hermes, None),
            _ => (detected, ReasoningFormat::detect(source)),
        };
        Ok(Self {
            tool_format,
            reasoning_format,
            is_harmony: detected == ToolFormat::Harmony,
            turn_end: turn_end.filter(|&id| tokenizer.is_special(id)),
            template,
            tool_template,
            shows_tools,
            shows_calls,
            shows_second_call,
            shows_results,
        })
    }

    pub fn shows_tools(&self) -> bool {
        self.shows_tools
    }

    /// Corrects the model's own list by the format and the template. Gemma 2's lacks the end of a turn.
    pub fn fit_end_tokens(&self, tokenizer: &Tokenizer, end_tokens: &mut Vec<u32>) {
        if self.tool_format == ToolFormat::Harmony {
            fit_end_tokens(tokenizer, end_tokens);
        } else if !self.is_harmony {
            end_tokens.extend(self.turn_end.filter(|id| !end_tokens.contains(id)));
        }
    }

    pub fn render(&self, mut conversation: Conversation) -> Result<String, String> {
        if self.is_harmony {
            harmony::fit(&mut conversation);
        }
        let Conversation { mut messages, tools, mut variables, continues } = conversation;
        if self.tool_format.is_mistral() {
            messages.iter_mut().for_each(fit_mistral_ids);
        }
        if !self.shows_calls {
            messages.iter_mut().for_each(|message| self.write_calls(message));
        } else if !self.shows_second_call {
            messages = one_call_a_message(messages);
        }
        if !self.shows_results {
            messages = results_as_user_turns(messages);
        }
        if !self.shows_tools && !tools.is_empty() {
            self.describe(&tools, &mut messages);
        }
        if let Some(last) = messages.last_mut().filter(|_| continues) {
            last["content"] = format!("{}{CUT}", content(last)).into();
        }
        let template = self.tool_template.as_ref().filter(|_| !tools.is_empty()).unwrap_or(&self.template);
        if !tools.is_empty() {
            variables.insert("tools".into(), tools.into());
        }
        variables.entry("add_generation_prompt").or_insert((!continues).into());
        let text = template.render(messages, variables).map_err(|error| error.to_string())?;
        match text.rsplit_once(CUT.trim_end()) {
            _ if !continues => Ok(text),
            Some((start, rest)) => Ok(if rest.starts_with(' ') { start } else { start.trim_end() }.into()),
            None => Err("it leaves out the last message, which therefore cannot be continued".into()),
        }
    }

    /// Whether `prompt` has opened or closed a thought. `quoted` is its last message, unless that is being continued.
    pub fn thought(&self, tokenizer: &Tokenizer, prompt: &[u32], quoted: &str) -> Thought {
        if self.tool_format == ToolFormat::Harmony {
            return thought(tokenizer, prompt, self.reasoning_format);
        }
        let Some(format) = self.reasoning_format else { return Thought::None };
        let markers = [format.open, format.close];
        let is_boundary = |&id: &u32| {
            // Gemma's runs of white space are added tokens too.
            let word = tokenizer.bytes(id).trim_ascii();
            tokenizer.is_added(id) && !word.is_empty() && !markers.iter().any(|marker| marker.as_bytes() == word)
        };
        let boundary = prompt.iter().rposition(is_boundary);
        let tail = tokenizer.decode(&prompt[boundary.map_or(0, |index| index + 1)..]);
        // Without a token between the turns, what the user wrote is in the tail too.
        let quote = tail.rsplit_once(quoted.trim()).filter(|_| markers.iter().any(|marker| quoted.contains(marker)));
        format.after(quote.map_or(&tail, |(_, rest)| rest))
    }

    fn write_calls(&self, message: &mut Value) {
        let Some(Value::Array(calls)) = message.as_object_mut().and_then(|fields| fields.remove("tool_calls")) else {
            return;
        };
        let functions = calls.iter().map(|call| &call["function"]);
        let calls: Vec<_> =
            functions.map(|call| (call["name"].as_str().unwrap_or_default(), &call["arguments"])).collect();
        message["content"] = joined(content(message), "\n", &self.tool_format.write(&calls));
    }

    fn describe(&self, tools: &[Value], messages: &mut [Value]) {
        let list: String = tools.iter().map(|tool| dumps(&tool["function"]) + "\n").collect();
        let example = self.tool_format.write(&[("function_name", &json!({"argument_name": "value"}))]);
        let text = format!("You can call these functions:\n{list}\nTo call one, reply in this form:\n{example}");
        // Adding a system message would displace the template's own, and some templates refuse one.
        if let Some(first) = messages.first_mut() {
            let is_question = first["role"] == "user";
            first["content"] =
                if is_question { joined(&text, "\n\n", content(first)) } else { joined(content(first), "\n\n", &text) };
        }
    }
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn joined(first: &str, gap: &str, second: &str) -> Value {
    [first, if first.is_empty() { "" } else { gap }, second].concat().into()
}

/// Turns that would then come from the user twice in a row become one, since many templates insist on alternation.
fn results_as_user_turns(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut follows_result) = (Vec::<Value>::new(), false);
    for mut message in messages {
        let is_result = message["role"] == "tool";
        if is_result {
            let content = format!("<tool_response>\n{}\n</tool_response>", content(&message));
            message = json!({"role": "user", "content": content});
        }
        follows_result &= message["role"] == "user";
        match turns.last_mut().map(|last| &mut last["content"]) {
            Some(Value::String(text)) if follows_result => text.extend(["\n", content(&message)]),
            _ => turns.push(message),
        }
        follows_result |= is_result;
    }
    turns
}

/// Each is followed by its result, since a template may take a result for that of the latest call.
fn one_call_a_message(messages: Vec<Value>) -> Vec<Value> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).filter(|calls| calls.len() > 1);
        let Some(calls) = calls.map(std::mem::take) else {
            turns.push(message);
            continue;
        };
        let mut places = HashMap::<Value, VecDeque<usize>>::new();
        for (index, call) in calls.iter().enumerate() {
            places.entry(call["id"].clone()).or_default().push_back(index);
        }
        let mut results = vec![Vec::new(); calls.len()];
        for (index, result) in std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool")).enumerate() {
            let place = places.get_mut(&result["tool_call_id"]).and_then(VecDeque::pop_front);
            results[place.unwrap_or(index.min(calls.len() - 1))].push(result);
        }
        for (call, results) in calls.into_iter().zip(results) {
            message["tool_calls"] = vec![call].into();
            turns.push(std::mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
            turns.extend(results);
        }
    }
    turns
}

fn fit_mistral_ids(message: &mut Value) {
    let fit = |id: &mut Value| {
        let ending = id.as_str().unwrap_or_default().chars().rev().filter(char::is_ascii_alphanumeric);
        let reversed: Vec<char> = ending.chain(std::iter::repeat('0')).take(MISTRAL_ID_CHARACTERS).collect();
        *id = reversed.into_iter().rev().collect::<String>().into();
    };
    message.get_mut("tool_call_id").into_iter().for_each(fit);
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter_map(|call| call.get_mut("id")).for_each(fit);
}
