// The address, the header, the slider and the keys.

const POLL_MS = 400;
const FIRST_LINKS = 6;
const unfoldedNotes = new Set();
const readingPane = () => (view.tab === "explain" ? $("findings") : pane);
let savingAddress;

// Browsers refuse more than a few changes of address a second, and the slider makes more.
function rememberPosition() {
  clearTimeout(savingAddress);
  savingAddress = setTimeout(saveAddress, 150);
}

function saveAddress() {
  clearTimeout(savingAddress);
  const position = held.isOpening || !pane.clientHeight ? history.state?.position : readingPosition();
  history.replaceState({ position, opened: openedTexts(), match: activeMatch() }, "", `#${queryString(view)}`);
}

// With `reopens`, the transcript goes to the chosen event even if that is the one that it was already at.
function go(choices, { replaces = false, reopens = false } = {}) {
  const address = `#${queryString({ ...view, ...choices })}`;
  if (!replaces && address !== `#${queryString(view)}`) {
    saveAddress();
    history.pushState(null, "", address);
  }
  rememberPosition();
  return show({ ...view, ...choices }, reopens);
}

// Changes only what differs, so that the rest keeps its place.
async function show(choices, reopens, position) {
  const isFirst = !held.agent && !held.isOpening;
  const changed = (...names) => isFirst || names.some((name) => was[name] !== view[name]);
  const [was, reading] = [{ ...view }, pane.clientHeight ? readingPosition() : positions.get(held.agent)];
  Object.assign(view, choices);
  report(null);
  if (changed("tab")) showTab(reading);
  if (changed("at")) drawSlider();
  if (changed("agent", "sort")) revealAgent();
  if (changed("agent", "tab")) drawFindings();
  if (changed("q")) startSearch();
  if (changed("request")) showRequest();
  $("all").checked = view.all;
  if (view.tab === "explain") return loadFindings();
  const staysPut = !reopens && !changed("event", "call") && chosenAgent().id === held.agent;
  if (staysPut && !position && !changed("all", "tab")) return;
  try {
    await openTranscript(position ?? (staysPut ? reading : null));
  } catch (problem) {
    if (isFirst && (view.event || view.agent)) await show({ ...view, agent: "", event: 0 }, true);
    report(problem);
  }
}

function showTab(reading) {
  const hadFocus = $("panes").contains(document.activeElement);
  if (reading) positions.set(held.agent, reading);
  [pane.hidden, $("findings").hidden] = [view.tab === "explain", view.tab !== "explain"];
  $("reading-tools").hidden = pane.hidden;
  for (const tab of document.querySelectorAll("[data-tab]")) tab.setAttribute("aria-pressed", (tab.dataset.tab === "explain") === pane.hidden);
  if (hadFocus) readingPane().focus();
}

function drawSlider() {
  $("slider").max = $("seq").max = head.events;
  $("slider").value = sliderSeq();
  if (document.activeElement !== $("seq")) $("seq").value = sliderSeq();
  $("of").textContent = `of ${count(head.events)}`;
  markEntries();
  return loadTree();
}

const sliderAt = (seq) => (seq >= head.events ? 0 : Math.max(Math.round(seq), 1));
const moveSlider = (seq) => go({ at: sliderAt(seq) }, { replaces: true });

function openEvent(seq) {
  seq = clamp(Math.round(seq), 1, head.events);
  $("seq").value = seq;
  go({ ...atEvent(seq), at: sliderAt(seq) }, { reopens: true });
}

function noteElement({ text, events, count: all }, index) {
  const shown = unfoldedNotes.has(index) ? events : events.slice(0, FIRST_LINKS);
  const onclick = () => (unfoldedNotes.add(index), drawHeader());
  const rest = all > shown.length && `and ${count(all - shown.length)} more`;
  const links = shown.map((seq) => [" ", link({}, () => atEvent(seq), `#${seq}`)]);
  return element("span", "", text, links, rest && [" ", shown.length < events.length ? element("button", { class: "link", onclick }, rest) : rest]);
}

function drawHeader() {
  const { damage, session, notes, events, hash, checking } = head;
  document.title = `${session} · rlmlog`;
  $("session").textContent = session;
  $("task").textContent = $("task").title = head.title;
  const label = ([key, value]) => {
    const address = source.isFile ? null : `../#/sessions?${queryString({ label: `${key}=${value}` })}`;
    return element(address ? "a" : "span", { class: "chip", href: address, title: `${key}=${value}` }, `${key}: ${value}`);
  };
  refill($("labels"), Object.entries(head.labels).map(label));
  $("live").hidden = !head.live;
  const progress = head.outlined < events ? ` ${Math.floor((100 * head.outlined) / events)}%` : "";
  const verified = ["✓ Verified", element("span", { id: "hash-start" }, ` · ${hash.slice(0, 8)}`)];
  refill($("verdict"), checking ? `Checking…${progress}` : damage ? `✕ Damaged at event ${count(damage.seq)}` : verified);
  $("verdict").className = checking ? "" : damage ? "failed" : "verified";
  const showing = events ? `shows only events 1 to ${count(events)}` : "has no event to show";
  const holds = `The hash chain, the rules and the accounts hold over ${plural(head.outlined, "event")}${checking ? " so far" : ""}.`;
  const imported = head.mode === "imported" ? " The chain starts at the import: it says nothing of the source files before then." : "";
  $("finding").textContent = damage ? `Verification failed, so this page ${showing}: ${damage.message}` : holds + imported;
  $("damage").textContent = damage ? $("finding").textContent : "";
  refill($("notes"), notes.map(noteElement));
  [$("damage").hidden, $("notes").hidden] = [!damage, !notes.length];
  $("last-hash").hidden = !events;
  $("hash").textContent = hash;
  $("caveat").textContent = source.isFile ? "This is the result from when the page was written, and a page can be edited." : "The check is repeated while this page is open.";
  $("recheck").textContent = `rlmlog verify ${session} --store ${head.store}${events ? ` --head ${hash}` : ""}`;
  for (const id of ["overview", "body", "search"]) $(id).hidden = !events;
  learnAgents();
}

