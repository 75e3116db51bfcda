"""The status page in a real browser, and what another site's page can do from that browser."""

import http.server
import threading

import pyarrow as pa
import pytest
from playwright.sync_api import expect, sync_playwright

import documents
import pennon
import wire
from harness import program
from pennon.v1 import pennon_pb2 as pb

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP other.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("CHROMIUM_BIN", "chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    opened, errors = browser.new_page(), []
    opened.on("pageerror", lambda error: errors.append(error))
    yield opened
    opened.close()
    assert errors == []


def search(page, words="", vector="", where=""):
    for label, text in [("Words", words), ("Vector", vector), ("Where", where)]:
        page.get_by_label(label).fill(text)
    page.get_by_role("button", name="Search").click()


def test_the_page_follows_a_table_through_its_layers_with_no_outside_assets(page, start_node):
    node, asked = start_node(env={"PENNON_MAINTENANCE": "off"}), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"http://{node.address}")
    expect(page.get_by_text("There is no table to show")).to_be_visible()

    docs = documents.create(node.db, shards=2)
    for keys, then in [(range(1200), docs.compact), (range(1200, 1230), docs.flush), (range(4), docs.count)]:
        docs.upsert(documents.rows(keys))
        then()
    for place, text in enumerate(["docs", "1,230", "2", "4", "30", "1,200"]):
        expect(page.locator("#tables td").nth(place)).to_have_text(text)
    expect(page.locator("#shards tbody tr")).to_have_count(2)
    expect(page.locator("#lag")).to_contain_text(" s")
    expect(page.locator("#ingest")).not_to_have_text("0 rows/s")
    expect(page.locator("#memory")).to_contain_text("iB of ")

    found = page.locator("#results td:first-child")
    search(page, words=documents.word(7))
    expect(found).to_have_text(["7"])
    expect(page.locator("#results th")).to_have_text(["id", "version", "text", "_score"])
    search(page, vector=str(documents.row(9)["vector"]), where="id in (9, 10)")
    expect(found).to_have_text(["9", "10"])
    search(page, where="di = 1")
    expect(page.locator("#outcome")).to_contain_text("'di'")
    assert all(url.startswith(f"http://{node.address}/") for url in asked)

    node.kill()
    expect(page.get_by_role("alert")).to_have_text("The node does not answer.")


def test_what_users_wrote_stays_text(page, node):
    markup = "<img src=x onerror=alert(1)><b>bold</b>&amp;"
    node.db.create_table("a", pa.schema({"id": pa.int64()}))
    table = node.db.create_table("t", pa.schema({"id": pa.int64(), markup: pa.string()}), key="id")
    table.upsert([{"id": 2**62 + 1, markup: markup}])
    page.goto(f"http://{node.address}")
    page.get_by_role("button", name="t", exact=True).click()
    search(page)
    expect(page.locator("#results :is(th, td)")).to_have_text(["id", markup, str(2**62 + 1), markup])
    search(page, where="`<b>nothing</b>` = 1")
    expect(page.locator("#outcome")).to_contain_text("<b>nothing</b>")
    assert page.locator("img, b").count() == 0


def test_the_page_asks_for_a_key_and_shows_what_it_may_read(page, start_node):
    admin, reader = "a" * 16, "r" * 16
    node = start_node(env={"PENNON_KEYS": f"{admin} admin; {reader} read:docs"})
    with pennon.connect(node.address, api_key=admin) as db:
        documents.create(db).upsert(documents.rows([5]))
        documents.create(db, name="secret")
    page.goto(f"http://{node.address}")

    def sign_in(key):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Use this key").click()

    sign_in("wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not know the API key")
    sign_in(reader)
    expect(page.locator("#tables button")).to_have_text(["docs"])
    search(page, words="fox")
    expect(page.locator("#results td:first-child")).to_have_text(["5"])
    assert reader not in page.url
    page.get_by_role("button", name="Forget the key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    expect(page.locator("#tables")).to_be_hidden()


class Blank(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


def test_another_sites_page_cannot_use_a_node_without_keys(page, node):
    documents.create(node.db)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site:
        threading.Thread(target=site.serve_forever).start()
        page.goto(f"http://other.test:{site.server_port}")
        site.shutdown()
    # These need no leave from the node to be sent.
    for method, path in [("POST", "v1/table/docs/drop"), ("GET", "status")]:
        with page.expect_response(f"http://{node.address}/{path}") as response:
            page.evaluate(
                "([url, method]) => void fetch(url, {method, mode: 'no-cors'}).catch(() => {})",
                [f"http://{node.address}/{path}", method],
            )
        assert response.value.status == 403

    # After DNS rebinding, the other site's name leads to the node, and the browser sees one origin.
    rebound = f"http://other.test:{node.address.split(':')[1]}"
    page.goto(f"{rebound}/healthz")
    assert page.evaluate("async () => (await fetch('/status')).status") == 403
    drop = """async (bytes) => {
        const request = {method: 'POST', headers: {'content-type': 'application/grpc'}, body: new Uint8Array(bytes)};
        return (await fetch('/pennon.v1.Pennon/DropTable', request)).headers.get('grpc-status');
    }"""
    assert page.evaluate(drop, list(wire.framed(pb.DropTableRequest(table="docs").SerializeToString()))) == "7"
    assert node.db.list_tables() == ["docs"]
