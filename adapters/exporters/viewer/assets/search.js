// Search over every agent's transcript, with its compacted, folded and clipped parts. A hit is one match.

const HIT_HEIGHT = 50;
const TYPING_PAUSE_MS = 150;
// Looking goes on until it is this far ahead of the reader.
const HITS_AHEAD = 500;
const MOST_HITS = 200_000;
const hitList = virtualList($("hits"), $("hit-rows"), HIT_HEIGHT, (index) => hitRow(search.hits[index]));
const newSearch = (query) => ({
  query,
  pattern: query && new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu"),
  hits: [],
  seen: new Set(),
  after: 0,
  done: !query,
  active: null,
});
let search = newSearch("");
let typing;
// The one that was active before the page was reloaded.
let earlierMatch;

const firstMatch = (text) => search.pattern && text.matchAll(search.pattern).next().value;
const placeOf = (hit) => `${search.query.length} ${hit.field} ${hit.at} ${entryKey(hit.agent, hit.entry)}`;
const activeMatch = () => search.active && placeOf(search.active);
const activeIndex = () => search.hits.indexOf(search.active);

function matchesIn(text) {
  const found = [];
  for (const match of search.pattern ? text.matchAll(search.pattern) : []) if (found.push(match) === MOST_HITS) break;
  return found;
}

// A stretch of a text with its matches marked. `field` and the place of a match let a hit find its mark.
function marked(text, field = -1, start = 0, end = text.length) {
  const holder = document.createDocumentFragment();
  for (const { index, 0: match } of matchesIn(text)) {
    if (index < start || index >= end) continue;
    holder.append(text.slice(start, index), element("mark", { "data-match": `${field} ${index}` }, match));
    start = index + match.length;
  }
  holder.append(text.slice(start, Math.max(start, end)));
  return holder;
}

function hitsIn(agent, entry) {
  const parts = (entry.parts ?? []).flatMap((part) => (part.style === "image" ? ["", ""] : [part.tool ?? "", part.text]));
  return [entry.name ?? "", ...parts].flatMap((text, field) => matchesIn(text).map((match) => ({ agent, entry, field, text, at: match.index, length: match[0].length })));
}

const findMore = coalesced(async () => {
  const own = search;
  if (own.done || own.hits.length - activeIndex() > HITS_AHEAD * (1 + 1000 * own.wantsAll)) return;
  const { found, after, done } = await source.matches(own.query, own.after);
  if (own !== search) return;
  Object.assign(own, { after, done });
  for (const [agent, entry] of found) {
    if (own.hits.length >= MOST_HITS) break;
    const hits = hitsIn(agent, entry.repeats ? { ...entry, parts: [] } : entry);
    if (!hits.length || own.seen.has(entryKey(agent, entry))) continue;
    own.seen.add(entryKey(agent, entry));
    noteWhole(agent, entry);
    for (const hit of hits) own.hits.push(hit);
  }
  own.done ||= own.hits.length >= MOST_HITS;
  own.hits.sort((one, other) => one.entry.seq - other.entry.seq || agents.get(one.agent)?.index - agents.get(other.agent)?.index);
  if (earlierMatch && (own.active ??= own.hits.find((hit) => placeOf(hit) === earlierMatch))) earlierMatch = null;
  drawHits();
  if (found.length) drawEntries();
  findMore();
});

function startSearch() {
  search = { ...newSearch(view.q), wantsAll: false };
  if ($("search").value.trim() !== view.q) $("search").value = view.q;
  [$("found").hidden, $("details").hidden] = [!view.q, Boolean(view.q)];
  $("hits").scrollTop = 0;
  drawHits();
  drawEntries();
  drawTree();
  findMore();
}

function searchWhatWasAdded() {
  search.done = !search.query;
  if (search.hits.length > HITS_AHEAD) drawHits();
  findMore();
}

