// What `explain` finds: the chosen agent's calls as a chart, and tables whose rows lead to their events.

const FIRST_ROWS = 6;
const SEQ_COLUMNS = new Set(["seq", "at seq", "since"]);
const CHART = { left: 52, right: 12, panel: 90, gap: 30, top: 20 };
const unfoldedTables = new Set();
let findings = null;

const loadFindings = coalesced(async () => {
  if (view.tab !== "explain" || findings?.events === head.events) return;
  const { events } = head;
  findings = { ...(await source.findings()), events };
  drawFindings();
});

function drawFindings() {
  if (view.tab !== "explain") return;
  if (!findings) return refill($("findings"), element("p", "quiet", "Reading the whole session…"));
  const agent = chosenAgent();
  const own = findings.agents[agent.id] ?? { tables: [], points: [] };
  const chart = own.points.length && [
    element("h2", "", `${plural(own.calls, "call")} of ${agent.name}`),
    own.calls > own.points.length && element("p", "quiet", "Each bar is the dearest of several calls in a row."),
    callChart(own.points),
  ];
  const tables = element("div", "tables", [...findings.tables, ...own.tables].map(tableElement));
  keepingFocus($("findings"), () => $("findings").replaceChildren(element("p", "text", findings.heading), element("section", "", chart), tables));
}

function tableElement({ title, header, rows, align, left_out: leftOut }) {
  const isWhole = unfoldedTables.has(title) || rows.length <= FIRST_ROWS + 2;
  const side = (column) => (align[column] === ">" ? "number" : "");
  const cell = (text, column) => {
    const isLink = text && SEQ_COLUMNS.has(header[column]);
    return element("td", side(column), isLink ? link({}, () => atEvent(+text), `#${text}`) : text);
  };
  const names = element("tr", "", header.map((name, column) => element(name ? "th" : "td", side(column), name.replace("seq", "event"))));
  const body = (isWhole ? rows : rows.slice(0, FIRST_ROWS)).map((row) => element("tr", "", row.map(cell)));
  const onclick = () => (unfoldedTables.add(title), drawFindings());
  return element(
    "section",
    "",
    element("h2", "", title),
    element("table", "listing", element("thead", "", names), element("tbody", "", body)),
    !isWhole && element("button", { class: "link more", onclick }, `Show ${plural(rows.length - FIRST_ROWS, "more row")}`),
    isWhole && leftOut && element("p", "quiet", `And ${count(leftOut)} more, which rlmlog explain --all shows.`),
  );
}

// A point is a call's seq, context size, cost, cost in words, and whether it missed the cache.
function callChart(points) {
  const [width, height] = [Math.max($("findings").clientWidth - 48, 300), CHART.top + 2 * CHART.panel + CHART.gap + 4];
  const step = Math.min((width - CHART.left - CHART.right) / points.length, 40);
  const xOfCall = (index) => CHART.left + index * step;
  const panel = (title, top, column, inWords) => {
    const most = roundStep(Math.max(...points.map((point) => point[column]), 1e-6) / 2) * 2;
    const yOf = (value) => top + CHART.panel * (1 - value / most);
    const rule = (value) => [
      shape("line", { class: "rule", x1: CHART.left, x2: width - CHART.right, y1: yOf(value), y2: yOf(value) }),
      shape("text", { x: CHART.left - 6, y: yOf(value) + 4, "text-anchor": "end" }, inWords(value)),
    ];
    const bar = (point, index) => {
      const place = { x: xOfCall(index), width: step > 4 ? step - 1.5 : step, y: yOf(point[column]), height: yOf(0) - yOf(point[column]) };
      return shape("rect", { class: column === 1 ? "context" : point[4] ? "miss" : "cost", ...place });
    };
    return [shape("text", { x: CHART.left, y: top - 8 }, title), [0, most / 2, most].flatMap(rule), points.map(bar)].flat();
  };
  const pointer = shape("rect", { class: "pointer", y: CHART.top, width: Math.max(step, 2), height: height - CHART.top - 4 });
  const readout = element("p", "quiet readout");
  const roles = { role: "slider", tabindex: 0, "aria-label": "Context size and cost by call", "aria-valuemin": 1, "aria-valuemax": points.length };
  const panels = [panel("Context size, in tokens", CHART.top, 1, brief), panel("Cost, with cache misses in amber", CHART.top + CHART.panel + CHART.gap, 2, axisDollars)];
  const chart = shape("svg", { class: "chart", width, height, ...roles }, pointer, panels);
  let chosen;
  const choose = (index) => {
    const [seq, context, , cost, missed] = points[(chosen = clamp(index, 0, points.length - 1))];
    readout.textContent = [`#${seq}`, context && `${count(context)} tokens of context`, cost, missed && "cache miss"].filter(Boolean).join(" · ");
    pointer.setAttribute("x", xOfCall(chosen));
    filled(chart, { "aria-valuenow": chosen + 1, "aria-valuetext": readout.textContent }, []);
  };
  const under = (move) => choose(Math.floor((move.clientX - chart.getBoundingClientRect().left - CHART.left) / step));
  const open = () => go(atEvent(points[chosen][0]), { reopens: true });
  const onkeydown = (press) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[press.key];
    if (isShortcut(press) || (!move && press.key !== "Enter")) return;
    press.preventDefault();
    if (move) choose(chosen + move);
    else open();
  };
  filled(chart, { onpointermove: under, onclick: (click) => (under(click), open()), onkeydown }, []);
  choose(points.reduce((dearest, point, index) => (point[2] > points[dearest][2] ? index : dearest), 0));
  return [chart, readout];
}
