// The lanes beside the tree, drawn on one canvas for the rows in sight.

const MARGIN = { left: 16, right: 28 };
const TICK_SPACING = 120;
const NEAR_PIXELS = 6;
const CLOCK_STEPS = [1, 10, 100, 500, 1e3, 2e3, 5e3, 15e3, 3e4, 6e4, 3e5, 9e5, 18e5, 36e5, 108e5, 216e5, 864e5];
const COLOURS = ["page", "line", "text", "quiet", "faint", "accent", "running", "bad", "mail", "warning"];
// No two differ only in colour. The legend in session.css has the same shapes.
const SHAPES = {
  message: { name: "mail" },
  spawn: { name: "text", corners: [[-3, -5], [5, 0], [-3, 5]] },
  compaction: { name: "warning", corners: [[0, -7], [7, 0], [0, 7], [-7, 0]] },
  cancelled: { name: "quiet", corners: [[-4, -4], [4, -4], [4, 4], [-4, 4]] },
  failed: { name: "bad", corners: [[-6, -4], [-4, -6], [0, -2], [4, -6], [6, -4], [2, 0], [6, 4], [4, 6], [0, 2], [-4, 6], [-6, 4], [-2, 0]] },
  gap: { name: "warning", corners: [[0, -7], [7, 6], [-7, 6]] },
};

// While `span` is Infinity the axis has the whole session, however that grows.
const axis = { byClock: false, span: Infinity, from: 1, to: 1, width: 1 };
const colour = {};
let loaded = { lanes: {}, stops: {}, times: [[1, 0]] };
let askedFor = "";

// Reads one column of the [seq, time] points at a value of the other.
function interpolated(value, known) {
  const index = Math.max(lastUpTo(loaded.times, value, (point) => point[known]), 0);
  const [from, to = from] = loaded.times.slice(index, index + 2);
  const share = clamp((value - from[known]) / (to[known] - from[known] || 1), 0, 1);
  return from[1 - known] + share * (to[1 - known] - from[1 - known]);
}

const positionOf = (seq) => (axis.byClock ? interpolated(seq, 0) : seq);
const cursor = () => (axis.byClock ? sliderTime : sliderSeq());
const xAt = (position) => MARGIN.left + ((position - axis.from) / (axis.to - axis.from || 1)) * axis.width;
const xOf = (seq) => xAt(positionOf(seq));
const stops = () => Object.entries(loaded.stops).flatMap(([kind, marks]) => marks.map(([seq]) => [seq, kind]));
const seqIsAStop = (seq) => stops().some((stop) => stop[0] === seq);

function lanesInSight() {
  const top = $("tree").scrollTop;
  return shown.slice(Math.floor(top / ROW_HEIGHT), Math.ceil((top + $("tree").clientHeight) / ROW_HEIGHT));
}

const loadLanes = coalesced(async () => {
  const wanted = { agent: lanesInSight().map((agent) => agent.id), from: axis.from, to: axis.to, clock: axis.byClock };
  const question = JSON.stringify([wanted, head.outlined]);
  if (question === askedFor || !head.outlined) return;
  loaded = await source.lanes(wanted);
  askedFor = question;
  if (axis.span === Infinity) frame(Infinity);
  else drawTimeline();
});

// The mark that the pointer is on, as [seq, kind].
function markUnder(pointer) {
  const x = pointer.clientX - $("timeline").getBoundingClientRect().left;
  const lane = loaded.lanes[shown[treeList.indexAt(pointer)]?.id] ?? {};
  const marks = [...stops(), ...Object.keys(SHAPES).reverse().flatMap((kind) => (lane[kind] ?? []).map(([seq]) => [seq, kind]))];
  const distance = ([seq]) => Math.round(Math.abs(xOf(seq) - x) / 2) * 2;
  return marks.filter((mark) => distance(mark) <= NEAR_PIXELS).sort((one, other) => distance(one) - distance(other))[0];
}

function seqUnder(pointer) {
  const x = pointer.clientX - $("timeline").getBoundingClientRect().left;
  if (x < 0) return null;
  const position = axis.from + ((x - MARGIN.left) / axis.width) * (axis.to - axis.from);
  return markUnder(pointer)?.[0] ?? clamp(Math.round(axis.byClock ? interpolated(position, 1) : position), 1, head.events);
}