function drawHits() {
  const { hits, done } = search;
  const total = `${count(hits.length)}${done && hits.length < MOST_HITS ? "" : "+"} ${hits.length === 1 ? "match" : "matches"}`;
  const place = search.active ? `${count(activeIndex() + 1)} of ` : "";
  const where = plural(new Set(hits.map((hit) => hit.agent)).size, "agent");
  $("count").textContent = hits.length ? `${place}${total} in ${where}` : done ? "Nothing matches" : "Searching…";
  $("hits").hidden = !hits.length;
  hitList.length = hits.length;
  hitList.draw(activeIndex());
}

function hitRow({ agent, entry, text, at, length }) {
  const [start, end] = [Math.max(at - 16, 0), at + length + 120].map((cut) => wholeCharacter(text, cut));
  const snippet = [start && "…", text.slice(start, at), element("mark", "", text.slice(at, at + length)), text.slice(at + length, end)];
  const name = element("span", "name", agents.has(agent) ? nameElement(agents.get(agent), false) : agent);
  const where = [element("span", "", `#${entry.seq} · `), name];
  return element("div", { class: "hit", role: "option", title: entry.title }, element("div", "", where), element("div", "", snippet));
}

function openHit(index) {
  const hit = search.hits[index];
  if (!hit) return;
  const replaces = Boolean(search.active);
  search.active = hit;
  hitList.reveal(index);
  drawHits();
  findMore();
  go(atEvent(hit.entry.seq, hit.agent), { replaces, reopens: true });
}

// The first step starts from where the reader is.
async function stepThroughHits(step) {
  const own = search;
  const target = () => {
    if (own.active) return activeIndex() + step;
    return lastUpTo(own.hits, view.event - (step > 0), (hit) => hit.entry.seq) + (step > 0);
  };
  own.wantsAll = target() < 0 || target() >= own.hits.length;
  while (own === search && !own.done && own.wantsAll) {
    const before = own.after;
    await Promise.race([findMore(), new Promise((wake) => setTimeout(wake, 20))]);
    own.wantsAll = target() < 0 || target() >= own.hits.length;
    if (own.after === before && !$("problem").hidden) break;
  }
  if (own === search) openHit((target() + own.hits.length) % own.hits.length);
}

// Opens the entry's text at the active hit, or else at its first match, as when an address names both.
async function revealMatch(entry) {
  if (!search.pattern || entry.seq !== view.event || view.call) return;
  const { agent } = held;
  await loadWhole(agent, entry);
  const isActive = search.active?.entry.seq === entry.seq && search.active.agent === agent;
  const hit = isActive ? search.active : hitsIn(agent, withWholeTexts(agent, entry))[0];
  if (!hit || agent !== held.agent) return;
  openAt(openedOf(agent, entry, hit.field), hit.text, hit.at, hit.at + hit.length);
  redrawEntry(entry.seq);
  if (markOf(hit)) bringIntoSight(markOf(hit));
}

function markOf({ agent, entry, field, at }) {
  return agent === held.agent && drawn.get(entry.seq)?.article.querySelector(`[data-match="${field} ${at}"]`);
}

function markActiveMatch() {
  pane.querySelector("mark.active")?.classList.remove("active");
  if (search.active && markOf(search.active)) markOf(search.active).classList.add("active");
}

function searchForWhatIsTyped() {
  clearTimeout(typing);
  const q = $("search").value.trim();
  if (q !== view.q) go({ q }, { replaces: true });
}

$("search").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(searchForWhatIsTyped, TYPING_PAUSE_MS);
});
$("search").addEventListener("keydown", (press) => {
  const step = { Enter: press.shiftKey ? -1 : 1, ArrowDown: 1, ArrowUp: -1 }[press.key];
  if (press.key === "Escape") {
    $("search").value = "";
    searchForWhatIsTyped();
    readingPane().focus();
  } else if (step && !press.isComposing) {
    press.preventDefault();
    searchForWhatIsTyped();
    stepThroughHits(step);
  }
});
$("hits").addEventListener("scroll", () => hitList.draw(activeIndex()));
$("hits").addEventListener("click", (click) => openHit(hitList.indexAt(click)));
$("hits").addEventListener("keydown", (press) => {
  const index = hitList.moved(activeIndex(), press.key);
  if (index === undefined) return;
  press.preventDefault();
  openHit(index);
});
