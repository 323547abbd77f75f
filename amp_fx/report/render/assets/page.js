// The summary, the controls, the search and the details of a node.
const report = JSON.parse(byId("data").textContent);
const allNodes = report.graphs.flatMap((graph) => graph.nodes);
const MOST_RESULTS = 50;
const view = { graph: null, drawing: null, zoom: 1, matches: [] };

for (const graph of report.graphs) {
  const fault = report.summary.first_nonfinite;
  graph.byName = new Map(graph.nodes.map((node) => [node.name, node]));
  for (const node of graph.nodes) {
    Object.assign(node, { graph, casts: [], isFault: fault?.graph === graph.name && fault.node === node.name });
    const words = [node.name, node.op, node.module, node.module_type, node.role, node.dtype, shortName(node.dtype)];
    node.text = [...words, node.rule, node.reason, node.kernel, sourceName(node.source)].join(" ").toLowerCase();
  }
  for (const cast of graph.casts) for (const reader of cast.readers) graph.byName.get(reader).casts.push(cast);
}

function sourceName(source) {
  return report.sources[source]?.name ?? "";
}

function card(tone, action, title, ...lines) {
  const active = action ? { tabindex: 0, onclick: action, onkeydown: (event) => event.key === "Enter" && action() } : {};
  return html("div", { class: `card ${tone}`, ...active }, html("b", {}, title), lines.map((line) => line && html("div", {}, line)));
}

function section(title, items) {
  return items.length > 0 && [html("h2", {}, title), items];
}

function showSummary() {
  const { summary } = report, fault = summary.first_nonfinite;
  const dim = (text) => text && html("span", { class: "dim" }, text);
  const share = (flops) => percent(flops / summary.flops);
  const part = (tone, flops) => html("span", { class: tone, style: `flex:${flops / (summary.flops || 1)}` });
  const rules = (matched) => summary.idle_rules.filter((idle) => idle.matched === matched).map((idle) => card("other", null, idle.rule, idle.note));
  const keptCard = (kept) => {
    const ops = new Set(kept.ops);
    const isKept = (n) => n.rule === kept.rule && ops.has(n.op) && toneOf(n.dtype) !== "low" && (!kept.flops || n.flops);
    const where = kept.flops ? `${share(kept.flops)} of the matrix work` : plural(kept.nodes, "node");
    const names = kept.flops && kept.modules.length ? kept.modules : kept.ops;
    return card("fp32", () => showMatches(allNodes.filter(isKept)),
      `${where}: ${names.slice(0, 4).join(", ")}${names.length > 4 ? ", \u2026" : ""}`, kept.reason);
  };
  const gapCard = (gap) =>
    card("other", () => show(byId("details"), html("h3", {}, gap.kind), html("p", {}, gap.cause), excerpt(gap.source)),
      gap.kind + (gap.module && ` in ${gap.module}`), `${gap.cause}.`,
      gap.flops > gap.low_flops && `${share(gap.flops - gap.low_flops)} of the matrix work runs there in float32.`,
      dim(sourceName(gap.source)), dim(gap.advice));
  const faultCard = fault
    ? card("bad", () => select(allNodes.find((node) => node.isFault)),
      `First value that is not finite: ${fault.module} ${fault.op}, ${fault.phase}`, `${fault.cause}.`, fault.advice)
    : card("low", null, "No NaN and no overflow");
  show(byId("summary"),
    html("h1", {}, "amp_fx report"),
    summary.flops > 0 && [
      html("div", { class: "big" }, percent(summary.coverage)),
      html("p", {}, `of ${quantity(summary.flops, "FLOP")} of matrix work is 16-bit`),
      html("div", { class: "meter" }, part("low", summary.low_flops),
        part("fp32", summary.flops - summary.low_flops - summary.uncaptured_flops), part("other", summary.uncaptured_flops))],
    report.graphs.length > 0 && html("p", { class: "dim" },
      `${plural(report.graphs.length, "graph")}, ${plural(allNodes.length, "node")}. ` +
      `${plural(summary.casts, "cast")} read and write ${quantity(summary.cast_bytes, "B")} before fusion.`),
    section("Numerics", "first_nonfinite" in summary ? [faultCard] : []),
    section("Not captured by Dynamo", summary.uncaptured.map(gapCard)),
    section("Rules that matched nothing", rules(false)),
    section("Rules that were overridden", rules(true)),
    section("Stays in float32", summary.fp32.map(keptCard)),
    section("Warnings", summary.warnings.map((warning) => card("other", null, "", warning))));
}

