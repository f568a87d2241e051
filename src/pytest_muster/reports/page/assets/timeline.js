// Draws each node's lanes and memory over time. It uses canvases, as there may be 100,000 bars.

const NODES_OPEN = 4;
const CHART_HEIGHT = 36;
const NARROWEST_VIEW = 0.001;
const view = { from: 0, to: run.length, dragged: null, chosen: null };
const rows = [];
let colours;

const barsOfLane = data.lanes.map(() => []);
for (const attempt of attempts) for (const lane of attempt.lanes) barsOfLane[lane].push(attempt);
for (const bars of barsOfLane) bars.sort((a, b) => a.start - b.start);

/** A canvas cannot resolve the style sheet's variables, but an element can. */
function readColours() {
  const probe = document.body.appendChild(element("span"));
  const names = "pass gang fail flake skip gpu ram line text quiet inset accent card".split(" ");
  colours = {};
  for (const name of names) {
    probe.style.color = `var(--${name})`;
    colours[name] = getComputedStyle(probe).color;
  }
  probe.remove();
}

function colourOf({ status, test, lanes }) {
  if (isFailure(status)) return isFailure(test.status) || test.remark ? "fail" : "flake";
  if (status !== "passed") return "skip";
  return lanes.length > 1 ? "gang" : "pass";
}

function drawTimeline() {
  readColours();
  const ratio = window.devicePixelRatio;
  for (const { canvas, height, draw } of rows) {
    const width = canvas.closest("details").open && canvas.clientWidth;
    if (!width) continue;
    Object.assign(canvas, { width: width * ratio, height: height * ratio });
    const pen = canvas.getContext("2d");
    pen.scale(ratio, ratio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    const x = (time) => ((time - view.from) / (view.to - view.from)) * width;
    draw(pen, x, width);
    if (view.dragged) {
      const [from, to] = view.dragged.map(x);
      Object.assign(pen, { fillStyle: colours.accent, globalAlpha: 0.2 });
      pen.fillRect(from, 0, to - from, height);
    }
  }
  const isWhole = view.from <= 0 && view.to >= run.length;
  byId("zoom-out").disabled = byId("zoom-all").disabled = isWhole;
  byId("earlier").disabled = view.from <= 0;
  byId("later").disabled = view.to >= run.length;
}

function setView(from, length) {
  length = Math.min(Math.max(length, NARROWEST_VIEW), run.length);
  view.from = Math.min(Math.max(from, 0), run.length - length);
  view.to = from + length >= run.length ? run.length : view.from + length;
  drawTimeline();
}

function zoom(factor) {
  const chosen = view.chosen?.bar;
  const middle = chosen ? chosen.start + chosen.duration / 2 : (view.from + view.to) / 2;
  const length = (view.to - view.from) * factor;
  setView(middle - length / 2, length);
}

const pan = (share) => setView(view.from + share * (view.to - view.from), view.to - view.from);

function ticks(width) {
  const least = ((view.to - view.from) * 90) / width;
  const decimal = [1, 2, 5, 10].map((step) => step * 10 ** Math.floor(Math.log10(least)));
  const clock = [15, 30, 60, 120, 300, 600, 900, 1800, 3600];
  const steps = least <= 10 ? decimal : [...clock, 3600 * Math.ceil(least / 3600)];
  const step = steps.find((each) => each >= least);
  const digits = Math.max(0, -Math.floor(Math.log10(step)));
  const found = [];
  for (let number = Math.ceil(view.from / step); number * step <= view.to; number++) {
    const time = Number((number * step).toFixed(digits));
    const [hours, minutes] = [Math.floor(time / 3600), Math.floor(time / 60) % 60];
    const seconds = time % 60 || !time ? `${(time % 60).toFixed(digits)} s` : "";
    const words = [hours && `${hours} h`, minutes && `${minutes} min`, seconds];
    found.push([time, words.filter(Boolean).join(" ")]);
  }
  return found;
}

function drawBackground(pen, x, width, height) {
  pen.fillStyle = colours.inset;
  pen.fillRect(0, 0, width, height);
  pen.fillStyle = colours.line;
  for (const [time] of ticks(width)) pen.fillRect(Math.round(x(time)), 0, 1, height);
}

function addRow(kind, label, height, draw, describe) {
  const canvas = element("canvas");
  canvas.style.height = `${height}px`;
  rows.push({ canvas, height, draw });
  listenToPointer(canvas, describe);
  return element(`div.row.${kind}`, element("div.label", label), canvas);
}

/** `describe` gives the tip for a moment and a height, and the test that is there. */
function listenToPointer(canvas, describe) {
  const tip = byId("tip");
  const perPixel = () => (view.to - view.from) / canvas.clientWidth;
  const timeAt = (event) => view.from + event.offsetX * perPixel();
  const at = (event) => describe?.(timeAt(event), event.offsetY, 3 * perPixel());
  let pressed = null;
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    pressed = timeAt(event);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (pressed !== null && Math.abs(timeAt(event) - pressed) > 4 * perPixel()) {
      view.dragged = [pressed, timeAt(event)].sort((a, b) => a - b);
      drawTimeline();
    }
    const found = !view.dragged && at(event);
    tip.hidden = !found;
    if (!found) return;
    tip.replaceChildren(...found.tip);
    tip.style.left = "0";
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    const { dragged } = view;
    const test = pressed !== null && !dragged && event.type === "pointerup" && at(event)?.test;
    pressed = view.dragged = null;
    if (dragged) setView(dragged[0], dragged[1] - dragged[0]);
    else if (test) openTest(test);
  };
  canvas.onpointerleave = () => (tip.hidden = true);
}

