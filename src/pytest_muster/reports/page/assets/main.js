// Builds the page, and keeps it as the address says.

let isDrawn = false;

/** Only what has changed is built again, so that the rest keeps its focus and its place. */
function showAddress(before) {
  const changed = (name) => !isDrawn || address[name] !== before[name];
  if (changed("sort")) sortTests();
  if (changed("search") || changed("only")) {
    applyFilter();
    placeResults();
    for (const refreshList of lists.values()) refreshList();
    drawTimeline();
    scrollToResults();
  } else if (changed("sort")) lists.get("tests")?.();
  if (changed("section")) showSection();
  if (changed("test")) showDialog();
  document.title = [address.test, pageTitle()].filter(Boolean).join(" · ");
  isDrawn = true;
}

showHeader();
showLimits();
showTimeline();
addProblems();
addTrends();
addTests();
addRunFacts();
addThemeSwitch();
addSearch();
addDialog();
window.onhashchange = readAddress;
readAddress();
