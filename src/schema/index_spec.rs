//! The indexes that a table keeps in every layer.

use std::fmt;
use std::mem::discriminant;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::FieldId;
use crate::error::Error;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IndexSpec {
    /// The index's name in Lance, the same in the base table and in every generation.
    pub name: String,
    pub column: FieldId,
    pub kind: IndexKind,
}

impl IndexSpec {
    /// A column has at most one index of each kind, whatever their options.
    pub fn rules_out(&self, column: FieldId, kind: &IndexKind) -> bool {
        self.column == column && discriminant(&self.kind) == discriminant(kind)
    }

    /// Lance's own default name, with a number if that is taken.
    pub(super) fn free_name(column: &str, is_taken: impl Fn(&str) -> bool) -> String {
        let mut names =
            std::iter::once(format!("{column}_idx")).chain((2..).map(|number| format!("{column}_idx{number}")));
        names.find(|name| !is_taken(name)).expect("the numbers have no end")
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IndexKind {
    Vector(Metric),
    Text(TextOptions),
    BTree,
}

/// As Lance defines them: squared Euclidean distance, one minus the cosine, one minus the dot product.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    #[default]
    L2,
    Cosine,
    Dot,
}

impl FromStr for Metric {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.to_ascii_lowercase().as_str() {
            "l2" | "euclidean" => Ok(Self::L2),
            "cosine" => Ok(Self::Cosine),
            "dot" => Ok(Self::Dot),
            _ => Err(Error::Invalid(format!("there is no metric '{name}'; use l2, cosine or dot"))),
        }
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::L2 => "l2",
            Self::Cosine => "cosine",
            Self::Dot => "dot",
        })
    }
}

/// Lance's tokenizer options. One that is unset has Lance's default, except that positions are kept.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TextOptions {
    pub base_tokenizer: Option<String>,
    pub language: Option<String>,
    pub with_position: Option<bool>,
    pub max_token_length: Option<u32>,
    pub lower_case: Option<bool>,
    pub stem: Option<bool>,
    pub remove_stop_words: Option<bool>,
    pub custom_stop_words: Vec<String>,
    pub ascii_folding: Option<bool>,
    pub min_ngram_length: Option<u32>,
    pub max_ngram_length: Option<u32>,
    pub prefix_only: Option<bool>,
}
