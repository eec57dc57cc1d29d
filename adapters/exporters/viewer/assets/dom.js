// Helpers for every page. Text reaches a page only as text nodes.

const $ = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const FOCUSABLE = "a[href], button, summary, input, select, [tabindex]";

// `details` is a class, or else attributes, of which those that start with "on" are listeners.
function filled(made, details, children) {
  for (const [name, value] of Object.entries(typeof details === "string" ? { class: details } : details)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value !== "" && value != null) made.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child) made.append(child);
  return made;
}

const element = (tag, details = "", ...children) => filled(document.createElement(tag), details, children);
const shape = (tag, details, ...children) => filled(document.createElementNS("http://www.w3.org/2000/svg", tag), details, children);

// The keyboard's focus must not vanish with what is replaced: it goes to what now stands in its place.
function keepingFocus(holder, change, fallback = holder) {
  const focused = document.activeElement;
  const place = holder.contains(focused) ? [...holder.querySelectorAll(FOCUSABLE)].indexOf(focused) : -1;
  change();
  if (place < 0 || document.activeElement === focused) return;
  const controls = holder.querySelectorAll(FOCUSABLE);
  (controls[Math.min(place, controls.length - 1)] ?? fallback).focus({ preventScroll: true });
}

function refill(holder, ...children) {
  const made = filled(document.createElement("div"), {}, children);
  const isSame = made.childNodes.length === holder.childNodes.length && [...made.childNodes].every((node, at) => node.isEqualNode(holder.childNodes[at]));
  if (!isSame) keepingFocus(holder, () => holder.replaceChildren(...made.childNodes), document.querySelector("main"));
}

// Moves a cut that would part the two halves of a character such as an emoji.
const wholeCharacter = (text, at) => at + (at > 0 && text.codePointAt(at - 1) > 0xffff);

// For a name that may not fit. Its start gives way, as names that start alike mostly differ at their ends.
function keepingItsEnd(name) {
  const at = wholeCharacter(name, Math.max(name.length - 12, 0));
  return element("span", { class: "two-ends", title: name }, element("span", "", name.slice(0, at)), element("span", "", name.slice(at)));
}

function report(problem) {
  $("problem").textContent = problem?.message ?? "";
  $("problem").hidden = !problem;
}

// Calls that come while the work runs cause one more run, and no more.
function coalesced(work) {
  let [running, isWanted] = [null, false];
  const run = async () => {
    while (isWanted) {
      isWanted = false;
      await work().catch(report);
    }
    running = null;
  };
  return () => {
    isWanted = true;
    return (running ??= run());
  };
}

// Empty values are left out, and a list repeats its name.
function queryString(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) => [value].flat().map((one) => [name, one === true ? 1 : one]));
  return new URLSearchParams(pairs.filter(([, value]) => value)).toString();
}

const isShortcut = (press) => (press.ctrlKey || press.metaKey || press.altKey) && !press.getModifierState("AltGraph");
const isTyping = (press) => press.target.matches("input:not([type=range], [type=checkbox]), select");
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function setTheme(theme) {
  try {
    if (theme) localStorage.rlmlogTheme = theme;
    theme ??= localStorage.rlmlogTheme;
  } catch {
    // A browser may refuse storage. The theme then lasts as long as the page.
  }
  if (theme) document.documentElement.dataset.theme = theme;
}

function switchTheme() {
  const { theme } = document.documentElement.dataset;
  setTheme((theme ? theme === "dark" : systemIsDark.matches) ? "light" : "dark");
}

setTheme();
