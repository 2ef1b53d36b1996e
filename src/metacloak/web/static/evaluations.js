// Render the check, the audit and their reference images.

import { renderCards } from "./cards.js";
import { findElement, pluralize, setListItems, setText, setVisible } from "./dom.js";
import { formatDevice, hasFailed, renderSummary, renderTask } from "./tasks.js";

/** `outputCount` is the number of protected files that exist. */
export function renderEvaluations(state, outputCount, isBusy) {
  const hasUnprotectedInputs = state.images.some((image) => image.is_pending && !image.output);
  renderResult("#check", state.check.result, hasUnprotectedInputs);
  renderResult("#audit", state.audit.result, hasUnprotectedInputs);
  renderCheck(state.check, outputCount, isBusy);
  renderAudit(state.audit, outputCount, state.limits.min_audit_image_count, isBusy);
  renderCards("#references", state.references, { isBusy });
  setListItems("#reference-notices", state.reference_notices);
  findElement("#choose-references").disabled = isBusy;
}

function renderResult(selector, result, hasUnprotectedInputs) {
  const section = findElement(selector);
  setVisible(".description", !result, section);
  setVisible(".result", result, section);
  if (!result) return;
  const earlierImages = pluralize(result.image_count, "earlier photo");
  const scope = `Photos or references have changed since. This covers the ${earlierImages} only.`;
  setText(".scope", result.is_current && !hasUnprotectedInputs ? "" : scope, section);
  renderSummary(section, result.summary);
}

function renderCheck({ task, result, download_note, tests_faces }, outputCount, isBusy) {
  setText("#check-download-note", download_note);
  setVisible("#check-faces", tests_faces);
  renderTask("#check-task", task, "The check was stopped.");
  setVisible("#start-check", !result?.is_current && !hasFailed(task) && task?.status !== "running");
  findElement("#start-check").disabled = isBusy || !outputCount;
}

function renderAudit({ task, result, estimate, model }, outputCount, minImageCount, isBusy) {
  const hasEnoughImages = outputCount >= minImageCount;
  const isEstimated = estimate?.status === "done";
  // A newer estimate replaces the error or the cancellation of the last audit.
  const currentTask = estimate ? null : task;
  const isIdle = [currentTask, estimate].every(
    (item) => !["running", "failed"].includes(item?.status),
  );
  setText("#audit-model", model);
  setText("#audit-minimum", hasEnoughImages ? "" : `It needs at least ${minImageCount} photos.`);
  renderTask("#audit-estimate-task", estimate);
  renderTask("#audit-task", currentTask, "The audit was stopped. Its finished parts are kept.");
  setText("#audit-estimate", isEstimated ? formatAuditEstimate(estimate) : "");
  setVisible("#estimate-audit", isIdle && !isEstimated && !result?.is_current);
  setVisible("#start-audit", isEstimated);
  for (const selector of ["#estimate-audit", "#start-audit"]) {
    findElement(selector).disabled = isBusy || !hasEnoughImages;
  }
}

function formatAuditEstimate({ duration, device, download_size }) {
  const download = download_size ? `, after a download of about ${download_size}` : "";
  return `The audit will take about ${duration} on ${formatDevice(device)}${download}.`;
}
