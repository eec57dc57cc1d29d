// The agent tree, and the details of the chosen agent.

const ROW_HEIGHT = 26;
const DEEPEST_INDENT = 8;
const parents = new Set(data.agents.map((agent) => agent.parent));
const folded = new Set();
const treeList = virtualList($("tree"), $("rows"), ROW_HEIGHT, (index) => treeRow(shown[index]));
let shown = [];
let rowOf = new Map();

function unfoldedAgents() {
  let hiddenBelow = Infinity;
  shown = data.agents.filter((agent) => {
    if (agent.depth > hiddenBelow) return false;
    hiddenBelow = folded.has(agent.id) ? agent.depth : Infinity;
    return true;
  });
  rowOf = new Map(shown.map((agent, index) => [agent.id, index]));
  treeList.length = shown.length;
}

function treeRow(agent) {
  const agentState = stateOf(agent);
  const name = element("span", "name", element("span", "twisty"), agent.name);
  name.style.paddingLeft = `${Math.min(agent.depth, DEEPEST_INDENT) * 14}px`;
  name.title = agent.name;
  const figures = element("div", "figures", name);
  if (agentState) {
    const status = element("span", agentState.residency === "passivated" ? "status asleep" : "status", agentState.status);
    status.dataset.status = agentState.status;
    status.title = agentState.residency;
    figures.append(
      status,
      element("span", "tokens", agentState.total.unknown ? "?" : brief(agentState.total.tokens)),
      element("span", "own", agentState.own.cost),
      element("span", "total", agentState.total.cost),
    );
  }
  const row = element("div", agentState ? "row" : "row unborn", figures);
  row.setAttribute("role", "treeitem");
  row.setAttribute("aria-level", agent.depth + 1);
  if (parents.has(agent.id)) row.setAttribute("aria-expanded", !folded.has(agent.id));
  return row;
}

function drawTree() {
  treeList.draw(rowOf.get(view.agent.id));
  drawTimeline();
}

function revealAgent(agent) {
  for (let above = agent.parent; above; above = agents.get(above).parent) folded.delete(above);
  unfoldedAgents();
  treeList.reveal(rowOf.get(agent.id));
}

function toggleFold(agent) {
  if (!folded.delete(agent.id)) folded.add(agent.id);
  choose(agent);
}

function drawDetails() {
  const { agent } = view;
  const agentState = stateOf(agent);
  const parent = agents.get(agent.parent);
  const described = [
    ["Id", element("code", "", agent.id)],
    ["Model", agent.model ?? "unknown"],
    ["Parent", parent && link(parent.name, () => follow(parent, agent.history.standing[0][0]))],
    ["Status", agentState ? `${agentState.status}, ${agentState.residency}` : "not spawned yet"],
    ["Context", agentState && plural(agentState.context, "token")],
  ].flatMap(([term, value]) => (value ? [element("dt", "", term), element("dd", "", value)] : []));
  $("details").replaceChildren(element("h2", "", agent.name), element("dl", "", ...described), agentState ? bill(agentState) : "");
}

function bill({ own, total }) {
  const row = (label, tag, ...cells) =>
    element("tr", "", element("th", "", label), ...cells.map((cell) => element(tag, "", cell)));
  const tokens = (label, key) => row(label, "td", ...[own, total].map((use) => (use.unknown ? "?" : count(use[key]))));
  return element(
    "table",
    "",
    row("", "th", "Own", "With children"),
    tokens("Input", "input"),
    tokens("Output", "output"),
    tokens("Cache read", "read"),
    tokens("Cache write", "write"),
    row("Cost", "td", own.cost, total.cost),
  );
}

$("tree").addEventListener("scroll", drawTree);
$("rows").addEventListener("click", (click) => {
  const agent = shown[treeList.indexAt(click)];
  if (!agent) return;
  if (click.target.matches("[aria-expanded] .twisty")) return toggleFold(agent);
  choose(agent);
  const seq = seqUnder(click);
  if (seq) moveTo(seq);
});
$("tree").addEventListener("keydown", (press) => {
  const { agent } = view;
  const open = parents.has(agent.id) && !folded.has(agent.id);
  const index = treeList.moved(rowOf.get(agent.id), press.key);
  if (index !== undefined) choose(shown[index]);
  else if (press.key === "Enter") $("transcript").focus();
  else if (press.key === "ArrowLeft" && open) toggleFold(agent);
  else if (press.key === "ArrowLeft") choose(agents.get(agent.parent) ?? agent);
  else if (press.key === "ArrowRight" && open) choose(shown[rowOf.get(agent.id) + 1]);
  else if (press.key === "ArrowRight" && folded.has(agent.id)) toggleFold(agent);
  else return;
  press.preventDefault();
});
