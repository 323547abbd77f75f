// The two scatter plots: error by depth, and the tuner's speed against error.
const PLOT = { width: 356, height: 190, left: 42, right: 26, top: 20, bottom: 32 };

// Maps values to 0..1. On a log scale, zero sits at the low end. What is not finite lies beyond 1.
function scale(values, isLog) {
  const usable = values.filter((v) => Number.isFinite(v) && (!isLog || v > 0)).map(isLog ? Math.log10 : Number);
  let low = usable.reduce((a, b) => Math.min(a, b), usable[0] ?? 0);
  let high = usable.reduce((a, b) => Math.max(a, b), low);
  const rough = (high - low || 1) / 5, power = 10 ** Math.floor(Math.log10(rough));
  const step = isLog ? Math.ceil(rough) : power * [1, 2, 5, 10].find((n) => n * power >= rough);
  low = Math.floor(low / step) * step - (isLog && values.includes(0) ? step : 0);
  high = Math.max(Math.ceil(high / step) * step, low + step);
  const ticks = Array.from({ length: Math.round((high - low) / step) + 1 }, (_, n) => {
    const value = low + n * step;
    const label = isLog ? (n === 0 && values.includes(0) ? "0" : `1e${value}`) : `${Number(value.toPrecision(4))}`;
    return { at: (value - low) / (high - low), label };
  });
  const at = (v) => (Number.isFinite(v) ? Math.max(0, ((isLog ? Math.log10(v) : v) - low) / (high - low)) : 1.06);
  return { at, ticks };
}

function scatter({ id, points, xLabel, logX, logY, limit, joined }) {
  const { width, height, left, right, top, bottom } = PLOT;
  const hasLimit = Number.isFinite(limit);
  const xs = scale([...points.map((p) => p.x), ...(hasLimit ? [limit] : [])], logX);
  const ys = scale(points.map((p) => p.y), logY);
  const x = (at) => left + at * (width - left - right), y = (at) => height - bottom - at * (height - top - bottom);
  const place = (p) => ({ cx: x(xs.at(p.x)), cy: y(ys.at(p.y)) });
  const radius = points.length > 150 ? 1.8 : 3;
  const isFinite = (p) => Number.isFinite(p.x) && Number.isFinite(p.y);
  const cross = ({ cx, cy }) => svg("path", { class: "nonfinite", d: `M${cx - 3} ${cy - 3}l6 6m0 -6l-6 6` });
  const plot = svg("svg", { id, class: "plot", viewBox: `0 0 ${width} ${height}` },
    ys.ticks.map(({ at, label }) => [
      svg("line", { class: "grid", x1: x(0), x2: x(1), y1: y(at), y2: y(at) }),
      svg("text", { x: left - 6, y: y(at) + 3, "text-anchor": "end" }, label)]),
    xs.ticks.map(({ at, label }) => svg("text", { x: x(at), y: y(0) + 14, "text-anchor": "middle" }, label)),
    svg("text", { x: x(0.5), y: height - 5, "text-anchor": "middle" }, xLabel),
    hasLimit && svg("line", { class: "limit", x1: x(xs.at(limit)), x2: x(xs.at(limit)), y1: y(0), y2: y(1) }),
    joined && svg("polyline", { class: "trace", points: points.filter(isFinite).map(place).map((p) => `${p.cx},${p.cy}`).join(" ") }),
    points.map((p) =>
      svg("circle", {
        class: `point ${p.tone}${isFinite(p) ? "" : " hollow"}`, ...place(p),
        r: p.large || !isFinite(p) ? 5 : radius, onclick: () => p.choose?.(),
      }, svg("title", {}, p.title))),
    points.filter((p) => !isFinite(p)).map(place).map(cross));
  return [plot, !points.every(isFinite) && html("p", { class: "dim legend" }, "\u00d7 marks NaN or infinity, off the scale.")];
}

// `largest` leaves out what is not finite. The infinities of a mask are no error.
const errorOf = (stats) => (stats?.has_nan ? "NaN" : stats?.error);
const largestOf = (stats) => (stats?.nonfinite ? "not finite" : stats?.largest);
const MEASURES = {
  "error": (node) => errorOf(node.numerics),
  "largest value": (node) => largestOf(node.numerics),
  "gradient error": (node) => errorOf(node.gradient),
  "largest gradient": (node) => largestOf(node.gradient),
};

function depthPlot(nodes, choose) {
  const holder = html("div", {});
  const draw = (name) => {
    const points = nodes.filter((node) => node.kind === "compute" && MEASURES[name](node) != null).map((node, depth) => {
      const value = MEASURES[name](node);
      const title = `${node.module} ${node.op}: ${scientific(value)}`;
      const tone = typeof value === "number" && !node.isFault ? toneOfNode(node) : "bad";
      return { x: depth, y: value, tone, title, large: node.isFault, choose: () => choose(node) };
    });
    show(holder, scatter({ id: "depth", points, xLabel: "nodes, in the order that they run", logY: true }));
  };
  const names = Object.keys(MEASURES).filter((name) => nodes.some((node) => MEASURES[name](node) != null));
  draw("error");
  const menu = html("select", { "aria-label": "Measure", onchange: (event) => draw(event.target.value) },
    names.map((name) => html("option", {}, name)));
  return [html("h2", {}, "By depth, against float32", menu), holder];
}

function curvePlot({ points, tolerance, metric }) {
  const describe = (p) =>
    `${p.label}${p.label && ": "}${metric} ${scientific(p.error)}, an estimated ${Number(p.speedup).toFixed(2)}\u00d7` +
    (p.share === null ? "" : `, ${percent(p.share)} of the matrix work lowered`);
  const drawn = points.map((p) => ({
    x: p.error, y: p.speedup, large: p.chosen, title: describe(p),
    tone: `${typeof p.error !== "number" ? "bad" : p.error > (tolerance ?? Infinity) ? "fp32" : "low"}${p.chosen ? " chosen" : ""}`,
  }));
  const xLabel = tolerance === null ? metric : `${metric}, with the tolerance of ${scientific(tolerance)} dashed`;
  return [
    html("h2", {}, `Estimated speed-up against ${metric}`),
    scatter({ id: "curve", points: drawn, xLabel, logX: true, limit: tolerance, joined: true }),
    html("p", { class: "dim" }, "The speed is the cost model's estimate for the matrix work, over float32. It was not timed."),
    points.filter((p) => p.chosen).map((p) => html("p", { class: "card low" }, `${describe(p)}. This is the search's own figure.`)),
  ];
}
