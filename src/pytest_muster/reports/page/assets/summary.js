// The top of the page: how the run ended, and what limited it.

function verdict() {
  if (run.state === "running") return ["not run", "Running"];
  if (run.exitCode === 0) return ["passed", "Passed"];
  if (run.exitCode === 5) return ["not run", "No tests"];
  if (run.exitCode === null) return ["failed", "Killed"];
  return ["failed", run.exitCode === 2 && run.state === "unfinished" ? "Interrupted" : "Failed"];
}

const pageTitle = () => `${verdict()[1]}: ${run.project} · muster`;

function notice() {
  const undecided = data.tests.undecided.length;
  if (undecided) {
    return `${plural(undecided, "test")} without a verdict, because ${run.ending}.`;
  }
  if (run.isExplained || run.exitCode === 5 || findings("error").length) return "";
  return `The run exited with ${run.exitCode}, although no test failed in the end. Its log says why.`;
}

function showHeader() {
  const [status, word] = verdict();
  const title = `${plural(tests.length, "test")} in ${duration(run.length)}`;
  byId("verdict").append(badge(status, word));
  byId("title").append(`${run.project} `, quiet(title));
  byId("command").textContent = run.command;
  byId("facts").append(
    ...facts([
      ["Run", run.id && String(run.id)],
      ["Began", moment(run.began)],
      ["Resumed", data.parts.length > 1 && plural(data.parts.length - 1, "time")],
      ...run.facts,
    ]),
  );
  Object.assign(byId("notice"), { textContent: notice(), hidden: !notice() });
}

function showLimits() {
  byId("limits").hidden = !data.advice.length;
  if (!data.advice.length) return;
  const of = (share, made) => ((made.dataset.use = share.use), made);
  const amount = ({ seconds }) =>
    quiet(` ${duration(seconds)} · ${Math.round((100 * seconds) / run.length)}%`);
  const withCode = (text) =>
    text.split("`").map((piece, place) => (place % 2 ? element("code", piece) : piece));

  byId("limit").textContent = data.advice[0].label.replace(/^.(?=[a-z])/, (c) => c.toLowerCase());
  for (const share of data.shares.filter(({ seconds }) => seconds >= run.length / 200)) {
    const segment = of(share, element("span"));
    segment.style.flexGrow = (100 * share.seconds) / run.length;
    segment.title = share.label;
    byId("shares").append(segment);
    byId("legend").append(of(share, element("li", share.label, amount(share))));
  }
  for (const advice of data.advice) {
    const card = element(
      "article",
      element("h3", advice.label, amount(advice)),
      element("p.quiet", advice.fact),
      element("p", withCode(advice.change)),
      advice.tests.map(([test, figure]) =>
        element("div.test", quiet(figure), testLink(tests[test])),
      ),
    );
    byId("advice").append(of(advice, card));
  }
}
