// The address holds what the page shows, so that a link, a reload and Back all work.

const BLANK = { search: "", only: "", sort: "", section: "", test: "" };
let address = BLANK;
let isTyping = false;

function linkTo(fields) {
  const pairs = Object.entries(fields).filter(([, value]) => value);
  // These are allowed in a fragment, and a test's id is easier to read with them.
  return `#${new URLSearchParams(pairs)}`.replace(/%3A|%2F|%2C/g, decodeURIComponent);
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const before = address;
  address = Object.fromEntries(Object.keys(BLANK).map((name) => [name, given.get(name) ?? ""]));
  isTyping = false;
  showAddress(before);
}

/** Each change is a step for Back, but all the keys of one search make a single step. */
function go(changes) {
  const before = address;
  address = { ...address, ...changes };
  const isNew = linkTo(address) !== linkTo(before);
  const continues = isTyping && "search" in changes;
  if (isNew) isTyping = "search" in changes;
  try {
    if (isNew) history[continues ? "replaceState" : "pushState"](null, "", linkTo(address));
  } finally {
    showAddress(before); // A browser may refuse many changes of address in a short time.
  }
}

/** A plain click keeps the search and the filters. A copy of the link holds only `fields`. */
function pageLink(kind, label, fields, follow = () => go(fields)) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    follow();
  };
  return Object.assign(element(kind, label), { href: linkTo(fields), onclick });
}

const testLink = (test) => pageLink("a.name", test.name, { test: test.name });
const openTest = (test) => go({ test: test.name });

function sectionLink(section, title) {
  return pageLink("a", title, { section }, () => (go({ section }), showSection()));
}

function showSection() {
  const section = byId(address.section);
  if (!section?.matches("section")) return;
  section.tabIndex = -1;
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}
