
// The view of a beam search: a column for each step, with its ways to go on, best first.
const svgNamespace = new DOMParser().parseFromString("<svg>", "text/html").querySelector("svg").namespaceURI;
const BOX = { width: 104, height: 22, letters: 13 };
const GRID = { column: 148, row: 28, top: 24, left: 2 };

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(svgNamespace, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Each way holds only its own token's bytes, and the text before it is that of its ancestors.
function beamText(way) {
  const chain = [];
  for (let on = way; on; on = on.from) chain.push(on.bytes);
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(chain.reverse().flat()));
}

// Gives each way its place, its parent, whether it goes on, and which result it is.
function linkWays() {
  data.beams.forEach((ways, step) => {
    const parents = data.beams[step - 1]?.filter((way) => way.fate === "kept") ?? [];
    ways.forEach((way, row) => {
      Object.assign(way, { step, row, from: parents[way.parent] });
      if (way.from && way.fate !== "dropped") way.from.goesOn = true;
    });
  });
  const finished = data.beams.flat().filter((way) => way.fate === "finished");
  data.results.forEach((result, index) => {
    result.way = finished.find((way) => way.score === result.score && !way.result);
    result.way.result = index + 1;
  });
}

const isDeadEnd = (way) => way.fate === "kept" && !way.goesOn && way.step + 1 < data.beams.length;
const corner = ({ step, row }) => ({ x: GRID.left + step * GRID.column, y: GRID.top + row * GRID.row });

function drawWay(svg, way) {
  const { x, y } = corner(way);
  const letters = [...way.label];
  const label = letters.length > BOX.letters ? `${letters.slice(0, BOX.letters - 1).join("")}…` : way.label;
  const mark = way.result ? `★${way.result}` : isDeadEnd(way) ? "✕" : "";
  way.node = shape(
    "g",
    { class: `${way.fate} ${isDeadEnd(way) ? "dead-end" : ""}` },
    shape("rect", { x, y, width: BOX.width, height: BOX.height, rx: 4 }),
    shape("text", { x: x + 5, y: y + 15 }, label),
  );
  if (mark) way.node.append(shape("text", { class: "mark", x: x + BOX.width + 5, y: y + 15 }, mark));
  svg.append(way.node);
  if (way.from) {
    const start = corner(way.from);
    const middle = x - (GRID.column - BOX.width) / 2;
    const [from, to] = [start.y, y].map((top) => top + BOX.height / 2);
    way.edge = shape("path", { class: way.fate, d: `M${start.x + BOX.width} ${from}C${middle} ${from} ${middle} ${to} ${x} ${to}` });
    svg.prepend(way.edge);
  }
}

function drawTree() {
  const rows = data.beams.reduce((most, ways) => Math.max(most, ways.length), 0);
  const svg = shape("svg", { width: data.beams.length * GRID.column, height: GRID.top + (rows + 1) * GRID.row });
  data.beams.forEach((ways, step) => {
    const { x, y } = corner({ step, row: ways.length });
    svg.append(shape("text", { class: "step", x, y: 14 }, `step ${step}`));
    svg.append(shape("text", { class: "others", x, y: y + 12 }, "⋯ rest dropped"));
    ways.forEach((way) => drawWay(svg, way));
  });
  return svg;
}

function fateOf(way) {
  if (way.result) return `It finished here, and is result ${way.result}.`;
  if (way.fate === "finished") return `It finished here, but its score of ${way.score.toFixed(4)} is not the best.`;
  if (way.fate === "dropped") return "It was dropped, since enough other ways were likelier.";
  if (isDeadEnd(way)) return `It was kept here, and dropped at step ${way.step + 1}: every way to extend it lost.`;
  return way.goesOn ? "It was kept." : "It was kept, and then the search ended.";
}

function beamView() {
  linkWays();
  const svg = drawTree();
  let selected;
  function select(way) {
    for (const part of svg.querySelectorAll(".selected")) part.classList.remove("selected");
    for (let on = way; on; on = on.from) [on.node, on.edge].forEach((part) => part?.classList.add("selected"));
    selected = way;
    const result = ({ text, score, ending }, index) => [
      element("h2", "", `★ Result ${index + 1}, `, unbroken(`score ${score.toFixed(4)}`)),
      element("p", "output", text),
      element("p", "note", ending),
    ];
    byId("detail").replaceChildren(
      element("h2", "", `Step ${way.step}: `, element("code", "", way.label), ", ", unbroken(`log-probability ${way.sum.toFixed(2)}`)),
      element("p", "output", beamText(way)),
      element("p", "note", fateOf(way)),
      ...data.results.flatMap(result),
    );
  }
  function goTo(way) {
    select(way);
    way.node.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
  for (const way of data.beams.flat()) way.node.onclick = () => select(way);

  document.querySelector("main").className = "beams";
  byId("tree").append(svg);
  byId("tree").hidden = false;
  const key = [element("span", "key level0", "kept"), " ", element("span", "key level2", "finished"), " ", element("s", "", "dropped")];
  byId("legend").append("A column is a step, best first: ", ...key, ". ", unbroken("★ is a result,"), " and ");
  byId("legend").append(unbroken("✕ a beam"), " that is dropped at the next step. Click a token, and then use the arrow keys.");
  byId("ending").textContent = data.results.length ? "" : "The search was stopped before its end.";
  byId("jump").textContent = "★ Winner";
  const winner = data.results[0]?.way ?? data.beams.at(-1)[0];
  goTo(winner);
  return {
    // Going back follows the beam, and going on takes its best way if it has one.
    across(steps) {
      const ways = data.beams[clamp(selected.step + steps, data.beams)];
      const relative = steps < 0 ? selected.from : ways.find((way) => way.from === selected);
      goTo(relative ?? ways[clamp(selected.row, ways)]);
    },
    // Outside the tree, and past its ends, these keys scroll the page as usual.
    down(rows) {
      const next = document.activeElement === byId("tree") && data.beams[selected.step][selected.row + rows];
      if (next) goTo(next);
      return Boolean(next);
    },
    jump: () => goTo(winner),
  };
}
