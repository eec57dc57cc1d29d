// Search over every session.

const SCOPES = [["Everything", ""], ["Messages", "messages"], ["Commands", "commands"], ["Files", "files"], ["Tool calls", "calls"], ["Results", "results"]];

async function drawSearch(ask) {
  refill($("scopes"), SCOPES.map(([label, within]) => choice(label, { within }, (route.within ?? "") === within)));
  for (const id of ["regex", "case"]) $(id).checked = Boolean(route[id]);
  if (!route.q) {
    $("hit-count").textContent = "";
    return refill($("hits"), element("p", "empty", "Type in the box above. Any fragment is found, such as rm -rf or .env."));
  }
  const { page, ...values } = route;
  const { hits, more, sessions, damaged } = await ask("search", { ...values, limit: PAGE_ROWS });
  const offset = +route.offset || 0;
  $("hit-count").textContent = more || offset ? `Hits ${count(offset + 1)} to ${count(offset + hits.length)}` : plural(hits.length, "hit");
  const ofSession = ([session, own]) => {
    const summary = sessions[session] ?? { session, labels: {} };
    const top = element("div", "top", element("h2", "", titleOf(summary)), element("code", "", keepingItsEnd(session)), summary.labels.project && element("span", "chip", summary.labels.project), element("span", "quiet", localTime(own[0].at).slice(0, 10)));
    return element("section", "", top, own.map(hitElement));
  };
  const warning = Object.keys(damaged).length && element("div", "warning", "These sessions are damaged, and may hold more:", damageList(damaged));
  const found = [...Map.groupBy(hits, (hit) => hit.session)].map(ofSession);
  refill($("hits"), warning, hits.length ? found : element("p", "empty", "Nothing matches."), pager(more));
}

function hitElement({ session, seq, kind, tool, erased, snippet: [before, match, after] }) {
  const href = sessionAddress(session, { event: seq, q: match.split("\n")[0].trim() });
  const where = element("span", "where", `#${seq} · ${kind}${tool ? ` · ${tool}` : ""}${erased ? " · partly erased" : ""}`);
  return element("a", { class: "hit", href }, where, element("code", "", before, element("mark", "", match), after));
}

for (const id of ["regex", "case"]) $(id).addEventListener("change", () => go({ [id]: $(id).checked }));
onTyping("text", (q) => {
  if (route.page === "search") go({ q }, Boolean(route.q));
  else if (q) location.assign(hashOf({ page: "search", ...shared(), q }));
});
$("text").addEventListener("keydown", (press) => {
  if (press.key !== "ArrowDown" || route.page !== "search") return;
  press.preventDefault();
  $("hits").querySelector(".hit")?.focus();
});
$("hits").addEventListener("keydown", (press) => {
  const step = { ArrowUp: -1, ArrowDown: 1 }[press.key];
  if (!step || !press.target.matches(".hit")) return;
  press.preventDefault();
  const hits = [$("text"), ...$("hits").querySelectorAll(".hit")];
  hits[hits.indexOf(press.target) + step]?.focus();
});
