// Render a background task (its progress, download or error) and a result's summary.

import { cloneTemplate, findElement, setListItems, setText, setVisible } from "./dom.js";

for (const container of document.querySelectorAll(".task")) {
  container.append(cloneTemplate("#task-template"));
}
for (const container of document.querySelectorAll(".summary")) {
  container.append(cloneTemplate("#summary-template"));
}

export const isRunning = (task) => task?.status === "running";

export const hasFailed = (task) => task?.status === "failed";

export const formatPercent = (task) => `${Math.floor(100 * task.fraction)}%`;

export const formatDevice = (device) =>
  `this computer's ${device === "cpu" ? "processor" : "graphics card"}`;

export function formatDownload({ received_bytes, total_bytes }) {
  const [received, total] = [received_bytes, total_bytes].map((bytes) => Math.round(bytes / 1e6));
  if (total) return `${received} of ${total} MB`;
  return received ? `${received} MB` : "under 1 MB";
}

/** Shows `task`, which may be null, in the container at `selector`. */
export function renderTask(selector, task, cancelledMessage = "") {
  const container = findElement(selector);
  setVisible(".progress", isRunning(task), container);
  setListItems(".notices", task?.notices ?? [], container);
  setText(".cancelled", task?.status === "cancelled" ? cancelledMessage : "", container);
  setVisible(".error", hasFailed(task), container);
  setText(".error-message", task?.error?.message, container);
  setText(".error-advice", task?.error?.advice, container);
  if (isRunning(task)) renderProgress(container, task);
}

export function renderSummary(container, summary) {
  findElement(".conclusion", container).dataset.nextStep = summary.next_step;
  setText(".headline", summary.headline, container);
  setText(".advice", summary.advice, container);
  setListItems(".details", summary.details, container);
  setListItems(".warnings", summary.warnings, container);
}

function renderProgress(container, task) {
  let { stage, fraction } = task;
  let amount = task.time_left && `${formatPercent(task)}, about ${task.time_left} left`;
  if (task.download) {
    stage = "Downloading a model";
    amount = formatDownload(task.download);
    fraction = task.download.received_bytes / (task.download.total_bytes || Infinity);
  }
  setText(".stage", `${task.is_cancelling ? "Stopping" : stage}…`, container);
  setText(".amount", amount, container);
  const bar = findElement("progress", container);
  if (task.time_left || fraction) bar.value = fraction;
  else bar.removeAttribute("value");
  findElement(".cancel", container).disabled = task.is_cancelling || task.is_finishing;
}
