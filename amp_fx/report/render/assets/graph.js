// The graph, folded by module. dagre lays out each open group on its own, and no group has more
// than MOST_CHILDREN, so the cost of a click does not grow with the graph.
const MOST_CHILDREN = 40, FIRST_VIEW = 44;
const ENTRY = "entry";
const CHARACTER = 7, ROW = 24, HEADER = 24, PADDING = 10;

const isWeight = (node) => node.kind === "input" && (/_(parameters|buffers)_/.test(node.name) || !node.shape);
const clip = (text, most) => (text.length > most ? `\u2026${text.slice(1 - most)}` : text);

class Drawing {
  constructor(graph, withPlumbing, onSelect) {
    this.onSelect = onSelect;
    this.leaves = new Map();
    this.matches = new Set();
    const shown = graph.nodes.filter((n) => !isWeight(n) && (withPlumbing || n.kind !== "plumbing"));
    const leaves = shown.map((node) => ({ node, path: node.module ? node.module.split(".") : [], label: "" }));
    for (const leaf of leaves) this.leaves.set(leaf.node, leaf);
    this.root = this.group("", this.nest(leaves, 0));
    this.connect(graph);
    this.openFirstView();
  }

  // Only neighbours are grouped, so that a module that runs twice makes no cycle.
  nest(leaves, depth) {
    const items = [];
    for (let start = 0, end; start < leaves.length; start = end) {
      const name = leaves[start].path[depth];
      for (end = start + 1; name !== undefined && leaves[end]?.path[depth] === name; ) end++;
      if (name === undefined) {
        items.push(leaves[start]);
        continue;
      }
      const inside = this.nest(leaves.slice(start, end), depth + 1);
      const isList = inside.every((item) => /^\d+(\.|$)/.test(item.label));
      if (inside.length > 1 && !isList) items.push(this.group(name, inside));
      else for (const item of inside) items.push(Object.assign(item, { label: item.label ? `${name}.${item.label}` : name }));
    }
    return items;
  }

  group(label, children) {
    while (children.length > MOST_CHILDREN) {
      const size = Math.min(MOST_CHILDREN, Math.ceil(Math.sqrt(children.length))), parts = [];
      for (let at = 0; at < children.length; at += size) {
        const part = children.slice(at, at + size);
        const [first, last] = [part[0].first ?? part[0].label, part.at(-1).last ?? part.at(-1).label];
        const ends = { first: first || part[0].node.name, last: last || part.at(-1).node.name };
        parts.push(Object.assign(this.group(`${ends.first} \u2026 ${ends.last}`, part), ends));
      }
      children = parts;
    }
    const group = { label, children, edges: new Map(), size: 0, tones: { quantized: 0, low: 0, fp32: 0, other: 0 } };
    children.forEach((child, index) => {
      Object.assign(child, { parent: group, index });
      group.size += child.size ?? 1;
      group.isFault ||= child.isFault ?? child.node?.isFault;
      if (child.node) group.tones[toneOfNode(child.node)]++;
      else for (const tone in group.tones) group.tones[tone] += child.tones[tone];
    });
    return group;
  }

  static lineage(item) {
    const items = [];
    for (; item; item = item.parent) items.unshift(item);
    return items;
  }

  // An edge joins the two children of the smallest group that holds both of its ends. Inside
  // the group that it enters, it goes on from that group's entry.
  connect(graph) {
    const behind = new Map(); // for each node, the nearest that are drawn: itself, or its sources
    for (const node of graph.nodes) {
      const sources = new Set(node.inputs.flatMap((name) => [...(behind.get(name) ?? [])]));
      const leaf = this.leaves.get(node);
      behind.set(node.name, leaf ? [leaf] : sources);
      if (!leaf) continue;
      const to = Drawing.lineage(leaf);
      for (const source of sources) {
        const from = Drawing.lineage(source);
        const depth = from.findIndex((item, at) => item !== to[at]);
        const tone = toneOf(source.node.dtypes_out[0]);
        const join = (start, end) => end.parent.edges.set(`${start} ${end.index}`, { from: start, to: end.index, tone });
        join(from[depth].index, to[depth]);
        for (const inner of to.slice(depth + 1)) join(ENTRY, inner);
      }
    }
  }

  // Of a run of similar blocks, only the first is opened.
  openFirstView() {
    this.unfold(false);
    let visible = this.root.children.length;
    const queue = [...this.root.children];
    for (const item of queue) {
      const repeats = item.parent.children.slice(0, item.index).some((other) => other.size === item.size);
      const fits = item.children && visible + item.children.length <= FIRST_VIEW;
      if (fits && (!repeats || this.root.size <= FIRST_VIEW / 2)) {
        item.open = true;
        visible += item.children.length;
        queue.push(...item.children);
      }
    }
  }

  unfold(open, item = this.root) {
    Object.assign(item, { open: open || item === this.root, box: null });
    for (const child of item.children) if (child.children) this.unfold(open, child);
  }

