// The header, the slider and the keys.

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function choose(agent, index = view.seq < lastSeq ? entryIndex(agent, view.seq) : -1) {
  view.agent = agent;
  revealAgent(agent);
  drawTree();
  drawDetails();
  showEntry(index);
}

// Open the agent's transcript at an event, and leave the slider where it is unless that event is yet to come.
function follow(agent, seq) {
  if (seq > view.seq) moveTo(seq, false);
  choose(agent, entryIndex(agent, seq));
}

function moveTo(seq, scroll = true) {
  view.seq = clamp(Math.round(seq), 1, lastSeq);
  $("slider").value = view.seq;
  $("seq").value = view.seq;
  $("clock").textContent = `${timeOf(view.seq).slice(0, 19)} UTC`;
  $("slider").setAttribute("aria-valuetext", `event ${view.seq}, ${$("clock").textContent}`);
  const spawned = data.agents.map(stateOf).filter(Boolean);
  const living = spawned.filter((agentState) => agentState.status !== "deleted");
  const those = (residency) => count(living.filter((agentState) => agentState.residency === residency).length);
  $("census").textContent = `${plural(spawned.length, "agent")} · ${those("active")} at work · ${those("passivated")} passivated`;
  keepCursorInSight();
  drawTree();
  drawDetails();
  held.current = entryIndex(view.agent, view.seq);
  if (scroll) showEntry(held.current);
  else markEntries();
}

function repaint() {
  readColours();
  drawTree();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  dataset.theme = (dataset.theme ? dataset.theme === "dark" : systemIsDark.matches) ? "light" : "dark";
  repaint();
}

function writeHeader() {
  const { damage, session, notes } = data;
  document.title = `${session} · rlmlog`;
  $("session").textContent = session;
  $("task").textContent = $("task").title = data.task;
  $("of").textContent = `of ${count(lastSeq)}`;
  $("slider").max = $("seq").max = lastSeq;
  $("verdict").textContent = damage ? `✕ Damaged at event ${count(damage.seq)}` : `✓ Verified · ${data.head.slice(0, 8)}`;
  $("verdict").classList.toggle("failed", Boolean(damage));
  $("finding").textContent = damage
    ? `Verification failed, so this page shows only events 1 to ${count(lastSeq)}: ${damage.message}`
    : `The hash chain, the rules and the accounts hold over ${plural(lastSeq, "event")}.`;
  if (data.mode === "imported") $("finding").append(" The chain starts at the import: it says nothing of the source files before then.");
  $("damage").textContent = damage ? $("finding").textContent : "";
  $("notes").textContent = notes.join(" ");
  [$("damage").hidden, $("notes").hidden] = [!damage, !notes.length];
  $("head").textContent = data.head;
  $("recheck").textContent = `rlmlog verify ${session} --head ${data.head}`;
}

const KEYS = {
  "/": () => ($("search").focus(), $("search").select()),
  "?": () => $("keys").togglePopover(),
  "[": () => moveTo(view.seq - 1),
  "]": () => moveTo(view.seq + 1),
  "+": () => zoom(2),
  "=": () => zoom(2),
  "-": () => zoom(0.5),
  a: () => $("tree").focus(),
  c: () => setScale(!axis.byClock),
  r: () => pane.focus(),
  s: () => $("slider").focus(),
  t: switchTheme,
};

document.addEventListener("keydown", (press) => {
  const shortcut = (press.ctrlKey || press.metaKey) && !press.getModifierState("AltGraph");
  if (shortcut || press.target.matches("#search, #seq") || !KEYS[press.key]) return;
  press.preventDefault();
  KEYS[press.key]();
});
$("slider").addEventListener("input", () => moveTo($("slider").valueAsNumber));
$("seq").addEventListener("change", () => moveTo($("seq").valueAsNumber || view.seq));
$("theme").addEventListener("click", switchTheme);
systemIsDark.addEventListener("change", repaint);

writeHeader();
readColours();
choose(view.agent);
moveTo(lastSeq, false);
showEntry(-1);
setScale(false);
new ResizeObserver(() => {
  drawTree();
  hitList.draw(activeHit);
}).observe(document.body);