function excerpt(source) {
  const found = report.sources[source];
  if (!found) return null;
  const indent = Math.min(...found.lines.filter(Boolean).map((line) => line.search(/\S/)));
  const lines = found.lines.map((line, at) =>
    html("span", { class: found.first + at === found.line ? "here" : "" }, `${String(found.first + at).padStart(4)}  ${line.slice(indent)}`));
  return [html("h2", {}, "Source"), html("p", { title: source }, found.name), lines.length > 0 && html("pre", {}, lines)];
}

function showDetails(node) {
  const { graph } = node;
  const link = (text, action) => html("button", { class: "link", onclick: action }, text);
  const stats = (s) => s && `error ${scientific(s.error)}, largest ${scientific(s.largest)}` +
    (s.underflow ? `, ${percent(s.underflow)} underflow` : "") + (s.nonfinite ? `, ${s.nonfinite} not finite` : "");
  const rows = {
    "module": node.module && node.module + (node.module_type && ` (${node.module_type})`),
    "node": node.name + (node.shape ? ` [${node.shape.map((size) => size ?? "?").join(", ")}]` : ""),
    "dtypes": `${node.dtypes_in.map(shortName).join(", ")} \u2192 ${node.dtypes_out.map(shortName).join(", ")}`,
    "role": node.role,
    "decided by": node.rule,
    "work": node.flops && quantity(node.flops, "FLOP") + (node.seconds ? `, about ${(1000 * node.seconds).toPrecision(2)} ms` : ""),
    "kernel": (node.kernel || node.kernel_reason) && [node.kernel || "stock", node.kernel_reason].filter(Boolean).join(": "),
    "runs in": (graph.kernels ?? []).filter((kernel) => kernel.nodes.includes(node.name)).map((kernel) => kernel.name).join(", "),
    "value": stats(node.numerics),
    "gradient": stats(node.gradient),
    "reads": node.inputs.map((name) => graph.byName.get(name)).filter((n) => !isWeight(n)).map((n) => link(n.name, () => select(n))),
    "subgraphs": node.bodies.map((name) => link(name, () => showGraph(report.graphs.find((g) => g.name === name)))),
  };
  const castLine = (cast) => html("p", {},
    `\u25c6 ${cast.value.replace(/.*_parameters_|_$/g, "")}: ${shortName(cast.dtype_in)} \u2192 ${shortName(cast.dtype_out)}, ${quantity(cast.bytes, "B")}`,
    cast.kernels && (cast.kernels.length ? `, in ${cast.kernels.join(", ")}` : ", merged or removed"),
    cast.numerics?.underflow > 0.001 && `, ${percent(cast.numerics.underflow)} underflow`);
  show(byId("details"),
    html("h3", {}, node.op),
    html("p", { id: "reason", class: `card ${toneOf(node.dtype)}` }, node.reason),
    html("dl", {}, Object.entries(rows).map(([key, value]) => value?.length > 0 && [html("dt", {}, key), html("dd", {}, value)])),
    excerpt(node.source),
    section("Casts of its inputs", node.casts.map(castLine)));
}

function redraw() {
  view.drawing.matches = new Set(view.matches);
  show(byId("canvas"), view.drawing.draw(view.zoom));
}

function showGraph(graph) {
  view.graph = graph;
  view.drawing = new Drawing(graph, byId("plumbing").checked, onClick);
  byId("graphs").selectedIndex = report.graphs.indexOf(graph);
  show(byId("tabs"), ["graph", ...Object.keys(graph.code)].map((name) => html("button", { onclick: () => showTab(name) }, name)));
  showTab("graph");
  redraw();
}

function showTab(name) {
  for (const tab of byId("tabs").children) tab.setAttribute("aria-pressed", tab.textContent === name);
  byId("canvas").hidden = byId("controls").hidden = name !== "graph";
  byId("code").hidden = name === "graph";
  const code = view.graph.code[name] ?? "";
  const marked = (line) => html("span", { class: { "+": "added", "-": "removed" }[line[0]] ?? "" }, line || " ");
  show(byId("code"), name === "diff" ? (code || "The rewrite changed nothing.").split("\n").map(marked) : code);
}

