"""Turns texts into vectors with all-MiniLM-L6-v2, which the first use downloads from Hugging Face."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
WIDTH = 384
TEXTS_AT_ONCE = 64


class Embedder:
    def __init__(self, max_tokens: int = 256) -> None:
        onnxruntime.disable_telemetry_events()
        self._model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model_quantized.onnx"))
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self._tokenizer.enable_truncation(max_tokens)
        self._tokenizer.enable_padding()

    def __call__(self, texts: list[str]) -> np.ndarray:
        vectors = np.empty((len(texts), WIDTH), np.float32)
        # Texts of like length go together, since each is padded to the longest.
        by_length = sorted(range(len(texts)), key=lambda at: len(texts[at]))
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            group = by_length[start : start + TEXTS_AT_ONCE]
            vectors[group] = self._embed([texts[at] for at in group])
        return vectors

    def _embed(self, texts: list[str]) -> np.ndarray:
        """The direction of the mean of each text's token vectors."""
        encoded = self._tokenizer.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        inputs = {name: np.array([getattr(text, field) for text in encoded]) for name, field in fields.items()}
        summed = np.einsum("btd,bt->bd", self._model.run(None, inputs)[0], inputs["attention_mask"])
        return summed / np.linalg.norm(summed, axis=1, keepdims=True)
