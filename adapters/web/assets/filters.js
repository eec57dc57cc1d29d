// The address, the filters that all three pages share, and the pieces that they are built from.

const PAGE_ROWS = 50;
const TYPING_PAUSE_MS = 150;
const PERIODS = [["All time", 0], ["7 days", 7], ["30 days", 30], ["90 days", 90]];
const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;
// `page`, and the values in the address's query. `label` is a list.
let route;
let labelValues = {};

const shared = () => ({ since: route.since, until: route.until, label: route.label });
const localDay = (date) => new Date(date - date.getTimezoneOffset() * 6e4).toISOString();
const localTime = (at) => (isNaN(new Date(at)) ? "" : localDay(new Date(at)).slice(0, 16).replace("T", " "));
const tokensOf = (usage) => usage.input + usage.output + usage.cache_read + usage.cache_write;
const costOf = (usage) => dollars(exactCost(usage.cost_usd), usage.complete, 2);
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
const sessionAddress = (session, choices) => `session/${session}${choices ? `#${queryString(choices)}` : ""}`;
// The new label takes the place of any with its key.
const withLabel = (key, value) => [...route.label.filter((pair) => !pair.startsWith(`${key}=`)), `${key}=${value ?? ""}`];

function routeIn(hash) {
  const [, page, query] = hash.match(/^(?:#\/?(\w*)\??)?(.*)$/);
  const given = new URLSearchParams(query);
  return { ...Object.fromEntries(given), label: given.getAll("label"), page: ["sessions", "search"].includes(page) ? page : "overview" };
}

function hashOf({ page, ...values }) {
  const query = queryString(values);
  return `#/${page === "overview" ? "" : page}${query && `?${query}`}`;
}

// Any change but a turn of the page starts from the first page.
const changed = (changes) => hashOf({ ...route, offset: 0, ...changes });
const toSessions = (values) => hashOf({ page: "sessions", ...shared(), ...values });

function go(changes, replaces = false) {
  if (changed(changes) === location.hash) return;
  if (!replaces) return location.assign(changed(changes));
  history.replaceState(null, "", changed(changes));
  draw();
}

// A value is left alone while the user types it.
function setField(id, value = "") {
  if (document.activeElement !== $(id) || !$(id).dataset.isTyping) $(id).value = value;
}

function onTyping(id, act) {
  let timer;
  const now = () => {
    clearTimeout(timer);
    act($(id).value);
  };
  $(id).addEventListener("input", () => {
    clearTimeout(timer);
    $(id).dataset.isTyping = "yes";
    timer = setTimeout(now, TYPING_PAUSE_MS);
  });
  $(id).addEventListener("keydown", (press) => press.key === "Enter" && now());
  addEventListener("popstate", () => delete $(id).dataset.isTyping);
}

const choice = (label, changes, isChosen) => element("a", { href: changed(changes), "aria-current": isChosen || null }, label);

function drawFilters() {
  const period = ([label, days]) => {
    const start = new Date();
    start.setDate(start.getDate() - days + 1);
    const since = days ? localDay(start).slice(0, 10) : "";
    return choice(label, { since, until: "" }, !route.until && (route.since ?? "") === since);
  };
  refill($("periods"), PERIODS.map(period));
  for (const id of ["since", "until"]) setField(id, route[id]);
  const chip = (text, changes) => element("a", { class: "chip", href: changed(changes), "aria-label": `Remove the filter ${text}` }, `${text}  ✕`);
  const labelChip = (pair) => chip(pair.endsWith("=") && pair.indexOf("=") === pair.length - 1 ? `no ${pair.slice(0, -1)}` : pair.replace("=", ": "), { label: route.label.filter((other) => other !== pair) });
  refill(
    $("chips"),
    route.label.map(labelChip),
    (route.model || route.no_model) && chip(route.model ? `model: ${route.model}` : "no model", { model: "", no_model: "" }),
    route.spent && chip("with such calls", { spent: "" }),
    route.tool && chip(`tool: ${route.tool}`, { tool: "" }),
  );
  const group = ([key, values]) =>
    element("optgroup", { label: key }, Object.entries(values).map(([value, sessions]) => element("option", { value: JSON.stringify([key, value]) }, `${value} (${count(sessions)})`)));
  refill($("label"), element("option", "", "Label…"), Object.entries(labelValues).map(group));
  $("label").hidden = !Object.keys(labelValues).length;
  $("label").selectedIndex = 0;
}

function pager(hasMore) {
  const offset = +route.offset || 0;
  const turn = (label, to, isPossible) => element("a", { href: isPossible ? changed({ offset: to }) : null }, label);
  const turns = [turn("← Previous", Math.max(offset - PAGE_ROWS, 0), offset), turn("Next →", offset + PAGE_ROWS, hasMore)];
  return (offset || hasMore) && element("nav", { class: "pager", "aria-label": "Pages of results" }, turns);
}

function titleOf({ session, title }, choices) {
  return element("a", { class: "title", href: sessionAddress(session, choices), title: title || session }, title || session);
}

function statusOf({ status, live }) {
  return element("span", { class: "status", "data-status": live ? "live" : status }, live ? "live" : status);
}

function damageList(damaged, most = 5) {
  const item = ([session, why]) => element("li", "", element("a", { href: sessionAddress(session) }, session), " ", element("span", "quiet", why));
  return element("ul", "", Object.entries(damaged).slice(0, most).map(item));
}

$("label").addEventListener("change", () => $("label").selectedIndex && go({ label: withLabel(...JSON.parse($("label").value)) }));
// An arrow key would otherwise choose the next option of a closed menu, and that takes effect at once.
document.addEventListener("keydown", (press) => {
  if (!press.target.matches("select") || !["ArrowDown", "ArrowUp"].includes(press.key) || !press.target.showPicker) return;
  press.preventDefault();
  press.target.showPicker();
});
// While a year is being typed, it passes through 0002, 0020 and 0202.
for (const id of ["since", "until"]) onTyping(id, (day) => day.startsWith("0") || go({ [id]: day }));
