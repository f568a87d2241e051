// Elements and figures. The scripts are joined in order, and share one scope.

const byId = (id) => document.getElementById(id);

/** `kind` is a tag and its classes, as in "p.quiet". Strings among the children become text. */
function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat(Infinity).filter(Boolean));
  return made;
}

function button(kind, label, onclick) {
  return Object.assign(element(kind, label), { type: "button", onclick });
}

/** Moves the focus to the first link or control in `holder`, or else to `holder` itself. */
function focusWithin(holder) {
  if (!holder) return;
  const target = holder.querySelector("a, summary") ?? Object.assign(holder, { tabIndex: -1 });
  target.focus();
}

const tone = (status) => status.replace(" ", "-");
const badge = (status, label = status) => element(`span.badge.${tone(status)}`, label);
const quiet = (text) => element("span.quiet", text);
const count = (number) => number.toLocaleString("en");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const greatest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);

function facts(pairs) {
  return pairs
    .filter(([, value]) => value)
    .map(([name, value]) => element("div", element("dt", name), element("dd", value)));
}

function duration(seconds) {
  if (seconds < 0.00995) return `${(seconds * 1000).toFixed(1)} ms`;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  const minutes = Math.floor(whole / 60);
  if (minutes < 60) return `${minutes} min ${whole % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  let unit = 0;
  for (; Math.abs(bytes) >= 1023.95 && unit < units.length - 1; unit++) bytes /= 1024;
  return `${Number(bytes.toFixed(1))} ${units[unit]}`;
}

function moment(seconds) {
  const style = { dateStyle: "medium", timeStyle: "short" };
  return new Date(seconds * 1000).toLocaleString(undefined, style);
}
