// The table of all tests, in the order that the address gives.

const NO_MATCH = "No test matches. Only the output of failed attempts is kept, and so searched.";

function figureColumn(id, title, key, show) {
  const kind = id === "duration" ? "figure" : "figure.optional";
  return { id, title, kind, key, cell: (test) => (key(test) ? show(key(test)) : ""), first: "-" };
}

/** `first` is "-" for a column whose first order is descending. */
const columns = [
  {
    id: "verdict",
    title: "Verdict",
    kind: "verdict",
    key: (test) => data.statuses.indexOf(test.status),
    cell: (test) => badge(test.status),
    first: "",
  },
  { id: "name", title: "Test", kind: "wide", key: (test) => test.name, cell: testLink, first: "" },
  figureColumn("duration", "Duration", (test) => test.duration, duration),
  figureColumn("ranks", "Ranks", (test) => (test.ranks > 1 ? test.ranks : 0), String),
  figureColumn("ram", "RAM", (test) => test.memory, size),
  figureColumn("gpu-memory", "GPU memory", (test) => test.gpuMemory, size),
].filter((column, place) => place < 3 || tests.some(column.key));
const sortedTests = [...tests];

function sortTests() {
  const named = columns.find(({ id }) => [id, `-${id}`].includes(address.sort));
  const { key, header } = named ?? columns[2];
  const direction = !named || address.sort.startsWith("-") ? -1 : 1;
  const compare = (a, b) => (a > b) - (a < b);
  sortedTests.sort((a, b) => direction * compare(key(a), key(b)) || a.place - b.place);
  for (const column of columns) column.header.ariaSort = null;
  header.ariaSort = direction > 0 ? "ascending" : "descending";
}

function addTests() {
  for (const column of columns) {
    const sort = () => {
      const sign = { ascending: "-", descending: "" }[column.header.ariaSort] ?? column.first;
      go({ sort: sign + column.id });
    };
    column.header = element(`th.${column.kind}`, button("button", column.title, sort));
  }
  const headers = columns.map((column) => column.header);
  const cells = (test) => columns.map(({ kind, cell }) => element(`td.${kind}`, cell(test)));
  const body = element("tbody");
  addList({
    id: "tests",
    title: "Tests",
    items: sortedTests,
    matches: (test) => test.matches,
    view: (test) => element("tr", cells(test)),
    frame: () => [element("table", element("thead", element("tr", headers)), body), body],
    atFirst: 50,
    whenEmpty: NO_MATCH,
  });
}
