// Uses the database that the arguments name through stock `@lancedb/lancedb`, and prints what it saw as JSON.
const lancedb = require("@lancedb/lancedb");

const words = ["red", "fox", "blue", "dog", "river"];
const rows = (ids, tag) =>
  ids.map((id) => ({
    id: `k${id}`,
    n: id,
    tag,
    text: Array.from({ length: id + 1 }, (_, at) => words[(at * id) % 5]).join(" "),
    vector: [Math.sin(id), Math.cos(id * id)],
  }));
const read = async (query) => (await query.toArray()).map((row) => row.toJSON());
const byId = (found) => found.sort((a, b) => a.id.localeCompare(b.id));

async function main([uri, options]) {
  const db = await lancedb.connect(uri, JSON.parse(options));
  const seen = [];
  await (await db.createTable("docs", rows([0, 1, 2, 3], "old"))).add(rows([4, 5], "old"));
  const table = await db.openTable("docs");
  seen.push(await db.tableNames());
  await table.update({ where: "n = 1", values: { tag: "updated" } });
  await table.delete("n = 2");
  await table.createIndex("text", { config: lancedb.Index.fts() });
  seen.push(byId(await read(table.search("red fox", "fts").select(["id", "_score"]))).map((row) => row.id));
  const hybrid = table.query().nearestTo([0.5, 0.5]).fullTextSearch("fox");
  seen.push(byId(await read(hybrid.select(["id"]))).map((row) => row.id));

  const merge = table.mergeInsert("id").whenMatchedUpdateAll().whenNotMatchedInsertAll();
  const merged = await merge.whenNotMatchedBySourceDelete({ where: "n = 0" }).execute(rows([5, 6], "new"));
  seen.push([merged.numInsertedRows, merged.numUpdatedRows, merged.numDeletedRows]);
  seen.push(await table.countRows("tag = 'new'"));
  seen.push(await read(table.vectorSearch([0.5, 0.5]).where("n > 1").limit(3).select(["id", "_distance"])));
  seen.push((await table.listIndices()).map((index) => [index.name, index.indexType]));
  seen.push(byId(await read(table.query().select(["id", "n", "tag"]))));
  console.log(JSON.stringify(seen));
}

main(process.argv.slice(2));