  setOpen(group, open) {
    if (group.open === open) return;
    group.open = open;
    for (const item of Drawing.lineage(group)) item.box = null;
  }

  reveal(node) {
    for (const item of Drawing.lineage(this.leaves.get(node)?.parent)) this.setOpen(item, true);
  }

  texts(item) {
    const { node } = item;
    if (!node) return [`${item.open ? "\u25be" : "\u25b8"} ${clip(item.label, 44)}`, item.open ? "" : plural(item.size, "node")];
    const name = node.kind === "input" ? node.name : node.op.replace("scaled_dot_product_", "");
    const casts = node.casts.length ? ` ${"\u25c6".repeat(Math.min(node.casts.length, 4))}` : "";
    return [(item.label && `${clip(item.label, 30)}: `) + clip(name, 28), formatOf(node) + casts];
  }

  layOut(item) {
    if (item.box) return item.box;
    const width = Math.max(this.texts(item).join("  ").length * CHARACTER + 2 * PADDING, item.node ? 0 : 190);
    if (!item.open) return (item.box = { width, height: item.node ? ROW : ROW + 6 });
    const layout = new dagre.graphlib.Graph();
    layout.setGraph({ ranksep: 16, nodesep: 14, edgesep: 10 });
    for (const child of item.children) {
      const { width, height } = this.layOut(child);
      layout.setNode(`${child.index}`, { width, height });
    }
    const edges = [...item.edges.values()], forks = edges.filter((edge) => edge.from === ENTRY).length > 1;
    if (forks) layout.setNode(ENTRY, { width: 4, height: 4 });
    for (const { from, to, tone } of edges) if (forks || from !== ENTRY) layout.setEdge(`${from}`, `${to}`, { tone });
    if (item.children.length) dagre.layout(layout);
    const inner = { width: 0, height: 0, ...layout.graph() };
    const outer = Math.max(width, inner.width + 2 * PADDING);
    return (item.box = { width: outer, height: inner.height + HEADER + PADDING, left: (outer - inner.width) / 2, layout });
  }

  draw(zoom) {
    const { width, height } = this.layOut(this.root);
    const arrows = ["low", "fp32", "other"].map((tone) =>
      svg("marker", { id: `arrow-${tone}`, class: tone, refX: 4, refY: 2.5, markerWidth: 5, markerHeight: 5, orient: "auto" },
        svg("path", { d: "M0 0L4.5 2.5L0 5z" })));
    const size = { viewBox: `0 0 ${width} ${height}`, width: width * zoom, height: height * zoom };
    return svg("svg", size, svg("defs", {}, arrows), this.contents(this.root));
  }

  contents(group) {
    const { layout, left } = group.box;
    const edges = layout.edges().map((name) => layout.edge(name)).map(({ tone, points }) =>
      svg("path", { class: `edge ${tone}`, d: smooth(points), "marker-end": `url(#arrow-${tone})` }));
    const entry = layout.node(ENTRY);
    if (entry) edges.push(svg("circle", { class: "part other", cx: entry.x, cy: entry.y, r: 3.5 }));
    const items = group.children.map((child) => this.item(child, layout.node(`${child.index}`)));
    return svg("g", { transform: `translate(${left} ${HEADER})` }, edges, items);
  }

  item(item, { x, y, width, height }) {
    const { node } = item, [title, note] = this.texts(item);
    const classes = node
      ? ["node", node.isFault ? "bad" : toneOfNode(node), node === this.selected && "selected", this.matches.has(node) && "match"]
      : ["group", item.open && "open", item.isFault && !item.open && "bad"];
    const attributes = {
      class: ["item", ...classes].filter(Boolean).join(" "),
      transform: `translate(${x - width / 2} ${y - height / 2})`,
      onclick: (event) => (event.stopPropagation(), this.onSelect(item)),
    };
    return (item.element = svg("g", attributes,
      svg("rect", { class: "box", width, height, rx: 5 }),
      svg("text", { x: PADDING, y: ROW / 2 }, title),
      svg("text", { class: "dim", x: width - PADDING, y: ROW / 2, "text-anchor": "end" }, note),
      !node && (item.open ? this.contents(item) : this.shares(item, width))));
  }

  shares(group, width) {
    let x = PADDING;
    return Object.entries(group.tones).map(([tone, count]) => {
      const part = ((width - 2 * PADDING) * count) / group.size;
      return svg("rect", { class: `part ${tone}`, x: (x += part) - part, y: ROW - 2, width: part, height: 4 });
    });
  }
}

function smooth(points) {
  let path = `M${points[0].x} ${points[0].y}`;
  for (let at = 1; at < points.length - 1; at++) {
    const [here, next] = [points[at], points[at + 1]], share = at === points.length - 2 ? 1 : 0.5;
    path += `Q${here.x} ${here.y} ${here.x + (next.x - here.x) * share} ${here.y + (next.y - here.y) * share}`;
  }
  return path;
}
