// Render the server's state.

import { renderCards } from "./cards.js";
import { findElement, pluralize, setListItems, setText, setVisible } from "./dom.js";
import { renderEvaluations } from "./evaluations.js";
import { renderPresets } from "./presets.js";
import {
  formatDevice,
  formatDownload,
  formatPercent,
  hasFailed,
  isRunning,
  renderSummary,
  renderTask,
} from "./tasks.js";
import { getViewedImage, showImage } from "./viewer.js";

/** Returns the running protection, check or audit, which blocks other actions. */
export const findRunningTask = ({ run, check, audit }) =>
  [run, check.task, audit.estimate, audit.task].find(isRunning);

/** `queuedCount` is the number of files that the browser has not uploaded yet. */
export function renderPage(state, queuedCount) {
  const { run, results, check, audit } = state;
  const runningTask = findRunningTask(state);
  const isBusy = Boolean(runningTask);
  const hasJustFinished = run?.status === "done" && !findElement("#run-task .progress").hidden;
  const outputs = state.images.filter((image) => image.output);
  const availableOutputs = outputs.filter((image) => !image.output.is_missing);
  document.title = isBusy ? `${formatPercent(runningTask)} · MetaCloak` : "MetaCloak";
  setVisible("main", true);
  for (const element of document.querySelectorAll(".output-directory")) {
    setText("bdi", state.output_directory, element);
  }
  setVisible("#images", !isRunning(run));
  setVisible("#settings", !isRunning(run));
  setVisible("#results", results);
  for (const selector of ["#evaluations", "#clear"]) {
    setVisible(selector, results || check.result || audit.result);
  }
  findElement("#clear").disabled = isBusy;
  renderInputs(state, queuedCount, isBusy);
  renderPresets(state);
  renderRun(state, queuedCount, isBusy);
  renderResults(results, outputs, availableOutputs, isBusy);
  renderEvaluations(state, availableOutputs.length, isBusy);
  if (hasJustFinished) scrollTo(0, 0);
}

function renderInputs({ images, results, limits, unprotected, duplicates }, queuedCount, isBusy) {
  const inputs = images.filter((image) => image.is_pending || !image.output);
  const title = results ? "Add more photos of this person" : "1. Add photos of one person";
  setText("#images h2", title);
  setText("#limits", limits.text);
  const uploading = queuedCount ? ` Adding ${queuedCount} more…` : "";
  const inputCount = `${pluralize(inputs.length, "photo")}.${uploading}`;
  setText("#input-count", inputs.length || queuedCount ? inputCount : "");
  setVisible("#remove-all", !results && (images.length || unprotected.length));
  renderCards("#inputs", inputs, { isBusy });
  setListItems("#duplicates", duplicates);
  setVisible("#input-face-note", inputs.some((image) => image.face_count === 0));
  setVisible("#declined-note", inputs.some((image) => image.is_declined && image.is_pending));
  setVisible("#unprotected-section", unprotected.length);
  setListItems("#unprotected", unprotected);
}

function renderRun(state, queuedCount, isBusy) {
  const { run, estimate, presets } = state;
  const pendingCount = state.images.filter((image) => image.is_pending).length;
  const isPlanning = !isRunning(run) && !hasFailed(run);
  const batches = run?.batch_sizes.map((size) => pluralize(size, "photo")).join(", then ");
  setVisible("#run", !state.results || pendingCount);
  setText("#run h2", isRunning(run) ? `Protecting ${batches}` : "3. Protect");
  setVisible("#run-plan", isPlanning);
  setText("#estimate", formatEstimate(state, pendingCount));
  setText("#plan", formatPlan(state, pendingCount));
  setListItems("#estimate-warnings", estimate?.warnings ?? []);
  renderTask("#estimate-task", hasFailed(estimate) ? estimate : null);
  const outcome = run?.has_written
    ? "Some photos are saved, and appear here when the rest are protected."
    : "The photos are not protected yet.";
  renderTask("#run-task", run, `Stopped. ${outcome} Start again to resume.`);
  setVisible("#start-run", isPlanning);
  const isPreselecting = presets.needs_comparison && !presets.is_fixed;
  findElement("#start-run").disabled = !pendingCount || queuedCount > 0 || isBusy || isPreselecting;
}

function renderResults(results, outputs, availableOutputs, isBusy) {
  const viewedImage = getViewedImage();
  const image = availableOutputs.find(({ id }) => id === viewedImage?.id) ?? availableOutputs[0];
  setVisible("#archive", image);
  setVisible("#viewer", image);
  if (image?.output.key !== viewedImage?.output.key) showImage(image);
  renderCards("#outputs", outputs, { showsOutputs: true, isBusy });
  renderFaceMaps(results?.face_maps ?? []);
  if (!results) return;
  renderSummary(findElement("#results"), results.summary);
  setText("#result-directories", results.directories.join("\n"));
  setVisible("#output-face-note", outputs.some(({ output }) => output.face_count === 0));
  setVisible("#psnr-note", outputs.some(({ output }) => output.psnr));
}

function renderFaceMaps(names) {
  const container = findElement("#face-maps");
  setVisible("#faces", names.length);
  if (container.dataset.names === names.join()) return;
  container.dataset.names = names.join();
  const alt = "The protected photos, with a box around each detected face";
  const links = names.map((name) => {
    const link = Object.assign(document.createElement("a"), { target: "_blank" });
    link.href = `face-maps/${name}`;
    link.append(Object.assign(new Image(), { src: link.href, alt }));
    return link;
  });
  container.replaceChildren(...links);
}

function formatEstimate({ estimate, images }, pendingCount) {
  if (!pendingCount && images.length) return "Choose another preset, or add other photos.";
  if (!pendingCount) return "Add photos to see how long it will take.";
  if (hasFailed(estimate)) return "";
  if (estimate?.download) return `Downloading a model: ${formatDownload(estimate.download)}…`;
  if (estimate?.status !== "done") return "Estimating how long it will take…";
  if (!estimate.image_count) return "This preset can protect none of these photos.";
  return `This will take about ${estimate.duration} on ${formatDevice(estimate.device)}.`;
}

function formatPlan({ images, plan }, pendingCount) {
  const newCount = pendingCount - plan.resumed_count;
  const repeatedCount = images.filter((image) => image.is_pending && image.output).length;
  const sentences = [];
  if (plan.resumed_count) {
    sentences.push(`The stopped run of ${pluralize(plan.resumed_count, "photo")} resumes.`);
    if (newCount) sentences.push(`Then ${pluralize(newCount, "more photo")} will be cloaked.`);
  }
  if (plan.restarted_count) {
    const restarted = pluralize(plan.restarted_count, "photo");
    sentences.push(
      `The stopped run had other photos or settings, so ${restarted} will start from 0%.`,
      "Restore its photos and settings to resume it.",
    );
  }
  if (repeatedCount) {
    const repeated = pluralize(repeatedCount, "finished photo");
    sentences.push(
      `The settings have changed, so ${repeated} will get a new file.`,
      "The earlier files are kept. Post only one version of each photo.",
    );
  }
  return sentences.join(" ");
}
