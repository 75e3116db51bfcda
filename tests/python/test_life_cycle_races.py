"""A table's life cycle, while another call or another program works on the same name."""

import http.client
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import lance
import pyarrow as pa
import pytest

import pennon

MIB = 1 << 20


def test_a_table_can_be_deregistered_while_its_columns_change(db):
    def alter(table, has_begun):
        with suppress(pennon.Error):
            for number in itertools.count():
                table.add_columns({f"c{number}": "id + 1"})
                has_begun.set()

    with ThreadPoolExecutor(1) as pool:
        for attempt in range(8):
            name, has_begun = f"t{attempt}", threading.Event()
            table = db.create_table(name, rows=[{"id": 1}], key="id")
            altering = pool.submit(alter, table, has_begun)
            assert has_begun.wait(30)
            time.sleep(attempt / 200)
            location = db.deregister_table(name, timeout=20)["location"]
            altering.result()
            assert db.register_table(name, location, key="id").scan()["id"].to_pylist() == [1]


@pytest.mark.parametrize("ending", ["more rows", "garbage"])
def test_a_slow_create_leaves_alone_the_table_that_has_overwritten_its_own(start_node, ending):
    node = start_node("--memory", "128MiB")
    large, small = (pa.record_batch({"id": range(count), "text": ["x" * MIB] * count}) for count in [17, 1])
    slow = http.client.HTTPConnection(node.address)
    slow.putrequest("POST", "/v1/table/t/create")
    slow.putheader("transfer-encoding", "chunked")
    slow.endheaders()

    def send(data):
        slow.send(b"%x\r\n%b\r\n" % (len(data), data))

    send(large.schema.serialize().to_pybytes() + large.serialize().to_pybytes())
    while "t" not in node.db.list_tables() or node.db.open_table("t").count() < large.num_rows:
        time.sleep(0.05)
    node.db.create_table("t", rows=[{"id": 100, "text": "new"}], key="id", mode="overwrite")
    send(small.serialize().to_pybytes() if ending == "more rows" else b"garbage!" * 4)
    send(b"")

    assert slow.getresponse().status >= 400
    assert node.db.open_table("t").scan()["id"].to_pylist() == [100]


def test_a_refused_deregistration_does_not_take_a_table_back(db, folder):
    stale = db.create_table("t", rows=[{"id": 1}], key="id")
    dataset = lance.dataset(folder / "t.lance")
    with dataset.mem_wal_writer(stale.status()["shards"][0]["id"], durable_write=True) as stock:
        with pytest.raises(pennon.Fenced):
            db.deregister_table("t")
        with pytest.raises(pennon.Fenced):
            stale.count()
        stock.put(pa.table({"id": [2]}, dataset.schema))
