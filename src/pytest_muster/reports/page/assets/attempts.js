// All that is known of one test.

const NO_OUTPUT = "Output is kept only for attempts that failed.";
const TO_SEE_OUTPUT = " With -rP, pytest prints that of the tests that pass.";
const ERROR_LINES = /^(E {3}.*(?:\nE(?: .*)?$)*)/m;

/** This marks pytest's "E" lines. The block takes the focus, so that the keyboard can scroll it. */
function textBlock(text) {
  const pieces = text.split(ERROR_LINES);
  const marked = pieces.map((piece, place) => (place % 2 ? element("mark", piece) : piece));
  return Object.assign(element("pre", marked), { tabIndex: 0 });
}

/** A long traceback has its error at the end. This needs the blocks to be on the page. */
function scrollToErrors(holder) {
  for (const mark of holder.querySelectorAll("pre > mark:last-of-type")) {
    const block = mark.parentElement;
    block.scrollTop = mark.offsetTop - block.clientHeight / 3;
  }
}

/** Subtests, other ranks and a teardown can each fail too. This gives a line for each of them. */
function furtherFailures({ rest }) {
  return rest.sections
    .filter(([title]) => texts[title].startsWith("failure of "))
    .map(([title, text]) => {
      const error = texts[text].split(ERROR_LINES).at(-2)?.slice(1) ?? texts[text];
      return [texts[title], error.trim().split("\n", 1)[0].slice(0, 300)];
    });
}

function attemptView(attempt, place, all) {
  const { cause, message, sections, leaks, properties } = attempt.rest;
  const ran = attempt.start !== null;
  const failed = isFailure(attempt.status);
  const figures = facts([
    ["Took", ran && duration(attempt.duration)],
    ["Set-up", attempt.setup > 0 && duration(attempt.setup)],
    ["At", ran && duration(attempt.start)],
    ["Worker", workerOf(attempt)],
    ["Node", nodesOf(attempt)],
    ["Ranks", attempt.lanes.length > 1 && String(attempt.lanes.length)],
    ["RAM", attempt.memory && size(attempt.memory)],
    ["GPU memory", attempt.gpuMemory && size(attempt.gpuMemory)],
  ]);
  const title = all.length > 1 && `Attempt ${place + 1} of ${all.length} `;
  const part = (name, text) => [name && element("h4", name), textBlock(text)];
  const list = (name, places) =>
    places.length > 0 && part(name, places.map((p) => texts[p]).join("\n"));
  const further = furtherFailures(attempt).map(([name, error]) =>
    element("li", quiet(`${name}: `), error),
  );
  return element(
    `div.attempt.${tone(attempt.status)}`,
    element("h3", title, badge(attempt.status), cause && quiet(` ${causeOf(attempt.rest)}`)),
    message && element(failed ? "p.reason" : "p", texts[message]),
    further.length > 0 && element("ul.further", further),
    element("dl.facts", figures),
    sections.map(([name, text]) => part(texts[name], texts[text])),
    list("Leaks", leaks),
    list("Properties", properties),
    ran && !failed && element("p.quiet", NO_OUTPUT, attempt.status === "passed" && TO_SEE_OUTPUT),
  );
}

/** The first attempt comes first, so a last one that ended otherwise is announced above it. */
function testView(test) {
  const [first, last] = [test.attempts[0], test.attempts.at(-1)];
  const differs = first?.rest.message !== last?.rest.message;
  const ending = differs && `Last attempt: ${texts[last.rest.message] || last.status}`;
  const remark = test.remark ?? ending;
  return element(
    "div",
    remark && element("p", badge(test.status), " ", remark),
    test.attempts.map(attemptView),
  );
}
