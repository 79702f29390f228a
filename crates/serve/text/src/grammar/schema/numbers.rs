//! Gathers what a JSON schema demands of a number, and builds the regular expression for the numbers that meet it.

use std::rc::Rc;

use llguidance::derivre::{ExprRef, RegexAst};

use super::decimal::Decimal;
use crate::grammar::regexes::Regexes;

/// Digits are limited to more than a 64-bit integer or a double holds, or a model could go on writing them for ever.
const MAX_DIGITS: usize = 24;
/// A reader rounds a longer fraction to a double, and so might round it onto a bound or onto another number.
const EXACT_DIGITS: usize = 15;
/// The lexer has a state for each remainder, so the multiples of a divisor with more significant digits are listed.
const MAX_DIVISOR: i128 = 1000;
const MAX_DIVISOR_PLACES: usize = 6;
const LISTED_MULTIPLES: i128 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Bound {
    pub value: Decimal,
    pub is_exclusive: bool,
}

impl Bound {
    fn negated(self) -> Self {
        Self { value: self.value.negated(), ..self }
    }

    /// Orders lower bounds by how much they demand.
    fn strictness(&self) -> (Decimal, bool) {
        (self.value, self.is_exclusive)
    }

    fn is_below(self, number: Decimal) -> bool {
        self.strictness() <= (number, false)
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Numbers {
    min: Option<Bound>,
    max: Option<Bound>,
    /// Each divisor comes with whether a number must be a multiple of it, or must not. Integers are multiples of one.
    divisors: Vec<(Decimal, bool)>,
    pub excluded: Vec<Decimal>,
    /// An `enum` or a `const` leaves only these.
    pub members: Option<Rc<[Decimal]>>,
}

fn has_automaton(divisor: Decimal) -> bool {
    divisor.mantissa == 1 || divisor.mantissa <= MAX_DIVISOR && divisor.places() <= MAX_DIVISOR_PLACES
}

impl Numbers {
    pub fn bound(&mut self, is_max: bool, bound: Bound) {
        if is_max {
            self.max = self.max.into_iter().chain([bound]).max_by_key(|bound| bound.negated().strictness());
        } else {
            self.min = self.min.into_iter().chain([bound]).max_by_key(Bound::strictness);
        }
    }

    pub fn divide(&mut self, divisor: Decimal, is_multiple: bool) {
        if !self.divisors.contains(&(divisor, is_multiple)) {
            self.divisors.push((divisor, is_multiple));
        }
    }

    pub fn size(&self) -> usize {
        self.divisors.len() + self.excluded.len()
    }

    fn multiples_of(&self) -> impl Iterator<Item = Decimal> {
        self.divisors.iter().filter(|(_, is_multiple)| *is_multiple).map(|(divisor, _)| *divisor)
    }

    fn admits(&self, number: Decimal) -> bool {
        self.min.is_none_or(|min| min.is_below(number))
            && self.max.is_none_or(|max| max.negated().is_below(number.negated()))
            && self.divisors.iter().all(|&(divisor, is_multiple)| number.is_multiple_of(divisor) == is_multiple)
            && !self.excluded.contains(&number)
    }

    /// Applies the other conditions to the members. Returns whether any number may be left.
    pub fn simplify(&mut self) -> bool {
        if let Some(members) = &self.members {
            let members: Rc<[_]> = members.iter().copied().filter(|&member| self.admits(member)).collect();
            *self = Self { members: Some(Rc::clone(&members)), ..Self::default() };
            return !members.is_empty();
        }
        let is_denied = |&(divisor, is_multiple): &(Decimal, bool)| {
            !is_multiple && self.multiples_of().any(|multiple| multiple.is_multiple_of(divisor))
        };
        let is_ordered =
            |(min, max): (Bound, Bound)| min.is_below(max.value) && max.negated().is_below(min.value.negated());
        self.min.zip(self.max).is_none_or(is_ordered) && !self.divisors.iter().any(is_denied)
    }

    /// Returns the members, or else the multiples nearest to zero if the numbers have a divisor.
    fn listed(&self) -> Option<Vec<Decimal>> {
        if let Some(members) = &self.members {
            return Some(members.to_vec());
        }
        let divisor = self.multiples_of().max()?;
        let [min, max] = [self.min, self.max].map(|bound| bound.map(|bound| bound.value.approximate()));
        let nearest = (0f64.max(min.unwrap_or(0.0)).min(max.unwrap_or(f64::MAX)) / divisor.approximate()) as i64;
        let multiples = (-LISTED_MULTIPLES..=LISTED_MULTIPLES)
            .filter_map(|step| (i128::from(nearest) + step).checked_mul(divisor.mantissa))
            .map(|mantissa| Decimal::new(mantissa, divisor.exponent));
        Some(multiples.filter(|&number| self.admits(number)).collect())
    }

    /// Returns how many numbers there are, or a lower bound where they are thousands.
    pub fn count(&self) -> usize {
        let is_single = self.min.is_some() && self.min == self.max;
        self.listed().map_or(if is_single { 1 } else { usize::MAX }, |listed| listed.len())
    }

    /// Builds the expression. With `is_canonical` each number has one spelling, so items can be compared as texts.
    pub fn regex(&self, regexes: &mut Regexes, is_canonical: bool) -> ExprRef {
        if self.members.is_some() || !self.divisors.iter().all(|&(divisor, _)| has_automaton(divisor)) {
            regexes
                .budget
                .spend(self.members.as_ref().map_or(20_000, |members| members.len()) * (10 + self.size()))
                .ok();
            return regexes.literals(self.listed().into_iter().flatten().map(Decimal::text));
        }
        let is_canonical = is_canonical || !self.excluded.is_empty() || self.divisors.iter().any(|(_, is)| !is);
        let bounds = || [self.min, self.max].into_iter().flatten();
        let is_free = !is_canonical && self.divisors.is_empty() && bounds().all(|bound| bound.value == Decimal::ZERO);
        let mut conditions = vec![self.syntax(regexes, is_free)];
        if is_canonical {
            conditions.push(regexes.parse(r"[0-9]+(\.[0-9]*[1-9])?"));
        }
        for &(divisor, is_multiple) in &self.divisors {
            let multiples = multiples(regexes, divisor);
            conditions.push(if is_multiple { multiples } else { regexes.not(multiples) });
        }
        let zero = |is_exclusive| Bound { value: Decimal::ZERO, is_exclusive };
        let sides = [
            ("", zero(false), self.min, self.max),
            ("-", zero(true), self.max.map(Bound::negated), self.min.map(Bound::negated)),
        ];
        let exponent = regexes.parse(if is_free { "([eE][+-]?[0-9]{1,2})?" } else { "" });
        let mut options = Vec::new();
        for (sign, least, min, max) in sides {
            let min = min.into_iter().chain([least]).max_by_key(Bound::strictness).unwrap_or(least);
            let mut conditions = conditions.clone();
            conditions.extend((min != zero(false)).then(|| above(regexes, min)));
            if let Some(max) = max {
                let beyond = above(regexes, Bound { is_exclusive: !max.is_exclusive, ..max });
                conditions.push(regexes.not(beyond));
            }
            let parts = [regexes.literal(sign), regexes.and(&conditions), exponent];
            options.push(regexes.concat(&parts));
        }
        // A bound may have more digits than the syntax offers.
        options.push(
            regexes.literals(
                bounds()
                    .map(|bound| bound.value)
                    .filter(|&value| self.admits(value) && value.digits().0.len() <= MAX_DIGITS)
                    .map(Decimal::text),
            ),
        );
        let excluded = regexes.literals(self.excluded.iter().map(|number| number.text()));
        let conditions = [regexes.or(&options), regexes.not(excluded)];
        regexes.and(&conditions)
    }

    /// Returns the texts of magnitudes, with few enough digits that every number comes to an end.
    fn syntax(&self, regexes: &mut Regexes, is_free: bool) -> ExprRef {
        // The number that is nearest to zero says how many digits are needed before the point.
        let nearest = [self.min, self.max.map(Bound::negated)].into_iter().flatten().map(|bound| bound.value);
        let needed =
            nearest.chain(self.multiples_of()).filter(|value| value.mantissa > 0).map(|value| value.digits().0.len());
        let whole = format!("0|[1-9][0-9]{{0,{}}}", needed.fold(MAX_DIGITS - 1, usize::max));
        if is_free {
            return regexes.parse(&format!(r"({whole})(\.[0-9]{{1,{MAX_DIGITS}}})?"));
        }
        if self.multiples_of().any(|divisor| divisor.places() == 0) {
            return regexes.parse(&whole);
        }
        let places = [self.min, self.max].into_iter().flatten().map(|bound| bound.value.places());
        let zeros = places.fold(MAX_DIGITS - EXACT_DIGITS, usize::max);
        let mut syntax = format!(r"{whole}|0\.0{{0,{zeros}}}[0-9]{{1,{EXACT_DIGITS}}}");
        for digits in 1..EXACT_DIGITS {
            syntax += &format!(r"|[1-9][0-9]{{{}}}\.[0-9]{{1,{}}}", digits - 1, EXACT_DIGITS - digits);
        }
        regexes.parse(&syntax)
    }
}

/// Among the texts of magnitudes, this matches those that meet a lower bound.
fn above(regexes: &mut Regexes, bound: Bound) -> ExprRef {
    if bound.value < Decimal::ZERO {
        return ExprRef::ANY_BYTE_STRING;
    }
    let (whole, fraction) = bound.value.digits();
    // Each digit adds a choice: a greater digit and then anything, or the same digit and then the later digits.
    let step = |regexes: &mut Regexes, digit: u8, anything: &str, later: ExprRef| {
        let greater = match digit {
            b'9' => ExprRef::NO_MATCH,
            _ => regexes.parse(&format!("[{}-9]{anything}", char::from(digit + 1))),
        };
        let same = regexes.build(RegexAst::Byte(digit));
        let same = regexes.concat(&[same, later]);
        regexes.or(&[greater, same])
    };
    let mut rest = regexes.parse(if bound.is_exclusive { "0*[1-9][0-9]*" } else { "[0-9]*" });
    for digit in fraction.bytes().rev() {
        rest = step(regexes, digit, "[0-9]*", rest);
    }
    let point = regexes.literal(".");
    rest = regexes.concat(&[point, rest]);
    if fraction.is_empty() && !bound.is_exclusive {
        rest = regexes.repeat(rest, 0, Some(1));
    }
    for (left, digit) in whole.bytes().rev().enumerate() {
        rest = step(regexes, digit, &format!(r"[0-9]{{{left}}}(\.[0-9]*)?"), rest);
    }
    let longer = regexes.parse(&format!(r"[0-9]{{{},}}(\.[0-9]*)?", whole.len() + 1));
    regexes.or(&[longer, rest])
}

/// Among the texts of magnitudes with no more places than `divisor` has, this matches its multiples.
fn multiples(regexes: &mut Regexes, divisor: Decimal) -> ExprRef {
    let mut mantissa = divisor.mantissa as u32;
    let mut options = vec![regexes.literal("0")];
    for places in (0..=divisor.places()).rev() {
        let digits = if places == 0 { "[0-9]+".into() } else { format!(r"[0-9]+\.[0-9]{{{places}}}") };
        let mut conditions = vec![regexes.parse(&digits)];
        conditions.extend((mantissa > 1).then(|| regexes.build(RegexAst::MultipleOf(mantissa, places as u32))));
        let parts = [regexes.and(&conditions), regexes.literal(&"0".repeat(divisor.exponent.max(0) as usize))];
        options.push(regexes.concat(&parts));
        // The next text has one place less, and the zero that it leaves out supplies a factor of two and one of five.
        mantissa = [2, 5]
            .into_iter()
            .fold(mantissa, |rest, factor| if rest.is_multiple_of(factor) { rest / factor } else { rest });
    }
    regexes.or(&options)
}
