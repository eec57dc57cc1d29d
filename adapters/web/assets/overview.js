// The overview: what was spent, on what, and what keeps that from being the whole truth.

const CHART = { left: 52, right: 8, top: 10, bottom: 22, height: 230 };
const FIRST_GROUPS = 8;
const unfolded = new Set();

const groupName = (by) => by.replace(/^label:/, "");
const valueName = (by, value) => value ?? `no ${groupName(by)}`;
const seriesClass = (place, { series }) => `series-${place < series ? place : "rest"}`;

// Spend goes by the labels that each call had, and so must the sessions that are counted beside it.
const alike = () => ({ spent: route.label.length > 0 });

function sessionsOfGroup(by, value, days = {}) {
  const group = by === "model" ? { model: value, no_model: value === null } : { label: withLabel(groupName(by), value) };
  return toSessions({ ...days, ...(value === undefined ? {} : group), spent: true, sort: "cost" });
}

async function drawOverview(ask) {
  const spendBy = (by) => ask("spend", { ...shared(), by });
  const listed = (status) => ask("sessions", { ...shared(), ...(status === "live" ? {} : alike()), status, limit: 5 });
  const [all, live, incomplete, dearest] = [listed(""), listed("live"), listed("incomplete"), ask("dearest", shared())];
  const cards = [
    dearest.then(drawDearest),
    live.then(drawLive),
    (async () => {
      let by = route.by || "project";
      let spend = await spendBy(by);
      if (!route.by && spend.groups.every(([value]) => value === null)) spend = await spendBy((by = "model"));
      drawGroupings(by);
      drawSpend(by, spend);
      drawRanking($("first-ranking"), by, spend, true);
      const other = by === "model" ? "project" : "model";
      const ranked = spendBy(other).then((second) => drawRanking($("second-ranking"), other, second, false));
      const counted = Promise.all([all, live, incomplete]).then((lists) => {
        drawTiles(spend, ...lists.map((list) => list.count));
        drawMissing(spend, lists[2].count, lists[0].count);
      });
      await Promise.all([ranked, counted]);
    })(),
  ];
  await Promise.all([...cards, all, incomplete]);
}

function drawTiles({ total, damaged }, sessions, live, incomplete) {
  const sent = tokensOf(total) - total.output;
  const tile = (name, figure, note, values, look = "") =>
    element("a", { class: `tile ${look}`, href: toSessions({ ...alike(), ...values }) }, element("span", "quiet", name), element("b", "", figure), element("span", "quiet", note));
  const broken = Object.keys(damaged).length;
  refill(
    $("tiles"),
    tile("Spend", costOf(total), total.complete ? "exact" : "a lower bound", { sort: "cost" }),
    tile("Sessions", count(sessions), `${count(live)} live`, {}),
    tile("Tokens", brief(tokensOf(total)), `${brief(total.output)} of them output`, { sort: "tokens" }),
    tile("Cache hit rate", sent ? percent(total.cache_read / sent) : "none", "of the tokens sent", { sort: "tokens" }),
    tile("Incomplete bills", count(incomplete), incomplete ? "usage or prices missing" : "every bill is exact", { status: "incomplete" }, incomplete && "warned"),
    tile("Damaged", count(broken), "logs that cannot be read", { status: "damaged", since: "", until: "", label: [], spent: "" }, broken && "failed"),
  );
}

function drawGroupings(by) {
  const keys = Object.keys(labelValues).filter((key) => key !== "project");
  const option = (key) => element("option", { value: `label:${key}`, selected: by === `label:${key}` || null }, key);
  const onchange = ({ target }) => target.selectedIndex && go({ by: target.value });
  const labels = keys.length && element("select", { "aria-label": "Group by a label", onchange }, element("option", "", "Label…"), keys.map(option));
  refill($("groupings"), choice("Project", { by: "project" }, by === "project"), choice("Model", { by: "model" }, by === "model"), labels);
}

