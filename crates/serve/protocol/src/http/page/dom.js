// The scripts of this folder are joined into one module, in the order that mod.rs gives, and so share their names.
// Text from the model or the server only ever goes into text nodes.

const byId = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), className && { className }, { textContent: text });
}

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(element(tag, className, text));
}

// Writing the same text again would have a screen reader repeat it, and would end a selection.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
