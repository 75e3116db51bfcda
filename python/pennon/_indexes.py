"""The indexes that a table can keep, and their messages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

from ._errors import InvalidInput
from ._messages import build
from .v1 import pennon_pb2 as pb


@dataclass(frozen=True)
class Vector:
    """A graph for nearest neighbours by the metric "l2", "cosine" or "dot"."""

    metric: str = "l2"


@dataclass(frozen=True, kw_only=True)
class Text:
    """An inverted index, with Lance's tokenizer options.

    An option left as None has Lance's default, except that positions are kept so that phrases work.
    """

    base_tokenizer: str | None = None
    language: str | None = None
    with_position: bool | None = None
    max_token_length: int | None = None
    lower_case: bool | None = None
    stem: bool | None = None
    remove_stop_words: bool | None = None
    custom_stop_words: Sequence[str] | None = None
    ascii_folding: bool | None = None
    min_ngram_length: int | None = None
    max_ngram_length: int | None = None
    prefix_only: bool | None = None


@dataclass(frozen=True)
class BTree:
    """An ordered index, for filters."""


Index = Vector | Text | BTree
Indexes = Mapping[str, Index | Sequence[Index]] | Iterable[tuple[str, Index]]
"""Each column's index or list of them, or pairs of a column and an index."""


def pairs(indexes: Indexes | None) -> list[tuple[str, Index]]:
    given = indexes.items() if isinstance(indexes, Mapping) else indexes or []
    return [(column, one) for column, some in given for one in (some if isinstance(some, Sequence) else [some])]


def to_message(column: str, index: Index) -> pb.Index:
    match index:
        case Vector():
            return pb.Index(column=column, vector=build(pb.VectorIndex, metric=index.metric))
        case Text(custom_stop_words=str()):
            raise InvalidInput(f"custom_stop_words of column '{column}' must be a list of words")
        case Text():
            return pb.Index(column=column, text=build(pb.TextIndex, **asdict(index)))
        case BTree():
            return pb.Index(column=column, btree=pb.BTreeIndex())
    raise InvalidInput(f"the index of column '{column}' must be Vector(), Text() or BTree(), not {index!r}")


def from_message(index: pb.Index) -> Index:
    if index.HasField("vector"):
        return Vector(index.vector.metric)
    if index.HasField("text"):
        options = {field.name: value for field, value in index.text.ListFields()}
        options["custom_stop_words"] = list(index.text.custom_stop_words) or None
        return Text(**options)
    return BTree()