// Each bar is one stop for the arrow keys, and the chart as a whole is one for Tab.
function drawSpend(by, spend) {
  const { bars, unit, groups } = spend;
  // Where nothing has a price, tokens are all that there is to draw.
  const isPriced = +spend.total.cost_usd > 0;
  const size = (usage) => (isPriced ? +usage.cost_usd : tokensOf(usage));
  $("spend-title").textContent = `${isPriced ? "Spend" : "Tokens"} by ${unit} and ${groupName(by)}`;
  if (!bars.length) return refill($("spend"), element("p", "empty", "No model call matches. Record a session, or bring in other agents' logs with rlmlog import."));
  const [width, floor] = [$("spend").clientWidth, CHART.height - CHART.bottom];
  const tallest = Math.max(...bars.map(([, , , parts]) => parts.reduce((sum, [, usage]) => sum + size(usage), 0)), 1e-6);
  const tick = roundStep(tallest / 4);
  const ticks = Array.from({ length: Math.ceil(tallest / tick) + 1 }, (_, index) => index * tick);
  const yOf = (value) => floor - (value / ticks.at(-1)) * (floor - CHART.top);
  const step = (width - CHART.left - CHART.right) / bars.length;
  const thickness = clamp(step * 0.78, 1, 72);
  const labelEvery = Math.ceil(110 / step);
  let labelled = -Infinity;
  const rule = (value) => [
    shape("line", { class: "rule", x1: CHART.left, x2: width - CHART.right, y1: yOf(value), y2: yOf(value) }),
    shape("text", { x: CHART.left - 8, y: yOf(value) + 4, "text-anchor": "end" }, (isPriced ? axisDollars : brief)(value)),
  ];
  const bar = ([since, until, isBreak, parts], index) => {
    const [middle, days] = [CHART.left + (index + 0.5) * step, since === until ? since : `${since} to ${until}`];
    if (isBreak) return [shape("line", { class: "break", x1: middle, x2: middle, y1: CHART.top, y2: floor + 4 }, shape("title", "", `No calls from ${days}`))];
    let stacked = 0;
    const piece = ([place, usage]) => {
      const value = place < spend.series ? groups[place][0] : undefined;
      const words = `${days} · ${value === undefined ? "others" : valueName(by, value)} · ${costOf(usage)} · ${brief(tokensOf(usage))} tokens`;
      const [bottom, top] = [yOf(stacked), yOf((stacked += size(usage)))];
      const height = Math.max(bottom - top, 1);
      const drawn = shape("rect", { class: seriesClass(place, spend), x: middle - thickness / 2, width: thickness, y: bottom - height, height });
      // The others have no one filter. The overview of those days lists each of them.
      const href = value === undefined ? changed({ since, until, by }) : sessionsOfGroup(by, value, { since, until });
      return shape("a", { href, "aria-label": words, tabindex: -1 }, drawn);
    };
    const cost = parts.reduce((sum, [, usage]) => sum + exactCost(usage.cost_usd), 0n);
    const words = `${days} · ${dollars(cost, parts.every(([, usage]) => usage.complete), 2)}`;
    const column = shape("rect", { class: "column", x: middle - step / 2, width: step, y: CHART.top, height: floor - CHART.top });
    const whole = shape("a", { class: "whole", href: sessionsOfGroup(by, undefined, { since, until }), "aria-label": words, tabindex: -1 }, column);
    const label = { year: since.slice(0, 4), month: since.slice(0, 7) }[unit] ?? since;
    const beforeBreak = bars.slice(index, index + labelEvery).some((next) => next[2]);
    const isLabelled = !index || bars[index - 1][2] || (index - labelled >= labelEvery && !beforeBreak);
    const text = isLabelled && index - labelled >= labelEvery && shape("text", { x: Math.min(middle, width - 34), y: CHART.height - 5, "text-anchor": "middle" }, label);
    if (text) labelled = index;
    return [parts.length && shape("g", "", whole, parts.map(piece)), text];
  };
  const chart = shape("svg", { class: "chart", width, height: CHART.height, role: "group", "aria-label": $("spend-title").textContent }, ticks.map(rule), bars.map(bar));
  [...chart.querySelectorAll(".whole")].at(-1).setAttribute("tabindex", 0);
  const key = (name, place) => element("span", `key ${seriesClass(place, spend)}`, keepingItsEnd(name));
  const keys = [...groups.slice(0, spend.series).map(([value]) => valueName(by, value)), ...(groups.length > spend.series ? ["others"] : [])];
  refill($("spend"), chart, element("div", "legend", keys.map(key), element("span", { id: "readout" })));
}

