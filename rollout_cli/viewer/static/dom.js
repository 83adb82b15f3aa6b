// Builds elements. Strings only ever become text nodes, so nothing from a run is read as markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter((child) => child != null && child !== false && child !== ""));
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function button(className, label, onclick) {
  return Object.assign(element("button", className, label), { type: "button", onclick });
}

function formatNumber(value, digits = 3) {
  if (typeof value !== "number") return value == null ? "none" : String(value);
  const size = Math.abs(value);
  if (size >= 1000) return Math.round(value).toLocaleString("en-US");
  if (size > 0 && size < 0.001) return Number(value.toPrecision(2)).toExponential();
  return String(Number(value.toPrecision(digits)));
}

const counted = (count, noun) => `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;

// `rows` are lists of cells.
function showTip(event, rows) {
  const tip = byId("tip");
  const lines = rows.map((cells) => element("tr", "", cells.map((cell) => element("td", "", cell))));
  tip.replaceChildren(element("table", "", lines));
  tip.hidden = false;
  const below = event.clientY + 18;
  const top = below + tip.offsetHeight < innerHeight ? below : event.clientY - tip.offsetHeight - 10;
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${Math.max(0, top)}px`;
}

function hideTip() {
  byId("tip").hidden = true;
}

// Shows or, without text, removes the note on a topic.
function note(topic, text) {
  byId(`note-${topic}`)?.remove();
  if (text) byId("notes").append(Object.assign(element("p", "note", text), { id: `note-${topic}` }));
}
