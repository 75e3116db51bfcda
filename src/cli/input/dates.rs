//! Dates and times as people write them.

use anyhow::{Context, Result, bail};
use arrow::array::timezone::Tz;
use chrono::{Datelike, FixedOffset, NaiveDate, NaiveTime, TimeDelta, TimeZone};

use super::quoted;

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Order {
    /// 31/12/2024
    Dmy,
    /// 12/31/2024
    Mdy,
}

const YEAR_FIRST: [&str; 4] = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d"];
const NAMED_MONTH: [&str; 7] =
    ["%d %B %Y", "%d-%B-%Y", "%d/%B/%Y", "%B %d, %Y", "%B %d %Y", "%A, %d %B %Y", "%A, %B %d, %Y"];
const DAY_FIRST: [&str; 3] = ["%d/%m/%Y", "%d-%m-%Y", "%d.%m.%Y"];
const MONTH_FIRST: [&str; 3] = ["%m/%d/%Y", "%m-%d-%Y", "%m.%d.%Y"];
const TIMES: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];

/// A date, and the text after it.
type Dated<'a> = (NaiveDate, &'a str);

fn year_last<'a>(text: &'a str, formats: &[&str]) -> Option<Dated<'a>> {
    // Chrono would read 01/02/24 as a day of the year 24.
    formats
        .iter()
        .find_map(|format| NaiveDate::parse_and_remainder(text, format).ok().filter(|(date, _)| date.year() >= 1000))
}

/// Three numbers at the start of `text`, as in 2024-12-31 or 23:59:00, and the text after them.
///
/// Most files write dates and times so, and chrono's formats take several times as long.
#[inline(always)]
fn triple(text: &str, first_digits: usize, separator: u8) -> Option<([u32; 3], &str)> {
    let (head, rest) = text.split_at_checked(first_digits + 6)?;
    let (first, &[one, a, b, other, c, d]) = head.as_bytes().split_last_chunk()?;
    let number =
        |digits: &[u8]| digits.iter().try_fold(0, |sum, &digit| Some(sum * 10 + char::from(digit).to_digit(10)?));
    (one == separator && other == separator).then_some(([number(first)?, number(&[a, b])?, number(&[c, d])?], rest))
}

fn plain_date(text: &str) -> Option<Dated<'_>> {
    if let Some(([year, month, day], rest)) = triple(text, 4, b'-') {
        return Some((NaiveDate::from_ymd_opt(year as i32, month, day)?, rest));
    }
    match text.bytes().take_while(u8::is_ascii_digit).count() {
        4 => YEAR_FIRST[..3].iter().find_map(|format| NaiveDate::parse_and_remainder(text, format).ok()),
        8 => NaiveDate::parse_and_remainder(text, YEAR_FIRST[3]).ok(),
        _ => year_last(text, &NAMED_MONTH),
    }
}

/// The order that `text` must have, if it is a date in only one of them.
pub fn order_shown_by(text: &str) -> Option<Order> {
    match (year_last(text, &DAY_FIRST), year_last(text, &MONTH_FIRST)) {
        (Some(_), None) => Some(Order::Dmy),
        (None, Some(_)) => Some(Order::Mdy),
        _ => None,
    }
}

fn date(text: &str, order: Option<Order>) -> Result<Dated<'_>> {
    if let Some(dated) = plain_date(text) {
        return Ok(dated);
    }
    let dated = match (order, year_last(text, &DAY_FIRST), year_last(text, &MONTH_FIRST)) {
        // Nobody puts the month first with dots between.
        (None, Some(day_first), _) if text.trim_start_matches(char::is_numeric).starts_with('.') => Some(day_first),
        (None, Some((one, _)), Some((other, _))) if one != other => {
            bail!("{} is either {one} or {other}; say which with --dates dmy or --dates mdy", quoted(text))
        }
        (Some(Order::Dmy), None, Some(_)) | (Some(Order::Mdy), Some(_), None) => {
            bail!("{} has day and month in another order than the file's other dates", quoted(text))
        }
        (Some(Order::Mdy), _, month_first) => month_first,
        (_, day_first, month_first) => day_first.or(month_first),
    };
    dated.with_context(|| format!("{} is not a date with a four-digit year, such as 2024-12-31", quoted(text)))
}

/// The nanoseconds that follow a second, if any do, and the text after them.
#[inline(always)]
fn fraction(text: &str) -> Option<(u32, &str)> {
    let fraction = text.strip_prefix('.').unwrap_or_default();
    match fraction.bytes().take_while(u8::is_ascii_digit).count() {
        0 => Some((0, text)),
        digits @ 1..=9 => {
            Some((fraction[..digits].parse::<u32>().ok()? * 10_u32.pow(9 - digits as u32), &fraction[digits..]))
        }
        _ => None,
    }
}

