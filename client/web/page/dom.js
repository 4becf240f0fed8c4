// The only place that makes elements. A string always becomes a text node or an attribute, never markup.

// Controls, bytes that were not text, and the marks that reorder or hide their neighbours.
const UNSEEN = /[\p{Cc}\p{Cs}\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]/gu;
const NAMED = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

/** Spells out what would not show as itself, except for the characters in `kept`. */
export function plain(text, kept = "") {
  return String(text).replace(UNSEEN, (character) => {
    if (kept.includes(character)) return character;
    let code = character.charCodeAt(0);
    if (code >= 0xdc80 && code <= 0xdcff) code &= 0xff;
    const digits = code.toString(16);
    return (
      NAMED[character] ?? (code < 256 ? `\\x${digits.padStart(2, "0")}` : `\\u${digits.padStart(4, "0")}`)
    );
  });
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : document.createTextNode(plain(child))));
}

/** h("a.quiet", { href }, ...children). Handlers (`onclick`) suit only elements that `fill` does not patch. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") element.style.cssText = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : plain(value));
  }
  element.append(...nodes(children));
  return element;
}

/** Changes only what differs, so that focus, selection and a half-made click survive an update. */
export function fill(parent, ...children) {
  const wanted = nodes(children);
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((fresh, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(fresh);
    else if (old.nodeName !== fresh.nodeName) old.replaceWith(fresh);
    else if (!old.isEqualNode(fresh)) patch(old, fresh);
  });
}

function patch(old, fresh) {
  if (old instanceof Text) return void (old.data = fresh.data);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  fill(old, [...fresh.childNodes]);
}

/** A canvas's context, cleared, measured in CSS pixels, and the theme's colours by name. */
export function surface(canvas, width, height) {
  const scale = devicePixelRatio;
  canvas.width = Math.round(width * scale);
  canvas.height = Math.round(height * scale);
  canvas.style.cssText = `width: ${width}px; height: ${height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  const style = getComputedStyle(canvas);
  pen.font = `500 11px ${style.fontFamily}`;
  const known = {};
  return [pen, (name) => (known[name] ??= style.getPropertyValue(`--${name}`))];
}

/** Calls `draw` when the element's size or the theme changes. */
export function onReshape(element, signal, draw) {
  const observer = new ResizeObserver(() => requestAnimationFrame(draw));
  observer.observe(element);
  signal.addEventListener("abort", () => observer.disconnect());
  addEventListener("theme", draw, { signal });
}

export function showTip(event, ...children) {
  const tip = document.getElementById("tip");
  fill(tip, children);
  tip.hidden = false;
  const beside = (at, size, room) => Math.max(4, at + size + 24 > room ? at - size - 14 : at + 14);
  tip.style.left = `${beside(event.clientX, tip.offsetWidth, innerWidth)}px`;
  tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
}

export function hideTip() {
  document.getElementById("tip").hidden = true;
}
