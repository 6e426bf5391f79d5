// Pages describe themselves as trees, and `render` changes only what differs, so that focus,
// scrolling and typing survive an update. Strings only ever become text, never markup.

import { isNarrow } from "./screen.js";

const SVG = "http://www.w3.org/2000/svg";
// Controls, and the marks that reorder text. Tabs and newlines are harmless.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const NOT_ATTRIBUTES = new Set(["key", "attach", "value", "checked"]);

export function visible(text) {
  return text.replace(UNSEEN, (char) => {
    const code = char.charCodeAt(0);
    return code < 32 ? String.fromCharCode(0x2400 + code) : `\\u${code.toString(16).padStart(4, "0")}`;
  });
}

/**
 * h("a.big", {href}, "text", [more]). `key` tells siblings apart. `attach(element)` hands the
 * element's inside to other code, and returns what to call when the element goes.
 */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const props = rest[0]?.constructor === Object ? rest.shift() : {};
  const names = [...classes, props.class].filter(Boolean).join(" ");
  return new Tree(tag, { ...props, class: names || null }, flatten(rest));
}

class Tree {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

// What is left out keeps its place as empty text, so that its siblings keep their elements.
function flatten(children) {
  const text = (child) => (child === false || child == null ? "" : visible(String(child)));
  return children.flat(Infinity).map((child) => (child instanceof Tree ? child : text(child)));
}

/** For a costly view of one reply, which is then neither made nor compared again until the next, or until a phone is turned. */
export function remembered(view) {
  const [wide, narrow] = [new WeakMap(), new WeakMap()];
  return (reply) => {
    const trees = isNarrow() ? narrow : wide;
    return trees.get(reply) ?? trees.set(reply, view(reply)).get(reply);
  };
}

export function render(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, flatten(children));
  // An element that changes places loses the focus, and the next Tab would land in another row.
  if (document.activeElement === document.body && focused?.isConnected) focused.focus({ preventScroll: true });
}

function patchChildren(parent, trees) {
  const keyOf = (tree, index) => `${tree.tag} ${tree.props?.key === undefined ? index : `=${tree.props.key}`}`;
  const old = new Map([...parent.childNodes].map((node) => [node.treeKey, node]));
  const nodes = trees.map((tree, index) => {
    const key = keyOf(tree, index);
    const node = old.get(key) ?? Object.assign(create(parent, tree), { treeKey: key });
    old.delete(key);
    return node;
  });
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes].filter((child) => !kept.has(child))) {
    detach(node);
    node.remove();
  }
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    patch(node, trees[index]);
  });
}

function create(parent, tree) {
  if (!tree.tag) return document.createTextNode(tree);
  const drawn = tree.tag === "svg" || parent.namespaceURI === SVG;
  return drawn ? document.createElementNS(SVG, tree.tag) : document.createElement(tree.tag);
}

function patch(node, tree) {
  if (!tree.tag) {
    if (node.data !== tree) node.data = tree;
    return;
  }
  if (node.tree === tree) return;
  const [before, props] = [node.tree?.props ?? {}, tree.props];
  node.tree = tree;
  for (const name in { ...before, ...props }) {
    if (props[name] !== before[name] && !NOT_ATTRIBUTES.has(name)) set(node, name, props[name], before[name]);
  }
  if (props.attach) node.detach ??= props.attach(node);
  else patchChildren(node, tree.children);
  // A field follows its value only when that changes, so what is being typed stays.
  // A page's choice acts at once, so one that did not take effect goes back.
  const strays = tree.tag === "select" && "value" in props && node.value !== props.value && !node.closest("dialog");
  if (props.value !== before.value || strays) node.value = props.value ?? "";
  if ("checked" in props) node.checked = props.checked;
}

function set(node, name, value, before) {
  if (name.startsWith("on")) node[name] = value ?? null;
  else if (name === "style") {
    for (const rule in { ...before, ...value }) {
      if (value?.[rule] !== before?.[rule]) node.style.setProperty(rule, value?.[rule] ?? "");
    }
  } else if (value == null || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
  else node.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : visible(String(value)));
}

function detach(node) {
  node.detach?.();
  node.childNodes.forEach(detach);
}
