// Draws the page that the address names, and draws it again whenever the store changes.

const PAGES = { overview: ["Overview", drawOverview], sessions: ["Sessions", drawSessions], search: ["Search", drawSearch] };
const POLL_MS = 400;
const MOST_ANSWERS = 100;
// By address. They hold until the store changes.
const answers = new Map();
let drawing = new AbortController();
let version;

async function answer(path, values, signal) {
  const address = addressOf(path, { ...values, tz: ZONE });
  const found = answers.get(address) ?? (await fetchJson(address, signal));
  signal.throwIfAborted();
  if (answers.size >= MOST_ANSWERS) answers.clear();
  answers.set(address, found);
  return found;
}

async function draw() {
  drawing.abort();
  const { signal } = (drawing = new AbortController());
  const ask = (path, values) => answer(path, values, signal);
  const focusedPage = document.activeElement.closest("#overview, #sessions, #search");
  route = routeIn(location.hash);
  const [name, drawPage] = PAGES[route.page];
  document.title = `${name} · rlmlog`;
  $("heading").textContent = name;
  for (const link of document.querySelectorAll("[data-page]")) {
    const { page } = link.dataset;
    link.href = hashOf({ page, ...shared() });
    link.ariaCurrent = page === route.page ? "page" : null;
    // A page that is left keeps no text, as nothing would take erased text out of it.
    if (page !== route.page) for (const holder of $(page).querySelectorAll(HOLDERS)) holder.replaceChildren();
    $(page).hidden = page !== route.page;
  }
  if (focusedPage?.hidden || (focusedPage && !focusedPage.contains(document.activeElement))) document.querySelector("main").focus();
  setField("text", route.page === "search" ? route.q : "");
  drawFilters();
  document.body.ariaBusy = true;
  try {
    const labelled = ask("labels").then((found) => {
      const isNew = JSON.stringify(found) !== JSON.stringify(labelValues);
      labelValues = found;
      return isNew;
    });
    const [areLabelsNew] = await Promise.all([labelled, drawPage(ask)]);
    if (areLabelsNew) return await draw();
    report(null);
  } catch (problem) {
    if (signal.aborted) return;
    report(problem);
    if (problem.status) for (const holder of $(route.page).querySelectorAll(HOLDERS)) holder.replaceChildren();
  }
  document.body.ariaBusy = false;
}

// Once drawn, the page goes back to where it was scrolled when it was left, and to the link that was followed.
async function arrive() {
  const { top = 0, followed } = history.state ?? {};
  await draw();
  scrollTo(0, top);
  const links = [...$(route.page).querySelectorAll("a[href]")];
  if (!isTyping({ target: document.activeElement })) links[followed]?.focus({ preventScroll: true });
}

function notePlace({ type, target }) {
  if (document.body.ariaBusy === "true") return;
  const followed = type === "click" ? [...$(route.page).querySelectorAll("a[href]")].indexOf(target.closest("a")) : history.state?.followed;
  history.replaceState({ top: scrollY, followed }, "");
}

async function poll() {
  let rest = POLL_MS;
  try {
    const { version: latest, reading, store } = await fetchJson(addressOf("status"));
    $("store").textContent = $("store").title = store;
    $("reading").hidden = !reading;
    if (reading) $("reading").textContent = `Reading sessions: ${count(reading[0])} of ${count(reading[1])}`;
    // A question that takes long is not begun again before it is answered.
    if (latest !== version && version && document.body.ariaBusy !== "true") {
      const began = performance.now();
      version = latest;
      answers.clear();
      await draw();
      rest += Math.min(performance.now() - began, 2000);
    }
    version ??= latest;
  } catch (problem) {
    report(problem);
  }
  setTimeout(poll, rest);
}

const HOLDERS = "#tiles, #groupings, #spend, #overview .card[id], #session-rows, #session-count, #hits, #hit-count";
let chartWidth = innerWidth;

history.scrollRestoration = "manual";
addEventListener("hashchange", arrive);
for (const type of ["scrollend", "click"]) addEventListener(type, notePlace);
addEventListener("resize", () => chartWidth !== innerWidth && (chartWidth = innerWidth) && route.page === "overview" && draw());
document.addEventListener("keydown", (press) => {
  if (isShortcut(press) || isTyping(press) || !["/", "t"].includes(press.key)) return;
  press.preventDefault();
  if (press.key === "t") return switchTheme();
  $("text").focus();
  $("text").select();
});
$("theme").addEventListener("click", switchTheme);
// The version is known before the first answers are, so that no change can fall between the two.
route = routeIn(location.hash);
poll().then(arrive);
