// Import costs and metrics, up to this run.

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function trendView({ title, unit, change, points }) {
  const amount = (value) => {
    if (unit === "bytes") return size(value);
    return `${value.toLocaleString("en", { maximumSignificantDigits: 4, notation: Math.abs(value) < 1e15 ? "standard" : "scientific" })} ${unit}`.trim();
  };
  const values = points.map(([, value]) => value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  // Halving keeps differences from overflowing.
  const y = (value) => (high > low ? 44 - 40 * ((value / 2 - low / 2) / (high / 2 - low / 2)) : 24);
  const x = (place) => (points.length > 1 ? 3 + (274 * place) / (points.length - 1) : 277);
  const dots = points.map(([time, value, commit], place) => {
    const tip = shape(
      "title",
      {},
      [amount(value), moment(time), commit].filter(Boolean).join(" · "),
    );
    return shape(
      "circle",
      { cx: x(place), cy: y(value), r: place === points.length - 1 ? 3.5 : 2 },
      tip,
    );
  });
  const line = shape("polyline", {
    points: values.map((value, place) => [x(place), y(value)]).join(" "),
  });
  const range = `${plural(points.length, "value")}, from ${amount(low)} to ${amount(high)}`;
  return element(
    "div.trend",
    element("div.name", title),
    element(
      "div",
      element("strong", amount(values.at(-1))),
      change !== "-" && quiet(` ${change} from the median`),
    ),
    shape("svg", { viewBox: "0 0 280 48", role: "img", "aria-label": range }, line, ...dots),
    quiet(points.length > 1 ? range : "The first value"),
  );
}

function addTrends() {
  for (const [id, title, isImport] of [
    ["imports", "Import costs", true],
    ["metrics", "Metrics", false],
  ]) {
    addList({
      id,
      title,
      items: data.trends.filter((trend) => trend.isImport === isImport),
      matches: (trend) => isFound(trend.title),
      view: trendView,
      frame: () => Array(2).fill(element("div.trends")),
      atFirst: 12,
    });
  }
}
