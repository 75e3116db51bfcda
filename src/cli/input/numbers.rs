//! Numbers and Booleans as people write them.

use std::borrow::Cow;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use arrow::datatypes::i256;

use super::{Spelling, quoted};

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Mark {
    /// 1,234.5
    Point,
    /// 1.234,5
    Comma,
}

/// `text` with a point for `mark` and no grouping, if it is a number that way.
fn reading(text: &str, mark: Mark) -> Option<String> {
    let (mark, other) = if mark == Mark::Point { ('.', ',') } else { (',', '.') };
    let unsigned = text.strip_prefix(['-', '−', '+']).unwrap_or(text);
    let sign = if text.starts_with(['-', '−']) { "-" } else { "" };
    let (digits, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) = digits.split_once(mark).map_or((digits, None), |(whole, fraction)| (whole, Some(fraction)));
    let groups: Vec<_> = whole.split([other, ' ', '\u{a0}', '\u{202f}', '\'', '’']).collect();
    let grouped = (1..=3).contains(&groups[0].len())
        && !whole.starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3);
    let plain = format!(
        "{sign}{}{}{exponent}",
        groups.concat(),
        fraction.map(|digits| format!(".{digits}")).unwrap_or_default()
    );
    let starts_as_number = digits.starts_with(|first: char| first.is_ascii_digit() || first == mark);
    (starts_as_number && (groups.len() == 1 || grouped) && plain.parse::<f64>().is_ok()).then_some(plain)
}

/// The mark that `text` must have, if it is a number with only one of them.
pub fn mark_shown_by(text: &str) -> Option<Mark> {
    match (reading(text, Mark::Point), reading(text, Mark::Comma)) {
        (Some(_), None) => Some(Mark::Point),
        (None, Some(_)) => Some(Mark::Comma),
        _ => None,
    }
}

pub fn is_number(text: &str) -> bool {
    reading(text, Mark::Point).or_else(|| reading(text, Mark::Comma)).is_some()
}

/// Every whole number below this is a float.
const EXACT_BELOW: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// A few digits with a point. They and the power of ten are exact as floats, so the one division rounds correctly.
#[inline(always)]
fn short_float(text: &str) -> Option<f64> {
    const POWERS: [f64; 12] = [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11];
    let (sign, unsigned) = text.strip_prefix('-').map_or((1.0, text), |unsigned| (-1.0, unsigned));
    if !(2..=POWERS.len()).contains(&unsigned.len()) {
        return None;
    }
    let (mut digits, mut places) = (0, None);
    for (at, byte) in unsigned.bytes().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + i64::from(byte - b'0'),
            b'.' if places.is_none() => places = Some(unsigned.len() - at - 1),
            _ => return None,
        }
    }
    Some(sign * digits as f64 / POWERS[places.unwrap_or(0)])
}

impl Spelling {
    /// For what programs write, such as the numbers in JSON.
    pub(super) const PLAIN: Self = Self { decimal: Some(Mark::Point), dates: None, doubt_points: false };

    fn trusts_points(self) -> bool {
        self.decimal.map_or(!self.doubt_points, |mark| mark == Mark::Point)
    }

    /// `text` as Rust reads numbers.
    fn plain(self, text: &str) -> Result<Cow<'_, str>> {
        if (self.trusts_points() || !text.contains('.')) && text.parse::<f64>().is_ok() {
            return Ok(text.into());
        }
        let plain = match (self.decimal, reading(text, Mark::Point), reading(text, Mark::Comma)) {
            (None, Some(point), Some(comma)) if point != comma => {
                bail!(
                    "{} is either {point} or {comma}; say which with --decimal point or --decimal comma",
                    quoted(text)
                )
            }
            (Some(Mark::Point), None, Some(_)) | (Some(Mark::Comma), Some(_), None) => {
                bail!("{} has another decimal mark than the file's other numbers", quoted(text))
            }
            (Some(Mark::Comma), _, comma) => comma,
            (_, point, comma) => point.or(comma),
        };
        Ok(plain.with_context(|| format!("{} is not a number", quoted(text)))?.into())
    }

    /// The value, if `text` needs no more than Rust's own parser.
    #[inline]
    pub(super) fn plain_float(self, text: &str) -> Option<f64> {
        short_float(text)
            .or_else(|| text.parse().ok())
            .filter(|value: &f64| value.abs() < EXACT_BELOW && self.trusts_points())
    }

    pub(super) fn float(self, text: &str) -> Result<f64> {
        let plain = self.plain(text)?;
        let value: f64 = plain.parse()?;
        ensure!(!value.is_infinite() || text.contains(['i', 'I']), "{} is too large for a float", quoted(text));
        let (whole, fraction) = plain.split_once('.').unwrap_or((&plain, ""));
        let digits = whole.trim_start_matches(['+', '-', '0']);
        let is_whole = digits.bytes().all(|byte| byte.is_ascii_digit()) && fraction.bytes().all(|byte| byte == b'0');
        // Programs print a large float in full, or by its shortest digits and then zeros. Other digits are an id's.
        if is_whole && value.abs() >= EXACT_BELOW {
            let is_kept = digits == format!("{:.0}", value.abs()) || digits == value.abs().to_string();
            ensure!(is_kept, "{} would be rounded to {value:.0} in a column of floats", quoted(text));
        }
        Ok(value)
    }

    pub(super) fn integer<T: FromStr + TryFrom<i128>>(self, text: &str) -> Result<T> {
        if let Ok(value) = text.parse() {
            return Ok(value);
        }
        let value = self.scaled(text, 0)?.to_i128().and_then(|value| value.try_into().ok());
        value.with_context(|| format!("{} is out of the column's range", quoted(text)))
    }

    /// The number times ten to the power of `scale`, if that is whole.
    pub(super) fn scaled(self, text: &str, scale: usize) -> Result<i256> {
        let plain = self.plain(text)?;
        // A spreadsheet that shows a long id as 1.23457E+15 also saves it so.
        ensure!(
            !plain.contains(['e', 'E']),
            "{} has an exponent, so it may have lost digits; write them all",
            quoted(text)
        );
        let (whole, fraction) = plain.split_once('.').unwrap_or((&plain, ""));
        let fraction = fraction.trim_end_matches('0');
        match scale {
            _ if fraction.len() <= scale => {}
            0 => bail!("{} is not a whole number", quoted(text)),
            _ => bail!("{} has more than the column's {scale} decimal places", quoted(text)),
        }
        let digits = format!("{whole}{fraction:0<scale$}");
        i256::from_string(&digits).with_context(|| format!("{} is out of the column's range", quoted(text)))
    }
}

pub fn boolean(text: &str) -> Result<bool> {
    let among = |words: [&str; 5]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let value = among(["true", "t", "yes", "y", "1"]);
    ensure!(value || among(["false", "f", "no", "n", "0"]), "{} is not true or false", quoted(text));
    Ok(value)
}
