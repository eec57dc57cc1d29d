// What is known of the session, and what the reader has chosen, which the address holds.

let head;
const agents = new Map();
// `at` is the slider's event, and 0 follows the end. `event` is the one that is picked out in the transcript.
const NO_CHOICE = { agent: "", event: 0, call: 0, at: 0, q: "", tab: "", all: 0, sort: "", request: 0 };
const view = { ...NO_CHOICE };

const sliderSeq = () => Math.min(view.at || head.events, head.events);
const chosenAgent = () => agents.get(view.agent) ?? agents.get("root");
const isoTime = (time) => (isNaN(new Date(time)) ? String(time) : new Date(time).toISOString().replace("T", " "));

function choicesIn(hash) {
  const given = new URLSearchParams(hash.slice(1));
  const read = (name, empty) => (empty === 0 ? clamp(parseInt(given.get(name)) || 0, 0, 2 ** 50) : (given.get(name) ?? ""));
  return Object.fromEntries(Object.entries(NO_CHOICE).map(([name, empty]) => [name, read(name, empty)]));
}

// The choices that open an event, or else the start of an agent's transcript. `call` counts from 1.
function atEvent(event, agent = "", call = 0) {
  return { agent, event, call, tab: "", request: 0, at: view.at && Math.max(view.at, event) };
}

// A link that can be copied or opened in a new tab. `choices` is asked again at the click, for the other choices then.
function link(details, choices, ...label) {
  const follow = (click) => {
    if (click.ctrlKey || click.metaKey || click.shiftKey) return;
    click.preventDefault();
    go(choices(), { reopens: !choices().request });
  };
  return element("a", { ...details, href: `#${queryString({ ...choices(), at: 0 })}`, onclick: follow }, label);
}

function learnAgents() {
  head.agents.forEach(([id, name, parent, model], index) => {
    if (!agents.has(id)) {
      const agent = { id, index, parent: agents.get(parent), children: [] };
      agent.depth = agent.parent ? agent.parent.depth + 1 : 0;
      agent.parent?.children.push(agent);
      agents.set(id, agent);
    }
    Object.assign(agents.get(id), { name, model });
  });
  // Where each name first differs from all others, so that a name that must be cut keeps that part.
  const sorted = [...agents.values()].sort((one, other) => (one.name > other.name) - (one.name < other.name));
  sorted.forEach((agent, place) => {
    const shared = (other) => {
      let length = 0;
      while (other && length < agent.name.length && agent.name[length] === other.name[length]) length++;
      return length;
    };
    const neighbours = [sorted[place - 1], sorted[place + 1]];
    agent.differsAt = Math.max(...neighbours.map(shared));
    agent.isNamesake = neighbours.some((other) => other?.name === agent.name);
  });
}

// The index of the last item whose key is at most `limit`, or -1.
function lastUpTo(items, limit, key) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (key(items[middle]) <= limit) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

// A list of rows of one height, of which only those in sight exist.
function virtualList(scroller, holder, height, makeRow) {
  const list = {
    length: 0,
    draw(active) {
      holder.style.height = `${list.length * height}px`;
      const first = Math.floor(scroller.scrollTop / height);
      const end = Math.min(list.length, first + Math.ceil(scroller.clientHeight / height) + 1);
      const rows = [];
      for (let index = first; index < end; index++) {
        const row = makeRow(index);
        row.id = `${scroller.id}-${index}`;
        row.style.top = `${index * height}px`;
        row.setAttribute("aria-selected", index === active);
        rows.push(row);
      }
      refill(holder, rows);
      if (first <= active && active < end) scroller.setAttribute("aria-activedescendant", `${scroller.id}-${active}`);
      else scroller.removeAttribute("aria-activedescendant");
    },
    reveal(index) {
      holder.style.height = `${list.length * height}px`;
      scroller.scrollTop = clamp(scroller.scrollTop, (index + 1) * height - scroller.clientHeight, index * height);
    },
    indexAt: (pointer) => Math.floor((pointer.clientY - holder.getBoundingClientRect().top) / height),
    // The row that a key moves to, or undefined for any other key.
    moved(index, key) {
      const page = Math.floor(scroller.clientHeight / height);
      const step = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[key];
      return step && clamp(index + step, 0, list.length - 1);
    },
  };
  return list;
}