function stepThroughChart(press) {
  const bars = [...$("spend").querySelectorAll("g")];
  const bar = press.target.closest("g");
  const sideways = (step) => bars[clamp(bars.indexOf(bar) + step, 0, bars.length - 1)].firstChild;
  const moves = { ArrowLeft: sideways(-1), ArrowRight: sideways(1), Home: sideways(-Infinity), End: sideways(Infinity) };
  const target = { ...moves, ArrowUp: press.target.nextSibling, ArrowDown: press.target.previousSibling }[press.key];
  if (target === undefined || isShortcut(press)) return;
  press.preventDefault();
  if (!target) return;
  for (const stop of $("spend").querySelectorAll("[tabindex='0']")) stop.setAttribute("tabindex", -1);
  target.setAttribute("tabindex", 0);
  target.focus();
}

function drawRanking(card, by, spend, isCharted) {
  const { groups, total } = spend;
  const shown = unfolded.has(by) ? groups : groups.slice(0, FIRST_GROUPS);
  const row = ([value, usage], place) => {
    const [name, sent] = [valueName(by, value), tokensOf(usage) - usage.output];
    const share = +usage.cost_usd / (+total.cost_usd || 1);
    const bar = shape("rect", { class: isCharted ? seriesClass(place, spend) : "series-rest", width: `${100 * share}%`, height: 6, rx: 2 });
    const figures = [brief(tokensOf(usage)), sent ? percent(usage.cache_read / sent) : "", costOf(usage)];
    return element(
      "tr",
      "",
      element("td", "name", element("a", { class: "title", href: sessionsOfGroup(by, value), "aria-label": name }, keepingItsEnd(name))),
      element("td", { class: "share", title: percent(share) }, shape("svg", { width: "100%", height: 6, role: "img", "aria-label": percent(share) }, bar)),
      figures.map((figure) => element("td", "number", figure)),
    );
  };
  const names = element("tr", "", [groupName(by), "share"].map((name) => element("th", "", name)), ["tokens", "cache hits", "cost"].map((name) => element("th", "number", name)));
  const onclick = () => (unfolded.add(by), draw());
  refill(
    card,
    element("h2", "", `By ${groupName(by)}`),
    element("table", "listing", element("thead", "", names), element("tbody", "", shown.map(row))),
    shown.length < groups.length && element("button", { class: "link more", onclick, "data-by": by }, `Show ${count(groups.length - shown.length)} more`),
    shown.length === groups.length && spend.groups_left_out && element("p", "quiet more", `And ${count(spend.groups_left_out)} more, which rlmlog usage lists.`),
  );
}

function shortList(sessions) {
  const row = (one) => element("tr", "", element("td", "name", titleOf(one)), element("td", "number quiet", localTime(one.updated_at).slice(0, 10)), element("td", "number", costOf(one.total)));
  return element("table", "listing", element("tbody", "", sessions.map(row)));
}

const cardTop = (title, label, values) => element("div", "top", element("h2", "", title), label && element("a", { href: toSessions(values) }, label));

function drawDearest(sessions) {
  refill($("dearest"), cardTop("Dearest sessions", "All by cost", { sort: "cost", ...alike() }), sessions.length ? shortList(sessions) : element("p", "quiet", "None has a cost."));
}

function drawLive({ sessions, count: live }) {
  const top = cardTop("Live sessions", live && `All ${count(live)}`, { status: "live" });
  refill($("live"), top, live ? shortList(sessions) : element("p", "quiet", "No process is writing a session."));
}

function drawMissing({ missing, damaged, notice }, incomplete, sessions) {
  const top = cardTop("Missing or damaged", incomplete && plural(incomplete, "session"), { status: "incomplete", ...alike() });
  const words = missing || (sessions ? "No usage or price is missing." : "No session matches. If you expected some, check --store.");
  refill($("missing"), top, element("p", missing ? "" : "quiet", words), damageList(damaged), notice && element("p", "quiet", notice));
}

$("spend").addEventListener("keydown", stepThroughChart);
for (const type of ["pointerover", "focusin"]) {
  $("spend").addEventListener(type, ({ target }) => $("readout")?.replaceChildren(target.closest("a")?.getAttribute("aria-label") ?? ""));
}
