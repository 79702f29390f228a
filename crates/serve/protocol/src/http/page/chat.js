// The chat. Text from the model or the server only ever goes into text nodes.

const byId = (id) => document.getElementById(id);
const log = byId("messages");
const maxBodyBytes = Number(byId("composer").dataset.maxBytes);
let messages = [];
let key = "";
let running = null;
let model = null;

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
    [model] = (await (await call("v1/models")).json()).data;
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

function showPicture(parent, { name, url }) {
  Object.assign(add(parent, "img", ""), { src: url, alt: name });
}

// The thumbnails themselves are the list of the pictures that the next message takes.
function attach(picture) {
  const thumbnail = Object.assign(add(byId("attachments"), "span", "attachment"), { picture });
  showPicture(thumbnail, picture);
  const remove = add(thumbnail, "button", "", "×");
  Object.assign(remove, { type: "button", ariaLabel: `Remove ${picture.name}`, onclick: () => thumbnail.remove() });
}

function takeAttachments() {
  const pictures = [...byId("attachments").children].map((thumbnail) => thumbnail.picture);
  byId("attachments").replaceChildren();
  byId("notice").textContent = "";
  return pictures;
}

// Until the page knows the model, it leaves the refusal to the server.
function acceptsPictures() {
  const accepts = !model || model.input_modalities?.includes("image");
  byId("notice").textContent = accepts ? "" : `${model.id} does not take images.`;
  return accepts;
}

async function readPicture(file) {
  if (!byId("files").accept.split(",").includes(file.type)) throw new Error("is not a PNG, JPEG, WebP or GIF image");
  // Base64 writes four characters for three bytes.
  if (file.size > maxBodyBytes * 0.75) throw new Error(`has more than ${(maxBodyBytes * 0.75) / 2 ** 20} MiB`);
  const reader = new FileReader();
  await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
  if (reader.error) throw new Error("cannot be read");
  return { name: file.name, url: reader.result };
}

async function attachFiles([...files]) {
  if (!acceptsPictures()) return;
  for (const file of files) {
    await readPicture(file).then(attach, (error) => byId("notice").append(`${file.name} ${error.message}. `));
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

async function ask(words, pictures) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (words) parts.push({ type: "text", text: words });
  const [conversation, question] = [messages, { role: "user", content: pictures.length ? parts : words }];
  const bubble = add(log, "div", "message user");
  for (const picture of pictures) showPicture(bubble, picture);
  bubble.append(words);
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
    // A browser that is cut off while it sends would not show the server's answer.
    if (body.length > maxBodyBytes) throw new Error("This chat is too large to send. Start a new one.");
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
    if (!wasStopped && !byId("prompt").value) {
      byId("prompt").value = words;
      pictures.forEach(attach);
    }
  }
  if (text.textContent) conversation.push(question, { role: "assistant", content: text.textContent });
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

byId("attach").onclick = () => {
  if (acceptsPictures()) byId("files").click();
};

byId("files").onchange = ({ target }) => {
  attachFiles(target.files);
  target.value = "";
};

// Office programs copy a picture of a text along with the text, and it is the text that is meant.
byId("prompt").onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attachFiles(files);
};

// A file that is dropped anywhere would otherwise replace the page, and the chat with it.
document.ondragover = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") attachFiles(event.dataTransfer.files);
};

// A picture gets its height only once it has loaded.
log.addEventListener("load", () => (log.scrollTop = log.scrollHeight), true);

byId("clear").onclick = () => {
  running?.abort();
  messages = [];
  takeAttachments();
  log.replaceChildren();
};

byId("login").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  showModel();
};

showModel();
