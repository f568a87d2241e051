// Import costs and metrics, up to this run.

const ALL_SERIES = "muster history metrics lists them all.";

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** A card rounds its figures, and this gives one point in full. */
function aboutPoint([time, value, commit], unit) {
  return [`${value} ${unit}`.trim(), moment(time), commit].filter(Boolean).join(" · ");
}

function sparkline({ points, unit }, label) {
  const values = points.map(([, value]) => value);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  // Halving keeps differences from overflowing.
  const y = (value) => (high > low ? 44 - 40 * ((value / 2 - low / 2) / (high / 2 - low / 2)) : 24);
  const x = (place) => (points.length > 1 ? 3 + (274 * place) / (points.length - 1) : 277);
  const dots = points.map((point, place) => {
    const circle = { cx: x(place), cy: y(point[1]), r: place === points.length - 1 ? 3.5 : 2 };
    return shape("circle", circle, shape("title", {}, aboutPoint(point, unit)));
  });
  const line = shape("polyline", {
    points: values.map((value, place) => [x(place), y(value)]).join(" "),
  });
  return shape("svg", { viewBox: "0 0 280 48", role: "img", "aria-label": label }, line, ...dots);
}

function trendView(trend) {
  const { title, unit, change, points, latest, low, high, isCurrent } = trend;
  const range = low === high ? (points.length > 1 ? ", all equal" : "") : `, from ${low} to ${high}`;
  const extent = plural(points.length, "value") + range;
  const headline = isCurrent
    ? [element("strong", latest), change !== "-" && quiet(` ${change} from the median`)]
    : [element("b", "Not from this run. "), `It was ${latest} on ${moment(points.at(-1)[0])}.`];
  const everyValue = points.toReversed().map((point) => element("div", aboutPoint(point, unit)));
  return element(
    isCurrent ? "div.trend" : "div.trend.old",
    element("div.name", title),
    element("div", headline),
    sparkline(trend, extent),
    element("details", element("summary.quiet", extent), everyValue),
  );
}

function addTrends() {
  const leftOut = data.trendsLeftOut;
  for (const [id, title, isImport] of [
    ["imports", "Import costs", true],
    ["metrics", "Metrics", false],
  ]) {
    addList({
      id,
      title,
      items: data.trends.filter((trend) => trend.isImport === isImport),
      matches: (trend) => isFound(`${trend.title} ${trend.unit}`),
      view: trendView,
      frame: () => Array(2).fill(element("div.trends")),
      atFirst: 12,
      footnote: leftOut && `The page has no room for ${count(leftOut)} more series. ${ALL_SERIES}`,
    });
  }
}
