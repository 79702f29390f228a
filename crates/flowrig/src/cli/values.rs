//! Parses the values of flags, such as numbers with units or limits.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde_json::{Map, Value};

/// Parses a number with an optional unit. As in vLLM, `k`, `m` and `g` are powers of 1000, and `K`, `M` and `G` of
/// 1024.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale: f64 = match unit {
        "" | "B" => 1.0,
        "k" | "kB" | "KB" => 1e3,
        "m" | "MB" => 1e6,
        "g" | "GB" => 1e9,
        "K" | "KiB" => 1024.0,
        "M" | "MiB" => 1024.0 * 1024.0,
        "G" | "GiB" => 1024.0 * 1024.0 * 1024.0,
        _ => f64::NAN,
    };
    match number.trim().parse::<f64>().map(|number| number * scale) {
        Ok(size) if size >= 1.0 && (scale > 1.0 || size.fract() == 0.0) => Ok(size.round() as usize),
        _ => Err("expected a whole number above 0, or one with a unit such as k, M or GiB".into()),
    }
}

pub fn count_up_to(max: usize) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| {
        parse_size(text).and_then(|count| if count <= max { Ok(count) } else { Err(format!("the most is {max}")) })
    }
}

pub fn number_within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
    }
}

pub fn parse_gibibytes(text: &str) -> Result<usize, &'static str> {
    let size = text.trim().parse().ok().filter(|size: &f64| *size >= 0.0);
    size.map(|size| (size * f64::from(1 << 30)) as usize).ok_or("expected a number of GiB")
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("expected a number of seconds")
}

pub fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let time = parse_seconds(text).ok().filter(|time| !time.is_zero() && time.as_secs() <= 86_400);
    time.ok_or("expected a number of seconds above 0, and at most 86400")
}

pub fn parse_milliseconds(text: &str) -> Result<Duration, &'static str> {
    let time = parse_seconds(text).ok().map(|time| time / 1000);
    time.filter(|time| !time.is_zero()).ok_or("expected a number of milliseconds above 0")
}

pub fn parse_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object ({error})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        for (text, size) in [("512", 512), ("25.6k", 25_600), ("2K", 2048), ("1.5 GiB", 3 << 29), ("3MB", 3_000_000)] {
            assert_eq!(parse_size(text), Ok(size));
        }
        for text in ["", "0", "-1", "1.5", "4 gallons", "inf", "G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