// A group stays under the pointer while it opens or closes.
function onClick(item) {
  if (item.node) return mark(item.node);
  const top = item.element.getBoundingClientRect().top;
  view.drawing.setOpen(item, !item.open);
  redraw();
  byId("canvas").scrollTop += item.element.getBoundingClientRect().top - top;
}

function mark(node) {
  document.querySelector(".selected")?.classList.remove("selected");
  view.drawing.selected = node;
  view.drawing.leaves.get(node)?.element.classList.add("selected");
  showDetails(node);
}

function select(node) {
  const isHidden = node.kind === "plumbing" && !byId("plumbing").checked;
  if (isHidden) byId("plumbing").checked = true;
  if (isHidden || node.graph !== view.graph) showGraph(node.graph);
  showTab("graph");
  view.drawing.reveal(node);
  redraw();
  mark(node);
  byId("results").hidden = true;
  const canvas = byId("canvas"), frame = canvas.getBoundingClientRect();
  const box = view.drawing.leaves.get(node)?.element.getBoundingClientRect() ?? frame;
  canvas.scrollBy(box.x + box.width / 2 - frame.x - frame.width / 2, box.y + box.height / 2 - frame.y - frame.height / 2);
}

function showMatches(nodes) {
  view.matches = nodes ?? [];
  const results = view.matches.slice(0, MOST_RESULTS).map((node) =>
    card(toneOf(node.dtype), () => select(node), `${node.module} ${node.name}`));
  const more = view.matches.length > MOST_RESULTS ? `, the first ${MOST_RESULTS} shown` : "";
  show(byId("results"), html("p", { class: "dim" }, plural(view.matches.length, "node") + more), results);
  byId("results").hidden = !nodes;
  const matches = (view.drawing.matches = new Set(view.matches));
  for (const [node, leaf] of view.drawing.leaves) leaf.element?.classList.toggle("match", matches.has(node));
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = allNodes.filter((node) => !isWeight(node) && words.every((word) => node.text.includes(word)));
  const rank = (node) => (node.kind === "compute" ? 0 : 2) + (words.includes(node.module.toLowerCase()) || words.includes(node.name) ? 0 : 1);
  showMatches(words.length ? found.sort((a, b) => rank(a) - rank(b)) : null);
}

function wireControls() {
  const redrawAfter = (change) => () => (change(), redraw());
  const zoomBy = (factor) => redrawAfter(() => (view.zoom = Math.min(3, Math.max(0.1, view.zoom * factor))));
  show(byId("graphs"), report.graphs.map((g) => html("option", {}, g.name + (g.calls > 1 ? ` \u00d7${g.calls}` : ""))));
  byId("graphs").hidden = report.graphs.length === 1;
  byId("graphs").onchange = (event) => showGraph(report.graphs[event.target.selectedIndex]);
  byId("plumbing").onchange = () => showGraph(view.graph);
  byId("unfold").onclick = redrawAfter(() => view.drawing.unfold(true));
  byId("fold").onclick = redrawAfter(() => view.drawing.unfold(false));
  byId("smaller").onclick = zoomBy(0.8);
  byId("larger").onclick = zoomBy(1.25);
  byId("search").oninput = search;
  byId("search").onkeydown = (event) => {
    if (event.key === "Enter" && view.matches.length) select(view.matches[0]);
  };
  document.onkeydown = (event) => {
    if (event.key === "Escape") showMatches(null);
    if (event.key === "/" && event.target !== byId("search")) (event.preventDefault(), byId("search").focus());
  };
}

showSummary();
show(byId("plots"),
  report.curve && curvePlot(report.curve),
  allNodes.some((node) => node.numerics) && depthPlot(allNodes, select));
if (report.graphs.length) {
  wireControls();
  show(byId("details"), html("p", { class: "dim" }, "Click a node for its reason and source, or a module to open it."));
  const fault = allNodes.find((node) => node.isFault);
  if (fault) select(fault);
  else showGraph(report.graphs.reduce((a, b) => (b.nodes.length > a.nodes.length ? b : a)));
} else {
  byId("main").hidden = true;
  document.body.classList.add("no-graphs");
}
