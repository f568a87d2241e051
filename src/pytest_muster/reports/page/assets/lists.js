// The sections that list things. Each shows a few of its items at first, and more on request.

const lists = [];

/** `matches` says whether an item passes the filter, and `frame` gives what holds the views. */
function addList({ id, title, items, matches, view, frame, atFirst = 20 }) {
  if (!items.length) return null;
  const number = element("span.quiet");
  const [outer, holder] = frame?.() ?? Array(2).fill(element("div"));
  outer.classList.add("entries");
  const more = element("button.more");
  const section = element("section", element("h2", `${title} `, number), outer, more);
  const link = Object.assign(element("a", title), { href: `#${id}` });
  let shown = [];
  const extend = (by) => {
    const first = holder.childElementCount;
    holder.append(...shown.slice(first, first + by).map((item) => view(item, shown.length)));
    const left = shown.length - holder.childElementCount;
    Object.assign(more, { hidden: !left, textContent: `Show more (${count(left)} left)` });
  };
  const refresh = () => {
    shown = items.filter(matches);
    const part = shown.length < items.length ? `${count(shown.length)} of ` : "";
    number.textContent = part + count(items.length);
    section.hidden = link.hidden = !shown.length && id !== "tests";
    holder.replaceChildren();
    extend(atFirst);
  };
  more.onclick = () => extend(5 * atFirst);
  section.id = id;
  byId("lists").append(section);
  byId("contents").append(link);
  lists.push(refresh);
  return refresh;
}

/** An entry's body is built when it is first opened. */
function entry(status, name, message, body, open) {
  const summary = element(
    "summary",
    badge(status),
    element("span.name", name),
    element("span.message", message),
  );
  const details = element("details.entry", summary);
  const fill = () => details.open && details.childElementCount === 1 && details.append(body());
  Object.assign(details, { open, ontoggle: fill });
  fill();
  return details;
}

function testEntry(test, howMany) {
  const isOpen = howMany <= 3 && isFailure(test.status);
  return entry(test.status, test.name, messageOf(test), () => testView(test), isOpen);
}

/** A note belongs to no test and has no status, so only the search filters it. */
const isFound = (text) => !filter.statuses.size && !filter.traits.size && hasWords(text);

function addFindings(id, title, kind) {
  addList({
    id,
    title,
    items: findings(kind),
    matches: (finding) => isFound(`${finding.title} ${finding.details}`),
    view: (finding) =>
      element("div.entry", element("div.name", finding.title), quiet(finding.details)),
  });
}

function addLeaks() {
  const ofTests = tests.flatMap((test) => test.leaks.map((title) => ({ title, test })));
  addList({
    id: "leaks",
    title: "Leaks",
    items: [...ofTests, ...findings("leak")],
    matches: ({ test, title }) => (test ? test.matches : isFound(title)),
    view: ({ test, title }) => {
      const rest =
        test && title.startsWith(`${test.name} `) ? title.slice(test.name.length) : ` ${title}`;
      return element("div.entry", test && testLink(test), rest);
    },
  });
}

function addTests() {
  const rank = (test) => data.statuses.indexOf(test.status);
  const figure = (title, key, show) => ({
    title,
    key,
    kind: title === "Duration" ? "figure" : "figure.optional",
    cell: (test) => (key(test) ? show(key(test)) : ""),
    direction: -1,
  });
  const columns = [
    {
      title: "Verdict",
      kind: "verdict",
      key: rank,
      cell: (test) => badge(test.status),
      direction: 1,
    },
    { title: "Test", kind: "wide", key: (test) => test.name, cell: testLink, direction: 1 },
    figure("Duration", (test) => test.duration, duration),
    figure("Ranks", (test) => (test.ranks > 1 ? test.ranks : 0), String),
    figure("RAM", (test) => test.memory, size),
    figure("GPU memory", (test) => test.gpuMemory, size),
  ].filter((column, place) => place < 3 || tests.some(column.key));
  const items = [...tests];
  const sortBy = (column) => {
    const wasAscending = { ascending: true, descending: false }[column.header.ariaSort];
    const direction = wasAscending === undefined ? column.direction : wasAscending ? -1 : 1;
    const { key } = column;
    items.sort((a, b) => direction * ((key(a) > key(b)) - (key(a) < key(b))));
    for (const { header } of columns) header.ariaSort = null;
    column.header.ariaSort = direction > 0 ? "ascending" : "descending";
  };
  for (const column of columns) {
    const sort = () => (sortBy(column), refresh());
    column.header = element(`th.${column.kind}`, button("button", column.title, sort));
  }
  sortBy(columns[2]);
  const body = element("tbody");
  const head = element(
    "thead",
    element(
      "tr",
      columns.map((column) => column.header),
    ),
  );
  const refresh = addList({
    id: "tests",
    title: "Tests",
    items,
    matches: (test) => test.matches,
    view: (test) =>
      element(
        "tr",
        columns.map(({ kind, cell }) => element(`td.${kind}`, cell(test))),
      ),
    frame: () => [element("table", head, body), body],
    atFirst: 50,
  });
}

function addProblems() {
  addList({
    id: "errors",
    title: "Errors outside tests",
    items: findings("error"),
    matches: ({ title, details }) =>
      (filter.statuses.has("error") ? hasWords : isFound)(`${title} ${details}`),
    view: ({ title, details }, howMany) =>
      entry("error", title, "", () => textBlock(details), howMany <= 3),
  });
  const retried = (test) => test.attempts.length > 1 && test.status === "passed";
  for (const [id, title, belongs] of [
    ["failures", "Failures", (test) => isFailure(test.status)],
    ["flaky", "Flaky tests", (test) => test.status === "flaky"],
    ["contention", "Passed only alone", retried],
  ]) {
    addList({
      id,
      title,
      items: tests.filter(belongs),
      matches: (test) => test.matches,
      view: testEntry,
    });
  }
  addLeaks();
  addFindings("stale-waives", "Stale waives", "stale-waive");
  addFindings("passing-waives", "Waived tests that pass again", "passing-waive");
}
