// Helpers that build elements and format values. Strings become text nodes, never markup.
function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const byId = (id) => document.getElementById(id);
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function show(element, ...children) {
  element.replaceChildren();
  fill(element, {}, children);
}

const report = JSON.parse(byId("data").textContent);
const shortName = (dtype) => report.formats.short[dtype] ?? dtype ?? "";
const formatOf = (node) => node.format ?? shortName(node.dtype);
// A tone is the CSS class that gives an element its colour.
const toneOf = (dtype) => (report.formats.half.includes(dtype) ? "low" : dtype === "float32" ? "fp32" : "other");
const toneOfNode = (node) => (node.format ? "quantized" : toneOf(node.dtype));
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
// JSON carries NaN and infinity as strings.
const scientific = (x) => (typeof x === "number" ? (x ? x.toExponential(1).replace(/[+-](?=\d$)/, "$&0") : "0") : (x ?? "unknown"));

function card(tone, action, title, ...lines) {
  const active = action ? { tabindex: 0, onclick: action, onkeydown: (event) => event.key === "Enter" && action() } : {};
  return html("div", { class: `card ${tone}`, ...active }, html("b", {}, title), lines.map((line) => line && html("div", {}, line)));
}

function section(title, items) {
  return items.length > 0 && [html("h2", {}, title), items];
}

// A page in a notebook's frame, or from a file, may not use navigator.clipboard. A selection alone
// would lose the final newline.
function copyable(text) {
  const block = html("pre", {}, text);
  const write = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
  const copy = (event) => {
    getSelection().selectAllChildren(block);
    document.addEventListener("copy", write);
    event.target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    document.removeEventListener("copy", write);
  };
  return html("div", { class: "copyable" }, html("button", { onclick: copy }, "Copy"), block);
}

const folded = (title, content) => html("details", {}, html("summary", {}, title), content);

function percent(share) {
  const shown = share > 0 && share < 1 ? Math.min(Math.max(share, 0.001), 0.999) : share;
  return `${(100 * shown).toFixed(1)}%`;
}

function quantity(amount, unit) {
  const power = Math.min(5, Math.max(0, Math.floor(Math.log10(amount || 1) / 3)));
  return `${Number((amount / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}
