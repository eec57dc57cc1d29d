// The chosen agent's transcript. Only a window of its entries is in the page, and it slides as the reader scrolls.

const SLIDE = 20;
const pane = $("transcript");
const held = { agent: "", entries: [], starts: true, ends: true, isOpening: false };
const PAST_THE_END = 2 ** 50;
// Whether the reader is at the end. Only scrolling up ends that: the pane also shrinks, as when the tree grows.
const follow = { isOn: false, scrollTop: 0 };
// By agent: the entry at the top of the pane when the reader left, and how far from the top it was.
const positions = new Map();
// By seq: an entry's element, and all that it was made from.
const drawn = new Map();
// An answer counts only if no other transcript has been asked for since.
let opening = 0;

const ask = (agent, seq, before, after) => source.entries({ agent, seq, before, after, minor: view.all, keep: view.event });
const below = () => pane.scrollHeight - pane.scrollTop - pane.clientHeight;

function readingPosition() {
  const top = [...pane.children].find((article) => article.offsetTop + article.offsetHeight > pane.scrollTop);
  return top && { seq: +top.dataset.seq, offset: top.offsetTop - pane.scrollTop };
}

function returnTo({ seq, offset }) {
  const article = [...pane.children].find((one) => +one.dataset.seq >= seq) ?? pane.lastChild;
  if (article) pane.scrollTop = article.offsetTop - (+article.dataset.seq === seq ? offset : 0);
}

// Elements that still hold stay in the page, with their focus and any selection.
function drawEntries(entries = held.entries) {
  const position = readingPosition();
  const hadFocus = pane.contains(document.activeElement);
  const seqs = new Set(entries.map((entry) => entry.seq));
  for (const [seq, { article }] of drawn) if (!seqs.has(seq) && drawn.delete(seq)) article.remove();
  let next = null;
  for (const entry of entries.toReversed()) {
    const madeFrom = JSON.stringify([entry, view.q, wholeTexts.has(entryKey(held.agent, entry))]);
    const old = drawn.get(entry.seq);
    if (old?.madeFrom !== madeFrom) {
      const article = entryElement(held.agent, withWholeTexts(held.agent, entry));
      if (old) keepingFocus(old.article, () => old.article.replaceChildren(...article.childNodes), pane);
      else pane.insertBefore(article, next);
      drawn.set(entry.seq, { article: old?.article ?? article, madeFrom });
    }
    next = drawn.get(entry.seq).article;
  }
  held.entries = entries;
  if (hadFocus && !pane.contains(document.activeElement)) pane.focus();
  markEntries();
  if (position) returnTo(position);
  follow.scrollTop = pane.scrollTop;
}

function redrawEntry(seq) {
  if (drawn.has(seq)) drawn.get(seq).madeFrom = "";
  drawEntries();
}

const currentEntry = () => view.event && (held.entries[lastUpTo(held.entries, view.event, (entry) => entry.seq)] ?? held.entries[0]);

function markEntries() {
  for (const entry of held.entries) {
    const { article } = drawn.get(entry.seq);
    article.classList.toggle("later", entry.seq > sliderSeq());
    article.classList.toggle("compacted", entry.compacted <= sliderSeq());
    article.classList.toggle("current", entry === currentEntry());
    article.querySelectorAll(".tool-call").forEach((call, index) => call.classList.toggle("current", entry.seq === view.event && index + 1 === view.call));
  }
  markActiveMatch();
}

// Scrolls only if its start is out of sight.
function bringIntoSight(target) {
  const top = target.getBoundingClientRect().top - pane.getBoundingClientRect().top;
  if (top < 0 || top > pane.clientHeight - 60) pane.scrollTop += top - pane.clientHeight / 3;
}

