"""The calls of the API."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from ..v1 import pennon_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["Pennon"]


class Method(NamedTuple):
    path: str
    parse: Callable[[bytes], Any]
    """Reads a reply."""


@cache
def method_named(name: str) -> Method:
    reply = getattr(pb, _SERVICE.methods_by_name[name].output_type.name)
    return Method(f"/{_SERVICE.full_name}/{name}", reply.FromString)
