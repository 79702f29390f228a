// The pictures that are attached to the next message.

const maxBodyBytes = Number(byId("composer").dataset.maxBytes);

function showPicture(parent, { name, url }) {
  Object.assign(add(parent, "img"), { src: url, alt: name });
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
