// The switch between light and dark. The choice lasts as long as the tab, and is in no link.

/** A sandbox, such as a CI server's, may refuse all access to storage. */
function withStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    return null;
  }
}

function addThemeSwitch() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const root = document.documentElement.dataset;
  root.theme = withStorage((storage) => storage.getItem("muster-theme")) ?? "";
  const isDark = () => (root.theme ? root.theme === "dark" : system.matches);
  const label = () => (byId("theme").textContent = isDark() ? "Light" : "Dark");
  system.onchange = () => (label(), drawTimeline());
  byId("theme").onclick = () => {
    root.theme = isDark() ? "light" : "dark";
    withStorage((storage) => storage.setItem("muster-theme", root.theme));
    system.onchange();
  };
  label();
}
