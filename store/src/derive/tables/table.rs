//! Rows that wait for their Parquet file.

use super::numbers::{BLOCK, Numbers};
use super::pages::{self, Dictionary};
use anyhow::Result;
use bytes::Bytes;
use indexmap::IndexSet;
use parquet::basic::{Compression, Encoding, LogicalType, Repetition, TimeUnit, Type as Physical, ZstdLevel};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::types::{ColumnDescPtr, Type as Field};
use std::sync::Arc;
use trainmeter_model::columns;
use trainmeter_proto::samples::{Readings, place, places};

#[derive(Clone, Copy, Default)]
pub enum Type {
    Text,
    Time,
    #[default]
    Integer,
    Real,
    /// A real number that comes as an integer, with what that is divided by.
    Scaled(f64),
}

pub enum Cell<'a> {
    Text(Option<&'a str>),
    /// A text that always comes with this small number, by which it is found faster.
    Numbered(usize, &'a str),
    Integer(Option<i64>),
    Real(Option<f64>),
}

#[derive(Clone, Default)]
struct Column {
    name: &'static str,
    kind: Type,
    /// A real number by its bits, and a text by its index.
    numbers: Numbers,
    texts: IndexSet<Box<str>>,
    indexes_of_numbered: Vec<Option<u32>>,
}

impl Column {
    fn index_of(&mut self, text: &str) -> usize {
        self.texts.get_index_of(text).unwrap_or_else(|| self.texts.insert_full(text.into()).0)
    }

    #[inline]
    fn number_of(&mut self, cell: Cell<'_>) -> Option<i64> {
        match cell {
            Cell::Text(text) => text.map(|text| self.index_of(text) as i64),
            Cell::Numbered(number, text) => {
                if self.indexes_of_numbered.get(number).is_none_or(Option::is_none) {
                    self.indexes_of_numbered.resize(self.indexes_of_numbered.len().max(number + 1), None);
                    self.indexes_of_numbered[number] = Some(self.index_of(text) as u32);
                }
                self.indexes_of_numbered[number].map(i64::from)
            }
            Cell::Integer(value) => value,
            Cell::Real(value) => value.map(|value| value.to_bits() as i64),
        }
    }

    fn field(&self) -> Result<Arc<Field>> {
        let (physical, logical) = match self.kind {
            Type::Text => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
            Type::Time => (Physical::INT64, Some(LogicalType::timestamp(true, TimeUnit::MICROS))),
            Type::Integer => (Physical::INT64, None),
            Type::Real | Type::Scaled(_) => (Physical::DOUBLE, None),
        };
        let field = Field::primitive_type_builder(self.name, physical).with_logical_type(logical);
        Ok(field.with_repetition(Repetition::OPTIONAL).build()?.into())
    }

    /// As Parquet has values that are not encoded.
    fn write_plainly(&self, numbers: &[i64], page: &mut Vec<u8>) {
        match self.kind {
            Type::Text => numbers.iter().map(|&index| &self.texts[index as usize]).for_each(|text| {
                page.extend((text.len() as u32).to_le_bytes());
                page.extend(text.as_bytes());
            }),
            Type::Scaled(divisor) => {
                page.extend(numbers.iter().flat_map(|&raw| (raw as f64 / divisor).to_le_bytes()))
            }
            Type::Time | Type::Integer | Type::Real => {
                page.extend(numbers.iter().flat_map(|number| number.to_le_bytes()))
            }
        }
    }

    /// A data page, after a dictionary if that pays. `page` already says which rows have a value.
    fn into_chunk(
        mut self,
        descriptor: ColumnDescPtr,
        rows: u32,
        mut page: Vec<u8>,
    ) -> Result<(Bytes, ColumnCloseResult)> {
        let (blocks, range) = std::mem::take(&mut self.numbers).into_blocks();
        let dictionary = range
            .filter(|&range| !self.texts.is_empty() || Dictionary::pays(&blocks, range))
            .map(|range| Dictionary::of(&blocks, range));
        let (mut chunk, mut plain_bytes) = (TrackedWrite::new(Vec::new()), 0);
        let mut write = |content: &[u8], page: &dyn Fn(Bytes) -> Page| {
            let page = page(zstd::bulk::compress(content, 1)?.into());
            let written =
                SerializedPageWriter::new(&mut chunk).write_page(CompressedPage::new(page, content.len()))?;
            plain_bytes += written.uncompressed_size as i64;
            anyhow::Ok(written.offset as i64)
        };
        let (mut encoding, mut dictionary_offset) = (Encoding::PLAIN, None);
        if let Some(dictionary) = dictionary {
            let (mut content, num_values) = (Vec::new(), dictionary.numbers.len() as u32);
            self.write_plainly(&dictionary.numbers, &mut content);
            dictionary_offset = Some(write(&content, &|buf| Page::DictionaryPage {
                buf,
                num_values,
                encoding,
                is_sorted: false,
            })?);
            (page, encoding) = (dictionary.encode(&blocks, page), Encoding::RLE_DICTIONARY);
        } else {
            blocks.iter().for_each(|block| self.write_plainly(block.unpack(&mut [0; BLOCK]), &mut page));
        }
        let [def_level_encoding, rep_level_encoding] = [Encoding::RLE; 2];
        let data_offset = write(&page, &|buf| Page::DataPage {
            buf,
            num_values: rows,
            encoding,
            def_level_encoding,
            rep_level_encoding,
            statistics: None,
        })?;
        let chunk = Bytes::from(chunk.into_inner()?);
        let mut metadata = ColumnChunkMetaData::builder(descriptor)
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, encoding])
            .set_num_values(rows.into())
            .set_total_compressed_size(chunk.len() as i64)
            .set_total_uncompressed_size(plain_bytes)
            .set_dictionary_page_offset(dictionary_offset)
            .set_data_page_offset(data_offset);
        // Queries choose by time.
        if let (Type::Time, Some((least, most))) = (self.kind, range) {
            let nulls = u64::from(rows) - blocks.iter().map(|block| block.count as u64).sum::<u64>();
            metadata =
                metadata.set_statistics(Statistics::int64(Some(least), Some(most), None, Some(nulls), false));
        }
        let (bytes_written, rows_written, metadata) = (chunk.len() as u64, rows.into(), metadata.build()?);
        Ok((
            chunk,
            ColumnCloseResult {
                bytes_written,
                rows_written,
                metadata,
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            },
        ))
    }
}

