// The chat. Text from the model or the server only ever goes into text nodes.

const byId = (id) => document.getElementById(id);
const log = byId("messages");
let messages = [];
let key = "";
let running = null;

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  byId("login").hidden = response.status !== 401;
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
  }
  return response;
}

async function showModel() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = `${model.id} · ${model.max_model_len.toLocaleString()} tokens of context`;
    if (model.task) {
      byId("composer").style.display = "none";
      const [work, route] = model.task === "embed" ? ["embeds", "/v1/embeddings"] : ["scores", "/classify"];
      log.replaceChildren();
      add(log, "div", "message assistant", `This model ${work} texts, and cannot chat. Send texts to ${route}.`);
    }
  } catch (error) {
    byId("model").textContent = key ? error.message : "";
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const parts = (rest + chunk.value).split("\n\n");
    rest = parts.pop();
    for (const data of parts.map((part) => part.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

function summary(usage, sent, first, isCut) {
  const rate = (usage.completion_tokens - 1) / ((performance.now() - first) / 1000);
  return [
    `${usage.completion_tokens} tokens`,
    `first after ${Math.round(first - sent)} ms`,
    usage.completion_tokens > 1 && `${rate.toFixed(1)} tokens/s`,
    isCut && "cut at the length limit",
  ].filter(Boolean).join(" · ");
}

async function ask(content) {
  const [conversation, question] = [messages, { role: "user", content }];
  add(log, "div", "message user", content);
  const reply = add(log, "div", "message assistant");
  const [thought, text, note] = [add(reply, "div", "thought"), add(reply, "div", "text"), add(reply, "small", "", "…")];
  log.scrollTop = log.scrollHeight;
  const number = (id) => (byId(id).value === "" ? null : Number(byId(id).value));
  const body = JSON.stringify({
    messages: [...conversation, question],
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    stream: true,
    stream_options: { include_usage: true },
  });
  const sent = performance.now();
  let first, isCut;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { choices: [choice], usage } of events(response)) {
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      first ??= performance.now();
      isCut ||= choice?.finish_reason === "length";
      if (choice?.delta.reasoning) thought.append(choice.delta.reasoning);
      if (choice?.delta.content) text.append(choice.delta.content);
      if (usage) note.textContent = summary(usage, sent, first, isCut);
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    Object.assign(note, { className: wasStopped ? "" : "error", textContent: wasStopped ? "Stopped" : error.message });
    if (!wasStopped) byId("prompt").value ||= content;
  }
  if (text.textContent) conversation.push(question, { role: "assistant", content: text.textContent });
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = byId("prompt").value.trim();
  if (!content) return;
  [byId("prompt").value, byId("send").textContent, running] = ["", "Stop", new AbortController()];
  await ask(content);
  [byId("send").textContent, running] = ["Send", null];
};

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
};

byId("clear").onclick = () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
};

byId("login").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  showModel();
};

showModel();
