// The controls, the code panes and the details of a node.
const graphNamed = new Map(report.graphs.map((graph) => [graph.name, graph]));
const view = { graph: null, drawing: null, zoom: 1, tab: "graph", matches: [], results: [] };

// A subgraph's nodes come before the first node that runs it.
function inRunOrder(graph, seen) {
  if (seen.has(graph)) return [];
  seen.add(graph);
  return graph.nodes.flatMap((node) => [...node.bodies.flatMap((name) => inRunOrder(graphNamed.get(name), seen)), node]);
}

const visited = new Set();
const allNodes = report.graphs.flatMap((graph) => inRunOrder(graph, visited));

// A node of a shared graph is named for one user of that graph. These are its names in them all.
function modulesOf({ module }, users) {
  const own = users.find((user) => `${module}.`.startsWith(`${user}.`));
  return own ? [...new Set([module, ...users.map((user) => user + module.slice(own.length))])] : [module];
}

// A graph comes before its subgraphs, whose users are the modules of the nodes that run them.
for (const graph of report.graphs) {
  const fault = report.summary.first_nonfinite;
  graph.byName = new Map(graph.nodes.map((node) => [node.name, node]));
  graph.users = [...new Set(graph.callers?.flatMap((node) => node.modules) ?? graph.served)];
  for (const node of graph.nodes) {
    Object.assign(node, { graph, casts: [], isFault: fault?.graph === graph.name && fault.node === node.name });
    node.modules = modulesOf(node, graph.users);
    for (const name of node.bodies) (graphNamed.get(name).callers ??= []).push(node);
    indexForSearch(node);
  }
  for (const cast of graph.casts) for (const reader of cast.readers) graph.byName.get(reader).casts.push(cast);
}

for (const culprit of report.summary.culprits ?? []) {
  culprit.at = graphNamed.get(culprit.graph)?.byName.get(culprit.node);
  if (culprit.at) culprit.at.culprit ??= culprit;
}

function sourceName(source) {
  return report.sources[source]?.name ?? "";
}

function excerpt(source) {
  const found = report.sources[source];
  if (!found) return null;
  const line = html("span", { class: "here" }, `${found.line}  ${found.text}`);
  return [html("h2", {}, "Source"), html("p", {}, found.name), found.text !== "" && html("pre", {}, line)];
}

// In a narrow window the panel lies below the graph. Only the user's own action may scroll the page.
function showInDetails(...children) {
  show(byId("details"), children);
  byId("details").scrollTop = 0;
  if (navigator.userActivation?.isActive) byId("details").scrollIntoView({ block: "nearest" });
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
    "computes in": node.format && `${node.format}, with a scale for each ${report.formats.scaling[node.format]}`,
    "also runs as": node.modules.slice(1).join(", "),
    "shared by": node.modules.length === 1 && graph.served.length > 1 && graph.served.join(", "),
    "role": node.role,
    "decided by": node.rule,
    "work": node.flops && quantity(node.flops, "FLOP") + (node.seconds ? `, about ${(1000 * node.seconds).toPrecision(2)} ms` : ""),
    "kernel": (node.kernel || node.kernel_reason) && [node.kernel || "stock", node.kernel_reason].filter(Boolean).join(": "),
    "runs in": (graph.kernels ?? []).filter((kernel) => kernel.nodes.includes(node.name)).map((kernel) => kernel.name).join(", "),
    "value": stats(node.numerics),
    "gradient": stats(node.gradient),
    "reads": node.inputs.map((name) => graph.byName.get(name)).filter((n) => !isWeight(n)).map((n) => link(n.name, () => select(n))),
    "subgraphs": node.bodies.map((name) => link(name, () => showGraph(graphNamed.get(name)))),
  };
  const castLine = (cast) => html("p", {},
    `\u25c6 ${cast.value.replace(/.*_parameters_|_$/g, "")}: ${shortName(cast.dtype_in)} \u2192 ${shortName(cast.dtype_out)}, ${quantity(cast.bytes, "B")}`,
    cast.kernels && (cast.kernels.length ? `, in ${cast.kernels.join(", ")}` : ", merged or removed"),
    cast.numerics?.underflow > 0.001 && `, ${percent(cast.numerics.underflow)} underflow`);
  const savedLine = ({ shape, format, nbytes, reason }) => html("p", { class: "saved" },
    `[${shape.join(", ")}] ${format}`, nbytes > 0 && `, ${quantity(nbytes, "B")}`, reason && `: ${reason}`);
  showInDetails(
    html("h3", {}, node.op),
    html("p", { id: "reason", class: `card ${toneOfNode(node)}` }, node.reason),
    node.culprit && section("A culprit", [html("p", {}, node.culprit.advice), node.culprit.tried && triedRules(node.culprit.tried)]),
    html("dl", {}, Object.entries(rows).map(([key, value]) => value?.length > 0 && [html("dt", {}, key), html("dd", {}, value)])),
    excerpt(node.source),
    section("Casts of its inputs", node.casts.map(castLine)),
    section("Kept for backward", (node.saved ?? []).map(savedLine)));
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
  view.tab = name;
  for (const tab of byId("tabs").children) tab.setAttribute("aria-pressed", tab.textContent === name);
  byId("canvas").hidden = byId("controls").hidden = name !== "graph";
  byId("code").hidden = name === "graph";
  const code = view.graph.code[name] ?? "";
  const tones = name === "diff" ? { "+": "added", "-": "removed" } : {};
  const lines = (code || (name === "diff" ? "The rewrite changed nothing." : "")).split("\n");
  show(byId("code"), lines.map((line) => html("span", { class: tones[line[0]] ?? "" }, line || " ")));
}

function showLine(graph, tab, number) {
  if (graph !== view.graph) showGraph(graph);
  showTab(tab);
  byId("results").hidden = true;
  byId("code").children[number].classList.add("found");
  byId("code").children[number].scrollIntoView({ block: "center" });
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
  document.querySelector(".key.quantized").hidden = !allNodes.some((node) => node.format);
  byId("search").oninput = search;
  byId("search").onkeydown = (event) => {
    if (event.key === "Enter" && view.results.length) view.results[0].open();
  };
  document.onkeydown = (event) => {
    if (event.key === "Escape") showResults(null);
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
