// Curves and stacked bars over steps, as SVG.

const COLOURS = ["#2f6fde", "#e8833a", "#2a9d78", "#9a62d0", "#d1557a", "#8a8f2a", "#3aa6c4", "#8b6f5a"];
const PLOT = { height: 128, left: 44, right: 10, top: 8, bottom: 20 };
const MAX_BARS = 100;
const MAX_DOTS = 30;

const colour = (index) => COLOURS[index % COLOURS.length];
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const extent = (values) => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];

function swatch(index) {
  const node = element("i", "swatch");
  node.style.background = colour(index);
  return node;
}

// Round values that enclose the range.
function ticks(low, high, count, leastGap = 0) {
  if (!(high - low > Math.abs(high) * 1e-9)) [low, high] = [Math.min(low, 0), high > 0 ? high : low < 0 ? 0 : 1];
  const rough = Math.max((high - low) / count, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.ceil(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function axes(width, [first, last], [low, high]) {
  const levels = ticks(low, high, 4);
  const [bottom, top] = [levels[0], levels.at(-1)];
  const x = (step) => PLOT.left + ((step - first) / (last - first)) * (width - PLOT.left - PLOT.right);
  const y = (value) => PLOT.top + ((top - value) / (top - bottom)) * (PLOT.height - PLOT.top - PLOT.bottom);
  const svg = shape("svg", { width, height: PLOT.height, role: "img" });
  for (const level of levels) {
    svg.append(
      shape("line", { class: "grid", x1: PLOT.left, x2: width - PLOT.right, y1: y(level), y2: y(level) }),
      shape("text", { x: PLOT.left - 6, y: y(level) + 3, "text-anchor": "end" }, formatNumber(level, 4)),
    );
  }
  for (const step of ticks(first, last, width / 45, 1).filter((step) => step >= first && step <= last)) {
    svg.append(shape("text", { x: x(step), y: PLOT.height - 4, "text-anchor": "middle" }, String(step)));
  }
  return { svg, x, y };
}

// Thousands of points are slow to paint. Each stretch keeps its lowest and its highest, so that no spike is lost.
function thinned(points, stretches) {
  const size = Math.ceil(points.length / stretches);
  if (size <= 2) return points;
  const kept = [points[0]];
  for (let start = 0; start < points.length; start += size) {
    const byValue = points.slice(start, start + size).sort((a, b) => a[1] - b[1]);
    kept.push(...[byValue[0], byValue.at(-1)].sort((a, b) => a[0] - b[0]));
  }
  return [...kept, points.at(-1)];
}

function drawCurves(series, steps, width) {
  const values = series.flatMap(({ points }) => points.map(([, value]) => value));
  const plot = axes(width, [steps[0], steps.at(-1)], extent(values));
  // Backwards, so that the first series lies on top.
  for (const [index, { points }] of [...series.entries()].reverse()) {
    const placed = thinned(points, Math.max(1, width / 3)).map(([step, value]) => [plot.x(step).toFixed(1), plot.y(value).toFixed(1)]);
    plot.svg.append(shape("polyline", { class: "curve", points: placed.join(" "), stroke: colour(index) }));
    if (points.length > MAX_DOTS) continue;
    for (const [cx, cy] of placed) plot.svg.append(shape("circle", { cx, cy, r: 2, fill: colour(index) }));
  }
  return plot;
}

// In a long run, a bar is the mean of several steps.
function drawBars(series, steps, width) {
  const size = Math.ceil(steps.length / MAX_BARS);
  const bars = [];
  for (let start = 0; start < steps.length; start += size) {
    const barSteps = steps.slice(start, start + size);
    const heights = series.map(({ at }) => mean(barSteps.map((step) => Math.max(0, at.get(step) ?? 0))));
    bars.push({ from: barSteps[0] - 0.5, to: barSteps.at(-1) + 0.5, heights });
  }
  const tallest = Math.max(...bars.map(({ heights }) => mean(heights) * heights.length));
  const plot = axes(width, [steps[0] - 0.5, steps.at(-1) + 0.5], [0, tallest]);
  for (const { from, to, heights } of bars) {
    const room = plot.x(to) - plot.x(from);
    let level = 0;
    heights.forEach((seconds, index) => {
      const [base, y] = [plot.y(level), plot.y((level += seconds))];
      const box = { x: plot.x(from) + room * 0.12, y, width: room * 0.76, height: base - y };
      plot.svg.append(shape("rect", { ...box, fill: colour(index) }));
    });
  }
  return plot;
}

function followPointer({ svg, x }, series, steps, onStep) {
  const cursor = shape("line", { class: "cursor", y1: PLOT.top, y2: PLOT.height - PLOT.bottom });
  function nearest(event) {
    const distance = (step) => Math.abs(x(step) - event.clientX + left);
    const { left } = svg.getBoundingClientRect();
    return steps.reduce((best, step) => (distance(step) < distance(best) ? step : best));
  }
  svg.onpointermove = (event) => {
    const step = nearest(event);
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(step));
    if (!cursor.isConnected) svg.append(cursor);
    const rows = series.flatMap(({ name, at }, index) =>
      at.has(step) ? [[element("span", "", swatch(index), name), formatNumber(at.get(step), 4)]] : [],
    );
    showTip(event, [["step", String(step)], ...rows]);
  };
  svg.onpointerleave = () => {
    cursor.remove();
    hideTip();
  };
  svg.onclick = (event) => onStep(nearest(event));
}

const latestValues = (series) => series.map(({ points }) => formatNumber(points.at(-1)[1]));

function sharesOfTime(series) {
  if (series.every(({ points }) => points.length === 1)) return latestValues(series).map((value) => `${value} s`);
  const sums = series.map(({ points }) => points.reduce((sum, [, value]) => sum + value, 0));
  const total = sums.reduce((a, b) => a + b) || 1;
  return sums.map((sum) => `${Math.round((100 * sum) / total)}%`);
}

// Returns a function that draws the plots, to call once the layout has given each its width.
function addCharts(parent, charts, draw, summarise, onStep) {
  parent.replaceChildren();
  const plots = charts.map((chart) => {
    const series = chart.series.map((one) => ({ ...one, at: new Map(one.points) }));
    const steps = [...new Set(series.flatMap(({ at }) => [...at.keys()]))].sort((a, b) => a - b);
    const figures = summarise(series);
    const legend = series.map(({ name }, i) => element("span", "", swatch(i), `${name} `, element("b", "", figures[i])));
    const holder = element("div", steps.length > 1 ? "plot" : "");
    parent.append(element("div", "panel", element("h3", "", chart.title), holder, element("div", "legend", legend)));
    return () => {
      // One step, as from `rollout generate`, is no curve: the legend has its values.
      if (steps.length < 2) return;
      const plot = draw(series, steps, holder.clientWidth);
      plot.svg.setAttribute("aria-label", chart.title);
      followPointer(plot, series, steps, onStep);
      holder.replaceChildren(plot.svg);
    };
  });
  return () => plots.forEach((plot) => plot());
}
