// The body of a model call, as it was sent.

async function showRequest() {
  const [seq, dialog, body] = [view.request, $("request"), $("request-body")];
  if (!seq) return dialog.close();
  $("request-title").textContent = `The request of event ${seq}`;
  if (!dialog.open) dialog.showModal();
  if (source.isFile) {
    const command = element("code", "", `rlmlog request ${head.session} ${seq} --store ${head.store}`);
    return refill(body, element("p", "", "A file would repeat the whole context for each call, so it holds no requests. This prints it:"), command);
  }
  refill(body, element("p", "", "Rebuilding it from the log…"));
  const found = await source.request(seq).catch((problem) => ({ problem }));
  if (seq !== view.request) return;
  if (found.problem) return refill(body, element("p", "bad", found.problem.message));
  const download = element("a", { href: found.address, download: `${head.session}-${seq}.json` }, "Save the exact bytes");
  const about = element("p", "quiet", `${plural(found.size, "byte")}, shown with indentation. SHA-256 ${found.sha256}. `, download);
  const state = { start: 0, end: MORE_CHARACTERS };
  const draw = () => keepingFocus(body, () => body.replaceChildren(about, clipped("pre", found, state, -1, draw)));
  draw();
}

$("request-close").addEventListener("click", () => $("request").close());
$("request").addEventListener("close", () => view.request && go({ request: 0 }, { replaces: true }));
