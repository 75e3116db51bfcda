//! The nested types that Lance 14 writes and then cannot read.

use arrow::datatypes::DataType::{self, *};

/// What is wrong with a column of this type, if anything, and what to use instead.
pub fn unreadable_nesting(column: &DataType) -> Option<&'static str> {
    match column {
        FixedSizeList(item, _) if leading_lists(item.data_type()) == 0 => within(item.data_type(), false),
        _ => within(column, false),
    }
}

fn within(data_type: &DataType, is_in_list: bool) -> Option<&'static str> {
    match data_type {
        FixedSizeList(item, _) if matches!(item.data_type(), Struct(_)) => Some(
            "a fixed-size list of structs that is inside another type or begins with a list, \
             which Lance cannot read back; use a plain list",
        ),
        Struct(_) if is_in_list && leading_lists(data_type) > 1 => Some(
            "a list of structs that begin with a list of lists, which Lance cannot read back; \
             put a field of another type first",
        ),
        Struct(fields) => fields.iter().find_map(|field| within(field.data_type(), is_in_list)),
        List(item) | LargeList(item) | Map(item, _) => within(item.data_type(), true),
        _ => None,
    }
}

/// The lists on the way to a type's first leaf, which is the one that holds the nulls of every level above it.
fn leading_lists(data_type: &DataType) -> usize {
    match data_type {
        List(item) | LargeList(item) | Map(item, _) => 1 + leading_lists(item.data_type()),
        FixedSizeList(item, _) => leading_lists(item.data_type()),
        Struct(fields) => fields.first().map_or(0, |field| leading_lists(field.data_type())),
        _ => 0,
    }
}
