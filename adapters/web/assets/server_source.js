// Answers the session view's questions by asking the server. session_api.py is the other end.

const sessionAddress = (what, values) => addressOf(`session/${location.pathname.split("/")[3]}/${what}`, values);
const askServer = (what, values) => fetchJson(sessionAddress(what, values));

const source = {
  heading: (known) => askServer("heading", { known }),
  tree: (seq) => askServer("tree", { seq }),
  lanes: (wanted) => askServer("lanes", wanted),
  entries: (wanted) => askServer("entries", wanted),
  matches: (text, seq) => askServer("matches", { text, seq }),
  findings: () => askServer("findings"),
  request: async (seq) => ({ ...(await askServer("request", { seq })), address: sessionAddress("request", { seq, whole: true }) }),
};
