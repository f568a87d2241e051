// The search box and the filters, and which tests they let through.

const TRAITS = {
  "multi-rank": (test) => test.ranks > 1,
  leaking: (test) => test.leaks.length > 0,
};

/** A test must have one of the chosen statuses, each chosen trait, and each word. */
const filter = { statuses: new Set(), traits: new Set(), words: [] };
const isFiltered = () => filter.statuses.size + filter.traits.size + filter.words.length > 0;
const chips = new Map();
let foldedTexts;

function hasWords(text) {
  const folded = text.toLowerCase();
  return filter.words.every((word) => folded.includes(word));
}

/** A note belongs to no test and has no status, so only the search filters it. */
const isFound = (text) => !filter.statuses.size && !filter.traits.size && hasWords(text);

/** The word may be in any text of a test, or in any label that the page gives it. */
function searchFor(word) {
  foldedTexts ??= texts.map((text) => text.toLowerCase());
  const has = (text) => text.toLowerCase().includes(word);
  const inText = foldedTexts.map((text) => text.includes(word));
  const [inWorker, inNode] = [data.lanes.map(has), nodeOfLane.map(has)];
  const statuses = new Set(data.statuses.filter(has));
  const traits = Object.keys(TRAITS).filter(has);
  const inAttempt = ({ rest, lanes }) =>
    inText[rest.message] ||
    inWorker[lanes[0]] ||
    lanes.some((lane) => inNode[lane]) ||
    (rest.cause && has(`${rest.cause} ${causeOf(rest)}`)) ||
    rest.sections.some(([title, text]) => inText[title] || inText[text]) ||
    rest.leaks.some((text) => inText[text]) ||
    rest.properties.some((text) => inText[text]);
  return (test) =>
    has(test.name) ||
    statuses.has(test.status) ||
    traits.some((trait) => TRAITS[trait](test)) ||
    (test.remark && has(test.remark)) ||
    test.attempts.some(inAttempt);
}

function applyFilter() {
  // A link may come from another run, and name a filter that this page has no button to lift.
  const chosen = address.only.split(",").filter((name) => chips.has(name));
  filter.statuses = new Set(chosen.filter((name) => !TRAITS[name]));
  filter.traits = new Set(chosen.filter((name) => TRAITS[name]));
  filter.words = address.search.toLowerCase().split(/\s+/).filter(Boolean);
  const checks = [...[...filter.traits].map((name) => TRAITS[name]), ...filter.words.map(searchFor)];
  if (filter.statuses.size) checks.unshift((test) => filter.statuses.has(test.status));
  for (const test of tests) test.matches = checks.every((check) => check(test));

  if (byId("search").value !== address.search) byId("search").value = address.search;
  for (const [name, chip] of chips) chip.ariaPressed = String(chosen.includes(name));
  const matching = tests.filter((test) => test.matches).length;
  byId("matches").textContent = isFiltered()
    ? `${count(matching)} of ${plural(tests.length, "test")}`
    : "";
}

/** While there is a search or a filter, its results come before the charts. */
function placeResults() {
  const main = document.querySelector("main");
  if (main.classList.contains("filtered") === isFiltered()) return;
  main.classList.toggle("filtered", isFiltered());
  if (isFiltered()) main.prepend(byId("lists"));
  else main.append(byId("lists"));
}

function scrollToResults() {
  if (!isFiltered()) return;
  const header = document.querySelector("header").offsetHeight;
  const isLow = byId("lists").getBoundingClientRect().top > innerHeight / 3;
  if (scrollY > header || isLow) scrollTo(0, header);
}

function addChip(name, belongs) {
  const number = tests.filter(belongs).length;
  if (!number) return;
  const chip = button(`button.${tone(name)}`, `${count(number)} ${name}`, () => {
    const chosen = new Set([...filter.statuses, ...filter.traits]);
    if (!chosen.delete(name)) chosen.add(name);
    go({ only: [...chosen].join(","), section: "" });
  });
  chips.set(name, chip);
  byId("filters").append(chip);
}

function addSearch() {
  for (const status of data.statuses) addChip(status, (test) => test.status === status);
  for (const [trait, belongs] of Object.entries(TRAITS)) addChip(trait, belongs);
  const box = byId("search");
  box.oninput = () => go({ search: box.value, section: "" });
  box.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") go({ search: "" });
    if (event.key !== "Enter") return;
    event.preventDefault();
    focusWithin(byId("lists").querySelector("section:not([hidden]) .items"));
  };
  document.onkeydown = (event) => {
    if (event.key !== "/" || event.target === box || byId("dialog").open) return;
    event.preventDefault();
    box.focus();
    box.select();
  };
}