// At `position`, or else at the chosen event, or else where the reader last was in this transcript.
async function openTranscript(position) {
  const turn = ++opening;
  if (held.agent && !held.isOpening && pane.clientHeight) positions.set(held.agent, readingPosition());
  const agent = view.agent || (view.event ? "" : "root");
  follow.isOn = false;
  position ??= view.event ? null : positions.get(agent);
  held.isOpening = true;
  try {
    const page = await ask(agent, position?.seq ?? (view.event || 1), position?.toEnd ? 2 * SLIDE : SLIDE / 2, SLIDE);
    await Promise.all(page.entries.filter((entry) => isOpenedFar(page.agent, entry)).map((entry) => loadWhole(page.agent, entry)));
    if (turn !== opening) return;
    const isInSight = page.agent === held.agent && drawn.has(view.event);
    if (page.agent !== held.agent) drawEntries([]);
    Object.assign(held, { agent: page.agent, starts: page.starts, ends: page.ends });
    drawEntries(page.entries);
    const was = chosenAgent();
    view.agent = page.agent;
    if (chosenAgent() !== was) revealAgent();
    const article = currentEntry() && drawn.get(currentEntry().seq).article;
    if (position?.toEnd) pane.scrollTop = pane.scrollHeight;
    else if (position) returnTo(position);
    else if (!article) pane.scrollTop = 0;
    else {
      if (!isInSight) pane.scrollTop = article.offsetTop - pane.clientHeight / 4;
      bringIntoSight(article.querySelector(".tool-call.current") ?? article);
      await revealMatch(currentEntry());
    }
  } finally {
    if (turn === opening) held.isOpening = false;
  }
  noteFollowing();
  rememberPosition();
  await slide();
}

const openEnd = () => openTranscript({ seq: PAST_THE_END, toEnd: true }).catch(report);

const slide = coalesced(async () => {
  const [turn, reserve, { agent, entries }] = [opening, pane.clientHeight, held];
  if (held.isOpening || !reserve || !entries.length) return;
  const isDown = below() < reserve && !held.ends;
  if (!isDown && (pane.scrollTop >= reserve || held.starts)) return;
  const page = await (isDown ? ask(agent, entries.at(-1).seq + 1, 0, SLIDE) : ask(agent, entries[0].seq, SLIDE, 0));
  if (turn !== opening || entries !== held.entries) return;
  const isFar = ({ offsetTop, offsetHeight }) => (isDown ? offsetTop + offsetHeight < pane.scrollTop - 2 * reserve : offsetTop > pane.scrollTop + 3 * reserve);
  const near = entries.filter((entry) => !isFar(drawn.get(entry.seq).article));
  const isWhole = near.length === entries.length;
  Object.assign(held, isDown ? { ends: page.ends, starts: held.starts && isWhole } : { starts: page.starts, ends: held.ends && isWhole });
  drawEntries(isDown ? [...near, ...page.entries] : [...page.entries, ...near]);
  if (page.entries.length) slide();
});

// For when the log has grown: a call in sight may have got its result. A reader at the end stays at the end.
async function refreshTranscript() {
  const [turn, { agent, entries }] = [opening, held];
  if (held.isOpening) return;
  const follows = follow.isOn;
  const page = await (follows ? ask(agent, PAST_THE_END, Math.max(entries.length, 3 * SLIDE), 0) : ask(agent, entries[0]?.seq ?? 1, 0, entries.length + 1));
  if (turn !== opening || (!follows && entries !== held.entries)) return;
  if (follows && !follow.isOn) return refreshTranscript();
  Object.assign(held, { starts: page.starts, ends: page.ends });
  drawEntries(page.entries);
  stayAtEnd();
  await slide();
}

function stayAtEnd() {
  if (!follow.isOn) return;
  pane.scrollTop = pane.scrollHeight;
  follow.scrollTop = pane.scrollTop;
}

function noteFollowing() {
  follow.isOn = held.ends && (below() < 8 || (follow.isOn && pane.scrollTop >= follow.scrollTop));
  follow.scrollTop = pane.scrollTop;
}

pane.addEventListener("scroll", () => (noteFollowing(), slide()));
pane.addEventListener("scrollend", () => rememberPosition());
pane.addEventListener("keydown", (press) => {
  if (press.key !== "Home" && press.key !== "End") return;
  press.preventDefault();
  if (press.key === "End") openEnd();
  else openTranscript({ seq: 1, offset: 0 }).catch(report);
});
// Tab visits only what is in sight. Otherwise it would scroll to the window's edge, which would then slide without end.
document.addEventListener("keydown", (press) => {
  if (press.key !== "Tab") return;
  const { top, bottom } = pane.getBoundingClientRect();
  for (const control of pane.querySelectorAll(FOCUSABLE)) {
    const place = control.getBoundingClientRect();
    control.tabIndex = place.top >= top && place.bottom <= bottom ? 0 : -1;
  }
});