/// What `timestamp` makes of 2024-12-31, or that with 23:59:00.5 and for a zoned column Z, in a fraction of the time.
#[inline]
pub fn plain_microseconds(text: &str, is_zoned: bool) -> Option<i64> {
    let ([year, month, day], rest) = triple(text, 4, b'-')?;
    let midnight = i64::from(NaiveDate::from_ymd_opt(year as i32, month, day)?.to_epoch_days()) * 86_400;
    if rest.is_empty() && !is_zoned {
        return Some(midnight * 1_000_000);
    }
    let ([hour @ ..24, minute @ ..60, second @ ..60], rest) = triple(rest.strip_prefix(['T', ' '])?, 2, b':')? else {
        return None;
    };
    let (seconds, (nanoseconds, rest)) = (midnight + i64::from(hour * 3600 + minute * 60 + second), fraction(rest)?);
    let is_plain = nanoseconds % 1000 == 0 && if is_zoned { rest == "Z" } else { rest.is_empty() };
    is_plain.then_some(seconds * 1_000_000 + i64::from(nanoseconds / 1000))
}

fn clock(text: &str) -> Option<(NaiveTime, &str)> {
    let has_half_day = text.bytes().any(|byte| byte.eq_ignore_ascii_case(&b'm'));
    if !has_half_day && let Some(([hour, minute, second @ ..60], rest)) = triple(text, 2, b':') {
        let (nanoseconds, rest) = fraction(rest)?;
        return Some((NaiveTime::from_hms_nano_opt(hour, minute, second, nanoseconds)?, rest));
    }
    let formats = if has_half_day { &TIMES[..] } else { &TIMES[2..] };
    formats.iter().find_map(|format| NaiveTime::parse_and_remainder(text, format).ok())
}

pub struct Written {
    pub date: NaiveDate,
    pub time: Option<NaiveTime>,
    pub offset: Option<FixedOffset>,
}

impl Written {
    pub fn parse(text: &str, order: Option<Order>) -> Result<Self> {
        let (date, rest) = date(text, order)?;
        if rest.is_empty() {
            return Ok(Self { date, time: None, offset: None });
        }
        let wrong = || format!("{} is not a date and time, such as 2024-12-31T23:59:00Z", quoted(text));
        let rest = rest.strip_prefix(['T', 't', ' ', ',']).with_context(wrong)?;
        let (time, rest) = clock(rest.trim_start()).with_context(wrong)?;
        let offset = match rest.trim_start() {
            "" => None,
            "Z" | "z" | "UTC" | "GMT" => FixedOffset::east_opt(0),
            hours if hours.len() == 3 => Some(format!("{hours}00").parse().ok().with_context(wrong)?),
            offset => Some(
                Some(offset)
                    .filter(|offset| offset.len() <= 6)
                    .and_then(|offset| offset.parse().ok())
                    .with_context(wrong)?,
            ),
        };
        Ok(Self { date, time: Some(time), offset })
    }
}

/// The time since 1970. A time with no offset is in the column's `zone`.
pub fn timestamp(text: &str, zone: Option<Tz>, order: Option<Order>) -> Result<TimeDelta> {
    let written = Written::parse(text, order)?;
    let local = written.date.and_time(written.time.unwrap_or_default());
    let utc = match (written.offset, zone) {
        (None, None) => local,
        (Some(_), None) => bail!("{} has a time zone, and the column has none", quoted(text)),
        (Some(offset), Some(_)) => local - offset,
        (None, Some(zone)) => {
            let unclear =
                || format!("{} falls where the clocks change in the column's zone; add its offset", quoted(text));
            zone.from_local_datetime(&local).single().with_context(unclear)?.naive_utc()
        }
    };
    let utc = utc.and_utc();
    Ok(TimeDelta::seconds(utc.timestamp()) + TimeDelta::nanoseconds(utc.timestamp_subsec_nanos().into()))
}

/// The time since midnight.
pub fn time_of_day(text: &str) -> Result<TimeDelta> {
    let time = clock(text).filter(|(_, rest)| rest.is_empty());
    Ok(time.with_context(|| format!("{} is not a time, such as 23:59:00", quoted(text)))?.0 - NaiveTime::MIN)
}

/// In seconds, as Arrow prints a duration.
pub fn duration(text: &str) -> Result<TimeDelta> {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let parse = || {
        let seconds = if unsigned == "P0D" { "0" } else { unsigned.strip_prefix("PT")?.strip_suffix('S')? };
        let nanoseconds = super::Spelling::PLAIN.scaled(seconds, 9).ok()?.to_i128()?;
        TimeDelta::new((nanoseconds / 1_000_000_000).try_into().ok()?, (nanoseconds % 1_000_000_000).try_into().ok()?)
    };
    let duration = parse().with_context(|| format!("{} is not a duration, such as PT90.5S", quoted(text)))?;
    Ok(if unsigned == text { duration } else { -duration })
}
