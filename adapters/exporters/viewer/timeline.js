// The lanes beside the tree, drawn on one canvas for the rows in sight.

const MARGIN = { left: 16, right: 28 };
const TICK_SPACING = 120;
const CLOCK_STEPS = [1, 10, 100, 500, 1e3, 2e3, 5e3, 15e3, 3e4, 6e4, 3e5, 9e5, 18e5, 36e5, 108e5, 216e5, 864e5];
const COLOURS = ["page", "line", "text", "quiet", "faint", "accent", "running", "bad", "mail", "compaction"];
// Order never comes from the clock, so where a clock went back, time stands still.
const steadyTimes = Float64Array.from(data.times);
for (let index = 1; index < lastSeq; index++) steadyTimes[index] = Math.max(steadyTimes[index], steadyTimes[index - 1]);

const axis = { byClock: false, from: 1, to: lastSeq, width: 1 };
const colour = {};

const positionOf = (seq) => (axis.byClock ? steadyTimes[seq - 1] : seq);
const xAt = (position) => MARGIN.left + ((position - axis.from) / (axis.to - axis.from || 1)) * axis.width;
const xOf = (seq) => xAt(positionOf(seq));

function seqUnder(pointer) {
  const x = pointer.clientX - $("timeline").getBoundingClientRect().left;
  if (x < 0) return null;
  // A click near a mark lands on it or just after it.
  const position = axis.from + ((x + 3 - MARGIN.left) / axis.width) * (axis.to - axis.from);
  return clamp(axis.byClock ? lastUpTo(steadyTimes, position, Number) + 1 : Math.floor(position), 1, lastSeq);
}

function frame(span) {
  const [first, last] = [positionOf(1), positionOf(lastSeq)];
  span = Math.min(Math.max(span, 10), last - first);
  axis.from = clamp(positionOf(view.seq) - span / 2, first, last - span);
  axis.to = axis.from + span;
  drawTimeline();
}

const zoom = (factor) => frame((axis.to - axis.from) / factor);

function keepCursorInSight() {
  if (positionOf(view.seq) < axis.from || positionOf(view.seq) > axis.to) zoom(1);
}

function setScale(byClock) {
  axis.byClock = byClock;
  $("scale").textContent = byClock ? "Scale: clock" : "Scale: events";
  frame(Infinity);
}

function readColours() {
  const probe = $("timeline");
  for (const name of COLOURS) {
    probe.style.color = `var(--${name})`;
    colour[name] = getComputedStyle(probe).color;
  }
}

function cleared(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
  return pen;
}

function box(pen, name, x, y, width, height) {
  pen.fillStyle = colour[name];
  pen.fillRect(Math.round(x), y, Math.max(Math.round(x + width) - Math.round(x), 1), height);
}

function ticks() {
  const least = Math.max(((axis.to - axis.from) * TICK_SPACING) / axis.width, 1);
  const round = (size) => [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(size))).find((n) => n >= size);
  const step = axis.byClock ? (CLOCK_STEPS.find((n) => n >= least) ?? round(least / 864e5) * 864e5) : round(least);
  const [start, end] = step >= 864e5 ? [0, 10] : step >= 36e5 ? [5, 16] : [11, step >= 1e3 ? 19 : 23];
  const found = [];
  for (let at = Math.ceil(axis.from / step) * step; at <= axis.to; at += step) {
    found.push([xAt(at), axis.byClock ? isoTime(at).slice(start, end) : `#${count(at)}`]);
  }
  return found;
}