// After an erasure the page starts afresh, which drops all the text that it holds.
async function poll() {
  const next = await source.heading(head.version).catch((problem) => (problem.status === 404 ? { epoch: null } : report(problem)));
  const startsAfresh = next && (next.epoch !== head.epoch || next.events < head.events || (!head.events && next.events));
  if (startsAfresh) {
    saveAddress();
    document.body.replaceChildren();
    return location.reload();
  }
  if (next && next.version !== head.version) {
    const was = head;
    head = next;
    drawHeader();
    if (head.events && (was.events !== head.events || was.outlined !== head.outlined || was.checking !== head.checking)) {
      searchWhatWasAdded();
      loadFindings();
      await Promise.all([drawSlider(), pane.hidden || refreshTranscript().catch(report)]);
    }
  }
  setTimeout(poll, POLL_MS);
}

function makeRoom(wanted) {
  const hadFocus = $("overview").contains(document.activeElement);
  const isRoomy = document.querySelector("main").classList.toggle("roomy", wanted);
  $("room").textContent = isRoomy ? "Show agents" : "Hide agents";
  if (isRoomy && hadFocus) readingPane().focus();
  revealAgent();
  slide();
}

function repaint() {
  readColours();
  if (head?.events) drawTree();
}

const KEYS = {
  "/": () => ($("search").focus(), $("search").select()),
  "?": () => $("keys").togglePopover(),
  "[": () => moveSlider(sliderSeq() - 1),
  "]": () => moveSlider(sliderSeq() + 1),
  "+": () => zoom(2),
  "=": () => zoom(2),
  "-": () => zoom(0.5),
  a: () => (makeRoom(false), $("tree").focus()),
  b: () => go({ all: +!view.all }, { replaces: true }),
  c: () => setScale(!axis.byClock),
  e: () => (go({ tab: "explain" }), readingPane().focus()),
  g: () => (makeRoom(false), $("seq").focus(), $("seq").select()),
  m: () => makeRoom(),
  n: () => stepThroughHits(1),
  N: () => stepThroughHits(-1),
  r: () => (go({ tab: "" }), readingPane().focus()),
  s: () => (makeRoom(false), $("slider").focus()),
  t: () => (switchTheme(), repaint()),
};

function listen() {
  document.addEventListener("keydown", (press) => {
    if (isShortcut(press) || isTyping(press) || view.request || !Object.hasOwn(KEYS, press.key)) return;
    press.preventDefault();
    KEYS[press.key]();
  });
  $("slider").addEventListener("input", () => moveSlider($("slider").valueAsNumber));
  $("slider").addEventListener("keydown", (press) => press.key === "Enter" && openEvent(sliderSeq()));
  const openTyped = () => openEvent($("seq").valueAsNumber || sliderSeq());
  $("seq").addEventListener("change", openTyped);
  $("seq").addEventListener("keydown", (press) => {
    if (press.key === "Enter") openTyped();
    if (press.key === "Enter" || press.key === "Escape") readingPane().focus();
  });
  $("all").addEventListener("change", KEYS.b);
  $("live").addEventListener("click", () => go({ at: 0, event: 0, call: 0, tab: "" }).then(openEnd));
  $("room").addEventListener("click", KEYS.m);
  $("to-end").addEventListener("click", openEnd);
  for (const tab of document.querySelectorAll("[data-tab]")) tab.addEventListener("click", () => go({ tab: tab.dataset.tab }));
  addEventListener("popstate", () => {
    clearTimeout(savingAddress);
    show(choicesIn(location.hash), true, history.state?.position);
  });
  addEventListener("pagehide", saveAddress);
  new ResizeObserver(() => {
    drawTree();
    drawHits();
    drawFindings();
    slide();
  }).observe(document.body);
  new ResizeObserver(stayAtEnd).observe(pane);
}

async function start() {
  readColours();
  $("theme").addEventListener("click", KEYS.t);
  systemIsDark.addEventListener("change", repaint);
  if (source.isFile) $("store-links").remove();
  else $("home").href = "../";
  // A session that is not there, or cannot be read, may be later.
  while (!(head = await source.heading().catch(report))) {
    $("verdict").hidden = true;
    await new Promise((wake) => setTimeout(wake, 2 * POLL_MS));
  }
  $("verdict").hidden = false;
  report(null);
  for (const [key, state] of history.state?.opened ?? []) opened.set(key, state);
  earlierMatch = history.state?.match;
  drawHeader();
  if (!source.isFile) setTimeout(poll, POLL_MS);
  if (!head.events) return;
  listen();
  await show(choicesIn(location.hash), true, history.state?.position);
}

start().catch(report);
