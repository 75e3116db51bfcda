//! A filter as it is run: tests of one field's value, and computed conditions, joined by AND and OR.

use std::collections::BTreeMap;

use arrow::array::{ArrayRef, AsArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::computed::Computed;
use crate::error::Result;
use crate::index::scalar::ValueSet;
use crate::schema::{FieldId, TableSchema};

pub enum Plan {
    /// With no parts, `All` is true and `Any` is false.
    Joined(Join, Vec<Plan>),
    Test(Test),
    Computed(Computed),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Join {
    All,
    Any,
}

impl Join {
    pub fn negated_if(self, negated: bool) -> Self {
        if (self == Self::All) != negated { Self::All } else { Self::Any }
    }
}

/// Whether a field's value is in a set. It cannot fail on any row.
pub struct Test {
    pub subject: Subject,
    pub wanted: ValueSet,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    pub column: FieldId,
    /// The way down to a field of a struct.
    pub path: Vec<usize>,
    /// The field is a list, and any of its items will do.
    pub any_item: bool,
}

impl Subject {
    /// A column, or a field within it, and its type.
    pub fn named<'a>(
        schema: &'a TableSchema,
        column: &str,
        fields: &[impl AsRef<str>],
    ) -> Option<(Self, &'a DataType)> {
        let (position, mut field) = schema.arrow().fields().find(column)?;
        let mut path = Vec::new();
        for name in fields {
            let DataType::Struct(children) = field.data_type() else { return None };
            let (position, child) = children.find(name.as_ref())?;
            path.push(position);
            field = child;
        }
        Some((Self { column: schema.columns()[position], path, any_item: false }, field.data_type()))
    }

    pub fn is_whole_column(&self) -> bool {
        self.path.is_empty() && !self.any_item
    }
}

impl Test {
    pub fn passes(&self, column: &ArrayRef) -> Result<BooleanBuffer> {
        // Flattening makes a field null where its struct is.
        let down = |values: ArrayRef, &field: &usize| values.as_struct().flatten().1.swap_remove(field);
        let values = self.subject.path.iter().fold(column.clone(), down);
        let (true, Some(item)) = (self.subject.any_item, item_of(values.data_type())) else {
            return self.wanted.matches(&values);
        };
        let lists = cast(&values, &DataType::LargeList(item.clone()))?;
        let lists = lists.as_list::<i64>();
        // A slice of lists shares the items of the whole.
        let offsets = lists.value_offsets();
        let (first, end) = (offsets[0] as usize, offsets[offsets.len() - 1] as usize);
        let mut passed = vec![false; values.len()];
        let mut row = 0;
        for item in self.wanted.matches(&lists.values().slice(first, end - first))?.set_indices() {
            row += offsets[row + 1..].iter().take_while(|&&end| end as usize <= first + item).count();
            passed[row] = values.is_valid(row);
        }
        Ok(passed.into())
    }
}

pub fn item_of(list: &DataType) -> Option<&arrow::datatypes::FieldRef> {
    match list {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => Some(item),
        _ => None,
    }
}

impl Plan {
    /// Tests of one subject become one. They all come first, and the other parts keep their order.
    /// So which rows a computed condition sees, and can fail on, never depends on what is indexed.
    pub fn join(join: Join, mut parts: Vec<Self>) -> Result<Self> {
        if parts.len() == 1 {
            return Ok(parts.remove(0));
        }
        let (mut tests, mut others) = (BTreeMap::<Subject, Vec<ValueSet>>::new(), Vec::new());
        let flat = parts.into_iter().flat_map(|part| match part {
            Self::Joined(inner, parts) if inner == join => parts,
            part => vec![part],
        });
        for part in flat {
            match part {
                // Two tests that must both hold may hold of different items.
                Self::Test(test) if !test.subject.any_item || join == Join::Any => {
                    tests.entry(test.subject).or_default().push(test.wanted);
                }
                part => others.push(part),
            }
        }
        let merged = tests.into_iter().map(|(subject, mut sets)| {
            let wanted = match (sets.len(), join) {
                (1, _) => sets.remove(0),
                (count, Join::All) => ValueSet::in_at_least(count, &sets)?,
                (_, Join::Any) => ValueSet::in_at_least(1, &sets)?,
            };
            Ok(Self::Test(Test { subject, wanted }))
        });
        let mut parts = merged.chain(others.into_iter().map(Ok)).collect::<Result<Vec<_>>>()?;
        Ok(if parts.len() == 1 { parts.remove(0) } else { Self::Joined(join, parts) })
    }

    /// Adds the columns that the plan reads, each once.
    pub fn add_columns(&self, columns: &mut Vec<FieldId>) {
        let own = match self {
            Self::Joined(_, parts) => return parts.iter().for_each(|part| part.add_columns(columns)),
            Self::Test(test) => std::slice::from_ref(&test.subject.column),
            Self::Computed(computed) => &computed.columns,
        };
        for column in own {
            if !columns.contains(column) {
                columns.push(*column);
            }
        }
    }

    /// Which of the rows `within` pass. `column` gives the values of all the rows.
    pub fn passes(&self, column: &dyn Fn(FieldId) -> ArrayRef, within: BooleanBuffer) -> Result<BooleanBuffer> {
        match self {
            _ if within.count_set_bits() == 0 => Ok(within),
            Self::Test(test) => Ok(&test.passes(&column(test.subject.column))? & &within),
            Self::Computed(computed) => computed.passes(computed.columns.iter().map(|&id| column(id)), within),
            Self::Joined(Join::All, parts) => parts.iter().try_fold(within, |left, part| part.passes(column, left)),
            Self::Joined(Join::Any, parts) => {
                let drop_passed =
                    |left: BooleanBuffer, part: &Self| part.passes(column, left.clone()).map(|it| &left ^ &it);
                Ok(&within ^ &parts.iter().try_fold(within.clone(), drop_passed)?)
            }
        }
    }
}
