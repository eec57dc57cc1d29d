// The chosen agent's transcript. Only a window of its entries is in the page, and it slides as the reader scrolls.

const WINDOW = 60;
const SLIDE = 20;
const FIRST_CHARACTERS = 2000;
const FIRST_LINES = 14;
const MORE_CHARACTERS = 100_000;
const pane = $("transcript");
const held = { agent: null, first: 0, current: -1 };

const entryIndex = (agent, seq) => lastUpTo(agent.entries, seq, (entry) => entry.seq);
const fullTitle = (entry) => (entry.other ? `${entry.title} ${agents.get(entry.other).name}` : entry.title);

function highlighted(text) {
  const pieces = view.pattern ? text.split(view.pattern) : [text];
  const holder = document.createDocumentFragment();
  pieces.forEach((piece, index) => holder.append(index % 2 ? element("mark", "", piece) : piece));
  return holder;
}

// A long text shows its start, or the place of the search's first match, and grows on request.
function clipped(tag, text) {
  const match = view.pattern ? text.search(view.pattern) : -1;
  const reach = (from) => from + text.slice(from, from + FIRST_CHARACTERS).split("\n", FIRST_LINES).join("\n").length;
  let [start, end] = [0, reach(0)];
  if (match >= 0 && match + $("search").value.length > end) {
    start = Math.max(text.lastIndexOf("\n", match) + 1, match - 200);
    end = Math.max(reach(start), match + $("search").value.length);
  }
  if (text.length - end < 200) end = text.length;
  const holder = element("div");
  const grow = (hidden, where, step) => {
    const more = link(`Show ${plural(hidden, `${where} character`)}`, () => {
      step();
      draw();
      pane.focus();
    });
    more.classList.add("more");
    return hidden ? more : "";
  };
  const draw = () =>
    holder.replaceChildren(
      grow(Math.min(start, MORE_CHARACTERS), "earlier", () => (start = Math.max(start - MORE_CHARACTERS, 0))),
      element(tag, "text", highlighted(text.slice(start, end))),
      grow(Math.min(text.length - end, MORE_CHARACTERS), "more", () => (end = Math.min(end + MORE_CHARACTERS, text.length))),
    );
  draw();
  return holder;
}

function partElement([style, heading, text]) {
  if (style === "image") {
    return element("div", "part image", Object.assign(document.createElement("img"), { src: text, alt: heading }));
  }
  const content = clipped(style === "prose" ? "div" : "pre", text);
  if (style !== "folded") {
    return element("div", `part ${style}`, heading && element("div", "caption", highlighted(heading)), content);
  }
  const details = element("details", "part folded", element("summary", "", heading), content);
  details.open = Boolean(view.pattern?.test(text));
  return details;
}

function entryElement(entry) {
  const other = agents.get(entry.other);
  const heading = element(
    "div",
    "heading",
    element("span", "title", highlighted(entry.title), other && " ", other && link(other.name, () => follow(other, entry.seq))),
    entry.note && element("span", "aside", highlighted(entry.note)),
    entry.erased && element("span", "tag", "erased on record: not covered by the original hash"),
    entry.compacted && element("span", "tag out", `compacted at #${entry.compacted}`),
  );
  const when = element("div", "when", link(`#${entry.seq}`, () => moveTo(entry.seq, false)), timeOf(entry.seq).slice(11, 19));
  when.title = `${timeOf(entry.seq).slice(0, 23)} UTC`;
  when.firstChild.tabIndex = -1;
  const body = element("div", "body", heading, ...(entry.parts ?? []).map(partElement));
  return element("article", `entry ${entry.kind}${entry.failed ? " failed" : ""}`, when, body);
}

function markEntries() {
  [...pane.children].forEach((article, offset) => {
    const entry = held.agent.entries[held.first + offset];
    article.classList.toggle("later", entry.seq > view.seq);
    article.classList.toggle("compacted", entry.compacted <= view.seq);
    article.classList.toggle("current", held.first + offset === held.current);
  });
}

const entryElements = (from, to) => held.agent.entries.slice(from, to).map(entryElement);

// With `index` -1 the transcript opens at its start, with no entry picked out.
function showEntry(index) {
  Object.assign(held, { agent: view.agent, current: index });
  held.first = clamp(index - SLIDE, 0, Math.max(held.agent.entries.length - WINDOW, 0));
  replacing(() => pane.replaceChildren(...entryElements(held.first, held.first + WINDOW)));
  const article = pane.children[index - held.first];
  const target = article?.querySelector("mark") ?? article;
  pane.scrollTop = target ? target.offsetTop - pane.clientHeight / 3 : 0;
  slide();
}

// The keyboard's focus must not vanish with an entry.
function replacing(change) {
  const hadFocus = pane.contains(document.activeElement);
  change();
  if (hadFocus && !pane.contains(document.activeElement)) pane.focus();
  markEntries();
}

function slide() {
  const end = held.first + pane.children.length;
  const below = () => pane.scrollHeight - pane.scrollTop - pane.clientHeight;
  const reserve = pane.clientHeight;
  const steady = (anchor, change) => {
    const offset = anchor.offsetTop - pane.scrollTop;
    replacing(change);
    pane.scrollTop = anchor.offsetTop - offset;
  };
  if (below() < reserve && end < held.agent.entries.length) {
    steady(pane.lastChild, () => {
      const passed = [...pane.children].filter((article) => article.offsetTop + article.offsetHeight < pane.scrollTop - 2 * reserve);
      pane.append(...entryElements(end, end + SLIDE));
      for (const article of passed) article.remove();
      held.first += passed.length;
    });
  } else if (pane.scrollTop < reserve && held.first > 0) {
    steady(pane.firstChild, () => {
      for (const article of [...pane.children].filter((far) => far.offsetTop > pane.scrollTop + 3 * reserve)) article.remove();
      const first = Math.max(held.first - SLIDE, 0);
      pane.prepend(...entryElements(first, held.first));
      held.first = first;
    });
  }
}

pane.addEventListener("scroll", slide);
pane.addEventListener("keydown", (press) => {
  if (press.key !== "Home" && press.key !== "End") return;
  press.preventDefault();
  showEntry(press.key === "Home" ? -1 : view.agent.entries.length - 1);
});
