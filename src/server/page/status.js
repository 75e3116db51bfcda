// Draws the status page. Whatever comes from the node goes into the page as text, never as markup.

const REFRESH_MS = 2000;
const $ = (selector) => document.querySelector(selector);

let chosen = null;
let searches = 0;
let nextRefresh;

function element(tag, children, properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const row = (cells, tag = "td") => element("tr", cells.map((cell) => element(tag, [cell])));
const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
const count = (number) => Math.round(number).toLocaleString("en");

function scaled(number, units) {
  const [unit, size] = units.findLast(([, size]) => number >= size) ?? units[0];
  return `${(number / size).toLocaleString("en", { maximumFractionDigits: number < 100 * size ? 1 : 0 })} ${unit}`;
}

const bytes = (number) => scaled(number, ["B", "KiB", "MiB", "GiB", "TiB"].map((unit, power) => [unit, 1024 ** power]));
const lag = (seconds) => (seconds ? scaled(seconds, [["s", 1], ["min", 60], ["h", 3600]]) : "none");

function bar(parts, total) {
  const pieces = Object.entries(parts).map(([className, size]) => {
    const piece = element("div", [], { className });
    piece.style.width = `${(100 * size) / (total || 1)}%`;
    return piece;
  });
  return element("div", pieces, { className: "bar" });
}

function say(place, text, className = "problem") {
  Object.assign($(place), { textContent: text, hidden: !text, className });
}

async function call(path, body) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const request = fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) });
  const reply = await request.catch(() => Promise.reject(new Error("The node does not answer.")));
  const answer = await reply.json().catch(() => ({ error: `The answer was HTTP ${reply.status}.` }));
  if (answer.error) throw Object.assign(new Error(answer.error), { status: reply.status });
  return answer;
}

function tableRows(table) {
  const layers = {
    first: sum(table.shards, "memtable_rows"),
    second: sum(table.shards, "generation_rows"),
    third: table.base_rows,
  };
  const onclick = () => (choose(table.table), refresh());
  const name = element("button", [table.table], { className: "link", ariaPressed: table.table === chosen, onclick });
  const counts = [table.rows, table.shards.length, ...Object.values(layers)].map(count);
  const shares = bar(layers, layers.first + layers.second + layers.third);
  const figures = row([name, ...counts, shares, count(table.ingest_rows_per_second), lag(table.merge_lag_seconds)]);
  const problem = element("td", [table.error], { className: "problem", colSpan: figures.children.length });
  return table.error ? [figures, element("tr", [problem])] : [figures];
}

function shardRow(shard) {
  const before = [shard.epoch, shard.wal_position, shard.memtable_rows].map(count);
  const after = [shard.unlinked_rows, shard.generations, shard.generation_rows].map(count);
  return row([shard.id, shard.node, ...before, bytes(shard.memtable_bytes), ...after]);
}

// Rows that have not changed stay, and with them the selection.
function fill(place, rows) {
  const body = $(place);
  const focused = body.contains(document.activeElement) && document.activeElement.textContent;
  rows.forEach((fresh, index) => {
    const old = body.children[index];
    if (!old) body.append(fresh);
    else if (!old.isEqualNode(fresh)) old.replaceWith(fresh);
  });
  [...body.children].slice(rows.length).forEach((old) => old.remove());
  [...body.querySelectorAll("button")].find((button) => button.textContent === focused)?.focus({ preventScroll: true });
}

function choose(name) {
  chosen = name;
  searches += 1;
  say("#outcome", "");
  $("#results").replaceChildren();
  document.querySelectorAll(".name").forEach((place) => (place.textContent = name));
}

function draw(node) {
  const { tables, memory_limit_bytes: limit, memory_reserved_bytes: reserved, memory_cached_bytes: cached } = node;
  const texts = {
    version: node.version,
    rows: count(sum(tables, "rows")),
    ingest: `${count(sum(tables, "ingest_rows_per_second"))} rows/s`,
    lag: lag(Math.max(0, ...tables.map((table) => table.merge_lag_seconds))),
    behind: `${Math.max(0, ...tables.map((table) => table.replica_lag_seconds)).toFixed(2)} s`,
    memory: `${bytes(reserved + cached)} of ${bytes(limit)}`,
    reserved: `${bytes(reserved)} in use`,
    cached: `${bytes(cached)} cached`,
  };
  Object.entries(texts).forEach(([id, text]) => ($(`#${id}`).textContent = text));
  $("#replica").hidden = !tables.some((table) => table.replica_lag_seconds);
  $("#memory-bar").replaceChildren(bar({ first: reserved, third: cached }, limit));

  const shown = tables.find((table) => table.table === chosen) ?? tables[0];
  if (shown?.table !== chosen) choose(shown?.table);
  $("#empty").hidden = Boolean(shown);
  $("#chosen").hidden = $("#tables-card").hidden = !shown;
  fill("#tables tbody", tables.flatMap(tableRows));
  fill("#shards tbody", shown?.shards.map(shardRow) ?? []);
}

async function refresh() {
  let needsKey = false;
  try {
    draw(await call("status"));
    say("#problem", "");
    $("#node").hidden = false;
  } catch (error) {
    needsKey = error.status === 401;
    say("#problem", needsKey && !sessionStorage.getItem("key") ? "" : error.message);
  }
  if (needsKey) {
    sessionStorage.removeItem("key");
    $("#node").hidden = true;
    choose(null);
  }
  $("#sign-in").hidden = !needsKey;
  $("#forget").hidden = !sessionStorage.getItem("key");
  clearTimeout(nextRefresh);
  // A frame is drawn only in a visible tab, so a hidden one leaves the node alone.
  if (!needsKey) nextRefresh = setTimeout(() => requestAnimationFrame(refresh), REFRESH_MS);
}

function parseVector(text) {
  const values = text.split(/[\s,[\]]+/).filter(Boolean).map(Number);
  if (!values.every(Number.isFinite)) throw new Error("A vector is a list of numbers, such as [0.1, 0.2].");
  return values;
}

async function search(form) {
  const [text, vector, filter] = ["text", "vector", "filter"].map((name) => form.elements[name].value.trim() || null);
  const started = performance.now();
  const { columns, rows } = await call("status/search", { table: chosen, text, filter, vector: vector && parseVector(vector) });
  const cell = (value) => value ?? element("span", ["null"], { className: "quiet" });
  return {
    rows: rows.length ? [row(columns, "th"), ...rows.map((cells) => row(cells.map(cell)))] : [],
    outcome: [`${rows.length} ${rows.length === 1 ? "row" : "rows"} in ${count(performance.now() - started)} ms`, "quiet"],
  };
}

$("#search").onsubmit = async (event) => {
  event.preventDefault();
  const number = ++searches;
  const { rows, outcome } = await search(event.target).catch((error) => ({ rows: [], outcome: [error.message] }));
  if (number !== searches) return;
  $("#results").replaceChildren(...rows);
  say("#outcome", ...outcome);
};

$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", event.target.elements.key.value.trim());
  event.target.reset();
  refresh();
};

$("#forget").onclick = () => {
  sessionStorage.removeItem("key");
  refresh();
};

refresh();
