"""Builds the benchmarks' rows: paragraphs of the GCIDE dictionary, with their MiniLM embeddings.

The dictionary is under the GPL, so the file is made where it is used and is never distributed.
"""

import gzip
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from workloads import QUERY_PASSAGES, STREAM_WRITES, key_names, vector_column

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
MODEL = "Xenova/all-MiniLM-L6-v2"
CREDIT = re.compile(r"\[(?:1913 Webster|Webster 1913 Suppl\.|WordNet 1\.5|PJC)[^]]*]")
MIN_WORDS = 8
MAX_TOKENS = 48
TEXTS_AT_ONCE = 64


def read_paragraphs() -> list[str]:
    """The distinct paragraphs, each on one line and without its source tags."""
    with gzip.open(DICTIONARY) as file:
        entries = CREDIT.sub("", file.read().decode(errors="replace"))
    distinct = {}
    for paragraph in re.split(r"\n\s*\n", entries):
        if len(words := paragraph.split()) >= MIN_WORDS:
            distinct[" ".join(words)] = None
    return list(distinct)


class Embedder:
    def __init__(self) -> None:
        onnxruntime.disable_telemetry_events()
        self._model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model_quantized.onnx"))
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self._tokenizer.enable_truncation(MAX_TOKENS)
        self._tokenizer.enable_padding()

    def __call__(self, texts: list[str]) -> np.ndarray:
        """The direction of the mean of each text's token vectors."""
        encoded = self._tokenizer.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        inputs = {name: np.array([getattr(text, field) for text in encoded]) for name, field in fields.items()}
        summed = np.einsum("btd,bt->bd", self._model.run(None, inputs)[0], inputs["attention_mask"])
        return (summed / np.linalg.norm(summed, axis=1, keepdims=True)).astype(np.float32)


def build(path: Path) -> None:
    random = np.random.default_rng(1)
    paragraphs = read_paragraphs()
    texts = [paragraphs[at] for at in random.permutation(len(paragraphs))[: STREAM_WRITES + QUERY_PASSAGES]]
    # Texts of like length go together, since each is padded to the longest.
    by_length = sorted(range(len(texts)), key=lambda at: len(texts[at]))
    embed = Embedder()
    groups = (by_length[start : start + TEXTS_AT_ONCE] for start in range(0, len(texts), TEXTS_AT_ONCE))
    vectors = np.concatenate([embed([texts[at] for at in group]) for group in groups])[np.argsort(by_length)]
    columns = {"id": key_names(np.arange(len(texts)))}
    columns["source"] = [f"source-{number:03}" for number in random.integers(0, 1000, len(texts))]
    columns["rank"] = random.integers(0, 10_000, len(texts))
    rows = pa.table(columns | {"text": texts, "vector": vector_column(vectors)})
    unfinished = path.with_suffix(".partial")
    with pa.ipc.new_file(unfinished, rows.schema) as file:
        file.write_table(rows)
    unfinished.replace(path)
