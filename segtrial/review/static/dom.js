export const $ = (id) => document.getElementById(id);

/** Make an element. A child that is a string becomes text, never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
