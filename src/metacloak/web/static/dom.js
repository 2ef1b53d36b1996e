// DOM helpers. Text is set only through `textContent`, so a file name is never parsed as markup.

export const findElement = (selector, root = document) => root.querySelector(selector);

export const cloneTemplate = (selector) => document.importNode(findElement(selector).content, true);

export const pluralize = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Skips equal text, so that a selection persists and a screen reader does not repeat it. */
export function setText(selector, text, root = document) {
  updateText(findElement(selector, root), text ?? "");
}

/** Gives the list at `selector` one item for each of `texts`. */
export function setListItems(selector, texts, root = document) {
  const list = findElement(selector, root);
  while (list.children.length > texts.length) list.lastChild.remove();
  while (list.children.length < texts.length) list.append(document.createElement("li"));
  texts.forEach((text, index) => updateText(list.children[index], text));
}

export function setVisible(selector, isVisible, root = document) {
  findElement(selector, root).hidden = !isVisible;
}

function updateText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
