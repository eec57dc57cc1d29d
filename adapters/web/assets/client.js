// Asking the server. Every address starts with the secret, which is the first part of the page's own.

const BASE = `/${location.pathname.split("/")[1]}/`;
const addressOf = (path, values = {}) => `${BASE}api/${path}?${queryString(values)}`;
let isUnreachable = false;

// An error has a `status` if the server answered.
async function fetchJson(address, signal) {
  let reply;
  try {
    reply = await fetch(address, { signal });
  } catch (problem) {
    if (signal?.aborted) throw problem;
    isUnreachable = true;
    throw new Error("rlmlog serve does not answer, so what is shown may be out of date. If it has stopped, start it again and open its new address.");
  }
  if (isUnreachable) report(null);
  isUnreachable = false;
  if (reply.ok) return reply.json();
  const text = await reply.text();
  const message = reply.headers.get("content-type") === "application/json" ? JSON.parse(text).error : text;
  throw Object.assign(new Error(message[0].toUpperCase() + message.slice(1)), { status: reply.status });
}
