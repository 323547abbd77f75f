// Building elements. Strings become text nodes, never markup.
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

const SHORT = { bfloat16: "bf16", float16: "fp16", float32: "fp32", float64: "fp64", float8_e4m3fn: "fp8" };
const shortName = (dtype) => SHORT[dtype] ?? dtype ?? "";
const toneOf = (dtype) => ({ bfloat16: "low", float16: "low", float32: "fp32" })[dtype] ?? "other";
const is8Bit = (node) => node.role === "low" && ["int8", "float8_e4m3fn"].includes(node.dtype);
const toneOfNode = (node) => (is8Bit(node) ? "eight" : toneOf(node.dtype));
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
// JSON carries NaN and infinity as strings.
const scientific = (x) => (typeof x === "number" ? (x ? x.toExponential(1) : "0") : (x ?? "unknown"));

function card(tone, action, title, ...lines) {
  const active = action ? { tabindex: 0, onclick: action, onkeydown: (event) => event.key === "Enter" && action() } : {};
  return html("div", { class: `card ${tone}`, ...active }, html("b", {}, title), lines.map((line) => line && html("div", {}, line)));
}

function section(title, items) {
  return items.length > 0 && [html("h2", {}, title), items];
}

// A page in a notebook's frame, or from a file, may not use navigator.clipboard.
function copyable(text) {
  const block = html("pre", {}, text);
  const copy = (event) => {
    getSelection().selectAllChildren(block);
    event.target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  };
  return html("div", { class: "copyable" }, html("button", { onclick: copy }, "Copy"), block);
}

function percent(share) {
  const shown = share > 0 && share < 1 ? Math.min(Math.max(share, 0.001), 0.999) : share;
  return `${(100 * shown).toFixed(1)}%`;
}

function quantity(amount, unit) {
  const power = Math.min(5, Math.max(0, Math.floor(Math.log10(amount || 1) / 3)));
  return `${Number((amount / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}