function axisRow() {
  const row = addRow("axis", "", 14, (pen, x, width) => {
    pen.fillStyle = colours.quiet;
    for (const [time, label] of ticks(width)) {
      if (x(time) + pen.measureText(label).width < width) pen.fillText(label, x(time), 8);
    }
  });
  row.ariaHidden = "true";
  return row;
}

function drawStartUps(pen, x, height) {
  for (const [place, [start, collected]] of data.parts.entries()) {
    const label = place ? "resumed" : "collection";
    pen.fillStyle = colours.line;
    pen.fillRect(x(start), 0, Math.max(x(collected) - x(start), 2), height);
    pen.fillStyle = colours.text;
    if (pen.measureText(label).width + 8 < x(collected) - x(start)) {
      pen.fillText(label, x(start) + 4, height / 2);
    }
  }
}

function drawLane(pen, x, width, lane, top, height, wanted) {
  let drawnUpTo = -1;
  for (const bar of barsOfLane[lane]) {
    if (!wanted(bar)) continue;
    const left = Math.max(Math.round(x(bar.start)), -2);
    const right = Math.min(Math.max(Math.round(x(bar.start + bar.duration)), left + 1), width + 2);
    if (left > width) break;
    // Thousands of quick tests can share one pixel.
    if (right <= Math.max(drawnUpTo, 0)) continue;
    drawnUpTo = right;
    const colour = colourOf(bar);
    const isAlarm = colour === "fail" || colour === "flake";
    const length = Math.max(right - left - (right - left > 3), isAlarm ? 2 : 1);
    const joinsNext = bar.lanes.includes(lane + 1) && nodeOfLane[lane + 1] === nodeOfLane[lane];
    const gap = joinsNext ? 0 : Math.min(2, height - 2);
    pen.fillStyle = colours[colour];
    pen.fillRect(left, top, length, height - gap);
    if (length > 44 && height >= 16 && !bar.lanes.includes(lane - 1)) {
      pen.fillStyle = isAlarm ? colours.card : colours.text;
      pen.fillText(shortName(bar.test, pen, length - 8), Math.max(left, 0) + 4, top + height / 2);
    }
  }
}

