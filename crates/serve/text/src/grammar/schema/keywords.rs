//! Reads the values of a JSON schema's keywords, and refuses a malformed one with its path.

use serde_json::Value;

use super::Compiler;
use super::decimal::Decimal;
use super::document::Node;
use super::expand::Kind;
use super::numbers::Bound;
use super::strings::Pattern;

/// How far a `type` keyword admits a kind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Admitted {
    None,
    Integers,
    All,
}

/// Returns the members of a schema's `enum` or `const`.
pub(super) fn members<'a>(keyword: &str, value: Node<'a>) -> &'a [Value] {
    match (keyword, value.0) {
        ("enum", Value::Array(members)) => members,
        (_, constant) => std::slice::from_ref(constant),
    }
}

impl<'a> Compiler<'a, '_, '_> {
    pub(super) fn admitted_by(&self, types: Node<'a>, kind: &Kind) -> Result<Admitted, String> {
        let name = match kind {
            Kind::Null => "null",
            Kind::Bool(_) => "boolean",
            Kind::Number(_) => "number",
            Kind::String(_) => "string",
            Kind::Array(_) => "array",
            Kind::Object(_) => "object",
        };
        self.spend(members("enum", types).len())?;
        members("enum", types).iter().try_fold(Admitted::None, |most, listed| {
            Ok(most.max(match listed.as_str() {
                Some(listed) if listed == name || listed == "any" => Admitted::All,
                Some("integer") if name == "number" => Admitted::Integers,
                Some("null" | "boolean" | "integer" | "number" | "string" | "array" | "object") => Admitted::None,
                _ => return Err(self.refuse(types, &format!("has {listed}, which is not a JSON type"))),
            }))
        })
    }

    pub(super) fn list(&self, value: Node<'a>) -> Result<Vec<Node<'a>>, String> {
        self.spend(value.items().count())?;
        if value.is_array() { Ok(value.items().collect()) } else { Err(self.refuse(value, "must be a list")) }
    }

    /// Reads a list of keys, and charges for looking each up among `known` others.
    pub(super) fn keys(&self, value: Node<'a>, known: usize) -> Result<Vec<&'a str>, String> {
        let keys = self.list(value)?;
        self.spend(keys.len() * (10 + (keys.len() + known) / 4))?;
        keys.into_iter().map(|key| key.0.as_str().ok_or_else(|| self.refuse(key, "must be a string"))).collect()
    }

    pub(super) fn count(&self, value: Node<'a>) -> Result<usize, String> {
        let count = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
        count
            .map(|count| count as usize)
            .ok_or_else(|| self.refuse(value, "must be a whole number that is not negative"))
    }

    pub(super) fn pattern(&self, value: Node<'a>) -> Result<Pattern<'a>, String> {
        value.0.as_str().map(|regex| Pattern::Regex(regex, value)).ok_or_else(|| self.refuse(value, "must be a string"))
    }

    pub(super) fn numbers(&self, members: &'a [Value]) -> Result<Vec<Decimal>, String> {
        let exact = |member| Some(Decimal::exact(Value::as_number(member)?).ok_or(member));
        let problem = "is a number beyond 64 bits, which cannot be read exactly; write it as a string";
        members.iter().filter_map(exact).collect::<Result<_, _>>().map_err(|member| self.refuse(Node(member), problem))
    }

    pub(super) fn divisor(&self, value: Node<'a>) -> Result<Decimal, String> {
        let divisor = self.numbers(std::slice::from_ref(value.0))?.pop().filter(|divisor| *divisor > Decimal::ZERO);
        divisor.ok_or_else(|| self.refuse(value, "must be a number above zero"))
    }

    /// Reads a keyword that bounds numbers. Returns the bound that holds where the keyword `is_met`, or else where it
    /// is broken, and whether that is an upper one.
    pub(super) fn bound(
        &self,
        schema: Node<'a>,
        keyword: &str,
        value: Node<'a>,
        is_met: bool,
    ) -> Result<Option<(bool, Bound)>, String> {
        // In draft 4, the exclusive keywords are flags on the others.
        let (is_max, is_exclusive) = match keyword {
            "minimum" => (false, schema["exclusiveMinimum"] == true),
            "maximum" => (true, schema["exclusiveMaximum"] == true),
            "exclusiveMinimum" | "exclusiveMaximum" if !value.is_boolean() => (keyword == "exclusiveMaximum", true),
            _ => return Ok(None),
        };
        let (is_max, is_exclusive) = (is_max == is_met, is_exclusive == is_met);
        let number = value.as_number().ok_or_else(|| self.refuse(value, "must be a number"))?;
        // A bound that the parser may have rounded moves inwards.
        let inwards = |double: f64| Decimal::shortest(if is_max { double.next_down() } else { double.next_up() });
        let value = Decimal::exact(number).or(number.as_f64().map(inwards));
        Ok(value.map(|value| (is_max, Bound { value, is_exclusive })))
    }
}
