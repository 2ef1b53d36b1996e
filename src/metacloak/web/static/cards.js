// Render the grids of input, output and reference images.

import { cloneTemplate, findElement, pluralize, setText, setVisible } from "./dom.js";
import { getViewedImage } from "./viewer.js";

/** Reuses the existing cards in the list at `selector`, because thumbnails are not cached. */
export function renderCards(selector, images, { showsOutputs = false, isBusy }) {
  const list = findElement(selector);
  const imageIds = new Set(images.map((image) => image.id));
  for (const card of [...list.children]) if (!imageIds.has(card.dataset.id)) card.remove();
  images.forEach((image, index) => {
    let card = list.children[index];
    if (card?.dataset.id !== image.id) card = list.insertBefore(createCard(image), card ?? null);
    renderCard(card, image, showsOutputs ? image.output : null);
    findElement(".remove", card).disabled = isBusy;
  });
}

function createCard(image) {
  const card = cloneTemplate("#card-template").firstElementChild;
  card.dataset.id = image.id;
  findElement("img", card).src = `images/${image.id}/thumbnail`;
  findElement(".download", card).href = `images/${image.id}/protected`;
  return card;
}

function renderCard(card, image, output) {
  const { name, face_count } = output ?? image;
  setText(".name", name, card);
  findElement(".name", card).title = name;
  setText(".psnr", output?.psnr ? `PSNR ${output.psnr.toFixed(1)} dB` : "", card);

  const status = face_count ? `${pluralize(face_count, "face")} found` : "";
  let warning = face_count === 0 ? "No face found" : "";
  if (output?.is_missing) warning = "Moved or deleted";
  if (!output && image.is_declined) warning = "No face found: left out";
  setText(".status", warning || status, card);
  findElement(".status", card).classList.toggle("warning", Boolean(warning));

  const isAvailable = Boolean(output) && !output.is_missing;
  const thumbnail = findElement(".thumbnail", card);
  thumbnail.ariaLabel = output ? `Compare ${name}` : name;
  thumbnail.disabled = !isAvailable;
  if (output) thumbnail.ariaPressed = image.id === getViewedImage()?.id;
  setVisible(".download", isAvailable, card);
  findElement(".download", card).ariaLabel = `Download ${name}`;
  findElement(".remove", card).ariaLabel = `Remove ${name}`;
}
