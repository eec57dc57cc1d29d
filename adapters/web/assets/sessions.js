// The list of sessions.

const STATUSES = ["live", "incomplete", "damaged", "running", "waiting", "paused", "done", "failed", "cancelled", "unknown"];
// A column's heading, its class, and the order that it gives.
const COLUMNS = [["Session", ""], ["Status", ""], ["Updated", "number", "updated"], ["Agents", "number extra", "agents"], ["Events", "number extra", "events"], ["Tokens", "number", "tokens"], ["Cost", "number", "cost"]];

async function drawSessions(ask) {
  setField("title", route.q);
  $("status").value = route.status ?? "";
  const { page, ...values } = route;
  const { sessions, count: all } = await ask("sessions", { ...values, limit: PAGE_ROWS });
  const offset = +route.offset || 0;
  const part = sessions.length < all && sessions.length ? `${count(offset + 1)} to ${count(offset + sessions.length)} of ` : "";
  $("session-count").textContent = part + plural(all, "session");
  const table = element("table", "listing", element("thead", "", element("tr", "", COLUMNS.map(columnHeading))), element("tbody", "", sessions.map(sessionRow)));
  refill($("session-rows"), sessions.length ? table : element("p", "empty", "No session matches."), pager(offset + sessions.length < all));
}

function columnHeading([name, look, sort]) {
  const isSorted = sort === (route.sort || "updated");
  const order = isSorted ? (route.reverse ? "ascending" : "descending") : null;
  const words = sort ? element("a", { href: changed({ sort, reverse: isSorted && !route.reverse }) }, name) : name;
  return element("th", { class: look, "aria-sort": order }, words);
}

function sessionRow(one) {
  const chip = ([key, value]) => element("a", { class: "chip", href: changed({ label: withLabel(key, value) }), tabindex: -1, title: `${key}=${value}` }, key === "project" ? value : `${key}: ${value}`);
  const labels = Object.entries(one.labels).sort(([key], [other]) => (other === "project") - (key === "project"));
  const figures = [localTime(one.updated_at), count(one.agents), count(one.events), brief(tokensOf(one.total)), costOf(one.total)];
  return element(
    "tr",
    "",
    element("td", "name", titleOf(one), element("div", "about", element("code", "", keepingItsEnd(one.session)), labels.map(chip))),
    element("td", "", statusOf(one)),
    figures.map((figure, index) => element("td", { class: COLUMNS[index + 2][1], title: index === 4 ? one.missing : "" }, figure)),
  );
}

const anyStatus = element("option", "", "Any status");
anyStatus.value = "";
$("status").append(anyStatus, ...STATUSES.map((status) => element("option", { value: status }, status === "incomplete" ? "incomplete bill" : status)));
$("status").addEventListener("change", () => go({ status: $("status").value }));
onTyping("title", (q) => go({ q }, Boolean(route.q)));
