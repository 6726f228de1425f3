// Views describe elements with `h`. `patch` changes only what differs, which preserves focus, selection and scrolling.
// A string always becomes a text node.

const SVG_TAGS = new Set(["svg", "path"]);
const renderedNodes = new WeakMap();
let pinned = {};
let placeholderCount = 0;

/** `h("a.meta", { href }, "text")`. A child is identified by its `key`, or else by its index among its siblings. */
export function h(selector, ...children) {
  const first = children[0];
  const props = first?.constructor === Object && !first.selector ? children.shift() : {};
  return { selector, props, children };
}

function* flattenChildren(children, path = "") {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* flattenChildren(child, `${path}${index}.`);
    else if (child?.selector) yield [`${path}${child.props.key ?? index} ${child.selector}`, child];
    else if (child || child === 0) yield [`${path}${index}`, String(child)];
  }
}

/**
 * Makes `patch` keep the children of `parent` in their order, and replace a removed one with the result of
 * `renderPlaceholder(node, key)`. Null ends that. Returns true if the children of the previous parent were overridden.
 */
export function pinChildren(parent, renderPlaceholder) {
  const { isOverridden } = pinned;
  pinned = { parent, renderPlaceholder, isOverridden: false };
  return isOverridden;
}

function applyPin(expected) {
  const kept = [...pinned.parent.children].map((node) => {
    const { key, child } = renderedNodes.get(node);
    if (expected.has(key) || key.startsWith("placeholder ")) return [key, expected.get(key) ?? child];
    const placeholderKey = `placeholder ${placeholderCount++}`;
    return [placeholderKey, pinned.renderPlaceholder(node, placeholderKey)];
  });
  const merged = new Map([...kept, ...expected]);
  pinned.isOverridden = `${[...merged.keys()]}` !== `${[...expected.keys()]}`;
  return merged;
}

export function patch(parent, children) {
  const described = new Map(flattenChildren(children));
  const expected = parent === pinned.parent ? applyPin(described) : described;
  const reused = new Map();
  for (const node of [...parent.childNodes]) {
    const key = renderedNodes.get(node)?.key;
    if (expected.has(key)) reused.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of expected) {
    const node = reused.get(key) ?? createNode(child);
    // Moving an element takes its focus away, so the others move around it.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
    updateNode(node, key, child);
  }
}

function createNode(child) {
  if (!child.selector) return document.createTextNode("");
  const [tag] = child.selector.split(".");
  return SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function updateNode(node, key, child) {
  const previous = renderedNodes.get(node);
  if (previous?.child === child) return;
  renderedNodes.set(node, { key, child });
  if (!child.selector) {
    node.data = child;
    return;
  }
  const { props } = child;
  const oldProps = previous?.child.props ?? {};
  const afterUpdate = props.render?.(node);
  patch(node, child.children);
  const classes = [...child.selector.split(".").slice(1), props.class].filter(Boolean).join(" ");
  if (node.classList.value !== classes) node.classList.value = classes;
  for (const name of Object.keys({ ...oldProps, ...props })) {
    const value = props[name];
    if (name === "key" || name === "class" || name === "render") continue;
    if (name === "value" || name === "checked" || name.startsWith("on")) {
      if (node[name] !== value) node[name] = value ?? null;
    } else if (value === oldProps[name]) continue;
    else if (name === "size") node.style.setProperty("--size", value);
    else if (value === false || value == null) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  afterUpdate?.();
}
