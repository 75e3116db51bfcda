//! Lance's tokenizers, chosen by a column's options.

use std::sync::Arc;

use lance_index::scalar::InvertedIndexParams;
use lance_index::scalar::inverted::tokenizer::document_tokenizer::LanceTokenizer;
use parking_lot::RwLock;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::schema::TextOptions;

/// Lance's others load a model from a folder that the tokenizer's name picks.
const TOKENIZERS: [&str; 7] = ["simple", "whitespace", "raw", "ngram", "icu", "icu/split", "code"];
/// Every character starts an n-gram of each length, so this bounds the index's size for a given text.
const MAX_NGRAM_LENGTH: u32 = 32;
/// How many sets of options keep their analyzer between searches.
const REMEMBERED: usize = 64;

pub struct Analyzer {
    options: TextOptions,
    params: InvertedIndexParams,
    chain: Box<dyn LanceTokenizer>,
}

impl Analyzer {
    /// Fails with the reason if the options cannot be used.
    pub fn of(options: &TextOptions) -> Result<Arc<Self>> {
        // Building one takes longer than a whole search.
        static BUILT: RwLock<Vec<(TextOptions, Arc<Analyzer>)>> = RwLock::new(Vec::new());
        if let Some((_, analyzer)) = BUILT.read().iter().find(|(known, _)| known == options) {
            return Ok(analyzer.clone());
        }
        let params = params_of(options)?;
        let analyzer =
            Arc::new(Self { options: spelled_out(&params), chain: params.build().map_err(refused)?, params });
        let mut built = BUILT.write();
        built.truncate(REMEMBERED - 1);
        built.insert(0, (options.clone(), analyzer.clone()));
        Ok(analyzer)
    }

    /// What a stored index records.
    pub fn params(&self) -> &InvertedIndexParams {
        &self.params
    }

    /// Whether an index made with `stored`, which come from [`options_in`], holds this analyzer's terms.
    pub fn agrees_with(&self, stored: &TextOptions) -> bool {
        self.options == *stored
    }

    pub(super) fn base_tokenizer(&self) -> &str {
        self.options.base_tokenizer.as_deref().unwrap_or_default()
    }

    pub(super) fn chain(&self) -> Box<dyn LanceTokenizer> {
        self.chain.clone()
    }
}

/// The options, with none left unset, that give an index exactly these parameters, if any do.
pub fn options_in(params: &InvertedIndexParams) -> Option<TextOptions> {
    let options = spelled_out(params);
    // Lance leaves the kind of document unset in some indexes, which also means plain text.
    let stored = match serde_json::to_value(params).ok()?["lance_tokenizer"] {
        Value::Null => params.clone().lance_tokenizer("text".into()),
        _ => params.clone(),
    };
    (params_of(&options).ok()? == stored).then_some(options)
}

/// The two types name their fields alike, so one is read from the other's JSON.
fn spelled_out(params: &InvertedIndexParams) -> TextOptions {
    let options: TextOptions = serde_json::from_value(set_fields(params)).unwrap_or_default();
    TextOptions { max_token_length: Some(options.max_token_length.unwrap_or(0)), ..options }
}

fn params_of(options: &TextOptions) -> Result<InvertedIndexParams> {
    let base = options.base_tokenizer.as_deref().unwrap_or("simple");
    if !TOKENIZERS.contains(&base) {
        return Err(Error::Invalid(format!("there is no tokenizer '{base:.200}'; use {}", TOKENIZERS.join(", "))));
    }
    if options.max_ngram_length.is_some_and(|length| length > MAX_NGRAM_LENGTH) {
        return Err(Error::Invalid(format!("max_ngram_length is at most {MAX_NGRAM_LENGTH}")));
    }
    let mut fields = set_fields(options);
    fields["lance_tokenizer"] = "text".into();
    // N-grams all have position 0.
    fields["with_position"] = options.with_position.unwrap_or(base != "ngram").into();
    if options.max_token_length == Some(0) {
        fields["max_token_length"] = Value::Null;
    }
    if options.custom_stop_words.is_empty() {
        fields["custom_stop_words"] = Value::Null;
    }
    if let Some(language) = &options.language {
        let mut language = language.to_ascii_lowercase();
        language.get_mut(..1).map(str::make_ascii_uppercase);
        fields["language"] = language.into();
    }
    serde_json::from_value(fields).map_err(|error| Error::Invalid(format!("the language is not supported: {error}")))
}

fn set_fields(value: &impl serde::Serialize) -> Value {
    let mut fields = serde_json::to_value(value).expect("options are plain data");
    fields.as_object_mut().expect("options are a struct").retain(|_, value| !value.is_null());
    fields
}

fn refused(error: lance_core::Error) -> Error {
    match error {
        lance_core::Error::InvalidInput { source, .. } => Error::Invalid(format!("bad text options: {source}")),
        other => other.into(),
    }
}
