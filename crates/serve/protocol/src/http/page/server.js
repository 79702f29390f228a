// Calls to the server, its key, and the header, which follows the server through drains and restarts.

const POLL_MS = 1000;
const POLL_TIMEOUT_MS = 5000;
let key = "";
let model = null;

async function refusalOf(response) {
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `The server answered ${response.status}.`;
}

function showLogin(isNeeded) {
  const isWrong = isNeeded && key !== "";
  byId("login").hidden = !isNeeded;
  byId("key").ariaInvalid = isWrong;
  setText(byId("key-error"), isWrong ? "This key is wrong." : "");
}

async function call(path, options = {}) {
  const sentKey = key;
  // A header holds bytes, which `fetch` takes as the characters up to 255.
  const keyBytes = Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte)).join("");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${keyBytes}` }) };
  const response = await fetch(path, { ...options, headers });
  if (key === sentKey) showLogin(response.status === 401);
  if (response.status === 401) throw new Error("This server needs its API key. Enter it above.");
  if (!response.ok) throw new Error(await refusalOf(response));
  return response;
}

async function showModel() {
  const listing = call("v1/models", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
  const models = await listing.then((response) => response.json()).catch(() => null);
  // After any failure but a refused key, the last model stays, and the status says what is wrong.
  if (!models && byId("login").hidden) return;
  model = models?.data[0];
  const context = model?.max_model_len && `${model.max_model_len.toLocaleString()} tokens of context`;
  setText(byId("model"), [model?.id, context].filter(Boolean).join(" · "));
  byId("temperature").placeholder = model?.chat_sampling?.temperature ?? "default";
  const [work, route] = model?.task === "embed" ? ["embeds", "/v1/embeddings"] : ["scores", "/classify"];
  setText(byId("no-chat"), model?.task ? `This model ${work} texts, and cannot chat. Send texts to ${route}.` : "");
  byId("no-chat").hidden = !model?.task;
  byId("composer").hidden = byId("messages").hidden = Boolean(model?.task);
}

// Returns what is wrong with the server, if anything.
async function checkHealth() {
  const response = await fetch("health", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) }).catch(() => null);
  if (!response) return "The server does not answer.";
  return response.ok ? null : refusalOf(response);
}

async function followServer() {
  for (let wasLive = false; ; await sleep(POLL_MS)) {
    const problem = await checkHealth();
    setText(byId("status"), problem ?? "Live");
    byId("status").className = problem ? "error" : "";
    // Each refusal is a line in the server's log, so a refused key is tried again only after the server was away.
    if (!problem && (byId("login").hidden || !wasLive)) await showModel();
    wasLive = !problem;
  }
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  setText(byId("key-error"), "");
  showModel();
};

followServer();
