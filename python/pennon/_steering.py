"""Chooses, part by part, whether a stream goes to one node or is split among a table's owners."""

from ._producer import Part
from ._shares import Shares, Splitter
from ._transport import Connection, Link, Route

# Below this, a node forwards rows for less than Python takes to split them.
_LEAST_MEAN_BYTES = 64 << 10


class Steering:
    """A change of way waits for all that is in flight. So a stream that has had to go whole again stays so."""

    def __init__(self, connection: Connection, table: str, splitter: Splitter) -> None:
        self._connection = connection
        self._table = table
        self._splitter = splitter
        self._has_split = False
        self.may_split = True
        self._bytes = self._parts = 0

    async def steer(self, part: Part) -> tuple[Route | Link | None, Shares | None]:
        """The route with the part's shares, or the node that should get it whole, or None if any will do."""
        if (route := self._connection.nodes.route(self._table)) is None:
            return None, None
        self._bytes += len(part.request)
        self._parts += 1
        if self.may_split and len(route.shards) > 1:
            pays = self._bytes >= _LEAST_MEAN_BYTES * self._parts
            if pays and (shares := await self._connection.compute(self._splitter.split, part, route)):
                self._has_split = True
                return route, shares
            self.may_split &= not self._has_split
        return route.entry, None
