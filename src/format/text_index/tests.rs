//! The codecs alone. `query::text` tests whole indexes, against stock Lance too.

use arrow::array::AsArray;
use lance_index::scalar::inverted::builder::inverted_list_schema;
use lance_index::scalar::inverted::{DocSet, IMPACT_COL, MAX_SCORE_COL, PostingListBuilder};
use rand::RngExt;

use super::decode;
use super::encode::{Encoder, Postings};
use crate::index::text::testing::random;
use crate::index::text::{Bm25, Totals};

#[test]
fn lists_are_packed_as_lance_packs_them_and_damage_is_no_panic() {
    let mut random = random(4);
    for count in [1, 2, 127, 128, 129, 256, 4097] {
        let (mut postings, mut positions, mut lengths) = (Postings::default(), Vec::new(), Vec::new());
        let (mut lances, mut documents) = (PostingListBuilder::new(true), DocSet::default());
        while postings.documents.len() < count {
            let length = random.random_range(200..3000) >> random.random_range(0..6);
            let document = documents.append(lengths.len() as u64, length);
            lengths.push(length);
            if random.random_ratio(1, 2) {
                let uses = if random.random_ratio(1, 50) { length.min(200) } else { random.random_range(1..4) };
                let mut position = 0;
                for gap in (0..uses).map(|_| random.random_range(1..300)) {
                    position += gap;
                    postings.gaps.push(gap);
                    positions.push(position);
                    lances.add_occurrence(document, position).unwrap();
                }
                lances.finish_open_doc(document).unwrap();
                postings.documents.push(document);
                postings.uses.push(uses);
            }
        }
        let mut encoder = Encoder::new(inverted_list_schema(true));
        encoder.push(
            &postings,
            &lengths,
            Bm25::new(Totals { rows: lengths.len() as u64, terms: documents.total_tokens_num() }),
        );
        let ours = encoder.take_batch();
        let lances = lances.to_batch_with_docs(&documents, inverted_list_schema(true)).unwrap();
        assert_eq!(ours.columns()[2..], lances.columns()[2..], "{IMPACT_COL} or positions of {count} postings");
        let [our_best, their_best] =
            [&ours, &lances].map(|batch| batch[MAX_SCORE_COL].as_primitive::<arrow::datatypes::Float32Type>().value(0));
        assert!((their_best..their_best * 1.0001).contains(&our_best), "{our_best} against {their_best}");

        let expected = Some((postings.documents, postings.uses.clone()));
        for batch in [&ours, &lances] {
            let blocks = batch.column(0).as_list::<i32>().value(0);
            let mut blocks: Vec<_> = blocks.as_binary::<i64>().iter().flatten().map(<[u8]>::to_vec).collect();
            assert_eq!(decode::postings(blocks.iter().map(Vec::as_slice), count, true), expected);
            let mut packed = batch.column(4).as_binary::<i64>().value(0).to_vec();
            assert_eq!(decode::positions(&packed, &postings.uses).as_ref(), Some(&positions));

            assert_eq!(decode::positions(&packed[..packed.len() - 1], &postings.uses), None);
            assert_eq!(decode::postings(blocks.iter().map(|block| &block[..block.len() - 1]), count, true), None);
            for _ in 0..20 {
                for bytes in [&mut blocks[0], &mut packed] {
                    let at = random.random_range(0..bytes.len().min(24));
                    bytes[at] = random.random();
                }
                decode::postings(blocks.iter().map(Vec::as_slice), count, true);
                decode::positions(&packed, &postings.uses);
            }
        }
    }
}
