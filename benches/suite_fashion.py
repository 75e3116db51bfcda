"""The measures of the standard stream on a second data set: Fashion-MNIST's images with WordNet's glosses."""

import functools
from collections.abc import Callable, Iterator

import suite_stream
import workloads
from measure import Run


def on_fashion(part: Callable[[Run], Iterator]) -> Callable[[Run], Iterator]:
    return functools.wraps(part)(lambda run: part(run.of(workloads.fashion)))


# One row's acknowledgement is the disk's time, whatever the row.
PARTS = [on_fashion(part) for part in suite_stream.PARTS if part is not suite_stream.ack]
