"""The nodes that a client knows, which of them own a table's shards, and which to call next.

Any node takes any request, so all of this is learned beside the calls, and none waits for it. An advertised address may
lead nowhere from here, or to a stranger. It is used only once the very node has answered there, to a call with no key.
"""

import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc

from .._errors import InvalidInput
from ..v1 import pennon_pb2 as pb
from .endpoint import Endpoint
from .link import Link

_REFRESH_SECONDS = 2.0
_Hear = Callable[[Any], object]


class Route:
    """Who owns a table's shards."""

    def __init__(self, shard_by: str, owners: list[Link]) -> None:
        self.shard_by = shard_by
        self.owners = owners
        """By bucket."""
        self.shards: dict[Link, list[int]] = {}
        for bucket, owner in enumerate(owners):
            self.shards.setdefault(owner, []).append(bucket)
        # Not from the shared generator, which programs seed.
        self.entry = random.SystemRandom().choice(owners)
        """For calls that concern all shards. Clients choose differently, to share out the work of merging answers."""


class Nodes:
    def __init__(self, endpoint: Endpoint, *, learns: bool) -> None:
        self.several = len(endpoint.targets) > 1
        """Whether another node may answer when one does not."""
        self._endpoint = endpoint
        self._learns = learns
        self._given = [Link(endpoint, target, self._broke, watchful=self.several) for target in endpoint.targets]
        # Guards changes of the fields below it. Replies are heard on gRPC's threads.
        self._lock = threading.RLock()
        self._learned: dict[str, Link] = {}
        self._found: dict[Link, str] = {}
        """The members that have answered at their addresses, with their ids. It is replaced, and never changed."""
        self._sought: dict[str, tuple[float, float]] = {}
        """When each member was first and last looked for in vain, by its id."""
        self._broken_at: dict[str, float] = {}
        self._routes: dict[str, Route] = {}
        self._fresh_until: dict[str, float] = {}

    def candidates(self) -> list[Link]:
        """Those that have not failed come first, and then those that failed longest ago."""
        return sorted([*self._found, *self._given], key=lambda link: self._broken_at.get(link.address, 0.0))

    def pick(self, table: str | None = None) -> Link:
        if table is not None and (route := self.route(table)) is not None:
            return route.entry
        return self.candidates()[0] if self.several else self._given[0]

    def route(self, table: str) -> Route | None:
        """The table's owners, if they are known and all within reach."""
        if self._learns and (now := time.monotonic()) >= self._fresh_until.get(table, 0.0):
            self._fresh_until[table] = now + _REFRESH_SECONDS
            link = self.pick()
            request = pb.TableRequest(table=table)
            _ask(link, "Routing", request, link.metadata, partial(self._routed, table), link.failure)
        route = self._routes.get(table)
        return route if route is not None and all(map(self._is_up, route.shards)) else None

    async def close(self) -> None:
        with self._lock:
            self._learns = False
        for link in [*self._given, *self._learned.values()]:
            await link.close()

    def _broke(self, address: str) -> None:
        with self._lock:
            self._broken_at[address] = time.monotonic()
            self._fresh_until.clear()

    def _routed(self, table: str, info: pb.RoutingInfo) -> None:
        with self._lock:
            self.several |= len(info.nodes) > 1
            if not (self._learns and self.several):
                return
            ids = {self._link(address): id for address, id in zip(info.nodes, info.ids, strict=True)}
            self._found = {link: id for link, id in self._found.items() if ids.get(link) == id}
            owners, known = [self._link(address) for address in info.owners], self._routes.get(table)
            if owners and (known is None or (known.shard_by, known.owners) != (info.shard_by, owners)):
                self._routes[table] = Route(info.shard_by, owners)
            self._sought = {id: times for id, times in self._sought.items() if id in info.ids}
            for link, id in ids.items():
                if not self._is_up(link) and self._endpoint.allows(link.address):
                    self._seek(link, id)

    def _is_up(self, link: Link) -> bool:
        return link in self._found and link.address not in self._broken_at

    def _seek(self, link: Link, id: str) -> None:
        """Each try waits as long as all before it took, so an address that leads nowhere is soon left alone."""
        now = time.monotonic()
        first, last = self._sought.get(id, (now, now))
        if now - last >= last - first:
            self._sought[id] = first, now
            _ask(link, "Identify", pb.IdentifyRequest(), None, partial(self._identified, link, id), lambda _: None)

    def _link(self, address: str) -> Link:
        if address not in self._learned:
            self._learned[address] = Link(self._endpoint, address, self._broke, watchful=True)
        return self._learned[address]

    def _identified(self, link: Link, expected: str, answer: pb.NodeIdentity) -> None:
        if answer.id == expected:
            with self._lock:
                # The channel reconnects by itself, perhaps to another node that has been given the address.
                link.metadata = (*(self._endpoint.metadata or ()), ("pennon-node", expected))
                self._found = self._found | {link: expected}
                self._sought.pop(expected, None)
                self._broken_at.pop(link.address, None)


def _ask(link: Link, method: str, request: object, metadata: object, on_reply: _Hear, on_failure: _Hear) -> None:
    """Starts a call that nobody waits for."""

    def ended(call: Any) -> None:
        if call.code() is grpc.StatusCode.OK:
            on_reply(call.result())
        else:
            on_failure(call)

    # Either is raised if another thread has closed the connection.
    with suppress(InvalidInput, ValueError):
        stub = link.stub(grpc, "unary_unary", method)
        stub.future(request, _REFRESH_SECONDS, metadata, wait_for_ready=True).add_done_callback(ended)