function drawTimeline() {
  const { clientWidth: width, clientHeight: height } = $("timeline");
  axis.width = Math.max(width - MARGIN.left - MARGIN.right, 1);
  const [pen, labels] = [cleared($("timeline")), cleared($("axis"))];
  labels.textAlign = "center";
  labels.fillStyle = colour.quiet;
  for (const [x, label] of ticks()) {
    box(pen, "line", x, 0, 1, height);
    const half = labels.measureText(label).width / 2;
    const crowded = data.stops.some(([seq]) => Math.abs(xOf(seq) - x) < half + 24);
    if (!crowded) labels.fillText(label, clamp(x, half, width - half), 15);
  }
  const top = $("tree").scrollTop;
  const yOf = (id) => (rowOf.get(id) + 0.5) * ROW_HEIGHT - top;
  const lanes = shown.slice(Math.floor(top / ROW_HEIGHT), Math.ceil((top + height) / ROW_HEIGHT));
  for (const agent of lanes) drawRuns(pen, agent, yOf(agent.id));
  const inSight = new Set(lanes.map((agent) => agent.id));
  for (const kind of ["cell", "link", "message", "spawn", "compaction"]) {
    for (const agent of lanes) drawMarks(pen, agent, kind, yOf, inSight, width);
  }
  for (const [seq, kind] of data.stops) {
    const name = kind === "crash" ? "bad" : "compaction";
    box(pen, name, xOf(seq) - 1, 0, 2, height);
    labels.clearRect(xOf(seq) - 20, 0, 40, 22);
    labels.fillStyle = colour[name];
    labels.fillText(kind, xOf(seq), 15);
  }
  if (view.seq < lastSeq) {
    pen.globalAlpha = 0.6;
    box(pen, "page", xOf(view.seq), 0, width, height);
    pen.globalAlpha = 1;
  }
  box(pen, "text", xOf(view.seq), 0, 1, height);
}

function drawRuns(pen, agent, y) {
  const { standing } = agent.history;
  standing.forEach(([seq, status, residency], index) => {
    const from = Math.max(xOf(seq), -10);
    const width = Math.min(xOf(standing[index + 1]?.[0] ?? lastSeq), axis.width + 100) - from;
    if (width < 0) return;
    if (status === "deleted") box(pen, "quiet", from, y - 5, 1, 10);
    else if (residency === "passivated") for (let x = 0; x < width; x += 5) box(pen, "faint", from + x, y - 1, 2, 2);
    else if (status === "running") box(pen, "running", from, y - 5, width, 10);
    else if (residency === "active") box(pen, "running", from, y - 1, width, 2);
    else if (status === "failed" || status === "cancelled") box(pen, "bad", from, y - 5, 3, 10);
  });
}

const SHAPES = {
  spawn: { name: "text", corners: [[-3, -5], [5, 0], [-3, 5]] },
  compaction: { name: "compaction", corners: [[0, -7], [7, 0], [0, 7], [-7, 0]] },
  message: { name: "mail" },
};

function drawMarks(pen, agent, wanted, yOf, inSight, width) {
  const y = yOf(agent.id);
  let drawnTo = -Infinity;
  for (const [seq, kind, other] of agent.marks) {
    if (wanted === "link" ? !inSight.has(other) : kind !== wanted) continue;
    const x = xOf(seq);
    // Marks that would only cover each other are drawn once.
    if (x < -8 || x - drawnTo < (wanted === "cell" ? 1 : 3)) continue;
    if (x > width && wanted !== "cell") break;
    drawnTo = x;
    if (wanted === "cell") {
      const from = Math.max(xOf(other), -10);
      if (from < width) box(pen, "accent", from, y - 5, Math.min(x, width) - from, 10);
    } else if (wanted === "link") {
      pen.globalAlpha = 0.45;
      box(pen, kind === "spawn" ? "quiet" : "mail", x, y, 1, yOf(other) - y);
      pen.globalAlpha = 1;
    } else drawShape(pen, SHAPES[kind], Math.round(x) + 0.5, y);
  }
}

function drawShape(pen, { name, corners }, x, y) {
  pen.beginPath();
  if (corners) for (const [right, down] of corners) pen.lineTo(x + right, y + down);
  else pen.arc(x, y, 3.5, 0, 2 * Math.PI);
  pen.closePath();
  [pen.fillStyle, pen.strokeStyle, pen.lineWidth] = [colour[name], colour.page, 2];
  pen.stroke();
  pen.fill();
}

$("rows").addEventListener("pointermove", (move) => {
  const [agent, seq] = [shown[treeList.indexAt(move)], seqUnder(move)];
  const entry = seq && agent?.entries[entryIndex(agent, seq)];
  $("rows").title = entry ? `#${entry.seq} · ${timeOf(entry.seq).slice(0, 19)} UTC\n${fullTitle(entry)}` : "";
});
$("scale").addEventListener("click", () => setScale(!axis.byClock));
$("zoom-in").addEventListener("click", () => zoom(2));
$("zoom-out").addEventListener("click", () => zoom(0.5));
