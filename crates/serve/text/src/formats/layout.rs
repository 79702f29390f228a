//! What a row of the [table](super::table) says about a format for tool calls.

/// How a format spells a run of calls:
///
/// ```text
/// run  = opener start call (gap call)* end
/// call = before_name namespace NAME id after_name ARGUMENTS after_arguments
/// ```
///
/// White space that two options share ends the piece before them. A grammar's lexer is greedy, and would not go back
/// from an `end` that begins as the `gap` does.
pub(crate) struct Layout {
    /// The markers that announce a run. The first is the one to write.
    pub openers: &'static [&'static str],
    /// If this is set, a run is the whole reply, begins with this character, and is written without an opener.
    pub bare_start: Option<char>,
    /// The white space that the template puts before the first marker of a reply.
    pub lead: &'static str,
    pub start: &'static str,
    pub before_name: &'static str,
    /// A model may leave this out.
    pub namespace: &'static str,
    pub head: Head,
    /// A name ends at these characters, and so cannot have them.
    pub name_ends: &'static str,
    pub id: Option<Id>,
    pub after_name: &'static str,
    pub arguments: ArgumentForm,
    pub after_arguments: &'static str,
    pub gap: &'static str,
    pub end: &'static str,
    /// The parser passes over these markers between calls.
    pub skipped: &'static [&'static str],
    /// After this marker the parser is back in the text.
    pub closer: &'static str,
    /// The token with which the model hands over to the tools, if that is not the end of its turn.
    pub hand_over: Option<&'static str>,
}

/// Where a call has its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Head {
    /// The call is one JSON object.
    InJson,
    /// Mistral's models may write any of their three forms.
    Mistral,
    BeforeArguments,
}

/// The id that a model gives its call. The parser drops it, since a call's id follows from that of its reply.
#[derive(Clone, Copy)]
pub(crate) struct Id {
    pub marker: &'static str,
    pub pattern: &'static str,
    pub min_digits: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum ArgumentForm {
    Json,
    Tags(&'static Tags),
    /// `{key:<|"|>text<|"|>,n:1}`, with sorted keys and without any escapes
    Gemma,
    /// `(key="text", n=1)`
    Python,
}

/// How a format spells one argument in tags: `before_key KEY after_key VALUE after_value`. A string is bare text, and
/// any other value is JSON.
pub(crate) struct Tags {
    pub before_key: &'static str,
    pub after_key: &'static str,
    /// This replaces `after_key` before JSON, in a format that states which values are strings.
    pub after_json_key: Option<&'static str>,
    pub after_value: &'static str,
    /// The parser ends a value at any of these.
    pub value_ends: &'static [&'static str],
}

impl Layout {
    /// Returns the marker at which the parser begins a call, if there is one besides the opener.
    pub fn call_start(&self) -> Option<&'static str> {
        let marker = self.before_name.trim_end_matches('"');
        (self.head == Head::BeforeArguments && !marker.is_empty()).then_some(marker)
    }

    /// Lists texts that have every marker of the format in them.
    pub fn texts(&self) -> impl Iterator<Item = &'static str> {
        let of_arguments = match self.arguments {
            ArgumentForm::Json | ArgumentForm::Python => [""; 3],
            ArgumentForm::Gemma => [GEMMA_QUOTE, "", ""],
            ArgumentForm::Tags(tags) => [tags.before_key, tags.after_key, tags.after_value],
        };
        let own = [self.before_name, self.after_name, self.after_arguments, self.gap, self.end, self.closer];
        let of_mistral: &[&str] = if self.head == Head::Mistral { &[CALL_ID, ARGS] } else { &[] };
        self.openers.iter().chain(of_mistral).copied().chain(own).chain(of_arguments)
    }
}

pub(crate) const CALL_END: &str = "</tool_call>";
pub(crate) const ARGS: &str = "[ARGS]";
pub(crate) const CALL_ID: &str = "[CALL_ID]";
/// Mistral's models know only call ids of this many letters and digits.
pub(crate) const MISTRAL_ID_CHARACTERS: usize = 9;
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";
pub(crate) const GEMMA_CALL_END: &str = "<tool_call|>";
/// A key without quotes is made of these, and of letters and digits.
pub(crate) const BARE_KEY_MARKS: &str = "_-.$@";
