//! Reads decimal numbers exactly, since a float cannot hold a Unix time in nanoseconds.

/// Numbers are counted in billionths.
pub(crate) const ONE: i128 = 1_000_000_000;
/// With this many digits every `u64` fits, and a product with `ONE` does not overflow.
const MAX_DIGITS: i32 = 29;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DecimalMark {
    Point,
    Comma,
}

/// Returns a number in billionths. The other mark, a space or an apostrophe may group its thousands.
pub(crate) fn parse(text: &str, mark: DecimalMark) -> Option<i128> {
    if let Ok(whole) = text.parse::<u64>() {
        return Some(i128::from(whole) * ONE);
    }
    let (decimal, other) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
    let (sign, text) = text.strip_prefix('-').map_or((1, text.strip_prefix('+').unwrap_or(text)), |text| (-1, text));
    let (mantissa, exponent) = match text.split_once(['e', 'E']) {
        Some((mantissa, exponent)) => (mantissa, exponent.parse::<i16>().ok()?),
        None => (text, 0),
    };
    let (whole, fraction) = mantissa.split_once(decimal).unwrap_or((mantissa, ""));
    let is_number = is_digits(fraction) && (is_digits(whole) || is_grouped(whole, other) && exponent == 0);
    if !is_number || whole.is_empty() && fraction.is_empty() {
        return None;
    }
    let digits = whole.bytes().chain(fraction.bytes()).filter(u8::is_ascii_digit).skip_while(|&digit| digit == b'0');
    let count = i32::try_from(digits.clone().count()).ok()?;
    let kept = (count - i32::try_from(fraction.len()).ok()?).checked_add(i32::from(exponent) + 9)?;
    if count == 0 || kept < 0 {
        return Some(0);
    }
    if kept > MAX_DIGITS {
        return None;
    }
    let mut digits = digits.map(|digit| i128::from(digit - b'0')).chain(std::iter::repeat(0));
    let truncated = digits.by_ref().take(kept as usize).fold(0, |value, digit| value * 10 + digit);
    Some(sign * (truncated + i128::from(digits.next() >= Some(5))))
}

pub(crate) fn whole(number: i128) -> Option<i128> {
    let whole = number / ONE;
    (whole * ONE == number).then_some(whole)
}

pub(crate) fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_grouped(whole: &str, mark: char) -> bool {
    let separators = [mark, ' ', '\u{a0}', '\u{202f}', '\u{2009}', '\'', '\u{2019}'];
    let mut groups = whole.split(whole.chars().find(|c| separators.contains(c)).unwrap_or(mark));
    let leads = |group: &str| matches!(group.len(), 1..=3) && is_digits(group) && !group.starts_with('0');
    groups.next().is_some_and(leads) && groups.all(|group| group.len() == 3 && is_digits(group))
}
