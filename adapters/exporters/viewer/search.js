// Search over every agent's transcript, compacted and folded parts included.

const HIT_HEIGHT = 50;
const TYPING_PAUSE_MS = 120;
const hitList = virtualList($("hits"), $("hit-rows"), HIT_HEIGHT, (index) => hitRow(hits[index]));
let hits = [];
let activeHit = -1;
let searched = "";
let typing;

function matchingText(entry) {
  for (const [style, heading, text] of entry.parts ?? []) {
    if (style !== "image" && view.pattern.test(text)) return text;
    if (view.pattern.test(heading)) return heading;
  }
  return [fullTitle(entry), entry.note ?? ""].find((text) => view.pattern.test(text));
}

function search() {
  clearTimeout(typing);
  if ($("search").value === searched) return;
  searched = $("search").value;
  const query = searched.trim();
  view.pattern = query ? new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu") : null;
  hits = [];
  for (const agent of query ? data.agents : []) {
    for (const entry of agent.entries) {
      const text = matchingText(entry);
      if (text) hits.push({ agent, entry, text });
    }
  }
  hits.sort((one, other) => one.entry.seq - other.entry.seq);
  [activeHit, hitList.length] = [-1, hits.length];
  [$("found").hidden, $("details").hidden] = [!query, Boolean(query)];
  const where = plural(new Set(hits.map((hit) => hit.agent)).size, "agent");
  $("count").textContent = hits.length ? `${plural(hits.length, "result")} in ${where}` : "Nothing matches";
  $("hits").scrollTop = 0;
  hitList.draw(activeHit);
  showEntry(held.current);
}

function hitRow({ agent, entry, text }) {
  const start = Math.max(text.search(view.pattern) - 16, 0);
  const row = element(
    "div",
    "hit",
    element("div", "", `${agent.name} · #${entry.seq} · ${fullTitle(entry)}`),
    element("div", "", start && "…", highlighted(text.slice(start, start + searched.length + 120))),
  );
  row.setAttribute("role", "option");
  return row;
}

function openHit(index) {
  const hit = hits[index];
  if (!hit) return;
  activeHit = index;
  hitList.reveal(index);
  hitList.draw(index);
  follow(hit.agent, hit.entry.seq);
}

$("search").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(search, TYPING_PAUSE_MS);
});
$("search").addEventListener("keydown", (press) => {
  const step = { Enter: press.shiftKey ? -1 : 1, ArrowDown: 1, ArrowUp: -1 }[press.key];
  if (press.key === "Escape") {
    $("search").value = "";
    search();
    pane.focus();
  } else if (step) {
    press.preventDefault();
    search();
    openHit(activeHit + step < 0 ? hits.length - 1 : (activeHit + step) % hits.length);
  }
});
$("hits").addEventListener("scroll", () => hitList.draw(activeHit));
$("hits").addEventListener("click", (click) => openHit(hitList.indexAt(click)));
$("hits").addEventListener("keydown", (press) => {
  const index = hitList.moved(activeHit, press.key);
  if (index === undefined) return;
  press.preventDefault();
  openHit(index);
});
