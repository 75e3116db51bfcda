//! The named values of a request, each of which a handler must take or the request is refused.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Failure, Outcome};

/// Holds no nulls, which clients send for what was not set.
#[derive(Default)]
pub(super) struct Options(Map<String, Value>);

impl Options {
    /// A name that comes several times gives a list.
    pub fn of_query(query: &str) -> Self {
        let mut options = Map::new();
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            let value = match options.remove(name.as_ref()) {
                None => value.into(),
                Some(Value::Array(earlier)) => earlier.into_iter().chain([value.into()]).collect(),
                Some(first) => json!([first, value]),
            };
            options.insert(name.into_owned(), value);
        }
        Self(options)
    }

    pub fn of(object: Value) -> Outcome<Self> {
        let mut options = Self::default();
        options.add(object).map(|()| options)
    }

    pub fn add(&mut self, object: Value) -> Outcome<()> {
        let Value::Object(fields) = object else { return Err(Failure::invalid("expected a JSON object")) };
        self.0.extend(fields.into_iter().filter(|(_, value)| !value.is_null()));
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn raw(&mut self, name: &str) -> Option<Value> {
        self.0.remove(name)
    }

    /// A URL holds only text, so text may also be the JSON of the value.
    pub fn take<T: DeserializeOwned>(&mut self, name: &str) -> Outcome<Option<T>> {
        let Some(value) = self.raw(name) else { return Ok(None) };
        let typed = T::deserialize(&value).or_else(|error| value.as_str().map_or(Err(error), serde_json::from_str));
        // The parser's own message would quote the value, which may be a secret.
        typed.map(Some).map_err(|_| Failure::invalid(format!("'{name}' has a value of the wrong type or range")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str) -> Outcome<T> {
        self.take(name)?.ok_or_else(|| Failure::invalid(format!("'{name}' is missing")))
    }

    pub fn flag(&mut self, name: &str) -> Outcome<bool> {
        Ok(self.take(name)?.unwrap_or_default())
    }

    pub fn nested(&mut self, name: &str) -> Outcome<Option<Self>> {
        self.raw(name).map(Self::of).transpose()
    }

    /// Each of a list of objects.
    pub fn each(&mut self, name: &str) -> Outcome<Vec<Self>> {
        self.take::<Vec<Value>>(name)?.unwrap_or_default().into_iter().map(Self::of).collect()
    }

    /// One of the specification's words, which are in snake case or Pascal case. The first is the default.
    pub fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Outcome<T> {
        let Some(given) = self.take::<String>(name)? else { return Ok(choices[0].1) };
        let bare = |word: &str| word.replace('_', "").to_ascii_lowercase();
        choices.iter().find(|(word, _)| bare(word) == bare(&given)).map(|(_, choice)| *choice).ok_or_else(|| {
            let words = Vec::from_iter(choices.iter().map(|(word, _)| *word)).join(", ");
            Failure::invalid(format!("'{name}' is one of {words}, not {given:?}"))
        })
    }

    /// Accepts an option only with the value that says what Pennon does anyway.
    pub fn only(&mut self, name: &str, allowed: impl Into<Value>) -> Outcome<()> {
        let allowed = allowed.into();
        let is_allowed = |given: &Value| *given == allowed || given.is_number() && given.as_f64() == allowed.as_f64();
        match self.raw(name) {
            Some(given) if !is_allowed(&given) => Err(Failure::unsupported(format!("'{name}' other than {allowed}"))),
            _ => Ok(()),
        }
    }

    pub fn finish(&self) -> Outcome<()> {
        self.0.keys().next().map_or(Ok(()), |name| Err(Failure::unsupported(format!("the option '{name}' here"))))
    }

    /// Cuts out the page that `page_token` and `limit` ask for, and gives the next one's token.
    /// `is_past` tells whether an item comes after the one that a token names.
    pub fn page<T>(
        &mut self,
        mut items: Vec<T>,
        token_of: impl Fn(&T) -> String,
        is_past: impl Fn(&T, &str) -> bool,
    ) -> Outcome<(Vec<T>, Option<String>)> {
        if let Some(token) = self.take::<String>("page_token")?.filter(|token| !token.is_empty()) {
            items.retain(|item| is_past(item, &token));
        }
        let limit = self.take("limit")?.unwrap_or(usize::MAX);
        let has_more = items.len() > limit;
        items.truncate(limit);
        let next = items.last().filter(|_| has_more).map(token_of);
        Ok((items, next))
    }

    /// As `page`, for items that have names.
    pub fn page_by_name<T>(&mut self, mut items: Vec<T>, name: fn(&T) -> &str) -> Outcome<(Vec<T>, Option<String>)> {
        items.sort_by(|a, b| name(a).cmp(name(b)));
        self.page(items, |item| name(item).to_owned(), |item, token| name(item) > token)
    }
}
