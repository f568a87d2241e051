// The sections that list things. Each shows a few of its items at first, and more on request.

const lists = new Map();

/**
 * `matches` says whether an item passes the filter, and `frame` gives what holds the views.
 * A list with nothing to show is hidden, unless it has words `whenEmpty`.
 */
function addList({ id, title, items, matches, view, frame, atFirst = 20, whenEmpty, footnote }) {
  if (!items.length) return;
  const number = element("span.quiet");
  const [outer, holder] = frame?.() ?? Array(2).fill(element("div"));
  outer.classList.add("entries");
  holder.classList.add("items");
  const [more, note] = [element("button.more"), element("p.quiet")];
  const section = element("section", element("h2", `${title} `, number), outer, more, note);
  const link = sectionLink(id, title);
  let shown = [];
  const extend = (by) => {
    const first = holder.childElementCount;
    const views = shown.slice(first, first + by).map((item) => view(item, shown.length));
    holder.append(...views);
    views.forEach(scrollToErrors);
    const left = shown.length - holder.childElementCount;
    Object.assign(more, { hidden: !left, textContent: `Show more (${count(left)} left)` });
    return views;
  };
  lists.set(id, () => {
    shown = items.filter(matches);
    const part = shown.length < items.length ? `${count(shown.length)} of ` : "";
    number.textContent = part + count(items.length);
    section.hidden = link.hidden = !shown.length && !whenEmpty;
    outer.hidden = !shown.length;
    note.textContent = (shown.length ? footnote : whenEmpty) || "";
    holder.replaceChildren();
    extend(atFirst);
  });
  more.onclick = () => focusWithin(extend(5 * atFirst)[0]);
  section.id = id;
  byId("lists").append(section);
  byId("contents").append(link);
}

/** An entry's body is built when it is first opened. */
function entry(status, name, message, body, open) {
  const summary = element("summary", badge(status), name, element("span.message", message));
  const details = element("details.entry", summary);
  const fill = () => {
    if (!details.open || details.childElementCount > 1) return;
    details.append(body());
    scrollToErrors(details);
  };
  Object.assign(details, { open, ontoggle: fill });
  fill();
  return details;
}

function testEntry(test, howMany) {
  const isOpen = howMany <= 3 && isFailure(test.status);
  const last = test.attempts.at(-1);
  const further = last ? furtherFailures(last) : [];
  const hasMore = further.some(([, error]) => !messageOf(test).endsWith(error));
  const message = [messageOf(test), hasMore && element("em", " (and other errors)")];
  return entry(test.status, testLink(test), message, () => testView(test), isOpen);
}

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

/** A fixture's leak names no test, since the one that used it is not to blame. */
function addLeaks() {
  const ofTests = tests.flatMap((test) => test.leaks.map((title) => ({ title, test })));
  addList({
    id: "leaks",
    title: "Leaks",
    items: [...findings("leak"), ...ofTests],
    matches: ({ test, title }) =>
      test ? test.matches : (filter.traits.has("leaking") ? hasWords : isFound)(title),
    view: ({ test, title, details }) => {
      if (!test) return element("div.entry", title, details && quiet(` · ${details}`));
      const rest = title.startsWith(`${test.name} `) ? title.slice(test.name.length) : ` ${title}`;
      return element("div.entry", testLink(test), rest);
    },
  });
}

/** The header shows these already, so they are listed only as the results of a search. */
function addRunFacts() {
  addList({
    id: "about",
    title: "About the run",
    items: run.facts,
    matches: (fact) => filter.words.length > 0 && isFound(fact.join("=")),
    view: ([name, value]) => element("div.entry", quiet(`${name} `), value),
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
      entry("error", element("span.name", title), "", () => textBlock(details), howMany <= 3),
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
