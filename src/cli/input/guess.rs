//! Guesses a column's type from its text: the narrowest that keeps every value as it was written.

use anyhow::{Context, Result};
use arrow::datatypes::{DataType, Field, TimeUnit};
use chrono::Timelike;

use super::column::NULL_WORDS;
use super::dates::{Order, Written};
use super::literal::{Literal, Token};
use super::{Sampled, numbers, quoted};

#[derive(PartialEq)]
pub enum Guess {
    Unknown,
    Boolean,
    Integer,
    /// Past 2^53, where a `float64` would round it.
    LongInteger,
    Float,
    Date,
    Timestamp(TimeUnit),
    ZonedTimestamp(TimeUnit),
    Text,
    /// With the length that all have had, if they have.
    List(Box<Guess>, Option<usize>),
    Struct(Vec<(String, Guess)>),
}

impl Guess {
    /// `None` unless `word` is a Boolean or a number, as a program writes them.
    pub fn of_bare(word: &str) -> Option<Self> {
        let digits = word.strip_prefix('-').unwrap_or(word);
        if word.eq_ignore_ascii_case("true") || word.eq_ignore_ascii_case("false") {
            Some(Self::Boolean)
        } else if digits.bytes().all(|byte| byte.is_ascii_digit()) && !digits.is_empty() {
            // 007 and ids of twenty digits would not come back as they were written.
            Some(match word.parse::<i64>().ok().filter(|value| value.to_string() == word) {
                Some(value) if value.unsigned_abs() > 1 << f64::MANTISSA_DIGITS => Self::LongInteger,
                Some(_) => Self::Integer,
                None => Self::Text,
            })
        } else {
            let overflows = |value: f64| value.is_infinite() && !word.contains(['i', 'I']);
            word.parse().ok().map(|value| if overflows(value) { Self::Text } else { Self::Float })
        }
    }

    pub fn see_cell(&mut self, cell: &str, delimiter: u8) {
        let cell = cell.trim();
        if *self == Self::Text || NULL_WORDS.contains(&cell) {
            return;
        }
        if cell.starts_with(['[', '{']) {
            let mut literal = Literal::new(cell);
            if self.see_literal(&mut literal).and_then(|()| literal.end()).is_err() {
                *self = Self::Text;
            }
            return;
        }
        // Phone numbers have a plus or spaces, and would lose them. Between commas, "1,2" is more likely a list.
        let as_number = || {
            let has_mark = cell.contains(',') || cell.matches('.').count() == 1;
            let is_doubtful = delimiter == b',' && numbers::mark_shown_by(cell) == Some(numbers::Mark::Comma);
            (has_mark && numbers::is_number(cell) && !is_doubtful).then_some(Self::Float)
        };
        let unit = |nanoseconds: u32| {
            if nanoseconds.is_multiple_of(1000) { TimeUnit::Microsecond } else { TimeUnit::Nanosecond }
        };
        let as_date = || match [Order::Dmy, Order::Mdy]
            .into_iter()
            .find_map(|order| Written::parse(cell, Some(order)).ok())?
        {
            Written { time: Some(time), offset: Some(_), .. } => Some(Self::ZonedTimestamp(unit(time.nanosecond()))),
            Written { time: Some(time), .. } => Some(Self::Timestamp(unit(time.nanosecond()))),
            _ => Some(Self::Date),
        };
        let guess =
            if cell.starts_with('+') { as_number() } else { Self::of_bare(cell).or_else(as_date).or_else(as_number) };
        self.widen(guess.unwrap_or(Self::Text));
    }

    pub fn see_literal(&mut self, literal: &mut Literal) -> Result<()> {
        match literal.token()? {
            Token::Null => {}
            Token::String(_) => self.widen(Self::Text),
            Token::Bare(word) => {
                self.widen(Self::of_bare(word).with_context(|| format!("{} is not a value", quoted(word)))?)
            }
            Token::List => {
                let (mut item, width) = match std::mem::replace(self, Self::Text) {
                    Self::Unknown => (Box::new(Self::Unknown), None),
                    Self::List(item, width) => (item, Some(width)),
                    _ => return literal.raw().map(drop),
                };
                let length = Some(literal.list(|value| item.see_literal(value))?);
                *self = Self::List(item, length.filter(|_| width.is_none_or(|width| width == length)));
            }
            Token::Object => {
                let mut fields = match std::mem::replace(self, Self::Text) {
                    Self::Unknown => Vec::new(),
                    Self::Struct(fields) => fields,
                    _ => return literal.raw().map(drop),
                };
                literal.object(|name, value| {
                    let position = fields.iter().position(|(known, _)| known == name).unwrap_or(fields.len());
                    if position == fields.len() {
                        fields.push((name.to_owned(), Self::Unknown));
                    }
                    fields[position].1.see_literal(value)
                })?;
                *self = Self::Struct(fields);
            }
        }
        Ok(())
    }

    fn widen(&mut self, seen: Self) {
        *self = match (&*self, seen) {
            (known, seen) if *known == seen || *known == Self::Unknown => seen,
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => Self::Float,
            (Self::Integer, Self::LongInteger) | (Self::LongInteger, Self::Integer) => Self::LongInteger,
            (Self::Date, Self::Timestamp(unit)) => Self::Timestamp(unit),
            (Self::Timestamp(unit), Self::Date) => Self::Timestamp(*unit),
            (Self::Timestamp(known), Self::Timestamp(unit)) => Self::Timestamp(unit.max(*known)),
            (Self::ZonedTimestamp(known), Self::ZonedTimestamp(unit)) => Self::ZonedTimestamp(unit.max(*known)),
            _ => Self::Text,
        };
    }

    pub fn column(self, name: &str, is_key: bool) -> Sampled {
        let width = if let Self::List(_, width) = self { width } else { None };
        let data_type = match self {
            Self::Boolean => DataType::Boolean,
            Self::Integer | Self::LongInteger => DataType::Int64,
            Self::Unknown | Self::Text => DataType::Utf8,
            // A key such as 1.10 or 2024-12-31 is kept as it is written.
            _ if is_key => DataType::Utf8,
            Self::Float => DataType::Float64,
            Self::Date => DataType::Date32,
            Self::Timestamp(unit) => DataType::Timestamp(unit, None),
            Self::ZonedTimestamp(unit) => DataType::Timestamp(unit, Some("UTC".into())),
            Self::List(item, _) => DataType::List(item.column(Field::LIST_FIELD_DEFAULT_NAME, false).field.into()),
            // Objects that have all been empty say nothing of the fields that later ones will have.
            Self::Struct(fields) if fields.is_empty() => {
                return Sampled { field: lance_arrow::json::json_field(name, true), width };
            }
            Self::Struct(fields) => {
                DataType::Struct(fields.into_iter().map(|(name, guess)| guess.column(&name, false).field).collect())
            }
        };
        Sampled { field: Field::new(name, data_type, true), width }
    }
}
