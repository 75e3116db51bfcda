//! A blob stays for as long as anything refers to it, and no longer.

use arrow::array::BinaryArray;
use pennon::error::Error;
use pennon::schema::{Blob, Descriptor};
use pennon::table::{Job, Merge};

use super::*;

const BLOBS: &str = "/_blobs/";

async fn with_blob_column(world: &World) -> Docs {
    let mut docs = world.create().await;
    let marked = [("lance-encoding:blob".to_owned(), "true".to_owned())].into();
    docs.alter([Alteration::Add(Field::new("file", DataType::LargeBinary, true).with_metadata(marked))]).await;
    docs
}

fn file(id: i64, value: ArrayRef) -> RecordBatch {
    RecordBatch::try_from_iter([("id", keys(&[id]).column(0).clone()), ("file", value)]).unwrap()
}

fn bytes(id: i64, value: &str) -> Change {
    Change::Upsert(file(id, Arc::new(BinaryArray::from_iter_values([value]))))
}

fn reference(id: i64, blob: &Blob) -> Change {
    Change::Upsert(file(id, Descriptor::column(&[Some(Descriptor::managed(blob.clone()))])))
}

impl Docs {
    async fn blob(&self, id: i64, at: Option<At>) -> Blob {
        let reader = self.table.clone().reader(at).await.unwrap();
        let rows = reader.get(&keys(&[id]), vec![reader.schema().column("file").unwrap()]).await.unwrap();
        let batches: Vec<_> = rows.batches.try_collect().await.unwrap();
        Descriptor::all(batches[0].column(0)).next().flatten().unwrap().blob
    }

    async fn text_of(&self, id: i64, at: Option<At>) -> String {
        let parts = self.table.clone().read_blob(self.blob(id, at).await).await.unwrap();
        String::from_utf8(parts.try_collect::<Vec<_>>().await.unwrap().concat()).unwrap()
    }

    async fn upload(&self, value: &str) -> Blob {
        let mut upload = self.table.clone().upload_blob(0).await.unwrap();
        upload.write(value.as_bytes()).await.unwrap();
        upload.finish().await.unwrap()
    }
}

#[tokio::test]
async fn a_blob_is_written_once_and_goes_with_the_last_version_that_has_it() {
    let world = World::new();
    let docs = with_blob_column(&world).await;
    for (id, value) in [(1, "first"), (2, "kept")] {
        docs.table.write(bytes(id, value)).await.unwrap();
    }
    docs.table.tag("then", None, false).await.unwrap();
    docs.table.write(bytes(1, "second")).await.unwrap();
    let written = world.objects(BLOBS).await;

    let untouched = [Op::Get, Op::Put].map(|op| docs.node.faults.always(op, BLOBS, Fault::Fail));
    docs.table.write(Change::Merge(Merge::patch(with(keys(&[2]), "price", [Some(5)])))).await.unwrap();
    docs.optimize().await;
    untouched.iter().for_each(Rule::lift);
    let docs = world.crash(docs).await;
    assert_eq!([docs.text_of(1, None).await, docs.text_of(2, None).await], ["second", "kept"]);
    assert_eq!(docs.text_of(1, Some(At::Tag("then".into()))).await, "first");
    assert_eq!(world.objects(BLOBS).await, written);

    docs.table.delete_tag("then").await.unwrap();
    docs.optimize().await;
    assert_eq!(world.objects(BLOBS).await.len(), 2);
    assert_eq!(docs.run(Job::Verify).await.problems, Vec::<String>::new());
}

#[tokio::test]
async fn cleanup_spares_the_blobs_of_a_row_that_is_on_its_way_or_only_in_the_log() {
    let world = World::new();
    let docs = with_blob_column(&world).await;
    for is_logged in [false, true] {
        // Cleanup has flushed and merged by the time that it lists the blobs.
        let listing = docs.node.faults.once(Op::List, "/_blobs", Fault::Stall);
        let optimize = docs.table.start(Job::Optimize { older_than: Some(Duration::ZERO), retention: None });
        listing.met().await;
        let put = docs.node.faults.once(Op::Put, WAL, Fault::Stall);
        let table = docs.table.clone();
        let mut writing = tokio::spawn(async move { table.write(bytes(is_logged.into(), "value")).await.unwrap() });
        put.met().await;
        if is_logged {
            put.lift();
            (&mut writing).await.unwrap();
        }
        listing.lift();
        optimize.finish().await.unwrap();
        if !is_logged {
            put.lift();
            writing.await.unwrap();
        }
        assert_eq!(docs.text_of(is_logged.into(), None).await, "value");
    }
}

#[tokio::test]
async fn an_upload_waits_an_hour_for_its_row() {
    let world = World::new();
    let docs = with_blob_column(&world).await;
    let (used, forgotten) = (docs.upload("used").await, docs.upload("forgotten").await);
    docs.optimize().await;
    docs.table.write(reference(1, &used)).await.unwrap();
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(3601)).await;
    tokio::time::resume();
    docs.optimize().await;
    assert_eq!((docs.text_of(1, None).await.as_str(), world.objects(BLOBS).await.len()), ("used", 1));

    let strays = [
        (forgotten, "upload it again"),
        (Blob { size: 5, ..used.clone() }, "has 4 bytes"),
        (Blob { uri: format!("_blobs/../../other.lance/{}", used.uri), ..used }, "own folder"),
    ];
    for (blob, expected) in strays {
        let error = docs.table.write(reference(2, &blob)).await.unwrap_err();
        assert!(matches!(&error, Error::Invalid(message) if message.contains(expected)), "{error}");
    }
    assert_eq!(docs.count(None).await, 1);
}
