
// The view of a sampled text: each token in the colour of its probability, and a table for the selected one.
const COLUMNS = ["rank", "token", "model", "shaped", "total", "draw"];

function barCell(className, share) {
  const bar = element("div", "bar");
  bar.style.width = `${share * 100}%`;
  return element("td", className, percent(share), bar);
}

function remarkRow(className, text) {
  const cell = element("td", "", text);
  cell.colSpan = COLUMNS.length;
  return element("tr", `remark ${className}`, cell);
}

function candidateRows(candidate, marks) {
  const { rank, label, model, shaped, total, draw, cutBy, lowered, raised } = candidate;
  const optional = (className, share) => element("td", className, share === null ? "" : percent(share));
  const token = element("td", "label", label);
  token.title = label;
  const row = element(
    "tr",
    `candidate ${marks}`,
    element("td", "rank", count(rank)),
    token,
    barCell("model", model),
    optional("shaped", shaped),
    optional("total", total),
    cutBy ? element("td", "draw cut-by", "cut by ", unbroken(cutBy)) : barCell("draw", draw),
  );
  const moves = [...lowered.map((name) => `lowered by ${name}`), ...raised.map((name) => `raised by ${name}`)];
  return moves.length ? [row, remarkRow("moved", `↳ ${moves.join(", ")}`)] : [row];
}

function tableRows({ rows, rank: drawnRank, kept }) {
  const cut = data.vocabulary - kept;
  // A token whose probability was 0 from the start is out too, although no option cut it.
  const isCut = (row) => row.cutBy || row.shaped === null;
  const lastKept = cut ? rows.findLast((row) => !isCut(row)) : null;
  const made = rows.flatMap((row, index) => {
    const firstSkipped = (rows[index - 1]?.rank ?? 0) + 1;
    const skipped = row.rank - firstSkipped;
    const ranks = skipped === 1 ? `rank ${count(firstSkipped)} is` : `ranks ${count(firstSkipped)} to ${count(row.rank - 1)} are`;
    const marks = `${isCut(row) ? "cut" : ""} ${row.rank === drawnRank ? "drawn" : ""} ${row === lastKept ? "last-kept" : ""}`;
    return [
      ...(skipped ? [remarkRow("skipped", `⋯ ${ranks} not shown`)] : []),
      ...candidateRows(row, marks),
      ...(row === lastKept && row.rank < data.vocabulary ? [remarkRow("cut-line", "✂ all below this line were cut")] : []),
    ];
  });
  const unseen = cut ? cut - rows.filter(isCut).length : data.vocabulary - rows.at(-1).rank;
  const fate = cut ? `${unseen === 1 ? "was" : "were"} cut` : "could be drawn, since none was cut";
  return unseen ? [...made, remarkRow("rest", `⋯ and ${count(unseen)} more ${fate}`)] : made;
}

const drawnRow = ({ rows, rank }) => rows.find((row) => row.rank === rank);

function showStep(index, isMostSurprising) {
  const step = data.tokens[index];
  const { entropy, cutting, rank, removed, piece } = step;
  const cuts = cutting.map((filter) => `${filter.name} leaves ${count(filter.kept)}`).join(", then ");
  const like = Math.round(Math.exp(entropy));
  const sentences = [
    isMostSurprising ? "★ The most surprising token of this text." : "",
    removed ? `${piece ? "Its end is" : "It is"} left out of the output.` : "",
    `Entropy ${entropy.toFixed(2)} nats: ${like > 1 ? `like an even choice among ${count(like)} tokens` : "nearly certain"}.`,
    cuts ? `Of ${count(data.vocabulary)} tokens, ${cuts}.` : "No token was cut.",
  ];
  const header = element("tr", "", ...COLUMNS.map((name) => element("th", "", name)));
  byId("detail").replaceChildren(
    element("h2", "", `Step ${index}: `, element("code", "", drawnRow(step).label), ", ", unbroken(`the model's choice no. ${count(rank)}`)),
    element("p", "note", sentences.join(" ").trim()),
    element("table", "", header, ...tableRows(step)),
  );
}

function tokenView() {
  const chance = (index) => drawnRow(data.tokens[index]).model;
  const mostSurprising = data.tokens.reduce((found, _, index) => (chance(index) < chance(found) ? index : found), 0);
  const isMarked = (index) => index === mostSurprising && data.tokens.length > 1;
  let selected = 0;
  const spans = data.tokens.map(({ piece, removed, level }, index) => {
    const text = piece + removed;
    const kind = text === "" ? "part" : text.startsWith("\n") ? "line" : "";
    const span = element("span", `token level${level} ${kind} ${isMarked(index) ? "surprising" : ""}`, piece);
    if (removed) span.append(element("del", "", removed));
    Object.assign(span, { title: percent(chance(index)), role: "button", tabIndex: -1, onclick: () => select(index) });
    byId("text").append(span, data.gap);
    return span;
  });

  // Tab stops at the selected token only, and the arrow keys go on from there.
  function select(index) {
    const hadFocus = spans.includes(document.activeElement);
    spans[selected].classList.remove("selected");
    spans[selected].tabIndex = -1;
    selected = clamp(index, spans);
    spans[selected].classList.add("selected");
    spans[selected].tabIndex = 0;
    if (hadFocus) spans[selected].focus({ preventScroll: true });
    showStep(selected, isMarked(selected));
  }
  function goTo(index) {
    select(index);
    spans[selected].scrollIntoView({ block: "nearest" });
  }

  const key = data.levels.flatMap((label, level) => [element("span", `key level${level}`, label), " "]);
  byId("legend").append("A token's colour is the probability that the model gave it: ", ...key, unbroken("★ is the most surprising."), " ");
  if (data.tokens.some((step) => step.removed)) byId("legend").append(unbroken(element("del", "", "Struck out"), ": not in the output."), " ");
  byId("legend").append("Click a token, or use ← and →.");
  byId("ending").textContent = data.ending ?? "The output was stopped before its end.";
  byId("jump").textContent = "★ Most surprising";
  select(0);
  return { across: (steps) => goTo(selected + steps), down: () => false, jump: () => goTo(mostSurprising) };
}
