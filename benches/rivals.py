"""Engines other than Lance, each in this process, on the settings that suit it best."""

import faiss
import numpy as np
import pyarrow as pa
import qdrant_edge as qdrant
import tantivy

import workloads
from measure import Figures, Setup, VectorTrial, p50_ms, seconds
from workloads import TOP

EFFORTS = (10, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512)


def qdrant_engine(setup: Setup) -> Figures:
    """Takes every write, then builds its graph once, on 8-bit codes. A search ranks its best 20 again, exactly."""
    workload = setup.stream()
    distance = {"cosine": qdrant.Distance.Cosine, "l2": qdrant.Distance.Euclid}[workload.metric]
    shard = qdrant.EdgeShard.create(
        str(setup.new_folder()),
        qdrant.EdgeConfig(
            vectors=qdrant.EdgeVectorParams(workload.writes["vector"].type.list_size, distance),
            hnsw_config=qdrant.HnswIndexConfig(m=16, ef_construct=100, full_scan_threshold=1000, payload_m=0),
            quantization_config=qdrant.ScalarQuantizationConfig(qdrant.ScalarType.Int8, always_ram=True),
        ),
    )
    for column, kind in {"text": qdrant.PayloadSchemaType.Text, "rank": qdrant.PayloadSchemaType.Integer}.items():
        shard.update(qdrant.UpdateOperation.create_field_index(column, kind))

    def upsert(batch: pa.Table):
        numbers = map(workloads.key_number, batch["id"].to_pylist())
        payloads = batch.drop_columns("vector").to_pylist()
        points = map(qdrant.Point, numbers, workloads.vectors_of(batch).tolist(), payloads)
        return qdrant.UpdateOperation.upsert_points(list(points))

    def request(query: np.ndarray, ef: int):
        settings = qdrant.SearchParams(ef, quantization=qdrant.QuantizationSearchParams(rescore=True, oversampling=2))
        return qdrant.SearchRequest(qdrant.Query.Nearest(query.tolist()), TOP, params=settings, with_payload=False)

    updates = [upsert(batch) for batch in workload.batches()]
    took = seconds(lambda: [*map(shard.update, updates), shard.optimize(), shard.flush()])
    trial = VectorTrial(workload)
    curve = trial.curve(shard.search, EFFORTS, request, lambda points: workloads.keyed([it.id for it in points]))
    shard.close()
    return {"ingest": len(workload.keys) / took, "curve": curve}


def faiss_graph(setup: Setup) -> Figures:
    """Only a graph on 8-bit codes, in memory, of the live rows. The passages' vectors have unit length."""
    workload = setup.stream()
    vectors, keys = workloads.vectors_of(workload.live), workload.keys[workloads.last_of_each(workload.keys)]
    metric = {"cosine": faiss.METRIC_INNER_PRODUCT, "l2": faiss.METRIC_L2}[workload.metric]
    graph = faiss.index_factory(vectors.shape[1], "HNSW16,SQ8", metric)
    graph.hnsw.efConstruction = 100
    took = seconds(lambda: [graph.train(vectors[:20_000]), graph.add(vectors)])
    # One query has no use for more threads, and would pay for waking them.
    faiss.omp_set_num_threads(1)
    curve = VectorTrial(workload).curve(
        lambda request: graph.search(request[0], TOP, params=request[1]),
        EFFORTS,
        lambda query, ef: (query[None], faiss.SearchParametersHNSW(efSearch=ef)),
        lambda found: workloads.keyed(keys[found[1][0]]),
    )
    return {"ingest": len(vectors) / took, "curve": curve}


def tantivy_index(setup: Setup) -> Figures:
    """Only the key and the text. Each batch is committed, which makes it durable and searchable."""
    workload, fields = setup.stream(), tantivy.SchemaBuilder()
    fields.add_text_field("id", stored=True, tokenizer_name="raw")
    fields.add_text_field("text", tokenizer_name="english")
    index = tantivy.Index(fields.build(), str(setup.new_folder()))
    # As Pennon's default does, it drops the stop words, which would be most of a search's work.
    analyzer = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple()).filter(tantivy.Filter.lowercase())
    analyzer = analyzer.filter(tantivy.Filter.stopword("english")).filter(tantivy.Filter.stemmer("english"))
    index.register_tokenizer("english", analyzer.build())
    writer = index.writer()

    def commit(documents: list[tuple[str, tantivy.Document]]) -> None:
        for key, document in documents:
            writer.delete_documents_by_term("id", key)
            writer.add_document(document)
        writer.commit()
        index.reload()

    batches = [batch.select(["id", "text"]).to_pylist() for batch in workload.batches()]
    documents = [[(row["id"], tantivy.Document(**row)) for row in batch] for batch in batches]
    took = seconds(lambda: list(map(commit, documents)))
    writer.wait_merging_threads()
    index.reload()
    searcher = index.searcher()
    assert searcher.num_docs == len(workload.live)
    # The strict parser refuses a query of only stop words.
    queries = [index.parse_query_lenient(words, ["text"])[0] for words in workload.text_queries()]
    text_ms = p50_ms(lambda query: searcher.search(query, TOP, count=False), queries, 300)
    return {"ingest": len(workload.keys) / took, "text_ms": text_ms}
