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

const SHORT = { bfloat16: "bf16", float16: "fp16", float32: "fp32", float64: "fp64" };
const shortName = (dtype) => SHORT[dtype] ?? dtype ?? "";
const toneOf = (dtype) => ({ bfloat16: "low", float16: "low", float32: "fp32" })[dtype] ?? "other";
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
// JSON carries NaN and infinity as strings.
const scientific = (x) => (typeof x === "number" ? (x ? x.toExponential(1) : "0") : (x ?? "unknown"));

function percent(share) {
  const shown = share > 0 && share < 1 ? Math.min(Math.max(share, 0.001), 0.999) : share;
  return `${(100 * shown).toFixed(1)}%`;
}

function quantity(amount, unit) {
  const power = Math.min(5, Math.max(0, Math.floor(Math.log10(amount || 1) / 3)));
  return `${Number((amount / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}
