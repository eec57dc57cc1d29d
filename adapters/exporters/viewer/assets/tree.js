// The agent tree, and the details of the chosen agent.

const ROW_HEIGHT = 26;
const DEEPEST_INDENT = 8;
const COUNTS = ["input", "output", "read", "write"];
const ORDERS = {
  tokens: (agent) => (agent.total ? tokensOf(agent.total) : -1),
  own: (agent) => agent.own?.cost ?? -1,
  total: (agent) => agent.total?.cost ?? -1,
};
const folded = new Set();
const treeList = virtualList($("tree"), $("rows"), ROW_HEIGHT, (index) => treeRow(shown[index]));
let shown = [];
let rowOf = new Map();
let sliderTime = 0;

const tokensOf = (usage) => usage.input + usage.output + usage.read + usage.write;
const costOf = (usage) => dollars(usage.cost, usage.complete);
const isUnknown = (usage) => !usage.complete && !tokensOf(usage);

// Gives each agent what the folds said of it at the slider's event. One that is not yet spawned has no `own`.
const loadTree = coalesced(async () => {
  const seq = sliderSeq();
  const { rows, time } = await source.tree(seq);
  const doubted = new Set(seq === head.events ? head.doubted : []);
  const everyone = [...agents.values()];
  for (const agent of everyone) {
    const [, status, residency, context, input, output, read, write, cost, complete] = rows[agent.index] ?? [];
    const own = status && { input, output, read, write, cost: exactCost(cost), complete: complete && !doubted.has(agent.id) };
    Object.assign(agent, { status, residency, context, own, total: own && { ...own } });
  }
  for (const { total, parent } of everyone.reverse()) {
    if (!total || !parent) continue;
    for (const key of [...COUNTS, "cost"]) parent.total[key] += total[key];
    parent.total.complete &&= total.complete;
  }
  const spawned = everyone.filter((agent) => agent.own);
  const those = (residency) => count(spawned.filter((agent) => agent.status !== "deleted" && agent.residency === residency).length);
  $("census").textContent = `${plural(spawned.length, "agent")} · ${those("active")} at work · ${those("passivated")} passivated`;
  sliderTime = +new Date(time);
  $("clock").textContent = `${isoTime(time).slice(0, 19)} UTC`;
  $("slider").setAttribute("aria-valuetext", `event ${seq}, ${$("clock").textContent}`);
  arrangeTree();
  keepCursorInSight();
  drawDetails();
});

function arrangeTree() {
  const key = Object.hasOwn(ORDERS, view.sort) && ORDERS[view.sort];
  const dearestFirst = (one, other) => (key(one) < key(other)) - (key(one) > key(other));
  shown = [];
  for (const pending = [agents.get("root")]; pending.length; ) {
    const agent = pending.pop();
    shown.push(agent);
    if (folded.has(agent)) continue;
    for (const child of (key ? agent.children.toSorted(dearestFirst) : agent.children).toReversed()) pending.push(child);
  }
  rowOf = new Map(shown.map((agent, index) => [agent.id, index]));
  treeList.length = shown.length;
  for (const button of document.querySelectorAll("[data-sort]")) button.setAttribute("aria-pressed", button.dataset.sort === view.sort);
  drawTree();
}

function nameElement({ name, differsAt, isNamesake, id }, isMarked = true) {
  const word = name.slice(0, differsAt).search(/[\p{L}\p{N}]{0,12}$/u);
  const match = isMarked && firstMatch(name);
  const split = match ? match.index : word > 8 && !isNamesake ? word : 0;
  return [
    split && element("span", "start", name.slice(0, split)),
    element("span", "end", isMarked ? marked(name.slice(split)) : name.slice(split)),
    isNamesake && element("span", "id", id.slice(-6)),
  ];
}

