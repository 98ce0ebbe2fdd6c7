// All that the page shows is built with these, so that text never becomes markup.

export const byId = (/** @type {string} */ id) => document.getElementById(id);

/**
 * @param {string} name A tag, with an optional class after a dot.
 * @param {...(Node | string)} children
 */
export function element(name, ...children) {
  const [tag, className] = name.split(".");
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}
