// Sets up the controls, and draws the page for the first time.

function refresh() {
  filter.words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  applyFilter();
  const matching = tests.filter((test) => test.matches).length;
  byId("matches").textContent = isFiltered()
    ? `${count(matching)} of ${plural(tests.length, "test")}`
    : "";
  for (const refreshList of lists) refreshList();
  drawTimeline();
}

function addFilter(name, chosen, belongs) {
  const number = tests.filter(belongs).length;
  if (!number) return;
  const chip = button(`button.${tone(name)}`, `${count(number)} ${name}`, () => {
    if (!chosen.delete(name)) chosen.add(name);
    chip.ariaPressed = String(chosen.has(name));
    refresh();
  });
  chip.ariaPressed = "false";
  byId("filters").append(chip);
}

function addThemeSwitch() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement.dataset;
  const isDark = () => (root.theme ? root.theme === "dark" : system.matches);
  const label = () => (byId("theme").textContent = isDark() ? "Light" : "Dark");
  system.onchange = () => (label(), drawTimeline());
  byId("theme").onclick = () => {
    root.theme = isDark() ? "light" : "dark";
    system.onchange();
  };
  label();
}

showHeader();
showLimits();
showTimeline();
addProblems();
addTrends();
addTests();
addThemeSwitch();
for (const status of data.statuses)
  addFilter(status, filter.statuses, (test) => test.status === status);
for (const [trait, belongs] of Object.entries(TRAITS)) addFilter(trait, filter.traits, belongs);
if (!byId("timeline").hidden) {
  byId("contents").prepend(Object.assign(element("a", "Timeline"), { href: "#timeline" }));
}

byId("search").oninput = refresh;
byId("close").onclick = () => byId("dialog").close();
document.onkeydown = (event) => {
  if (event.key !== "/" || event.target === byId("search") || byId("dialog").open) return;
  event.preventDefault();
  byId("search").focus();
};
refresh();