function treeRow(agent) {
  const depth = agent.depth > DEEPEST_INDENT && element("span", "depth", `level ${agent.depth}`);
  const name = element("span", { class: "name", title: agent.name }, element("span", "twisty"), depth, nameElement(agent));
  name.style.paddingLeft = `${Math.min(agent.depth, DEEPEST_INDENT) * 12}px`;
  const asleep = agent.residency === "passivated" ? " asleep" : "";
  const figures = agent.own && [
    element("span", { class: `status${asleep}`, "data-status": agent.status, title: agent.residency }, agent.status),
    element("span", "tokens", isUnknown(agent.total) ? "?" : brief(tokensOf(agent.total))),
    element("span", "own", costOf(agent.own)),
    element("span", "total", costOf(agent.total)),
  ];
  const roles = { role: "treeitem", "aria-level": agent.depth + 1, "aria-expanded": agent.children.length ? !folded.has(agent) : null };
  return element("div", { class: agent.own ? "row" : "row unborn", ...roles }, element("div", "figures", name, figures));
}

function drawTree() {
  treeList.draw(rowOf.get(chosenAgent().id));
  drawTimeline();
  loadLanes();
}

function revealAgent() {
  for (let above = chosenAgent().parent; above; above = above.parent) folded.delete(above);
  arrangeTree();
  treeList.reveal(rowOf.get(chosenAgent().id));
  drawTree();
  drawDetails();
}

function toggleFold(agent) {
  if (!folded.delete(agent)) folded.add(agent);
  chooseAgent(agent);
  arrangeTree();
}

function chooseAgent(agent, how) {
  if (agent !== chosenAgent()) go({ agent: agent.id, event: 0, call: 0 }, how);
}

function drawDetails() {
  const agent = chosenAgent();
  const { parent } = agent;
  const described = [
    ["Id", element("code", "", agent.id)],
    ["Model", agent.model ?? "unknown"],
    ["Parent", parent && link({}, () => ({ agent: parent.id, event: 0, call: 0 }), parent.name)],
    ["Status", agent.own ? `${agent.status}, ${agent.residency}` : "not spawned yet"],
    ["Context", agent.own && plural(agent.context, "token")],
  ].map(([term, value]) => value && [element("dt", "", term), element("dd", "", value)]);
  refill($("details"), element("h2", "", agent.name), element("dl", "", described), agent.own && bill(agent));
}

function bill({ own, total }) {
  const row = (label, tag, cells) => element("tr", "", element("th", "", label), cells.map((cell) => element(tag, "", cell)));
  const tokens = (label, index) => row(label, "td", [own, total].map((usage) => (isUnknown(usage) ? "?" : count(usage[COUNTS[index]]))));
  const counts = ["Input", "Output", "Cache read", "Cache write"].map(tokens);
  return element("table", "", row("Tokens", "th", ["Own", "With children"]), counts, row("Cost", "td", [own, total].map(costOf)));
}

for (const button of document.querySelectorAll("[data-sort]")) button.addEventListener("click", () => go({ sort: button.dataset.sort }));
$("tree").addEventListener("scroll", drawTree);
// Not a click: a live run may replace the row between the press and the release.
$("rows").addEventListener("pointerdown", (press) => {
  const [agent, seq] = [shown[treeList.indexAt(press)], seqUnder(press)];
  if (!agent || press.button) return;
  if (press.target.matches("[aria-expanded] .twisty")) toggleFold(agent);
  else if (seq) go({ ...atEvent(seq, seqIsAStop(seq) ? "" : agent.id), at: seq }, { reopens: true });
  else chooseAgent(agent);
  press.preventDefault();
  $("tree").focus();
});
$("tree").addEventListener("keydown", (press) => {
  if (isShortcut(press)) return;
  const agent = chosenAgent();
  const isOpen = agent.children.length && !folded.has(agent);
  const index = treeList.moved(rowOf.get(agent.id), press.key);
  const step = (other) => chooseAgent(other, { replaces: true });
  if (index !== undefined) step(shown[index]);
  else if (press.key === "Enter") readingPane().focus();
  else if (press.key === "ArrowLeft" && isOpen) toggleFold(agent);
  else if (press.key === "ArrowLeft") step(agent.parent ?? agent);
  else if (press.key === "ArrowRight" && isOpen) step(shown[rowOf.get(agent.id) + 1]);
  else if (press.key === "ArrowRight" && folded.has(agent)) toggleFold(agent);
  else return;
  press.preventDefault();
});
