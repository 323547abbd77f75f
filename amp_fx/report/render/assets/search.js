// Search over the nodes and the code, and the list of results.
const MOST_RESULTS = 50;

const nodeResult = (node) => ({ node, open: () => select(node) });

// Lower is better. A name counts where it matches whole parts, so h.1 comes before h.10.
function rankOf(node, word) {
  const module = node.module.toLowerCase(), parts = `.${module}.`;
  return [
    module === word,
    parts.endsWith(`.${word}.`),
    node.name.toLowerCase() === word || node.op === word || node.module_type.toLowerCase() === word,
    parts.startsWith(`.${word}.`),
    parts.includes(`.${word}.`),
    module.includes(word),
    node.name.toLowerCase().includes(word) || node.op.includes(word),
    node.text.includes(word),
    true,
  ].indexOf(true);
}

function findNodes(words) {
  const found = allNodes.filter((n) => !isWeight(n) && words.every((word) => n.text.includes(word) || n.line.includes(word)));
  // Within a rank, matrix work comes first, and views last.
  const rank = (n) => 3 * words.reduce((sum, word) => sum + rankOf(n, word), 0) + (n.flops ? 0 : n.kind === "compute" ? 1 : 2);
  return found.map((node) => [rank(node), node]).sort((a, b) => a[0] - b[0]).map(([, node]) => nodeResult(node));
}

// A line that several panes have is listed once, for the pane in view if that has it.
function findLines(query) {
  const graphs = [view.graph, ...report.graphs.filter((graph) => graph !== view.graph)];
  return graphs.flatMap((graph) => {
    const tabs = new Set([view.tab, "after", ...Object.keys(graph.code).filter((tab) => tab !== "diff")]), seen = new Set();
    return [...tabs].flatMap((tab) => (graph.code[tab] ?? "").split("\n").flatMap((line, number) => {
      const text = line.replace(/^[+-]/, "").trim(), at = text.toLowerCase().indexOf(query);
      if (at < 0 || seen.has(text)) return [];
      seen.add(text);
      const start = Math.max(0, at - 40);
      const excerpt = (start ? "\u2026" : "") + text.slice(start, at + 100);
      return [{ title: `${graph.name}, ${tab}, line ${number + 1}`, excerpt, open: () => showLine(graph, tab, number) }];
    }));
  });
}

function search() {
  const query = byId("search").value.toLowerCase().trim();
  if (!query) return showResults(null);
  const nodes = findNodes(query.split(/\s+/)), lines = findLines(query);
  showResults(view.tab === "graph" ? [...nodes, ...lines] : [...lines, ...nodes], MOST_RESULTS);
}

function showResults(results, most = Infinity) {
  view.results = results ?? [];
  view.matches = view.results.map((result) => result.node).filter(Boolean);
  const rows = view.results.slice(0, most).map(({ node, open, title, excerpt }) =>
    node ? card(toneOfNode(node), open, `${node.module} ${node.name}`) : card("other line", open, title, excerpt));
  const lines = view.results.length - view.matches.length;
  const count = plural(view.matches.length, "node") + (lines ? `, ${plural(lines, "line")} of code` : "");
  const all = view.results.length > most && html("button", { class: "link", onclick: () => showResults(results) }, "Show all");
  show(byId("results"), html("p", { class: "dim" }, count), rows, all);
  byId("results").hidden = !results;
  const matches = (view.drawing.matches = new Set(view.matches));
  for (const [node, leaf] of view.drawing.leaves) leaf.element?.classList.toggle("match", matches.has(node));
}
