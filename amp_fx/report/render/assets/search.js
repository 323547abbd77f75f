// Search over the nodes and the code, and the list of results.
const MOST_RESULTS = 50;

const nodeResult = (node, module = node.module) => ({ node, module, open: () => select(node) });

function indexForSearch(node) {
  const names = [node.name, node.op, node.module_type, sourceName(node.source)];
  node.names = names.join(" ").toLowerCase();
  node.text = [...names, node.role, node.dtype, formatOf(node), node.rule, node.reason, node.kernel].join(" ").toLowerCase();
  node.line = (report.sources[node.source]?.text ?? "").toLowerCase();
}

// A format finds the nodes that compute in it, and not the reasons that say why others do not.
function matches(node, module, term) {
  if (module.includes(term)) return true;
  if (Object.hasOwn(report.formats.names, term)) return formatOf(node) === report.formats.names[term] || node.names.includes(term);
  return node.text.includes(term) || node.line.includes(term) || Boolean(node.kept?.[1].toLowerCase().includes(term));
}

// Lower is better. A name counts where it matches whole parts, so h.1 comes before h.10.
function rankOf(node, module, word) {
  const parts = `.${module}.`;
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

// A node of a shared graph is listed once, under the module that matches best.
function findNodes(terms) {
  const byRank = (a, b) => a.rank - b.rank;
  const found = allNodes.filter((node) => !isWeight(node)).flatMap((node) => {
    const kind = node.flops ? 0 : node.kind === "compute" ? 1 : 2; // matrix work first, and views last
    const ranked = node.modules
      .filter((module) => terms.every((term) => matches(node, module.toLowerCase(), term)))
      .map((module) => ({ node, module, rank: terms.reduce((sum, term) => sum + 3 * rankOf(node, module.toLowerCase(), term), kind) }));
    return ranked.sort(byRank).slice(0, 1);
  });
  return found.sort(byRank).map(({ node, module }) => nodeResult(node, module));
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
  const nodes = findNodes(query.match(/\bnot \S+|\S+/g)), lines = findLines(query);
  showResults(view.tab === "graph" ? [...nodes, ...lines] : [...lines, ...nodes], MOST_RESULTS);
}

function showResults(results, most = Infinity) {
  view.results = results ?? [];
  view.matches = view.results.map((result) => result.node).filter(Boolean);
  const rows = view.results.slice(0, most).map(({ node, module, open, title, excerpt }) =>
    node ? card(toneOfNode(node), open, `${module} ${node.name}`) : card("other line", open, title, excerpt));
  const lines = view.results.length - view.matches.length;
  const count = plural(view.matches.length, "node") + (lines ? `, ${plural(lines, "line")} of code` : "");
  const all = view.results.length > most && html("button", { class: "link", onclick: () => showResults(results) }, "Show all");
  show(byId("results"), html("p", { class: "dim" }, count), rows, all);
  byId("results").hidden = !results;
  view.drawing.matches = new Set(view.matches);
  for (const [node, leaf] of view.drawing.leaves) leaf.element?.classList.toggle("match", view.drawing.matches.has(node));
}
