// Answers the session view's questions from the data in an exported file. The web app's source asks its server instead.

const data = JSON.parse($("data").textContent);
$("data").remove();

const source = {
  isFile: true,
  heading: async () => data.heading,
  lanes: async () => data.lanes,
  findings: async () => data.findings,

  async tree(at) {
    const rows = data.figures.map((changes) => changes[lastUpTo(changes, at, (change) => change[0])]);
    return { rows: rows.filter(Boolean), time: data.lanes.times[at - 1][1] };
  },

  async entries({ agent, seq, before, after, minor, keep }) {
    if (!agent && !(seq <= data.owners.length)) throw new Error(`There is no event ${seq}: the last that can be shown is ${data.owners.length}.`);
    const index = agent ? agents.get(agent)?.index : data.owners[seq - 1];
    if (index === undefined) throw new Error(`This session has no agent ${agent}.`);
    const rows = data.entries[index].filter((entry) => minor || !entry.minor || entry.seq === keep);
    const place = lastUpTo(rows, seq - 1, (entry) => entry.seq) + 1;
    const entries = rows.slice(Math.max(place - before, 0), place + after);
    return { agent: data.heading.agents[index][0], entries, starts: place <= before, ends: place + after >= rows.length };
  },

  // Every entry is a candidate, as the page looks for the matches in any case.
  async matches() {
    const found = data.entries.flatMap((entries, index) => entries.map((entry) => [data.heading.agents[index][0], entry]));
    return { found, after: data.owners.length, done: true };
  },
};
