
// Fills in the frame, and passes the keys and the buttons to the view.
byId("model").textContent = data.model;
byId("flags").append(...data.flags.flatMap((flag) => [element("code", "unbroken", flag), " "]));
byId("text").append(element("span", "prompt", data.prompt));
byId("terms").append(...data.glossary.flatMap(([term, meaning]) => [element("dt", "", term), element("dd", "", meaning)]));

const view = data.beams.length ? beamView() : data.tokens.length ? tokenView() : null;
byId("panel").hidden = !view;
byId("back").onclick = () => view.across(-1);
byId("forward").onclick = () => view.across(1);
byId("jump").onclick = () => view.jump();
document.addEventListener("keydown", (event) => {
  if (!view || event.altKey || event.ctrlKey || event.metaKey) return;
  const steps = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const rows = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (steps) view.across(steps);
  if (steps || (rows && view.down(rows))) event.preventDefault();
});
