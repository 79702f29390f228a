// The chat. The messages on the screen are always those that the next request sends.

const log = byId("messages");
const NEW_CHAT_ADVICE = "This chat has filled the model's context. Start a new chat";
let messages = [];
let running = null;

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

// A reply on the screen, and the message that stands for it in later requests.
class Reply {
  message = { role: "assistant", content: "" };
  node = add(log, "div", "message assistant");
  #thought = add(this.node, "div", "thought");
  #markdown = new MarkdownView(add(this.node, "div", "text"));
  #note = add(this.node, "small", "", "…");
  #unshown = { reasoning: "", content: "" };
  #timer = null;
  #pauseMs = 0;

  get hasBegun() {
    return Boolean(this.message.content || this.message.reasoning);
  }

  extend(delta) {
    for (const field of ["reasoning", "content"].filter((field) => delta[field])) {
      this.message[field] = (this.message[field] ?? "") + delta[field];
      this.#unshown[field] += delta[field];
    }
    this.#timer ??= setTimeout(() => this.show(), this.#pauseMs);
  }

  // However long the last block grows, showing it again takes at most a fifth of the browser's time.
  show(note = "…", className = "") {
    const start = performance.now();
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
    if (this.#unshown.reasoning) this.#thought.append(this.#unshown.reasoning);
    if (this.#unshown.content) this.#markdown.append(this.#unshown.content);
    Object.assign(this.#note, { className, textContent: note });
    const height = log.scrollHeight;
    if (isAtEnd) log.scrollTop = height;
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#unshown = { reasoning: "", content: "" };
    this.#pauseMs = Math.max(16, 4 * (performance.now() - start));
  }
}

function requestBody(conversation) {
  const fields = [["temperature", byId("temperature").value], ["max_tokens", byId("max-tokens").value]];
  return JSON.stringify({
    messages: conversation,
    ...model?.chat_sampling,
    ...Object.fromEntries(fields.filter(([, text]) => text !== "").map(([name, text]) => [name, Number(text)])),
    stream: true,
    stream_options: { include_usage: true },
  });
}

async function receive(reply, conversation) {
  const body = requestBody(conversation);
  // A browser that is cut off while it sends would not show the server's answer.
  if (body.length > maxBodyBytes) throw new Error("This chat is too large to send. Start a new chat.");
  const sent = performance.now();
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
  let first, isCut, usage;
  for await (const event of events(response)) {
    const [choice] = event.choices;
    first ??= performance.now();
    isCut ||= choice?.finish_reason === "length";
    usage = event.usage ?? usage;
    reply.extend(choice?.delta ?? {});
  }
  if (usage?.total_tokens >= (model?.max_model_len ?? Infinity)) byId("notice").textContent = `${NEW_CHAT_ADVICE}.`;
  reply.show(usage ? summary(usage, sent, first, isCut) : "");
}

function explain(error) {
  // This is how a browser reports a connection that has failed.
  if (error instanceof TypeError) return "The connection to the server failed.";
  const isFull = messages.length > 0 && /maximum context length|KV cache holds/.test(error.message);
  if (!isFull) return error.message;
  return NEW_CHAT_ADVICE + (byId("max-tokens").value ? ", or lower Max tokens." : ".");
}

async function ask(words, pictures) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (words) parts.push({ type: "text", text: words });
  const question = { role: "user", content: pictures.length ? parts : words };
  const bubble = add(log, "div", "message user");
  for (const picture of pictures) showPicture(bubble, picture);
  bubble.append(words);
  const reply = new Reply();
  log.scrollTop = log.scrollHeight;
  const error = await receive(reply, [...messages, question]).catch((error) => error);
  // A new chat has been started meanwhile.
  if (!bubble.isConnected) return;
  const wasStopped = error?.name === "AbortError";
  if (!error || reply.hasBegun) {
    if (error) reply.show(wasStopped ? "Stopped" : explain(error), wasStopped ? "" : "error");
    messages.push(question, reply.message);
    return;
  }
  // A message without a reply is no part of the chat, so it goes back to where it was written.
  bubble.remove();
  reply.node.remove();
  byId("prompt").value = [words, byId("prompt").value].filter(Boolean).join("\n\n");
  pictures.forEach(attach);
  byId("notice").textContent = wasStopped ? "Stopped before the reply began. Your message is back." : explain(error);
}

byId("composer").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const [words, pictures] = [byId("prompt").value.trim(), takeAttachments()];
  if (!words && !pictures.length) return;
  [byId("prompt").value, byId("send").textContent, running] = ["", "Stop", new AbortController()];
  await ask(words, pictures);
  [byId("send").textContent, running] = ["Send", null];
};

byId("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
};

// A picture gets its height only once it has loaded.
log.addEventListener("load", () => (log.scrollTop = log.scrollHeight), true);

byId("clear").onclick = () => {
  running?.abort();
  messages = [];
  takeAttachments();
  log.replaceChildren();
};
