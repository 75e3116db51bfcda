"""Builds the benchmarks' rows: paragraphs of the GCIDE dictionary, with their MiniLM embeddings.

The dictionary is under the GPL, so the file is made where it is used and is never distributed.
"""

import gzip
import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedder import Embedder
from workloads import QUERY_PASSAGES, STREAM_WRITES, key_names, vector_column

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
CREDIT = re.compile(r"\[(?:1913 Webster|Webster 1913 Suppl\.|WordNet 1\.5|PJC)[^]]*]")
MIN_WORDS = 8
MAX_TOKENS = 48


def read_paragraphs() -> list[str]:
    """The distinct paragraphs, each on one line and without its source tags."""
    with gzip.open(DICTIONARY) as file:
        entries = CREDIT.sub("", file.read().decode(errors="replace"))
    distinct = {}
    for paragraph in re.split(r"\n\s*\n", entries):
        if len(words := paragraph.split()) >= MIN_WORDS:
            distinct[" ".join(words)] = None
    return list(distinct)


def build(path: Path) -> None:
    random = np.random.default_rng(1)
    paragraphs = read_paragraphs()
    texts = [paragraphs[at] for at in random.permutation(len(paragraphs))[: STREAM_WRITES + QUERY_PASSAGES]]
    vectors = Embedder(MAX_TOKENS)(texts)
    columns = {"id": key_names(np.arange(len(texts)))}
    columns["source"] = [f"source-{number:03}" for number in random.integers(0, 1000, len(texts))]
    columns["rank"] = random.integers(0, 10_000, len(texts))
    rows = pa.table(columns | {"text": texts, "vector": vector_column(vectors)})
    unfinished = path.with_suffix(".partial")
    with pa.ipc.new_file(unfinished, rows.schema) as file:
        file.write_table(rows)
    unfinished.replace(path)
