//! Structs, lists, maps and vectors.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, LargeListArray, ListArray, MapArray, MutableArrayData, StructArray,
    make_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, FieldRef, Fields};

use super::{Fit, Fitter, Misfit, first_null, fixed_bytes, is_shown, scalar};

/// Any kind of list, as items and where each list starts among them.
struct Lists {
    items: ArrayRef,
    offsets: Vec<usize>,
    /// Lists whose parent is null are null here too.
    nulls: Option<NullBuffer>,
}

impl Lists {
    fn of(array: &ArrayRef, wanted: &DataType, shown: Option<&NullBuffer>) -> Fit<Self> {
        let narrow = |offsets: &[i32]| offsets.iter().map(|&offset| offset as usize).collect();
        let (items, offsets) = match array.data_type() {
            DataType::List(_) => (array.as_list::<i32>().values().clone(), narrow(array.as_list::<i32>().offsets())),
            DataType::Map(..) => (Arc::new(array.as_map().entries().clone()) as _, narrow(array.as_map().offsets())),
            DataType::LargeList(_) => {
                let lists = array.as_list::<i64>();
                (lists.values().clone(), lists.offsets().iter().map(|&offset| offset as usize).collect())
            }
            &DataType::FixedSizeList(_, width) => {
                let offsets = (0..=array.len()).map(|row| row * width as usize);
                (array.as_fixed_size_list().values().clone(), offsets.collect())
            }
            other => return Err(Misfit::wrong_type(other, wanted)),
        };
        Ok(Self { items, offsets, nulls: NullBuffer::union(array.nulls(), shown) })
    }

    fn lengths(&self) -> impl Iterator<Item = usize> {
        self.offsets.windows(2).map(|ends| ends[1] - ends[0])
    }

    fn is_valid(&self, row: usize) -> bool {
        is_shown(self.nulls.as_ref(), row)
    }

    /// The items of all lists end to end, with `null_length` for each null list. Copies only if one has another length.
    fn packed(&self, null_length: usize) -> ArrayRef {
        let (start, end) = (self.offsets[0], self.offsets[self.offsets.len() - 1]);
        if self.lengths().enumerate().all(|(row, length)| length == null_length || self.is_valid(row)) {
            return self.items.slice(start, end - start);
        }
        let items = self.items.to_data();
        let mut packed = MutableArrayData::new(vec![&items], null_length > 0, end - start);
        for (row, ends) in self.offsets.windows(2).enumerate() {
            if self.is_valid(row) {
                packed.extend(0, ends[0], ends[1]);
            } else if null_length > 0 {
                packed.extend_nulls(null_length);
            }
        }
        make_array(packed.freeze())
    }
}

impl Fitter {
    pub(super) fn structs(&mut self, array: &ArrayRef, wanted: &Fields, shown: Option<&NullBuffer>) -> Fit {
        let Some(given) = array.as_struct_opt() else {
            return Err(Misfit::wrong_type(array.data_type(), &DataType::Struct(wanted.clone())));
        };
        let nulls = NullBuffer::union(given.nulls(), shown);
        let columns = self.by_name(given.fields(), given.columns(), wanted, given.len(), nulls.as_ref())?;
        Ok(Arc::new(StructArray::try_new_with_length(wanted.clone(), columns, nulls, given.len())?))
    }

    pub(super) fn fixed_lists(
        &mut self,
        array: &ArrayRef,
        item: &FieldRef,
        width: i32,
        shown: Option<&NullBuffer>,
    ) -> Fit {
        let (wanted, size) = (DataType::FixedSizeList(item.clone(), width), width as usize);
        self.spend(array.len(), fixed_bytes(&wanted))?;
        let lists = Lists::of(array, &wanted, shown)?;
        if let Some((row, length)) =
            lists.lengths().enumerate().find(|&(row, length)| length != size && lists.is_valid(row))
        {
            return Err(Misfit::at(row, format!("expected {width} values, found {length}")));
        }
        let shown = lists.nulls.as_ref().filter(|nulls| nulls.null_count() > 0).map(|nulls| nulls.expand(size));
        let items = self.unpack(&lists.packed(size))?;
        let items = if item.data_type().is_floating() {
            match first_null(&items, shown.as_ref()) {
                Some(at) => Err(Misfit::at(at, format!("value {} of the vector is null", at % size))),
                None if items.data_type().is_numeric() => scalar::round(&items, item.data_type(), shown.as_ref()),
                None => self.field(&items, item, shown.as_ref()),
            }
        } else {
            self.field(&items, item, shown.as_ref())
        };
        let items = items.map_err(|misfit| misfit.in_list(|at| at / size))?;
        Ok(Arc::new(FixedSizeListArray::try_new(item.clone(), width, items, lists.nulls)?))
    }

    pub(super) fn lists(&mut self, array: &ArrayRef, wanted: &DataType, shown: Option<&NullBuffer>) -> Fit {
        let (DataType::List(item) | DataType::LargeList(item) | DataType::Map(item, _)) = wanted else {
            unreachable!("{wanted} is not a list")
        };
        self.spend(array.len(), fixed_bytes(wanted))?;
        let lists = Lists::of(array, wanted, shown)?;
        let mut items = lists.packed(0);
        // Also keeps the offsets within 32 bits.
        self.spend(items.len(), 1)?;
        if matches!(wanted, DataType::Map(..)) {
            items = named_as_entries(items, item)?;
        }
        let lengths = || lists.lengths().enumerate().map(|(row, length)| if lists.is_valid(row) { length } else { 0 });
        let offsets = OffsetBuffer::<i32>::from_lengths(lengths());
        let list_of = |at: usize| offsets.partition_point(|&start| start as usize <= at) - 1;
        let items = self.field(&items, item, None).map_err(|misfit| misfit.in_list(list_of))?;
        let (item, nulls) = (item.clone(), lists.nulls.clone());
        Ok(match wanted {
            DataType::List(_) => Arc::new(ListArray::try_new(item, offsets, items, nulls)?),
            &DataType::Map(_, sorted) => {
                Arc::new(MapArray::try_new(item, offsets, items.as_struct().clone(), nulls, sorted)?)
            }
            _ => Arc::new(LargeListArray::try_new(item, OffsetBuffer::from_lengths(lengths()), items, nulls)?),
        })
    }
}

/// A map's entries are a key and then a value, under names that differ between producers.
fn named_as_entries(items: ArrayRef, entries: &FieldRef) -> Fit {
    let (Some(given), DataType::Struct(wanted)) = (items.as_struct_opt(), entries.data_type()) else {
        return Ok(items);
    };
    let by_name = given.fields().iter().all(|field| wanted.find(field.name()).is_some());
    if by_name || given.num_columns() != wanted.len() {
        return Ok(items);
    }
    let fields =
        given.fields().iter().zip(wanted).map(|(given, wanted)| given.as_ref().clone().with_name(wanted.name()));
    Ok(Arc::new(StructArray::try_new(fields.collect(), given.columns().to_vec(), given.nulls().cloned())?))
}
