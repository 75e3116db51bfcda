"""Lets one `async def` be a method of both the blocking and the asyncio client.

All waiting is done by the connection. A blocking connection's coroutines block instead of suspending, so an
operation on it runs to its end in one step, and needs no event loop.
"""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, cast, overload

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Blocking:
    """Marks a class whose operations return their results."""


class Awaiting:
    """Marks a class whose operations are awaited."""


def finish(work: Coroutine[Any, Any, _R]) -> _R:
    """The result of a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as done:
        return cast("_R", done.value)
    raise AssertionError("an operation awaited something other than its connection")


class _Twins:
    def __init__(self, awaiting: Callable[..., Any], blocking: Callable[..., Any]) -> None:
        self._awaiting = awaiting
        self._blocking = functools.wraps(awaiting)(blocking)

    def __get__(self, instance: Any, owner: type) -> Any:
        return (self._blocking if issubclass(owner, Blocking) else self._awaiting).__get__(instance, owner)


class operation(_Twins, Generic[_P, _R]):
    """Decorates a coroutine method."""

    def __init__(self, method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _R]]) -> None:
        super().__init__(method, lambda *arguments, **options: finish(method(*arguments, **options)))

    if TYPE_CHECKING:

        @overload
        def __get__(self, instance: Blocking, owner: type) -> Callable[_P, _R]: ...
        @overload
        def __get__(self, instance: Awaiting, owner: type) -> Callable[_P, Coroutine[Any, Any, _R]]: ...
        def __get__(self, instance: Any, owner: type) -> Any: ...


class iteration(_Twins, Generic[_P, _R]):
    """Decorates an asynchronous generator method."""

    def __init__(self, method: Callable[Concatenate[Any, _P], AsyncGenerator[_R, None]]) -> None:
        super().__init__(method, lambda *arguments, **options: _each(method(*arguments, **options)))

    if TYPE_CHECKING:

        @overload
        def __get__(self, instance: Blocking, owner: type) -> Callable[_P, Generator[_R, None, None]]: ...
        @overload
        def __get__(self, instance: Awaiting, owner: type) -> Callable[_P, AsyncGenerator[_R, None]]: ...
        def __get__(self, instance: Any, owner: type) -> Any: ...


def _each(items: AsyncGenerator[_R, None]) -> Generator[_R, None, None]:
    try:
        while True:
            try:
                item = finish(items.__anext__())
            except StopAsyncIteration:
                return
            yield item
    finally:
        finish(items.aclose())