function shortName(test, pen, room) {
  let name = test.name.slice(0, 300).replace(/^[^[]*::/, "");
  const fits = (text) => pen.measureText(text).width <= room;
  if (!fits(name)) name = name.replace(/^test_/, "");
  if (fits(name)) return name;
  name = name.slice(0, room / 3);
  while (name && !fits(`${name}…`)) name = name.slice(0, -1);
  return `${name}…`;
}

/** Among the nearby bars that pass the filter, this prefers a failure. */
function nearestBar(lane, time, reach = Infinity) {
  const away = (bar) => Math.max(bar.start - time, time - bar.start - bar.duration, 0);
  const cost = (bar) => away(bar) - (isFailure(bar.status) && bar.duration < reach ? reach : 0);
  const near = barsOfLane[lane].filter((bar) => bar.test.matches && away(bar) <= reach);
  const measure = reach === Infinity ? away : cost;
  return near.reduce((best, bar) => (measure(bar) < measure(best) ? bar : best), near[0]);
}

function aboutBar(bar) {
  const ranks = bar.lanes.length > 1 ? ` on ${bar.lanes.length} ranks` : "";
  return `${duration(bar.duration)}${ranks} in ${workerOf(bar)}, at ${duration(bar.start)}`;
}

function lanesRow({ name, lanes }) {
  const step = Math.max(3, Math.min(22, Math.floor(520 / lanes.length)));
  const labelEvery = Math.ceil(13 / step);
  const height = step * lanes.length;
  const labels = lanes.map((lane, place) => {
    if (place % labelEvery) return null;
    const label = element("div", data.lanes[lane] || quiet("ranks"));
    label.style.height = label.style.lineHeight = `${step * labelEvery}px`;
    return label;
  });
  const layers = [
    [0.15, (bar) => !bar.test.matches],
    [1, (bar) => bar.test.matches && !isFailure(bar.status)],
    [1, (bar) => bar.test.matches && isFailure(bar.status)],
  ];
  const draw = (pen, x, width) => {
    drawBackground(pen, x, width, height);
    drawStartUps(pen, x, height);
    for (const [opacity, wanted] of layers) {
      pen.globalAlpha = opacity;
      lanes.forEach((lane, place) => drawLane(pen, x, width, lane, place * step, step, wanted));
    }
    const { bar, lane } = view.chosen ?? {};
    if (lanes.includes(lane)) {
      Object.assign(pen, { strokeStyle: colours.text, lineWidth: 2 });
      const length = x(bar.start + bar.duration) - x(bar.start);
      pen.strokeRect(x(bar.start), lanes.indexOf(lane) * step + 1, length, step - 2);
    }
  };
  const describe = (time, y, reach) => {
    const lane = lanes[Math.floor(y / step)];
    const bar = lane !== undefined && nearestBar(lane, time, reach);
    if (!bar) return null;
    const tip = [element("div.name", bar.test.name), badge(bar.status), ` ${aboutBar(bar)}`];
    return { tip, test: bar.test };
  };
  const row = addRow("lanes", labels, height, draw, describe);
  Object.assign(row.lastChild, {
    tabIndex: 0,
    role: "application",
    ariaLabel: `Tests over time${name && ` on ${name}`}. ${byId("keys").textContent}`,
    onkeydown: (event) => pressKey(event, lanes),
    onblur: () => !byId("dialog").open && ((view.chosen = null), drawTimeline()),
  });
  return row;
}

function pressKey(event, lanes) {
  const { bar, lane } = view.chosen ?? {};
  const across = (candidates, time) => {
    const found = candidates.find((each) => nearestBar(each, time));
    if (found !== undefined) choose(nearestBar(found, time), found);
  };
  const along = (step) => {
    const bars = barsOfLane[lane].filter((each) => each.test.matches);
    choose(bars[bars.indexOf(bar) + step] ?? bar, lane);
  };
  const middle = bar && bar.start + bar.duration / 2;
  const action = {
    ArrowLeft: () => along(-1),
    ArrowRight: () => along(1),
    ArrowUp: () => across(lanes.filter((each) => each < lane).reverse(), middle),
    ArrowDown: () =>
      across(
        lanes.filter((each) => each > lane),
        middle,
      ),
    Enter: () => bar && openTest(bar.test),
    "+": () => zoom(0.5),
    "=": () => zoom(0.5),
    "-": () => zoom(2),
    0: () => setView(0, run.length),
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (event.key.startsWith("Arrow") && !lanes.includes(lane)) across(lanes, view.from);
  else action();
}

function choose(bar, lane) {
  view.chosen = { bar, lane };
  byId("chosen").textContent = `${bar.test.name}: ${bar.status}, ${aboutBar(bar)}`;
  const length = view.to - view.from;
  const isInView = bar.start + bar.duration >= view.from && bar.start <= view.to;
  setView(isInView ? view.from : bar.start - length / 2, length);
}

function chartRow({ name, limit, points, isRam }) {
  const peak = greatest(points.map(([, , bytes]) => bytes));
  // A run that takes little of a large budget would show as a flat line.
  const top = (peak < limit / 5 ? peak * 2 : Math.max(peak, limit)) || 1;
  const draw = (pen, x, width) => {
    drawBackground(pen, x, width, CHART_HEIGHT);
    pen.fillStyle = colours[isRam ? "ram" : "gpu"];
    for (const [from, to, bytes] of points) {
      const left = Math.round(x(from));
      const length = Math.max(1, Math.round(x(to)) - left);
      const y = Math.min(CHART_HEIGHT * (1 - bytes / top), CHART_HEIGHT - 1);
      pen.globalAlpha = 0.35;
      pen.fillRect(left, y, Math.round(x(to)) - left, CHART_HEIGHT);
      pen.globalAlpha = 1;
      pen.fillRect(left, y, length, 1.5);
    }
    pen.fillStyle = colours.quiet;
    if (top !== limit) pen.fillText(`scale: 0 to ${size(top)}`, 4, 8);
  };
  const describe = (time, y, reach) => {
    const near = points.filter(([from, to]) => from - reach <= time && time <= to + reach);
    const bytes = greatest(near.map((point) => point[2]));
    return (
      near.length && { tip: [`${name}: ${size(bytes)} of ${size(limit)}, at ${duration(time)}`] }
    );
  };
  const label = [element("div", name), element("div.quiet", `${size(peak)} of ${size(limit)}`)];
  const row = addRow("chart", label, CHART_HEIGHT, draw, describe);
  const ariaLabel = `${name} over time: at most ${size(peak)} of ${size(limit)}`;
  Object.assign(row.lastChild, { role: "img", ariaLabel });
  return row;
}

function showTimeline() {
  byId("timeline").hidden = !(data.nodes.length && run.length > 0);
  if (byId("timeline").hidden) return;
  byId("contents").append(sectionLink("timeline", "Timeline"));
  for (const [place, node] of data.nodes.entries()) {
    const title = element(
      "summary",
      node.name || "This machine",
      quiet(` ${plural(node.lanes.length, "lane")}`),
    );
    title.hidden = !node.name && data.nodes.length === 1;
    const lanes = node.lanes.length > 0 && lanesRow(node);
    const group = element("details.node", title, axisRow(), lanes, node.charts.map(chartRow));
    group.open = place < NODES_OPEN;
    title.onclick = () => requestAnimationFrame(drawTimeline);
    byId("nodes").append(group);
  }
  const meanings = {
    passed: "Passed",
    gang: "Passed on several ranks",
    failed: "Failed",
    flaky: "Failed, and passed later",
    skipped: "Skipped, or expected to fail",
  };
  const key = Object.entries(meanings).map(([kind, meaning]) => element(`li.${kind}`, meaning));
  const hasCharts = data.nodes.some((node) => node.charts.length);
  if (!hasCharts)
    byId("nodes").append(element("p.key.quiet", "This run has no readings of memory."));
  byId("nodes").append(element("ul.legend.key", key));
  byId("earlier").onclick = () => pan(-0.5);
  byId("later").onclick = () => pan(0.5);
  byId("zoom-in").onclick = () => zoom(0.5);
  byId("zoom-out").onclick = () => zoom(2);
  byId("zoom-all").onclick = () => setView(0, run.length);
  window.addEventListener("resize", drawTimeline);
}
