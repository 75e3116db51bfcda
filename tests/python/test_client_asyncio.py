"""The asyncio client does what the blocking one does, without holding up its event loop."""

import asyncio
import inspect

import pyarrow as pa
import pytest

import documents
import pennon
from documents import INDEXES, SCHEMA, extent, ids, row, rows, vector, word


@pytest.fixture
def run(node):
    """Runs a coroutine function on an empty table."""

    async def main(work):
        async with pennon.connect_async(node.address) as db:
            return await work(await db.create_table("docs", SCHEMA, key="id", shards=2, indexes=INDEXES))

    return lambda work: asyncio.run(main(work))


@pytest.mark.parametrize(
    ("blocking", "twin"), [(pennon.Table, pennon.AsyncTable), (pennon.Database, pennon.AsyncDatabase)]
)
def test_every_call_has_an_awaited_twin(blocking, twin):
    # Python has no kind of file to await.
    names = [name for name in dir(blocking) if not name.startswith("_") and name != "open_blob"]
    assert names == [name for name in dir(twin) if not name.startswith("_")]
    for name in names:
        plain, awaited = getattr(blocking, name), getattr(twin, name)
        assert inspect.signature(plain) == inspect.signature(awaited)
        assert not inspect.iscoroutinefunction(plain), name


def test_tasks_share_a_table(run, db):
    async def work(docs):
        await asyncio.gather(*(docs.upsert([row(key)]) for key in range(50)))
        await docs.delete([0])
        assert (await docs.get([7, 0])).to_pylist() == [row(7)]
        assert ids(await docs.search(vector=vector(9), text=word(9)))[0] == 9
        assert await docs.count("id < 10") == len(await docs.scan("id < 10")) == 9
        assert (await docs.flush())["rows_flushed"] > 0
        assert sum([len(batch) async for batch in await docs.scan_batches()]) == 49
        with pytest.raises(pennon.InvalidInput, match="txet"):
            await docs.scan(columns=["txet"])
        with pytest.raises(pennon.InvalidInput, match="txet"):
            await anext(await docs.scan_batches(columns=["txet"]))

    run(work)
    documents.assert_holds(db.open_table("docs"), dict.fromkeys(range(1, 50), 0))


def test_a_stream_is_acknowledged_while_its_source_waits(run):
    async def work(docs):
        heard = asyncio.Queue()

        async def batches():
            for version in range(5):
                yield rows(range(3), version)
                assert extent(await heard.get()) == (version + 1, 3 * version + 3)

        assert extent(await docs.upsert_stream(batches(), progress=heard.put_nowait)) == (5, 15)
        assert documents.versions(await docs.scan()) == dict.fromkeys(range(3), 4)

    run(work)


def test_a_refusal_is_heard_while_large_batches_are_still_being_sent(run):
    large = pa.table({"id": range(100), "text": ["a" * 40_000] * 100})

    async def work(docs):
        for _ in range(5):
            with pytest.raises(pennon.InvalidInput, match="extra") as raised:
                await docs.upsert_stream(
                    [rows([1]), rows([2]).append_column("extra", [[1]]), *[large] * 20], timeout=30
                )
            assert extent(raised.value.acknowledged) == (1, 1)

    run(work)


def test_the_loop_runs_on_while_the_node_is_silent_and_a_call_can_be_cancelled(run, node):
    async def work(docs):
        with node.paused():
            calls = [docs.count(), docs.get([1]), docs.flush(), docs.upsert([row(1)]), docs.upsert_stream([[row(1)]])]
            tasks = [asyncio.create_task(call) for call in calls]
            with pytest.raises(pennon.Timeout):
                await docs.count(timeout=0.1)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert all(task.cancelled() for task in tasks)
        assert extent(await docs.upsert([row(2)])) == (1, 1)

    run(work)


def test_the_blocking_client_works_inside_an_event_loop(db):
    async def cell():
        return documents.create(db).upsert_stream([rows(range(3))])

    assert extent(asyncio.run(cell())) == (1, 3)
