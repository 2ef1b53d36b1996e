// Render the form: each preset's time or error, the preselection and the selected options.

import { findElement, pluralize, setListItems, setText } from "./dom.js";

export function renderPresets({ presets, options }) {
  for (const input of findElement("#options").elements.preset) {
    const error = presets.errors[input.value];
    const duration = presets.durations[input.value];
    input.disabled = Boolean(error);
    setText(`#${input.value}-status`, error ?? (duration && `About ${duration}`));
  }
  setText("#preset-basis", formatEstimateBasis(presets));
  setText("#preselection", formatPreselection(presets.preselection_reason, options.preset));
  setListItems("#preset-advice", presets.advice ? [presets.advice] : []);
  setText("#download-note", presets.download_note);
  setText("#model", presets.models);
}

export function renderOptions(options) {
  for (const [name, value] of Object.entries(options)) {
    const field = findElement("#options").elements[name];
    const isBeingEdited = field === document.activeElement && field.type === "text";
    if (!isBeingEdited && field.value !== String(value ?? "")) field.value = value ?? "";
  }
}

function formatEstimateBasis({ durations, image_count, needs_comparison }) {
  if (!image_count && needs_comparison) return "Estimating each preset's time on this computer…";
  if (!Object.keys(durations).length) return "";
  const portraits = pluralize(image_count, "full-size phone portrait");
  return `Rough times for ${portraits} on this computer, without downloads.`;
}

function formatPreselection(reason, preset) {
  if (!reason) return "";
  const label = findElement(`#options [value=${preset}]`).ariaLabel;
  const purpose = reason === "checkpoint" ? "to resume the stopped run" : "to suit this computer";
  return `${label} is preselected ${purpose}. You can choose another preset.`;
}