function frame(span) {
  const [first, last] = [positionOf(1), positionOf(head.events)];
  axis.span = span >= last - first ? Infinity : Math.max(span, 10);
  span = Math.min(axis.span, last - first);
  axis.from = clamp(cursor() - span / 2, first, last - span);
  axis.to = axis.from + span;
  drawTimeline();
  loadLanes();
}

const zoom = (factor) => frame((axis.to - axis.from) / factor);

function keepCursorInSight() {
  if (axis.span === Infinity || cursor() < axis.from || cursor() > axis.to) frame(axis.span);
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
  const step = axis.byClock ? (CLOCK_STEPS.find((n) => n >= least) ?? roundStep(least / 864e5) * 864e5) : roundStep(least);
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
  const across = stops().map(([seq, kind]) => [xOf(seq), kind]);
  for (const [x, label] of ticks()) {
    box(pen, "line", x, 0, 1, height);
    const half = labels.measureText(label).width / 2;
    if (!across.some(([stop]) => Math.abs(stop - x) < half + 24)) labels.fillText(label, clamp(x, half, width - half), 15);
  }
  const yOf = (id) => (rowOf.get(id) + 0.5) * ROW_HEIGHT - $("tree").scrollTop;
  const inSight = new Set(lanesInSight().map((agent) => agent.id));
  const lanes = [...inSight].filter((id) => loaded.lanes[id]).map((id) => [loaded.lanes[id], yOf(id)]);
  const eachMark = (kind, spacing, draw) => {
    for (const [lane, y] of lanes) {
      let drawnTo = -Infinity;
      for (const [seq, other] of lane[kind] ?? []) {
        const x = xOf(seq);
        // Marks that would only cover each other are drawn once.
        if (x < -8 || x - drawnTo < spacing) continue;
        draw((drawnTo = x), y, other);
        if (x > width) break;
      }
    }
  };
  for (const [lane, y] of lanes) drawRuns(pen, lane.standing, y);
  eachMark("cell", 1, (x, y, began) => {
    const from = Math.max(xOf(began), -10);
    if (from < width) box(pen, "accent", from, y - 5, Math.min(x, width) - from, 10);
  });
  pen.globalAlpha = 0.45;
  for (const [kind, name] of [["spawn", "quiet"], ["message", "mail"]]) {
    eachMark(kind, 3, (x, y, other) => inSight.has(other) && box(pen, name, x, y, 1, yOf(other) - y));
  }
  pen.globalAlpha = 1;
  for (const [x, kind] of across) {
    const name = kind === "crash" ? "bad" : "warning";
    for (let y = 0; y < height; y += 7) box(pen, name, x - 1, y, 2, kind === "crash" ? 7 : 4);
    labels.clearRect(x - 20, 0, 40, 22);
    labels.fillStyle = colour[name];
    labels.fillText(kind, x, 15);
  }
  for (const [kind, look] of Object.entries(SHAPES)) eachMark(kind, 3, (x, y) => drawShape(pen, look, Math.round(x) + 0.5, y));
  if (sliderSeq() < head.events) {
    pen.globalAlpha = 0.5;
    box(pen, "page", xAt(cursor()), 0, width, height);
    pen.globalAlpha = 1;
  }
  box(pen, "text", xAt(cursor()), 0, 1, height);
}

function drawRuns(pen, standing, y) {
  standing.forEach(([seq, status, residency], index) => {
    const from = Math.max(xOf(seq), -10);
    const width = Math.min(xOf(standing[index + 1]?.[0] ?? head.outlined), axis.width + 100) - from;
    if (width < 0) return;
    if (status === "deleted") box(pen, "quiet", from, y - 5, 1, 10);
    else if (residency === "passivated") for (let x = 0; x < width; x += 5) box(pen, "faint", from + x, y - 1, 2, 2);
    else if (status === "running") box(pen, "running", from, y - 5, width, 10);
    else if (residency === "active") box(pen, "running", from, y - 1, width, 2);
  });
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
  const seq = seqUnder(move);
  $("rows").title = seq ? `#${seq} ${markUnder(move)?.[1] ?? ""}` : "";
});
$("scale").addEventListener("click", () => setScale(!axis.byClock));
$("zoom-in").addEventListener("click", () => zoom(2));
$("zoom-out").addEventListener("click", () => zoom(0.5));
