
"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const LEVELS = [[0.5, "≥ 50%"], [0.1, "≥ 10%"], [0.01, "≥ 1%"], [0, "less"]];

// Strings among the children become text nodes, so the data is never read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(svgNamespace, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}
const svgNamespace = new DOMParser().parseFromString("<svg>", "text/html").querySelector("svg").namespaceURI;

const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(share * 100).toFixed(1)}%`);
const clamp = (index, list) => Math.max(0, Math.min(list.length - 1, index));

function barCell(share) {
  const bar = element("div", "bar");
  bar.style.width = `${share * 100}%`;
  return element("td", "", percent(share), bar);
}

function candidateRow(candidate, drawn) {
  const { id, label, model, draw, total, cutBy } = candidate;
  return element(
    "tr",
    id === drawn.id ? "drawn" : cutBy ? "cut" : "",
    element("td", "", label),
    barCell(model),
    cutBy ? element("td", "", "–") : barCell(draw),
    element("td", "", total === null ? "" : percent(total)),
    element("td", "", cutBy ?? ""),
  );
}

function showStep(index) {
  const { drawn, candidates, entropy, kept, filters } = data.tokens[index];
  const shown = drawn.rank > candidates.length ? [...candidates, drawn] : candidates;
  const cutting = filters.filter((filter, at) => filter.kept < (filters[at - 1]?.kept ?? data.vocabulary));
  const cuts = cutting.map((filter) => ` ${filter.name} leaves ${filter.kept}.`).join("");
  const header = ["token", "model", "draw", "total", "cut by"].map((name) => element("th", "", name));
  byId("detail").replaceChildren(
    element("h2", "", `Step ${index}: `, element("code", "", drawn.label), `, the model's choice no. ${drawn.rank}`),
    element("p", "note", `Entropy ${entropy.toFixed(2)} nats. ${kept} of ${data.vocabulary} kept.${cuts}`),
    element("table", "", element("tr", "", ...header), ...shown.map((candidate) => candidateRow(candidate, drawn))),
  );
}

// Each view returns a function that moves its selection across and down.
function tokenView() {
  let selected = 0;
  const spans = data.tokens.map(({ piece, drawn }, index) => {
    const level = LEVELS.findIndex(([least]) => drawn.model >= least);
    const kind = piece === "" ? "part" : piece.startsWith("\n") ? "line" : "";
    const span = element("span", `token level${level} ${kind}`, piece);
    span.title = percent(drawn.model);
    span.onclick = () => select(index);
    byId("text").append(span, data.gap);
    return span;
  });
  function select(index) {
    spans[selected].classList.remove("selected");
    selected = clamp(index, spans);
    spans[selected].classList.add("selected");
    showStep(selected);
  }
  const key = LEVELS.map(([, label], level) => element("span", `level${level}`, label));
  byId("legend").append("The model gave the token ", ...key, " Click a token, or use ← and →.");
  select(0);
  return (across, down) => {
    select(selected + across + down);
    spans[selected].scrollIntoView({ block: "nearest" });
  };
}

// Each way holds only its own token's bytes, and the text before it is that of its ancestors.
function beamText(way) {
  const decode = (bytes) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(bytes));
  const ancestors = [];
  for (let on = way.from; on; on = on.from) ancestors.push(on.bytes);
  return decode(ancestors.reverse().flat()) + decode(way.bytes);
}

function beamView() {
  const [WIDTH, HEIGHT, COLUMN, ROW] = [104, 22, 148, 28];
  const rows = Math.max(...data.beams.map((step) => step.length));
  const svg = shape("svg", { width: data.beams.length * COLUMN, height: rows * ROW + 4 });
  let selected = { step: 0, row: 0 };
  data.beams.forEach((ways, step) => {
    const parents = data.beams[step - 1]?.filter((way) => way.fate === "kept") ?? [];
    ways.forEach((way, row) => {
      const [x, y] = [step * COLUMN + 2, row * ROW + 2];
      const label = [...way.label].length > 13 ? `${[...way.label].slice(0, 12).join("")}…` : way.label;
      const box = shape("rect", { x, y, width: WIDTH, height: HEIGHT, rx: 4 });
      const node = shape("g", { class: way.fate }, box, shape("text", { x: x + 5, y: y + 15 }, label));
      node.onclick = () => select(way);
      Object.assign(way, { step, row, node, from: parents[way.parent] });
      if (way.from) {
        const [left, middle] = [x - COLUMN + WIDTH, x - (COLUMN - WIDTH) / 2];
        const [start, end] = [way.from.row, row].map((at) => at * ROW + 2 + HEIGHT / 2);
        way.edge = shape("path", { class: way.fate, d: `M${left} ${start}C${middle} ${start} ${middle} ${end} ${x} ${end}` });
        svg.prepend(way.edge);
      }
      svg.append(node);
    });
  });
  function select(way) {
    for (const part of svg.querySelectorAll(".selected")) part.classList.remove("selected");
    for (let on = way; on; on = on.from) [on.node, on.edge].forEach((part) => part?.classList.add("selected"));
    selected = way;
    const result = ({ text, score }, rank) => [
      element("h2", "", `Result ${rank + 1}, score ${score.toFixed(4)}`),
      element("p", "output", text),
    ];
    byId("detail").replaceChildren(
      element("h2", "", `Step ${way.step}, rank ${way.row + 1}: ${way.fate}, log-probability ${way.sum.toFixed(2)}`),
      element("p", "output", beamText(way)),
      ...data.results.flatMap(result),
    );
  }
  document.querySelector("main").className = "beams";
  byId("tree").append(svg);
  const key = [element("span", "level0", "kept"), element("span", "level2", "finished"), element("s", "", "dropped")];
  byId("legend").append("A column is a step, best first: ", ...key, ". Click a token, or use the arrow keys.");
  select(data.beams[0][0]);
  return (across, down) => {
    const ways = data.beams[clamp(selected.step + across, data.beams)];
    select(ways[clamp(selected.row + down, ways)]);
    selected.node.scrollIntoView({ block: "nearest", inline: "nearest" });
  };
}

byId("model").textContent = data.model;
byId("flags").textContent = data.flags;
byId("text").append(element("span", "prompt", data.prompt));
const move = data.beams.length ? beamView() : data.tokens.length ? tokenView() : () => {};
const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
document.addEventListener("keydown", (event) => {
  if (event.key in MOVES && !event.altKey && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    move(...MOVES[event.key]);
  }
});
