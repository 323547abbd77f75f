// The cards on the left.
const dim = (text) => text && html("span", { class: "dim" }, text);
const some = (names) => names.slice(0, 4).join(", ") + (names.length > 4 ? ", \u2026" : "");
const shareOfWork = (flops) => `${percent(flops / report.summary.flops)} of the matrix work`;

function showPlace(title, cause, source) {
  showInDetails(html("h3", {}, title), html("p", {}, cause), excerpt(source));
}

function keptCard(tone, kept) {
  const names = kept.flops && kept.modules.length ? kept.modules : kept.ops;
  const counts = (node) => node.kept?.[0] === kept.rule && node.kept[1] === kept.reason;
  return card(tone, () => showResults(allNodes.filter(counts).map((node) => nodeResult(node))),
    `${plural(kept.nodes, "node")}${kept.flops ? `, ${shareOfWork(kept.flops)}` : ""}: ${some(names)}`, kept.reason);
}

function findingCard({ tone, title, lines, source }) {
  const open = source && (() => showPlace(title, lines.join(" "), source));
  return card(`${tone} finding`, open, title, ...lines, dim(sourceName(source)));
}

const triedRules = ({ rules, file }) => [copyable(rules), folded("As a whole policy file", copyable(file))];

// One card for each place in the source, however many modules run it.
function uncapturedCards(uncaptured) {
  const places = new Map();
  for (const place of uncaptured) {
    const key = JSON.stringify([place.kind, place.source, place.cause]);
    places.set(key, [...(places.get(key) ?? []), place]);
  }
  return [...places.values()].map((found) => {
    const [place] = found, modules = some(found.map((each) => each.module).filter(Boolean));
    const flops = found.reduce((sum, each) => sum + each.flops - each.low_flops, 0);
    return card("other uncaptured", () => showPlace(place.kind, place.cause, place.source),
      place.kind + (modules && ` in ${modules}`), `${place.cause}.`, flops > 0 && `${shareOfWork(flops)} runs there in float32.`,
      dim(sourceName(place.source)), dim(place.advice));
  });
}

function faultCard(fault) {
  const node = allNodes.find((each) => each.isFault);
  const title = `First value that is not finite: ${fault.module} ${fault.op}`.trim();
  const open = () => (node ? select(node) : showPlace(fault.op, fault.cause, fault.source));
  return card("bad", open, `${title}, ${fault.phase}`, `${fault.cause}.`, dim(sourceName(fault.source)), fault.advice);
}

function numericsCards({ first_nonfinite: fault, is_too_far: isTooFar }) {
  const cards = [...report.findings.numerics.map(findingCard), ...(fault ? [faultCard(fault)] : [])];
  return isTooFar && report.repair ? [...cards, folded("Copy that repair", triedRules(report.repair))] : cards;
}

function culpritCard({ at, module, op, cause, source, error, advice }) {
  const size = typeof error === "number" ? `, an error of about ${scientific(error)}` : "";
  return card("fp32 culprit", at && (() => select(at)), `${module} ${op}`, `${cause}${size}.`, advice, dim(sourceName(source)));
}

function showSummary() {
  const { summary } = report;
  const part = (tone, flops) => html("span", { class: tone, style: `flex:${flops / (summary.flops || 1)}` });
  const rules = (matched) => summary.idle_rules.filter((idle) => idle.matched === matched).map((idle) => card("other", null, idle.rule, idle.note));
  const [share, ...rest] = report.headline.split(" ");
  show(byId("summary"),
    html("h1", {}, "amp_fx report"),
    summary.flops > 0 && [
      html("div", { class: `big ${summary.is_too_far || summary.first_nonfinite ? "other" : "low"}` }, share),
      html("p", { id: "headline" }, rest.join(" ")),
      html("div", { class: "meter" },
        part("quantized", summary.eight_bit_flops), part("low", summary.low_flops - summary.eight_bit_flops),
        part("fp32", summary.flops - summary.low_flops - summary.uncaptured_flops), part("other", summary.uncaptured_flops))],
    report.graphs.length > 0 && html("p", { class: "dim" },
      `${plural(report.graphs.length, "graph")}, ${plural(allNodes.length, "node")}. ` +
      `${plural(summary.casts, "cast")} read and write ${quantity(summary.cast_bytes, "B")} before fusion.`),
    report.saved && html("p", { class: "dim" }, `${report.saved}.`),
    section("Tuning", report.findings.tuning.map(findingCard)),
    report.policy && section("The tuned policy, as a file", [copyable(report.policy)]),
    section("Numerics", numericsCards(summary)),
    section("Culprits", (summary.culprits ?? []).slice(0, 3).map(culpritCard)),
    section("The first call's check", [
      ...report.findings.checks.map(findingCard),
      ...report.checked.map((file) => folded("This plan as a policy file, for check=False", copyable(file)))]),
    section("Not captured by Dynamo", uncapturedCards(summary.uncaptured)),
    section("Rules that matched nothing", rules(false)),
    section("Rules that were overridden", rules(true)),
    section("Stays in 16 bits", summary.unquantized.map((kept) => keptCard("low unquantized", kept))),
    section("Stays in float32", summary.fp32.map((kept) => keptCard("fp32", kept))),
    section("Warnings", summary.warnings.map((warning) => card("other", null, "", warning))));
}