#[derive(Clone)]
pub struct Table {
    pub name: &'static str,
    /// The first columns, and then one for each place of the readings.
    columns: Vec<Column>,
    /// Which of those the file has, in its order.
    order: Vec<usize>,
    first_columns: usize,
    /// A bit at the place of each reading that has a column.
    kept_readings: u64,
    /// Stretches of rows: a bit for each column in which they have a value, and how many they are.
    stretches: Vec<(u64, u32)>,
}

impl Table {
    pub fn new(
        name: &'static str,
        first_columns: &[(&'static str, Type)],
        readings: &[columns::Column],
    ) -> Self {
        let empty = |(name, kind)| Column { name, kind, ..Column::default() };
        let (mut columns, mut kept_readings) = (Vec::from_iter(first_columns.iter().copied().map(empty)), 0);
        let mut order = Vec::from_iter(0..first_columns.len());
        for &columns::Column { metric, name, divisor } in readings {
            let index = first_columns.len() + place(metric);
            columns.resize(columns.len().max(index + 1), Column::default());
            columns[index] =
                empty((name, if divisor == 1.0 { Type::Integer } else { Type::Scaled(divisor) }));
            order.push(index);
            kept_readings |= 1 << place(metric);
        }
        Self {
            name,
            columns,
            order,
            first_columns: first_columns.len(),
            kept_readings,
            stretches: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.stretches.is_empty()
    }

    /// `cells` are those of the first columns.
    #[inline]
    pub fn push<'a>(&mut self, cells: impl IntoIterator<Item = Cell<'a>>, readings: Option<&Readings>) {
        let ((first, others), mut filled) = (self.columns.split_at_mut(self.first_columns), 0);
        cells.into_iter().enumerate().for_each(|(index, cell)| {
            if let Some(number) = first[index].number_of(cell) {
                first[index].numbers.push(number);
                filled |= 1 << index;
            }
        });
        if let Some(Readings { present, values }) = readings {
            places(present & self.kept_readings).for_each(|place| others[place].numbers.push(values[place]));
            filled |= (present & self.kept_readings) << first.len();
        }
        match self.stretches.last_mut() {
            Some((last, rows)) if *last == filled => *rows += 1,
            _ => self.stretches.push((filled, 1)),
        }
    }

    pub fn into_parquet(mut self) -> Result<Vec<u8>> {
        let columns =
            Vec::from_iter(self.order.iter().map(|&index| (index, std::mem::take(&mut self.columns[index]))));
        let fields = columns.iter().map(|(_, column)| column.field()).collect::<Result<_>>()?;
        let schema = Field::group_type_builder(self.name).with_fields(fields).build()?;
        let mut file = SerializedFileWriter::new(Vec::new(), schema.into(), Arc::default())?;
        if let rows @ 1.. = self.stretches.iter().map(|(_, rows)| rows).sum() {
            let descriptors = file.schema_descr().columns().to_vec();
            let mut group = file.next_row_group()?;
            for ((bit, column), descriptor) in columns.into_iter().zip(descriptors) {
                let nulls = pages::nulls(
                    self.stretches.iter().map(|&(filled, rows)| (filled >> bit & 1 == 1, rows as usize)),
                );
                let (chunk, closing) = column.into_chunk(descriptor, rows, nulls)?;
                group.append_column(&chunk, closing)?;
            }
            group.close()?;
        }
        Ok(file.into_inner()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use parquet::file::reader::{FileReader, SerializedFileReader};
    use parquet::record::RowAccessor;

    #[test]
    fn any_cells_come_back_with_their_nulls() {
        for seed in 0..200 {
            let (mut rng, mut is_null, mut number) = (fastrand::Rng::with_seed(seed), false, 0);
            let [stretch, repeats] = [(); 2].map(|()| *rng.choice(&[1, 2, 100, 2000]).unwrap());
            let (rows, shift, base) =
                (rng.usize(..9 * BLOCK), *rng.choice(&[0, 30, 52, 55, 61, 63]).unwrap(), rng.i64(..));
            let cells = Vec::from_iter((0..rows).map(|_| {
                is_null ^= rng.usize(..stretch) == 0;
                if rng.usize(..repeats) == 0 {
                    number = base.wrapping_add(rng.i64(..) >> shift);
                }
                (!is_null).then(|| (number, number as f64 / 1e3, number.to_string()))
            }));
            let mut table =
                Table::new("t", &[("a", Type::Integer), ("b", Type::Scaled(1e3)), ("c", Type::Text)], &[]);
            for cell in &cells {
                let (number, text) = cell.as_ref().map(|(number, _, text)| (*number, text.as_str())).unzip();
                table.push([Cell::Integer(number), Cell::Integer(number), Cell::Text(text)], None);
            }
            let file = SerializedFileReader::new(Bytes::from(table.into_parquet().unwrap())).unwrap();
            let found = file.get_row_iter(None).unwrap().map(Result::unwrap).map(|row| {
                Some((row.get_long(0).ok()?, row.get_double(1).unwrap(), row.get_string(2).unwrap().clone()))
            });
            assert!(found.eq(cells), "seed {seed}");
        }
    }

    #[test]
    fn every_reading_is_in_its_own_column() {
        for columns in [&columns::GPU[..], &columns::HOST] {
            let (mut table, mut readings) =
                (Table::new("t", &[("first", Type::Integer); 5], columns), Readings::default());
            columns
                .iter()
                .for_each(|column| readings.set(column.metric, column.metric as i64 * column.divisor as i64));
            table.push([], Some(&readings));
            let file = SerializedFileReader::new(Bytes::from(table.into_parquet().unwrap())).unwrap();
            let row = file.get_row_iter(None).unwrap().next().unwrap().unwrap();
            let found = row
                .get_column_iter()
                .skip(5)
                .map(|(name, value)| (name.as_str(), value.to_string().parse().unwrap()));
            assert!(found.eq(columns.iter().map(|column| (column.name, f64::from(column.metric as i32)))));
        }
    }
}
