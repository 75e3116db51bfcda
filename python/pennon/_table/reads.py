"""Gets, scans, counts and searches."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

import pyarrow as pa

from .. import _messages
from .._errors import InvalidInput
from .._messages import At, Names, Params, build
from .._reader import joined
from .._rows import Keys
from .._transport import Replies
from .._twins import operation
from ..v1 import pennon_pb2 as pb
from .base import Base

_Batches = TypeVar("_Batches")


class Reads(Base, ABC, Generic[_Batches]):
    @operation
    async def get(
        self,
        keys: Keys,
        columns: Names | None = None,
        *,
        at: At | None = None,
        fresh: bool = False,
        timeout: float | None = None,
    ) -> pa.Table:
        """The rows of these keys, in the order asked. Missing keys are left out.

        In this and the other reads, `at` is a version or a tag to read in place of the present. With `fresh`, a
        replica first catches up with every write that has been acknowledged.
        """
        request = pb.GetRequest(
            table=self.name,
            keys=self._encoder.keys(keys),
            columns=_messages.columns(columns),
            at=_messages.at(at, fresh),
        )
        return await self._read("Get", request, False, timeout)

    @operation
    async def scan(
        self,
        where: str | None = None,
        columns: Names | None = None,
        limit: int | None = None,
        *,
        params: Params | None = None,
        explain: bool = False,
        at: At | None = None,
        fresh: bool = False,
        timeout: float | None = None,
    ) -> pa.Table:
        """The matching rows, in no particular order. `$name` in `where` stands for `params["name"]`.

        With `explain`, this runs the read and returns the steps that it took in place of its rows.
        """
        return await self._read(
            "Scan", self._scan_request(where, columns, limit, params, explain, at, fresh), explain, timeout
        )

    @operation
    async def scan_batches(
        self,
        where: str | None = None,
        columns: Names | None = None,
        limit: int | None = None,
        *,
        params: Params | None = None,
        at: At | None = None,
        fresh: bool = False,
        timeout: float | None = None,
    ) -> _Batches:
        """Like `scan`, but streamed from one snapshot in bounded memory. Closing the reader cancels the scan."""
        request = self._scan_request(where, columns, limit, params, False, at, fresh)
        return await self._batches(await self._connection.stream("Scan", request, timeout))

    @operation
    async def count(
        self,
        where: str | None = None,
        *,
        params: Params | None = None,
        explain: bool = False,
        at: At | None = None,
        fresh: bool = False,
        timeout: float | None = None,
    ) -> int | Any:
        """The number of matching rows. The arguments are as for `scan`."""
        request = build(
            pb.CountRequest,
            table=self.name,
            filter=_messages.predicate(where, params),
            explain=explain,
            at=_messages.at(at, fresh),
        )
        reply = await self._connection.call("Count", request, timeout)
        return _messages.steps(reply.steps) if explain else reply.rows

    @operation
    async def search(
        self,
        *,
        vector: Any = None,
        text: str | None = None,
        where: str | None = None,
        params: Params | None = None,
        limit: int = 10,
        offset: int = 0,
        columns: Names | None = None,
        vector_column: str | None = None,
        metric: str | None = None,
        ef: int | None = None,
        exact: bool = False,
        min_distance: float | None = None,
        max_distance: float | None = None,
        text_columns: Names | None = None,
        all_words: bool = False,
        explain: bool = False,
        at: At | None = None,
        fresh: bool = False,
        timeout: float | None = None,
    ) -> pa.Table:
        """The best rows first, with `_distance` (vector), `_score` (text) or `_relevance_score` (both).

        `where` is applied before ranking. It, `params` and `explain` are as for `scan`.

        For `vector`: `ef` is how many candidates the graph search keeps, `exact` compares with every row instead,
        and rows are kept if `min_distance <= _distance < max_distance`. `vector_column` is needed only if there
        are several, and `metric` only if the column has no index.

        For `text`: words in double quotes are a phrase, `all_words` asks for every word instead of any, and
        `text_columns` defaults to all those with a text index.
        """
        nearest = words = None
        if vector is not None:
            nearest = _messages.vector_query(
                vector,
                column=vector_column,
                metric=metric,
                ef=ef,
                exact=exact,
                min_distance=min_distance,
                max_distance=max_distance,
            )
        elif exact or (vector_column, metric, ef, min_distance, max_distance) != (None,) * 5:
            raise InvalidInput("vector_column, metric, ef, exact and the distance range need a vector")
        if text is not None:
            words = build(pb.TextQuery, query=text, columns=_messages.names(text_columns), all_words=all_words)
        elif all_words or text_columns is not None:
            raise InvalidInput("text_columns and all_words need a text")
        request = build(
            pb.SearchRequest,
            table=self.name,
            vector=nearest,
            text=words,
            filter=_messages.predicate(where, params),
            columns=_messages.columns(columns),
            limit=limit,
            offset=offset,
            explain=explain,
            at=_messages.at(at, fresh),
        )
        return await self._read("Search", request, explain, timeout)

    @abstractmethod
    async def _batches(self, chunks: Replies) -> _Batches:
        """A reply's batches, as they arrive."""

    def _scan_request(
        self,
        where: str | None,
        columns: Names | None,
        limit: int | None,
        params: Params | None,
        explain: bool,
        at: At | None,
        fresh: bool,
    ) -> pb.ScanRequest:
        predicate, wanted = _messages.predicate(where, params), _messages.columns(columns)
        return build(
            pb.ScanRequest,
            table=self.name,
            filter=predicate,
            columns=wanted,
            limit=limit,
            explain=explain,
            at=_messages.at(at, fresh),
        )

    async def _read(self, method: str, request: Any, explain: bool, timeout: float | None) -> pa.Table:
        chunks = await self._connection.chunks(method, request, timeout)
        if explain:
            return _messages.steps(chunks[-1].steps)
        return joined(chunks)
