// One entry of a transcript as elements. What the reader has opened is kept apart, so that it outlasts them.

const FIRST_CHARACTERS = 3000;
// What is said gets more room than what tools were given and gave back.
const FIRST_LINES = { prose: 40, code: 8, folded: 20 };
const MORE_CHARACTERS = 100_000;
// By entry and field: whether it is unfolded, and the stretch of its text that is shown.
const opened = new Map();
// By entry: the texts of its parts, where the server first gave only their starts.
const wholeTexts = new Map();

const entryKey = (agent, entry) => `${entry.seq} ${agent}`;
// An entry's fields are its name, and then each part's tool and text.
const textField = (part) => 2 + 2 * part;

function openedOf(agent, entry, field) {
  const key = `${field} ${entryKey(agent, entry)}`;
  if (!opened.has(key)) opened.set(key, { isOpen: false, start: 0, end: 0, lines: FIRST_LINES[entry.parts?.[field / 2 - 1]?.style] });
  return opened.get(key);
}

// For the browser's history, which may keep it on disk. It holds no text.
const openedTexts = () => [...opened].filter(([, state]) => state.isOpen || state.end).slice(-200);
const isOpenedFar = (agent, entry) => entry.parts?.some((part, index) => openedOf(agent, entry, textField(index)).end > part.text.length);

function noteWhole(agent, entry) {
  wholeTexts.set(entryKey(agent, entry), (entry.parts ?? []).map((part) => part.text));
}

async function loadWhole(agent, entry) {
  if (!entry.parts?.some((part) => part.more) || wholeTexts.has(entryKey(agent, entry))) return;
  const { entries } = await source.entries({ agent, seq: entry.seq, before: 0, after: 1, minor: true, whole: true });
  noteWhole(agent, entries[0]);
}

function withWholeTexts(agent, entry) {
  const texts = wholeTexts.get(entryKey(agent, entry));
  return texts && entry.parts ? { ...entry, parts: entry.parts.map((part, index) => ({ ...part, text: texts[index], more: 0 })) } : entry;
}

// Where a first look at a text ends.
const reach = (text, from, lines) => from + text.slice(from, from + Math.min(FIRST_CHARACTERS, 120 * lines)).split("\n", lines).join("\n").length;

// Opens a field far enough to show these characters.
function openAt(state, text, from, to) {
  const end = state.end || reach(text, 0, state.lines);
  const lead = text.slice(Math.max(from - 300, 0), from).split("\n").slice(-3).join("\n");
  const line = from - lead.length;
  state.isOpen = true;
  if (!state.lines || (from >= state.start && to <= end)) return;
  if (from < state.start && state.start - from < MORE_CHARACTERS) state.start = line;
  else {
    if (from < state.start || from - end > (state.end ? 5 * FIRST_CHARACTERS : 200)) state.start = line;
    state.end = Math.max(reach(text, line, state.lines), to);
  }
}

// A long text shows a stretch, and grows on request. `redraw` is called once `state` has changed.
function clipped(tag, { text, more = 0 }, state, field, redraw) {
  let end = Math.min(state.end || reach(text, 0, state.lines), text.length);
  if (!more && text.length - end < 200) end = text.length;
  [state.start, end] = [wholeCharacter(text, state.start), wholeCharacter(text, end)];
  const grow = (hidden, where, matches, step) => {
    const label = `Show ${plural(Math.min(hidden, MORE_CHARACTERS), `${where} character`)}`;
    const onclick = () => (step(), redraw());
    return hidden && element("button", { class: "link more", onclick }, label, matchCount(matches));
  };
  const starts = matchesIn(text).map((match) => match.index);
  return element(
    "div",
    "",
    grow(state.start, "earlier", starts.filter((at) => at < state.start).length, () => (state.start = Math.max(state.start - MORE_CHARACTERS, 0))),
    element(tag, "text", marked(text, field, state.start, end)),
    grow(text.length + more - end, "more", starts.filter((at) => at >= end).length, () => (state.end = end + MORE_CHARACTERS)),
  );
}

const matchCount = (matches) => matches && [" ", element("span", "matches", plural(matches, "match", "matches"))];

function linkElement({ label, seq = 0, agent = "", call = -1, bad }) {
  const text = label || `child ${agents.get(agent)?.name ?? agent}`;
  return link({ class: bad ? "aside bad" : "aside" }, () => atEvent(seq, agent, call + 1), text);
}

function partElement(agent, entry, part, index) {
  const redraw = () => loadWhole(agent, entry).then(() => (redrawEntry(entry.seq), rememberPosition()), report);
  if (part.style === "image") {
    if (part.more) redraw();
    return element("div", "part image", part.more ? part.heading : element("img", { src: part.text, alt: part.heading }));
  }
  const state = openedOf(agent, entry, textField(index));
  const content = clipped(part.style === "prose" ? "div" : "pre", part, state, textField(index), redraw);
  if (part.style === "folded") {
    const summary = element("summary", "", part.heading, matchCount(!entry.repeats && matchesIn(part.text).length));
    const ontoggle = (toggle) => (state.isOpen = toggle.target.open);
    return element("details", { class: "part folded", open: state.isOpen || null, ontoggle }, summary, content);
  }
  const caption = [part.tool && element("b", "", marked(part.tool, textField(index) - 1)), part.heading && element("span", "", part.heading)];
  const top = (part.tool || part.heading) && element("div", "caption", caption, (part.links ?? []).map(linkElement));
  return element("div", `part ${part.style}${part.tool ? " tool-call" : ""}`, top, content);
}

function titleElement({ title, name, other, seq }) {
  const agent = agents.get(other);
  const at = name && !agent ? title.lastIndexOf(name) : -1;
  const words = at < 0 ? [title] : [title.slice(0, at), marked(name, 0), title.slice(at + name.length)];
  const named = agent && link({}, () => atEvent(seq, agent.id), marked(name || agent.name, name ? 0 : -1));
  return element("span", "title", words, named && [" ", named]);
}

function entryElement(agent, entry) {
  const heading = element(
    "div",
    "heading",
    titleElement(entry),
    entry.note && element("span", "aside", entry.note),
    (entry.links ?? []).map(linkElement),
    entry.request && link({ class: "aside" }, () => ({ request: entry.request }), "request"),
    entry.erased && element("span", "tag", "erased on record: not covered by the original hash"),
    entry.compacted && link({ class: "tag out" }, () => atEvent(entry.compacted), `compacted at #${entry.compacted}`),
  );
  const here = link({ title: "The address of this event, with the tree as it was then" }, () => ({ ...atEvent(entry.seq, agent), at: entry.seq }), `#${entry.seq}`);
  const when = element("div", "when", here, element("time", { title: `${isoTime(entry.at).slice(0, 23)} UTC` }, isoTime(entry.at).slice(11, 19)));
  const body = element("div", "body", heading, (entry.parts ?? []).map((part, index) => partElement(agent, entry, part, index)));
  return element("article", { class: `entry ${entry.kind}${entry.failed ? " failed" : ""}`, "data-seq": entry.seq }, when, body);
}
