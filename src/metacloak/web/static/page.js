// Send the user's actions to the server, which holds all state, and render its responses.

import { findElement, setText, setVisible } from "./dom.js";
import { listDroppedFiles } from "./drop.js";
import { renderOptions } from "./presets.js";
import { findRunningTask, renderPage } from "./render.js";
import { isRunning } from "./tasks.js";
import { showImage } from "./viewer.js";

const BUSY_POLL_INTERVAL_MS = 300;
const IDLE_POLL_INTERVAL_MS = 2000;
const CONNECTION_ERROR =
  "MetaCloak does not respond. If it has stopped, start it again and add the same photos with " +
  "the same settings: a stopped run resumes.";

const uploadQueue = []; // of { file, role }; the first item is being uploaded
let state = null;
let lastRequest = Promise.resolve();
let pendingRequestCount = 0;
let pollTimer = null;
let hasQuit = false;

function showRequestError(message) {
  setText("#request-error p", message);
  setVisible("#request-error", message);
  setVisible("#reconnect", message === CONNECTION_ERROR);
}

/** Requests are serialized, so responses arrive in order. Resolves to whether it succeeded. */
function sendRequest(path, method = "POST", body = undefined) {
  pendingRequestCount += 1;
  lastRequest = lastRequest.then(async () => {
    const newState = hasQuit ? null : await fetchState(path, { method, body });
    pendingRequestCount -= 1;
    if (hasQuit) return false;
    state = newState ?? state;
    if (state) renderPage(state, uploadQueue.length);
    if (state && !pendingRequestCount) renderOptions(state.options);
    const isBusy =
      newState && (findRunningTask(state) || isRunning(state.estimate) || needsEstimate());
    clearTimeout(pollTimer);
    pollTimer = setTimeout(pollState, isBusy ? BUSY_POLL_INTERVAL_MS : IDLE_POLL_INTERVAL_MS);
    return Boolean(newState);
  });
  return lastRequest;
}

async function fetchState(path, init) {
  try {
    const response = await fetch(path, init);
    if (response.ok) {
      if (!findElement("#reconnect").hidden) showRequestError("");
      return await response.json();
    }
    showRequestError(await response.text());
  } catch {
    showRequestError(CONNECTION_ERROR);
  }
  return null;
}

const needsEstimate = () => state?.needs_estimate && !uploadQueue.length;

const pollState = () => (needsEstimate() ? sendRequest("estimate") : sendRequest("state", "GET"));

function sendAction(...request) {
  showRequestError("");
  return sendRequest(...request);
}

const updateOptions = (overrides) => sendAction("options", "POST", JSON.stringify(overrides));

function rejectFile(name, role, reason) {
  const query = new URLSearchParams({ name, role });
  return sendRequest(`rejections?${query}`, "POST", `${name} ${reason}`);
}

const rejectUnreadableFile = (name, role) =>
  rejectFile(name, role, "could not be opened. If it is in a cloud, download it first.");

async function uploadFile({ file, role }) {
  const maxBytes = state.limits.max_file_bytes;
  const query = new URLSearchParams({ name: file.name, role });
  if (file.size > maxBytes) {
    await rejectFile(file.name, role, `is over the limit of ${maxBytes / 1e6} MB.`);
  } else if (!(await sendRequest(`images?${query}`, "POST", file))) {
    await rejectUnreadableFile(file.name, role);
  }
}

async function uploadFiles(files, role) {
  const isUploading = uploadQueue.length > 0;
  uploadQueue.push(...files.map((file) => ({ file, role })));
  renderPage(state, uploadQueue.length);
  // The results may fill the window.
  if (role === "input") findElement("#images").scrollIntoView({ block: "nearest" });
  if (isUploading) return;
  while (uploadQueue.length) {
    await uploadFile(uploadQueue[0]);
    uploadQueue.shift();
  }
  await pollState();
}

function connectFileInput(buttonSelector, inputSelector, role) {
  const input = findElement(inputSelector);
  findElement(buttonSelector).onclick = () => input.click();
  input.onchange = () => {
    uploadFiles([...input.files], role);
    input.value = "";
  };
}

// The first click of a double click can move another control under the pointer.
function ignoreRepeatedClick(event) {
  if (event.detail < 2) return;
  event.preventDefault();
  event.stopPropagation();
}
document.addEventListener("click", ignoreRepeatedClick, { capture: true });

connectFileInput("#choose-inputs", "#input-files", "input");
connectFileInput("#choose-references", "#reference-files", "reference");
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = async (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  if (!state) return;
  if (isRunning(state.run)) {
    showRequestError("Photos cannot be added during a run. Wait for it to finish, or cancel it.");
    return;
  }
  const role = event.target.closest?.("#reference-section") ? "reference" : "input";
  const onUnreadable = (name) => rejectUnreadableFile(name, role);
  uploadFiles(await listDroppedFiles(event.dataTransfer, onUnreadable), role);
};
onbeforeunload = (event) => {
  if (uploadQueue.length) event.preventDefault();
};

const form = findElement("#options");
form.onsubmit = (event) => event.preventDefault();
// A click on the preselected preset selects it too, but fires no change event.
form.onclick = ({ target }) => {
  if (target.name === "preset") updateOptions({ preset: target.value });
};
form.onchange = ({ target }) => {
  const value = target.name === "max_size" ? Number(target.value) || null : target.value;
  updateOptions({ [target.name]: value });
};

findElement("main").onclick = ({ target }) => {
  const imageId = target.closest("li")?.dataset.id;
  if (target.dataset.action) {
    sendAction(target.dataset.action);
  } else if (target.matches(".retry")) {
    sendAction(target.closest(".task").dataset.retryAction);
  } else if (target.matches(".remove")) {
    sendAction(`images/${imageId}`, "DELETE");
  } else if (target.closest("#outputs .thumbnail")) {
    showImage(state.images.find((image) => image.id === imageId));
    renderPage(state, uploadQueue.length);
    findElement("#viewport").scrollIntoView({ block: "nearest" });
  }
};
findElement("#reconnect").onclick = pollState;
findElement("#remove-all").onclick = () => {
  uploadQueue.splice(1);
  sendAction("clear");
};
findElement("#clear").onclick = () => {
  const question = "Remove all photos and reports from this page? The saved files stay.";
  if (confirm(question)) sendAction("clear");
};
findElement("#quit").onclick = async () => {
  const question = "Quit? To resume this run, add the same photos again.";
  if (isRunning(state?.run) && !confirm(question)) return;
  uploadQueue.splice(1);
  hasQuit = await sendAction("quit");
  if (!hasQuit) return;
  findElement("main").remove();
  findElement("#quit").remove();
  setVisible("#quit-message", true);
  document.title = "MetaCloak";
};

pollState();
