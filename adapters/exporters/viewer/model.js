// The data, what the reader has chosen, and a few helpers. Text reaches the page only as text nodes.

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
$("data").remove();

const agents = new Map(data.agents.map((agent) => [agent.id, agent]));
const lastSeq = data.times.length;
const view = { seq: lastSeq, agent: data.agents[0], pattern: null };

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const count = new Intl.NumberFormat("en-US").format;
const brief = new Intl.NumberFormat("en-US", { notation: "compact", maximumFractionDigits: 1 }).format;
const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const isoTime = (milliseconds) => new Date(milliseconds).toISOString().replace("T", " ");
const timeOf = (seq) => isoTime(data.times[seq - 1]);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function link(label, action) {
  const button = element("button", "link", label);
  button.addEventListener("click", action);
  return button;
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

// What the folds said of the agent at the slider's event, or null before its spawn.
function stateOf(agent) {
  if (view.seq < agent.history.standing[0][0]) return null;
  const now = (changes) => changes[lastUpTo(changes, view.seq, (change) => change[0])].slice(1);
  const usage = ([input, output, read, write, tokens, cost, complete]) => {
    const unknown = !complete && !tokens;
    return { input, output, read, write, tokens, cost, unknown };
  };
  const { standing, context, own, total } = agent.history;
  const [status, residency] = now(standing);
  return { status, residency, context: now(context)[0], own: usage(now(own)), total: usage(now(total)) };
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
      holder.replaceChildren(...rows);
      scroller.setAttribute("aria-activedescendant", `${scroller.id}-${active}`);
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
